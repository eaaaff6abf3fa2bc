//! Runs as many seeds as one likes, or replays one with its trace.

use std::{num::NonZero, ops::ControlFlow, process::ExitCode};

use fleetcap_tests::sim::campaign::{self, FIRST_CONTRACT_SEED, FIRST_RATE_SEED, must_reach};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Count from the first of the seeds whose limits are rates
    #[arg(long)]
    rates: bool,
    /// Count from the first of those whose limits are of every kind, count cost and are linked
    #[arg(long, conflicts_with = "rates")]
    contracts: bool,
    /// Replay this one seed, and print all that happens
    #[arg(long, value_name = "SEED")]
    trace: Option<u64>,
}

pub fn run(args: &Args) -> ExitCode {
    if let Some(seed) = args.trace {
        campaign::run(seed, Some(Box::new(|line| println!("{line}"))));
        return ExitCode::SUCCESS;
    }
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    let report = |seed| {
        println!("seed {seed} failed; replay it with --trace {seed}");
        ControlFlow::Continue(())
    };
    let first = args.first
        + FIRST_RATE_SEED * u64::from(args.rates)
        + FIRST_CONTRACT_SEED * u64::from(args.contracts);
    match campaign::run_many(first..first + args.seeds, threads, report) {
        Ok(tally) => {
            let count = |what| tally.get(what).copied().unwrap_or(0);
            must_reach(first).into_iter().for_each(|what| println!("{:>12}  {what}", count(what)));
            println!("{} seeds passed with no violation", args.seeds);
            ExitCode::from(u8::from(must_reach(first).into_iter().any(|what| count(what) == 0)))
        }
        Err(failed) => {
            println!("{} of {} seeds failed", failed.len(), args.seeds);
            ExitCode::FAILURE
        }
    }
}
