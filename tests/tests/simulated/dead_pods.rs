//! What a dead pod keeps from the living.

use std::{collections::BTreeMap, time::Duration};

use fleetcap_control_plane::state::Patch;
use fleetcap_tests::sim::{Load, Setup, Wait, World, millis, secs};

use crate::{FOR_GOOD, QUEUED, calls_of, fleet, idle_fleet, permits_of, refusals_in};

/// Once the living have attached to the next leader.
fn held_for_the_dead(world: &mut World) -> u32 {
    world.run_for(millis(500));
    world.view(0).unwrap().permit_states.unwrap().silent()
}

#[test]
fn a_pod_that_never_made_a_call_counts_for_nothing_on_a_small_cap() {
    for end_leader in [World::stop_node, World::kill_node] {
        let mut world = fleet(5, &[0.0; 2]);
        world.kill_pod(0);
        world.run_for(millis(20));
        let leader = world.leader().unwrap();
        end_leader(&mut world, leader, FOR_GOOD);
        assert_eq!(held_for_the_dead(&mut world), 0);
        world.offer(1, 0, 5, secs(1), Wait::Borrow);
        world.expect("all five", millis(20), |world| calls_of(world, 1) == 5);
    }
}

#[test]
fn a_pods_first_try_finds_a_permit_at_once_or_at_any_time_if_permits_are_plentiful() {
    for (cap, idle_for) in [(1, millis(900)), (10, secs(600))] {
        let mut world = World::with_cap(cap);
        world.add_pod();
        world.run_for(idle_for);
        world.offer(0, 0, 1, secs(1), Wait::Try);
        world.expect("the call", millis(1), |world| calls_of(world, 0) == 1);
    }
}

/// A pod that has had `burst` calls at once, and then `calls` for `span`. Nobody hears of its death.
fn silently_dead(cap: u32, burst: u32, calls: u32, span: Duration) -> World {
    let mut world = idle_fleet(cap, Patch::default(), 2);
    world.offer(0, 0, burst, millis(100), Wait::Borrow);
    world.run_for(secs(1));
    world.offer(0, 0, calls, FOR_GOOD, Wait::Borrow);
    // The other pod takes all that is idle.
    world.offer(1, 0, cap - calls, millis(100), QUEUED);
    world.run_for(span);
    assert_eq!(permits_of(&world, 0), calls);
    world.cut_pod(0, FOR_GOOD);
    world.kill_pod(0);
    world
}

#[test]
fn a_dead_pod_counts_for_what_it_held_after_a_handover_and_for_little_more_after_a_crash() {
    for (cap, calls, after_a_crash) in [(5, 1, 1), (50, 1, 1), (50, 4, 6), (50, 16, 22), (1_000, 100, 125)] {
        let mut world = silently_dead(cap, cap, calls, secs(60));
        world.stop_node(world.leader().unwrap(), FOR_GOOD);
        assert_eq!(held_for_the_dead(&mut world), calls);

        let mut world = silently_dead(cap, cap, calls, secs(60));
        world.kill_node(world.leader().unwrap(), FOR_GOOD);
        world.run_for(millis(500));
        assert_eq!(world.view(0).unwrap().leases[0].permits(), after_a_crash, "{calls} of {cap}");
    }
}

#[test]
fn a_burst_that_was_not_much_above_a_dead_pods_use_counts_for_under_three_minutes() {
    for (span, after_a_crash) in [(secs(60), 39), (secs(170), 22)] {
        let mut world = silently_dead(50, 30, 16, span);
        world.kill_node(world.leader().unwrap(), FOR_GOOD);
        world.run_for(millis(500));
        assert_eq!(world.view(0).unwrap().leases[0].permits(), after_a_crash, "after {span:?}");
    }
}

#[test]
fn a_pod_that_keeps_dying_strands_about_two_shares_at_most() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (cap, pods) = ([8, 50, 400][random.usize(..3)], random.u32(4..30));
        let (grace, interval) = (secs([5, 90][random.usize(..2)]), millis(random.u64(300..4_000)));
        let mut world = World::new(Setup { seed, ..Setup::default() });
        world.set(0, Patch { max_concurrent: Some(cap), grace: Some(grace), ..Default::default() });
        let share = f64::from(cap) / f64::from(pods);
        let wait = [Wait::Borrow, QUEUED][random.usize(..2)];
        for _ in 0..pods {
            let pod = world.add_pod();
            world.set_load(pod, 0, Load { wait, ..Load::steady(0.7 * share) });
        }
        let (mut dying, mut held_at_death) = (0, Vec::new());
        for _ in 0..60 {
            world.run_for(interval);
            let limit = world.view(0).unwrap();
            let stranded = limit.permit_states.unwrap().silent();
            // Nothing marks the first two runs, so they have what any pod may have.
            let of_two_runs = 2 * held_at_death.iter().max().unwrap_or(&0);
            assert!(stranded <= of_two_runs.max(share.ceil() as u32), "seed {seed}: {stranded}");
            assert!(f64::from(stranded) <= 2.0 * share + 4.0 * share.sqrt() + 2.0, "seed {seed}: {stranded}");
            assert_eq!(limit.pods(), pods, "seed {seed}");
            held_at_death.push(permits_of(&world, dying));
            dying = world.restart_pod(dying);
        }
    }
}

