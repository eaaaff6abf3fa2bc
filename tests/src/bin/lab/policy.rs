//! The pooling workloads in simulated time, which is how a change of policy is tried.

use std::time::Duration;

use fleetcap_tests::{
    arrivals::{CallLength, MEAN_CALL, Workload},
    pooling::{WORKLOADS, ideal_pool, simulated},
};

pub fn run() {
    println!(
        "workload  variant  refused%  ideal%  utilisation%  fairness%  local%  messages  upkeep  log entries"
    );
    for workload in WORKLOADS {
        let variants = [
            ("0.6ms", workload, 600),
            ("2ms", workload, 2_000),
            ("bursty", Workload { burst: 3.0, ..workload }, 2_000),
            ("heavy", Workload { length: CallLength::HeavyTailed(MEAN_CALL), ..workload }, 2_000),
        ];
        for (variant, workload, round_trip) in variants {
            let calls = workload.calls(1, Duration::from_secs(125));
            let (score, entries) = simulated(&workload, &calls, Duration::from_micros(round_trip));
            println!(
                "{:8}  {variant:7}  {:8.2}  {:6.2}  {:12.1}  {:9.1}  {:6.1}  {:8.3}  {:6.2}  {entries:11}",
                workload.name,
                score.refused,
                ideal_pool(&workload, &calls).refused,
                score.utilisation,
                score.fairness,
                score.local,
                score.messages,
                score.upkeep,
            );
        }
    }
}
