//! A process's connection to the control plane.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use fleetcap_agent::{
    admission::Source,
    clock::{Clock, SystemClock},
    link::Handle,
    pool::{LocalCap, PoolGroup, Refusal},
};
use fleetcap_proto::{LimitName, SlotName, bounds::MAX_LEASES_PER_AGENT};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use crate::{
    Bulkhead, ClientBuilder, ConfigError,
    handle::{HandleState, SharedState},
    limit::{Limit, reading_of_link},
    metrics::Metrics,
    timers::Timers,
};

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Together, three minutes.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const IDLE_CHECKS: u32 = 18;

/// A process's connection to the control plane. Make one, and clone it.
///
/// It connects in the background and retries for ever, so an application starts even while the control plane is
/// down. When the last clone and the last [`Bulkhead`] are dropped, it shuts down in the background.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    shared: Shared,
    limits: Mutex<Limits>,
}

pub(crate) struct Shared {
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
    by_name: BTreeMap<LimitName, Used>,
    /// The limits that had metrics at the last scrape only because they were links.
    links: BTreeSet<Arc<str>>,
    has_started: bool,
    shutting_down: bool,
}

struct Used {
    limit: Arc<Limit>,
    /// Since a handle was last made, or it was last seen in use.
    idle_checks: u32,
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
    /// [`UnknownLimit`](crate::Reason::UnknownLimit). The client gives up its lease on a limit that has had no handle
    /// and no permit for three minutes, and opens another for the next handle.
    pub fn bulkhead(&self, limit: impl AsRef<str>) -> Bulkhead {
        Bulkhead::new(self.clone(), self.limit(limit.as_ref()))
    }

    /// Whether start-up is over, so that no call waits for a first lease. Made for a `/readyz` handler.
    ///
    /// It becomes true once each limit in use has a lease, has been refused one, or has waited three seconds. It stays
    /// true through any outage, until [`shutdown`](Self::shutdown).
    pub fn is_started(&self) -> bool {
        let mut limits = self.0.limits();
        let is_started = limits.has_started || !limits.by_name.values().any(|used| used.limit.is_starting());
        limits.has_started = is_started && !limits.by_name.is_empty() || limits.has_started;
        is_started && !limits.shutting_down
    }

    /// Whether every limit in use admits calls now, with or without permits.
    ///
    /// Do not use it for a readiness probe: an outage of the control plane would take every pod out of service at
    /// once. Use [`is_started`](Self::is_started).
    pub fn is_ready(&self) -> bool {
        let (limits, now) = (self.0.limits(), SystemClock.now());
        let admits = |source: &Source| source.check(now).is_ok() && source.check_links(now).is_ok();
        !limits.shutting_down && limits.by_name.values().all(|used| admits(&used.limit.state.source))
    }

    /// The client's metrics in Prometheus's text format, to serve or to append to the application's own.
    pub fn metrics(&self) -> String {
        let (limits, links) = (self.0.all_limits(), self.0.links());
        let of_links = links.values().map(|(group, classes)| reading_of_link(group, classes));
        self.0.shared.metrics.encode(limits.iter().map(|limit| limit.reading()).chain(of_links))
    }

    /// Stops admitting calls, waits for those that are running, and hands every permit back.
    ///
    /// It waits for as long as any [`Permit`](crate::Permit) is held, so drop your own first. If the control plane
    /// cannot be reached, it gives up three seconds after that, and the leases expire instead.
    ///
    /// Cancelling it only stops the waiting.
    pub async fn shutdown(&self) {
        self.0.limits().shutting_down = true;
        let Some(link) = &self.0.shared.link else {
            let limits = self.0.all_limits();
            let caps = || {
                limits.iter().filter_map(|limit| {
                    if let Source::Local(cap) = &limit.state.source { Some(cap) } else { None }
                })
            };
            caps().for_each(|cap| cap.refuse_with(Some(Refusal::ShuttingDown)));
            while caps().any(|cap| cap.semaphore.in_flight() > 0) {
                self.0.shared.timers.sleep(DRAIN_POLL_INTERVAL).await;
            }
            return;
        };
        link.shut_down();
        // An error means that the thread is gone, so there is nothing to wait for.
        let _ = self.0.shared.has_left.clone().wait_for(|has_left| *has_left).await;
    }

