//! `fleetcap agent`.

mod proxy;
mod route;
mod statuses;

use std::{
    collections::BTreeMap,
    num::NonZero,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use conflate::Merge;
use fleetcap_proto::bounds::MAX_CONCURRENT;
use fleetcap_sidecar::{Config, Route, Target};
use fleetcap_transport::tls::Identity;
use rustix::process::Signal;
use serde_saphyr::Spanned;
use tracing::level_filters::LevelFilter;

use crate::{
    connection::ServerArgs,
    logging::{self, LogFormat},
    signals::{Signals, stop_requested},
    values::{Listen, Time},
    yaml::{self, parsed},
};

const DEFAULT_ADMIN_LISTEN: ([u8; 4], u16) = ([127, 0, 0, 1], 7403);
const DEFAULT_DRAIN: Duration = Duration::from_secs(5);
const DEFAULT_CANCEL_LINGER: Duration = Duration::from_millis(100);
const DEFAULT_HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_MAX_CONNECTIONS: u32 = 10_000;
const MAX_ROUTES: usize = 100;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fleetcap agent --limit fraud-vendor --upstream https://api.example.com
  fleetcap agent --limit inventory-db --permits --max-wait 5s
  fleetcap agent --config agent.yaml")]
pub struct Args {
    /// A YAML file with many routes. Flags override its other settings
    #[arg(long, env = "FLEETCAP_AGENT_CONFIG", value_name = "FILE", conflicts_with = "route")]
    config: Option<PathBuf>,
    /// Check the settings, print the routes, and exit
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    settings: Settings,
    /// How to write logs to standard error
    #[arg(long, env = "FLEETCAP_AGENT_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// error, warn, info, debug or trace
    #[arg(long, env = "FLEETCAP_AGENT_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    #[command(flatten)]
    route: route::Settings,
}

#[derive(clap::Args, serde::Deserialize, Merge)]
#[group(skip)]
#[merge(strategy = conflate::option::overwrite_none)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// What operators see this pod called [default: the host's name]
    #[arg(long, env = "FLEETCAP_AGENT_NAME", value_name = "POD")]
    #[serde(default, deserialize_with = "parsed")]
    name: Option<String>,
    /// Where to serve /healthz, /readyz and /metrics [default: 127.0.0.1:7403]
    #[arg(long, env = "FLEETCAP_AGENT_ADMIN_LISTEN", value_name = "HOST:PORT")]
    #[serde(default, deserialize_with = "parsed", alias = "admin-listen", alias = "adminListen")]
    admin_listen: Option<Listen>,
    /// How long calls are still served after SIGTERM [default: 5s]
    #[arg(long, env = "FLEETCAP_AGENT_DRAIN", value_name = "DURATION")]
    #[serde(default, deserialize_with = "parsed")]
    drain: Option<Time>,
    /// How long a cancelled call keeps its permit [default: 100ms]
    #[arg(long, env = "FLEETCAP_AGENT_CANCEL_LINGER", value_name = "DURATION")]
    #[serde(default, deserialize_with = "parsed", alias = "cancel-linger", alias = "cancelLinger")]
    cancel_linger: Option<Time>,
    /// How long a connection may take over a request's head, or sit idle [default: 30s]
    #[arg(long, env = "FLEETCAP_AGENT_HEAD_TIMEOUT", value_name = "DURATION")]
    #[serde(default, deserialize_with = "parsed", alias = "head-timeout", alias = "headTimeout")]
    head_timeout: Option<Time>,
    /// Connections from callers, over all routes [default: 10000]
    #[arg(long, env = "FLEETCAP_AGENT_MAX_CONNECTIONS", value_name = "COUNT")]
    #[serde(default, deserialize_with = "parsed", alias = "max-connections", alias = "maxConnections")]
    max_connections: Option<NonZero<u32>>,
    /// Serve TLS on every listener with this certificate
    #[arg(long, env = "FLEETCAP_AGENT_LISTEN_CERT_FILE", value_name = "PEM")]
    #[serde(default, alias = "listen-cert-file", alias = "listenCertFile")]
    listen_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "FLEETCAP_AGENT_LISTEN_KEY_FILE", value_name = "PEM")]
    #[serde(default, alias = "listen-key-file", alias = "listenKeyFile")]
    listen_key_file: Option<PathBuf>,
    /// Take calls only from those who have a certificate from these roots
    #[arg(long, env = "FLEETCAP_AGENT_LISTEN_CA_FILE", value_name = "PEM")]
    #[serde(default, alias = "listen-ca-file", alias = "listenCaFile")]
    listen_ca_file: Option<PathBuf>,
    /// Take calls from beyond loopback with no --listen-ca-file, although whoever can connect can then use the routes
    #[arg(long, env = "FLEETCAP_AGENT_ALLOW_UNAUTHENTICATED", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", hide_possible_values = true)]
    #[serde(default, alias = "allow-unauthenticated", alias = "allowUnauthenticated")]
    allow_unauthenticated: Option<bool>,
    #[arg(skip)]
    #[merge(strategy = conflate::vec::append)]
    routes: Vec<Spanned<route::Settings>>,
}

