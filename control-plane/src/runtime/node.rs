//! How the gRPC and HTTP handlers reach the task that owns the replica.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use axum::http::HeaderName;
use fleetcap_proto::{
    LimitName, Moment, Version,
    internal::{IdentifyRequest, IdentifyResponse, Sender, peer_service_client::PeerServiceClient},
    v1::{GetStatusResponse, HoldResponse, ToLeader},
    version::{self, Spoken},
};
use fleetcap_transport::{Address, Channel, Credentials, Lookup, Reloading, describe};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot, watch};
use tonic::{Status, metadata::MetadataMap};

use super::{certificates::Certificates, directory::Directory, metrics::Metrics, watchers::Subscription};
use crate::{
    auth::Guard,
    consensus::PeerInput,
    fault::Fault,
    leader::{Access, StreamId},
    registry::Registry,
    replica::{Replica, Reply, Request},
};

/// Includes looking the name up, which takes five seconds when the first name server is down.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// h2 charges each small unread message 256 bytes against half of this, and ends the connection when that is used up.
/// A follower relays all its agents over one connection, so a pause must leave room for a few from each of them.
pub const CONNECTION_WINDOW_BYTES: u32 = 128 << 20;

pub struct Node {
    pub guard: Guard,
    /// What it shows to the other nodes, and tells them of itself.
    pub credentials: Credentials,
    pub introduction: Sender,
    pub certificates: Option<Arc<Reloading<Certificates>>>,
    /// An encoded `NodeCredentials`.
    pub credentials_in_use: Mutex<Option<Vec<u8>>>,
    pub registry: Option<Arc<dyn Registry>>,
    /// It is about to stop, or is asking the others whether it may.
    pub is_going: AtomicBool,
    pub directory: Mutex<Directory>,
    pub inputs: mpsc::Sender<Input>,
    /// Apart from the rest, so that a crowd of agents cannot delay a heartbeat.
    pub peer_inputs: mpsc::Sender<PeerInput>,
    pub identity: watch::Sender<IdentifyResponse>,
    pub phase: watch::Sender<Phase>,
    pub leadership: watch::Sender<Leadership>,
    pub cluster_version: watch::Sender<Version>,
    pub streams_opened: AtomicU64,
    pub metrics: Metrics,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// With what it is waiting for.
    Founding(String),
    Serving,
    Stopping,
}

#[derive(Clone)]
pub enum Leadership {
    Unknown,
    /// This node, which is about to serve.
    Elected,
    Local,
    Remote(Address, Channel),
    /// This node has left Raft, and will hear of no other leader.
    Stopped,
}

type Inspection = Box<dyn FnOnce(&Replica, Moment) + Send>;

pub enum Input {
    StreamOpened(StreamId, Arc<Access>, AgentSink),
    StreamMessage(StreamId, ToLeader),
    StreamClosed(StreamId),
    Request(Request, oneshot::Sender<Result<Reply, Fault>>),
    /// Of one limit, or of all. It is dropped unless this node leads.
    Watch(Option<LimitName>, oneshot::Sender<Subscription>),
    Inspect(Inspection),
    HandOver,
}

pub struct AgentSink {
    pub responses: mpsc::Sender<Result<HoldResponse, Status>>,
    /// Dropping it stops the task that reads the agent's requests.
    pub _reading: oneshot::Sender<()>,
}

impl Node {
    pub async fn send(&self, input: Input) -> Result<(), Fault> {
        self.inputs.send(input).await.map_err(|_| Fault::NotLeader)
    }

    pub async fn request(&self, request: Request) -> Result<Reply, Fault> {
        let (reply, replied) = oneshot::channel();
        self.send(Input::Request(request, reply)).await?;
        replied.await.unwrap_or(Err(Fault::OutcomeUnknown))
    }

