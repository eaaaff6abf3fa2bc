//! A process's connection to the control plane.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    link::Handle,
};
use fleetcap_proto::{LimitName, SlotName, bounds::MAX_LEASES_PER_AGENT};
use tokio::sync::watch;

use crate::{
    Bulkhead, ClientBuilder, ConfigError, Reason,
    limit::{Limit, local_pool},
    metrics::Metrics,
    source::{SharedSource, Source},
    timers::Timers,
};

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A process's connection to the control plane. Make one, and clone it.
///
/// It connects in the background and retries for ever, so an application starts even while the control plane is
/// down. When the last clone and the last [`Bulkhead`] are dropped, it shuts down in the background.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    parts: Parts,
    limits: Mutex<Limits>,
}

pub(crate) struct Parts {
    /// `None` for a local client.
    pub link: Option<Handle>,
    pub timers: Timers,
    pub metrics: Metrics,
    pub local_caps: BTreeMap<String, u32>,
    /// True once the link has shut down. The thread keeps its timers running until this is dropped.
    pub has_left: watch::Receiver<bool>,
}

#[derive(Default)]
struct Limits {
    by_name: BTreeMap<LimitName, Arc<Limit>>,
    shutting_down: bool,
}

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
    /// [`UnknownLimit`](crate::Reason::UnknownLimit).
    pub fn bulkhead(&self, limit: impl AsRef<str>) -> Bulkhead {
        Bulkhead::new(self.clone(), self.limit(limit.as_ref()))
    }

    /// Whether every limit in use has a valid lease, with or without permits. Made for a `/readyz` handler.
    pub fn is_ready(&self) -> bool {
        let (limits, now) = (self.0.limits(), SystemClock.now());
        !limits.shutting_down && limits.by_name.values().all(|limit| limit.gate().check_lease(now).is_ok())
    }

    /// The client's metrics in Prometheus's text format, to serve or to append to the application's own.
    pub fn metrics(&self) -> String {
        self.0.parts.metrics.encode(&self.0.all_limits())
    }

    /// Stops admitting calls, waits for those that are running, and hands every permit back.
    ///
    /// It waits for as long as any [`Permit`](crate::Permit) is held, so drop your own first. If the control plane
    /// cannot be reached, it gives up three seconds after that, and the leases expire instead.
    ///
    /// Cancelling it only stops the waiting.
    pub async fn shutdown(&self) {
        self.0.limits().shutting_down = true;
        let Some(link) = &self.0.parts.link else {
            let limits = self.0.all_limits();
            limits.iter().for_each(|limit| limit.force(Some(Reason::ShuttingDown)));
            while limits.iter().any(|limit| limit.source.pool.running() > 0) {
                self.0.parts.timers.sleep(DRAIN_POLL_INTERVAL).await;
            }
            return;
        };
        link.shut_down();
        // An error means that the thread is gone, so there is nothing to wait for.
        let _ = self.0.parts.has_left.clone().wait_for(|has_left| *has_left).await;
    }

    pub(crate) fn from_parts(parts: Parts, long_hold: Duration) -> Self {
        let inner = Arc::new(Inner { parts, limits: Mutex::default() });
        inner.parts.timers.runtime.spawn(report_long_holds(Arc::downgrade(&inner), long_hold));
        Self(inner)
    }

    pub(crate) fn parts(&self) -> &Parts {
        &self.0.parts
    }

    pub(crate) fn limit(&self, name: &str) -> Arc<Limit> {
        let (mut limits, parts) = (self.0.limits(), &self.0.parts);
        if let Some(limit) = limits.by_name.get(name) {
            return limit.clone();
        }
        let source = |pool, local_cap, label| Source {
            pool,
            local_cap,
            metrics: parts.metrics.for_class(label, ""),
            timers: parts.timers.clone(),
        };
        // One label for all of these, which come from no bounded set.
        let refusing = |reason| Limit::refusing(name, reason, &source(local_pool(name, 0), None, ""));
        let checked = match name.parse::<LimitName>() {
            _ if limits.shutting_down => return refusing(Reason::ShuttingDown),
            Err(problem) => {
                tracing::error!(%problem, "not a limit's name; calls are refused");
                return refusing(Reason::UnknownLimit);
            }
            Ok(_) if limits.by_name.len() >= MAX_LEASES_PER_AGENT => {
                tracing::error!(
                    limit = name,
                    "a client uses at most {MAX_LEASES_PER_AGENT} limits; calls are refused"
                );
                return refusing(Reason::NoLease);
            }
            Ok(checked) => checked,
        };
        let source = match (&parts.link, parts.local_caps.get(name).map(|cap| local_pool(name, *cap))) {
            (Some(link), local_cap) => {
                source(link.add_limit(checked.clone()).pool(&SlotName::default()), local_cap, name)
            }
            (None, Some(pool)) => source(pool, None, name),
            (None, None) => {
                tracing::error!(limit = name, "a local client has no such local_cap; calls are refused");
                return refusing(Reason::UnknownLimit);
            }
        };
        limits
            .by_name
            .entry(checked)
            .or_insert(Limit::new(SharedSource::new(&source), parts.link.is_none()))
            .clone()
    }
}

impl Inner {
    fn limits(&self) -> MutexGuard<'_, Limits> {
        self.limits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn all_limits(&self) -> Vec<Arc<Limit>> {
        self.limits().by_name.values().cloned().collect()
    }
}

async fn report_long_holds(client: Weak<Inner>, long_hold: Duration) {
    loop {
        tokio::time::sleep(long_hold).await;
        let Some(client) = client.upgrade() else { return };
        for limit in client.all_limits() {
            let mut by_class = BTreeMap::<_, u64>::new();
            for pool in limit.gate().pools() {
                *by_class.entry(pool.name().class.clone()).or_default() += u64::from(pool.count_long_holds());
            }
            for (class, permits) in by_class.into_iter().filter(|(_, permits)| *permits > 0) {
                let limit = limit.gate().limit();
                tracing::warn!(%limit, %class, permits, "permits have been held for over {long_hold:?}; are they leaked?");
                client.parts.metrics.for_class(limit, &class).long_holds.inc_by(permits);
            }
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
