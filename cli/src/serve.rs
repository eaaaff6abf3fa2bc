//! `fleetcap serve`.

use std::path::PathBuf;

use anyhow::Context;
use fleetcap_control_plane::{founding::Peer, server};
use fleetcap_proto::{Address, BadName, LimitName};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;

use crate::logging::{self, LogFormat};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fleetcap serve
  fleetcap serve --node-id 1 --listen 10.0.0.1:7400 --allow-unauthenticated \\
      --peer 1=10.0.0.1:7400 --peer 2=10.0.0.2:7400 --peer 3=10.0.0.3:7400")]
pub struct Args {
    /// This node's stable name, such as a StatefulSet's ordinal [default: the data directory's, or 1]
    #[arg(long, env = "FLEETCAP_SERVE_NODE_ID", value_name = "NAME", value_parser = parse_node_id)]
    node_id: Option<String>,
    /// Where to serve gRPC, to clients, agents and peers
    #[arg(long, env = "FLEETCAP_SERVE_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    listen: Address,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(
        long,
        env = "FLEETCAP_SERVE_HTTP_LISTEN",
        value_name = "HOST:PORT",
        default_value = "127.0.0.1:7401"
    )]
    http_listen: Address,
    /// Where to keep the log
    #[arg(long, env = "FLEETCAP_SERVE_DATA_DIR", value_name = "DIR", default_value = "./fleetcap-data")]
    data_dir: PathBuf,
    /// A node of the cluster. Give all 3 or 5, this one included
    #[arg(long, env = "FLEETCAP_SERVE_PEER", value_name = "NAME=HOST:PORT", value_delimiter = ',')]
    #[arg(value_parser = parse_peer)]
    peer: Vec<Peer>,
    /// Listen beyond loopback, although whoever can connect can then change any limit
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
    let Args { node_id, listen, http_listen, data_dir, peer: peers, allow_unauthenticated, .. } = args;
    let config = server::Config { node_id, listen, http_listen, data_dir, peers, allow_unauthenticated };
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
fn parse_node_id(text: &str) -> Result<String, BadName> {
    text.trim().parse::<LimitName>().map(|name| name.to_string())
}

fn parse_peer(text: &str) -> anyhow::Result<Peer> {
    let (node_id, address) = text.split_once('=').context("use NAME=HOST:PORT, such as 1=10.0.0.1:7400")?;
    Ok(Peer { node_id: parse_node_id(node_id)?, address: address.parse()? })
}
