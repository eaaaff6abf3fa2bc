//! A pod's handle on a limit.

use std::{
    fmt,
    future::{pending, poll_fn},
    pin::pin,
    task::{Context, Poll},
    time::Duration,
};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    pool::{self, Place, Pool, Standing, Ticket},
};
use fleetcap_proto::Moment;

use crate::{Abort, Client, Permit, Reason, Refusal, RunError, source::SharedSource};

const DEFAULT_BORROW_WAIT: Duration = Duration::from_millis(50);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const LEASE_WAIT: Duration = Duration::from_secs(30);

/// A pod's handle on a limit. It is cheap to clone.
///
/// Each handle has its own waits and timeout, and all of a client's handles on one limit share its permits.
/// Callers that wait are served in the order in which they came.
#[derive(Clone)]
pub struct Bulkhead {
    client: Client,
    source: SharedSource,
    borrow_wait: Duration,
    queue_limit: usize,
    max_wait: Duration,
    timeout: Option<Duration>,
}

impl Bulkhead {
    pub(crate) fn new(client: Client, source: SharedSource) -> Self {
        let timeout = Some(DEFAULT_TIMEOUT);
        Self {
            client,
            source,
            borrow_wait: DEFAULT_BORROW_WAIT,
            queue_limit: 0,
            max_wait: Duration::ZERO,
            timeout,
        }
    }

    /// How long a call with no local permit waits for the leader to find one. By default 50 ms.
    #[must_use]
    pub fn with_borrow_wait(self, borrow_wait: Duration) -> Self {
        Self { borrow_wait, ..self }
    }

    /// Lets a call wait up to `max_wait` when the limit is full, unless `queue_limit` calls are already queued
    /// for it in this pod. By default there is no queue.
    #[must_use]
    pub fn with_queue(self, queue_limit: usize, max_wait: Duration) -> Self {
        Self { queue_limit, max_wait, ..self }
    }

    /// How long [`run`](Self::run) lets a call take. By default 60 s.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Lets a call made by [`run`](Self::run) keep its permit for as long as it likes.
    #[must_use]
    pub fn without_timeout(self) -> Self {
        Self { timeout: None, ..self }
    }

    /// Waits up to 30 s for a valid lease, which need not have any permits. Calling it is optional.
    ///
    /// Cancelling it has no effect.
    pub async fn wait_for_lease(&self) -> Result<(), Refusal> {
        let settled = |pool: &Pool| !matches!(pool.standing(), Standing::Starting | Standing::NoLease);
        tokio::select! {
            () = self.until(settled) => {}
            () = self.client.sleep(LEASE_WAIT) => {}
        }
        self.source.pool.check_lease(SystemClock.now()).map_err(|refusal| self.refusal(Reason::of(refusal)))
    }

    /// Takes a permit that this pod already has. It never waits, but a miss asks the leader for one, so that a
    /// later try may succeed.
    #[inline]
    pub fn try_acquire(&self) -> Result<Permit, Refusal> {
        self.acquire_locally().map_err(|refusal| {
            if refusal == pool::Refusal::Full {
                self.source.pool.note_miss(SystemClock.now());
            }
            self.refuse(Reason::of(refusal))
        })
    }

    /// Takes a local permit, or else borrows one, or else waits in the queue if there is one.
    ///
    /// A process's first calls wait up to three seconds for its first lease. Cancelling it gives up the place in
    /// line, and loses no permit.
    pub async fn acquire(&self) -> Result<Permit, Refusal> {
        if let Ok(permit) = self.acquire_locally() {
            return Ok(permit);
        }
        let began = SystemClock.now();
        let ticket = self.wait_for_ticket().await.map_err(|reason| self.refuse(reason))?;
        Ok(self.permit(ticket, || SystemClock.now().since(began)))
    }

    /// Makes a call under a permit, and cancels it if it times out or the lease is lost.
    ///
    /// Whatever the call returns, its own errors too, is in `Ok`. Cancelling `run` cancels the call. A call that
    /// is cancelled, or panics, keeps its permit for the client's `cancel_linger`.
    ///
    /// ```no_run
    /// # use fleetcap_sdk::{Bulkhead, RunError};
    /// # async fn score() -> std::io::Result<u32> { Ok(0) }
    /// # async fn example(fraud: Bulkhead) {
    /// match fraud.run(score).await {
    ///     Ok(Ok(score)) => println!("scored {score}"),
    ///     Ok(Err(error)) => println!("the vendor failed: {error}"),
    ///     Err(RunError::Refused(refusal)) => println!("never called: {}", refusal.reason()),
    ///     Err(RunError::Aborted(abort)) => println!("{abort}"),
    /// }
    /// # }
    /// ```
    pub async fn run<F: Future>(&self, call: impl FnOnce() -> F) -> Result<F::Output, RunError> {
        let mut running = Running { client: &self.client, permit: None };
        let permit = running.permit.insert(self.acquire().await?);
        let output = self.supervise(permit, call).await?;
        running.permit = None;
        Ok(output)
    }

