//! A rate in use. The checker counts the calls in every window throughout.

use std::time::Duration;

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::state::{Class, Patch};
use fleetcap_proto::{
    Capabilities, Rate, SlotName,
    words::{Mode, OnPushback},
};
use fleetcap_tests::{
    arrivals::CallLength,
    sim::{Load, Setup, Wait, World, millis, secs},
    trials::{Config, for_each_seed, judge_over, run_many},
};

use crate::{FOR_GOOD, refusals_in};

pub const BRIEF: Duration = millis(20);
pub const PATIENT: Wait = Wait::Queue { limit: 100, max_wait: FOR_GOOD };

pub fn rate(text: &str) -> Patch {
    Patch { max_rate: Some(Some(text.parse().unwrap())), ..Default::default() }
}

/// A default cluster with these settings, and so many idle pods.
pub fn fleet_with(settings: Patch, pods: usize) -> World {
    let mut world = World::new(Setup::default());
    world.set(0, settings);
    (0..pods).for_each(|_| _ = world.add_pod());
    world.run_for(secs(3));
    world
}

/// Brief calls at so many a second.
pub fn calls_per_second(calls: f64, wait: Wait) -> Load {
    Load { erlangs: calls * BRIEF.as_secs_f64(), length: CallLength::Fixed(BRIEF), wait }
}

/// Offers brief calls all at once, and says how many the vendor got.
pub fn burst(world: &mut World, pod: usize, key: &str, calls: u32) -> u64 {
    let before = world.vendor.taken;
    world.offer_as(pod, ("", key), calls, BRIEF, Wait::Borrow);
    world.run_for(millis(400));
    world.vendor.taken - before
}

/// How many calls the vendor gets in that time.
pub fn taken_in(world: &mut World, time: Duration) -> u64 {
    let before = world.vendor.taken;
    world.run_for(time);
    world.vendor.taken - before
}

fn time_to_room(world: &World, pod: usize, key: &str) -> Duration {
    let pool = world.pods[pod].bulkheads[0].pool.group.pool(&SlotName::unchecked("", key));
    pool.hints.room_at().since(world.clock_of(pod))
}

#[test]
fn a_refusal_says_when_there_is_room_for_the_limit_and_for_a_key_even_after_the_pod_has_left() {
    for leaves in [false, true] {
        let mut world = fleet_with(Patch { per_key_max: Some(Some(50)), ..rate("120/1m") }, 2);
        assert_eq!(burst(&mut world, 0, "early", 30), 30);
        world.run_for(secs(20));
        assert_eq!([burst(&mut world, 0, "late", 60), burst(&mut world, 0, "", 60)], [50, 40]);
        if leaves {
            world.shut_down_pod(0);
        }
        world.run_for(secs(10));
        for (key, seconds) in [("late", 49..52), ("other", 28..31)] {
            assert_eq!(burst(&mut world, 1, key, 1), 0);
            assert!(seconds.contains(&time_to_room(&world, 1, key).as_secs()), "{key}");
        }
        assert_eq!(world.pods[1].bulkheads[0].outcomes.refusals_for(Refusal::RateExceeded), 2);
        let shown = world.view(0).unwrap();
        assert_eq!((shown.in_flight(), shown.max_concurrent, shown.max_rate()), (120, None, "120/1m"));

        // The pods' clocks may differ by 1%.
        world.run_for(time_to_room(&world, 1, "other").mul_f64(1.01));
        assert_eq!(burst(&mut world, 1, "other", 1), 1);
    }
}

#[test]
fn a_try_is_told_that_the_rate_is_used_up_only_once_the_leader_has_said_so() {
    let mut world = fleet_with(rate("5/1m"), 2);
    assert_eq!(burst(&mut world, 0, "", 5), 5);
    for _ in 0..2 {
        world.offer(1, 0, 1, BRIEF, Wait::Try);
        world.run_for(secs(2));
    }
    let refused = &world.pods[1].bulkheads[0].outcomes.refused;
    assert_eq!(*refused, [(Refusal::Full, 1), (Refusal::RateExceeded, 1)].into());
}

#[test]
fn a_long_call_takes_no_more_than_a_brief_one_and_is_never_cancelled() {
    let mut world = fleet_with(rate("10/1s"), 1);
    world.offer(0, 0, 50, FOR_GOOD, PATIENT);
    world.expect("every call", millis(4_400), |world| world.in_flight(0) == 50);
    world.cut_pod(0, secs(60));
    world.run_for(secs(40));
    assert_eq!((burst(&mut world, 0, "", 1), world.in_flight(0)), (0, 50));
}

