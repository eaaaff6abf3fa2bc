//! The gRPC services.

mod cluster;
mod enrol;
mod entrance;
mod hold;
mod leases;
mod limits;
mod peer;
mod route;
mod watch;
mod watch_reader;

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{
    bounds::{MAX_APPLY_BYTES, MAX_HOLD_BYTES, MAX_REQUEST_BYTES},
    internal::peer_service_server::PeerServiceServer,
    v1::{
        self, cluster_service_server::ClusterServiceServer, lease_service_server::LeaseServiceServer,
        limit_service_server::LimitServiceServer,
    },
};
use tokio::sync::Semaphore;
use tonic::{server::NamedService, service::Routes, transport::Server};
use tonic_health::{ServingStatus, server::HealthReporter};

use watch_reader::WatchBudget;

use crate::{
    fault::Fault,
    listener::Listener,
    runtime::node::{CONNECTION_WINDOW_BYTES, Node},
};

const MAX_PAGE_SIZE: usize = 1_000;
/// A follower relays all its agents over one connection.
const MAX_STREAMS_PER_CONNECTION: u32 = 60_000;
const PUBLIC_SERVICES: [&str; 3] =
    [LimitServiceServer::<Api>::NAME, LeaseServiceServer::<Api>::NAME, ClusterServiceServer::<Api>::NAME];

#[derive(Clone)]
pub struct Api {
    pub node: Arc<Node>,
    watches: Arc<WatchBudget>,
    /// One snapshot is received at a time, since it is held in memory.
    receiving_snapshot: Arc<Semaphore>,
}

impl Api {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, watches: Arc::new(WatchBudget::new()), receiving_snapshot: Arc::new(Semaphore::new(1)) }
    }
}

pub async fn serve(
    api: Api,
    listener: Listener,
    stop: impl Future<Output = ()>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure();
        builder
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let node = api.node.clone();
    let limits = LimitServiceServer::new(api.clone());
    let routes = Routes::new(limits.clone().max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(LeaseServiceServer::new(api.clone()).max_decoding_message_size(MAX_HOLD_BYTES))
        .add_service(ClusterServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(PeerServiceServer::new(api))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .into_axum_router()
        .route_service(
            "/fleetcap.v1.LimitService/ApplyLimits",
            limits.max_decoding_message_size(MAX_APPLY_BYTES),
        )
        .layer(axum::middleware::from_fn_with_state(node.clone(), entrance::check));
    let server = Server::builder()
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // Otherwise the leader takes a relay whose agents all give up at once for an attack.
        .http2_max_pending_accept_reset_streams(Some(MAX_STREAMS_PER_CONNECTION as usize))
        .http2_keepalive_interval(Some(Duration::from_secs(20)))
        .add_routes(routes.into());
    tokio::select! {
        biased;
        () = report_health(&node, reporter) => Ok(()),
        outcome = server.serve_with_incoming_shutdown(listener.into_incoming(), stop) => Ok(outcome?),
    }
}

async fn report_health(node: &Node, reporter: HealthReporter) {
    let (mut phase, mut leadership) = (node.phase.subscribe(), node.leadership.subscribe());
    let mut identity = node.identity.subscribe();
    loop {
        let status =
            if node.readiness().is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in PUBLIC_SERVICES.into_iter().chain([""]) {
            reporter.set_service_status(service, status).await;
        }
        tokio::select! {
            _ = phase.changed() => {}
            _ = identity.changed() => {}
            _ = leadership.changed() => {}
        }
    }
}

fn page_size(requested: u32) -> usize {
    if requested == 0 { MAX_PAGE_SIZE } else { MAX_PAGE_SIZE.min(requested as usize) }
}

/// `None` for the first page.
fn numeric_page_token(token: &str) -> Result<Option<u64>, Fault> {
    let number = (!token.is_empty()).then(|| token.parse()).transpose();
    number.map_err(|_| Fault::invalid("page_token", "pass on a next_page_token as it is"))
}
