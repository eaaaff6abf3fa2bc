//! What a sidecar is told to do. It has been checked, except for what takes a file or a socket to check.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use fleetcap_sdk::Client;
use fleetcap_transport::tls::Identity;
use http::{HeaderName, HeaderValue, StatusCode, Uri};

pub struct Config {
    pub client: Client,
    pub routes: Vec<Route>,
    pub admin_listen: SocketAddr,
    /// For every listener.
    pub identity: Option<Identity>,
    /// Callers on the routes must show a certificate from one of these roots.
    pub callers_ca: Option<PathBuf>,
    pub drain: Duration,
    pub cancel_linger: Duration,
    pub head_timeout: Duration,
    pub max_connections: u32,
}

pub struct Route {
    pub listen: SocketAddr,
    /// Empty, or whole segments with no slash at the end.
    pub prefix: String,
    pub target: Target,
    pub limit: String,
    pub class: String,
    pub class_header: Option<HeaderName>,
    pub key_header: Option<HeaderName>,
    pub cost_header: Option<HeaderName>,
    /// Of the upstream's response.
    pub settle_header: Option<HeaderName>,
    pub borrow_wait: Option<Duration>,
    pub queue_limit: usize,
    pub max_wait: Duration,
    pub timeout: Option<Duration>,
    pub finish_abandoned: Option<Duration>,
    pub full_status: StatusCode,
    /// `None` for the usual ones.
    pub pushback_statuses: Option<Vec<StatusCode>>,
}

pub enum Target {
    Upstream(Box<Upstream>),
    Permits,
}

pub struct Upstream {
    /// It has a scheme and a host, and no credentials or query.
    pub url: Uri,
    pub strip_prefix: bool,
    pub rewrite_urls: bool,
    pub http_version: HttpVersion,
    pub proxy: Option<Proxy>,
    /// A variable that names a proxy for this upstream, when the route has not said whether to use one.
    pub unused_proxy_variable: Option<&'static str>,
    pub ca_file: Option<PathBuf>,
    pub identity: Option<Identity>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HttpVersion {
    /// TLS negotiates it, and without TLS it is 1.1.
    Auto,
    Http1,
    Http2,
}

/// The site's forward proxy.
pub struct Proxy {
    /// `http` or `https`, with no credentials.
    pub url: Uri,
    pub authorization: Option<HeaderValue>,
}
