//! The dashboard: its files, and the stream of events that feeds it. That stream is not a stable interface.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    extract::{RawQuery, State},
    http::{HeaderValue, header::*},
    middleware::map_response,
    response::{Response, Sse, sse::Event},
    routing::get,
};
use fleetcap_proto::v1::{GetStatusRequest, WatchLimitsRequest, cluster_service_server::ClusterService};
use tokio::{
    sync::{Mutex, mpsc},
    time::{Instant, sleep},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Request, Status};

use crate::{auth::Pass, grpc::Api, json::reflect, runtime::node::Leadership};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 12] = [
    ("/", "text/html; charset=utf-8", include_str!("../../dashboard/index.html")),
    ("/dashboard/style.css", "text/css", include_str!("../../dashboard/style.css")),
    ("/dashboard/icon.svg", "image/svg+xml", include_str!("../../dashboard/icon.svg")),
    ("/dashboard/main.js", SCRIPT, include_str!("../../dashboard/main.js")),
    ("/dashboard/feed.js", SCRIPT, include_str!("../../dashboard/feed.js")),
    ("/dashboard/dom.js", SCRIPT, include_str!("../../dashboard/dom.js")),
    ("/dashboard/overview.js", SCRIPT, include_str!("../../dashboard/overview.js")),
    ("/dashboard/limit.js", SCRIPT, include_str!("../../dashboard/limit.js")),
    ("/dashboard/activity.js", SCRIPT, include_str!("../../dashboard/activity.js")),
    ("/dashboard/figures.js", SCRIPT, include_str!("../../dashboard/figures.js")),
    ("/dashboard/past.js", SCRIPT, include_str!("../../dashboard/past.js")),
    ("/dashboard/chart.js", SCRIPT, include_str!("../../dashboard/chart.js")),
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const LEASES_SHOWN: u32 = 25;
/// The page takes a few missed ones to mean that its data is stale.
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// Keeps what one page costs within bounds, however many limits change. Those that it has not read are coalesced.
const PAUSE_PER_LIMIT: Duration = Duration::from_millis(1);

#[derive(Clone)]
struct Dashboard {
    api: Api,
    /// All of a node's pages share one question a second, since each takes the leader a quorum round.
    status: Arc<Mutex<Option<(Instant, Event)>>>,
}

type Events = mpsc::Sender<Result<Event, Infallible>>;

pub fn routes<S: Clone + Send + Sync + 'static>(api: Api) -> Router<S> {
    let routes = FILES.into_iter().fold(Router::new(), |routes, (path, kind, body)| {
        routes.route(path, get(move || async move { ([(CONTENT_TYPE, kind)], body) }))
    });
    routes
        .route("/dashboard/events", get(events))
        .layer(map_response(protect))
        .with_state(Dashboard { api, status: Arc::default() })
}

async fn protect(mut response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// The query is a limit's name, or nothing for the overview.
async fn events(
    State(dashboard): State<Dashboard>,
    Extension(pass): Extension<Pass>,
    RawQuery(name): RawQuery,
) -> Sse<ReceiverStream<Result<Event, Infallible>>> {
    let (name, (events, unsent)) = (name.unwrap_or_default(), mpsc::channel(1));
    let request = WatchLimitsRequest {
        max_leases: Some(if name.is_empty() { 0 } else { LEASES_SHOWN }),
        timeline: true,
        name,
    };
    tokio::spawn(async move {
        tokio::select! {
            _ = dashboard.follow_limits(&request, &pass, &events) => {}
            _ = dashboard.follow_cluster(&pass, &events) => {}
            _ = pass.revoked() => {}
            () = events.closed() => {}
        }
    });
    Sse::new(ReceiverStream::new(unsent))
}

impl Dashboard {
    async fn follow_limits(&self, request: &WatchLimitsRequest, pass: &Pass, events: &Events) -> Option<()> {
        loop {
            let Err(status) = self.watch_once(request.clone(), pass, events).await;
            events
                .send(Ok(Event::default()
                    .event("interrupted")
                    .data(serde_json::json!(status.message()).to_string())))
                .await
                .ok()?;
            sleep(if status.code() == Code::Unavailable { RETRY_INTERVAL } else { STATUS_INTERVAL }).await;
        }
    }

    async fn watch_once(
        &self,
        request: WatchLimitsRequest,
        pass: &Pass,
        events: &Events,
    ) -> Result<Infallible, Status> {
        let (mut batches, mut kind) = (self.api.watch(made_by(pass, request)).await?, "first");
        while let Some(batch) = batches.next().await.transpose()? {
            let event = event(std::mem::replace(&mut kind, "change"), &batch);
            events.send(Ok(event)).await.map_err(|_| Status::cancelled("the page was closed"))?;
            sleep(PAUSE_PER_LIMIT * batch.limits.len() as u32).await;
        }
        Err(Status::unavailable("the watch has ended"))
    }

    async fn follow_cluster(&self, pass: &Pass, events: &Events) -> Option<()> {
        loop {
            let mut last = self.status.lock().await;
            if last.as_ref().is_none_or(|(at, _)| at.elapsed() >= STATUS_INTERVAL) {
                let is_remote = matches!(*self.api.node.leadership.borrow(), Leadership::Remote(..));
                let status = match is_remote {
                    true => self
                        .api
                        .get_status(made_by(pass, GetStatusRequest {}))
                        .await
                        .ok()
                        .map(tonic::Response::into_inner),
                    false => self.api.node.status().await,
                };
                *last = Some((Instant::now(), event("cluster", &status.unwrap_or_default())));
            }
            let (_, status) = last.clone()?;
            drop(last);
            events.send(Ok(status)).await.ok()?;
            sleep(STATUS_INTERVAL).await;
        }
    }
}

fn made_by<T>(pass: &Pass, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.extensions_mut().insert(pass.clone());
    request
}

/// Only a time that cannot be written down fails, and the page then takes the stream for broken.
fn event(kind: &str, message: &impl prost::Name) -> Event {
    Event::default().event(kind).data(serde_json::to_string(&reflect(message)).unwrap_or_default())
}
