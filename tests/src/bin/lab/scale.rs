//! The leader under thousands of real agent cores and connections, all driven from this one thread.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    link::Link,
};
use fleetcap_proto::v1::{ListLeasesRequest, SetLimitRequest, lease_service_client::LeaseServiceClient};
use fleetcap_tests::real::*;
use tokio::{task::JoinSet, time::sleep};

use crate::usage::{cpu_time, megabytes, percent, pid};

const SPAN: Duration = Duration::from_secs(8);
const CAP: u32 = 50;

pub async fn run() {
    println!(
        "| Agents | Limits | Leader CPU | Leader memory | Log entries | Attached again after | Leases lost or lapsed |"
    );
    println!("|{}", "---|".repeat(7));
    for (agents, limits) in [(500, 1), (5_000, 1), (500, 100), (5_000, 1_000)] {
        measure(agents, limits).await;
    }
}

async fn active_leases(node: &Node) -> Option<BTreeSet<u64>> {
    let (mut service, mut request) =
        (LeaseServiceClient::new(channel(&node.grpc)), ListLeasesRequest::default());
    let mut ids = BTreeSet::new();
    loop {
        let page = service.list_leases(request.clone()).await.ok()?.into_inner();
        ids.extend(page.leases.iter().filter(|lease| lease.state == "active").map(|lease| lease.id));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return Some(ids);
        }
    }
}

async fn until_attached(node: &Node, agents: usize) -> BTreeSet<u64> {
    wait_for("every agent", async || {
        sleep(Duration::from_millis(100)).await;
        active_leases(node).await.filter(|leases| leases.len() == agents)
    })
    .await
}

async fn measure(agents: usize, limits: usize) {
    let mut fleet = Fleet::start(crate::program(), 3).await;
    let mut service = fleet.limits().await;
    for name in (0..limits).map(|limit| limit.to_string()) {
        service
            .set_limit(SetLimitRequest { name, max_concurrent: Some(CAP), ..Default::default() })
            .await
            .unwrap();
    }
    let (mut links, mut pods) = (JoinSet::new(), Vec::new());
    for agent in 0..agents {
        let (link, handle) = Link::new(
            fleet.cluster.addresses(),
            Default::default(),
            agent.to_string(),
            Duration::from_millis(100),
        );
        pods.push((handle.add_limit((agent % limits).to_string().parse().unwrap()), handle));
        links.spawn(link.run());
        // A thousand new pods a second.
        if agent % 20 == 0 {
            sleep(Duration::from_millis(20)).await;
        }
    }
    let leader = fleet.cluster.leader().await.unwrap();
    let node = &fleet.cluster.nodes[leader];
    let leases = until_attached(node, agents).await;
    sleep(Duration::from_secs(3)).await;

    let applied = async || node_metric(node, "fleetcap_raft_applied_index").await.unwrap();
    let (entries, cpu) = (applied().await, cpu_time(pid(node)));
    sleep(SPAN).await;
    let (cpu, memory) = (percent(cpu_time(pid(node)) - cpu, SPAN), megabytes(pid(node), "VmHWM"));
    let entries = applied().await - entries;

    let killed = Instant::now();
    fleet.cluster.nodes[leader].kill().await;
    let reattach = async {
        let leader = fleet.cluster.leader().await.unwrap();
        (until_attached(&fleet.cluster.nodes[leader], agents).await, killed.elapsed())
    };
    let lapses = async {
        let mut lapsed = BTreeSet::new();
        while killed.elapsed() < Duration::from_secs(11) {
            lapsed.extend((0..agents).filter(|agent| pods[*agent].0.check_lease(SystemClock.now()).is_err()));
            sleep(Duration::from_millis(50)).await;
        }
        lapsed.len()
    };
    let ((leases_after, took), lapsed) = tokio::join!(reattach, lapses);
    let lost = leases.difference(&leases_after).count().max(lapsed);
    println!("| {agents} | {limits} | {cpu:.1}% | {memory:.0} MB | {entries} | {took:.1?} | {lost} |");
}
