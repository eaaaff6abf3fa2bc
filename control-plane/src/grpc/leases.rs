//! `LeaseService`.

use fleetcap_proto::{
    LeaseId,
    v1::{lease_service_client::LeaseServiceClient as Client, lease_service_server::LeaseService, *},
};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Api,
    hold::HoldStream,
    numeric_page_token, page_size,
    route::{change_by, expecting},
};
use crate::{
    fault::parse_optional_name,
    replica::{self, Query, Reply},
    state::Change,
};

#[tonic::async_trait]
impl LeaseService for Api {
    type HoldStream = HoldStream;

    async fn hold(&self, request: Request<Streaming<HoldRequest>>) -> Result<Response<HoldStream>, Status> {
        self.open_stream(request).await.map(Response::new)
    }

    async fn list_leases(
        &self,
        request: Request<ListLeasesRequest>,
    ) -> Result<Response<ListLeasesResponse>, Status> {
        let page = request.get_ref();
        let after = numeric_page_token(&page.page_token)?.unwrap_or(0);
        let limit = parse_optional_name("limit", &page.limit)?;
        let query = Query::Leases { limit, after: LeaseId(after), page_size: page_size(page.page_size) };
        let respond = expecting!(Reply::Leases(page) => page);
        let relay = async |leader, request| Client::new(leader).list_leases(request).await;
        self.answer(request, replica::Request::Query(query), respond, relay).await
    }

    async fn evict_lease(
        &self,
        request: Request<EvictLeaseRequest>,
    ) -> Result<Response<EvictLeaseResponse>, Status> {
        let EvictLeaseRequest { id, force } = *request.get_ref();
        let work = change_by(&request, Change::EvictLease { lease: LeaseId(id), force });
        let relay = async |leader, request| Client::new(leader).evict_lease(request).await;
        self.answer(request, work, |_| Some(EvictLeaseResponse {}), relay).await
    }
}
