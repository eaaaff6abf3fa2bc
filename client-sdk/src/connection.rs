//! What a client is in one process: its link, its thread and the limits that it uses.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, MutexGuard, Weak},
    time::Duration,
};

use fleetcap_agent::{
    admission::Source,
    clock::{Clock, SystemClock},
    link::{Handle, Link},
    lock::Mutex,
    pool::{LocalCap, PodCaps, PoolGroup, Refusal},
};
use fleetcap_fork::Process;
use fleetcap_proto::{LimitName, SlotName, bounds::MAX_LEASES_PER_AGENT};
use fleetcap_transport::{Address, Credentials};
use tokio::sync::watch;

use crate::{
    exit,
    handle::{HandleState, SharedState},
    limit::{Limit, reading_of_link},
    link_thread,
    metrics::Metrics,
    timers::Timers,
};

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Together, three minutes.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const IDLE_CHECKS: u32 = 18;

pub struct Connection {
    settings: Arc<Settings>,
    /// `None` for a local client.
    link: Option<Handle>,
    timers: Timers,
    pub metrics: Metrics,
    /// True once the link has shut down. The thread keeps its timers running until this is dropped.
    has_left: watch::Receiver<bool>,
    limits: Mutex<Limits>,
}

pub struct Settings {
    /// `None` for a local client.
    pub cluster: Option<(Vec<Address>, Credentials)>,
    pub name: String,
    pub program: String,
    pub cancel_linger: Duration,
    pub long_hold: Duration,
    pub caps: PodCaps,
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

impl Connection {
    pub fn start(settings: Arc<Settings>) -> io::Result<Arc<Self>> {
        let Settings { cluster, name, program, cancel_linger, long_hold, caps } = &*settings;
        let new_link = |(servers, credentials)| {
            Link::new(servers, credentials, name.clone(), program.clone(), *cancel_linger, caps.clone())
        };
        let (link, handle) = cluster.clone().map(new_link).unzip();
        let (runtime, has_left) = link_thread::start(link)?;
        let connection = Arc::new(Self {
            settings: settings.clone(),
            link: handle,
            timers: Timers { runtime: runtime.clone(), cancel_linger: *cancel_linger },
            metrics: Metrics::new(),
            has_left,
            limits: Mutex::default(),
        });
        runtime.spawn(report_long_holds(Arc::downgrade(&connection), *long_hold));
        runtime.spawn(release_idle_limits(Arc::downgrade(&connection)));
        exit::register(&connection);
        Ok(connection)
    }

    /// For a forked child, which has none of this one's permits.
    pub fn start_again(self: &Arc<Self>) -> Arc<Self> {
        Self::start(self.settings.clone()).unwrap_or_else(|problem| {
            tracing::error!(%problem, "cannot start a thread after a fork; calls are refused");
            Arc::new(Self {
                settings: self.settings.clone(),
                link: None,
                // No call gets far enough to use them.
                timers: self.timers.clone(),
                metrics: Metrics::new(),
                has_left: watch::channel(true).1,
                limits: Mutex::new(Limits { shutting_down: true, ..Limits::default() }),
            })
        })
    }

    pub fn is_started(&self) -> bool {
        let mut limits = self.limits();
        let is_started = limits.has_started || !limits.by_name.values().any(|used| used.limit.is_starting());
        limits.has_started = is_started && !limits.by_name.is_empty() || limits.has_started;
        is_started && !limits.shutting_down
    }

    pub fn is_ready(&self) -> bool {
        let (limits, now) = (self.limits(), SystemClock.now());
        let admits = |source: &Source| source.check(now).is_ok() && source.check_links(now).is_ok();
        !limits.shutting_down && limits.by_name.values().all(|used| admits(&used.limit.state.source))
    }

    pub fn objection(&self) -> Option<String> {
        self.link.as_ref()?.objection()
    }

    pub fn metrics(&self) -> String {
        let (limits, links) = (self.all_limits(), self.links());
        let of_links = links.values().map(|(group, classes)| reading_of_link(group, classes));
        self.metrics.encode(limits.iter().map(|limit| limit.reading()).chain(of_links))
    }

    pub async fn shutdown(&self) {
        self.stop_admitting();
        let caps = self.caps_without_leases();
        while caps.iter().any(|cap| cap.semaphore.in_flight() > 0) {
            self.timers.sleep(DRAIN_POLL_INTERVAL).await;
        }
        // An error means that the thread is gone, so there is nothing to wait for.
        let _ = self.has_left.clone().wait_for(|has_left| *has_left).await;
    }

