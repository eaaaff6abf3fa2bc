//! What operators are shown of a limit.

use fleetcap_tests::sim::{Load, World, millis, secs};

use crate::{QUEUED, fleet};

fn summary(world: &World) -> String {
    world.view(0).unwrap().summary
}

/// In use, idle, being recalled, silent, free, and over the cap.
fn permits(world: &World) -> [u32; 6] {
    let states = world.view(0).unwrap().permit_states.unwrap();
    [states.in_use(), states.idle(), states.recalling(), states.silent(), states.free(), states.over_cap()]
}

#[test]
fn the_sentence_and_the_permits_follow_a_lowering_and_a_dead_pod() {
    let mut world = World::with_cap(50);
    assert_eq!(
        (summary(&world).as_str(), permits(&world)),
        ("Unused: no pod has a lease", [0, 0, 0, 0, 50, 0])
    );
    let pod = world.add_pod();
    world.run_for(secs(1));
    world.offer(pod, 0, 34, secs(600), QUEUED);
    world.run_for(secs(10));
    assert_eq!(summary(&world), "Healthy: 34 of 50 in use");

    world.set_cap(0, 20);
    world.run_for(secs(1));
    assert_eq!(
        (summary(&world).as_str(), permits(&world)),
        ("Lowering to 20: 14 calls still draining", [20, 0, 14, 0, 0, 14])
    );
    world.kill_pod(pod);
    world.run_for(secs(5));
    assert!(
        summary(&world).starts_with("Lowering to 20: 34 permits are held for silent pods"),
        "{}",
        summary(&world)
    );
    world.run_for(secs(11));
    assert_eq!(permits(&world), [0, 0, 0, 0, 20, 0]);
    let events = world.view(0).unwrap().events.into_iter().map(|event| event.text);
    assert!(events.eq(["a leader was elected", "0 joined", "the cap went from 50 to 20", "0 expired"]));
}

#[test]
fn the_permits_add_up_to_the_cap_through_a_scale_out_and_an_election_with_a_dead_pod() {
    let mut world = fleet(50, &[56.0, 56.0]);
    assert!(summary(&world).starts_with("Saturated: demand is "), "{}", summary(&world));
    for step in 0..2_000 {
        if step % 100 == 0 && step < 800 {
            let pod = world.add_pod();
            world.set_load(pod, 0, Some(Load::steady(20.0)));
        } else if step == 1_000 {
            world.kill_pod(0);
            world.crash(world.leader().unwrap(), secs(60));
        }
        world.run_for(millis(10));
        if world.leader().is_some() {
            let permits = permits(&world);
            assert!(permits[..5].iter().sum::<u32>() == 50 && permits[5] == 0, "{permits:?}");
        }
    }
}
