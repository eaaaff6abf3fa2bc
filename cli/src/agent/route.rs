//! One route's settings, which are the same as flags and in a file.

use std::{
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use fleetcap_proto::{
    LimitName,
    bounds::{DEFAULT_MAX_WAIT, DEFAULT_QUEUE_LIMIT},
};
use fleetcap_sidecar::{HttpVersion, Route, Target, Upstream};
use fleetcap_transport::tls::Identity;
use http::{HeaderName, StatusCode, Uri, uri::Scheme};

use super::{proxy, statuses::Statuses};
use crate::{
    values::{Listen, Time, Timeout},
    yaml::parsed,
};

const DEFAULT_LISTEN: ([u8; 4], u16) = ([127, 0, 0, 1], 7402);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args, serde::Deserialize)]
#[group(id = "route")]
#[command(next_help_heading = "The route")]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The limit that calls count against
    #[arg(long, env = "FLEETCAP_AGENT_LIMIT", value_name = "NAME")]
    #[serde(default, deserialize_with = "parsed")]
    pub limit: Option<LimitName>,
    /// Where callers connect [default: 127.0.0.1:7402]
    #[arg(long, env = "FLEETCAP_AGENT_LISTEN", value_name = "HOST:PORT")]
    #[serde(default, deserialize_with = "parsed")]
    pub listen: Option<Listen>,
    /// Where calls go, such as `https://api.example.com`
    #[arg(long, env = "FLEETCAP_AGENT_UPSTREAM", value_name = "URL", hide_env_values = true)]
    #[serde(default)]
    pub upstream: Option<String>,
    /// Serve the permit API in place of an upstream
    #[arg(long, env = "FLEETCAP_AGENT_PERMITS", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", hide_possible_values = true)]
    #[serde(default)]
    pub permits: Option<bool>,
    /// Serve only paths under this one
    #[arg(long, env = "FLEETCAP_AGENT_PREFIX", value_name = "PATH")]
    #[serde(default, deserialize_with = "parsed")]
    pub prefix: Option<Prefix>,
    /// Leave the prefix out of the path that the upstream gets
    #[arg(long, env = "FLEETCAP_AGENT_STRIP_PREFIX", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", hide_possible_values = true)]
    #[serde(default, alias = "strip-prefix", alias = "stripPrefix")]
    pub strip_prefix: Option<bool>,
    /// Make the upstream's URLs in response headers, such as Location, lead back through the route [default: true]
    #[arg(long, env = "FLEETCAP_AGENT_REWRITE_URLS", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", hide_possible_values = true)]
    #[serde(default, alias = "rewrite-urls", alias = "rewriteUrls")]
    pub rewrite_urls: Option<bool>,
    /// The class that calls belong to
    #[arg(long, env = "FLEETCAP_AGENT_CLASS", value_name = "NAME")]
    #[serde(default, deserialize_with = "parsed")]
    pub class: Option<LimitName>,
    /// The request header that holds a call's class. A call without it has the route's class
    #[arg(long, env = "FLEETCAP_AGENT_CLASS_HEADER", value_name = "HEADER")]
    #[serde(default, deserialize_with = "parsed", alias = "class-header", alias = "classHeader")]
    pub class_header: Option<HeaderName>,
    /// The request header that holds a call's key
    #[arg(long, env = "FLEETCAP_AGENT_KEY_HEADER", value_name = "HEADER")]
    #[serde(default, deserialize_with = "parsed", alias = "key-header", alias = "keyHeader")]
    pub key_header: Option<HeaderName>,
    /// The request header that holds a call's cost. A call without it costs 1 [default with --permits: Fleetcap-Cost]
    #[arg(long, env = "FLEETCAP_AGENT_COST_HEADER", value_name = "HEADER")]
    #[serde(default, deserialize_with = "parsed", alias = "cost-header", alias = "costHeader")]
    pub cost_header: Option<HeaderName>,
    /// The response header or trailer that holds what a call really cost. Give it only if the vendor refunds estimates
    #[arg(long, env = "FLEETCAP_AGENT_SETTLE_HEADER", value_name = "HEADER")]
    #[serde(default, deserialize_with = "parsed", alias = "settle-header", alias = "settleHeader")]
    pub settle_header: Option<HeaderName>,
    /// How long a call with no local permit waits for the leader's answer [default: 1s]
    #[arg(long, env = "FLEETCAP_AGENT_BORROW_WAIT", value_name = "DURATION")]
    #[serde(default, deserialize_with = "parsed", alias = "borrow-wait", alias = "borrowWait")]
    pub borrow_wait: Option<Time>,
    /// How many calls this pod runs on the limit while it has no valid lease. They can exceed the cap [default: 0]
    #[arg(long, env = "FLEETCAP_AGENT_OUTAGE_CAP", value_name = "CALLS")]
    #[serde(default, deserialize_with = "parsed", alias = "outage-cap", alias = "outageCap")]
    pub outage_cap: Option<u32>,
    /// How many calls may wait when the limit is full [default: none, or 100 with --max-wait]
    #[arg(long, env = "FLEETCAP_AGENT_QUEUE_LIMIT", value_name = "CALLS")]
    #[serde(default, deserialize_with = "parsed", alias = "queue-limit", alias = "queueLimit")]
    pub queue_limit: Option<u32>,
    /// How long each may wait [default: 1s with --queue-limit]
    #[arg(long, env = "FLEETCAP_AGENT_MAX_WAIT", value_name = "DURATION")]
    #[serde(default, deserialize_with = "parsed", alias = "max-wait", alias = "maxWait")]
    pub max_wait: Option<Time>,
    /// How long the upstream has to start its answer, and then between chunks; or off [default: 60s]
    #[arg(long, env = "FLEETCAP_AGENT_TIMEOUT", value_name = "DURATION")]
    #[serde(default, deserialize_with = "parsed")]
    pub timeout: Option<Timeout>,
    /// Let a call whose caller has left or timed out run on, under its permit, for up to this long
    #[arg(long, env = "FLEETCAP_AGENT_FINISH_ABANDONED", value_name = "DURATION")]
    #[serde(default, deserialize_with = "parsed", alias = "finish-abandoned", alias = "finishAbandoned")]
    pub finish_abandoned: Option<Time>,
    /// The HTTP status for a full limit or queue [default: 429]
    #[arg(long, env = "FLEETCAP_AGENT_FULL_STATUS", value_name = "STATUS")]
    #[serde(default, deserialize_with = "parsed", alias = "full-status", alias = "fullStatus")]
    pub full_status: Option<StatusCode>,
    /// The HTTP statuses with which the upstream says that it has too many calls; or none [default: 429,503]
    #[arg(long, env = "FLEETCAP_AGENT_PUSHBACK_STATUSES", value_name = "STATUS,...")]
    #[serde(default, alias = "pushback-statuses", alias = "pushbackStatuses")]
    pub pushback_statuses: Option<Statuses>,
    /// What to speak to the upstream: auto, 1.1 or 2. gRPC calls always use 2 [default: auto]
    #[arg(long, env = "FLEETCAP_AGENT_HTTP_VERSION", value_name = "VERSION")]
    #[serde(default, deserialize_with = "parsed", alias = "http-version", alias = "httpVersion")]
    pub http_version: Option<Version>,
    /// The same as --http-version 2
    #[arg(long, env = "FLEETCAP_AGENT_HTTP2", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", hide_possible_values = true)]
    #[serde(default)]
    pub http2: Option<bool>,
    /// Reach the upstream through this proxy: a URL, or env for HTTPS_PROXY, HTTP_PROXY and NO_PROXY [default: none]
    #[arg(long, env = "FLEETCAP_AGENT_PROXY", value_name = "URL", hide_env_values = true)]
    #[serde(default)]
    pub proxy: Option<String>,
    /// Trust these roots for an https upstream, in place of the system's
    #[arg(long, env = "FLEETCAP_AGENT_CA_FILE", value_name = "PEM")]
    #[serde(default, deserialize_with = "parsed", alias = "ca-file", alias = "caFile")]
    pub ca_file: Option<PathBuf>,
    /// A client certificate for the upstream
    #[arg(long, env = "FLEETCAP_AGENT_CERT_FILE", value_name = "PEM")]
    #[serde(default, deserialize_with = "parsed", alias = "cert-file", alias = "certFile")]
    pub cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "FLEETCAP_AGENT_KEY_FILE", value_name = "PEM")]
    #[serde(default, deserialize_with = "parsed", alias = "key-file", alias = "keyFile")]
    pub key_file: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Prefix(String);

