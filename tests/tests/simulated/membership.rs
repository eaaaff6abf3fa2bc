//! Changing the members, and restoring from a backup.

use fleetcap_control_plane::{fault::Fault, replica::Goal};
use fleetcap_tests::sim::{Load, Setup, World, millis, secs};

use crate::{QUEUED, calls_of, fleet};

fn voters(world: &World) -> Vec<u64> {
    world.committed_state().members.voters().collect()
}

#[test]
fn one_node_grows_to_three_and_its_founder_leaves_with_no_call_refused() {
    let mut world = World::new(Setup { nodes: 1, snapshot_every: 5, ..Setup::default() });
    world.set_cap(0, 50);
    let pod = world.add_pod();
    world.set_load(pod, 0, Some(Load::steady(5.0)));
    world.run_for(secs(5));
    world.reset_outcomes();
    for name in ["b", "c"] {
        let goal = world.start_newcomer(name.into());
        world.pursue(&goal).unwrap();
    }
    world.expect("both promotions", secs(1), |world| voters(world) == [1, 2, 3]);
    world.pursue(&Goal::Remove("0".into())).unwrap();
    world.retire(0);
    world.run_for(secs(30));
    let outcomes = &world.pods[pod].bulkheads[0].outcomes;
    assert!(
        voters(&world) == [2, 3]
            && outcomes.admitted > 500
            && outcomes.refused.is_empty()
            && world.count("expiry") == 0
    );
}

#[test]
fn a_node_that_does_not_catch_up_gets_no_vote() {
    let mut world = World::new(Setup { nodes: 1, ..Setup::default() });
    let goal = world.start_newcomer("b".into());
    world.isolate(1, secs(10));
    world.pursue(&goal).unwrap();
    world.set_cap(0, 5);
    world.run_for(secs(8));
    assert_eq!(voters(&world), [1]);
    assert!(
        matches!(world.pursue(&Goal::Lead("b".into())), Err(Fault::Precondition(cause)) if cause.contains("learner"))
    );
    world.expect("the promotion", secs(5), |world| voters(world) == [1, 2]);
}

#[test]
fn a_removal_that_would_lose_the_quorum_is_refused_even_just_after_a_crash() {
    let mut world = World::with_cap(5);
    let leader = world.leader().unwrap();
    let [dead, healthy] = [1, 2].map(|step| (leader + step) % 3);
    world.retire(dead);
    world.run_for(millis(5));
    for needed in [healthy, leader] {
        let refusal = world.pursue(&Goal::Remove(needed.to_string())).unwrap_err();
        assert!(refusal.to_string().contains("only 1 of 2 voters"), "{refusal}");
    }
    for spare in [dead, leader] {
        world.pursue(&Goal::Remove(spare.to_string())).unwrap();
    }
    assert!(
        world.pursue(&Goal::Remove(healthy.to_string())).unwrap_err().to_string().contains("the last voter")
    );
}

#[test]
fn an_acknowledged_removal_survives_a_power_cut_with_the_removed_node_gone() {
    let mut world = World::with_cap(5);
    for _ in 0..2 {
        let leader = world.leader().unwrap();
        let follower = (0..3).find(|node| *node != leader && !world.nodes[*node].retired).unwrap();
        world.pursue(&Goal::Remove(follower.to_string())).unwrap();
        world.retire(follower);
        (0..3).for_each(|node| world.crash(node, millis(10)));
        world.expect("an election", secs(10), |world| world.leader().is_some());
    }
}

#[test]
fn a_leader_that_is_cut_off_does_not_say_that_a_node_is_no_member() {
    let mut world = World::with_cap(5);
    let deposed = world.leader().unwrap();
    world.isolate(deposed, secs(60));
    world.pursue(&Goal::Remove("never-added".into())).unwrap();
    assert_ne!(world.leader(), Some(deposed));
}

#[test]
fn a_running_member_is_not_replaced_but_one_that_lost_its_disk_is() {
    let mut world = World::with_cap(5);
    let follower = (world.leader().unwrap() + 1) % 3;
    let goal = world.start_newcomer(follower.to_string());
    assert!(world.pursue(&goal).unwrap_err().to_string().contains("is running"));
    world.retire(follower);
    world.pursue(&goal).unwrap();
    world.expect("the promotion", secs(1), |world| voters(world).len() == 3 && voters(world).contains(&4));
}

#[test]
fn a_restored_cluster_grants_nothing_until_a_pod_that_never_heard_of_it_must_have_stopped() {
    let mut world = fleet(10, &[0.0, 0.0]);
    world.offer(0, 0, 10, secs(600), QUEUED);
    world.expect("the first pod's calls", secs(1), |world| calls_of(world, 0) == 10);
    world.restore();
    world.cut_pod(0, secs(600));
    world.set_load(1, 0, Some(Load::steady(20.0)));
    world.run_for(secs(10));
    // The wait starts again at an election.
    world.crash(3, millis(10));
    let took = world.expect("the second pod's calls", secs(18), |world| calls_of(world, 1) > 0);
    assert!(took > secs(15) && calls_of(&world, 0) == 0, "{took:?}");

    world.crash(3, millis(10));
    world.run_for(secs(1));
    assert!(
        world.committed_state().restore_wait().is_none() && world.committed_state().leases.all().count() == 1
    );
}
