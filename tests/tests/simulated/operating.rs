//! Temporary changes, whole files, and the history.

use fleetcap_control_plane::state::{Change, Patch, SetLimit};
use fleetcap_tests::sim::{World, millis, secs};

fn cap(cap: u32) -> Patch {
    Patch { max_concurrent: Some(cap), ..Default::default() }
}

fn file(limits: impl IntoIterator<Item = (impl ToString, Patch)>) -> Change {
    let limits = limits.into_iter().map(|(name, patch)| (name.to_string().parse().unwrap(), patch)).collect();
    Change::ApplyLimits { limits, prune: true, more_follow: false }
}

fn set_for_a_minute(world: &mut World, patch: Patch) {
    let lasting = SetLimit::new(world.limits[0].clone(), patch);
    world.change(&Change::SetLimit(SetLimit { revert_after: Some(secs(60)), ..lasting }));
}

/// The cap, and the grace in milliseconds.
fn settings(world: &World) -> (u32, u128) {
    let settings = world.committed_state().limits.live(&world.limits[0]).unwrap().settings();
    (settings.max_concurrent, settings.grace.as_millis())
}

#[test]
fn a_temporary_change_ends_on_time_across_failovers() {
    let mut world = World::with_cap(50);
    set_for_a_minute(&mut world, cap(10));
    for _ in 0..2 {
        world.run_for(secs(10));
        world.crash(world.leader().unwrap(), secs(5));
        world.run_for(secs(10));
    }
    let took = world.expect("the revert", secs(21), |world| settings(world).0 == 50);
    assert!(took > millis(19_900), "{took:?}");
    let history =
        world.committed_state().history.records().iter().map(|record| record.revision.action.to_string());
    assert!(history.eq(["created", "changed", "reverted"]));
}

#[test]
fn another_temporary_change_keeps_the_way_back_and_a_lasting_one_takes_its_fields_out() {
    let mut world = World::with_cap(50);
    set_for_a_minute(&mut world, cap(10));
    world.run_for(secs(30));
    set_for_a_minute(&mut world, Patch { grace: Some(millis(1)), ..cap(5) });
    world.set(0, Patch { grace: Some(millis(2)), ..Default::default() });
    world.run_for(secs(59));
    assert_eq!(settings(&world), (5, 2));
    world.run_for(secs(2));
    assert_eq!(settings(&world), (50, 2));
}

#[test]
fn a_file_leaves_an_override_in_force_and_changes_what_it_goes_back_to() {
    let mut world = World::with_cap(50);
    set_for_a_minute(&mut world, cap(10));
    world.change(&file([("vendor", cap(50))]));
    assert_eq!(world.committed_state().history.records().len(), 2);
    world.change(&file([("vendor", Patch { grace: Some(millis(7)), ..cap(60) })]));
    assert_eq!(settings(&world), (10, 7));
    world.run_for(secs(61));
    assert_eq!(settings(&world), (60, 7));
}

#[test]
fn a_file_of_many_entries_takes_effect_whole_or_not_at_all_wherever_its_leader_dies() {
    let mut outcomes = std::collections::BTreeSet::new();
    for micros in (0..12_000).step_by(600) {
        let mut world = World::with_cap(50);
        let (leader, limits) = (world.leader().unwrap(), (0..6_000).map(|n| (format!("{n:060}"), cap(1))));
        // All its entries are sent at once, so only losses on the way can leave a part of them.
        world.random.seed(micros);
        world.make_network_flaky(millis(1));
        world.send_change(leader, file(limits));
        world.run_for(std::time::Duration::from_micros(micros));
        world.crash(leader, secs(60));
        world.run_for(secs(5));
        world.change(&Change::ApplyLimits { limits: Vec::new(), prune: false, more_follow: false });
        outcomes.insert(world.committed_state().limits.after("").count());
    }
    assert_eq!(outcomes, [1, 6_000].into());
}

#[test]
fn the_history_keeps_only_the_latest_changes() {
    let mut world = World::with_cap(50);
    for max in [1, 2] {
        world.change(&file((0..6_000).map(|n| (n, cap(max)))));
    }
    world.run_for(secs(1));
    assert!(world.count("large state compared") >= 3);
    let history = world.committed_state().history.records();
    assert_eq!((history.len(), history.back().unwrap().sequence), (10_000, 12_002));
}
