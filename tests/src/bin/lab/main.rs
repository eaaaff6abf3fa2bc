//! Long checks and measurements. `docs/testing.md` and `docs/performance.md` give the commands.
//!
//! All of them start and stop their own servers, on loopback.

mod agents;
mod chart;
mod compare;
mod contracts;
mod dashboard;
mod failures;
mod keys;
mod limiters;
mod policy;
mod proxies;
mod pushback;
mod rate_memory;
mod rates;
mod reactions;
mod real_trials;
mod releases;
mod replay;
mod scale;
mod screenshots;
mod sdk_replay;
mod simulate;
mod sizes;
mod slow_disk;
mod stage;
mod storage;
mod trials;
mod turnover;
mod usage;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::Parser;
use fleetcap_tests::real::{chaos, pod};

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
    /// Measure what callers see when nodes and pods fail
    Failures {
        /// Only those whose name has these words
        #[arg(long, default_value = "")]
        only: String,
    },
    /// Write a million log entries, and watch disk and memory
    Soak,
    /// Replay the same calls against an ideal pool, a static split, Redis and fleetcap
    Compare(compare::Args),
    /// Run random configurations in the simulator, each against a central semaphore
    Trials(trials::Args),
    /// Run random configurations in the simulator, each against a vendor that pushes back
    PushbackTrials(trials::Args),
    /// Run random rates in the simulator, each against a central sliding window
    RateTrials {
        #[command(flatten)]
        trials: trials::Args,
        /// In percent of the rate [default: drawn at random]
        #[arg(long)]
        load: Option<f64>,
    },
    /// Measure rates on real nodes: through faults, and beside a sliding window in Redis
    Rates {
        /// How long each workload runs
        #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
        duration: Duration,
    },
    /// Run random overloads in the simulator, with costs and with links, and report how much of each limit is used
    ContractTrials(trials::Args),
    /// Measure costs and links on real nodes: through faults, and beside a sliding window in Redis
    Contracts {
        /// How long each workload runs
        #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
        duration: Duration,
    },
    /// Watch memory while ten thousand keys use up a rate of ten million
    RateMemory,
    /// Run random configurations on real nodes, each beside Redis
    RealTrials(real_trials::Args),
    /// Run random configurations on real nodes, each beside the first release
    Releases(releases::Args),
    /// Make the calls for `releases`
    #[command(hide = true)]
    SdkReplay,
    /// Run the loads that are hardest to pool, on real nodes
    Cases {
        /// How long each runs
        #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
        duration: Duration,
        /// Only those whose name has these words
        #[arg(long)]
        only: Option<String>,
    },
    /// Measure pauses and the soft target on real nodes
    Pushback(pushback::Args),
    /// Time a joining pod, a leaving pod and a sudden burst
    Reactions,
    /// Measure the leader under thousands of agents, and through a pause, a handover and a kill
    Scale(scale::Args),
    /// Measure the nodes under many watchers of many limits
    Watchers(scale::WatchArgs),
    /// Take real nodes to each size limit
    Sizes {
        /// Only those whose name has these words
        #[arg(long, default_value = "")]
        only: String,
    },
    /// Run some of the agents for `scale`
    #[command(hide = true)]
    Agents(agents::Args),
    /// Pass a million keys through a limit that has ten thousand active ones, and watch memory
    Keys,
    /// Compare the sidecar with nginx and HAProxy
    Proxies {
        /// A release build of `fleetcap`
        program: PathBuf,
    },
    /// Send 20,000 calls to a distant nginx that turns its connections over and reloads
    Turnover {
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Time how far the dashboard is behind, and what twenty of them cost renewals
    Dashboard,
    /// Take screenshots of the dashboard in each of its states
    Screenshots {
        dir: PathBuf,
        /// Of each incident, in place of the usual states
        #[arg(long)]
        incidents: bool,
    },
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
    if matches!(std::env::args().nth(1).as_deref(), Some("serve" | "agent" | "apply" | pod::SUBCOMMAND)) {
        return pod::main_or_fleetcap();
    }
    fleetcap::raise_open_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    match Lab::parse() {
        Lab::Simulate(args) => return simulate::run(&args),
        Lab::Chaos { duration, seed } => {
            let report = runtime.block_on(chaos::run(&program(), seed, duration));
            print!("{report}");
            assert!(report.peak <= chaos::CAP, "the cap broke");
        }
        Lab::Failures { only } => runtime.block_on(failures::run(&only)),
        Lab::Soak => runtime.block_on(storage::soak()),
        Lab::Compare(args) => runtime.block_on(compare::run(args)),
        Lab::Trials(args) => return trials::run(&args),
        Lab::PushbackTrials(args) => return trials::run_pushback(&args),
        Lab::RateTrials { trials, load } => return trials::run_rates(&trials, load),
        Lab::Rates { duration } => runtime.block_on(rates::run(duration)),
        Lab::ContractTrials(args) => return trials::run_contracts(&args),
        Lab::Contracts { duration } => runtime.block_on(contracts::run(duration)),
        Lab::RateMemory => runtime.block_on(rate_memory::run()),
        Lab::RealTrials(args) => return runtime.block_on(real_trials::run_beside_redis(args)),
        Lab::Releases(args) => return runtime.block_on(releases::run(args)),
        Lab::SdkReplay => sdk_replay::main(),
        Lab::Cases { duration, only } => return runtime.block_on(real_trials::run_cases(duration, only)),
        Lab::Pushback(args) => runtime.block_on(pushback::run(args)),
        Lab::Reactions => runtime.block_on(reactions::run()),
        Lab::Scale(args) => runtime.block_on(scale::run(args)),
        Lab::Watchers(args) => runtime.block_on(scale::watch(args)),
        Lab::Sizes { only } => runtime.block_on(sizes::run(&only)),
        Lab::Agents(args) => runtime.block_on(agents::run(args)),
        Lab::Keys => runtime.block_on(keys::run()),
        Lab::Proxies { program } => runtime.block_on(proxies::run(&program)),
        Lab::Turnover { seed } => runtime.block_on(turnover::run(&program(), seed)),
        Lab::Dashboard => runtime.block_on(dashboard::measure()),
        Lab::Screenshots { dir, incidents: false } => runtime.block_on(screenshots::take(&dir)),
        Lab::Screenshots { dir, incidents: true } => runtime.block_on(screenshots::take_incidents(&dir)),
        Lab::Policy => policy::run(),
        Lab::WriteLog { dir, seed } => storage::write_log(&dir, seed),
    }
    ExitCode::SUCCESS
}
