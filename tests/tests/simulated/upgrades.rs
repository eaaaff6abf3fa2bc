//! Nodes and agents of different releases in one cluster.

use fleetcap_control_plane::{
    fault::Fault,
    replica::Goal,
    replica::KnownLeader,
    state::{Change, Patch},
};
use fleetcap_proto::{Capabilities, LeaseId, Version, words::OnOutage};
use fleetcap_tests::sim::{Setup, World, millis, secs};

fn old_cluster(seed: u64) -> World {
    let mut world = World::new(Setup { seed, newest_version: Version::FIRST, ..Setup::default() });
    world.set_cap(0, 10);
    world
}

fn upgrade(world: &mut World, node: usize) {
    world.install(node, Version::NEWEST, secs(1));
    world.run_for(secs(5));
}

fn version(world: &World) -> Version {
    world.committed_state().version
}

#[test]
fn the_version_rises_once_every_member_supports_it_and_is_running() {
    let mut world = old_cluster(1);
    (0..2).for_each(|node| upgrade(&mut world, node));
    world.crash(0, secs(20));
    upgrade(&mut world, 2);
    assert_eq!(version(&world), Version::FIRST, "node 0 may come back on either release");
    world.expect("the rise", secs(17), |world| version(world) == Version::NEWEST);
}

#[test]
fn a_node_that_is_too_old_is_not_added() {
    let mut world = World::with_cap(10);
    world.run_for(secs(1));
    world.start_newcomer("old".into());
    world.install(3, Version::FIRST, millis(1));
    let refusal = world.pursue(&world.addition_of(3)).unwrap_err();
    assert!(
        matches!(&refusal, Fault::Precondition(cause) if cause.contains("supports only up to 1")),
        "{refusal}"
    );
    upgrade(&mut world, 3);
    world.pursue(&world.addition_of(3)).unwrap();
}

#[test]
fn a_node_that_is_downgraded_as_the_version_rises_is_shut_out_until_it_is_upgraded() {
    let mut shut_out = 0;
    for (seed, micros) in (0..40).zip((0..).step_by(100)) {
        let mut world = old_cluster(seed);
        let last = (world.leader().unwrap() + 1) % 3;
        (0..3).filter(|node| *node != last).for_each(|node| upgrade(&mut world, node));
        world.install(last, Version::NEWEST, secs(1));
        world.expect("its start", secs(2), |world| world.nodes[last].replica.is_some());
        let hears =
            |world: &World| world.nodes[last].replica.as_ref().unwrap().known_leader() != KnownLeader::None;
        world.expect("a heartbeat", secs(5), hears);
        // The leader decides at its next tick.
        world.run_for(std::time::Duration::from_micros(micros) * 15);
        world.install(last, Version::FIRST, millis(100));
        world.set_cap(0, 7);
        world.run_for(secs(5));
        let applied = |world: &World| world.nodes[last].replica.as_ref().unwrap().applied_index();
        if world.nodes[last].newest_version < version(&world) {
            shut_out += 1;
            assert!(applied(&world) < world.committed_index());
        }
        upgrade(&mut world, last);
        assert_eq!((version(&world), applied(&world)), (Version::NEWEST, world.committed_index()));
    }
    assert!(shut_out > 0);
}

#[test]
fn a_feature_that_is_used_too_early_names_the_nodes_to_upgrade() {
    let mut world = old_cluster(1);
    let feature = Change::SetCapabilities(LeaseId(1), Capabilities::NONE);
    upgrade(&mut world, 1);
    for (remedy, next) in [(r#"the nodes "0", "2""#, 2), (r#"node "0""#, 0)] {
        world.pursue(&Goal::Lead("1".into())).unwrap();
        world.run_for(secs(1));
        let refusal = world.refusal_of(feature.clone()).unwrap().to_string();
        assert_eq!(
            refusal,
            format!("this needs cluster version 2, and the cluster is at 1; upgrade or remove {remedy}")
        );
        upgrade(&mut world, next);
    }
    assert_eq!(world.refusal_of(feature), None);
}

#[test]
fn a_limit_is_not_enforced_while_a_pod_cannot_obey_it_even_if_the_leader_has_not_heard_from_the_pod() {
    // In the second, the lease is older than the version that can record what its agent stated.
    for (mut world, upgrades) in [(World::with_cap(10), 0), (old_cluster(1), 3)] {
        world.run_for(secs(1));
        for capabilities in [None, Some(Capabilities::OURS), Some(Capabilities::OBSERVE)] {
            let pod = world.add_pod();
            world.pods[pod].capabilities = capabilities;
        }
        (0..upgrades).for_each(|node| upgrade(&mut world, node));
        world.run_for(secs(1));
        assert!(world.view(0).unwrap().enforced());

        world.set(0, Patch { on_outage: Some(OnOutage::Hold), ..Default::default() });
        world.run_for(secs(3));
        world.cut_pod(2, secs(60));
        world.crash(world.leader().unwrap(), secs(1));
        world.run_for(secs(5));
        let limit = world.view(0).unwrap();
        assert_eq!((limit.enforced(), &limit.outdated_pods[..]), (false, &["2".into()][..]));
        assert_eq!(limit.summary, r#"Outdated: pod "2" cannot obey on_outage: hold; upgrade its agent"#);
        assert!(limit.leases.iter().any(|lease| lease.state == "unheard"));
        world.expect("its expiry", secs(15), |world| world.view(0).unwrap().enforced());
    }
}
