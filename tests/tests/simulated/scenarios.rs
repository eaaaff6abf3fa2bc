//! What users see when something goes wrong, and for how long. All are on default settings.

use std::time::Duration;

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::state::{Change, Patch, SetLimit};
use fleetcap_proto::words::{Mode, OnOutage};
use fleetcap_tests::sim::{Load, Wait, World, millis, secs};

use crate::{FOR_GOOD, calls_of, fleet, permits_of};

const TTL: Duration = secs(10);
/// `(lease_ttl + grace) × 1.02`.
const EXPIRY: Duration = millis(15_300);
const PATIENT: Wait = Wait::Queue { limit: usize::MAX, max_wait: FOR_GOOD };

fn refused(world: &World, pod: usize, refusal: Refusal) -> u64 {
    world.pods[pod].bulkheads[0].outcomes.refusals_for(refusal)
}

/// Runs on past every deadline, and checks that no pod noticed anything.
fn assert_no_lease_lapses(world: &mut World) {
    let leases = |world: &World| world.pods.iter().map(|pod| pod.bulkheads[0].lease).collect::<Vec<_>>();
    let before = leases(world);
    world.run_for(3 * EXPIRY);
    assert_eq!(leases(world), before);
    for (index, pod) in world.pods.iter().enumerate() {
        let outcomes = &pod.bulkheads[0].outcomes;
        let noticed =
            (refused(world, index, Refusal::NoLease), outcomes.refused_with_permit, outcomes.cancelled);
        assert_eq!(noticed, (0, 0, 0), "pod {index}");
        assert!(outcomes.admitted > 0);
    }
}

#[test]
fn a_killed_pods_permits_are_usable_within_the_expiry_and_a_second() {
    let mut world = fleet(50, &[0.0, 100.0]);
    world.offer(0, 0, 20, FOR_GOOD, PATIENT);
    world.expect("20 for the doomed pod", secs(2), |world| calls_of(world, 0) == 20);
    world.kill_pod(0);
    let took = world.expect("all 50 for the other", EXPIRY + secs(1), |world| calls_of(world, 1) == 50);
    assert!(took > EXPIRY - secs(3), "they were freed while the pod could still have been using them");
}

#[test]
fn a_pod_that_joins_a_saturated_limit_has_its_share_within_a_second() {
    for (incumbents, wait) in [(1, Wait::Borrow), (9, Wait::Borrow), (1, Wait::Try), (4, PATIENT)] {
        let mut world = fleet(50, &vec![100.0; incumbents]);
        let newcomer = world.add_pod();
        world.set_load(newcomer, 0, Load { wait, ..Load::steady(100.0) });
        world.expect("a fair share", secs(1), |world| {
            calls_of(world, newcomer) >= 50 / (incumbents as u32 + 1)
        });
    }
}

#[test]
fn a_pod_that_exits_cleanly_has_passed_on_its_permits_just_after_its_last_call() {
    let mut world = fleet(50, &[100.0, 100.0]);
    world.shut_down_pod(0);
    world.expect("its last call", millis(201), |world| calls_of(world, 0) == 0);
    world.expect("the hand-over", millis(100), |world| {
        permits_of(world, 1) == 50 && !world.pods[0].is_alive()
    });
}

#[test]
fn one_idle_pod_of_ten_that_suddenly_wants_all_fifty_has_them_within_fifty_milliseconds() {
    let mut world = fleet(50, &[0.0; 10]);
    world.offer(3, 0, 50, secs(1), Wait::Borrow);
    world.expect("all 50", millis(50), |world| calls_of(world, 3) == 50);
}

#[test]
fn queued_calls_pass_one_permit_along_with_no_message_between_them() {
    let mut world = fleet(1, &[0.0]);
    world.offer(0, 0, 20, millis(50), PATIENT);
    world.expect("the first", millis(5), |world| world.in_flight(0) == 1);
    world.run_for(millis(20 * 50) + Duration::from_micros(1));
    assert_eq!((world.pods[0].bulkheads[0].outcomes.admitted, world.in_flight(0)), (20, 0));
}