#[test]
fn a_pod_that_has_stopped_dying_gets_all_that_it_wants_once_its_dead_runs_have_expired() {
    let mut world = fleet(10, &[0.0, 0.0]);
    let mut pod = 0;
    for _ in 0..4 {
        pod = world.restart_pod(pod);
        world.offer(pod, 0, 3, FOR_GOOD, Wait::Borrow);
        world.run_for(secs(1));
    }
    assert_eq!((calls_of(&world, pod), refusals_in(&world)), (0, 8));
    let limit = world.view(0).unwrap();
    assert_eq!((limit.pods(), limit.in_flight(), limit.granted()), (2, 0, 5));
    world.offer(pod, 0, 10, FOR_GOOD, QUEUED);
    world.expect("all ten", secs(17), |world| calls_of(world, pod) == 10);
}

#[test]
fn live_processes_that_share_a_name_are_not_held_back_even_when_all_lose_their_streams() {
    let mut world = fleet(50, &[0.0; 10]);
    let namesakes = [(); 6].map(|()| world.add_pod_as("host".into(), 0));
    namesakes.iter().for_each(|pod| world.set_load(*pod, 0, Load::steady(3.0)));
    for _ in 0..10 {
        world.run_for(secs(2));
        namesakes.iter().for_each(|pod| world.reset_stream(*pod));
        world.run_for(secs(2));
        world.kill_node(world.leader().unwrap(), secs(1));
    }
    assert_eq!(refusals_in(&world), 0);
}

#[test]
fn a_long_grace_is_waited_for_only_until_a_new_agent_has_ended_the_calls_that_began_under_it() {
    let grace = |seconds| Patch { grace: Some(secs(seconds)), ..Default::default() };
    let waits = |world: &World| {
        let leases = world.committed_state().leases.all();
        leases.map(|(_, it)| (it.pod.to_string(), it.longest_lifetime.as_secs())).collect::<BTreeMap<_, _>>()
    };
    let mut world = World::with_cap(100);
    world.set(0, grace(600));
    let [busy, slow, old] = [(); 3].map(|()| world.add_pod());
    world.pods[old].capabilities = None;
    [busy, slow, old].into_iter().for_each(|pod| world.set_load(pod, 0, Load::steady(20.0)));
    world.offer(slow, 0, 1, secs(60), QUEUED);
    world.run_for(secs(5));
    world.set(0, grace(5));
    world.run_for(secs(50));
    assert!(waits(&world).into_values().eq([15, 610, 610]));
    world.run_for(secs(10));
    assert!(waits(&world).into_values().eq([15, 15, 610]));
    world.kill_pod(slow);
    world.expect("its expiry", secs(16), |world| waits(world).len() == 2);
}

#[test]
fn a_lease_expires_at_once_if_its_shortening_is_applied_after_the_shorter_wait_is_over() {
    let grace = |seconds| Patch { grace: Some(secs(seconds)), ..Default::default() };
    let mut world = idle_fleet(10, grace(600), 1);
    world.offer(0, 0, 1, secs(5), QUEUED);
    world.run_for(secs(1));
    world.set(0, grace(5));
    world.run_for(secs(1));
    (0..world.nodes.len()).for_each(|node| world.stall_disk(node, secs(40)));
    world.run_for(secs(10));
    world.kill_pod(0);
    world.run_for(secs(29));
    assert_eq!((world.count("wait for a lease shortened"), world.count("expiry")), (0, 0));
    world.expect("its expiry", secs(2), |world| world.committed_state().leases.count() == 0);
}

#[test]
fn a_pod_that_keeps_dying_has_one_share_over_all_its_keys() {
    let mut world = fleet(50, &[0.0; 10]);
    let mut pod = 9;
    for _ in 0..2 {
        pod = world.restart_pod(pod);
        world.run_for(secs(1));
    }
    (0..30).for_each(|key| world.offer_as(pod, ("", &key.to_string()), 1, secs(1), QUEUED));
    assert_eq!(world.run_until(secs(12), |world| calls_of(world, pod) > 5), None);
    assert_eq!(world.pods[pod].bulkheads[0].outcomes.admitted, 30);
}
