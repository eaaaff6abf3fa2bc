//! Calls go on flowing while the leader is replaced, or its disk is slow. All are on default settings.

use std::time::Duration;

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::state::{Change, Patch, SetLimit};
use fleetcap_proto::{SlotName, Version};
use fleetcap_tests::sim::{Load, Scope, Setup, Wait, World, millis, secs};

use crate::{FOR_GOOD, QUEUED, calls_of, fleet, refusals_in};

/// A fleet drawn at random, which offers one call at a time, so that the cap always has room.
fn quiet_fleet(seed: u64, longest_sync: Duration) -> World {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut world = World::new(Setup {
        seed,
        nodes: [3, 3, 5][random.usize(..3)],
        round_trip: Duration::from_micros(random.u64(200..2_000)),
        disk_write: longest_sync.mul_f64(0.05 + 0.95 * random.f64()),
        ..Setup::default()
    });
    world.set_cap(0, [5, 5, 50, 1_000][random.usize(..4)]);
    for _ in 0..random.usize(2..60) {
        let pod = world.add_pod();
        world.pods[pod].relayed = random.bool();
    }
    world.run_for(secs(2));
    world
}

/// Makes a call every 100 ms around the fault. Gives how long a call waited that began just after it, with no permit.
fn pause_after(world: &mut World, fault: fn(&mut World, usize, Duration)) -> Duration {
    for step in 0..40 {
        let pod = world.random.usize(..world.pods.len());
        world.offer_at(world.now + step * millis(100), pod, 0, millis(50), Wait::Borrow);
    }
    let lead = secs(1).mul_f64(1.0 + world.random.f64());
    world.run_for(lead);
    let began = world.now;
    fault(world, world.leader().unwrap(), secs(3));
    let key = began.0.to_string();
    world.offer_named(0, SlotName::unchecked("", &key), millis(1), Wait::Borrow);
    world.expect("a grant", secs(3), |world| world.in_flight_of(Scope::Key(&key)) > 0);
    let pause = world.now.since(began);
    world.run_for(secs(6));
    pause
}

fn pauses(longest_sync: Duration, fault: fn(&mut World, usize, Duration)) -> Vec<Duration> {
    let of_seed = |seed| {
        let mut world = quiet_fleet(seed, longest_sync);
        let pauses = [(); 3].map(|()| pause_after(&mut world, fault));
        assert_eq!((refusals_in(&world), world.count("expiry")), (0, 0), "seed {seed}: {pauses:?}");
        pauses
    };
    let mut pauses: Vec<_> = (0..60).flat_map(of_seed).collect();
    pauses.sort();
    pauses
}

#[test]
fn a_leader_that_is_stopped_costs_no_call_and_permits_move_again_within_fifty_milliseconds() {
    let pauses = pauses(millis(3), World::stop_node);
    assert!(pauses[pauses.len() - 1] < millis(50), "{pauses:?}");
}

#[test]
fn a_leader_that_is_killed_costs_no_call_and_permits_move_again_within_300_milliseconds() {
    let pauses = pauses(millis(30), World::kill_node);
    assert!(pauses[pauses.len() * 9 / 10] < millis(300), "{pauses:?}");
}

#[test]
fn one_follower_that_wrongly_takes_the_leader_for_gone_deposes_nobody() {
    let mut world = fleet(50, &[3.0; 8]);
    let (leader, elections) = (world.leader().unwrap(), world.count("election"));
    for round in 0..50 {
        world.reset_connection((leader + 1 + round % 2) % 3, leader);
        world.run_for(millis(337));
    }
    assert_eq!((world.count("election"), refusals_in(&world)), (elections, 0));
}

/// Keeps the log busy with another limit, and makes a call for a new key every 100 ms.
fn keep_writing(world: &mut World, duration: Duration) {
    let until = world.now + duration;
    while world.now < until {
        let patch = Patch { max_concurrent: Some(world.random.u32(1..100)), ..Default::default() };
        let change = Change::SetLimit(SetLimit::new("other".parse().unwrap(), patch));
        world.leader().into_iter().for_each(|leader| _ = world.send_change(leader, change.clone()));
        world.offer_named(0, SlotName::unchecked("", &world.now.0.to_string()), millis(10), Wait::Borrow);
        world.run_for(millis(100));
    }
}

