//! Adds or removes a node at its own request, as the registry says.

use fleetcap_proto::internal::{
    EnrolRequest, EnrolResponse, Identity, peer_service_client::PeerServiceClient,
};
use tonic::{Request, Response, Status};

use super::{
    Api,
    route::{LEADER_TIMEOUT, Repeat, pass_of, relayed},
};
use crate::{
    fault::Fault,
    replica::{self, Goal, Query},
    runtime::node::Leadership,
};

impl Api {
    pub(super) async fn enrol_node(
        &self,
        request: Request<EnrolRequest>,
    ) -> Result<Response<EnrolResponse>, Status> {
        let (message, pass) = (request.get_ref(), &pass_of(&request));
        let attempt = |leadership| async move {
            if let Leadership::Remote(_, leader) = leadership {
                return PeerServiceClient::new(leader).enrol(relayed(pass, message.clone())).await;
            }
            Ok(Response::new(self.enrol_on_leader(message.identity.clone().unwrap_or_default()).await?))
        };
        self.on_leader(&mut self.route(&request), Repeat::Harmless, LEADER_TIMEOUT, attempt).await
    }

    async fn enrol_on_leader(
        &self,
        Identity { node_id, raft_id, cluster, .. }: Identity,
    ) -> Result<EnrolResponse, Fault> {
        let refusal = |problem: &str| Fault::Precondition(problem.into());
        let registry =
            self.node.registry.as_ref().ok_or_else(|| refusal("the leader follows no StatefulSet"))?;
        if cluster.as_ref().is_some_and(|cluster| Some(cluster.id) != self.node.cluster_id()) {
            return Err(refusal("the node's data directory belongs to another cluster"));
        }
        // After this, a node that is missing from the members has been removed for good.
        self.node.request(replica::Request::Query(Query::Barrier)).await?;
        let members = self.node.inspect(|replica, _| replica.state().members.all().clone()).await;
        let is_member = members.ok_or(Fault::NotLeader)?.contains_key(&raft_id);
        let nodes = registry.nodes().await.map_err(|problem| refusal(&problem.to_string()))?;
        let goal = match (nodes.iter().find(|peer| peer.node_id == node_id), is_member) {
            (Some(_), true) | (None, false) => return Ok(EnrolResponse::default()),
            (Some(_), false) if cluster.is_some() => return Ok(EnrolResponse { must_start_afresh: true }),
            (Some(peer), false) => self.vet_newcomer(&node_id, &peer.address).await?,
            (None, true) => Goal::Remove(node_id),
        };
        self.node.request(replica::Request::Members(goal)).await.map(|_| EnrolResponse::default())
    }
}
