//! What a sidecar is told to do. It has been checked, except for what takes a file or a socket to check.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use fleetcap_proto::tls::Identity;
use fleetcap_sdk::Client;
use http::{HeaderName, StatusCode, Uri};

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
    pub key_header: Option<HeaderName>,
    pub queue_limit: usize,
    pub max_wait: Duration,
    pub timeout: Option<Duration>,
    pub finish_abandoned: Option<Duration>,
    pub full_status: StatusCode,
}

pub enum Target {
    Upstream(Box<Upstream>),
    Permits,
}

pub struct Upstream {
    /// It has a scheme and a host, and no credentials or query.
    pub url: Uri,
    pub strip_prefix: bool,
    pub http2: bool,
    pub ca_file: Option<PathBuf>,
    pub identity: Option<Identity>,
}
