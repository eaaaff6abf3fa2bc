//! `LimitService`.

use fleetcap_proto::{
    bounds::MAX_APPLIED_BYTES,
    v1::{limit_service_client::LimitServiceClient as Client, limit_service_server::LimitService, *},
};
use tonic::{Request, Response, Status};

use super::{
    Api, numeric_page_token, page_size,
    route::{change_by, expecting},
    watch::WatchStream,
};
use crate::{
    fault::{parse_name, parse_optional_name},
    replica::{self, Query, Reply},
    state::{Change, public},
};

#[tonic::async_trait]
impl LimitService for Api {
    async fn set_limit(
        &self,
        request: Request<SetLimitRequest>,
    ) -> Result<Response<SetLimitResponse>, Status> {
        let work = change_by(&request, Change::SetLimit(public::check(request.get_ref())?));
        let respond = expecting!(Reply::Limit(limit) => SetLimitResponse { limit: Some(*limit) });
        self.answer(request, work, respond, async |leader, request| {
            Client::new(leader).set_limit(request).await
        })
        .await
    }

    async fn get_limit(
        &self,
        request: Request<GetLimitRequest>,
    ) -> Result<Response<GetLimitResponse>, Status> {
        let work = replica::Request::Query(Query::Limit(parse_name("name", &request.get_ref().name)?));
        // So that two reads of a limit that has not changed are equal.
        let respond = expecting!(Reply::Limit(limit) => GetLimitResponse { limit: Some(Limit { as_of: None, ..*limit }) });
        self.answer(request, work, respond, async |leader, request| {
            Client::new(leader).get_limit(request).await
        })
        .await
    }

    async fn list_limits(
        &self,
        request: Request<ListLimitsRequest>,
    ) -> Result<Response<ListLimitsResponse>, Status> {
        let page = request.get_ref();
        let query = Query::Limits { after: page.page_token.clone(), page_size: page_size(page.page_size) };
        let respond = expecting!(Reply::Limits(page) => page);
        let relay = async |leader, request| Client::new(leader).list_limits(request).await;
        self.answer(request, replica::Request::Query(query), respond, relay).await
    }

    async fn delete_limit(
        &self,
        request: Request<DeleteLimitRequest>,
    ) -> Result<Response<DeleteLimitResponse>, Status> {
        let DeleteLimitRequest { name, if_version } = request.get_ref().clone();
        let name = parse_name("name", &name)?;
        let work = change_by(&request, Change::DeleteLimit { name, if_version });
        let relay = async |leader, request| Client::new(leader).delete_limit(request).await;
        self.answer(request, work, |_| Some(DeleteLimitResponse {}), relay).await
    }

    async fn resume_limit(
        &self,
        request: Request<ResumeLimitRequest>,
    ) -> Result<Response<ResumeLimitResponse>, Status> {
        let work = replica::Request::Resume(parse_name("name", &request.get_ref().name)?);
        let respond = expecting!(Reply::Limit(limit) => ResumeLimitResponse { limit: Some(*limit) });
        let relay = async |leader, request| Client::new(leader).resume_limit(request).await;
        self.answer(request, work, respond, relay).await
    }

    async fn apply_limits(
        &self,
        request: Request<ApplyLimitsRequest>,
    ) -> Result<Response<ApplyLimitsResponse>, Status> {
        let &ApplyLimitsRequest { ref limits, prune, dry_run } = request.get_ref();
        let limits = public::check_all(limits)?;
        let work = match dry_run {
            true => replica::Request::Query(Query::Rehearsal { limits, prune }),
            false => change_by(&request, Change::ApplyLimits { limits, prune, more_follow: false }),
        };
        let relay = async |leader, request| {
            Client::new(leader).max_decoding_message_size(MAX_APPLIED_BYTES).apply_limits(request).await
        };
        self.answer(
            request,
            work,
            expecting!(Reply::Changes(changes) => ApplyLimitsResponse { changes }),
            relay,
        )
        .await
    }

    async fn list_history(
        &self,
        request: Request<ListHistoryRequest>,
    ) -> Result<Response<ListHistoryResponse>, Status> {
        let page = request.get_ref();
        let query = Query::History {
            limit: parse_optional_name("name", &page.name)?,
            before: numeric_page_token(&page.page_token)?.unwrap_or(u64::MAX),
            page_size: page_size(page.page_size),
        };
        let respond = expecting!(Reply::History(page) => page);
        let relay = async |leader, request| Client::new(leader).list_history(request).await;
        self.answer(request, replica::Request::Query(query), respond, relay).await
    }

    async fn advise_limit(
        &self,
        request: Request<AdviseLimitRequest>,
    ) -> Result<Response<AdviseLimitResponse>, Status> {
        let work = replica::Request::Query(Query::Advice(parse_name("name", &request.get_ref().name)?));
        let relay = async |leader, request| Client::new(leader).advise_limit(request).await;
        self.answer(request, work, expecting!(Reply::Advice(advice) => *advice), relay).await
    }

    type WatchLimitsStream = WatchStream;

    async fn watch_limits(
        &self,
        request: Request<WatchLimitsRequest>,
    ) -> Result<Response<WatchStream>, Status> {
        self.watch(request).await.map(Response::new)
    }
}
