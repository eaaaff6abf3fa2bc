//! Tests in simulated time, which is where timings are asserted.

mod arbitrary;
mod pooling;
mod rules_for_agents;
mod rules_for_leaders;
mod scenarios;
mod seeds;

use fleetcap_tests::sim::{Load, World, secs};

/// A default cluster whose pods each have this steady load, and have settled into it.
fn fleet(cap: u32, erlangs: &[f64]) -> World {
    let mut world = World::with_cap(cap);
    for &erlangs in erlangs {
        let pod = world.add_pod();
        world.set_load(pod, 0, (erlangs > 0.0).then(|| Load::steady(erlangs)));
    }
    world.run_for(secs(5));
    world.reset_outcomes();
    world
}

fn calls_of(world: &World, pod: usize) -> u32 {
    world.pods[pod].bulkheads[0].in_flight
}

fn permits_of(world: &World, pod: usize) -> u32 {
    world.pods[pod].bulkheads[0].pool.permits()
}

/// The same cases on every run.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
