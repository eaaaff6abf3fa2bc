//! Reservations, maximums and shares, across a fleet.

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::state::{self, Patch};
use fleetcap_tests::{
    arrivals::CallLength,
    sim::{Load, Names, Scope::Class, Setup, Wait, World, millis, secs},
};

use crate::{QUEUED, idle_fleet, mean_of};

const WEB: Names = Names { classes: &["web"], keys: &[""] };
const JOBS: Names = Names { classes: &["jobs"], keys: &[""] };

/// Each is `reserved`, `lendable`, `max` and `share`.
fn classes(web: (u32, u32, Option<u32>, u32), jobs: (u32, u32, Option<u32>, u32)) -> Patch {
    let record = |(reserved, lendable, max, share)| state::Class { reserved, lendable, max, share };
    let by_name = [("web".into(), record(web)), ("jobs".into(), record(jobs))].into();
    Patch { classes: Some(by_name), ..Default::default() }
}

fn flood(world: &mut World, pods: std::ops::Range<usize>, names: Names, call_ms: u64) {
    let load = Load { erlangs: 40.0, length: CallLength::Uniform(millis(call_ms)), wait: QUEUED };
    pods.for_each(|pod| world.add_load(pod, 0, load, names));
}

#[test]
fn a_class_is_refused_nothing_within_its_unlent_reservation_while_others_saturate_the_limit() {
    for (reserved, lendable) in [(24, 12), (12, 0)] {
        let mut world = idle_fleet(30, classes((reserved, lendable, None, 1), (6, 0, None, 1)), 20);
        flood(&mut world, 0..4, JOBS, 2_000);
        world.run_for(secs(5));
        assert_eq!(world.in_flight_of(Class("jobs")), 18, "all that may be lent is lent");

        // Twelve users, each of whom calls through any pod, and again a moment after the call has ended.
        let mut free_at = [world.now; 12];
        for _ in 0..3_000 {
            let user = (0..12).min_by_key(|user| free_at[*user]).unwrap();
            world.run_for(free_at[user].since(world.now));
            let (pod, length) = (world.random.usize(4..20), millis(world.random.u64(20..300)));
            world.offer_as(pod, ("web", ""), 1, length, Wait::Borrow);
            free_at[user] = world.now + length + millis(25);
        }
        world.run_for(secs(1));
        let outcomes = world.pods[4..].iter().map(|pod| &pod.bulkheads[0].outcomes);
        assert_eq!(outcomes.map(|it| it.admitted).sum::<u64>(), 3_000);
    }
}

#[test]
fn what_was_lent_comes_back_as_the_borrowers_calls_end_and_none_is_cancelled() {
    let mut world = idle_fleet(30, classes((24, 12, None, 1), (6, 0, None, 1)), 6);
    (0..4).for_each(|pod| world.offer_as(pod, ("jobs", ""), 50, secs(3), QUEUED));
    world.run_for(secs(1));
    assert_eq!(world.in_flight_of(Class("jobs")), 18);

    (4..6).for_each(|pod| world.offer_as(pod, ("web", ""), 12, secs(20), QUEUED));
    world.expect("the unlent part", millis(50), |world| world.in_flight_of(Class("web")) == 12);
    world.expect("the borrowers' calls to end", secs(3), |world| world.in_flight_of(Class("jobs")) < 18);
    let ends = secs(1) + millis(20);
    let calls = |world: &World| ["web", "jobs"].map(|class| world.in_flight_of(Class(class)));
    world.expect("the lent part", ends, |world| calls(world) == [24, 6]);
    assert_eq!(world.count("call cancelled for a lost lease"), 0);
}