    /// Begins a shutdown.
    pub fn stop_admitting(&self) {
        self.limits().shutting_down = true;
        self.link.iter().for_each(Handle::shut_down);
        self.caps_without_leases().iter().for_each(|cap| cap.refuse_with(Some(Refusal::ShuttingDown)));
    }

    pub fn limit(&self, name: &str) -> Arc<Limit> {
        let mut limits = self.limits();
        if let Some(used) = limits.by_name.get_mut(name) {
            used.idle_checks = 0;
            return used.limit.clone();
        }
        let state = |source, label| HandleState {
            family: 0,
            process: Process::current(),
            limit: name.into(),
            source,
            metrics: self.metrics.for_class(label, ""),
            timers: self.timers.clone(),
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
        let source = match (&self.link, self.settings.caps.local.get(name)) {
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

    fn limits(&self) -> MutexGuard<'_, Limits> {
        self.limits.lock()
    }

    fn all_limits(&self) -> Vec<Arc<Limit>> {
        self.limits().by_name.values().map(|used| used.limit.clone()).collect()
    }

    fn caps_without_leases(&self) -> Vec<Arc<LocalCap>> {
        let cap = |limit: Arc<Limit>| match &limit.state.source {
            Source::Local(cap) => Some(cap.clone()),
            Source::Leased { .. } | Source::Invalid(_) => None,
        };
        self.all_limits().into_iter().filter_map(cap).collect()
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
        before.iter().filter(is_gone).for_each(|name| self.metrics.forget(name));
        *before = links.keys().cloned().collect();
        links
    }

    /// Gives up the limits that have had no handle and no call for [`IDLE_CHECKS`] of these in a row.
    fn check_for_idle_limits(&self) {
        let Some(link) = &self.link else { return };
        // Under this lock no handle can be made, and without a handle no call can begin or wait.
        self.limits().by_name.retain(|name, used| {
            let is_idle = Arc::strong_count(&used.limit) == 1 && !used.limit.has_calls();
            used.idle_checks = if is_idle { used.idle_checks + 1 } else { 0 };
            if used.idle_checks > IDLE_CHECKS {
                tracing::info!(limit = %name, "released a limit that is no longer used");
                link.remove_limit(name.clone());
                self.metrics.forget(name.as_str());
            }
            used.idle_checks <= IDLE_CHECKS
        });
    }
}

async fn release_idle_limits(connection: Weak<Connection>) {
    loop {
        tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
        let Some(connection) = connection.upgrade() else { return };
        connection.check_for_idle_limits();
    }
}

async fn report_long_holds(connection: Weak<Connection>, long_hold: Duration) {
    loop {
        tokio::time::sleep(long_hold).await;
        let Some(connection) = connection.upgrade() else { return };
        for limit in connection.all_limits() {
            for (class, permits) in limit.count_long_holds().into_iter().filter(|(_, permits)| *permits > 0) {
                let limit = &limit.state.limit;
                tracing::warn!(%limit, %class, permits, "permits have been held for over {long_hold:?}; are they leaked?");
                connection.metrics.for_class(limit, &class).long_holds.inc_by(permits);
            }
        }
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_limit_is_released_once_it_has_long_had_no_handle_and_no_permit() {
    let silent_server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let builder = crate::Client::builder().servers(silent_server.local_addr().unwrap().to_string());
    let client = builder.outage_cap("called", 1).build().unwrap();
    let (handle, call) = (client.bulkhead("handled"), client.bulkhead("called").acquire().await.unwrap());
    // Each limit's start-up ends by itself, and a call waits for that.
    assert!(handle.acquire().await.is_err());
    drop(client.bulkhead("mistyped"));
    let kept_after = |checks| {
        (0..checks).for_each(|_| client.connection().check_for_idle_limits());
        ["handled", "called", "mistyped"].map(|name| client.metrics().contains(name))
    };
    assert_eq!(kept_after(IDLE_CHECKS - 1), [true; 3]);
    assert_eq!(kept_after(2), [true, true, false]);
    drop((handle, call));
    assert!(!client.is_ready() && client.is_started());
    assert_eq!(kept_after(IDLE_CHECKS + 1), [false; 3]);
    assert!(client.is_ready() && client.bulkhead("called").acquire().await.is_ok());
}
