//! Probes and metrics.

use std::{io, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use tower::limit::GlobalConcurrencyLimitLayer;

use crate::{
    listener::Listener,
    runtime::{metrics::Sample, node::Node},
};

pub async fn serve(node: Arc<Node>, listener: Listener) -> io::Result<()> {
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        // A scrape reads every limit on the task that also renews leases, so scrapes take turns.
        .route("/metrics", get(metrics).layer(GlobalConcurrencyLimitLayer::new(1)));
    axum::serve(listener, routes.with_state(node)).await
}

async fn readiness(State(node): State<Arc<Node>>) -> impl IntoResponse {
    node.readiness().map(|()| "ok\n").map_err(|obstacle| (StatusCode::SERVICE_UNAVAILABLE, obstacle + "\n"))
}

async fn metrics(State(node): State<Arc<Node>>) -> impl IntoResponse {
    let sample = node.inspect(|replica, _| Sample::of(replica)).await;
    match node.metrics.encode(sample) {
        Ok(text) => Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(problem) => Err((StatusCode::INTERNAL_SERVER_ERROR, problem.to_string())),
    }
}
