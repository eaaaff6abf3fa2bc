//! Keeps a node's cluster, and its place in that, as its registry says.

use std::{convert::Infallible, future::pending, path::Path, time::Duration};

use fleetcap_proto::internal::{EnrolRequest, EnrolResponse, peer_service_client::PeerServiceClient};
use fleetcap_transport::describe;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::Error;
use crate::{
    founding::Peer,
    registry::{self, Registry},
    replica::{Goal, Request},
    runtime::node::{Leadership, Node, Phase},
    store::DataDir,
};

const INTERVAL: Duration = Duration::from_secs(2);
const SURPLUS_INTERVAL: Duration = Duration::from_secs(10);
/// Longer than the leader takes to give its own reason.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);

/// Waits while the registry has another cluster's id. A node with data needs no answer from it, unless it has had that one.
pub async fn until_own_cluster(node: &Node, registry: &dyn Registry, cluster_id: u64) {
    let Err(registry::Error::Refused(obstacle)) = registry.record(cluster_id).await else { return };
    node.note_obstacle(obstacle);
    while registry.record(cluster_id).await.is_err() {
        sleep(INTERVAL).await;
    }
}

/// Completes when the node must stop, with the reason.
pub async fn follow(node: &Node, data_dir: &Path) -> Error {
    let (Some(registry), Some(cluster_id)) = (&node.registry, node.cluster_id()) else {
        return pending().await;
    };
    // The registry may not have answered as the node started.
    loop {
        match registry.record(cluster_id).await {
            Ok(()) => break,
            Err(registry::Error::Refused(problem)) => return Error::OtherCluster(problem),
            Err(registry::Error::NoAnswer(_)) => sleep(INTERVAL).await,
        }
    }
    tokio::select! {
        () = until_wanted_afresh(node, &**registry) => DataDir::give_up(data_dir).map_or_else(Error::Disk, |()| Error::StartAfresh),
        never = remove_surplus(node, &**registry) => match never {},
    }
}

async fn until_wanted_afresh(node: &Node, registry: &dyn Registry) {
    loop {
        sleep(INTERVAL).await;
        if node.readiness().is_err()
            && *node.phase.borrow() == Phase::Serving
            && let Ok(nodes) = registry.nodes().await
            && is_listed(&node.id(), &nodes)
            && enrol(node, &nodes).await.is_ok_and(|answer| answer.must_start_afresh)
        {
            return;
        }
    }
}

/// A member that went away without asking to be removed would count against the quorum for ever.
async fn remove_surplus(node: &Node, registry: &dyn Registry) -> Infallible {
    loop {
        sleep(SURPLUS_INTERVAL).await;
        if matches!(*node.leadership.borrow(), Leadership::Local)
            && let Ok(nodes) = registry.nodes().await
        {
            for name in surplus(node, registry, &nodes).await {
                if let Err(problem) = node.request(Request::Members(Goal::Remove(name.clone()))).await {
                    tracing::warn!(node = name, %problem, "cannot remove a member that is no longer wanted");
                }
            }
        }
    }
}

/// The members that the registry no longer lists.
pub async fn surplus(node: &Node, registry: &dyn Registry, nodes: &[Peer]) -> Vec<String> {
    let names = node.status().await.unwrap_or_default().members.into_iter().map(|member| member.node_id);
    names.filter(|name| registry.could_list(name) && !is_listed(name, nodes)).collect()
}

pub fn is_listed(node_id: &str, nodes: &[Peer]) -> bool {
    nodes.iter().any(|peer| peer.node_id == node_id)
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
