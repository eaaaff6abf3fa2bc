//! A node from start to stop.

mod config;
mod credentials;
mod enrolling;
mod joining;
mod leaving;
mod moves;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use fleetcap_proto::{
    Moment, Version,
    internal::{IdentifyResponse, Sender},
    words::MemberRole,
};
use fleetcap_transport::Address;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

pub use config::Config;

use crate::{
    auth::Guard,
    consensus::{PeerInput, Store},
    grpc, http,
    listener::Listener,
    replica::{self, Replica, SNAPSHOT_EVERY},
    runtime::{
        Runtime,
        directory::Directory,
        metrics::Metrics,
        node::{Input, Leadership, Node, Phase},
    },
    store::{DataDir, OpenError, SledLog},
};

pub const DEFAULT_NODE_ID: &str = "1";
const MAX_UNREAD_INPUTS: usize = 1_024;
/// Leaves time for a second attempt.
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(2_500);
const HAND_OVER_RETRY: Duration = Duration::from_millis(50);
/// A graceful stop waits for every client, so it needs a deadline.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Flags(String),
    #[error("cannot use the data directory {0:?}: {1}")]
    DataDir(PathBuf, OpenError),
    #[error("cannot listen on {0}: {1}")]
    Listen(Address, io::Error),
    #[error("stopping, because a write to the data directory failed: {0}")]
    Disk(io::Error),
    #[error("stopping after an internal error: {0}")]
    Internal(String),
    #[error("stopping, because this node was removed and is wanted again; its next start is as a new member")]
    StartAfresh,
    #[error("stopping, because {0}")]
    OtherCluster(String),
}

/// Runs a node until `stop` completes, or it cannot safely go on.
pub async fn serve(mut config: Config, stop: impl Future<Output = ()>) -> Result<(), Error> {
    config.peers.sort_by(|a, b| a.node_id.cmp(&b.node_id));
    config.check().map_err(Error::Flags)?;
    let grpc_listener = listen(&config, &config.listen, &["h2"]).await?;
    let http_listener = listen(&config, &config.http_listen, &["http/1.1"]).await?;
    let guard = Guard::start(config.callers.clone(), config.service_accounts.clone());
    let credentials =
        config.credentials().and_then(|it| it.with_token(guard.peer_token())).map_err(Error::Flags)?;
    let unusable = |error| Error::DataDir(config.data_dir.clone(), error);
    let node_id = config.node_id.as_deref().unwrap_or(DEFAULT_NODE_ID);
    let dir = DataDir::open(&config.data_dir, node_id).map_err(unusable)?;
    config.check_against(&dir.identity).map_err(Error::Flags)?;
    let log = dir.open_log().map_err(unusable)?;

    tracing::info!(node = dir.identity.node_id, grpc = %grpc_listener.address, http = %http_listener.address, "listening");

    let address = config.own_address(grpc_listener.address);
    let (inputs, unread) = mpsc::channel(MAX_UNREAD_INPUTS);
    let (peer_inputs, unread_from_peers) = mpsc::channel(MAX_UNREAD_INPUTS);
    let peers = config.peers.iter().map(|peer| peer.node_id.clone()).collect();
    let node = Arc::new(Node {
        guard,
        credentials,
        introduction: Sender {
            raft_id: dir.identity.raft_id,
            address,
            version: env!("CARGO_PKG_VERSION").into(),
            stands_alone: config.stands_alone(),
            http_listen: http_listener.address.to_string(),
            credentials: None,
        },
        certificates: config.certificates().map_err(Error::Flags)?,
        credentials_in_use: Default::default(),
        registry: config.registry.clone(),
        is_going: false.into(),
        directory: Default::default(),
        inputs,
        peer_inputs,
        identity: watch::Sender::new(IdentifyResponse {
            identity: Some(dir.identity.clone()),
            peers,
            ..Default::default()
        }),
        phase: watch::Sender::new(Phase::Founding("this node is starting".into())),
        leadership: watch::Sender::new(Leadership::Unknown),
        cluster_version: watch::Sender::default(),
        streams_opened: AtomicU64::new(0),
        metrics: Metrics::new().map_err(internal)?,
    });
    let (api, hosts) = (grpc::Api::new(node.clone()), config.http_hosts());
    let stop_wait = config.stop_wait;
    let spared = async {
        stop.await;
        if !stop_wait.is_zero() && timeout(stop_wait, leaving::until_spared(&node)).await.is_err() {
            tracing::warn!("--stop-wait is over; stopping, although the cluster needs this node");
        }
    };
    let (stop_grpc, grpc_stopped) = oneshot::channel::<()>();
    let mut grpc = tokio::spawn(grpc::serve(api.clone(), grpc_listener, async { drop(grpc_stopped.await) }));
    let mut replica = tokio::spawn(run_replica(node.clone(), config, dir, log, unread, unread_from_peers));
    tokio::select! {
        outcome = &mut replica => return outcome.map_err(internal)?,
        outcome = &mut grpc => return outcome.map_err(internal)?.map_err(internal),
        outcome = http::serve(api, hosts, http_listener) => return outcome.map_err(internal),
        never = credentials::report(node.clone()) => match never {},
        () = spared => {}
    }

    tracing::info!("shutting down");
    node.phase.send_replace(Phase::Stopping);
    let _ = timeout(HAND_OVER_TIMEOUT, hand_over(&node)).await;
    // Between them, these two end every stream.
    replica.abort();
    let _ = replica.await;
    node.leadership.send_replace(Leadership::Stopped);
    drop(stop_grpc);
    let _ = timeout(DRAIN_TIMEOUT, grpc).await;
    Ok(())
}

