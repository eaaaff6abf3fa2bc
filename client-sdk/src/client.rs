//! A process's connection to the control plane.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    time::Duration,
};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    link::{Handle, Link},
    pool::{Pool, Standing},
};
use fleetcap_proto::{
    Address, LimitName, Moment,
    bounds::{MAX_LEASES_PER_AGENT, MAX_POD_NAME_BYTES},
};
use tokio::{runtime, sync::watch, time::Sleep};

use crate::{
    Bulkhead, ConfigError,
    metrics::Metrics,
    source::{SharedSource, Source},
};

const DEFAULT_SERVER: &str = "127.0.0.1:7400";
const DEFAULT_CANCEL_LINGER: Duration = Duration::from_millis(100);

/// A process's connection to the control plane. Make one, and clone it.
///
/// It connects in the background and retries for ever, so an application starts even while the control plane is
/// down. When the last clone and the last [`Bulkhead`] are dropped, it shuts down in the background.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    link: Handle,
    runtime: runtime::Handle,
    cancel_linger: Duration,
    metrics: Metrics,
    sources: Mutex<Sources>,
    /// True once the link has shut down. The thread keeps its timers running until this is dropped.
    has_left: watch::Receiver<bool>,
}

#[derive(Default)]
struct Sources {
    by_limit: BTreeMap<LimitName, SharedSource>,
    shutting_down: bool,
}

/// Settings for a [`Client`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientBuilder {
    servers: Option<String>,
    name: Option<String>,
    cancel_linger: Option<Duration>,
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
        let limit = limit.as_ref();
        let mut sources = self.sources();
        let source =
            sources.by_limit.get(limit).cloned().unwrap_or_else(|| match limit.parse::<LimitName>() {
                _ if sources.shutting_down => self.refusing(limit, Standing::ShuttingDown),
                Err(problem) => {
                    tracing::error!(%problem, "not a limit's name; calls are refused");
                    self.refusing(limit, Standing::UnknownLimit)
                }
                Ok(_) if sources.by_limit.len() >= MAX_LEASES_PER_AGENT => {
                    tracing::error!(
                        limit,
                        "a client uses at most {MAX_LEASES_PER_AGENT} limits; calls are refused"
                    );
                    self.refusing(limit, Standing::NoLease)
                }
                Ok(name) => {
                    let (pool, metrics) =
                        (self.0.link.add_limit(name.clone()), self.0.metrics.for_limit(limit));
                    sources
                        .by_limit
                        .entry(name)
                        .or_insert(SharedSource::new(&Source { limit: limit.into(), pool, metrics }))
                        .clone()
                }
            });
        Bulkhead::new(self.clone(), source)
    }

    /// Whether every limit in use has a valid lease, with or without permits. Made for a `/readyz` handler.
    pub fn is_ready(&self) -> bool {
        let (sources, now) = (self.sources(), SystemClock.now());
        !sources.shutting_down && sources.by_limit.values().all(|source| source.pool.check_lease(now).is_ok())
    }

    /// The client's metrics in Prometheus's text format, to serve or to append to the application's own.
    pub fn metrics(&self) -> String {
        let sources: Vec<_> = self.sources().by_limit.values().cloned().collect();
        self.0.metrics.encode(sources.iter().map(|source| (&*source.limit, &*source.pool)))
    }

    /// Stops admitting calls, waits for those that are running, and hands every permit back.
    ///
    /// It waits for as long as any [`Permit`](crate::Permit) is held, so drop your own first. If the control plane
    /// cannot be reached, it gives up three seconds after that, and the leases expire instead.
    ///
    /// Cancelling it only stops the waiting.
    pub async fn shutdown(&self) {
        self.sources().shutting_down = true;
        self.0.link.shut_down();
        // An error means that the thread is gone, so there is nothing to wait for.
        let _ = self.0.has_left.clone().wait_for(|has_left| *has_left).await;
    }

    /// A timer on the client's own thread, so the caller needs no tokio runtime.
    pub(crate) fn sleep(&self, duration: Duration) -> Sleep {
        let _context = self.0.runtime.enter();
        tokio::time::sleep(duration)
    }

    /// Keeps a cancelled call's permit until the other side has had time to notice.
    pub(crate) fn linger(&self, permit: crate::Permit) {
        let linger = self.sleep(self.0.cancel_linger);
        self.0.runtime.spawn(async move {
            linger.await;
            drop(permit);
        });
    }

    fn refusing(&self, limit: &str, standing: Standing) -> SharedSource {
        let pool = Arc::new(Pool::new(|| ()));
        pool.set_standing(standing, Moment::ZERO);
        // One label for all of these, which come from no bounded set.
        SharedSource::new(&Source { limit: limit.into(), pool, metrics: self.0.metrics.for_limit("") })
    }

    fn sources(&self) -> MutexGuard<'_, Sources> {
        self.0.sources.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientBuilder {
    /// `HOST:PORT`, or several with commas between them. By default `FLEETCAP_SERVER`, or else `127.0.0.1:7400`.
    pub fn servers(mut self, servers: impl Into<String>) -> Self {
        self.servers = Some(servers.into());
        self
    }

    /// What operators see this pod called: up to 128 bytes, not necessarily unique. By default the host's name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// How long a cancelled call keeps its permit, so that the other side notices first. By default 100 ms.
    pub fn cancel_linger(mut self, linger: Duration) -> Self {
        self.cancel_linger = Some(linger);
        self
    }

    /// Starts the client's thread, and returns at once.
    pub fn build(self) -> Result<Client, ConfigError> {
        let from_env =
            || std::env::var_os("FLEETCAP_SERVER").map(|value| value.to_string_lossy().into_owned());
        let servers = self.servers.or_else(from_env).unwrap_or_else(|| DEFAULT_SERVER.into());
        let servers = Address::parse_list(&servers).map_err(|problem| error("servers", problem))?;
        let name = self.name.unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into_owned());
        if name.len() > MAX_POD_NAME_BYTES {
            return Err(error(
                "name",
                format!("it is {} bytes long; use at most {MAX_POD_NAME_BYTES}", name.len()),
            ));
        }
        let metrics = Metrics::new().map_err(|problem| error("metrics", problem))?;
        let cancel_linger = self.cancel_linger.unwrap_or(DEFAULT_CANCEL_LINGER);

        let (link, handle) = Link::new(servers, name, cancel_linger);
        let (runtime, has_left) = start_thread(link).map_err(|problem| error("thread", problem))?;
        let sources = Mutex::default();
        Ok(Client(Arc::new(Inner { link: handle, runtime, cancel_linger, metrics, sources, has_left })))
    }
}

/// The runtime is made and dropped on the new thread, because tokio forbids dropping one inside another.
fn start_thread(link: Link) -> std::io::Result<(runtime::Handle, watch::Receiver<bool>)> {
    let (report_left, has_left) = watch::channel(false);
    let (report_started, started) = mpsc::sync_channel(1);
    std::thread::Builder::new().name("fleetcap-link".into()).spawn(move || {
        match runtime::Builder::new_current_thread().enable_all().build() {
            Err(problem) => drop(report_started.send(Err(problem))),
            Ok(runtime) => runtime.block_on(async {
                let _ = report_started.send(Ok(runtime::Handle::current()));
                link.run().await;
                report_left.send_replace(true);
                report_left.closed().await;
            }),
        }
    })?;
    Ok((started.recv().map_err(std::io::Error::other)??, has_left))
}

fn error(setting: &str, problem: impl fmt::Display) -> ConfigError {
    ConfigError(format!("{setting}: {problem}"))
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
