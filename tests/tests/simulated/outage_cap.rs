//! The calls that a pod may run with no valid lease.

use std::sync::Arc;

use fleetcap_agent::pool::{LocalCap, Refusal};
use fleetcap_control_plane::{
    leader::Access,
    state::{Change, Patch},
};
use fleetcap_proto::words::{Mode, OnOutage};
use fleetcap_tests::sim::{Load, Wait, World, millis, secs};

use crate::{FOR_GOOD, QUEUED, calls_of, permits_of, refusals_in};

fn crash_all(world: &mut World, seconds: u64) {
    (0..3).for_each(|node| world.crash(node, secs(seconds)));
}

fn cancelled(world: &World, pod: usize) -> u64 {
    world.pods[pod].bulkheads[0].outcomes.cancelled
}

#[test]
fn a_pod_that_has_never_reached_the_cluster_runs_so_many_calls_over_all_its_keys() {
    for wait in [Wait::Try, Wait::Borrow, QUEUED] {
        let mut world = World::with_cap(1);
        crash_all(&mut world, 1_000);
        let pod = world.add_pod_with_outage_cap(3);
        world.run_for(millis(3_100));
        for key in ["", "a", "b", "a", ""] {
            world.offer_as(pod, ("", key), 1, secs(1), wait);
        }
        world.run_for(millis(500));
        assert_eq!(calls_of(&world, pod), 3);
        world.run_for(secs(1));
        let refused = world.pods[pod].bulkheads[0].outcomes.refusals_for(Refusal::NoLease);
        let expected = if matches!(wait, Wait::Queue { .. }) { (2, 0) } else { (0, 2) };
        assert_eq!((calls_of(&world, pod), refused), expected);
    }
}

#[test]
fn so_many_running_calls_outlive_the_lease_each_time_that_it_lapses() {
    let mut world = World::with_cap(5);
    let pod = world.add_pod_with_outage_cap(2);
    for lapse in 1..=3 {
        world.offer(pod, 0, 5 - calls_of(&world, pod), FOR_GOOD, QUEUED);
        world.expect("five calls", secs(1), |world| calls_of(world, pod) == 5);
        world.cut_pod(pod, secs(30));
        world.run_for(secs(40));
        assert_eq!((calls_of(&world, pod), cancelled(&world, pod)), (2, 3 * lapse));
    }
    let limit = world.view(0).unwrap();
    assert_eq!(limit.worst_case, Some(7));
}

#[test]
fn a_call_that_waits_for_the_local_cap_until_the_outage_is_over_needs_a_permit() {
    let mut world = World::with_cap(1);
    let [holder, pod] = [world.add_pod(), world.add_pod_with_outage_cap(5)];
    world.pods[pod].bulkheads[0].local_cap = Some(Arc::new(LocalCap::new(2)));
    world.offer(holder, 0, 1, secs(50), QUEUED);
    world.run_for(secs(1));
    world.offer(pod, 0, 5, secs(15), Wait::Queue { limit: 5, max_wait: secs(200) });
    world.cut_pod(pod, secs(11));
    let admitted = |world: &World| world.pods[pod].bulkheads[0].outcomes.admitted;
    world.run_for(secs(45));
    assert_eq!(admitted(&world), 2);
    world.expect("the other three calls", secs(60), |world| admitted(world) == 5);
}

#[test]
fn under_hold_it_runs_that_many_or_its_permits_if_those_are_more() {
    for (permits, outage_cap) in [(2, 5), (5, 2)] {
        let mut world = World::with_cap(permits);
        world.set(0, Patch { on_outage: Some(OnOutage::Hold), ..Default::default() });
        let pod = world.add_pod_with_outage_cap(outage_cap);
        world.offer(pod, 0, 20, secs(1), QUEUED);
        world.expect("its permits", secs(1), |world| permits_of(world, pod) == permits);
        crash_all(&mut world, 1_000);
        world.set_load(pod, 0, Load::steady(50.0));
        assert_eq!(world.run_until(secs(9), |world| calls_of(world, pod) > permits), None);
        world.expect("five calls", secs(2), |world| calls_of(world, pod) == 5);
        assert_eq!(world.run_until(secs(30), |world| calls_of(world, pod) > 5), None);
    }
}

