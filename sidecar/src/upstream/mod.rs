//! Sends a request on to one route's upstream, over that route's own connections.

mod bodies;
mod tls;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use http::{
    HeaderValue, Request, Response, StatusCode, Uri, Version,
    header::{HOST, UPGRADE},
    uri::{Authority, Scheme},
};
use http_body::Body;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, Error, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};

use bodies::RequestBody;
pub use bodies::ResponseBody;

use crate::{config::Upstream, headers, replies};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Under the 5 s after which Node and Apache close an idle connection. A call that met that close could not be retried.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Bounds a response's head, and how much of a body is held at a time.
const BUFFER_BYTES: usize = 64 * 1024;
const STREAM_WINDOW_BYTES: u32 = 256 * 1024;
/// Room for very many stalled streams, so that they cannot starve the others on their connection.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

type Pool = Client<HttpsConnector<HttpConnector>, RequestBody>;

pub struct Forwarder {
    scheme: Scheme,
    authority: Authority,
    host: HeaderValue,
    /// Goes before the request's path, of which `stripped_bytes` are left out.
    base_path: String,
    stripped_bytes: usize,
    general: Pool,
    for_grpc: Pool,
    for_upgrades: Pool,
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
            .http1_max_buf_size(BUFFER_BYTES)
            .http2_max_send_buf_size(BUFFER_BYTES)
            .http2_max_header_list_size(BUFFER_BYTES as u32);
        builder
            .http2_initial_stream_window_size(STREAM_WINDOW_BYTES)
            .http2_initial_connection_window_size(CONNECTION_WINDOW_BYTES);

        let for_upgrades = builder.build(connector().enable_http1().wrap_connector(tcp.clone()));
        let negotiating = builder.build(connector().enable_all_versions().wrap_connector(tcp.clone()));
        let for_grpc = builder.http2_only(true).build(connector().enable_http2().wrap_connector(tcp));
        Ok(Arc::new(Self {
            scheme: scheme.clone(),
            authority: authority.clone(),
            host: authority.as_str().try_into()?,
            base_path: upstream.url.path().trim_end_matches('/').into(),
            stripped_bytes: if upstream.strip_prefix { prefix.len() } else { 0 },
            general: if upstream.http2 { for_grpc.clone() } else { negotiating },
            for_grpc,
            for_upgrades,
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
        let pool = match () {
            () if upgrade.is_some() => &self.for_upgrades,
            () if grpc => &self.for_grpc,
            () => &self.general,
        };
        let asked_to_switch = upgrade.is_some();
        headers::prepare_request(&mut head, upgrade, body.size_hint().exact().is_none());
        head.headers.insert(HOST, self.host.clone());
        head.version = Version::HTTP_11;
        head.uri = match self.target(&head.uri) {
            Ok(target) => target,
            Err(_) => return Ok(replies::LONG_PATH.respond(grpc).map(ResponseBody::Own)),
        };

        let (body, upload) = RequestBody::new(body);
        match pool.request(Request::from_parts(head, body)).await {
            Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS && !asked_to_switch => {
                Err(Failed)
            }
            Ok(mut response) => {
                let switched = response
                    .headers()
                    .get(UPGRADE)
                    .filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
                    .cloned();
                headers::remove_hop_by_hop(response.headers_mut(), switched);
                *response.version_mut() = Version::HTTP_11;
                Ok(response.map(|body| ResponseBody::Upstream { body, _upload: upload }))
            }
            // Nothing was sent, so the permit need not linger.
            Err(error) if self.log(&error).is_connect() => {
                Ok(replies::UNREACHABLE.respond(grpc).map(ResponseBody::Own))
            }
            Err(_) => Err(Failed),
        }
    }

    /// Whatever host the request names, only its path and query are used.
    fn target(&self, asked: &Uri) -> http::Result<Uri> {
        let builder = Uri::builder().scheme(self.scheme.clone()).authority(self.authority.clone());
        match asked.path_and_query() {
            Some(unchanged) if self.stripped_bytes == 0 && self.base_path.is_empty() => {
                builder.path_and_query(unchanged.clone())
            }
            _ => {
                let path = format!("{}{}", self.base_path, &asked.path()[self.stripped_bytes..]);
                let query = asked.query().map(|query| format!("?{query}")).unwrap_or_default();
                builder.path_and_query(if path.is_empty() { format!("/{query}") } else { path + &query })
            }
        }
        .build()
    }

    /// At most once a second, and nothing of the request, which may hold credentials.
    fn log<'a>(&self, error: &'a Error) -> &'a Error {
        let second = self.started.elapsed().as_secs();
        if self.log_at.fetch_max(second + 1, Relaxed) <= second {
            let cause =
                std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).last();
            tracing::warn!(upstream = %self.authority, cause = ?cause.map(ToString::to_string).unwrap_or_default(), "a call failed");
        }
        error
    }
}
