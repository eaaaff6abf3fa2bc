//! Random configurations in the simulator, each against a central semaphore.

use std::{num::NonZero, process::ExitCode};

use fleetcap_tests::trials::{Config, Measure, Verdict, run_many};

const WORST_SHOWN: usize = 10;
const PARTS: [f64; 6] = [0.0, 0.1, 0.5, 0.9, 0.99, 1.0];

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 2_000)]
    configurations: u64,
    /// The first configuration's seed
    #[arg(long, default_value_t = 0)]
    first: u64,
}

pub fn run(args: &Args) -> ExitCode {
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    report(run_many(args.first..args.first + args.configurations, threads))
}

/// Prints how much of each target's margin was used, and the worst configurations.
pub fn report(mut all: Vec<(Config, Verdict)>) -> ExitCode {
    println!(
        "| Part of the margin used | Configurations | Least | p10 | Median | p90 | p99 | Most | Missed |"
    );
    println!("|{}", "---|".repeat(9));
    for measure in Measure::ALL {
        let of_measure =
            all.iter().flat_map(|(_, verdict)| &verdict.margins).filter(|(it, _)| *it == measure);
        let mut margins: Vec<_> = of_measure.map(|(_, margin)| *margin).collect();
        margins.sort_by(f64::total_cmp);
        let Some(last) = margins.len().checked_sub(1) else { continue };
        let cells = PARTS.map(|part| format!("{:.2}", margins[(last as f64 * part).round() as usize]));
        let missed = margins.iter().filter(|margin| **margin > 1.0).count();
        println!("| {measure:?} | {} | {} | {missed} |", margins.len(), cells.join(" | "));
    }
    all.sort_by(|a, b| b.1.worst().1.total_cmp(&a.1.worst().1));
    all.iter().take(WORST_SHOWN).for_each(|(config, verdict)| println!("\n{config}\n{verdict}"));
    let missed = all.iter().filter(|(_, verdict)| verdict.worst().1 > 1.0).count();
    println!("\n{missed} of {} configurations missed a target", all.len());
    ExitCode::from(u8::from(missed > 0))
}