    /// `None` while there is no replica.
    pub async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Replica, Moment) -> T + Send + 'static,
    ) -> Option<T> {
        self.cluster_id().filter(|_| !matches!(*self.phase.borrow(), Phase::Founding(_)))?;
        let (reply, replied) = oneshot::channel();
        self.send(Input::Inspect(Box::new(|replica, now| drop(reply.send(look(replica, now))))))
            .await
            .ok()?;
        replied.await.ok()
    }

    /// The cluster as this node sees it.
    pub async fn status(&self) -> Option<GetStatusResponse> {
        let mut directory = self.directory().clone();
        directory.note(&self.as_sender());
        self.inspect(move |replica, now| replica.status(now, |id| directory.describe(id))).await
    }

    pub fn id(&self) -> String {
        self.identity.borrow().identity.as_ref().map(|identity| identity.node_id.clone()).unwrap_or_default()
    }

    pub fn as_sender(&self) -> Sender {
        Sender { credentials: self.credentials_in_use.lock().clone(), ..self.introduction.clone() }
    }

    /// What keeps it from joining its cluster.
    pub fn note_obstacle(&self, obstacle: String) {
        let phase = Phase::Founding(obstacle.clone());
        if self.phase.send_replace(phase.clone()) != phase {
            tracing::warn!("{}", obstacle.replace('\n', "; "));
        }
    }

    pub fn lookup(&self) -> Lookup {
        self.registry.as_ref().map(|registry| registry.lookup()).unwrap_or_default()
    }

    pub fn directory(&self) -> MutexGuard<'_, Directory> {
        self.directory.lock()
    }

    /// It connects when first used, and again, resolving the name anew, whenever the connection has failed.
    pub fn dial(&self, address: &Address) -> Channel {
        self.dial_with_window(address, None)
    }

    /// `window` is how many bytes of each response may wait here unread.
    pub fn dial_with_window(&self, address: &Address, window: Option<u32>) -> Channel {
        let endpoint = address.endpoint().connect_timeout(CONNECT_TIMEOUT).initial_stream_window_size(window);
        let endpoint = endpoint
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .http2_keep_alive_interval(Duration::from_secs(2))
            .keep_alive_timeout(Duration::from_secs(3));
        self.credentials.channel_by(self.lookup(), endpoint, address)
    }

    /// A request that carries the log. A node that is too old for that refuses it, and says why.
    pub fn to_peer<T>(&self, message: T) -> tonic::Request<T> {
        request_needing(*self.cluster_version.borrow(), message)
    }

    /// Asks the node at an address who it is.
    pub async fn identify(
        &self,
        address: &Address,
        time_limit: Duration,
    ) -> Result<tonic::Response<IdentifyResponse>, String> {
        let mut client = PeerServiceClient::new(self.dial(address));
        match tokio::time::timeout(time_limit, client.identify(IdentifyRequest {})).await {
            Ok(answer) => answer.map_err(|status| describe(&status)),
            Err(_) => Err("no answer in time".into()),
        }
    }

    pub fn is_member(&self, raft_id: u64) -> bool {
        self.identity.borrow().members.contains(&raft_id)
    }

    pub fn cluster_id(&self) -> Option<u64> {
        Some(self.identity.borrow().identity.as_ref()?.cluster.as_ref()?.id)
    }

    /// Says why this node cannot serve calls, if it cannot.
    pub fn readiness(&self) -> Result<(), String> {
        match (self.phase.borrow().clone(), self.leadership.borrow().clone()) {
            (Phase::Founding(obstacle), _) => Err(obstacle),
            (Phase::Stopping, _) => Err("this node is shutting down".into()),
            // It can still relay, as it must to answer for its own removal, but it hears of no later leader.
            (Phase::Serving, _) if !self.is_member(self.introduction.raft_id) => {
                Err("this node has been removed from the cluster, or has yet to catch up with it".into())
            }
            (Phase::Serving, Leadership::Unknown | Leadership::Elected) => {
                Err("there is no leader; a majority of the nodes must be up and reach each other".into())
            }
            (Phase::Serving, _) => Ok(()),
        }
    }
}

/// A request that a node refuses unless it supports `oldest` or a later version.
pub fn request_needing<T>(oldest: Version, message: T) -> tonic::Request<T> {
    let header = (HeaderName::from_static(version::HEADER), Spoken { oldest, ..Spoken::OURS }.into());
    tonic::Request::from_parts(
        MetadataMap::from_headers([header].into_iter().collect()),
        Default::default(),
        message,
    )
}
