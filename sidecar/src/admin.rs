//! Probes and metrics.

use std::net::SocketAddr;

use fleetcap_sdk::Client;
use http::StatusCode;
use tokio::sync::watch;

use crate::{
    callers::{Answer, Request},
    replies::{Reply, text},
    urls::{Origin, split_path},
};

pub struct Admin {
    pub phase: watch::Receiver<Phase>,
    pub client: Client,
}

#[derive(Clone, PartialEq)]
pub enum Phase {
    Starting,
    /// It is starting, and this is why it has been given no lease.
    Refused(String),
    Serving,
    Draining,
}

impl Answer for Admin {
    async fn answer(&self, request: Box<Request>, _: SocketAddr) -> Reply {
        let target = Origin::split(&request.target).map_or(&request.target[..], |(_, rest)| rest);
        let phase = self.phase.borrow().clone();
        answer(&String::from_utf8_lossy(split_path(target).0), &phase, &self.client)
    }
}

fn answer(path: &str, phase: &Phase, client: &Client) -> Reply {
    let plain = |status, body: &'static str| text(status, "text/plain", body);
    match (path, phase) {
        ("/healthz", _) | ("/readyz", Phase::Serving) => plain(StatusCode::OK, "ok\n"),
        ("/readyz", Phase::Starting) => {
            plain(StatusCode::SERVICE_UNAVAILABLE, "waiting for the first lease\n")
        }
        ("/readyz", Phase::Refused(cause)) => {
            text(StatusCode::SERVICE_UNAVAILABLE, "text/plain", format!("{cause}\n"))
        }
        ("/readyz", Phase::Draining) => plain(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"),
        ("/metrics", _) => text(StatusCode::OK, "text/plain; version=0.0.4", client.metrics()),
        _ => plain(StatusCode::NOT_FOUND, "there are /healthz, /readyz and /metrics\n"),
    }
}