#[test]
fn raising_a_paused_limit_wakes_waiters_at_once() {
    let mut world = fleet(50, &[0.0, 0.0]);
    world.set_cap(0, 0);
    world.run_for(secs(1));
    (0..2).for_each(|pod| world.offer(pod, 0, 20, FOR_GOOD, PATIENT));
    world.run_for(secs(5));
    world.set_cap(0, 50);
    world.expect("every waiter", millis(10), |world| world.in_flight(0) == 40);
}

#[test]
fn without_a_quorum_pods_use_their_permits_until_the_deadline_or_for_ever_under_hold() {
    for hold in [false, true] {
        let mut world = fleet(50, &[10.0, 10.0]);
        world.set(
            0,
            Patch {
                on_outage: Some(if hold { OnOutage::Hold } else { OnOutage::Stop }),
                ..Default::default()
            },
        );
        world.run_for(secs(3));
        (0..2).for_each(|node| world.crash(node, secs(60)));
        let stopped = world.run_until(secs(59), |world| refused(world, 0, Refusal::NoLease) > 0);
        assert!(if hold {
            stopped.is_none()
        } else {
            (TTL - millis(2_100)..TTL + millis(200)).contains(&stopped.unwrap())
        });
    }
}

#[test]
fn a_long_call_is_kept_by_a_healthy_pod_and_cancelled_by_a_cut_off_one_before_another_starts() {
    let mut world = fleet(1, &[0.0, 0.0]);
    world.offer(0, 0, 1, FOR_GOOD, PATIENT);
    world.run_for(secs(1));
    world.offer(1, 0, 1, FOR_GOOD, PATIENT);
    world.run_for(4 * TTL);
    assert_eq!(calls_of(&world, 0), 1);
    world.cut_pod(0, FOR_GOOD);
    let cancelled = world.expect("the cancellation", EXPIRY, |world| calls_of(world, 0) == 0);
    assert!(cancelled > TTL, "the grace was not used");
    world.expect("the other call", secs(1), |world| calls_of(world, 1) == 1);
}

#[test]
fn a_leader_that_is_killed_frozen_isolated_or_stalled_costs_no_call_and_no_lease() {
    let stall_and_write = |world: &mut World, node, duration| {
        world.stall_disk(node, duration);
        let name = "other".parse().unwrap();
        let change = SetLimit::new(name, Patch { max_concurrent: Some(1), ..Default::default() });
        world.send_change(node, Change::SetLimit(change));
    };
    let faults: [fn(&mut World, usize, Duration); 5] =
        [World::crash, World::freeze_node, World::suspend_node, World::isolate, stall_and_write];
    for fault in faults {
        let mut world = fleet(50, &[3.0; 8]);
        (0..4).for_each(|pod| world.pods[pod].relayed = true);
        let leader = world.leader().unwrap();
        fault(&mut world, leader, 2 * EXPIRY);
        assert_no_lease_lapses(&mut world);
        assert_ne!(world.leader(), Some(leader));
    }
}

#[test]
fn over_twenty_silent_deaths_of_the_leader_permits_move_again_within_two_seconds_at_the_median() {
    let mut world = fleet(50, &[3.5; 10]);
    let mut pauses: Vec<_> = std::iter::repeat_with(|| {
        world.crash(world.leader().unwrap(), secs(4));
        let granted =
            |world: &World| Some(world.nodes[world.leader()?].replica.as_ref()?.leader()?.counters().grants);
        let pause = world.expect("a grant", secs(6), |world| granted(world) > Some(0));
        world.run_for(secs(6));
        pause
    })
    .take(20)
    .collect();
    pauses.sort();
    assert!(pauses[10] < secs(2), "{pauses:?}");
    assert_no_lease_lapses(&mut world);
}

#[test]
fn a_pod_that_was_frozen_or_suspended_past_its_lease_admits_nothing_on_it_and_rejoins() {
    for pause in [World::freeze_pod, World::suspend_pod] {
        let mut world = fleet(10, &[50.0, 50.0]);
        pause(&mut world, 0, secs(60));
        let took = world.expect("its permits to move", secs(60), |world| calls_of(world, 1) == 10);
        world.run_for(secs(60) - took);
        let old_lease = world.pods[0].bulkheads[0].lease;
        world.reset_outcomes();
        world.expect("a call", secs(3), |world| world.pods[0].bulkheads[0].outcomes.admitted > 0);
        assert!(world.pods[0].bulkheads[0].lease != old_lease && refused(&world, 0, Refusal::NoLease) > 0);
    }
}

