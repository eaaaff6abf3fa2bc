//! Random configurations in the simulator, each against a central semaphore or a vendor that pushes back.

use std::{num::NonZero, process::ExitCode};

use fleetcap_tests::trials::{Config, Measure, Verdict, costs, for_each_seed, pushback, run_many};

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
    report(run_many(args.first..args.first + args.configurations, threads(), Config::draw))
}

/// `load` is in percent.
pub fn run_rates(args: &Args, load: Option<f64>) -> ExitCode {
    let draw = |seed| Config::draw_rate(seed, load.map(|percent| percent / 100.0));
    report(run_many(args.first..args.first + args.configurations, threads(), draw))
}

pub fn run_pushback(args: &Args) -> ExitCode {
    let all = for_each_seed(args.first..args.first + args.configurations, threads(), |seed| {
        let config = pushback::Config::draw(seed);
        (config.judge(), config)
    });
    type Read = fn(&pushback::Figures) -> f64;
    let measures: [(&str, Read); 4] = [
        ("Turned away, %", |it| it.turned_away),
        ("Real cap used, %", |it| it.used),
        ("Recovery, s", |it| it.recovery.as_secs_f64()),
        ("Lowest target, %", |it| it.lowest_target),
    ];
    println!("| | Least | p10 | Median | p90 | p99 | Most |\n|{}", "---|".repeat(7));
    for (name, read) in measures {
        println!("| {name} | {} |", spread(all.iter().map(|(figures, _)| read(figures)).collect()));
    }
    let missed: Vec<_> = all.iter().filter(|(figures, _)| !figures.meet_targets()).collect();
    missed.iter().for_each(|(figures, config)| println!("\n{config}\n  {figures}"));
    println!("\n{} of {} configurations missed a target", missed.len(), all.len());
    ExitCode::from(u8::from(!missed.is_empty()))
}

pub fn run_contracts(args: &Args) -> ExitCode {
    println!("| Used, % | Least | p10 | Median | p90 | p99 | Most |\n|{}", "---|".repeat(7));
    let mut missed = Vec::new();
    for (name, trial) in
        [("Costs", costs::overload as fn(u64) -> costs::Usage), ("Contracts", costs::contract)]
    {
        let all = for_each_seed(args.first..args.first + args.configurations, threads(), |seed| {
            (seed, trial(seed))
        });
        println!("| {name} | {} |", spread(all.iter().map(|(_, it)| 100.0 * it.used).collect()));
        missed.extend(all.into_iter().filter(|(_, it)| it.used < it.target));
    }
    missed.iter().for_each(|(seed, it)| println!("seed {seed}: {:.1}% of {}", 100.0 * it.used, it.drawn));
    println!("\n{} of {} configurations missed a target", missed.len(), 2 * args.configurations);
    ExitCode::from(u8::from(!missed.is_empty()))
}

fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// As the cells of a table. There must be some values.
fn spread(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    PARTS
        .map(|part| format!("{:.2}", values[((values.len() - 1) as f64 * part).round() as usize]))
        .join(" | ")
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
        let margins: Vec<_> = of_measure.map(|(_, margin)| *margin).collect();
        let missed = margins.iter().filter(|margin| **margin > 1.0).count();
        if !margins.is_empty() {
            println!("| {measure:?} | {} | {} | {missed} |", margins.len(), spread(margins));
        }
    }
    all.sort_by(|a, b| b.1.worst().1.total_cmp(&a.1.worst().1));
    all.iter().take(WORST_SHOWN).for_each(|(config, verdict)| println!("\n{config}\n{verdict}"));
    let missed = all.iter().filter(|(_, verdict)| verdict.worst().1 > 1.0).count();
    println!("\n{missed} of {} configurations missed a target", all.len());
    ExitCode::from(u8::from(missed > 0))
}
