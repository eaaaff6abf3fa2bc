//! `LimitService`.

use fleetcap_proto::{
    bounds::MAX_APPLIED_BYTES,
    internal::{ApplyLimits, Change, DeleteLimit},
    v1::{limit_service_client::LimitServiceClient as Client, limit_service_server::LimitService, *},
};
use tonic::{Request, Response, Status};

use super::{Api, numeric_page_token, page_size, route::change_by, settings, watch::WatchStream};
use crate::{
    fault::{parse_name, parse_optional_name},
    replica::{self, Query, Reply},
};

#[tonic::async_trait]
impl LimitService for Api {
    async fn set_limit(
        &self,
        request: Request<SetLimitRequest>,
    ) -> Result<Response<SetLimitResponse>, Status> {
        let work = change_by(&request, Change::SetLimit(settings::check(request.get_ref())?));
        let respond = |mut reply: Reply| SetLimitResponse { limit: reply.limits.pop() };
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
        let respond = |mut reply: Reply| GetLimitResponse {
            limit: reply.limits.pop().map(|limit| Limit { as_of: None, ..limit }),
        };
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
        let respond = |Reply { limits, more, .. }| {
            let next_page_token =
                limits.last().filter(|_| more).map(|last| last.name.clone()).unwrap_or_default();
            ListLimitsResponse { limits, next_page_token }
        };
        let relay = async |leader, request| Client::new(leader).list_limits(request).await;
        self.answer(request, replica::Request::Query(query), respond, relay).await
    }

    async fn delete_limit(
        &self,
        request: Request<DeleteLimitRequest>,
    ) -> Result<Response<DeleteLimitResponse>, Status> {
        let DeleteLimitRequest { name, if_version } = request.get_ref().clone();
        parse_name("name", &name)?;
        let work = change_by(&request, Change::DeleteLimit(DeleteLimit { name, if_version }));
        let relay = async |leader, request| Client::new(leader).delete_limit(request).await;
        self.answer(request, work, |_| DeleteLimitResponse {}, relay).await
    }

    async fn apply_limits(
        &self,
        request: Request<ApplyLimitsRequest>,
    ) -> Result<Response<ApplyLimitsResponse>, Status> {
        let &ApplyLimitsRequest { ref limits, prune, dry_run } = request.get_ref();
        let limits = settings::check_all(limits)?;
        let work = match dry_run {
            true => replica::Request::Query(Query::Rehearsal { limits, prune }),
            false => {
                change_by(&request, Change::ApplyLimits(ApplyLimits { limits, prune, more_follow: false }))
            }
        };
        let relay = async |leader, request| {
            Client::new(leader).max_decoding_message_size(MAX_APPLIED_BYTES).apply_limits(request).await
        };
        self.answer(request, work, |reply| ApplyLimitsResponse { changes: reply.changes }, relay).await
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
        let respond = |Reply { changes, last_sequence, more, .. }| ListHistoryResponse {
            changes,
            next_page_token: if more { last_sequence.to_string() } else { String::new() },
        };
        let relay = async |leader, request| Client::new(leader).list_history(request).await;
        self.answer(request, replica::Request::Query(query), respond, relay).await
    }

    async fn advise_limit(
        &self,
        request: Request<AdviseLimitRequest>,
    ) -> Result<Response<AdviseLimitResponse>, Status> {
        let work = replica::Request::Query(Query::Advice(parse_name("name", &request.get_ref().name)?));
        let relay = async |leader, request| Client::new(leader).advise_limit(request).await;
        self.answer(request, work, |reply| *reply.advice.unwrap_or_default(), relay).await
    }

    type WatchLimitsStream = WatchStream;

    async fn watch_limits(
        &self,
        request: Request<WatchLimitsRequest>,
    ) -> Result<Response<WatchStream>, Status> {
        self.watch(request).await.map(Response::new)
    }
}
