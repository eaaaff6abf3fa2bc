//! A rate that is changed, deleted or restored. The checker counts the calls in every window throughout.

use fleetcap_control_plane::state::{Change, Class, Patch};
use fleetcap_proto::{v1::Cap, words::Mode};
use fleetcap_tests::sim::{World, millis, secs};

use crate::{
    FOR_GOOD,
    costs::ask,
    rates::{BRIEF, PATIENT, burst, calls_per_second, fleet_with, rate, taken_in},
};

fn overloaded(settings: Patch) -> World {
    let mut world = fleet_with(settings, 2);
    (0..2).for_each(|pod| world.set_load(pod, 0, calls_per_second(20.0, PATIENT)));
    world.run_for(secs(5));
    world
}

/// In whole seconds.
fn time_to_enforce(world: &mut World) -> u64 {
    world.expect("the change", secs(300), |world| world.view(0).is_some_and(|it| it.enforced())).as_secs()
}

fn summary(world: &World) -> String {
    world.view(0).unwrap().summary
}

#[test]
fn a_higher_count_and_a_shorter_window_apply_at_once_and_a_lower_count_when_the_window_has_room() {
    let mut world = overloaded(rate("20/1m"));
    world.set(0, rate("50/1m"));
    assert_eq!((time_to_enforce(&mut world), taken_in(&mut world, secs(1))), (0, 30));
    world.set(0, rate("10/1m"));
    assert_eq!(summary(&world), "Lowering to 10/1m: 50 calls are still in the window");
    assert!((59..=61).contains(&time_to_enforce(&mut world)));
    world.set(0, rate("10/1s"));
    assert_eq!(time_to_enforce(&mut world), 0);
    assert!(taken_in(&mut world, secs(10)) >= 70);

    world.kill_pod(0);
    world.expect("an expiry on the shorter window", secs(12), |world| {
        world.committed_state().leases.count() == 1
    });
}

#[test]
fn a_longer_window_is_enforced_a_window_after_every_pod_has_heard_or_expired_or_left() {
    type Fault = fn(&mut World);
    let leave: Fault = |world| {
        (0..2).for_each(|pod| world.shut_down_pod(pod));
        world.run_for(secs(2));
    };
    for (fault, seconds) in
        [((|_| {}) as Fault, 60..=62), (|world| world.cut_pod(1, FOR_GOOD), 131..=135), (leave, 60..=62)]
    {
        let mut world = overloaded(rate("10/1s"));
        fault(&mut world);
        world.set(0, rate("10/1m"));
        let took = time_to_enforce(&mut world);
        assert!(seconds.contains(&took), "{took}");
    }
}

#[test]
fn when_both_numbers_change_the_stricter_of_each_applies_until_the_change_is_enforced() {
    let mut world = overloaded(Patch { per_key_max: Some(Some(1)), ..rate("2/1s") });
    world.set(0, Patch { per_key_max: Some(Some(30)), ..rate("120/1m") });
    assert!(taken_in(&mut world, millis(10_500)) <= 2);
    assert_eq!(summary(&world), "Tightening: 120/1m is enforced in 51 s, and 2/1m applies until then");
    time_to_enforce(&mut world);
    assert!(taken_in(&mut world, secs(1)) >= 118);

    // The pod that is cut off must not have 2 a second while the other's calls are still in the old window.
    world.cut_pod(1, secs(30));
    world.set(0, rate("2/1s"));
    assert_eq!((world.view(0).unwrap().rate_in_force.as_str(), taken_in(&mut world, secs(55))), ("2/1m", 0));
    time_to_enforce(&mut world);
    assert!(taken_in(&mut world, secs(12)) >= 18);
}

