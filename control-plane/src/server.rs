//! A node from start to stop.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use axum::serve::Listener as _;
use fleetcap_proto::{
    Address, Moment,
    internal::{
        Cluster, IdentifyRequest, IdentifyResponse, Identity, peer_service_client::PeerServiceClient,
    },
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    consensus::{PeerInput, Store},
    founding::{self, Peer},
    grpc, http,
    listener::Listener,
    replica::{self, Replica, SNAPSHOT_EVERY},
    runtime::{
        Runtime,
        metrics::Metrics,
        node::{Input, Leadership, Node, Phase},
        peers::{Peers, lazy_channel},
    },
    store::{DataDir, OpenError, SledLog},
};

const DEFAULT_NODE_ID: &str = "1";
const MAX_UNREAD_INPUTS: usize = 1_024;
const FOUNDING_INTERVAL: Duration = Duration::from_millis(200);
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(2);
/// A graceful stop waits for every client, so it needs a deadline.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

pub struct Config {
    /// By default the one in the data directory.
    pub node_id: Option<String>,
    pub listen: Address,
    pub http_listen: Address,
    pub data_dir: PathBuf,
    /// Empty for a single node.
    pub peers: Vec<Peer>,
    pub allow_unauthenticated: bool,
}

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
}

/// Runs a node until `stop` completes, or it cannot safely go on.
pub async fn serve(mut config: Config, stop: impl Future<Output = ()>) -> Result<(), Error> {
    config.peers.sort_by(|a, b| a.node_id.cmp(&b.node_id));
    check_peers(&config)?;
    let grpc_listener = listen(&config.listen, config.allow_unauthenticated).await?;
    let http_listener = listen(&config.http_listen, config.allow_unauthenticated).await?;
    let unusable = |error| Error::DataDir(config.data_dir.clone(), error);
    let node_id = config.node_id.as_deref().unwrap_or(DEFAULT_NODE_ID);
    let dir = DataDir::open(&config.data_dir, node_id).map_err(unusable)?;
    check_identity(&config, &dir.identity)?;
    let log = dir.open_log().map_err(unusable)?;

    let grpc_address = grpc_listener.local_addr().map_err(internal)?;
    let http_address = http_listener.local_addr().map_err(internal)?;
    tracing::info!(node = dir.identity.node_id, grpc = %grpc_address, http = %http_address, "listening");
    if config.peers.is_empty() {
        let address = grpc_address.to_string().parse().map_err(internal)?;
        config.peers.push(Peer { node_id: dir.identity.node_id.clone(), address });
    }

    let (inputs, unread) = mpsc::channel(MAX_UNREAD_INPUTS);
    let (peer_inputs, unread_from_peers) = mpsc::channel(MAX_UNREAD_INPUTS);
    let peers = config.peers.iter().map(|peer| peer.node_id.clone()).collect();
    let node = Arc::new(Node {
        inputs,
        peer_inputs,
        identity: watch::Sender::new(IdentifyResponse { identity: Some(dir.identity.clone()), peers }),
        phase: watch::Sender::new(Phase::Founding("this node is starting".into())),
        leadership: watch::Sender::new(Leadership::Unknown),
        streams_opened: AtomicU64::new(0),
        metrics: Metrics::new().map_err(internal)?,
    });
    let (stop_grpc, grpc_stopped) = oneshot::channel::<()>();
    let mut grpc = tokio::spawn(grpc::serve(node.clone(), grpc_listener, async { drop(grpc_stopped.await) }));
    let mut replica =
        tokio::spawn(run_replica(node.clone(), config.peers, dir, log, unread, unread_from_peers));
    tokio::select! {
        outcome = &mut replica => return outcome.map_err(internal)?,
        outcome = &mut grpc => return outcome.map_err(internal)?.map_err(internal),
        outcome = http::serve(node.clone(), http_listener) => return outcome.map_err(internal),
        () = stop => {}
    }

    tracing::info!("shutting down");
    node.phase.send_replace(Phase::Stopping);
    let _ = timeout(HAND_OVER_PATIENCE, hand_over(&node)).await;
    // Between them, these two end every stream.
    replica.abort();
    node.leadership.send_replace(Leadership::Unknown);
    drop(stop_grpc);
    let _ = timeout(DRAIN_PATIENCE, grpc).await;
    Ok(())
}