impl FromStr for Prefix {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let is_path = text.starts_with('/')
            && !text.contains('*')
            && text.parse::<Uri>().is_ok_and(|uri| uri.path() == text);
        ensure!(is_path, "use a plain path, such as /fraud");
        Ok(Self(text.trim_end_matches('/').into()))
    }
}

#[derive(Clone, Copy)]
pub struct Version(HttpVersion);

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Ok(Self(match text.to_ascii_lowercase().trim_start_matches("http/") {
            "auto" => HttpVersion::Auto,
            "1.1" => HttpVersion::Http1,
            "2" | "2.0" => HttpVersion::Http2,
            _ => bail!("use auto, 1.1 or 2"),
        }))
    }
}

impl Settings {
    /// An error starts with the key that it is about. Files are looked for from `dir`.
    pub fn check(self, dir: &Path) -> anyhow::Result<Route> {
        let target = match (&self.upstream, self.permits.unwrap_or(false)) {
            (Some(url), false) => Target::Upstream(Box::new(self.check_upstream(url, dir)?)),
            (None, true) => {
                let needless = [
                    ("timeout", self.timeout.is_some()),
                    ("finish_abandoned", self.finish_abandoned.is_some()),
                    ("pushback_statuses", self.pushback_statuses.is_some()),
                    ("settle_header", self.settle_header.is_some()),
                    ("rewrite_urls", self.rewrite_urls.is_some()),
                    ("http_version", self.http_version.is_some()),
                    ("proxy", self.proxy.is_some()),
                    ("ca_file", self.ca_file.is_some()),
                    ("cert_file", self.cert_file.is_some()),
                ];
                if let Some((key, _)) = needless.iter().find(|(_, given)| *given) {
                    bail!("{key}: it applies only to a route with an upstream");
                }
                Target::Permits
            }
            _ => bail!("upstream: give either an upstream or permits"),
        };
        let full_status = self.full_status.unwrap_or(StatusCode::TOO_MANY_REQUESTS);
        ensure!(
            full_status.is_client_error() || full_status.is_server_error(),
            "full_status: use 400 to 599"
        );
        let timeout = self.timeout.map_or(Some(DEFAULT_TIMEOUT), |timeout| timeout.0);
        Ok(Route {
            listen: self.listen.map_or(DEFAULT_LISTEN.into(), |listen| listen.0),
            prefix: self.prefix.map(|prefix| prefix.0).unwrap_or_default(),
            limit: self.limit.context("limit: it is required")?.to_string(),
            class: self.class.map(|class| class.to_string()).unwrap_or_default(),
            class_header: self.class_header,
            key_header: self.key_header,
            cost_header: self.cost_header,
            settle_header: self.settle_header,
            borrow_wait: self.borrow_wait.map(|wait| wait.0),
            queue_limit: self.queue_limit.or(self.max_wait.map(|_| DEFAULT_QUEUE_LIMIT)).unwrap_or(0)
                as usize,
            max_wait: self.max_wait.map_or(DEFAULT_MAX_WAIT, |wait| wait.0),
            timeout: timeout.filter(|_| matches!(target, Target::Upstream(_))),
            finish_abandoned: self.finish_abandoned.map(|at_most| at_most.0),
            full_status,
            pushback_statuses: self.pushback_statuses.map(|statuses| statuses.0),
            target,
        })
    }