#[test]
fn queued_callers_use_nine_tenths_of_the_rate_even_with_more_pods_than_calls() {
    for (text, pods) in [("100/1s", 10), ("10/1s", 30), ("1/1s", 5), ("120/1m", 4), ("5/1m", 40)] {
        let (mut world, Rate { calls, window }) = (fleet_with(rate(text), pods), text.parse().unwrap());
        let each = 3.0 * f64::from(calls) / window.as_secs_f64() / pods as f64;
        (0..pods).for_each(|pod| world.set_load(pod, 0, calls_per_second(each, PATIENT)));
        world.run_for(3 * window);
        let used = taken_in(&mut world, 30 * window) as f64 / f64::from(30 * calls);
        assert!(used >= 0.9, "{text}: {used}");
    }
}

#[test]
fn nine_calls_in_ten_wait_on_no_message_in_a_steady_pod_with_thirty_a_window() {
    let cases = [(1, 1), (3, 1), (10, 1), (40, 1), (5, 20)];
    let local = for_each_seed(0..cases.len() as u64, 2, |case| {
        let (pods, seconds) = cases[case as usize];
        let config = Config::plain(43 * pods, pods as usize, 0.7, BRIEF, millis(1)).as_rate(secs(seconds));
        judge_over(&config, 30 * secs(seconds)).ours.local
    });
    assert!(local.iter().all(|percent| *percent >= 90.0), "{local:?}");
}

#[test]
fn random_rates_are_pooled_as_well_as_by_one_sliding_window() {
    for (config, verdict) in
        run_many(0..16, 2, |seed| Config::draw_rate(seed, (seed % 2 == 0).then_some(0.7)))
    {
        assert!(verdict.worst().1 <= 1.0, "{config}\n{verdict}");
    }
}

#[test]
fn batch_work_cannot_use_up_what_is_reserved() {
    let classes =
        [("web".into(), Class { reserved: 40, ..Default::default() }), ("batch".into(), Class::default())];
    let mut world = fleet_with(Patch { classes: Some(classes.into()), ..rate("120/1m") }, 2);
    world.offer_as(0, ("batch", ""), 100, BRIEF, PATIENT);
    assert_eq!(taken_in(&mut world, secs(20)), 80);
    world.offer_as(1, ("web", ""), 41, BRIEF, Wait::Borrow);
    assert_eq!((taken_in(&mut world, secs(1)), refusals_in(&world)), (40, 1));
}

#[test]
fn a_dead_pods_permits_come_back_a_lease_and_a_window_later() {
    let mut world = fleet_with(rate("10/1m"), 2);
    world.offer(0, 0, 10, BRIEF, PATIENT);
    world.run_for(secs(1));
    world.cut_pod(0, FOR_GOOD);
    world.offer(1, 0, 10, BRIEF, PATIENT);
    let took = world.expect("the expiry", secs(74), |world| world.vendor.taken == 20);
    assert!(took > secs(70), "{took:?}");
}

#[test]
fn with_a_process_for_each_call_a_new_leader_loses_under_a_twentieth_of_a_window() {
    let [calm, changed] = [false, true].map(|kills| {
        let mut world = fleet_with(rate("30/1m"), 0);
        for call in 0..90 {
            let pod = world.add_pod();
            world.offer(pod, 0, 1, BRIEF, PATIENT);
            world.expect("its call", secs(120), |world| world.vendor.taken > call);
            world.shut_down_pod(pod);
            if kills && call == 45 {
                world.kill_node(world.leader().unwrap(), secs(5));
            }
            world.run_for(millis(1_500));
            assert!(!world.pods[pod].is_alive(), "a process need not wait for its permit to cool");
        }
        let took = world.now;
        world.expect("an empty log", secs(65), |world| world.committed_state().record_count() == 1);
        took
    });
    assert!(changed.since(calm) < secs(3), "{calm:?} and {changed:?}");
}

#[test]
fn a_closed_leases_permits_stay_spent_through_an_election_and_a_restart_of_every_node() {
    let mut world = fleet_with(Patch { per_key_max: Some(Some(4)), ..rate("10/1m") }, 2);
    assert_eq!([burst(&mut world, 0, "k", 5), burst(&mut world, 0, "", 3)], [4, 3]);
    world.shut_down_pod(0);
    world.run_for(secs(1));
    world.kill_node(world.leader().unwrap(), secs(1));
    world.run_for(secs(5));
    assert_eq!([burst(&mut world, 1, "k", 1), burst(&mut world, 1, "", 1)], [0, 1]);
    (0..3).for_each(|node| world.crash(node, secs(1)));
    world.run_for(secs(5));
    assert_eq!(burst(&mut world, 1, "", 5), 2);
    world.run_for(secs(62));
    assert_eq!([burst(&mut world, 1, "k", 5), burst(&mut world, 1, "", 9)], [4, 6]);
}

