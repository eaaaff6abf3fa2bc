//! Probes and metrics.

use fleetcap_sdk::Client;
use http::{Response, StatusCode};

use crate::replies::{AnyBody, text};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Starting,
    Serving,
    Draining,
}

pub fn answer(path: &str, phase: Phase, client: &Client) -> Response<AnyBody> {
    let plain = |status, body: &'static str| text(status, "text/plain", body);
    match (path, phase) {
        ("/healthz", _) | ("/readyz", Phase::Serving) => plain(StatusCode::OK, "ok\n"),
        ("/readyz", Phase::Starting) => {
            plain(StatusCode::SERVICE_UNAVAILABLE, "waiting for the first lease\n")
        }
        ("/readyz", Phase::Draining) => plain(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"),
        ("/metrics", _) => text(StatusCode::OK, "text/plain; version=0.0.4", client.metrics()),
        _ => plain(StatusCode::NOT_FOUND, "there are /healthz, /readyz and /metrics\n"),
    }
}
