//! Sends a request on to one route's upstream, over that route's own connections.

mod bodies;
mod http1;
mod tls;

use std::{
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use http::{
    HeaderValue, Request, Response, StatusCode, Uri, Version,
    header::{HOST, UPGRADE},
    uri::{Authority, PathAndQuery, Scheme},
};
use http_body::Body;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};

use bodies::RequestBody;
pub use bodies::{ResponseBody, Whole};
use http1::Lent;

use crate::{config::Upstream, headers, replies};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Under the 5 s after which Node and Apache close an idle connection. A call that met that close could not be retried.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Bounds a response's head, and how much of a body is held at a time.
const BUFFER_BYTES: usize = 64 * 1024;
const STREAM_WINDOW_BYTES: u32 = 256 * 1024;
/// Room for very many stalled streams, so that they cannot starve the others on their connection.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

type Connector = HttpsConnector<HttpConnector>;
type Outcome = Result<(Response<Incoming>, Option<Lent>), Failure>;

enum Failure {
    NotSent,
    PerhapsSent,
}

pub struct Forwarder {
    scheme: Scheme,
    authority: Authority,
    host: HeaderValue,
    /// Goes before the request's path, of which `stripped_bytes` are left out.
    base_path: String,
    stripped_bytes: usize,
    negotiating: Arc<http1::Pool>,
    for_upgrades: Arc<http1::Pool>,
    http2: Client<Connector, RequestBody>,
    /// By the settings, or by the upstream's own choice when it was last asked.
    uses_http2: AtomicBool,
    only_http2: bool,
    started: Instant,
    /// In seconds from then.
    log_at: AtomicU64,
}

/// The upstream gave no valid answer, but may have had the request.
pub struct Failed;

impl Forwarder {
    pub fn new(upstream: &Upstream, prefix: &str) -> anyhow::Result<Arc<Self>> {
        let (scheme, authority) =
            upstream.url.scheme().zip(upstream.url.authority()).context("it has no host")?;
        let tls = tls::client_config(upstream)?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = || HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
        // The only request that this client sends again is one of which it had written nothing.
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .set_host(false);
        builder
            .http2_only(true)
            .http2_max_send_buf_size(BUFFER_BYTES)
            .http2_max_header_list_size(BUFFER_BYTES as u32);
        builder
            .http2_initial_stream_window_size(STREAM_WINDOW_BYTES)
            .http2_initial_connection_window_size(CONNECTION_WINDOW_BYTES);

        Ok(Arc::new(Self {
            scheme: scheme.clone(),
            authority: authority.clone(),
            host: authority.as_str().try_into()?,
            base_path: upstream.url.path().trim_end_matches('/').into(),
            stripped_bytes: if upstream.strip_prefix { prefix.len() } else { 0 },
            negotiating: http1::Pool::start(
                connector().enable_all_versions().wrap_connector(tcp.clone()),
                upstream.url.clone(),
            ),
            for_upgrades: http1::Pool::start(
                connector().enable_http1().wrap_connector(tcp.clone()),
                upstream.url.clone(),
            ),
            http2: builder.build(connector().enable_http2().wrap_connector(tcp)),
            uses_http2: upstream.http2.into(),
            only_http2: upstream.http2,
            started: Instant::now(),
            log_at: AtomicU64::new(0),
        }))
    }

    pub fn has_base_path(&self) -> bool {
        !self.base_path.is_empty()
    }