#[test]
fn it_carries_new_pods_through_an_outage_and_the_recovery_and_then_ends() {
    let mut world = World::with_cap(10);
    world.set(0, Patch { on_outage: Some(OnOutage::Hold), ..Default::default() });
    let old = world.add_pod();
    world.offer(old, 0, 10, FOR_GOOD, QUEUED);
    world.run_for(secs(1));
    crash_all(&mut world, 20);
    world.kill_pod(old);
    let pods = [(); 3].map(|()| world.add_pod_with_outage_cap(4));
    for step in 0..400 {
        let at = world.now + secs(3) + step * millis(100);
        pods.iter().for_each(|pod| world.offer_at(at, *pod, 0, millis(250), Wait::Borrow));
    }
    world.run_for(secs(28));
    let limit = world.view(0).unwrap();
    assert_eq!((&*limit.condition, limit.worst_case), ("outage", Some(22)), "{limit:?}");
    world.run_for(secs(16));
    assert_eq!((refusals_in(&world), &*world.view(0).unwrap().condition), (0, "healthy"));

    pods.iter().for_each(|pod| world.offer(*pod, 0, 4, secs(1), Wait::Borrow));
    assert_eq!(world.run_until(secs(2), |world| world.in_flight(0) > 10), None);
}

#[test]
fn an_ordinary_election_does_not_open_it() {
    let mut world = World::with_cap(4);
    for _ in 0..5 {
        let pod = world.add_pod_with_outage_cap(4);
        world.set_load(pod, 0, Load::steady(10.0));
    }
    for fault in [World::crash, World::kill_node, World::stop_node, World::freeze_node] {
        let leader = world.leader().unwrap_or(0);
        fault(&mut world, leader, secs(5));
        assert_eq!(world.run_until(secs(20), |world| world.in_flight(0) > 4), None);
    }
}

#[test]
fn it_does_not_apply_to_a_limit_that_is_unknown_or_forbidden() {
    for refusal in [Refusal::UnknownLimit, Refusal::Unauthorized] {
        let mut world = World::with_cap(4);
        if refusal == Refusal::UnknownLimit {
            world.change(&Change::DeleteLimit { name: world.limits[0].clone(), if_version: None });
        }
        let pod = world.add_pod_with_outage_cap(4);
        if refusal == Refusal::Unauthorized {
            world.pods[pod].access = Arc::new(Access { limits: Some([].into()), ..Access::default() });
        }
        world.run_for(secs(1));
        crash_all(&mut world, 1_000);
        world.run_for(secs(20));
        world.offer(pod, 0, 1, secs(1), Wait::Borrow);
        world.run_for(secs(1));
        assert_eq!(world.pods[pod].bulkheads[0].outcomes.refusals_for(refusal), 1);
    }
}

#[test]
fn callers_that_queue_through_an_outage_get_the_next_leases_permits() {
    let mut world = World::with_cap(5);
    let pod = world.add_pod_with_outage_cap(2);
    world.offer(pod, 0, 8, FOR_GOOD, QUEUED);
    world.run_for(secs(1));
    world.cut_pod(pod, secs(30));
    world.run_for(secs(40));
    assert_eq!((calls_of(&world, pod), cancelled(&world, pod), refusals_in(&world)), (5, 3, 0));
}

#[test]
fn it_spares_no_call_that_only_observe_let_through() {
    let mode = |mode| Patch { mode: Some(mode), ..Default::default() };
    let mut world = World::with_cap(0);
    world.set(0, mode(Mode::Observe));
    let pod = world.add_pod_with_outage_cap(1);
    world.offer(pod, 0, 10, FOR_GOOD, Wait::Borrow);
    world.run_for(secs(1));
    world.set(0, mode(Mode::Enforce));
    world.run_for(secs(1));
    world.cut_pod(pod, FOR_GOOD);
    world.run_for(secs(20));
    assert_eq!(cancelled(&world, pod), 10);
}
