//! Keeps a node's own membership as its registry says.

use std::{future::pending, time::Duration};

use fleetcap_proto::internal::{EnrolRequest, EnrolResponse, peer_service_client::PeerServiceClient};
use fleetcap_transport::describe;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    founding::Peer,
    registry::{self, Registry},
    runtime::node::{Node, Phase},
};

const INTERVAL: Duration = Duration::from_secs(2);
/// Longer than the leader takes to give its own reason.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);

/// Waits while the registry has another cluster's id. A node with data needs no answer from it.
pub async fn until_own_cluster(node: &Node, registry: &dyn Registry, cluster_id: u64) {
    while let Err(registry::Error::Refused(obstacle)) = registry.record(cluster_id).await {
        node.note_obstacle(obstacle);
        sleep(INTERVAL).await;
    }
}

/// Completes if the node is wanted, and the leader says that it was removed.
pub async fn until_wanted_afresh(node: &Node) {
    let (Some(registry), Some(cluster_id)) = (&node.registry, node.cluster_id()) else {
        return pending().await;
    };
    let mut is_recorded = false;
    loop {
        sleep(INTERVAL).await;
        // The registry may not have answered as the node started.
        is_recorded = is_recorded || registry.record(cluster_id).await.is_ok();
        if node.readiness().is_err()
            && *node.phase.borrow() == Phase::Serving
            && let Ok(nodes) = registry.nodes().await
            && is_listed(node, &nodes)
            && enrol(node, &nodes).await.is_ok_and(|answer| answer.must_start_afresh)
        {
            return;
        }
    }
}

pub fn is_listed(node: &Node, nodes: &[Peer]) -> bool {
    nodes.iter().any(|peer| peer.node_id == node.id())
}

/// Asks through all the others at once, since any of them may be down.
pub async fn enrol(node: &Node, nodes: &[Peer]) -> Result<EnrolResponse, String> {
    let (mut asking, mut failures) = (JoinSet::new(), Vec::new());
    for peer in nodes.iter().filter(|peer| peer.node_id != node.id()) {
        let request = EnrolRequest { identity: node.identity.borrow().identity.clone() };
        let (mut client, name) = (PeerServiceClient::new(node.dial(&peer.address)), peer.node_id.clone());
        asking.spawn(async move { (name, timeout(ANSWER_TIMEOUT, client.enrol(request)).await) });
    }
    while let Some(Ok((name, outcome))) = asking.join_next().await {
        match outcome {
            Ok(Ok(answer)) => return Ok(answer.into_inner()),
            Ok(Err(status)) => failures.push(format!("{name}: {:?}", describe(&status))),
            Err(_) => failures.push(format!("{name}: no answer in time")),
        }
    }
    failures.sort();
    Err(failures.join("\n"))
}
