//! Tests in simulated time, which is where timings are asserted.

mod access;
mod adapting;
mod arbitrary;
mod classes;
mod costs;
mod dead_pods;
mod diagnosis;
mod failover;
mod keys;
mod links;
mod membership;
mod observing;
mod operating;
mod outage_cap;
mod pauses;
mod picture;
mod pooling;
mod rate_changes;
mod rates;
mod rules_for_agents;
mod rules_for_leaders;
mod scenarios;
mod seeds;
mod trials;
mod upgrades;

use std::{sync::Arc, time::Duration};

use fleetcap_agent::{
    pool::{Groups, PodCaps, Pool},
    protocol::{Agent, Config},
};
use fleetcap_control_plane::state::Patch;
use fleetcap_proto::{Moment, SlotName};
use fleetcap_tests::sim::{Load, Wait, World, millis, secs};

const FOR_GOOD: Duration = secs(1_000);
const QUEUED: Wait = Wait::Queue { limit: 100, max_wait: secs(60) };

/// A default cluster with these settings, and so many idle pods.
fn idle_fleet(cap: u32, settings: Patch, pods: usize) -> World {
    let mut world = World::with_cap(cap);
    world.set(0, settings);
    (0..pods).for_each(|_| _ = world.add_pod());
    world.run_for(secs(1));
    world
}

/// An agent with no world around it, and its pool on the limit `vendor`.
fn lone_agent(now: Moment) -> (Agent, Arc<Pool>) {
    let (groups, limit) = (Groups::new(PodCaps::default(), |_| true), "vendor".parse().unwrap());
    let pool = groups.name(&limit).pool(&SlotName::default());
    let config =
        Config { pod: "pod".into(), program: String::new(), cancel_linger: millis(100), groups, seed: 1 };
    let mut agent = Agent::new(now, config);
    agent.add_limit(now, &limit);
    (agent, pool)
}

/// The mean of a reading over some time.
fn mean_of(world: &mut World, seconds: u32, read: impl Fn(&World) -> u32) -> f64 {
    let readings = (0..seconds * 100).map(|_| {
        world.run_for(secs(1) / 100);
        read(world)
    });
    f64::from(readings.sum::<u32>()) / f64::from(seconds * 100)
}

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

/// Of all pods, on the first limit.
fn refusals_in(world: &World) -> u64 {
    world.pods.iter().map(|pod| pod.bulkheads[0].outcomes.refusals()).sum()
}

fn permits_of(world: &World, pod: usize) -> u32 {
    world.pods[pod].bulkheads[0].pool.permits()
}

/// The same cases on every run.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
