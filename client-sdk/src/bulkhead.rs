//! A pod's handle on a limit, and its settings.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use fleetcap_agent::pool::Patience;
use fleetcap_proto::{BadName, SlotName};

use crate::{Client, Reason, Refusal, limit::Limit, source::SharedSource};

const DEFAULT_BORROW_WAIT: Duration = Duration::from_millis(50);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// A pod's handle on a limit. It is cheap to clone.
///
/// Each handle has its own waits and timeout, and all of a client's handles on one limit share its permits. To
/// change a setting for one call, change it on a clone:
///
/// ```
/// # use std::time::Duration;
/// # async fn example(fraud: fleetcap_sdk::Bulkhead) -> Result<(), fleetcap_sdk::Refusal> {
/// let web = fraud.with_queue(25, Duration::from_secs(5));
/// let permit = web.clone().with_key("tenant-7").with_max_wait(Duration::from_millis(200)).acquire().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Bulkhead {
    client: Client,
    pub(crate) limit: Arc<Limit>,
    pub(crate) source: SharedSource,
    pub(crate) patience: Patience,
    pub(crate) timeout: Option<Duration>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) min_time_left: Duration,
}

impl Bulkhead {
    pub(crate) fn new(client: Client, limit: Arc<Limit>) -> Self {
        Self {
            client,
            source: limit.source.clone(),
            limit,
            patience: Patience { borrow_wait: DEFAULT_BORROW_WAIT, ..Patience::default() },
            timeout: Some(DEFAULT_TIMEOUT),
            deadline: None,
            min_time_left: Duration::ZERO,
        }
    }

    /// Makes calls in one of the limit's classes, or in none if the name is empty.
    ///
    /// If the limit has no such class, they are refused with [`UnknownClass`](Reason::UnknownClass).
    #[must_use]
    pub fn with_class(self, class: impl AsRef<str>) -> Self {
        let name = SlotName::new(class.as_ref(), &self.source.pool.name().key);
        self.with_slot(name)
    }

    /// Makes calls for one tenant, or for none if the key is empty. A key is any text of up to 256 bytes.
    ///
    /// This looks the key up under a lock. Calls through the handle that it returns take none, so keep the handle
    /// of a busy key.
    #[must_use]
    pub fn with_key(self, key: impl AsRef<str>) -> Self {
        let name = SlotName::new(&self.source.pool.name().class, key.as_ref());
        self.with_slot(name)
    }

    /// How long a call with no local permit waits for the leader to find one. By default 50 ms.
    #[must_use]
    pub fn with_borrow_wait(self, borrow_wait: Duration) -> Self {
        Self { patience: Patience { borrow_wait, ..self.patience }, ..self }
    }

    /// Lets a call wait up to `max_wait` when the limit is full, unless `queue_limit` calls of its class and key
    /// are already queued in this pod. They are served in the order in which they came. By default there is no queue.
    #[must_use]
    pub fn with_queue(self, queue_limit: usize, max_wait: Duration) -> Self {
        Self { patience: Patience { queue_limit, max_wait, ..self.patience }, ..self }
    }

    /// Changes only how long a call waits in the queue. Zero means that it does not join it.
    #[must_use]
    pub fn with_max_wait(self, max_wait: Duration) -> Self {
        Self { patience: Patience { max_wait, ..self.patience }, ..self }
    }

    /// How long a call may take once it has its permit. By default 60 s.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Lets a call keep its permit for as long as it likes.
    #[must_use]
    pub fn without_timeout(self) -> Self {
        Self { timeout: None, ..self }
    }

    /// When the caller stops wanting an answer. A call neither waits nor runs past it.
    #[must_use]
    pub fn with_deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Refuses a call with [`Deadline`](Reason::Deadline) once no more than this is left of its deadline. Set it
    /// to about the shortest time that a call can take. By default zero.
    #[must_use]
    pub fn with_min_time_left(self, min_time_left: Duration) -> Self {
        Self { min_time_left, ..self }
    }

    pub(crate) fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// How long a call that starts now may run.
    pub(crate) fn time_to_run(&self) -> Option<Duration> {
        self.timeout.into_iter().chain(self.time_left()).min()
    }

    /// Counts it too.
    pub(crate) fn refuse(&self, reason: Reason) -> Refusal {
        let refusal = self.refusal(reason);
        self.source.metrics.rejected[refusal.reason as usize].inc();
        refusal
    }

    pub(crate) fn refusal(&self, reason: Reason) -> Refusal {
        Refusal {
            limit: self.limit.gate().limit().clone(),
            reason: self.limit.forced_reason().unwrap_or(reason),
        }
    }

    fn with_slot(self, name: Result<SlotName, BadName>) -> Self {
        let reason = match name {
            Ok(_) if self.limit.is_local => return self,
            Ok(name) => match self.limit.source_for(&name, &self.client.parts().metrics) {
                Some(source) => return Self { source, ..self },
                None => Reason::UnknownClass,
            },
            Err(BadName::KeyTooLong(_)) => Reason::InvalidKey,
            Err(_) => Reason::UnknownClass,
        };
        let limit = Limit::refusing(self.limit.gate().limit(), reason, &self.source);
        Self { source: limit.source.clone(), limit, ..self }
    }
}

impl fmt::Debug for Bulkhead {
    /// The key is left out, since it may be a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, class) = (self.limit.gate().limit(), &self.source.pool.name().class);
        f.debug_struct("Bulkhead").field("limit", limit).field("class", class).finish_non_exhaustive()
    }
}