    async fn supervise<F: Future>(
        &self,
        permit: &Permit,
        call: impl FnOnce() -> F,
    ) -> Result<F::Output, RunError> {
        if permit.is_lost() {
            return Err(self.refuse(Reason::NoLease).into());
        }
        let timed_out = async {
            match self.timeout {
                Some(timeout) => self.client.sleep(timeout).await,
                None => pending().await,
            }
        };
        let mut call = pin!(call());
        // After a pause this task can run before the link does, and the call must not get another turn.
        let guarded = poll_fn(|context| match permit.is_lost() {
            true => Poll::Ready(Err(Abort::LeaseLost)),
            false => call.as_mut().poll(context).map(Ok),
        });
        Ok(tokio::select! {
            biased;
            outcome = guarded => outcome,
            () = permit.lost() => Err(Abort::LeaseLost),
            () = timed_out => Err(Abort::TimedOut),
        }?)
    }

    #[inline]
    fn acquire_locally(&self) -> Result<Permit, pool::Refusal> {
        Ok(self.permit(self.source.pool.try_acquire(&SystemClock)?, || Duration::ZERO))
    }

    async fn wait_for_ticket(&self) -> Result<Ticket, Reason> {
        let pool = &*self.source.pool;
        if pool.standing() == Standing::Starting {
            self.until(|pool| pool.standing() != Standing::Starting).await;
        }
        // The lease may have come since the first try, and a pool that is keeping quiet would not look.
        if let Ok(ticket) = pool.try_acquire(&SystemClock) {
            return Ok(ticket);
        }
        let full = if self.queue_limit > 0 { Reason::QueueFull } else { Reason::Full };
        let reason = |refusal| if refusal == pool::Refusal::Full { full } else { Reason::of(refusal) };
        let place = pool.wait(SystemClock.now(), self.queue_limit).map_err(reason)?;
        let (patience, too_late) = match place.is_queued() {
            true => (self.max_wait.max(self.borrow_wait), Reason::WaitTimeout),
            false => (self.borrow_wait, full),
        };
        let mut waiting = Waiting { pool, place: Some(place) };
        tokio::select! {
            biased;
            outcome = poll_fn(|context| waiting.poll(SystemClock.now(), context)) => outcome.map_err(reason),
            () = self.client.sleep(patience) => Err(too_late),
        }
    }

    async fn until(&self, condition: impl Fn(&Pool) -> bool) {
        loop {
            let changed = self.source.pool.changed();
            if condition(&self.source.pool) {
                return;
            }
            changed.await;
        }
    }

    #[inline]
    fn permit(&self, ticket: Ticket, waited: impl FnOnce() -> Duration) -> Permit {
        if ticket.is_timed() {
            self.source.metrics.wait.observe(waited().as_secs_f64());
        }
        Permit::new(self.source.for_this_thread(), ticket)
    }

    fn refuse(&self, reason: Reason) -> Refusal {
        self.source.metrics.rejected[reason as usize].inc();
        self.refusal(reason)
    }

    fn refusal(&self, reason: Reason) -> Refusal {
        Refusal { limit: self.source.limit.clone(), reason }
    }
}

/// Gives up a place in line if the caller goes away.
struct Waiting<'a> {
    pool: &'a Pool,
    place: Option<Place>,
}

impl Waiting<'_> {
    fn poll(&mut self, now: Moment, context: &Context) -> Poll<Result<Ticket, pool::Refusal>> {
        let outcome = self
            .place
            .as_ref()
            .map_or(Poll::Pending, |place| self.pool.poll_place(place, now, context.waker()));
        self.place.take_if(|_| outcome.is_ready());
        outcome
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(place) = &self.place {
            self.pool.leave(place);
        }
    }
}

/// Makes the permit linger if the call ends in any way but by returning.
struct Running<'a> {
    client: &'a Client,
    permit: Option<Permit>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if let Some(permit) = self.permit.take() {
            self.client.linger(permit);
        }
    }
}

impl fmt::Debug for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bulkhead").field("limit", &self.source.limit).finish_non_exhaustive()
    }
}
