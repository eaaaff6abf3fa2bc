//! Takes a permit: at once, by borrowing, or from the queue.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll},
    time::Duration,
};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    pool::{self, Patience, Place, Pool, Standing, Ticket},
};
use fleetcap_proto::Moment;
use tracing::Instrument;

use crate::{Bulkhead, Permit, Reason, Refusal, permit::Seat};

const LEASE_WAIT: Duration = Duration::from_secs(30);

impl Bulkhead {
    /// Waits up to 30 s for a valid lease, which need not have any permits. Calling it is optional.
    ///
    /// Cancelling it has no effect.
    pub async fn wait_for_lease(&self) -> Result<(), Refusal> {
        tokio::select! {
            () = self.until(|standing| !matches!(standing, Standing::Starting | Standing::NoLease)) => {}
            () = self.source.timers.sleep(LEASE_WAIT) => {}
        }
        self.limit.gate().check_lease(SystemClock.now()).map_err(|refusal| self.refusal(Reason::of(refusal)))
    }

    /// Takes a permit that this pod already has. It never waits, but a miss asks the leader for one, so that a
    /// later try may succeed.
    #[inline]
    pub fn try_acquire(&self) -> Result<Permit, Refusal> {
        self.acquire_unhindered()
            .map_or_else(|| self.try_acquire_slowly().map_err(|reason| self.refuse(reason)), Ok)
    }

    /// Takes a local permit, or else borrows one, or else waits in the queue if there is one.
    ///
    /// A process's first calls wait up to three seconds for its first lease. Cancelling it gives up the place in
    /// line, and loses no permit.
    pub async fn acquire(&self) -> Result<Permit, Refusal> {
        if let Some(permit) = self.acquire_unhindered() {
            return Ok(permit);
        }
        let outcome = match self.time_to_spare() {
            Some(Duration::ZERO) => Err(Reason::Deadline),
            time_to_spare => tokio::select! {
                biased;
                outcome = self.wait_for_permit() => outcome,
                () = self.source.timers.sleep_if(time_to_spare) => Err(Reason::Deadline),
            },
        };
        outcome.map_err(|reason| self.refuse(reason))
    }

    /// [`acquire`](Self::acquire) for code that has no async runtime. It blocks the thread.
    pub fn acquire_blocking(&self) -> Result<Permit, Refusal> {
        pollster::block_on(self.acquire())
    }

    /// The usual case: no deadline, no local cap, and an idle permit.
    #[inline]
    fn acquire_unhindered(&self) -> Option<Permit> {
        let source = self.source.for_this_thread();
        if self.deadline.is_some() || source.local_cap.is_some() {
            return None;
        }
        let ticket = source.pool.try_acquire(&SystemClock).ok()?;
        if ticket.is_timed() {
            source.metrics.wait.observe(0.0);
        }
        Some(Permit::new(source.clone(), ticket))
    }

    fn try_acquire_slowly(&self) -> Result<Permit, Reason> {
        if self.time_to_spare() == Some(Duration::ZERO) {
            return Err(Reason::Deadline);
        }
        let take_seat = |pool: &std::sync::Arc<Pool>| {
            Ok(Seat { ticket: pool.try_acquire(&SystemClock)?, pool: pool.clone() })
        };
        let seat = self.source.local_cap.as_ref().map(take_seat).transpose().map_err(Reason::of)?;
        let (pool, now) = (&self.source.pool, SystemClock.now());
        let ticket =
            take_at_once(pool, now, Patience::default())?.ok_or_else(|| Reason::of(pool.note_miss(now)))?;
        Ok(self.permit(ticket, seat, now))
    }

    async fn wait_for_permit(&self) -> Result<Permit, Reason> {
        let asked = SystemClock.now();
        self.until(|standing| standing != Standing::Starting).await;
        let began = SystemClock.now();
        let mut seat = self.wait_for_seat(began).await?;
        let mut waiting = pin!(self.wait_in(&self.source.pool, began, !self.limit.is_local));
        // A call that waits for its own class or key must not keep the others from the local cap.
        let ticket = tokio::select! {
            biased;
            outcome = &mut waiting => outcome,
            () = self.source.timers.sleep(self.patience.borrow_wait), if seat.is_some() => {
                seat = None;
                waiting.await
            }
        }?;
        let mut permit = self.permit(ticket, seat, asked);
        if self.source.local_cap.is_some() && permit.seat.is_none() {
            permit.seat = self.wait_for_seat(began).await?;
            self.limit.gate().check_lease(SystemClock.now()).map_err(Reason::of)?;
        }
        Ok(permit)
    }

