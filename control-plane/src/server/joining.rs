//! Asks around until a node with an empty data directory has a cluster.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::internal::{Cluster, Founder, IdentifyResponse, Identity};
use fleetcap_transport::Address;
use tokio::time::sleep;

use super::Config;
use crate::{
    founding,
    runtime::node::{Node, Phase},
};

const INTERVAL: Duration = Duration::from_millis(200);
/// A look-up takes five seconds when the first name server is down.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn find_cluster(node: &Arc<Node>, own: &Identity, config: &Config) -> Cluster {
    if !config.has_company() {
        let founder = Founder {
            node_id: own.node_id.clone(),
            raft_id: own.raft_id,
            address: node.introduction.address.clone(),
        };
        return Cluster { id: own.raft_id, founders: vec![founder] };
    }
    loop {
        let others = config.peers.iter().filter(|peer| peer.node_id != own.node_id).map(|peer| &peer.address);
        let (heard, failures) = ask(node, own, others.chain(&config.join)).await;
        let outcome = if config.join.is_empty() {
            let answer_of = |peer: &founding::Peer| match peer.node_id == own.node_id {
                true => Some(node.identity.borrow().clone()),
                false => heard
                    .iter()
                    .find(|(address, _)| *address == peer.address)
                    .map(|(_, answer)| answer.clone()),
            };
            founding::decide(
                own,
                &config.peers.iter().map(|peer| (peer, answer_of(peer))).collect::<Vec<_>>(),
            )
        } else {
            founding::join(own, heard.iter().map(|(_, answer)| answer))
                .unwrap_or(Err("waiting for a member named by --join".into()))
        };
        let obstacle = match outcome {
            Ok(cluster) => return cluster,
            Err(obstacle) => [obstacle].into_iter().chain(failures).collect::<Vec<_>>().join("\n"),
        };
        let phase = Phase::Founding(obstacle.clone());
        if node.phase.send_replace(phase.clone()) != phase {
            tracing::warn!("{}", obstacle.replace('\n', "; "));
        }
        sleep(INTERVAL).await;
    }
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