#[test]
fn undoing_a_longer_window_and_a_new_class_together_waits_for_the_calls_of_that_class() {
    let mut world = fleet_with(rate("20/10s"), 1);
    world.set(0, Patch { classes: Some([("jobs".into(), Class::default())].into()), ..rate("20/1m") });
    world.run_for(secs(1));
    assert_eq!(ask(&mut world, 0, ("jobs", ""), 1), None);
    world.set(0, Patch { classes: Some([].into()), ..rate("20/10s") });
    assert!((9..=11).contains(&time_to_enforce(&mut world)));
}

#[test]
fn leaving_observe_waits_for_the_observed_calls_to_leave_the_window() {
    let mut world = overloaded(Patch { mode: Some(Mode::Observe), ..rate("10/1m") });
    world.set(0, Patch { mode: Some(Mode::Enforce), ..Default::default() });
    world.run_for(secs(30));
    world.kill_node(world.leader().unwrap(), secs(1));
    assert!((60..=64).contains(&time_to_enforce(&mut world)));
}

#[test]
fn a_restored_rate_waits_a_window_more_than_the_rest_of_the_cluster() {
    let mut world = overloaded(rate("10/1m"));
    world.restore();
    world.run_for(secs(15));
    assert!(world.committed_state().restore_wait().is_none());
    world.set(0, rate("20/1m"));
    assert_eq!((world.view(0).unwrap().condition.as_str(), taken_in(&mut world, secs(55))), ("restored", 0));
    assert_eq!(world.pods[0].bulkheads[0].pool.hints.cap_met(), Cap::Limit);
    assert_eq!(taken_in(&mut world, secs(10)), 20);
}

#[test]
fn a_rate_that_is_deleted_and_made_again_remembers_its_calls_and_in_the_end_frees_its_name() {
    let mut world = fleet_with(rate("10/1m"), 1);
    let delete = Change::DeleteLimit { name: world.limits[0].clone(), if_version: None };
    assert_eq!(burst(&mut world, 0, "", 7), 7);
    world.change(&delete);
    world.run_for(secs(5));
    world.set(0, rate("10/1m"));
    world.run_for(secs(2));
    assert_eq!(burst(&mut world, 0, "", 7), 3);

    world.change(&delete);
    world.expect("the end of the tombstone", secs(65), |world| world.committed_state().limits.count() == 0);
    world.set_cap(0, 1);
    world.run_for(secs(2));
    world.offer(0, 0, 5, BRIEF, PATIENT);
    assert_eq!(taken_in(&mut world, secs(1)), 5);
}

#[test]
fn another_change_does_not_start_the_wait_for_a_window_again() {
    let mut world = overloaded(rate("10/1s"));
    world.set(0, rate("600/1m"));
    world.run_for(secs(40));
    world.set(0, Patch { lease_ttl: Some(secs(20)), ..rate("500/1m") });
    assert!((20..=21).contains(&time_to_enforce(&mut world)));
}

#[test]
fn a_shorter_window_frees_what_exited_pods_had_spent() {
    let mut world = fleet_with(rate("100/1h"), 2);
    assert_eq!(burst(&mut world, 0, "", 100), 100);
    world.shut_down_pod(0);
    world.run_for(secs(5));
    world.set(0, rate("100/1s"));
    world.run_for(millis(100));
    assert_eq!(burst(&mut world, 1, "", 100), 100);
}

#[test]
fn the_summary_says_what_is_used_up_and_what_a_change_waits_for() {
    let mut world = fleet_with(Patch { per_key_max: Some(Some(5)), ..rate("20/1m") }, 1);
    for _ in 0..5 {
        burst(&mut world, 0, "hot", 30);
    }
    assert!(summary(&world).starts_with("Saturated in part"), "{}", summary(&world));
    world.shut_down_pod(0);
    world.run_for(secs(15));
    assert_eq!(summary(&world), "Healthy: 5 of 20/1m spent");
    world.set(0, Patch { per_key_max: Some(Some(3)), ..Default::default() });
    assert_eq!(summary(&world), "Tightening: the window has more calls than the new settings allow");
}