async fn run_replica(
    node: Arc<Node>,
    peers: Vec<Peer>,
    mut dir: DataDir,
    log: SledLog,
    inputs: mpsc::Receiver<Input>,
    peer_inputs: mpsc::Receiver<PeerInput>,
) -> Result<(), Error> {
    if dir.identity.cluster.is_none() {
        dir.identity.cluster = Some(find_cluster(&node, &dir.identity, &peers).await);
        dir.save_identity().map_err(Error::Disk)?;
        node.identity.send_modify(|answer| answer.identity = Some(dir.identity.clone()));
    }
    let (raft_id, mut cluster) = (dir.identity.raft_id, dir.identity.cluster.clone().unwrap_or_default());
    let mut addresses = BTreeMap::new();
    for (founder, peer) in cluster.founders.iter_mut().zip(&peers) {
        founder.address = peer.address.to_string();
        if founder.raft_id != raft_id {
            addresses.insert(founder.raft_id, peer.address.clone());
        }
    }
    tracing::info!(
        cluster = format!("{:016x}", cluster.id),
        nodes = cluster.founders.len(),
        "joined the cluster"
    );

    let peers = Peers::start(cluster.id, addresses, node.peer_inputs.clone());
    let logger = slog::Logger::root(tracing_slog::TracingSlogDrain, slog::o!());
    let config = replica::Config {
        raft_id,
        cluster,
        seed: fastrand::u64(..) ^ raft_id,
        snapshot_every: SNAPSHOT_EVERY,
        logger,
    };
    let replica = Replica::new(Moment::ZERO, config, log.load().map_err(internal)?).map_err(internal)?;
    let runtime = Runtime::new(node.clone(), replica, log, peers).map_err(internal)?;
    node.phase.send_replace(Phase::Serving);
    Err(Error::Disk(runtime.run(inputs, peer_inputs).await))
}

async fn find_cluster(node: &Node, own: &Identity, peers: &[Peer]) -> Cluster {
    loop {
        let mut asking = JoinSet::new();
        for peer in peers.iter().filter(|peer| peer.node_id != own.node_id).cloned() {
            asking.spawn(async move {
                let mut client = PeerServiceClient::new(lazy_channel(&peer.address));
                let answer = timeout(Duration::from_secs(10), client.identify(IdentifyRequest {})).await;
                Some((peer.node_id, answer.ok()?.ok()?.into_inner()))
            });
        }
        let mut heard: BTreeMap<_, _> = asking.join_all().await.into_iter().flatten().collect();
        heard.insert(own.node_id.clone(), node.identity.borrow().clone());
        let answers: Vec<_> = peers.iter().map(|peer| (peer, heard.remove(&peer.node_id))).collect();
        match founding::decide(own, &answers) {
            Ok(cluster) => return cluster,
            Err(obstacle) => {
                let phase = Phase::Founding(obstacle.clone());
                if node.phase.send_replace(phase.clone()) != phase {
                    tracing::warn!("{obstacle}");
                }
            }
        }
        sleep(FOUNDING_INTERVAL).await;
    }
}

/// Stays until a successor is known, since it may need this node's vote.
async fn hand_over(node: &Node) {
    let has_follower = |replica: &Replica, now| {
        let members = replica.status(now).members;
        members.iter().any(|member| member.role == "follower" && member.reachable == Some(true))
    };
    if node.inspect(has_follower).await != Some(true) {
        return;
    }
    while !matches!(*node.leadership.borrow(), Leadership::Remote(..)) {
        let _ = node.send(Input::HandOver).await;
        sleep(Duration::from_millis(20)).await;
    }
}

async fn listen(address: &Address, allow_unauthenticated: bool) -> Result<Listener, Error> {
    Listener::bind(address, allow_unauthenticated)
        .await
        .map_err(|error| Error::Listen(address.clone(), error))
}

fn check_peers(config: &Config) -> Result<(), Error> {
    let peers = &config.peers;
    let problem = if let Some(twins) = peers.windows(2).find(|pair| pair[0].node_id == pair[1].node_id) {
        format!("--peer names node {:?} twice", twins[0].node_id)
    } else if ![0, 1, 3, 5].contains(&peers.len()) {
        format!("--peer names {} nodes; name 3 or 5, this one included", peers.len())
    } else if !peers.is_empty() && !peers.iter().any(|peer| Some(&peer.node_id) == config.node_id.as_ref()) {
        "--node-id must say which of the peers this node is".into()
    } else {
        return Ok(());
    };
    Err(Error::Flags(problem))
}

fn check_identity(config: &Config, stored: &Identity) -> Result<(), Error> {
    let founders: Vec<_> =
        stored.cluster.iter().flat_map(|cluster| &cluster.founders).map(|f| &f.node_id).collect();
    let named: Vec<_> = config.peers.iter().map(|peer| &peer.node_id).collect();
    let problem = if let Some(given) = config.node_id.as_ref().filter(|given| **given != stored.node_id) {
        format!("--node-id is {given:?}, but the data directory belongs to node {:?}", stored.node_id)
    } else if (founders.len() > 1 || !named.is_empty()) && !founders.is_empty() && founders != named {
        // A member that could run without its peers named would found a cluster of its own once its disk was lost.
        format!("--peer names {named:?}, but the data directory belongs to a cluster of {founders:?}")
    } else {
        return Ok(());
    };
    Err(Error::Flags(problem))
}

fn internal(error: impl ToString) -> Error {
    Error::Internal(error.to_string())
}
