//! `fleetcap serve`.

pub mod callers;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};
use fleetcap_control_plane::{founding::Peer, registry::Registry, server};
use fleetcap_proto::{BadName, LimitName};
use fleetcap_transport::{Address, Reloading, tls::Identity};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;

use crate::{
    kubernetes::{self, Api, Release},
    logging::{self, LogFormat},
    values::Time,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fleetcap serve
  fleetcap serve --node-id 1 --listen 10.0.0.1:7400 --auth-file callers.yaml \\
      --tls-cert node.pem --tls-key node.key --tls-ca ca.pem \\
      --peer 1=10.0.0.1:7400 --peer 2=10.0.0.2:7400 --peer 3=10.0.0.3:7400")]
pub struct Args {
    /// This node's stable name, such as a StatefulSet's ordinal [default: the data directory's, or 1]
    #[arg(long, env = "FLEETCAP_SERVE_NODE_ID", value_name = "NAME", value_parser = parse_node_id)]
    node_id: Option<String>,
    /// Where to serve gRPC, to clients, agents and peers
    #[arg(long, env = "FLEETCAP_SERVE_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    listen: Address,
    /// Where to serve the dashboard, /healthz, /readyz and /metrics
    #[arg(
        long,
        env = "FLEETCAP_SERVE_HTTP_LISTEN",
        value_name = "HOST:PORT",
        default_value = "127.0.0.1:7401"
    )]
    http_listen: Address,
    /// Another name that the dashboard may be opened by. Only needed with no --auth-file
    #[arg(long, env = "FLEETCAP_SERVE_HTTP_HOST", value_name = "NAME", value_delimiter = ',')]
    http_host: Vec<String>,
    /// Where to keep the log
    #[arg(long, env = "FLEETCAP_SERVE_DATA_DIR", value_name = "DIR", default_value = "./fleetcap-data")]
    data_dir: PathBuf,
    /// A node of the cluster. Give all 3 or 5, this one included
    #[arg(long, env = "FLEETCAP_SERVE_PEER", value_name = "NAME=HOST:PORT", value_delimiter = ',')]
    #[arg(value_parser = parse_peer)]
    peer: Vec<Peer>,
    /// A member of a running cluster. This node founds none, and waits for `fleetcap cluster add`
    #[arg(long, env = "FLEETCAP_SERVE_JOIN", value_name = "HOST:PORT", value_delimiter = ',')]
    join: Vec<Address>,
    /// Where other nodes reach this one [default: its own --peer, or --listen]
    #[arg(long, env = "FLEETCAP_SERVE_ADVERTISE", value_name = "HOST:PORT")]
    advertise: Option<Address>,
    /// Take the members from this StatefulSet. It is for the Helm chart, and is not a stable interface
    #[arg(long, hide = true, conflicts_with_all = ["peer", "join"])]
    stateful_set: Option<String>,
    /// On SIGTERM, go on for up to this long while the others would have no quorum without this node
    #[arg(long, env = "FLEETCAP_SERVE_STOP_WAIT", value_name = "DURATION", default_value = "0s")]
    stop_wait: Time,
    /// Serve TLS on both ports with this certificate, and show it to other nodes
    #[arg(long, env = "FLEETCAP_SERVE_TLS_CERT", value_name = "PEM", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "FLEETCAP_SERVE_TLS_KEY", value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The roots of other nodes' certificates, and of clients'
    #[arg(long, env = "FLEETCAP_SERVE_TLS_CA", value_name = "PEM", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
    /// A YAML file of callers and their roles. With it, nobody else is let in. Give it again for more files
    #[arg(long, env = "FLEETCAP_SERVE_AUTH_FILE", value_name = "FILE")]
    auth_file: Vec<PathBuf>,
    /// In a Kubernetes pod: take service-account tokens that are for this audience
    #[arg(long, env = "FLEETCAP_SERVE_TOKEN_AUDIENCE", value_name = "NAME", requires = "auth_file")]
    token_audience: Option<String>,
    /// Listen beyond loopback with no --auth-file, although whoever can connect can then change any limit
    #[arg(long, env = "FLEETCAP_SERVE_ALLOW_UNAUTHENTICATED")]
    allow_unauthenticated: bool,
    /// How to write logs to standard error
    #[arg(long, env = "FLEETCAP_SERVE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// error, warn, info, debug or trace
    #[arg(long, env = "FLEETCAP_SERVE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let stop = crate::signals::stop_requested()?;
    // Libraries speak only of trouble, unless everything is asked for.
    let libraries = if args.log_level == LevelFilter::TRACE { LevelFilter::DEBUG } else { LevelFilter::WARN };
    logging::start(args.log_format, args.log_level, libraries);
    raise_open_file_limit();
    let (has_callers, has_audience) = (!args.auth_file.is_empty(), args.token_audience.is_some());
    let read_callers = move || {
        let callers = callers::read(&args.auth_file)?;
        ensure!(
            has_audience || !callers.has_service_accounts(),
            "a caller has service_accounts; pass --token-audience"
        );
        Ok(callers)
    };
    let callers =
        has_callers.then(|| Reloading::new(move || read_callers().map_err(|error| format!("{error:#}"))));
    let registry =
        |name| anyhow::Ok(Arc::new(kubernetes::PodRegistry::new(Release::new(name)?)) as Arc<dyn Registry>);
    let service_accounts = |audience| anyhow::Ok(kubernetes::follow_issuer(Api::in_pod()?, audience));
    let config = server::Config {
        node_id: args.node_id,
        listen: args.listen,
        advertise: args.advertise,
        http_listen: args.http_listen,
        http_hosts: args.http_host,
        data_dir: args.data_dir,
        peers: args.peer,
        join: args.join,
        registry: args.stateful_set.map(registry).transpose()?,
        stop_wait: args.stop_wait.0,
        tls: args.tls_cert.zip(args.tls_key).map(|(cert, key)| Identity { cert, key }),
        tls_ca: args.tls_ca,
        callers: callers.transpose().map_err(anyhow::Error::msg)?,
        service_accounts: args
            .token_audience
            .map(service_accounts)
            .transpose()
            .context("--token-audience")?,
        allow_unauthenticated: args.allow_unauthenticated,
    };
    Ok(server::serve(config, stop).await?)
}

/// Each agent takes a descriptor, and the usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// Nodes are named by the same rule as limits.
pub fn parse_node_id(text: &str) -> Result<String, BadName> {
    text.trim().parse::<LimitName>().map(|name| name.to_string())
}

pub fn parse_peer(text: &str) -> anyhow::Result<Peer> {
    let (node_id, address) = text.split_once('=').context("use NAME=HOST:PORT, such as 1=10.0.0.1:7400")?;
    Ok(Peer { node_id: parse_node_id(node_id)?, address: address.parse()? })
}
