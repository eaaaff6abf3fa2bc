//! Nodes start, stop, crash and catch up.

use std::{collections::BTreeMap, fs, path::Path, time::Duration};

use fleetcap_proto::v1::{limit_service_client::LimitServiceClient, *};
use fleetcap_tests::real::*;
use rustix::process::Signal;
use tokio::{io::AsyncWriteExt, task::JoinSet, time::timeout};

use crate::{FLEETCAP, text};

fn long_name(number: usize) -> String {
    format!("{number:0>63}")
}

pub async fn create_limits(fleet: &Fleet, count: usize) {
    const WRITERS: usize = 200;
    let leader = channel(&fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()].grpc);
    let mut writers = JoinSet::new();
    for writer in 0..WRITERS {
        let mut service = LimitServiceClient::new(leader.clone());
        writers.spawn(async move {
            for number in (writer..count).step_by(WRITERS) {
                let request = SetLimitRequest {
                    name: long_name(number),
                    max_concurrent: Some(1),
                    ..Default::default()
                };
                // It repeats only a request whose outcome an election left unknown.
                while let Err(status) = service.set_limit(request.clone()).await {
                    assert_eq!(status.code(), tonic::Code::Unavailable, "{status}");
                }
            }
        });
    }
    timeout(3 * TIMEOUT, writers.join_all()).await.unwrap();
}

pub fn has_snapshot(node: &Node) -> bool {
    snapshot_bytes(node) > 0
}

fn snapshot_bytes(node: &Node) -> u64 {
    let files = fs::read_dir(&node.data_dir).unwrap().map(Result::unwrap);
    let snapshots = files.filter(|file| file.file_name().to_string_lossy().starts_with("snapshot-"));
    snapshots.filter_map(|file| Some(file.metadata().ok()?.len())).max().unwrap_or(0)
}

async fn names(fleet: &Fleet) -> Vec<String> {
    let listed: serde_json::Value =
        serde_json::from_slice(&fleet.cli(&["limit", "list", "--output=json"]).await.stdout).unwrap();
    listed["limits"].as_array().unwrap().iter().map(|limit| limit["name"].as_str().unwrap().into()).collect()
}

async fn until_unready(node: &Node, cause: &str) {
    let unready = async || http_get(&node.http, "/readyz").await.filter(|(_, body)| body.contains(cause));
    assert_eq!(wait_for(cause, unready).await.0, 503);
    assert_eq!(http_get(&node.http, "/healthz").await.unwrap().0, 200);
}

async fn refusal(node: &Node, extra: &[&str]) -> String {
    let output = within(node.command().args(extra).output()).await.unwrap();
    assert!(!output.status.success());
    text(&output.stderr)
}

fn contents(dir: &Path) -> BTreeMap<std::path::PathBuf, Vec<u8>> {
    let read = |path: std::path::PathBuf| match fs::read(&path) {
        Ok(bytes) => BTreeMap::from([(path, bytes)]),
        Err(_) => contents(&path),
    };
    fs::read_dir(dir).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

#[tokio::test]
async fn nodes_started_in_any_order_form_one_cluster_and_lose_no_limit_when_all_are_killed() {
    let mut cluster = Cluster::plan(FLEETCAP.as_ref(), 3).unwrap();
    for node in [2, 0] {
        cluster.nodes[node].start().unwrap();
    }
    until_unready(&cluster.nodes[0], &format!("waiting for 2={}\n", cluster.nodes[1].grpc)).await;
    let mut fleet = Fleet::around(FLEETCAP, cluster).await;
    create_limits(&fleet, 500).await;

    for order in [[1, 2, 0], [2, 0, 1]] {
        fleet.cluster.kill().await;
        fleet.cluster.nodes[order[0]].start().unwrap();
        until_unready(&fleet.cluster.nodes[order[0]], "no leader").await;
        fleet.cluster.nodes[order[1]].start().unwrap();
        fleet.cluster.leader().await.unwrap();
        assert_eq!(names(&fleet).await, (0..500).map(long_name).collect::<Vec<_>>());
        fleet.cluster.start().await.unwrap();
    }
    for node in &fleet.cluster.nodes {
        wait_for("readiness", async || {
            http_get(&node.http, "/readyz").await.filter(|(status, _)| *status == 200)
        })
        .await;
    }
}

#[tokio::test]
async fn five_nodes_serve_with_two_down() {
    let mut fleet = Fleet::start(FLEETCAP, 5).await;
    for _ in 0..2 {
        let leader = fleet.cluster.leader().await.unwrap();
        fleet.cluster.nodes[leader].kill().await;
    }
    assert_eq!(fleet.set_cap(7).await.max_concurrent(), 7);
}

#[tokio::test]
async fn a_node_that_fell_behind_catches_up_by_a_snapshot_of_over_four_mebibytes() {
    const LIMITS: usize = 65_000;
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    let behind = (fleet.cluster.leader().await.unwrap() + 1) % 3;
    fleet.cluster.nodes[behind].kill().await;
    create_limits(&fleet, LIMITS).await;

    fleet.cluster.start().await.unwrap();
    let node = &fleet.cluster.nodes[behind];
    let count = async || Some(http_get(&node.http, "/metrics").await?.1.matches("_max_concurrent{").count());
    wait_for("every limit to arrive", async || (count().await? == LIMITS).then_some(())).await;
    assert!(snapshot_bytes(node) > 4 << 20);
    assert!(fleet.cluster.nodes.iter().any(|node| node.log().contains("sent a snapshot")));
    assert_eq!(names(&fleet).await.len(), LIMITS);
    for node in &fleet.cluster.nodes {
        assert_eq!(
            fs::read_dir(node.data_dir.join("log/blobs")).unwrap().count(),
            0,
            "sled never syncs blobs"
        );
    }
}

#[tokio::test]
async fn sigterm_hands_leadership_over_and_exits_whatever_clients_do() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(5).await;
    let leader = fleet.cluster.leader().await.unwrap();
    let _agent = fleet.embed("pod").await;
    let node = &mut fleet.cluster.nodes[leader];
    let _unread_watch =
        LimitServiceClient::new(channel(&node.grpc)).watch_limits(WatchLimitsRequest::default()).await;
    let mut mute = tokio::net::TcpStream::connect(node.grpc.as_str()).await.unwrap();
    mute.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();

    let process = node.process.as_mut().unwrap();
    process.signal(Signal::TERM);
    assert!(timeout(Duration::from_secs(5), process.wait()).await.unwrap().unwrap().success());
    assert!(node.log().contains("no longer the leader"), "{}", node.log());
}

