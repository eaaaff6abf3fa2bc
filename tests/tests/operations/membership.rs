//! Growing, shrinking, replacing and restarting a real cluster under load.

use std::fs;

use fleetcap_proto::{
    v1::{GetStatusRequest, cluster_service_client::ClusterServiceClient},
    version,
};
use fleetcap_tests::real::{proxy::Proxy, secured::Secured, *};
use rustix::process::Signal;

use crate::{FLEETCAP, SteadyLoad, assert_says, cli, until_readyz};

#[tokio::test]
async fn one_node_grows_to_three_under_load_and_its_founder_then_leaves() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(50).await;
    let (founder, service) = (fleet.cluster.servers(), Proxy::start(fleet.cluster.addresses()).await);
    let load = SteadyLoad::start(&fleet, embed_at(service.address.as_str(), "pod").await.1).await;
    for name in ["2", "3", "4"] {
        let node = fleet.cluster.plan_node(FLEETCAP.as_ref(), name.into(), free_address());
        node.flags = vec![format!("--join={founder}")];
        let address = node.grpc.clone();
        assert_says(
            &cli(&fleet, &format!("cluster add {name}={address}")).await.unwrap_err(),
            &["cannot reach", "--join"],
        );
        let node = fleet.cluster.nodes.last_mut().unwrap();
        node.start().unwrap();
        until_readyz(node, "fleetcap cluster add").await;
        assert_says(
            &cli(&fleet, &format!("cluster add other={address}")).await.unwrap_err(),
            &[&format!("is \"{name}\"")],
        );
        for _ in 0..2 {
            cli(&fleet, &format!("cluster add {name}={address}")).await.unwrap();
        }
        load.assert_undisturbed(&fleet).await;
    }
    service.retarget(fleet.cluster.addresses().split_off(1));
    assert_says(&cli(&fleet, "cluster remove 1").await.unwrap(), &["removed node 1"]);
    let mut removed = fleet.cluster.nodes.remove(0);
    assert_says(
        &cli(&fleet, &format!("cluster add 1={}", removed.grpc)).await.unwrap_err(),
        &["already has data"],
    );
    until_readyz(&removed, "has been removed").await;
    removed.kill().await;
    assert_says(&cli(&fleet, "cluster remove 1").await.unwrap_err(), &["has no node"]);
    load.assert_undisturbed(&fleet).await;

    // The only node that their flags name is gone, and each moves in turn.
    for index in 0..3 {
        let node = &mut fleet.cluster.nodes[index];
        node.kill().await;
        node.grpc = free_address();
        node.start().unwrap();
        until_readyz(node, "ok").await;
        let (address, others) = (node.grpc.to_string(), (0..3).filter(|other| *other != index));
        let remembers = |other: usize| {
            String::from_utf8_lossy(&fs::read(fleet.cluster.nodes[other].data_dir.join("identity")).unwrap())
                .contains(&address)
        };
        eventually("the move to be remembered", || others.clone().any(remembers)).await;
    }
    fleet.cluster.kill().await;
    fleet.cluster.start().await.unwrap();
    assert_eq!(fleet.limit().await.max_concurrent(), 50);
}

#[tokio::test]
async fn a_node_that_missed_the_leaders_move_and_moved_itself_finds_it_through_a_third() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    let join = format!("--join={}", fleet.cluster.servers());
    for name in ["2", "3"] {
        let node = fleet.cluster.plan_node(FLEETCAP.as_ref(), name.into(), free_address());
        node.flags = vec![join.clone()];
        node.start().unwrap();
        let add = format!("cluster add {name}={}", node.grpc);
        wait_for("the addition", async || cli(&fleet, &add).await.ok()).await;
    }
    fleet.set_cap(5).await;
    for node in &mut fleet.cluster.nodes[1..] {
        node.kill().await;
        node.grpc = free_address();
    }
    fleet.cluster.nodes[1].start().unwrap();
    wait_for("the transfer", async || cli(&fleet, "cluster transfer-leader 2").await.ok()).await;
    fleet.cluster.nodes[2].start().unwrap();
    until_readyz(&fleet.cluster.nodes[2], "ok").await;
}

