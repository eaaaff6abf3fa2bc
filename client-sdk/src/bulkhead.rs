//! A pod's handle on a limit, and its settings.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use fleetcap_agent::{
    admission::Refused,
    clock::{Clock, SystemClock},
    pool::{self, Waits},
};
use fleetcap_fork::PerProcess;
use fleetcap_proto::{BadName, Moment, SlotName, v1};

use crate::{Cap, Client, Outcome, Reason, Refusal, handle::SharedState, limit::Limit, slot::Slot};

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
    slot: Arc<PerProcess<Slot>>,
    pub(crate) waits: Waits,
    pub(crate) timeout: Option<Duration>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) min_time_left: Duration,
}

impl Bulkhead {
    pub(crate) fn new(client: Client, limit: Arc<Limit>) -> Self {
        Self {
            client,
            slot: Arc::new(PerProcess::new(Slot::of(limit))),
            waits: Waits::default(),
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
        let name =
            SlotName::new(class.as_ref(), self.state().source.pool().map_or("", |pool| &pool.name.key));
        self.with_slot(name)
    }

    /// Makes calls for one tenant, or for none if the key is empty. A key is any text of up to 256 bytes.
    ///
    /// This looks the key up under a lock. Calls through the handle that it returns take none, so keep the handle
    /// of a busy key.
    #[must_use]
    pub fn with_key(self, key: impl AsRef<str>) -> Self {
        let name = SlotName::new(self.state().class(), key.as_ref());
        self.with_slot(name)
    }

    /// What each call costs, such as its tokens. By default 1, and 0 counts as 1.
    ///
    /// A call takes that many permits of each of its limits that has `counts: cost`, and one of any other. If the cost
    /// is an estimate, [`Permit::settle`](crate::Permit::settle) can correct it.
    #[must_use]
    pub fn with_cost(self, cost: u32) -> Self {
        Self { waits: Waits { cost, ..self.waits }, ..self }
    }

    /// How long a call with no local permit waits for the leader's answer, before it is refused with
    /// [`NoAnswer`](Reason::NoAnswer). By default one second. With zero, a call only
    /// [tries](Self::try_acquire).
    #[must_use]
    pub fn with_borrow_wait(self, borrow_wait: Duration) -> Self {
        Self { waits: Waits { borrow_wait: Some(borrow_wait), ..self.waits }, ..self }
    }

    /// Lets a call wait up to `max_wait` when the limit is full, unless `queue_limit` calls of its class and key
    /// are already queued in this pod. They are served in the order in which they came. By default there is no queue.
    #[must_use]
    pub fn with_queue(self, queue_limit: usize, max_wait: Duration) -> Self {
        Self { waits: Waits { queue_limit, max_wait, ..self.waits }, ..self }
    }

    /// Changes only how long a call waits in the queue. Zero means that it does not join it.
    #[must_use]
    pub fn with_max_wait(self, max_wait: Duration) -> Self {
        Self { waits: Waits { max_wait, ..self.waits }, ..self }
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

    /// [`Permit::record`](crate::Permit::record), for a holder that does not have the permit itself. Internal to fleetcap.
    #[doc(hidden)]
    pub fn record(&self, began: Instant, outcome: Outcome) {
        outcome.mishap().inspect(|mishap| self.state().record(SystemClock.now() - began.elapsed(), *mishap));
    }

    pub(crate) fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// How long a call that starts now may run.
    pub(crate) fn time_to_run(&self) -> Option<Duration> {
        self.timeout.into_iter().chain(self.time_left()).min()
    }

    /// Refuses a call that may have met a cap, here or on a link.
    pub(crate) fn refuse_at(&self, Refused { refusal, by, cap }: Refused) -> Refusal {
        let (refusal, now) = (self.refusal(Reason::of(refusal)), SystemClock.now());
        let (reason, pool) = (refusal.reason, by.pool());
        let cap = Cap::of(cap).filter(|_| reason.is_for_want_of_room());
        let retry_at = match reason {
            Reason::Paused => by.paused_until(now).or(Some(now)),
            _ if cap.is_none_or(|cap| cap == Cap::Pod) => None,
            _ => by.room_at(now).or((reason == Reason::RateExceeded).then_some(now)),
        };
        self.state().metrics.rejected[reason as usize].inc();
        Refusal {
            limit: pool.map_or(refusal.limit, |pool| pool.group.limit.clone()),
            reason,
            cap,
            retry_after: retry_at.map(|at| at.since(now)),
            max_cost: pool.and_then(|pool| pool.max_cost()),
        }
    }

    /// Counts it too.
    pub(crate) fn refuse(&self, refusal: pool::Refusal) -> Refusal {
        self.refuse_at(Refused { refusal, by: self.state().source.clone(), cap: v1::Cap::Unspecified })
    }

    pub(crate) fn refusal(&self, reason: Reason) -> Refusal {
        // With no lease to come and go, a reason for refusing every call comes before any other.
        let fixed = self
            .state()
            .source
            .pool()
            .is_none()
            .then(|| self.state().source.check(Moment::ZERO).err())
            .flatten();
        let reason = fixed.map_or(reason, Reason::of);
        Refusal { limit: self.state().limit.clone(), reason, cap: None, retry_after: None, max_cost: None }
    }

    /// A handle that refuses every call.
    pub(crate) fn invalid(self, refusal: pool::Refusal) -> Self {
        Self { slot: Arc::new(PerProcess::new(self.slot().refusing(refusal))), ..self }
    }

    /// This process's. A call must look it up once, so that its permit stays with one pool across a fork.
    #[inline(always)]
    pub(crate) fn state(&self) -> &SharedState {
        &self.slot().state
    }

    #[inline(always)]
    fn slot(&self) -> &Slot {
        self.slot.get(|inherited| inherited.same_on(self.client.connection()))
    }

    fn with_slot(self, name: Result<SlotName, BadName>) -> Self {
        let slot = match name {
            Ok(name) => self.slot().named(&name, self.client.connection()),
            Err(BadName::KeyTooLong(_)) => self.slot().refusing(pool::Refusal::InvalidKey),
            Err(_) => self.slot().refusing(pool::Refusal::UnknownClass),
        };
        Self { slot: Arc::new(PerProcess::new(slot)), ..self }
    }
}

impl fmt::Debug for Bulkhead {
    /// The key is left out, since it may be a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, class) = (&self.state().limit, self.state().class());
        f.debug_struct("Bulkhead").field("limit", limit).field("class", &class).finish_non_exhaustive()
    }
}
