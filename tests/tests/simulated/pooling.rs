//! Guards the policy: each workload's targets, on the same calls as an ideal shared pool.

use std::time::Duration;

use fleetcap_tests::{
    arrivals::{CallLength, MEAN_CALL, Workload},
    pooling::*,
    sim::{Load, Setup, World, secs},
};

const ROUND_TRIPS: [Duration; 2] = [Duration::from_micros(600), Duration::from_millis(2)];
const SPAN: Duration = secs(125);

/// At each round trip: fleetcap's score, and how many points more it refused than the ideal pool.
fn scores(workload: Workload) -> [(Score, f64); 2] {
    let calls = workload.calls(1, SPAN);
    ROUND_TRIPS.map(|round_trip| {
        let (score, _) = simulated(&workload, &calls, round_trip);
        let extra_refusals = score.refused - ideal_pool(&workload, &calls).refused;
        (score, extra_refusals)
    })
}

#[test]
fn an_even_load_is_pooled_and_mostly_local() {
    for (score, extra) in scores(EVEN) {
        assert!(extra <= 1.0 && score.local >= 70.0 && score.messages <= 2.0, "{score:?}");
    }
}

#[test]
fn permits_follow_a_moving_hot_spot() {
    for (score, extra) in scores(SKEWED) {
        assert!(extra <= 1.0 && score.local >= 75.0 && score.messages <= 2.0, "{score:?}");
    }
}

#[test]
fn many_idle_pods_cost_no_more_than_a_central_semaphore() {
    for (score, extra) in scores(SPARSE) {
        assert!(extra <= 1.0 && score.messages <= 4.0, "{score:?}");
    }
}

#[test]
fn a_large_cap_is_almost_wholly_local() {
    for (score, extra) in scores(LARGE) {
        assert!(extra <= 0.1 && score.local >= 99.0 && score.messages <= 0.1, "{score:?}");
    }
}

#[test]
fn overload_keeps_the_cap_in_use_fairly_and_with_no_more_messages_than_a_central_semaphore() {
    for (workload, utilisation) in [(OVERLOAD, 95.0), (UNEQUAL, 95.0), (QUEUED, 97.0)] {
        for (score, _) in scores(workload) {
            assert!(
                score.utilisation >= utilisation && score.fairness >= 90.0 && score.messages <= 3.0,
                "{score:?}"
            );
        }
    }
}

#[test]
fn bursts_and_heavy_tails_are_pooled_as_well() {
    for workload in [EVEN, SKEWED, SPARSE, LARGE] {
        let heavy_tailed = Workload { length: CallLength::HeavyTailed(MEAN_CALL), ..workload };
        for (score, extra) in [Workload { burst: 3.0, ..workload }, heavy_tailed].into_iter().flat_map(scores)
        {
            assert!(extra <= 1.0 && score.messages <= 4.0, "{}: {extra} {score:?}", workload.name);
        }
    }
}

#[test]
fn a_static_split_would_miss_these_targets() {
    for (workload, refused) in [(EVEN, 13.0..17.0), (SKEWED, 50.0..58.0)] {
        assert!(refused.contains(&static_split(&workload, &workload.calls(1, SPAN)).refused));
    }
}

#[test]
fn a_steady_fleet_writes_at_most_one_entry_for_each_pod_in_ten_minutes() {
    // A ceiling is close to recent use, so a rare peak moves it.
    for (erlangs, most) in [(0.0, 0), (3.5, 10), (10.0, 10)] {
        for seed in 3..=5 {
            let mut world = World::new(Setup { seed, ..Setup::default() });
            world.set_cap(0, 50);
            for _ in 0..10 {
                let pod = world.add_pod();
                world.set_load(pod, 0, (erlangs > 0.0).then(|| Load::steady(erlangs)));
            }
            // Long enough for the ceilings of the start to have come down.
            world.run_for(secs(205));
            let before = world.committed_index();
            world.run_for(secs(600));
            let entries = world.committed_index() - before;
            assert!(entries <= most, "seed {seed}: {entries} at {erlangs} erlangs");
        }
    }
}
