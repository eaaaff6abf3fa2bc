//! Counts the calls that are lost, or processed twice, while nginx turns its connections over and reloads.

use std::path::Path;

use fleetcap_tests::real::{Fleet, turnover};

const CALLS: usize = 20_000;

pub async fn run(program: &Path, seed: u64) {
    println!(
        "| Protocol | Requests a connection | Reloads | Answered | Lost | Processed twice |\n|{}",
        "---|".repeat(6)
    );
    let fleet = Fleet::start(program, 1).await;
    // nginx's default, and what it was before 1.19.10.
    for (version, requests_each) in [("2", 1_000), ("2", 100), ("1.1", 1_000), ("1.1", 100)] {
        let report = turnover::run(&fleet, version, CALLS, requests_each, seed).await;
        let turnover::Report { reloads, answered, lost, processed_twice, .. } = &report;
        println!(
            "| HTTP/{version} | {requests_each} | {reloads} | {answered} | {lost:?} | {processed_twice} |"
        );
        assert_eq!(report.processed_though_said_not_sent, 0);
    }
}