#[tokio::test]
async fn a_wiped_node_neither_founds_a_cluster_nor_takes_part_as_its_old_self() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(5).await;
    fleet.cluster.kill().await;
    let peers = std::mem::take(&mut fleet.cluster.nodes[0].peers);
    assert!(refusal(&fleet.cluster.nodes[0], &[]).await.contains("pass --peer or --join"));
    fleet.cluster.nodes[0].peers = peers;
    fs::remove_dir_all(&fleet.cluster.nodes[0].data_dir).unwrap();
    fleet.cluster.nodes[0].start().unwrap();
    until_unready(&fleet.cluster.nodes[0], "needs every peer").await;

    fleet.cluster.start().await.unwrap();
    until_unready(&fleet.cluster.nodes[0], "founded without this data directory").await;
    assert_eq!(fleet.limit().await.max_concurrent(), 5);
}

#[tokio::test]
async fn nodes_that_come_back_at_new_addresses_find_each_other_and_keep_their_agents() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    let service = proxy::Proxy::start(fleet.cluster.addresses()).await;
    fleet.set_cap(5).await;
    let _agent = embed_at(service.address.as_str(), "pod").await;
    let lease = fleet.limit().await.leases[0].id;

    fleet.cluster.kill().await;
    let peers: Vec<_> = fleet.cluster.nodes.iter().map(|node| (node.id.clone(), free_address())).collect();
    for (node, (_, address)) in fleet.cluster.nodes.iter_mut().zip(&peers) {
        (node.grpc, node.peers) = (address.clone(), peers.clone());
    }
    service.retarget(fleet.cluster.addresses());
    fleet.cluster.start().await.unwrap();
    assert_eq!(
        fleet.limit_when("the agent", |limit| limit.leases[0].state == "active").await.leases[0].id,
        lease
    );
}

#[tokio::test]
async fn a_newer_or_damaged_data_directory_is_refused_and_left_untouched() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    for cap in 1..50 {
        fleet.set_cap(cap).await;
    }
    let mut second = Process::command(FLEETCAP.as_ref());
    second.args(["serve", "--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0", "--data-dir"]);
    let second = within(second.arg(&fleet.cluster.nodes[0].data_dir).output()).await.unwrap();
    assert!(text(&second.stderr).contains("another fleetcap process is using it"));
    fleet.cluster.kill().await;

    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let flip: Damage = |mut bytes| {
        let middle = bytes.iter().rposition(|byte| *byte != 0).unwrap() / 2;
        bytes[middle..middle + 4].iter_mut().for_each(|byte| *byte ^= 0xff);
        Some(bytes)
    };
    let cases: [(&str, Damage, &str); 9] = [
        ("FORMAT", |_| Some(b"fleetcap data format 99\n".into()), "it has format 99"),
        ("FORMAT", |_| Some(b"?".into()), "damaged"),
        ("FORMAT", |_| None, "has no FORMAT file"),
        ("identity", flip, "identity fails its checksum"),
        ("watermark", |_| None, "damaged"),
        ("log/db", flip, "damaged"),
        ("log/db", |bytes| Some(bytes[..500].into()), "damaged"),
        ("log/db", |_| None, "damaged"),
        ("log/conf", flip, "damaged"),
    ];
    let node = &fleet.cluster.nodes[0];
    for (file, damage, message) in cases {
        let path = node.data_dir.join(file);
        let original = fs::read(&path).unwrap();
        damage(original.clone())
            .map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes))
            .unwrap();
        let before = contents(&node.data_dir);
        let said = refusal(node, &[]).await;
        assert!(said.contains(message), "{file}: {said}");
        assert!(contents(&node.data_dir) == before, "{file}");
        fs::write(&path, original).unwrap();
    }
    fleet.cluster.start().await.unwrap();
    assert_eq!(fleet.limit().await.max_concurrent(), 49);
}