#[tokio::test]
async fn a_wiped_node_is_brought_back_by_one_command_under_load_and_then_counts_toward_the_quorum() {
    let mut secured = Secured::start(FLEETCAP, 3).await;
    secured.fleet.set_cap(50).await;
    let (admin, bulkhead) =
        (secured.flags("admin"), secured.client("agent").build().unwrap().bulkhead(LIMIT));
    let (load, fleet) = (SteadyLoad::start(&secured.fleet, bulkhead).await, &mut secured.fleet);
    let lost = fleet.cluster.leader().await.unwrap();
    let node = &mut fleet.cluster.nodes[lost];
    node.kill().await;
    fs::remove_dir_all(&node.data_dir).unwrap();
    node.start().unwrap();
    eventually("the advice", || node.log().contains("fleetcap cluster add")).await;
    let add = format!("cluster add {}={} {admin}", node.id, node.grpc);
    fleet.set_cap(50).await;
    cli(fleet, &add).await.unwrap();

    fleet.cluster.nodes[(lost + 1) % 3].kill().await;
    assert_eq!(fleet.set_cap(51).await.max_concurrent(), 51);
    let refusal =
        cli(fleet, &format!("cluster remove {} {admin}", fleet.cluster.nodes[lost].id)).await.unwrap_err();
    assert_says(&refusal, &["no quorum"]);
    load.assert_undisturbed(fleet).await;
}

#[tokio::test]
async fn transfers_and_a_rolling_restart_refuse_no_call() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(50).await;
    let load = SteadyLoad::start(&fleet, fleet.embed("pod").await.1).await;
    let before = fleet.cluster.leader().await.unwrap();
    cli(&fleet, "cluster transfer-leader").await.unwrap();
    assert_ne!(fleet.cluster.leader().await.unwrap(), before);
    for index in 0..3 {
        cli(&fleet, &format!("cluster transfer-leader {}", index + 1)).await.unwrap();
        assert_eq!(fleet.cluster.leader().await.unwrap(), index);
        let node = &mut fleet.cluster.nodes[index];
        let mut process = node.process.take().unwrap();
        process.signal(Signal::TERM);
        assert!(within(process.wait()).await.unwrap().success());
        node.start().unwrap();
        until_readyz(node, "ok").await;
        load.assert_undisturbed(&fleet).await;
    }
}

#[tokio::test]
async fn a_caller_is_served_if_it_speaks_any_protocol_that_the_node_does() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let mut client = ClusterServiceClient::new(fleet.cluster.connect().await.unwrap());
    let speaking = |range: &str| {
        let mut request = tonic::Request::new(GetStatusRequest {});
        request.metadata_mut().insert(version::HEADER, range.parse().unwrap());
        request
    };
    assert_eq!(
        client.get_status(speaking("1-7")).await.unwrap().metadata().get(version::HEADER).unwrap(),
        version::Spoken::OURS.to_string().as_str()
    );
    assert_says(
        client.get_status(speaking("99-100")).await.unwrap_err().message(),
        &["99 to 100", "upgrade"],
    );
}

#[tokio::test]
async fn a_grown_node_with_no_join_and_a_member_that_lost_its_disk_show_in_the_status_and_the_metrics() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    let (founder, alone) = (fleet.cluster.servers(), "fleetcap_node_stands_alone");
    assert!(!cli(&fleet, "cluster status").await.unwrap().contains("warning"));
    assert_eq!(node_metric(&fleet.cluster.nodes[0], alone).await, Some(0.0));
    for name in ["2", "3"] {
        let node = fleet.cluster.plan_node(FLEETCAP.as_ref(), name.into(), free_address());
        node.flags = vec![format!("--join={founder}")];
        node.start().unwrap();
        until_readyz(node, "fleetcap cluster add").await;
        let address = node.grpc.clone();
        cli(&fleet, &format!("cluster add {name}={address}")).await.unwrap();
    }
    cli(&fleet, "cluster transfer-leader 2").await.unwrap();
    assert_says(&cli(&fleet, "cluster status").await.unwrap(), &["node 1 would found a second cluster"]);
    assert_eq!(node_metric(&fleet.cluster.nodes[0], alone).await, Some(1.0));
    assert_eq!(node_metric(&fleet.cluster.nodes[1], alone).await, Some(0.0));

    let wiped = &mut fleet.cluster.nodes[2];
    wiped.kill().await;
    fs::remove_dir_all(&wiped.data_dir).unwrap();
    wiped.start().unwrap();
    let lost = async || node_metric(&fleet.cluster.nodes[1], r#"fleetcap_member_reachable{node="3"}"#).await;
    wait_for("the metric", async || lost().await.filter(|reachable| *reachable == 0.0)).await;
    let status = cli(&fleet, "cluster status").await.unwrap();
    let row: Vec<_> =
        status.lines().find(|line| line.starts_with("3 ")).unwrap().split_whitespace().collect();
    assert_eq!(row[2..5], ["follower", "no", "?"], "{status}");
}
