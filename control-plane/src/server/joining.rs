//! Asks around until a node with an empty data directory has a cluster.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::internal::{Cluster, Founder, IdentifyResponse, Identity};
use fleetcap_transport::Address;
use tokio::time::{Instant, sleep};

use super::{Config, enrolling};
use crate::{
    founding::{self, Peer},
    registry::Registry,
    runtime::node::Node,
};

const INTERVAL: Duration = Duration::from_millis(200);
/// A node may wait for an operator for hours, and each round calls the registry.
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// A look-up takes five seconds when the first name server is down.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn find_cluster(node: &Arc<Node>, own: &Identity, config: &Config) -> Cluster {
    if config.stands_alone() {
        let founder = Founder {
            node_id: own.node_id.clone(),
            raft_id: own.raft_id,
            address: node.introduction.address.clone(),
        };
        return Cluster { id: own.raft_id, founders: vec![founder] };
    }
    let began = Instant::now();
    loop {
        let (outcome, interval) = match &node.registry {
            Some(registry) => (
                by_registry(node, own, &**registry).await,
                (began.elapsed() / 20).clamp(INTERVAL, LONGEST_INTERVAL),
            ),
            None => (by_flags(node, own, config).await, INTERVAL),
        };
        match outcome {
            Ok(cluster) => return cluster,
            Err(obstacle) => node.note_obstacle(obstacle),
        }
        sleep(interval).await;
    }
}

async fn by_flags(node: &Arc<Node>, own: &Identity, config: &Config) -> Result<Cluster, String> {
    let (heard, failures) = ask(node, own, others(own, &config.peers).chain(&config.join)).await;
    let outcome = if config.join.is_empty() {
        decide(node, own, &config.peers, &heard)
    } else {
        founding::join(own, heard.iter().map(|(_, answer)| answer))
            .unwrap_or(Err("waiting for a member named by --join".into()))
    };
    outcome.map_err(|obstacle| with_failures(obstacle, failures))
}

/// The id is recorded before any node acts on it, so no second cluster is founded even if every disk is lost.
async fn by_registry(node: &Arc<Node>, own: &Identity, registry: &dyn Registry) -> Result<Cluster, String> {
    let nodes = registry.nodes().await.map_err(|problem| problem.to_string())?;
    if !enrolling::is_listed(&own.node_id, &nodes) {
        return Err("the cluster is to have fewer nodes, and this one is not among them".into());
    }
    let names = nodes.iter().map(|peer| peer.node_id.clone()).collect();
    node.identity.send_modify(|answer| answer.peers = names);
    let (heard, failures) = ask(node, own, others(own, &nodes)).await;
    let cluster =
        match (decide(node, own, &nodes, &heard), founding::join(own, heard.iter().map(|(_, it)| it))) {
            (Ok(cluster), _) | (_, Some(Ok(cluster))) => cluster,
            (Err(obstacle), None) => return Err(with_failures(obstacle, failures)),
            (Err(_), Some(Err(_))) => {
                let failures = enrolling::enrol(node, &nodes).await.err();
                return Err(with_failures("waiting to be added to the cluster".into(), failures));
            }
        };
    registry.record(cluster.id).await.map(|()| cluster).map_err(|problem| problem.to_string())
}

fn decide(
    node: &Node,
    own: &Identity,
    peers: &[Peer],
    heard: &[(Address, IdentifyResponse)],
) -> Result<Cluster, String> {
    let answer_of = |peer: &Peer| match peer.node_id == own.node_id {
        true => Some(node.identity.borrow().clone()),
        false => heard.iter().find(|(address, _)| *address == peer.address).map(|(_, answer)| answer.clone()),
    };
    founding::decide(own, &peers.iter().map(|peer| (peer, answer_of(peer))).collect::<Vec<_>>())
}

fn others<'a>(own: &Identity, peers: &'a [Peer]) -> impl Iterator<Item = &'a Address> {
    peers.iter().filter(|peer| peer.node_id != own.node_id).map(|peer| &peer.address)
}

fn with_failures(obstacle: String, failures: impl IntoIterator<Item = String>) -> String {
    [obstacle].into_iter().chain(failures).collect::<Vec<_>>().join("\n")
}

/// The answers, and why the others gave none. It stops at one that says that this node has been added.
async fn ask(
    node: &Arc<Node>,
    own: &Identity,
    addresses: impl Iterator<Item = &Address>,
) -> (Vec<(Address, IdentifyResponse)>, Vec<String>) {
    let (mut asking, mut heard, mut failures) = (tokio::task::JoinSet::new(), Vec::new(), Vec::new());
    for (address, node) in addresses.cloned().zip(std::iter::repeat(node.clone())) {
        asking.spawn(async move { (node.identify(&address, IDENTIFY_TIMEOUT).await, address) });
    }
    while let Some(Ok((outcome, address))) = asking.join_next().await {
        match outcome.map(tonic::Response::into_inner) {
            Ok(answer) if answer.members.contains(&own.raft_id) => {
                return (vec![(address, answer)], Vec::new());
            }
            Ok(answer) => heard.push((address, answer)),
            Err(cause) => failures.push(format!("{address}: {cause:?}")),
        }
    }
    failures.sort();
    (heard, failures)
}
