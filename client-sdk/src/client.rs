//! A process's connection to the control plane.

use std::{fmt, sync::Arc};

use fleetcap_fork::PerProcess;

use crate::{Bulkhead, ClientBuilder, ConfigError, connection::Connection};

/// A process's connection to the control plane. Make one, and clone it.
///
/// It connects in the background and retries for ever, so an application starts even while the control plane is
/// down. When the last clone and the last [`Bulkhead`] are dropped, it shuts down in the background.
///
/// After a `fork`, the child's copies of the client and its handles start an agent of their own when they are first
/// used. A permit that the child inherits is lost there, and stays the parent's.
#[derive(Clone)]
pub struct Client(Arc<PerProcess<Arc<Connection>>>);

impl Client {
    /// Starts a client for the given `HOST:PORT`, or several with commas between them. It returns at once.
    pub fn new(servers: impl Into<String>) -> Result<Self, ConfigError> {
        Self::builder().servers(servers).build()
    }

    /// Like [`new`](Self::new), with the servers in `FLEETCAP_SERVER`, or else `127.0.0.1:7400`.
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::builder().build()
    }

    /// For settings beyond the servers.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// A handle on a limit. All of a client's handles on one limit share one pool of permits.
    ///
    /// If the limit does not exist, or cannot because its name is invalid, calls are refused with
    /// [`UnknownLimit`](crate::Reason::UnknownLimit). The client gives up its lease on a limit that has had no handle
    /// and no permit for three minutes, and opens another for the next handle.
    pub fn bulkhead(&self, limit: impl AsRef<str>) -> Bulkhead {
        Bulkhead::new(self.clone(), self.connection().limit(limit.as_ref()))
    }

    /// Whether start-up is over, so that no call waits for a first lease. Made for a `/readyz` handler.
    ///
    /// It becomes true once each limit in use has a lease, has been refused one, or has waited three seconds. It stays
    /// true through any outage, until [`shutdown`](Self::shutdown).
    pub fn is_started(&self) -> bool {
        self.connection().is_started()
    }

    /// Whether every limit in use admits calls now, with or without permits.
    ///
    /// Do not use it for a readiness probe: an outage of the control plane would take every pod out of service at
    /// once. Use [`is_started`](Self::is_started).
    pub fn is_ready(&self) -> bool {
        self.connection().is_ready()
    }

    /// Why a node would not take this client's credentials or TLS settings. Internal to fleetcap.
    #[doc(hidden)]
    pub fn objection(&self) -> Option<String> {
        self.connection().objection()
    }

    /// The client's metrics in Prometheus's text format, to serve or to append to the application's own.
    pub fn metrics(&self) -> String {
        self.connection().metrics()
    }

    /// Stops admitting calls, waits for those that are running, and hands every permit back.
    ///
    /// It waits for as long as any [`Permit`](crate::Permit) is held, so drop your own first. If the control plane
    /// cannot be reached, it gives up three seconds after that, and the leases expire instead.
    ///
    /// Cancelling it only stops the waiting.
    pub async fn shutdown(&self) {
        self.connection().shutdown().await;
    }

    pub(crate) fn from_connection(connection: Arc<Connection>) -> Self {
        Self(Arc::new(PerProcess::new(connection)))
    }

    pub(crate) fn connection(&self) -> &Connection {
        self.0.get(Connection::start_again)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