    pub(crate) fn from_shared(shared: Shared, long_hold: Duration) -> Self {
        let inner = Arc::new(Inner { shared, limits: Mutex::default() });
        inner.shared.timers.runtime.spawn(report_long_holds(Arc::downgrade(&inner), long_hold));
        inner.shared.timers.runtime.spawn(release_idle_limits(Arc::downgrade(&inner)));
        Self(inner)
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(crate) fn limit(&self, name: &str) -> Arc<Limit> {
        let (mut limits, shared) = (self.0.limits(), &self.0.shared);
        if let Some(used) = limits.by_name.get_mut(name) {
            used.idle_checks = 0;
            return used.limit.clone();
        }
        let state = |source, label| HandleState {
            family: 0,
            limit: name.into(),
            source,
            metrics: shared.metrics.for_class(label, ""),
            timers: shared.timers.clone(),
        };
        // One label for all of these, which come from no bounded set.
        let refusing = |refusal| Limit::new(SharedState::single(state(Source::Invalid(refusal), "")));
        let checked = match name.parse::<LimitName>() {
            _ if limits.shutting_down => return refusing(Refusal::ShuttingDown),
            Err(problem) => {
                tracing::error!(%problem, "not a limit's name; calls are refused");
                return refusing(Refusal::UnknownLimit);
            }
            Ok(_) if limits.by_name.len() >= MAX_LEASES_PER_AGENT => {
                tracing::error!(
                    limit = name,
                    "a client uses at most {MAX_LEASES_PER_AGENT} limits; calls are refused"
                );
                return refusing(Refusal::NoLease);
            }
            Ok(checked) => checked,
        };
        let source = match (&shared.link, shared.local_caps.get(name)) {
            (Some(link), _) => {
                let group = link.add_limit(checked.clone());
                Source::Leased {
                    pool: group.pool(&SlotName::default()),
                    local_cap: group.local_cap().cloned(),
                }
            }
            (None, Some(cap)) => Source::Local(Arc::new(LocalCap::new(*cap))),
            (None, None) => {
                tracing::error!(limit = name, "a local client has no such local_cap; calls are refused");
                return refusing(Refusal::UnknownLimit);
            }
        };
        let limit = Limit::new(SharedState::new(&state(source, name)));
        limits.by_name.insert(checked, Used { limit: limit.clone(), idle_checks: 0 });
        limit
    }
}

impl Inner {
    fn limits(&self) -> MutexGuard<'_, Limits> {
        self.limits.lock()
    }

    fn all_limits(&self) -> Vec<Arc<Limit>> {
        self.limits().by_name.values().map(|used| used.limit.clone()).collect()
    }

    /// The limits that are used only through links, with their classes. It drops the metrics of those that no longer are.
    fn links(&self) -> BTreeMap<Arc<str>, (Arc<PoolGroup>, Vec<String>)> {
        let Limits { by_name, links: before, .. } = &mut *self.limits();
        let all = by_name.values().flat_map(|used| used.limit.links());
        let links: BTreeMap<_, _> = all
            .filter(|(group, _)| !by_name.contains_key(&*group.limit))
            .map(|(group, classes)| (group.limit.clone(), (group, classes)))
            .collect();
        let is_gone = |name: &&Arc<str>| !links.contains_key(*name) && !by_name.contains_key(&***name);
        before.iter().filter(is_gone).for_each(|name| self.shared.metrics.forget(name));
        *before = links.keys().cloned().collect();
        links
    }

    /// Gives up the limits that have had no handle and no call for [`IDLE_CHECKS`] of these in a row.
    fn check_for_idle_limits(&self) {
        let Some(link) = &self.shared.link else { return };
        // Under this lock no handle can be made, and without a handle no call can begin or wait.
        self.limits().by_name.retain(|name, used| {
            let is_idle = Arc::strong_count(&used.limit) == 1 && !used.limit.has_calls();
            used.idle_checks = if is_idle { used.idle_checks + 1 } else { 0 };
            if used.idle_checks > IDLE_CHECKS {
                tracing::info!(limit = %name, "released a limit that is no longer used");
                link.remove_limit(name.clone());
                self.shared.metrics.forget(name.as_str());
            }
            used.idle_checks <= IDLE_CHECKS
        });
    }
}

async fn release_idle_limits(client: Weak<Inner>) {
    loop {
        tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
        let Some(client) = client.upgrade() else { return };
        client.check_for_idle_limits();
    }
}

async fn report_long_holds(client: Weak<Inner>, long_hold: Duration) {
    loop {
        tokio::time::sleep(long_hold).await;
        let Some(client) = client.upgrade() else { return };
        for limit in client.all_limits() {
            for (class, permits) in limit.count_long_holds().into_iter().filter(|(_, permits)| *permits > 0) {
                let limit = &limit.state.limit;
                tracing::warn!(%limit, %class, permits, "permits have been held for over {long_hold:?}; are they leaked?");
                client.shared.metrics.for_class(limit, &class).long_holds.inc_by(permits);
            }
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_limit_is_released_once_it_has_long_had_no_handle_and_no_permit() {
    let silent_server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let builder = Client::builder().servers(silent_server.local_addr().unwrap().to_string());
    let client = builder.outage_cap("called", 1).build().unwrap();
    let (handle, call) = (client.bulkhead("handled"), client.bulkhead("called").acquire().await.unwrap());
    // Each limit's start-up ends by itself, and a call waits for that.
    assert!(handle.acquire().await.is_err());
    drop(client.bulkhead("mistyped"));
    let kept_after = |checks| {
        (0..checks).for_each(|_| client.0.check_for_idle_limits());
        ["handled", "called", "mistyped"].map(|name| client.metrics().contains(name))
    };
    assert_eq!(kept_after(IDLE_CHECKS - 1), [true; 3]);
    assert_eq!(kept_after(2), [true, true, false]);
    drop((handle, call));
    assert!(!client.is_ready() && client.is_started());
    assert_eq!(kept_after(IDLE_CHECKS + 1), [false; 3]);
    assert!(client.is_ready() && client.bulkhead("called").acquire().await.is_ok());
}