async fn run_replica(
    node: Arc<Node>,
    config: Config,
    mut dir: DataDir,
    log: SledLog,
    inputs: mpsc::Receiver<Input>,
    peer_inputs: mpsc::Receiver<PeerInput>,
) -> Result<(), Error> {
    match (&dir.identity.cluster, &node.registry) {
        (Some(cluster), Some(registry)) => enrolling::until_own_cluster(&node, &**registry, cluster.id).await,
        (Some(_), None) => {}
        (None, _) => {
            dir.identity.cluster = Some(joining::find_cluster(&node, &dir.identity, &config).await);
            dir.save_identity().map_err(Error::Disk)?;
        }
    }
    let directory = Directory::new(config.peers.clone(), &dir.identity, &node.introduction);
    let (raft_id, mut cluster) = (dir.identity.raft_id, dir.identity.cluster.clone().unwrap_or_default());
    cluster
        .founders
        .iter_mut()
        .for_each(|founder| founder.address = directory.describe(founder.raft_id).address);
    *node.directory() = directory;
    node.identity
        .send_modify(|answer| answer.identity.get_or_insert_default().cluster = Some(cluster.clone()));
    tracing::info!(cluster = format!("{:016x}", cluster.id), "joined the cluster");

    let logger = slog::Logger::root(tracing_slog::TracingSlogDrain, slog::o!());
    let settings = replica::Config {
        raft_id,
        cluster,
        newest_version: Version::NEWEST,
        seed: fastrand::u64(..) ^ raft_id,
        snapshot_every: SNAPSHOT_EVERY,
        logger,
    };
    let replica = Replica::new(Moment::ZERO, settings, log.load().map_err(internal)?).map_err(internal)?;
    if node.introduction.stands_alone && replica.state().members.all().len() > 1 {
        tracing::warn!(
            "pass --join, or this node will found a second cluster if it ever loses its data directory"
        );
    }
    let runtime = Runtime::new(node.clone(), replica, log).map_err(internal)?;
    node.phase.send_replace(Phase::Serving);
    Err(tokio::select! {
        error = runtime.run(inputs, peer_inputs) => Error::Disk(error),
        Err(error) = moves::remember(&node, dir) => Error::Disk(error),
        never = moves::seek(&node, &config.join) => match never {},
        error = enrolling::follow(&node, &config.data_dir) => error,
    })
}

/// Stays until a successor is known, since it may need this node's vote.
async fn hand_over(node: &Node) {
    let members = node.status().await.unwrap_or_default().members;
    if !members.iter().any(|member| member.is(MemberRole::Follower) && member.reachable()) {
        return;
    }
    let mut leadership = node.leadership.subscribe();
    while !matches!(*leadership.borrow_and_update(), Leadership::Remote(..)) {
        let _ = node.send(Input::HandOver).await;
        let _ = timeout(HAND_OVER_RETRY, leadership.changed()).await;
    }
}

async fn listen(config: &Config, address: &Address, protocols: &'static [&str]) -> Result<Listener, Error> {
    let tls = config.acceptor(protocols).map_err(Error::Flags)?;
    Listener::bind(address, tls, config.admission())
        .await
        .map_err(|error| Error::Listen(address.clone(), error))
}

fn internal(error: impl ToString) -> Error {
    Error::Internal(error.to_string())
}