#[test]
fn a_busy_class_that_does_not_queue_keeps_its_lendable_part_and_lends_it_again_when_idle() {
    let mut world = idle_fleet(30, classes((24, 20, None, 1), (0, 0, None, 1)), 6);
    flood(&mut world, 0..3, JOBS, 500);
    world.run_for(secs(3));
    (3..6).for_each(|pod| world.add_load(pod, 0, Load::steady(4.0), WEB));
    world.run_for(secs(3));
    world.reset_outcomes();
    world.run_for(secs(30));
    let outcomes = || world.pods[3..].iter().map(|pod| &pod.bulkheads[0].outcomes);
    let (refused, admitted): (u64, u64) =
        (outcomes().map(|it| it.refusals()).sum(), outcomes().map(|it| it.admitted).sum());
    assert!(refused * 100 < admitted * 3, "{refused} of {admitted}");

    (3..6).for_each(|pod| world.set_load(pod, 0, None));
    world.expect("the loan", secs(8), |world| world.in_flight_of(Class("jobs")) == 26);
}

#[test]
fn what_is_not_reserved_is_split_by_share_with_calls_that_name_no_class() {
    let mut world = idle_fleet(60, classes((10, 10, None, 3), (0, 0, None, 1)), 6);
    flood(&mut world, 0..1, WEB, 200);
    flood(&mut world, 0..1, WEB, 200);
    flood(&mut world, 1..5, JOBS, 200);
    flood(&mut world, 5..6, Names::NONE, 200);
    world.run_for(secs(3));
    let [web, jobs] =
        ["web", "jobs"].map(|class| mean_of(&mut world, 5, |world| world.in_flight_of(Class(class))));
    assert!((web - 40.0).abs() < 1.5 && (jobs - 10.0).abs() < 1.5, "{web} and {jobs}");
    assert!(mean_of(&mut world, 5, |world| world.in_flight(0)) > 58.0);
}

#[test]
fn a_class_reaches_its_max_and_a_lower_one_is_enforced_by_draining() {
    let mut world = idle_fleet(30, classes((0, 0, None, 1), (0, 0, Some(12), 1)), 4);
    flood(&mut world, 0..4, JOBS, 1_000);
    world.run_for(secs(3));
    assert!(mean_of(&mut world, 3, |world| world.in_flight_of(Class("jobs"))) > 11.5);
    world.set(0, classes((0, 0, None, 1), (0, 0, Some(4), 1)));
    assert!(!world.view(0).unwrap().enforced());
    world.expect("the drain", secs(3), |world| world.view(0).unwrap().enforced());
    assert!(mean_of(&mut world, 3, |world| world.in_flight_of(Class("jobs"))) > 3.5);
}

#[test]
fn an_unknown_class_is_refused_by_name_until_it_is_defined() {
    let mut world = idle_fleet(30, Patch::default(), 1);
    world.add_load(0, 0, Load { wait: QUEUED, ..Load::steady(2.0) }, WEB);
    world.run_for(secs(3));
    let outcomes = &world.pods[0].bulkheads[0].outcomes;
    assert!(outcomes.admitted == 0 && outcomes.refused.keys().eq([&Refusal::UnknownClass]));
    world.set(0, classes((0, 0, None, 1), (0, 0, None, 1)));
    world.expect("a call", secs(2), |world| world.in_flight(0) > 0);
}

#[test]
fn a_call_is_not_refused_while_an_idle_permit_is_being_taken_back_for_its_class() {
    // The class's demand must be reported with its first borrow, and its ceiling be logged before a drain is answered.
    for pause in (0..10).map(|step| millis(100 * step)) {
        let mut world = World::new(Setup { nodes: 1, round_trip: millis(20), ..Setup::default() });
        world.set(0, Patch { max_concurrent: Some(1), ..classes((0, 0, None, 1), (1, 1, None, 1)) });
        let [holder, caller] = [world.add_pod(), world.add_pod()];
        world.run_for(secs(5));
        world.offer(holder, 0, 1, millis(10), QUEUED);
        world.run_for(secs(5) + pause);
        assert_eq!(crate::permits_of(&world, holder), 1);
        world.offer_as(caller, ("jobs", ""), 1, secs(5), Wait::Borrow);
        world.expect("the call", secs(1), |world| world.in_flight(0) == 1);
    }
}
