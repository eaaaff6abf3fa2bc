//! Takes a permit: at once, by borrowing, or from the queue.

use std::{
    future::poll_fn,
    mem::ManuallyDrop,
    pin::pin,
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use fleetcap_agent::{
    admission::{Admission, Source, Step, Tickets},
    clock::{Clock, SystemClock},
    pool::{self, LeaseGuard, LeaseStatus, PoolGroup},
};
use fleetcap_proto::Moment;

use crate::{Bulkhead, Permit, Reason, Refusal, handle::HandleState};

const LEASE_WAIT: Duration = Duration::from_secs(30);

impl Bulkhead {
    /// Waits up to 30 s for a valid lease on the limit and on each of its links, which need not have any permits. Calling it is optional.
    ///
    /// Cancelling it has no effect.
    pub async fn wait_for_lease(&self) -> Result<(), Refusal> {
        if let Some(pool) = self.state().source.pool() {
            tokio::select! {
                () = until_all_answered(&pool.group) => {}
                () = self.state().timers.sleep(LEASE_WAIT) => {}
            }
        }
        let (source, now) = (&self.state().source, SystemClock.now());
        source.check(now).map_err(|refusal| self.refusal(Reason::of(refusal)))?;
        source
            .check_links(now)
            .map_err(|(refusal, limit)| Refusal { limit, ..self.refusal(Reason::of(refusal)) })
    }

    /// Takes a permit that this pod already has. It never waits, but a miss asks the leader for one, so that a
    /// later try may succeed.
    #[inline(always)]
    pub fn try_acquire(&self) -> Result<Permit, Refusal> {
        match self.take_idle() {
            Some(permit) => Ok(permit),
            // A whole permit from that call would keep the usual case's in memory too, which adds a third to its time.
            None => {
                let (state, tickets) = self.try_slowly()?;
                Ok(Permit::new(state, tickets))
            }
        }
    }

    /// Takes a local permit, or else borrows one, or else waits in the queue if there is one.
    ///
    /// A process's first calls wait up to three seconds for its first lease. Cancelling it gives up the place in
    /// line, and loses no permit.
    pub async fn acquire(&self) -> Result<Permit, Refusal> {
        if let Some(permit) = self.take_idle() {
            return Ok(permit);
        }
        let (state, asked) = (self.state(), SystemClock.now());
        let tickets = self.admit(&state.source).await?;
        note_wait(state, &tickets, asked);
        Ok(Permit::new(state.for_permit(), tickets))
    }

    /// [`acquire`](Self::acquire) for code that has no async runtime. It blocks the thread.
    pub fn acquire_blocking(&self) -> Result<Permit, Refusal> {
        pollster::block_on(self.acquire())
    }

    /// [`Permit::wanted`], for a holder that does not have the permit itself. Internal to fleetcap.
    #[doc(hidden)]
    pub async fn permit_wanted(self) {
        self.state().source.until_wanted().await;
    }

    /// Drives an admission in real time, with this handle's waits and deadline.
    pub(crate) async fn admit(&self, source: &Source) -> Result<Tickets, Refusal> {
        let mut admission = Admission::new(source, self.waits, self.give_up_at(SystemClock.now()));
        let (mut timer, mut timer_is_for, mut span) = (pin!(None), None, None);
        let process = self.state().process;
        let outcome = poll_fn(|context| {
            // The place in line, and any permit that has come for it, are the parent's.
            if !process.is_current() {
                return Poll::Ready(Err(None));
            }
            loop {
                let now = SystemClock.now();
                let until = match admission.poll(now, context.waker()) {
                    Step::Admitted(tickets) => return Poll::Ready(Ok(tickets)),
                    Step::Refused(refusal) => return Poll::Ready(Err(Some(refusal))),
                    Step::WaitUntil(until) => until,
                };
                let new_span = || {
                    tracing::info_span!(
                        "fleetcap.wait",
                        limit = &*self.state().limit,
                        class = self.state().class()
                    )
                };
                let _entered = span.get_or_insert_with(new_span).enter();
                if timer_is_for.replace(until) != Some(until) {
                    timer.set(Some(self.state().timers.sleep(until.since(now))));
                }
                ready!(timer.as_mut().as_pin_mut().expect("it has been set").poll(context));
                timer_is_for = None;
            }
        });
        outcome.await.map_err(|refused| match refused {
            Some(refused) => self.refuse_at(refused),
            None => self.refuse(pool::Refusal::NoLease),
        })
    }

    /// The usual case: no deadline, and an idle permit.
    #[inline(always)]
    pub(crate) fn take_idle(&self) -> Option<Permit> {
        if self.deadline.is_some() {
            return None;
        }
        let state = self.state();
        // Code to drop them on a panic would keep them out of registers, which nearly doubles the time.
        let tickets = ManuallyDrop::new(state.source.take_idle(&SystemClock)?);
        if tickets.is_timed() {
            state.metrics.wait.observe(0.0);
        }
        let state = state.for_permit();
        Some(Permit::new(state, ManuallyDrop::into_inner(tickets)))
    }

    #[cold]
    fn try_slowly(&self) -> Result<(Arc<HandleState>, Tickets), Refusal> {
        let now = SystemClock.now();
        if now >= self.give_up_at(now) {
            return Err(self.refuse(pool::Refusal::Deadline));
        }
        let state = self.state();
        let tickets =
            state.source.try_acquire(self.waits.cost, now).map_err(|refused| self.refuse_at(refused))?;
        note_wait(state, &tickets, now);
        Ok((state.for_permit(), tickets))
    }

    /// The last moment at which a call would have enough of its deadline left.
    fn give_up_at(&self, now: Moment) -> Moment {
        self.time_left().map_or(Moment::NEVER, |left| now + left.saturating_sub(self.min_time_left))
    }
}

fn note_wait(state: &HandleState, tickets: &Tickets, asked: Moment) {
    if tickets.is_timed() {
        state.metrics.wait.observe(SystemClock.now().since(asked).as_secs_f64());
    }
}

async fn until_all_answered(group: &PoolGroup) {
    until_answered(&group.guard).await;
    for group in group.linked_groups() {
        until_answered(&group.guard).await;
    }
}

/// Completes once there is a lease, or a reason why there will be none.
async fn until_answered(guard: &LeaseGuard) {
    loop {
        let changed = guard.status_changed();
        if !matches!(guard.status(), LeaseStatus::Starting | LeaseStatus::NoLease) {
            return;
        }
        changed.await;
    }
}
