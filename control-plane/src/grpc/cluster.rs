//! `ClusterService`.

use std::time::Duration;

use fleetcap_proto::v1::{
    GetStatusRequest, GetStatusResponse, cluster_service_client::ClusterServiceClient,
    cluster_service_server::ClusterService,
};
use tonic::{Request, Response, Status};

use super::{
    Api,
    route::{Repeat, relayed},
};
use crate::{
    replica::{self, Query, Replica},
    runtime::node::Leadership,
};

/// Short, because the status is wanted most when there is no leader.
const PATIENCE: Duration = Duration::from_secs(2);

#[tonic::async_trait]
impl ClusterService for Api {
    async fn get_status(
        &self,
        request: Request<GetStatusRequest>,
    ) -> Result<Response<GetStatusResponse>, Status> {
        let attempt = |leadership| async move {
            if let Leadership::Remote(_, leader) = leadership {
                let status =
                    ClusterServiceClient::new(leader).get_status(relayed(GetStatusRequest {})).await?;
                return Ok(Some(status.into_inner()));
            }
            self.node.request(replica::Request::Query(Query::Barrier)).await?;
            Ok(self.node.inspect(Replica::status).await)
        };
        let mut route = self.route(&request);
        let status = match self.on_leader(&mut route, Repeat::Harmless, PATIENCE, attempt).await {
            Ok(status) => status,
            Err(status) if route.is_relayed() => return Err(status),
            Err(_) => self.node.inspect(Replica::status).await,
        };
        status
            .map(Response::new)
            .ok_or_else(|| Status::unavailable(self.node.readiness().err().unwrap_or_default()))
    }
}
