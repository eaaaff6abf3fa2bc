//! `PeerService`: what other nodes call.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use fleetcap_proto::{
    Version,
    internal::{peer_service_server::PeerService, *},
};
use tokio::time::timeout;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, entrance::newest_version};
use crate::consensus::PeerInput;

/// Well above a state with the most limits and leases that there can be.
const MAX_SNAPSHOT_BYTES: usize = 384 << 20;
const SNAPSHOT_PIECE_TIMEOUT: Duration = Duration::from_secs(10);

#[tonic::async_trait]
impl PeerService for Api {
    async fn identify(&self, _: Request<IdentifyRequest>) -> Result<Response<IdentifyResponse>, Status> {
        let is_unavailable = self.node.is_going.load(SeqCst) || self.node.readiness().is_err();
        Ok(Response::new(IdentifyResponse { is_unavailable, ..self.node.identity.borrow().clone() }))
    }

    async fn enrol(&self, request: Request<EnrolRequest>) -> Result<Response<EnrolResponse>, Status> {
        self.enrol_node(request).await
    }

    async fn deliver(&self, request: Request<DeliverRequest>) -> Result<Response<DeliverResponse>, Status> {
        self.check_cluster(request.get_ref().cluster_id)?;
        if let Some(sender) =
            request.get_ref().sender.as_ref().filter(|it| it.raft_id != self.node.introduction.raft_id)
        {
            self.node.directory().note(sender);
        }
        for bytes in &request.get_ref().messages {
            self.take_in(bytes, newest_version(request.metadata())).await?;
        }
        Ok(Response::new(DeliverResponse {}))
    }

    async fn deliver_snapshot(
        &self,
        request: Request<Streaming<DeliverSnapshotRequest>>,
    ) -> Result<Response<DeliverSnapshotResponse>, Status> {
        let _only_one =
            self.receiving_snapshot.try_acquire().map_err(|_| Status::aborted("another is arriving"))?;
        let version = newest_version(request.metadata());
        let (mut pieces, mut bytes) = (request.into_inner(), Vec::new());
        let stalled = |_| Status::deadline_exceeded("the snapshot stopped arriving");
        while let Some(next) = timeout(SNAPSHOT_PIECE_TIMEOUT, pieces.message()).await.map_err(stalled)?? {
            self.check_cluster(next.cluster_id)?;
            if bytes.len() + next.piece.len() > MAX_SNAPSHOT_BYTES {
                return Err(Status::resource_exhausted(format!(
                    "a snapshot is at most {MAX_SNAPSHOT_BYTES} bytes"
                )));
            }
            bytes.extend(next.piece);
        }
        if bytes.is_empty() {
            return Err(Status::invalid_argument("the snapshot is empty"));
        }
        self.take_in(&bytes, version).await?;
        Ok(Response::new(DeliverSnapshotResponse {}))
    }
}

impl Api {
    fn check_cluster(&self, cluster_id: u64) -> Result<(), Status> {
        match self.node.cluster_id() {
            Some(own) if own == cluster_id => Ok(()),
            _ => Err(Status::failed_precondition(format!(
                "the node is not a member of cluster {cluster_id:016x}"
            ))),
        }
    }

    async fn take_in(&self, bytes: &[u8], version: Version) -> Result<(), Status> {
        let message: raft::prelude::Message = protobuf::Message::parse_from_bytes(bytes)
            .map_err(|problem| Status::invalid_argument(format!("not a Raft message: {problem}")))?;
        // A stale name can lead to another member, which has taken over an IP address. The sender must look again.
        if message.to != self.node.introduction.raft_id {
            return Err(Status::failed_precondition(format!(
                "the node at that address is {:?}",
                self.node.id()
            )));
        }
        let input = PeerInput::Message(Box::new(message), version);
        self.node.peer_inputs.send(input).await.map_err(|_| Status::unavailable("the node is shutting down"))
    }
}
