//! Temporary changes, whole files, and the history.

use fleetcap_proto::internal::{ApplyLimits, Change, SetLimit};
use fleetcap_tests::sim::{World, millis, secs};

fn cap(name: &str, cap: u32) -> SetLimit {
    SetLimit { name: name.into(), max_concurrent: Some(cap), ..Default::default() }
}

fn file(limits: Vec<SetLimit>) -> Change {
    Change::ApplyLimits(ApplyLimits { limits, prune: true, more_follow: false })
}

fn for_a_minute(settings: SetLimit) -> SetLimit {
    SetLimit { revert_after_ms: Some(60_000), ..settings }
}

/// The cap, and the grace.
fn settings(world: &World) -> (u32, u32) {
    let record = &world.committed_state().limit("vendor").unwrap().record;
    (record.max_concurrent, record.grace_ms)
}

#[test]
fn a_temporary_change_ends_on_time_across_failovers() {
    let mut world = World::with_cap(50);
    world.set(0, for_a_minute(cap("", 10)));
    for _ in 0..2 {
        world.run_for(secs(10));
        world.crash(world.leader().unwrap(), secs(5));
        world.run_for(secs(10));
    }
    let took = world.expect("the revert", secs(21), |world| settings(world).0 == 50);
    assert!(took > millis(19_900), "{took:?}");
    let history =
        world.committed_state().history().iter().map(|record| record.revision.clone().unwrap().action);
    assert!(history.eq(["created", "changed", "reverted"]));
}

#[test]
fn another_temporary_change_keeps_the_way_back_and_a_lasting_one_settles_its_fields() {
    let mut world = World::with_cap(50);
    world.set(0, for_a_minute(cap("", 10)));
    world.run_for(secs(30));
    world.set(0, for_a_minute(SetLimit { grace_ms: Some(1), ..cap("", 5) }));
    world.set(0, SetLimit { grace_ms: Some(2), ..Default::default() });
    world.run_for(secs(59));
    assert_eq!(settings(&world), (5, 2));
    world.run_for(secs(2));
    assert_eq!(settings(&world), (50, 2));
}

#[test]
fn a_file_leaves_an_override_in_force_and_changes_what_it_goes_back_to() {
    let mut world = World::with_cap(50);
    world.set(0, for_a_minute(cap("", 10)));
    world.change(&file(vec![cap("vendor", 50)]));
    assert_eq!(world.committed_state().history().len(), 2);
    world.change(&file(vec![SetLimit { grace_ms: Some(7), ..cap("vendor", 60) }]));
    assert_eq!(settings(&world), (10, 7));
    world.run_for(secs(61));
    assert_eq!(settings(&world), (60, 7));
}

#[test]
fn a_file_of_many_entries_takes_effect_whole_or_not_at_all_wherever_its_leader_dies() {
    let mut outcomes = std::collections::BTreeSet::new();
    for micros in (0..12_000).step_by(600) {
        let mut world = World::with_cap(50);
        let (leader, limits) =
            (world.leader().unwrap(), (0..6_000).map(|n| cap(&format!("{n:060}"), 1)).collect());
        world.send_change(leader, file(limits));
        world.run_for(std::time::Duration::from_micros(micros));
        world.crash(leader, secs(60));
        world.run_for(secs(5));
        world.change(&Change::ApplyLimits(ApplyLimits::default()));
        outcomes.insert(world.committed_state().limits_after("").count());
    }
    assert_eq!(outcomes, [1, 6_000].into());
}

#[test]
fn the_history_keeps_only_the_latest_changes() {
    let mut world = World::with_cap(50);
    for max in [1, 2] {
        world.change(&file((0..6_000).map(|n| cap(&n.to_string(), max)).collect()));
    }
    let history = world.committed_state().history();
    assert_eq!((history.len(), history.back().unwrap().sequence), (10_000, 12_002));
}