impl Settings {
    /// Its paths are taken from the directory that it is in.
    fn read(path: &Path, dir: &Path) -> anyhow::Result<Self> {
        let mut file: Self = yaml::read(path)?;
        let paths = [&mut file.listen_cert_file, &mut file.listen_key_file, &mut file.listen_ca_file];
        paths.into_iter().flatten().for_each(|path| *path = dir.join(&path));
        Ok(file)
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (mut settings, stop) = (args.settings, stop_requested()?);
    let dir = args.config.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
    if let Some(path) = &args.config {
        settings.merge(Settings::read(path, dir)?);
    }
    let callers_ca = settings.listen_ca_file;
    let identity = match (settings.listen_cert_file, settings.listen_key_file) {
        (Some(cert), Some(key)) => Some(Identity { cert, key }),
        (None, None) if callers_ca.is_none() => None,
        _ => anyhow::bail!("listen_cert_file: TLS needs both it and listen_key_file"),
    };
    let exposed = callers_ca.is_some() || settings.allow_unauthenticated.unwrap_or(false);
    let mut routes = Routes::default();
    match &args.config {
        None => routes.add(args.route, dir, exposed)?,
        Some(path) => {
            ensure!(
                (1..=MAX_ROUTES).contains(&settings.routes.len()),
                "{}: routes: give 1 to {MAX_ROUTES}",
                path.display()
            );
            for (index, route) in settings.routes.into_iter().enumerate() {
                let place = format!("{}: routes[{index}]", yaml::place_of(path, &route));
                routes.add(route.value, dir, exposed).context(place)?;
            }
        }
    }
    let Routes { routes, outage_caps } = routes;
    let time = |given: Option<Time>, default| given.map_or(default, |time| time.0);
    let head_timeout = time(settings.head_timeout, DEFAULT_HEAD_TIMEOUT);
    ensure!(!head_timeout.is_zero(), "head_timeout: use a time above zero");
    // The HTTP libraries would log callers' headers and queries.
    logging::start(args.log_format, args.log_level, LevelFilter::ERROR);
    routes.iter().for_each(warn_of_unused_proxy);
    if args.check {
        return describe(&routes);
    }

    crate::serve::raise_open_file_limit();
    let cancel_linger = time(settings.cancel_linger, DEFAULT_CANCEL_LINGER);
    let client = args.server.sdk(settings.name).cancel_linger(cancel_linger);
    let config = Config {
        client: outage_caps.into_iter().fold(client, |it, (limit, cap)| it.outage_cap(limit, cap)).build()?,
        routes,
        identity,
        callers_ca,
        admin_listen: settings.admin_listen.map_or(DEFAULT_ADMIN_LISTEN.into(), |listen| listen.0),
        drain: time(settings.drain, DEFAULT_DRAIN),
        cancel_linger,
        head_timeout,
        max_connections: settings.max_connections.map_or(DEFAULT_MAX_CONNECTIONS, NonZero::get),
    };
    // Ctrl-C a second time does not wait for the drain.
    let mut interrupts = Signals::catch(&[Signal::INT])?;
    tokio::select! {
        outcome = fleetcap_sidecar::serve(config, stop) => outcome,
        _ = async { (interrupts.next().await, interrupts.next().await) } => anyhow::bail!("interrupted; the lease is left to expire"),
    }
}

/// The routes so far, which have been checked against each other.
#[derive(Default)]
struct Routes {
    routes: Vec<Route>,
    /// By limit, since a limit's routes share their calls.
    outage_caps: BTreeMap<String, u32>,
}

impl Routes {
    fn add(&mut self, settings: route::Settings, dir: &Path, exposed: bool) -> anyhow::Result<()> {
        let outage_cap = settings.outage_cap;
        let route = settings.check(dir)?;
        ensure!(
            exposed || route.listen.ip().is_loopback(),
            "listen: whoever can connect to {} could use the route; set listen_ca_file, or pass --allow-unauthenticated to accept that",
            route.listen
        );
        let taken =
            self.routes.iter().any(|other| (other.listen, &other.prefix) == (route.listen, &route.prefix));
        ensure!(!taken, "prefix: an earlier route has the same listener and prefix");
        if let Some(cap) = outage_cap {
            ensure!(cap <= MAX_CONCURRENT, "outage_cap: use 0 to {MAX_CONCURRENT}");
            let earlier = *self.outage_caps.entry(route.limit.clone()).or_insert(cap);
            ensure!(
                earlier == cap,
                "outage_cap: an earlier route on this limit has {earlier}, and they share one"
            );
        }
        self.routes.push(route);
        Ok(())
    }
}

fn warn_of_unused_proxy(route: &Route) {
    if let Target::Upstream(upstream) = &route.target
        && let Some(variable) = upstream.unused_proxy_variable
    {
        tracing::warn!(
            upstream = %upstream.url,
            "{variable} is set, but the route connects directly; set proxy to env to use it, or to none to confirm"
        );
    }
}

fn describe(routes: &[Route]) -> anyhow::Result<()> {
    let row = |route: &Route| {
        let target = match &route.target {
            Target::Upstream(upstream) => upstream.url.to_string(),
            Target::Permits => "permits".into(),
        };
        let queue = if route.queue_limit > 0 {
            format!("{} for {:?}", route.queue_limit, route.max_wait)
        } else {
            "none".into()
        };
        let timeout = route.timeout.map_or("off".into(), |timeout| format!("{timeout:?}"));
        [
            format!("{}{}", route.listen, route.prefix),
            target,
            route.limit.clone(),
            route.class.clone(),
            queue,
            timeout,
        ]
    };
    let table = crate::output::table(
        ["ROUTE", "UPSTREAM", "LIMIT", "CLASS", "QUEUE", "TIMEOUT"],
        routes.iter().map(row),
    );
    Ok(std::io::Write::write_all(&mut std::io::stdout(), table.as_bytes())?)
}
