//! Probes and metrics.

use std::{io, sync::Arc};

use axum::{
    Router,
    extract::{ConnectInfo, Request, State},
    http::{
        StatusCode,
        header::{CONTENT_TYPE, WWW_AUTHENTICATE},
    },
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use tonic::Code;
use tower::limit::GlobalConcurrencyLimitLayer;

use crate::{
    auth::{Role, Visitor},
    listener::Listener,
    runtime::{metrics::Sample, node::Node},
};

pub async fn serve(node: Arc<Node>, listener: Listener) -> io::Result<()> {
    let routes = Router::new()
        // A scrape reads every limit on the task that also renews leases, so scrapes take turns.
        .route("/metrics", get(metrics).layer(GlobalConcurrencyLimitLayer::new(1)))
        .layer(from_fn_with_state(node.clone(), let_viewers_in))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness));
    axum::serve(listener, routes.with_state(node).into_make_service_with_connect_info::<Visitor>()).await
}

async fn let_viewers_in(
    State(node): State<Arc<Node>>,
    ConnectInfo(visitor): ConnectInfo<Visitor>,
    mut request: Request,
    next: Next,
) -> Response {
    match node.guard.admit(request.headers(), &visitor, &[Role::Viewer, Role::Admin]) {
        Ok(pass) => {
            request.extensions_mut().insert(pass);
            next.run(request).await
        }
        Err(denial) => {
            let text = format!("{}\n", denial.message());
            match denial.code() {
                Code::Unauthenticated => {
                    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Basic realm=\"fleetcap\"")], text)
                        .into_response()
                }
                Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, text).into_response(),
                _ => (StatusCode::FORBIDDEN, text).into_response(),
            }
        }
    }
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
