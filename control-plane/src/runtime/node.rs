//! How the gRPC and HTTP handlers reach the task that owns the replica.

use std::sync::{Arc, atomic::AtomicU64};

use fleetcap_proto::{
    Address, Moment,
    internal::IdentifyResponse,
    v1::{HoldResponse, ToLeader},
};
use tokio::sync::{mpsc, oneshot, watch};
use tonic::{Status, transport::Channel};

use super::{metrics::Metrics, watchers::Mailbox};
use crate::{
    consensus::PeerInput,
    fault::Fault,
    leader::StreamId,
    replica::{Replica, Reply, Request},
};

pub struct Node {
    pub inputs: mpsc::Sender<Input>,
    /// Apart from the rest, so that a crowd of agents cannot delay a heartbeat.
    pub peer_inputs: mpsc::Sender<PeerInput>,
    pub identity: watch::Sender<IdentifyResponse>,
    pub phase: watch::Sender<Phase>,
    pub leadership: watch::Sender<Leadership>,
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
    Local,
    Remote(Address, Channel),
}

type Inspection = Box<dyn FnOnce(&Replica, Moment) + Send>;

pub enum Input {
    StreamOpened(StreamId, AgentSink),
    StreamMessage(StreamId, ToLeader),
    StreamClosed(StreamId),
    Request(Request, oneshot::Sender<Result<Reply, Fault>>),
    Watch(Arc<Mailbox>),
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
        self.cluster_id()?;
        let (reply, replied) = oneshot::channel();
        self.send(Input::Inspect(Box::new(|replica, now| drop(reply.send(look(replica, now))))))
            .await
            .ok()?;
        replied.await.ok()
    }

    pub fn cluster_id(&self) -> Option<u64> {
        Some(self.identity.borrow().identity.as_ref()?.cluster.as_ref()?.id)
    }

    /// Says why this node cannot serve calls, if it cannot.
    pub fn readiness(&self) -> Result<(), String> {
        match (self.phase.borrow().clone(), self.leadership.borrow().clone()) {
            (Phase::Founding(obstacle), _) => Err(obstacle),
            (Phase::Stopping, _) => Err("this node is shutting down".into()),
            (Phase::Serving, Leadership::Unknown) => {
                Err("there is no leader; a majority of the nodes must be up and reach each other".into())
            }
            (Phase::Serving, _) => Ok(()),
        }
    }
}
