//! A fixed set of the fault simulator's seeds.

use std::{cell::RefCell, ops::ControlFlow, rc::Rc};

use fleetcap_tests::sim::campaign::{self, FIRST_CONTRACT_SEED, FIRST_RATE_SEED, must_reach};

#[test]
#[ignore = "takes minutes; the next test runs a third of it"]
fn the_cap_holds_under_every_fault_and_everything_recovers() {
    run(0, 1_200);
}

#[test]
fn the_first_seeds_of_a_cap_pass() {
    run(0, 400);
}

#[test]
fn a_rate_holds_under_every_fault_and_everything_recovers() {
    run(FIRST_RATE_SEED, 300);
}

#[test]
fn costs_and_links_hold_under_every_fault_and_everything_recovers() {
    run(FIRST_CONTRACT_SEED, 300);
}

fn run(first: u64, seeds: u64) {
    let tally =
        campaign::run_many(first..first + seeds, 2, |_| ControlFlow::Break(())).unwrap_or_else(|failed| {
            let seed = failed[0];
            panic!(
                "replay it with: cargo run --release -p fleetcap-tests --bin lab -- simulate --trace {seed}"
            )
        });
    let unreached: Vec<_> = must_reach(first).into_iter().filter(|what| !tally.contains_key(what)).collect();
    assert!(unreached.is_empty(), "never reached: {unreached:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let trace_of = |seed| {
        let lines = Rc::new(RefCell::new(Vec::new()));
        let sink = lines.clone();
        campaign::run(seed, Some(Box::new(move |line| sink.borrow_mut().push(line))));
        lines.take()
    };
    for seed in 0..10 {
        assert!(trace_of(seed) == trace_of(seed) && trace_of(seed) != trace_of(seed + 1), "seed {seed}");
    }
}
