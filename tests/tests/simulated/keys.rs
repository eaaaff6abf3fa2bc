//! Tenants' caps, their fairness, and what they cost.

use fleetcap_control_plane::state::Patch;
use fleetcap_tests::sim::{Load, Names, Scope::Key, Wait, World, millis, secs};

use crate::{QUEUED, idle_fleet, mean_of};

fn per_key(max: u32) -> Patch {
    Patch { per_key_max: Some(Some(max)), ..Default::default() }
}

fn named(keys: &'static [&'static str]) -> Names {
    Names { classes: &[""], keys }
}

fn flood(world: &mut World, pods: std::ops::Range<usize>, keys: &'static [&'static str]) {
    pods.for_each(|pod| world.add_load(pod, 0, Load { wait: QUEUED, ..Load::steady(60.0) }, named(keys)));
}

/// In the log, on the leader and in the pods.
fn traces_of_keys(world: &World) -> [usize; 3] {
    let slots = world.committed_state().leases.all().flat_map(|(_, lease)| lease.ceilings.values());
    let pools = world.pods.iter().flat_map(|pod| pod.bulkheads[0].pool.group.pools());
    let on_the_leader = world.view(0).unwrap().keys() as usize;
    [
        slots.filter(|slot| !slot.name.key.is_empty()).count(),
        on_the_leader,
        pools.filter(|pool| pool.name.has_key()).count(),
    ]
}

#[test]
fn each_key_reaches_its_own_cap_across_pods_and_a_capped_key_blocks_no_other() {
    let key_overrides = Some([("big".into(), 20)].into());
    let mut world = idle_fleet(50, Patch { key_overrides, ..per_key(10) }, 4);
    flood(&mut world, 0..3, &["big", "plain"]);
    world.add_load(3, 0, Load::steady(2.0), named(&["small"]));
    world.run_for(secs(3));
    let [big, plain] =
        ["big", "plain"].map(|key| mean_of(&mut world, 5, |world| world.in_flight_of(Key(key))));
    assert!(big > 19.5 && plain > 9.5, "{big} and {plain}");
    assert_eq!(world.pods[3].bulkheads[0].outcomes.refusals(), 0);

    world.offer_as(0, ("", "newcomer"), 10, secs(5), Wait::Borrow);
    world.expect("a cold key's permits", millis(50), |world| world.in_flight_of(Key("newcomer")) == 10);
}

#[test]
fn a_bulk_import_from_many_pods_gets_no_more_than_a_tenant_on_one() {
    let mut world = idle_fleet(30, Patch::default(), 10);
    flood(&mut world, 0..8, &["bulk"]);
    world.run_for(secs(3));
    assert_eq!(world.in_flight_of(Key("bulk")), 30);
    flood(&mut world, 8..9, &["rival"]);
    world.add_load(
        9,
        0,
        Load { wait: Wait::Queue { limit: 10, max_wait: millis(500) }, ..Load::steady(2.0) },
        named(&["a", "b", "c"]),
    );
    world.run_for(secs(1));
    let [bulk, rival] =
        ["bulk", "rival"].map(|key| mean_of(&mut world, 10, |world| world.in_flight_of(Key(key))));
    assert!(rival > 12.0 && (bulk - rival).abs() < 2.0, "{bulk} and {rival}");
    assert_eq!(world.pods[9].bulkheads[0].outcomes.refusals(), 0);
}

#[test]
fn when_keys_outnumber_permits_every_one_gets_a_turn() {
    let mut world = idle_fleet(3, Patch::default(), 2);
    let mut unserved: Vec<_> = (0..20).map(|key| key.to_string()).collect();
    (0..20).for_each(|key| world.offer_as(key % 2, ("", &unserved[key]), 100, millis(100), QUEUED));
    world.expect("every key's turn", secs(8), |world| {
        unserved.retain(|key| world.in_flight_of(Key(key)) == 0);
        unserved.is_empty()
    });
}

#[test]
fn a_known_key_needs_no_message_and_an_idle_one_leaves_nothing_behind_within_a_lease_ttl() {
    let mut world = idle_fleet(50, per_key(10), 2);
    world.add_load(0, 0, Load::steady(0.5), named(&["tenant"]));
    world.run_for(secs(3));
    world.reset_outcomes();
    world.run_for(secs(20));
    let outcomes = &world.pods[0].bulkheads[0].outcomes;
    assert!(outcomes.local * 10 > outcomes.admitted * 9, "{outcomes:?}");
    assert_eq!(traces_of_keys(&world), [1, 1, 1]);

    world.set_load(0, 0, None);
    world.expect("the last trace to go", secs(10), |world| traces_of_keys(world) == [0; 3]);
}

#[test]
fn ten_thousand_active_keys_and_a_stream_of_passing_ones_take_bounded_room() {
    let mut world = idle_fleet(20_000, per_key(1), 4);
    for key in 0..10_000 {
        world.offer_as(key % 4, ("", &format!("active-{key}")), 1, secs(1_000), QUEUED);
    }
    world.expect("a call for every key", secs(3), |world| world.in_flight(0) == 10_000);
    let mut most = 0;
    for key in 0..30_000 {
        world.offer_as(key % 4, ("", &key.to_string()), 1, millis(5), Wait::Borrow);
        world.run_for(millis(1));
        if key % 1_000 == 0 {
            most = traces_of_keys(&world).into_iter().fold(most, usize::max);
        }
    }
    assert!(most < 15_000, "{most}");
    world.run_for(secs(10));
    assert_eq!((traces_of_keys(&world), world.count("call admitted")), ([10_000; 3], 40_000));
}

#[test]
fn a_pod_with_more_keys_than_it_has_slots_for_forgets_idle_ones_and_keeps_within_its_allowance() {
    let mut world = idle_fleet(100, per_key(1), 1);
    for key in 0..36_000 {
        world.offer_as(0, ("", &key.to_string()), 1, millis(1), QUEUED);
        world.run_for(std::time::Duration::from_micros(170));
    }
    world.run_for(secs(2));
    assert!(traces_of_keys(&world)[2] <= 30_000);
    assert_eq!((world.count("call admitted"), world.pods[0].dials), (36_000, 1));
}

#[test]
fn a_long_run_of_busy_keys_does_not_hide_the_idle_ones_from_a_new_key() {
    let mut world = idle_fleet(3_000, per_key(1), 1);
    for key in 0..32_000 {
        let length = if key < 2_000 { secs(1_000) } else { millis(1) };
        world.offer_as(0, ("", &key.to_string()), 1, length, QUEUED);
        world.run_for(std::time::Duration::from_micros(100));
    }
    world.run_for(secs(3));
    assert_eq!((world.count("call admitted"), crate::refusals_in(&world)), (32_000, 0));
}
