//! Carries Raft messages to the other nodes.

use std::{collections::BTreeMap, time::Duration};

use fleetcap_proto::{
    Address, Resolver,
    internal::{DeliverRequest, DeliverSnapshotRequest, peer_service_client::PeerServiceClient},
};
use protobuf::Message as _;
use raft::prelude::{Message, MessageType};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};
use tonic::transport::Channel;

use crate::consensus::PeerInput;

const MAX_UNSENT: usize = 256;
/// With raft-rs's limit on one message, this keeps a batch under gRPC's 4 MiB.
const MAX_BATCH_MESSAGES: usize = 8;
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);
/// Includes looking the name up, which takes five seconds when the first name server is down.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SNAPSHOT_PIECE_BYTES: usize = 256 * 1024;
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Peers {
    cluster_id: u64,
    links: BTreeMap<u64, Link>,
    reports: mpsc::Sender<PeerInput>,
    tasks: JoinSet<()>,
}

struct Link {
    address: Address,
    unsent: mpsc::Sender<Vec<u8>>,
}

/// It connects when first used, and again, resolving the name anew, whenever the connection has failed.
pub fn lazy_channel(address: &Address) -> Channel {
    let endpoint = address.endpoint().connect_timeout(CONNECT_TIMEOUT);
    endpoint
        .http2_keep_alive_interval(Duration::from_secs(2))
        .keep_alive_timeout(Duration::from_secs(3))
        .connect_lazy()
}

impl Peers {
    pub fn start(
        cluster_id: u64,
        addresses: BTreeMap<u64, Address>,
        reports: mpsc::Sender<PeerInput>,
    ) -> Self {
        let mut peers = Self { cluster_id, links: BTreeMap::new(), reports, tasks: JoinSet::new() };
        for (id, address) in addresses {
            let (unsent, queue) = mpsc::channel(MAX_UNSENT);
            peers.tasks.spawn(deliver(cluster_id, id, address.clone(), queue, peers.reports.clone()));
            peers.links.insert(id, Link { address, unsent });
        }
        peers
    }

    /// Relayed calls do not share a connection with Raft.
    pub fn relay_to(&self, id: u64) -> Option<(Address, Channel)> {
        self.links.get(&id).map(|link| (link.address.clone(), lazy_channel(&link.address)))
    }

    pub fn send(&mut self, message: &Message) {
        let Some(link) = self.links.get(&message.to) else { return };
        let bytes = message.write_to_bytes().expect("a Raft message has no required fields");
        if message.msg_type != MessageType::MsgSnapshot {
            // Raft sends again whatever is dropped.
            let _ = link.unsent.try_send(bytes);
            return;
        }
        let (cluster_id, to, address, reports) =
            (self.cluster_id, message.to, link.address.clone(), self.reports.clone());
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(async move {
            let piece = |piece: &[u8]| DeliverSnapshotRequest { cluster_id, piece: piece.into() };
            let pieces =
                tokio_stream::iter(bytes.chunks(SNAPSHOT_PIECE_BYTES).map(piece).collect::<Vec<_>>());
            let mut client = PeerServiceClient::new(lazy_channel(&address));
            let delivered =
                matches!(timeout(SNAPSHOT_TIMEOUT, client.deliver_snapshot(pieces)).await, Ok(Ok(_)));
            tracing::info!(%address, bytes = bytes.len(), delivered, "sent a snapshot");
            let _ = reports.send(PeerInput::SnapshotSent { to, delivered }).await;
        });
    }
}

async fn deliver(
    cluster_id: u64,
    to: u64,
    address: Address,
    mut queue: mpsc::Receiver<Vec<u8>>,
    reports: mpsc::Sender<PeerInput>,
) {
    let (resolver, mut connected, mut failures) = (Resolver::new(address.clone()), None, 0);
    let mut reachable = true;
    let mut messages = Vec::new();
    while queue.recv_many(&mut messages, MAX_BATCH_MESSAGES).await > 0 {
        let request = DeliverRequest { cluster_id, messages: std::mem::take(&mut messages) };
        let attempt = async {
            let client = match &mut connected {
                Some(client) => client,
                none => {
                    none.insert(PeerServiceClient::new(resolver.endpoint(failures).await?.connect_lazy()))
                }
            };
            client.deliver(request).await
        };
        let cause = match timeout(DELIVERY_TIMEOUT, attempt).await {
            Ok(Ok(_)) => {
                if !std::mem::replace(&mut reachable, true) {
                    tracing::info!(%address, "peer is reachable again");
                }
                continue;
            }
            Ok(Err(status)) => status.message().to_owned(),
            Err(_) => "no answer in time".into(),
        };
        if std::mem::take(&mut reachable) {
            tracing::warn!(%address, ?cause, "peer is unreachable");
        }
        // The connection may be half open, and what has queued up behind it is stale.
        (connected, failures) = (None, failures + 1);
        while queue.try_recv().is_ok() {}
        let _ = reports.try_send(PeerInput::Unreachable(to));
    }
}
