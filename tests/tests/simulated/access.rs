//! What one caller's agents may hold.

use std::{collections::BTreeSet, sync::Arc};

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::{
    leader::Access,
    state::{Class, Patch},
};
use fleetcap_tests::sim::{Load, Names, World, secs};

use crate::{calls_of, permits_of};

fn named(caller: &str) -> Access {
    Access { caller: caller.into(), ..Access::default() }
}

fn only(name: &str) -> Option<BTreeSet<String>> {
    Some([name.into()].into())
}

fn add(world: &mut World, access: &Access, names: Names) -> usize {
    let pod = world.add_pod();
    world.pods[pod].access = Arc::new(access.clone());
    world.add_load(pod, 0, Load::steady(5.0), names);
    pod
}

fn reconnect_as(world: &mut World, pod: usize, access: Access) {
    world.pods[pod].access = Arc::new(access);
    world.reset_stream(pod);
    world.run_for(secs(5));
}

fn refusals(world: &mut World, pod: usize) -> (bool, Vec<Refusal>) {
    world.run_for(secs(4));
    world.reset_outcomes();
    world.run_for(secs(2));
    let outcomes = &world.pods[pod].bulkheads[0].outcomes;
    (outcomes.admitted > 0, outcomes.refused.keys().copied().collect())
}

#[test]
fn an_agent_gets_nothing_outside_its_limits_and_classes_not_even_by_naming_no_class() {
    let mut world = World::with_cap(100);
    let by_name = ["web", "jobs"].map(|name| (name.into(), Class::default())).into();
    world.set(0, Patch { classes: Some(by_name), ..Default::default() });
    let batch = Access { classes: only("jobs"), ..named("batch") };
    for (access, classes, allowed) in [
        (&batch, &["jobs"], true),
        (&batch, &["web"], false),
        (&batch, &[""], false),
        (&Access { limits: only("other"), ..named("other") }, &[""], false),
    ] {
        let pod = add(&mut world, access, Names { classes, keys: &[""] });
        let expected = if allowed { (true, vec![]) } else { (false, vec![Refusal::Unauthorized]) };
        assert_eq!((refusals(&mut world, pod), permits_of(&world, pod)), (expected, 0), "{classes:?}");
    }
}

#[test]
fn a_lease_survives_authentication_being_turned_on_and_is_drained_when_its_right_is_taken_away() {
    for narrower in
        [Access { classes: only("jobs"), ..named("a") }, Access { limits: only("other"), ..named("a") }]
    {
        let mut world = World::with_cap(50);
        let pod = add(&mut world, &Access::default(), Names::NONE);
        world.run_for(secs(2));
        let lease = world.pods[pod].bulkheads[0].lease;
        reconnect_as(&mut world, pod, named("a"));
        assert_eq!((refusals(&mut world, pod), world.pods[pod].bulkheads[0].lease), ((true, vec![]), lease));
        reconnect_as(&mut world, pod, narrower);
        assert_eq!(
            (refusals(&mut world, pod), calls_of(&world, pod)),
            ((false, vec![Refusal::Unauthorized]), 0)
        );
    }
}

#[test]
fn a_lease_is_not_renewed_for_another_caller_who_knows_the_agents_id_also_after_a_failover() {
    for failover in [false, true] {
        let mut world = World::with_cap(50);
        let pod = add(&mut world, &named("owner"), Names::NONE);
        world.run_for(secs(2));
        if failover {
            world.crash(world.leader().unwrap(), secs(60));
        }
        reconnect_as(&mut world, pod, named("thief"));
        world.expect("the expiry", secs(15), |world| world.count("expiry") == 1);
    }
}

#[test]
fn a_caller_has_no_more_leases_or_keys_than_its_bounds_and_others_are_unaffected() {
    let mut world = World::with_cap(200);
    let greedy = Access { max_leases: 2, max_keys: 3, ..named("greedy") };
    let keyed = Names { classes: &[""], keys: &["a", "b", "c", "d", "e", "f"] };
    (0..4).for_each(|_| _ = add(&mut world, &greedy, keyed));
    for _ in 0..2 {
        world.run_for(secs(5));
        let state = world.committed_state();
        let leases: Vec<_> = state.leases.all().map(|(_, lease)| lease).collect();
        let keys =
            leases.iter().flat_map(|lease| lease.ceilings.values()).filter(|slot| !slot.name.key.is_empty());
        assert_eq!((leases.len(), keys.count()), (2, 3));
        world.crash(world.leader().unwrap(), secs(3));
    }
    world.run_for(secs(3));
    let modest = add(&mut world, &named("modest"), keyed);
    assert_eq!(refusals(&mut world, modest), (true, vec![]));
}
