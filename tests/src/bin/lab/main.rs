//! Long checks and measurements. `docs/testing.md` and `docs/performance.md` give the commands.
//!
//! All of them start and stop their own servers, on loopback.

mod chart;
mod compare;
mod dashboard;
mod failover;
mod keys;
mod limiters;
mod policy;
mod proxies;
mod reactions;
mod replay;
mod scale;
mod screenshots;
mod simulate;
mod storage;
mod usage;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::Parser;
use fleetcap_tests::real::chaos;

#[derive(Parser)]
enum Lab {
    /// Run seeds of the fault simulator
    Simulate(simulate::Args),
    /// Kill, stop and cut off real processes under load
    Chaos {
        #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
        duration: Duration,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Kill the leader twenty times, and then together with a third of 200 pods
    Failover,
    /// Write a million log entries, and watch disk and memory
    Soak,
    /// Replay the same calls against an ideal pool, a static split, Redis and fleetcap
    Compare(compare::Args),
    /// Time a joining pod, a leaving pod and a sudden burst
    Reactions,
    /// Measure the leader under thousands of agents
    Scale,
    /// Pass a million keys through a limit that has ten thousand active ones, and watch memory
    Keys,
    /// Compare the sidecar with nginx and HAProxy
    Proxies {
        /// A release build of `fleetcap`
        program: PathBuf,
    },
    /// Time how far the dashboard is behind, and what twenty of them cost renewals
    Dashboard,
    /// Take screenshots of the dashboard in each of its states
    Screenshots { dir: PathBuf },
    /// Run the pooling workloads in the simulator
    Policy,
    /// Write to a data directory until killed, for the storage tests
    WriteLog { dir: PathBuf, seed: u64 },
}

/// The nodes and pods that the lab starts are this same program.
fn program() -> PathBuf {
    std::env::current_exe().unwrap()
}

fn main() -> ExitCode {
    if matches!(std::env::args().nth(1).as_deref(), Some("serve" | "demo-pod")) {
        return fleetcap::main();
    }
    fleetcap::demo::raise_open_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    match Lab::parse() {
        Lab::Simulate(args) => return simulate::run(&args),
        Lab::Chaos { duration, seed } => {
            let report = runtime.block_on(chaos::run(&program(), seed, duration));
            print!("{report}");
            assert!(report.peak <= chaos::CAP, "the cap broke");
        }
        Lab::Failover => runtime.block_on(failover::run()),
        Lab::Soak => runtime.block_on(storage::soak()),
        Lab::Compare(args) => runtime.block_on(compare::run(args)),
        Lab::Reactions => runtime.block_on(reactions::run()),
        Lab::Scale => runtime.block_on(scale::run()),
        Lab::Keys => runtime.block_on(keys::run()),
        Lab::Proxies { program } => runtime.block_on(proxies::run(&program)),
        Lab::Dashboard => runtime.block_on(dashboard::measure()),
        Lab::Screenshots { dir } => runtime.block_on(screenshots::take(&dir)),
        Lab::Policy => policy::run(),
        Lab::WriteLog { dir, seed } => storage::write_log(&dir, seed),
    }
    ExitCode::SUCCESS
}