    /// No error repeats the URL, which may have been given with credentials.
    fn check_upstream(&self, url: &str, dir: &Path) -> anyhow::Result<Upstream> {
        ensure!(
            !url.contains(['@', '?', '#']),
            "upstream: leave out credentials and the query; callers send their own"
        );
        let url = url
            .trim()
            .parse::<Uri>()
            .ok()
            .filter(is_web_url)
            .context("upstream: use a URL, such as https://api.example.com")?;
        ensure!(
            self.cert_file.is_some() == self.key_file.is_some(),
            "cert_file: give it and key_file together"
        );
        let proxy = proxy::choose(self.proxy.as_deref(), &url).context("proxy")?;
        let is_https = |url: &Uri| url.scheme() == Some(&Scheme::HTTPS);
        let ca_is_for_proxy = proxy.as_ref().is_some_and(|proxy| is_https(&proxy.url));
        let has_files = self.ca_file.is_some() && !ca_is_for_proxy || self.cert_file.is_some();
        ensure!(!has_files || is_https(&url), "upstream: ca_file and cert_file need https");
        let find = |key: &str, path: &Option<PathBuf>| {
            let check = |path: PathBuf| {
                std::fs::File::open(&path)
                    .with_context(|| format!("{key}: cannot read {path:?}"))
                    .map(|_| path)
            };
            path.as_ref().map(|path| check(dir.join(path))).transpose()
        };
        let http_version = match (self.http_version, self.http2) {
            (None | Some(Version(HttpVersion::Http2)), Some(true)) => HttpVersion::Http2,
            (Some(_), Some(true)) => bail!("http_version: it contradicts http2; give only http_version"),
            (version, _) => version.map_or(HttpVersion::Auto, |version| version.0),
        };
        Ok(Upstream {
            proxy,
            unused_proxy_variable: proxy::from_environment(&url)
                .filter(|_| self.proxy.is_none())
                .map(|(name, _)| name),
            url,
            strip_prefix: self.strip_prefix.unwrap_or(false),
            rewrite_urls: self.rewrite_urls.unwrap_or(true),
            http_version,
            ca_file: find("ca_file", &self.ca_file)?,
            identity: find("cert_file", &self.cert_file)?
                .zip(find("key_file", &self.key_file)?)
                .map(|(cert, key)| Identity { cert, key }),
        })
    }
}

pub fn is_web_url(url: &Uri) -> bool {
    let names_a_port = url.authority().is_some_and(|it| it.as_str().len() > it.host().len());
    matches!(url.scheme_str(), Some("http" | "https"))
        && url.host().is_some_and(|host| !host.is_empty())
        && names_a_port == url.port().is_some()
}