#[test]
fn an_agent_is_back_on_its_lease_before_its_deadline_whatever_happens_to_its_stream() {
    let mut world = fleet(50, &[3.0; 5]);
    world.reset_stream(0);
    world.stall_stream(1, [true, false], Duration::MAX);
    world.stall_stream(2, [false, true], Duration::MAX);
    world.stall_stream(3, [true, true], secs(20));
    world.cut_pod_from(4, world.leader(), FOR_GOOD);
    assert_no_lease_lapses(&mut world);
}

#[test]
fn five_hundred_agents_rejoin_within_seconds_of_a_long_outage_and_cause_no_election() {
    let mut world = fleet(1_000, &[0.0; 500]);
    (0..3).for_each(|node| world.crash(node, secs(120)));
    world.run_for(secs(110));
    let dials = |world: &World| world.pods.iter().map(|pod| pod.dials).sum::<u64>();
    for _ in 0..100 {
        let before = dials(&world);
        world.run_for(millis(100));
        assert!(dials(&world) - before < 200, "they dial in step");
    }
    world.expect("an election", secs(5), |world| world.leader().is_some());
    let elections = world.count("election");
    world.run_for(secs(2));
    let limit = world.view(0).unwrap();
    assert_eq!(limit.leases.iter().filter(|lease| lease.state == "active").count(), 500);
    world.run_for(secs(20));
    assert_eq!((world.count("election"), world.count("expiry")), (elections, 0));
}

#[test]
fn routine_renewals_share_few_quorum_rounds_and_hold_up_no_change() {
    let mut world = fleet(1_000, &[0.0; 200]);
    let before = world.count("heartbeat");
    world.run_for(secs(10));
    // Raft's own ten a second and twenty rounds, to each of two followers.
    assert!((200..=600).contains(&(world.count("heartbeat") - before)));
    for mode in [Mode::Observe, Mode::Enforce].repeat(10) {
        world.run_for(millis(107));
        world.set(0, Patch { mode: Some(mode), ..Default::default() });
        world.expect("every pod's change", millis(15), |world| {
            let mut observing = world.pods.iter().map(|pod| pod.bulkheads[0].pool.group.observing.is_on());
            observing.all(|is_on| is_on == (mode == Mode::Observe))
        });
    }
}

#[test]
fn an_evicted_pods_calls_end_with_its_lease_even_under_hold() {
    let mut world = fleet(1, &[0.0]);
    world.set(0, Patch { on_outage: Some(OnOutage::Hold), ..Default::default() });
    world.offer(0, 0, 1, FOR_GOOD, PATIENT);
    world.run_for(secs(1));
    world.change(&Change::EvictLease { lease: world.pods[0].bulkheads[0].lease, force: false });
    world.expect("the cancellation", EXPIRY + secs(1), |world| calls_of(world, 0) == 0);
}

#[test]
fn a_call_that_is_far_longer_than_a_lease_is_kept_by_a_healthy_pod() {
    let mut world = crate::idle_fleet(
        1,
        Patch { lease_ttl: Some(secs(1)), grace: Some(secs(0)), ..Default::default() },
        1,
    );
    world.offer(0, 0, 1, FOR_GOOD, PATIENT);
    world.run_for(secs(60));
    assert_eq!((calls_of(&world, 0), world.pods[0].bulkheads[0].outcomes.cancelled), (1, 0));
}

#[test]
fn a_limit_that_a_pod_releases_gets_its_permits_back_at_once_and_the_pod_keeps_its_stream() {
    let mut world = fleet(10, &[0.0]);
    world.offer(0, 0, 10, millis(100), Wait::Borrow);
    world.run_for(secs(1));
    let dials = world.pods[0].dials;
    assert_eq!(world.view(0).unwrap().granted(), 10);
    world.release_limit(0, 0);
    world.expect("the lease's end", millis(20), |world| world.committed_state().leases.count() == 0);
    world.run_for(secs(60));
    assert_eq!(world.committed_state().leases.count(), 0);
    for _ in 0..3 {
        world.release_limit(0, 0);
        world.resume_limit(0, 0);
        world.run_for(millis(100));
        assert_eq!((world.committed_state().leases.count(), world.pods[0].dials), (1, dials));
    }
}