#[tokio::test]
async fn flags_that_do_not_fit_each_other_or_the_data_directory_are_refused() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.cluster.kill().await;
    let node = &mut fleet.cluster.nodes[0];
    let peers = |names: &[u8]| {
        names.iter().map(|name| format!("{name}={}", free_address())).collect::<Vec<_>>().join(",")
    };
    assert!(refusal(node, &["--peer", &peers(&[1, 2])]).await.contains("name 3 or 5"));
    assert!(refusal(node, &["--peer", &peers(&[1, 2, 2])]).await.contains("twice"));
    assert!(refusal(node, &["--peer", &peers(&[2, 3, 4])]).await.contains("--node-id must say"));
    node.id = "2".into();
    assert!(refusal(node, &[]).await.contains("belongs to node \"1\""));
    node.grpc = "0.0.0.0:0".parse().unwrap();
    assert!(refusal(node, &[]).await.contains("--allow-unauthenticated"));
}

/// A script that runs `prelude` and then becomes `fleetcap`.
fn wrapper(dir: &Path, launcher: &str, prelude: &str) -> std::path::PathBuf {
    let path = dir.join("fleetcap");
    let script =
        format!("#!/bin/sh\nexec {launcher} sh -c '{prelude} && exec \"$0\" \"$@\"' '{FLEETCAP}' \"$@\"\n");
    // Written by another process, since a script cannot run while a fork of this one still has it open.
    let write = ["-c", "printf %s \"$1\" >\"$0\" && chmod +x \"$0\""];
    assert!(std::process::Command::new("sh").args(write).arg(&path).arg(script).status().unwrap().success());
    path
}

#[tokio::test]
async fn more_connections_than_descriptors_do_not_stop_a_node() {
    let dir = tempfile::tempdir().unwrap();
    let fleet = Fleet::start(wrapper(dir.path(), "", "ulimit -n 128"), 1).await;
    let (node, mut service) = (&fleet.cluster.nodes[0], fleet.limits().await);
    let mut crowd = Vec::new();
    for address in [&node.grpc, &node.http].repeat(150) {
        crowd.push(tokio::net::TcpStream::connect(address.as_str()).await.unwrap());
    }
    // A snapshot needs new descriptors.
    while !has_snapshot(node) {
        let request = SetLimitRequest { name: LIMIT.into(), max_concurrent: Some(1), ..Default::default() };
        let set = |mut service: LimitServiceClient<_>, request| async move {
            service.set_limit(request).await.unwrap()
        };
        (0..500).map(|_| set(service.clone(), request.clone())).collect::<JoinSet<_>>().join_all().await;
    }
    service.get_limit(GetLimitRequest { name: LIMIT.into() }).await.unwrap();
}

#[tokio::test]
#[ignore = "needs root and unshare, to give processes a hosts file of their own"]
async fn running_peers_and_agents_resolve_a_name_again_when_its_node_moves() {
    let dir = tempfile::tempdir().unwrap();
    let hosts = dir.path().join("hosts");
    let program =
        wrapper(dir.path(), "unshare --mount", &format!("mount --bind {} /etc/hosts", hosts.display()));
    let mut cluster = Cluster::plan(&program, 3).unwrap();
    let port = |node: &Node| node.grpc.as_str().split_once(':').unwrap().1.to_owned();
    let named: Vec<_> = cluster
        .nodes
        .iter()
        .map(|n| (n.id.clone(), format!("node{}.test:{}", n.id, port(n)).parse().unwrap()))
        .collect();
    cluster.nodes.iter_mut().for_each(|node| node.peers = named.clone());
    let publish = |cluster: &Cluster| {
        let line =
            |node: &Node| format!("{} node{}.test\n", node.grpc.as_str().split_once(':').unwrap().0, node.id);
        fs::write(&hosts, cluster.nodes.iter().map(line).collect::<String>()).unwrap();
    };
    publish(&cluster);
    let mut fleet = Fleet::around(&program, cluster).await;
    fleet.set_cap(5).await;
    let _pod = fleet.pod_at(named[0].1.as_str(), "pod", 0, 1);
    let lease = fleet.limit_when("the pod", |limit| limit.pods() == 1).await.leases[0].id;

    for moving in 0..3 {
        let node = &mut fleet.cluster.nodes[moving];
        node.kill().await;
        node.grpc = format!("127.0.0.2:{}", port(node)).parse().unwrap();
        publish(&fleet.cluster);
        fleet.cluster.start().await.unwrap();
        let node = &fleet.cluster.nodes[moving];
        wait_for("it to rejoin", async || {
            http_get(&node.http, "/readyz").await.filter(|(status, _)| *status == 200)
        })
        .await;
    }
    assert_eq!(
        fleet.limit_when("the pod", |limit| limit.leases[0].state == "active").await.leases[0].id,
        lease
    );
}
