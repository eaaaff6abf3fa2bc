//! Tells operators which certificates and callers a node has taken up.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use fleetcap_proto::v1::NodeCredentials;
use prost::Message;
use prost_types::Timestamp;
use tokio::{task::spawn_blocking, time::sleep};

use crate::{
    auth::Callers,
    runtime::{certificates::Certificates, node::Node},
};

const INTERVAL: Duration = Duration::from_secs(2);

pub async fn report(node: Arc<Node>) -> Infallible {
    let mut last = None;
    loop {
        let source = node.certificates.clone();
        if let Ok(certificates) = spawn_blocking(move || source.map(|source| source.get())).await {
            let now = (certificates, node.guard.callers());
            if last.as_ref() != Some(&now) {
                if let Some(flaw) = now.0.as_ref().and_then(|certificates| certificates.flaw()) {
                    tracing::warn!("other nodes and agents will refuse --tls-cert: {flaw}");
                }
                *node.credentials_in_use.lock() =
                    Some(summary(now.0.as_deref(), now.1.as_deref()).encode_to_vec());
                last = Some(now);
            }
        }
        sleep(INTERVAL).await;
    }
}

fn summary(certificates: Option<&Certificates>, callers: Option<&Callers>) -> NodeCredentials {
    NodeCredentials {
        certificate_serial: certificates.map(Certificates::serial).unwrap_or_default(),
        certificate_expiry: certificates.map(|it| Timestamp { seconds: it.own_expiry(), nanos: 0 }),
        roots: certificates.map_or(0, |it| it.roots.len() as u32),
        callers: callers.map_or(0, |it| it.0.len() as u32),
        tokens: callers.map_or(0, |it| it.token_count() as u32),
        changed: Some(SystemTime::now().into()),
    }
}