    pub async fn forward(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<ResponseBody>, Failed> {
        let (mut head, body) = request.into_parts();
        let (grpc, upgrade) = (headers::is_grpc(&head.headers), headers::wanted_upgrade(&head));
        let asked_to_switch = upgrade.is_some();
        headers::prepare_request(&mut head, upgrade, body.size_hint().exact().is_none());
        head.headers.insert(HOST, self.host.clone());
        head.version = Version::HTTP_11;
        let Ok(path) = self.path_for(&head.uri) else {
            return Ok(replies::LONG_PATH.respond(grpc).map(ResponseBody::Own));
        };
        head.uri = path.into();

        let (body, upload) = RequestBody::new(body);
        let request = Request::from_parts(head, body);
        let outcome = match () {
            () if asked_to_switch => self.send_http1(&self.for_upgrades, request).await,
            () if grpc || self.uses_http2.load(Relaxed) => Box::pin(self.send_http2(request)).await,
            () => self.send_http1(&self.negotiating, request).await,
        };
        match outcome {
            Ok((response, _)) if response.status() == StatusCode::SWITCHING_PROTOCOLS && !asked_to_switch => {
                Err(Failed)
            }
            Ok((mut response, connection)) => {
                let switched = response
                    .headers()
                    .get(UPGRADE)
                    .filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
                    .cloned();
                headers::remove_hop_by_hop(response.headers_mut(), switched);
                *response.version_mut() = Version::HTTP_11;
                Ok(ResponseBody::of(response, upload, connection))
            }
            // The permit need not linger.
            Err(Failure::NotSent) => Ok(replies::UNREACHABLE.respond(grpc).map(ResponseBody::Own)),
            Err(Failure::PerhapsSent) => Err(Failed),
        }
    }

    async fn send_http1(&self, pool: &Arc<http1::Pool>, mut request: Request<RequestBody>) -> Outcome {
        loop {
            let (mut connection, reused) = match pool.reuse() {
                Some(connection) => (connection, true),
                None => match Box::pin(pool.connect())
                    .await
                    .map_err(|error| self.log(&*error, Failure::NotSent))?
                {
                    Some(connection) => (connection, false),
                    None => {
                        self.uses_http2.store(true, Relaxed);
                        return Box::pin(self.send_http2(request)).await;
                    }
                },
            };
            // hyper hands a request back only if it has written nothing of it.
            request = match connection.sender.try_send_request(request).await {
                Ok(response) => return Ok((response, Some(connection))),
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) if reused => unsent,
                    Some(_) => return Err(self.log(&failure.into_error(), Failure::NotSent)),
                    None => return Err(self.log(&failure.into_error(), Failure::PerhapsSent)),
                },
            };
        }
    }

    async fn send_http2(&self, mut request: Request<RequestBody>) -> Outcome {
        let mut target = request.uri().clone().into_parts();
        (target.scheme, target.authority) = (Some(self.scheme.clone()), Some(self.authority.clone()));
        *request.uri_mut() = Uri::from_parts(target).map_err(|error| self.log(&error, Failure::NotSent))?;
        self.http2.request(request).await.map(|response| (response, None)).map_err(|error| {
            // The upstream may no longer speak it.
            self.uses_http2.store(self.only_http2, Relaxed);
            self.log(&error, if error.is_connect() { Failure::NotSent } else { Failure::PerhapsSent })
        })
    }

    /// Whatever host the request names, only its path and query are used.
    fn path_for(&self, asked: &Uri) -> Result<PathAndQuery, http::uri::InvalidUri> {
        match asked.path_and_query() {
            Some(unchanged) if self.stripped_bytes == 0 && self.base_path.is_empty() => Ok(unchanged.clone()),
            _ => {
                let path = format!("{}{}", self.base_path, &asked.path()[self.stripped_bytes..]);
                let query = asked.query().map(|query| format!("?{query}")).unwrap_or_default();
                if path.is_empty() { format!("/{query}") } else { path + &query }.try_into()
            }
        }
    }

    /// At most once a second, and nothing of the request, which may hold credentials.
    fn log(&self, error: &(dyn Error + 'static), failure: Failure) -> Failure {
        let second = self.started.elapsed().as_secs();
        if self.log_at.fetch_max(second + 1, Relaxed) <= second {
            let cause = std::iter::successors(Some(error), |error| (*error).source()).last();
            tracing::warn!(upstream = %self.authority, cause = ?cause.map(ToString::to_string).unwrap_or_default(), "a call failed");
        }
        failure
    }
}