#[test]
fn a_leader_whose_disk_is_much_slower_than_the_others_hands_over() {
    for slower in [150, 400, 700, 900, 5_000, 1_000_000].map(millis) {
        let mut world = fleet(50, &[3.0; 8]);
        let (slow, elections) = (world.leader().unwrap(), world.count("election"));
        world.slow_disk(slow, slower, FOR_GOOD);
        keep_writing(&mut world, secs(3));
        assert_ne!(world.leader(), Some(slow), "{slower:?}");
        world.reset_outcomes();
        keep_writing(&mut world, secs(30));
        let seen = (world.count("election") - elections, world.count("expiry"), refusals_in(&world));
        assert_eq!(seen, (1, 0, 0), "{slower:?}");
    }
}

#[test]
fn disks_that_are_equally_slow_cause_no_election_and_no_lapse() {
    for nodes in [1, 3, 5] {
        for sync in [1, 60, 200, 900, 4_000, 1_000_000].map(millis) {
            let mut world = World::new(Setup { nodes, ..Setup::default() });
            world.set(0, Patch { max_concurrent: Some(5), lease_ttl: Some(secs(1)), ..Default::default() });
            let pod = world.add_pod();
            world.offer(pod, 0, 1, FOR_GOOD, QUEUED);
            world.run_for(secs(1));
            let other = world.add_pod();
            world.run_for(secs(1));
            (0..nodes).for_each(|node| world.slow_disk(node, sync, FOR_GOOD));
            world.set_load(other, 0, Load::steady(1.0));
            keep_writing(&mut world, secs(60));
            let noticed = world.pods.iter().map(|pod| &pod.bulkheads[0].outcomes);
            let noticed = noticed.map(|it| it.cancelled + it.refusals_for(Refusal::NoLease)).sum::<u64>();
            assert_eq!((world.count("election"), noticed), (1, 0), "{nodes} nodes, {sync:?}");
            assert!(calls_of(&world, pod) >= 1);
        }
    }
}

#[test]
fn a_follower_acknowledges_no_entry_before_its_disk_has_it() {
    let mut world = World::with_cap(1);
    let leader = world.leader().unwrap();
    (0..3).filter(|node| *node != leader).for_each(|node| world.stall_disk(node, secs(5)));
    let committed = world.committed_index();
    let patch = Patch { max_concurrent: Some(2), ..Default::default() };
    world.send_change(leader, Change::SetLimit(SetLimit::new(world.limits[0].clone(), patch)));
    world.run_for(secs(4));
    assert_eq!(world.committed_index(), committed);
    world.expect("the commit", secs(5), |world| world.committed_index() > committed);
}

#[test]
fn a_leader_with_a_hung_disk_hands_over_even_if_its_ceilings_cannot_all_be_logged() {
    // At this version each ceiling takes an entry, here of about 300 bytes.
    let mut world = World::new(Setup { newest_version: Version::FIRST, ..Setup::default() });
    world.set_cap(0, 100_000);
    world.add_pod();
    world.run_for(secs(1));
    // Each key's second call leaves it a ceiling above its count.
    for key in 0..16_000 {
        world.offer_as(0, ("", &format!("{key:0250}")), 2, FOR_GOOD, QUEUED);
    }
    world.expect("every call", secs(20), |world| world.in_flight(0) == 32_000);
    let slow = world.leader().unwrap();
    world.stall_disk(slow, FOR_GOOD);
    keep_writing(&mut world, secs(3));
    assert!(world.leader().is_some_and(|leader| leader != slow));
}

#[test]
fn a_large_idle_fleet_attaches_again_by_turns_and_a_pod_with_a_caller_goes_first() {
    let mut world = crate::idle_fleet(50, Patch::default(), 2_000);
    world.run_for(secs(4));
    world.stop_node(world.leader().unwrap(), FOR_GOOD);
    (0..20).for_each(|pod| world.offer(pod, 0, 1, secs(1), Wait::Borrow));
    world.expect("their calls", millis(50), |world| world.in_flight(0) == 20);
    assert!(world.view(0).unwrap().pods() < 500);
    world.run_for(millis(400));
    assert_eq!(world.view(0).unwrap().pods(), 2_000);
}
