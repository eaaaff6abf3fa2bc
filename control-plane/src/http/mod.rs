//! The HTTP port: probes, metrics and the dashboard.

mod dashboard;
mod hosts;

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
    grpc::Api,
    listener::Listener,
    runtime::{node::Node, scrape::scrape},
};

pub async fn serve(api: Api, own_hosts: Vec<String>, listener: Listener) -> io::Result<()> {
    let (node, own_hosts) = (api.node.clone(), Arc::<[String]>::from(own_hosts));
    let for_own_hosts = |routes: Router<_>| match node.guard.is_on() {
        true => routes,
        false => routes.route_layer(from_fn_with_state(own_hosts.clone(), hosts::refuse_foreign)),
    };
    // A scrape reads every limit on the task that also renews leases, so scrapes take turns.
    let metrics = Router::new().route("/metrics", get(metrics).layer(GlobalConcurrencyLimitLayer::new(1)));
    // Beyond loopback, Prometheus may know the node by any name.
    let metrics = if listener.address.ip().is_loopback() { for_own_hosts(metrics) } else { metrics };
    let routes = for_own_hosts(dashboard::routes(api))
        .merge(metrics)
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
    match scrape(node).await {
        Ok(text) => Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(problem) => Err((StatusCode::INTERNAL_SERVER_ERROR, problem)),
    }
}