    async fn wait_for_seat(&self, began: Moment) -> Result<Option<Seat>, Reason> {
        let Some(pool) = &self.source.local_cap else { return Ok(None) };
        Ok(Some(Seat { ticket: self.wait_in(pool, began, false).await?, pool: pool.clone() }))
    }

    /// The queue's wait is counted from `began`.
    pub(crate) async fn wait_in(
        &self,
        pool: &Pool,
        began: Moment,
        can_borrow: bool,
    ) -> Result<Ticket, Reason> {
        let now = SystemClock.now();
        let queue_limit = if self.patience.max_wait.is_zero() { 0 } else { self.patience.queue_limit };
        let patience = Patience {
            borrow_wait: if can_borrow { self.patience.borrow_wait } else { Duration::ZERO },
            queue_limit,
            max_wait: self.patience.max_wait.saturating_sub(now.since(began)),
        };
        if let Some(ticket) = take_at_once(pool, now, patience)? {
            return Ok(ticket);
        }
        let full = if queue_limit > 0 { Reason::QueueFull } else { Reason::Full };
        let reason = |refusal| if refusal == pool::Refusal::Full { full } else { Reason::of(refusal) };
        let in_line = async {
            let place = pool.wait(now, patience).map_err(reason)?;
            let (wait, too_late) = (place.wait, if place.queued { Reason::WaitTimeout } else { full });
            let mut waiting = Waiting { pool, place: Some(place) };
            tokio::select! {
                biased;
                outcome = poll_fn(|context| waiting.poll(context)) => outcome.map_err(reason),
                () = self.source.timers.sleep(wait) => Err(too_late),
            }
        };
        let span =
            tracing::info_span!("fleetcap.wait", limit = &**pool.gate().limit(), class = &*pool.name().class);
        // The limit may have begun to observe meanwhile.
        let observed =
            |now| pool.gate().check_lease(now).ok().and_then(|()| pool.admit_if_observing(now, patience));
        in_line.instrument(span).await.or_else(|reason| observed(SystemClock.now()).ok_or(reason))
    }

    /// How long a call may still wait and have enough of its deadline left.
    pub(crate) fn time_to_spare(&self) -> Option<Duration> {
        self.time_left().map(|left| left.saturating_sub(self.min_time_left))
    }

    async fn until(&self, condition: impl Fn(Standing) -> bool) {
        let gate = self.limit.gate();
        while !condition(gate.standing()) {
            let changed = gate.changed();
            if !condition(gate.standing()) {
                changed.await;
            }
        }
    }

    fn permit(&self, ticket: Ticket, seat: Option<Seat>, asked: Moment) -> Permit {
        if ticket.is_timed() {
            self.source.metrics.wait.observe(SystemClock.now().since(asked).as_secs_f64());
        }
        let mut permit = Permit::new(self.source.for_this_thread().clone(), ticket);
        permit.seat = seat;
        permit
    }
}

/// `None` if the pool is full.
fn take_at_once(pool: &Pool, now: Moment, patience: Patience) -> Result<Option<Ticket>, Reason> {
    match pool.try_acquire(&SystemClock) {
        Err(pool::Refusal::Full) => Ok(pool.admit_if_observing(now, patience)),
        outcome => outcome.map(Some).map_err(Reason::of),
    }
}

/// Gives up a place in line if the caller goes away.
struct Waiting<'a> {
    pool: &'a Pool,
    place: Option<Place>,
}

impl Waiting<'_> {
    fn poll(&mut self, context: &Context) -> Poll<Result<Ticket, pool::Refusal>> {
        let Some(place) = &self.place else { return Poll::Pending };
        let outcome = self.pool.poll_place(place, SystemClock.now(), context.waker());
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
