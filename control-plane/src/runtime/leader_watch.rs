//! Tells Raft at once when the leader's process is gone.
//!
//! A follower sends nothing until it is spoken to, so it keeps a call open only to see that call fail.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::internal::{IdentifyRequest, peer_service_client::PeerServiceClient};
use fleetcap_transport::Address;
use tokio::time::{sleep, timeout};
use tonic::{Status, Streaming};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_client::HealthClient};

use super::node::Node;
use crate::consensus::PeerInput;

/// A deleted pod's address answers nothing at all.
const RECONNECT_TIMEOUT: Duration = Duration::from_millis(250);
/// So that a proxy which ends every call at once is not called without a pause.
const SHORTEST_CALL: Duration = Duration::from_millis(50);
/// Between attempts on a leader that is heard from, and yet cannot be called.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub async fn watch(node: Arc<Node>, leader: u64, address: Address) {
    loop {
        let mut open = call(&node, &address).await.ok();
        while let Some(mut answers) = open {
            tokio::join!(sleep(SHORTEST_CALL), async { while let Ok(Some(_)) = answers.message().await {} });
            open = timeout(RECONNECT_TIMEOUT, call(&node, &address)).await.ok().and_then(Result::ok);
            if open.is_none() {
                let _ = node.peer_inputs.send(PeerInput::Gone(leader)).await;
            }
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn call(node: &Node, address: &Address) -> Result<Streaming<HealthCheckResponse>, Status> {
    let channel = node.dial(address);
    // A health check shows no credentials, and a connection that has shown none is soon closed.
    PeerServiceClient::new(channel.clone()).identify(IdentifyRequest {}).await?;
    Ok(HealthClient::new(channel).watch(HealthCheckRequest::default()).await?.into_inner())
}
