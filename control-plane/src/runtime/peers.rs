//! Carries Raft messages to the other nodes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fleetcap_proto::internal::{
    DeliverRequest, DeliverSnapshotRequest, peer_service_client::PeerServiceClient,
};
use fleetcap_transport::{Address, Resolver, describe};
use protobuf::Message as _;
use raft::prelude::{Message, MessageType};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};
use tonic::Code;

use super::node::Node;
use crate::consensus::PeerInput;

const MAX_UNSENT: usize = 256;
/// With raft-rs's limit on one message, this keeps a batch under gRPC's 4 MiB.
const MAX_BATCH_MESSAGES: usize = 8;
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);
const SNAPSHOT_PIECE_BYTES: usize = 256 * 1024;
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Peers {
    node: Arc<Node>,
    links: BTreeMap<u64, Link>,
    tasks: JoinSet<()>,
}

/// Its task ends when it is dropped.
struct Link {
    address: Address,
    unsent: mpsc::Sender<Vec<u8>>,
}

impl Peers {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, links: BTreeMap::new(), tasks: JoinSet::new() }
    }

    pub fn keep_only(&mut self, wanted: impl Fn(&u64) -> bool) {
        self.links.retain(|id, _| wanted(id));
    }

    pub fn send(&mut self, message: &Message) {
        let (to, node) = (message.to, self.node.clone());
        let Some(address) = self.node.directory().address(to) else {
            if message.msg_type == MessageType::MsgSnapshot {
                self.tasks.spawn(async move {
                    drop(node.peer_inputs.send(PeerInput::SnapshotSent { to, delivered: false }).await)
                });
            }
            return;
        };
        while self.tasks.try_join_next().is_some() {}
        if self.links.get(&to).is_none_or(|link| link.address != address) {
            let (unsent, queue) = mpsc::channel(MAX_UNSENT);
            self.tasks.spawn(deliver(node.clone(), to, address.clone(), queue));
            self.links.insert(to, Link { address: address.clone(), unsent });
        }
        let bytes = message.write_to_bytes().expect("a Raft message has no required fields");
        if message.msg_type != MessageType::MsgSnapshot {
            // Raft sends again whatever is dropped.
            let _ = self.links[&to].unsent.try_send(bytes);
            return;
        }
        let cluster_id = node.cluster_id().unwrap_or_default();
        self.tasks.spawn(async move {
            let piece = |piece: &[u8]| DeliverSnapshotRequest { cluster_id, piece: piece.into() };
            let pieces =
                tokio_stream::iter(bytes.chunks(SNAPSHOT_PIECE_BYTES).map(piece).collect::<Vec<_>>());
            let mut client = PeerServiceClient::new(node.dial(&address));
            let delivered = matches!(
                timeout(SNAPSHOT_TIMEOUT, client.deliver_snapshot(node.to_peer(pieces))).await,
                Ok(Ok(_))
            );
            tracing::info!(%address, bytes = bytes.len(), delivered, "sent a snapshot");
            let _ = node.peer_inputs.send(PeerInput::SnapshotSent { to, delivered }).await;
        });
    }
}

async fn deliver(node: Arc<Node>, to: u64, address: Address, mut queue: mpsc::Receiver<Vec<u8>>) {
    let cluster_id = node.cluster_id().unwrap_or_default();
    let (resolver, mut connected, mut failures) = (Resolver::by(node.lookup(), address.clone()), None, 0);
    // A refusal is logged even if the peer was already down, since it says what to mend.
    let mut last_was_refusal = None;
    let mut messages = Vec::new();
    while queue.recv_many(&mut messages, MAX_BATCH_MESSAGES).await > 0 {
        let request = DeliverRequest {
            cluster_id,
            messages: std::mem::take(&mut messages),
            sender: Some(node.as_sender()),
        };
        let attempt = async {
            let client = match &mut connected {
                Some(client) => client,
                none => none.insert(PeerServiceClient::new(
                    node.credentials.channel(resolver.endpoint(failures).await?, &address),
                )),
            };
            client.deliver(node.to_peer(request)).await
        };
        let (code, cause) = match timeout(DELIVERY_TIMEOUT, attempt).await {
            Ok(Ok(_)) => {
                if last_was_refusal.take().is_some() {
                    tracing::info!(%address, "peer is reachable again");
                }
                continue;
            }
            Ok(Err(status)) => (status.code(), describe(&status)),
            Err(_) => (Code::Unavailable, "no answer in time".into()),
        };
        let is_refusal = code == Code::FailedPrecondition;
        if last_was_refusal.replace(is_refusal) != Some(is_refusal) {
            tracing::warn!(%address, ?cause, "peer is unreachable");
        }
        // The connection may be half open, and what has queued up behind it is stale.
        (connected, failures) = (None, failures + 1);
        while queue.try_recv().is_ok() {}
        let _ = node.peer_inputs.try_send(PeerInput::Unreachable(to));
    }
}
