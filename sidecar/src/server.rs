//! A sidecar from start to stop.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context;
use fleetcap_transport::tls::{Acceptor, ClientCertificates};
use rustix::process::{Resource, getrlimit};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Config,
    admin::{Admin, Phase},
    callers::{Connections, listen},
    route::Route,
    router::Router,
    routing::Entry,
    starting::until_ready,
};

/// For callers to read the end of their responses.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ADMIN_CONNECTIONS: usize = 64;
/// For the admin port, the listeners and the control plane.
const RESERVED_DESCRIPTORS: u64 = 192;

/// Runs until `stop` completes, the drain window has passed, and the last call has ended.
pub async fn serve(config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let (mut by_address, mut bulkheads) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (number, settings) in (1..).zip(&config.routes) {
        let route = || anyhow::Ok((Entry::new(settings)?, Route::new(settings, &config)?));
        let (entry, route) = route().with_context(|| format!("route {number}"))?;
        bulkheads.push(route.bulkhead.clone());
        by_address.entry(settings.listen).or_default().push((entry, route));
    }
    // Each caller's connection may need another to the upstream.
    let affordable =
        getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).saturating_sub(RESERVED_DESCRIPTORS) / 2;
    let connections = Arc::new(Connections::new(
        affordable.clamp(1, config.max_connections.into()) as usize,
        config.head_timeout,
    ));
    let acceptor = |clients| {
        let identity = config.identity.clone();
        identity
            .map(|identity| Acceptor::new(identity, clients, &["h2", "http/1.1"]))
            .transpose()
            .map_err(anyhow::Error::msg)
    };
    let for_callers = acceptor(
        config.callers_ca.clone().map_or(ClientCertificates::Ignored, ClientCertificates::Required),
    )?;
    let (for_probes, mut accepting) = (acceptor(ClientCertificates::Ignored)?, JoinSet::new());
    for (address, routes) in by_address {
        let (listener, connections, tls) = (listen(address)?, connections.clone(), for_callers.clone());
        tracing::info!(address = %listener.local_addr()?, "listening for calls");
        let router = Router::new(routes, tls.is_some());
        accepting.spawn(async move { connections.accept(listener, tls, router).await });
    }

    let (listener, phase) = (listen(config.admin_listen)?, watch::Sender::new(Phase::Starting));
    tracing::info!(address = %listener.local_addr()?, "listening for probes");
    let admin = Admin { phase: phase.subscribe(), client: config.client.clone() };
    accepting.spawn(async move {
        Connections::new(MAX_ADMIN_CONNECTIONS, config.head_timeout).accept(listener, for_probes, admin).await
    });

    let start = async {
        until_ready(&config.client, &bulkheads, &phase).await;
        phase.send_replace(Phase::Serving);
        std::future::pending().await
    };
    tokio::select! {
        () = start => {}
        () = stop => {}
    }

    tracing::info!("shutting down; calls are served for another {:?}", config.drain);
    phase.send_replace(Phase::Draining);
    sleep(config.drain).await;
    // The listeners stay open meanwhile, so that a late call is told why it is refused.
    config.client.shutdown().await;
    accepting.shutdown().await;
    let _ = timeout(FLUSH_TIMEOUT, connections.close()).await;
    Ok(())
}