#[test]
fn a_pod_with_too_many_keys_to_list_leaves_its_lease_to_expire() {
    let mut world = fleet_with(Patch { per_key_max: Some(Some(1)), ..rate("5000/1m") }, 2);
    (0..1_000).for_each(|key| world.offer_as(0, ("", &key.to_string()), 1, BRIEF, PATIENT));
    assert_eq!(taken_in(&mut world, secs(10)), 1_000);
    world.shut_down_pod(0);
    world.expect("its exit", secs(4), |world| !world.pods[0].is_alive());
    world.offer_as(1, ("", "7"), 1, BRIEF, PATIENT);
    let took = world.expect("the expiry", secs(74), |world| world.vendor.taken > 1_000);
    assert!(took > secs(60));
}

#[test]
fn an_agent_that_cannot_keep_a_rate_gets_no_lease_and_an_outage_cap_does_not_apply() {
    let mut world = fleet_with(rate("10/1s"), 0);
    let (old, new) = (world.add_pod(), world.add_pod_with_outage_cap(5));
    world.pods[old].capabilities = Some(Capabilities::UNSTATED.and(Capabilities::PUSHBACK));
    world.run_for(secs(2));
    assert_eq!([burst(&mut world, old, "", 3), burst(&mut world, new, "", 3)], [0, 3]);
    world.cut_pod(new, secs(60));
    world.run_for(secs(11));
    assert_eq!(burst(&mut world, new, "", 3), 0);
    assert!(world.pods.iter().all(|pod| pod.bulkheads[0].outcomes.refusals_for(Refusal::NoLease) == 3));
}

#[test]
fn observe_counts_what_enforcing_refuses_and_advise_finds_the_busiest_window() {
    for wait in [Wait::Borrow, Wait::Queue { limit: 5, max_wait: secs(3) }] {
        let [observed, enforced] = [Mode::Observe, Mode::Enforce].map(|mode| {
            let mut world = fleet_with(Patch { mode: Some(mode), ..rate("120/1m") }, 3);
            (0..3).for_each(|pod| world.set_load(pod, 0, calls_per_second(1.0, wait)));
            world.run_for(secs(900));
            assert_eq!(refusals_in(&world) == 0, mode == Mode::Observe);
            let (limit, advice) = (world.view(0).unwrap(), world.advice(0));
            assert!(
                (184.0..230.0).contains(&advice.concurrency()) && advice.refused_at_cap() > 0.3,
                "{advice:?}"
            );
            assert!((150..230).contains(&limit.demand()), "{}", limit.summary);
            // The two runs are offered different calls, so what they let through is the steadier measure.
            (world.vendor.taken - limit.would_refuse()) as f64
        });
        assert!((0.98..1.02).contains(&(observed / enforced)), "{observed} and {enforced}");
    }
}

#[test]
fn a_pause_stops_the_fleet_and_frees_no_spent_permit() {
    let mut world = fleet_with(Patch { on_pushback: Some(OnPushback::Pause), ..rate("100/1m") }, 2);
    assert_eq!(burst(&mut world, 0, "", 60), 60);
    world.vendor.waits = (1, None, secs(10));
    assert_eq!([burst(&mut world, 0, "", 1), burst(&mut world, 1, "", 1)], [0, 0]);
    world.offer(1, 0, 100, BRIEF, PATIENT);
    assert_eq!([taken_in(&mut world, secs(9)), taken_in(&mut world, secs(5))], [0, 39]);
}

#[test]
fn adapt_finds_the_rate_that_the_vendor_really_takes() {
    for (asked, real) in
        [("100/1s", "40/1s"), ("120/20s", "60/20s"), ("30/5s", "12/5s"), ("120/1m", "100/1m")]
    {
        let mut world = fleet_with(Patch { on_pushback: Some(OnPushback::Adapt), ..rate(asked) }, 5);
        let real @ Rate { calls, window } = real.parse().unwrap();
        (world.vendor.real_rate, world.vendor.answer_time) = (Some(real), millis(5));
        let each = f64::from(calls) / window.as_secs_f64();
        (0..5).for_each(|pod| world.set_load(pod, 0, calls_per_second(each, Wait::Borrow)));
        world.run_for(20 * window);
        let before = world.vendor.turned_away;
        let taken = taken_in(&mut world, 60 * window) as f64;
        let [used, turned_away] =
            [taken / f64::from(60 * calls), (world.vendor.turned_away - before) as f64 / taken];
        // A target up to 2% too high looks like a trickle of errors, and finding it costs a few more.
        assert!(used >= 0.85 && turned_away <= 0.025, "{asked}: {used} used and {turned_away} turned away");
    }
}
