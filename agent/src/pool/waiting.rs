//! A pool's slow path: callers that find no idle permit, and wait, are refused or run without one.

use std::{sync::atomic::Ordering::Relaxed, task::Waker, time::Duration};

use fleetcap_proto::{Moment, timing::DEFAULT_BORROW_WAIT};

use super::{Basis, Permits, Pool, Refusal, Ticket, Turn, Waiter, Waits, observer::Shadow, queue::Kind};

impl Permits for Pool {
    fn take(&self, now: Moment, waits: Waits) -> Result<Ticket, Refusal> {
        match self.try_acquire(now, waits.cost) {
            Err(Refusal::Paused) => Err(Refusal::Full),
            Err(Refusal::NoLease) if self.group.is_in_outage(now) && self.paused_until(now).is_some() => {
                Err(Refusal::Full)
            }
            Err(refusal @ (Refusal::Full | Refusal::NoLease)) => {
                let may_queue = waits.queue_limit > 0 && self.group.is_in_outage(now);
                self.admit_without_permit(now, waits).ok_or(if may_queue { Refusal::Full } else { refusal })
            }
            outcome => outcome,
        }
    }

    fn wait(&self, now: Moment, waits: Waits) -> Result<Waiter, Refusal> {
        let generation = self.group.guard.loss.generation();
        let is_paused = self.paused_until(now).is_some();
        if is_paused && self.semaphore.allowed() > 0 {
            self.stop_for_pause();
        }
        let permits = self.group.costs.permits_for(waits.cost);
        let joined = self.semaphore.join(now, Kind::Caller, permits, waits.queue_limit, |queued| {
            if !((queued || is_paused) && self.group.is_in_outage(now)) {
                self.group.guard.check(now)?;
            }
            self.wait_until(now, waits, queued).inspect_err(|_| self.note_refusal(waits.cost))
        });
        match joined {
            Ok(_) => self.notify(),
            Err(Refusal::Full) => self.ask_unattended(now, waits.cost),
            Err(_) => {}
        }
        Ok(Waiter::new(joined?.0, now, waits, generation))
    }

    fn poll(&self, mut waiter: Waiter, now: Moment, waker: &Waker) -> Turn {
        let (guard, mut generation) = (&self.group.guard, waiter.generation);
        let taken = match self.semaphore.poll(&mut waiter.place, waker) {
            None => return Turn::Waiting(waiter),
            Some(Ok(taken)) => taken,
            Some(Err(refusal)) => {
                self.note_refusal(waiter.waits.cost);
                return Turn::Refused(refusal);
            }
        };
        // It may have joined the line before the pod knew that the limit counts cost.
        let is_paused = self.paused_until(now).is_some();
        if is_paused || taken.permits != self.group.costs.permits_for(waiter.waits.cost) {
            if is_paused {
                self.stop_for_pause();
            }
            self.release_all(taken);
            let waits = Waits { max_wait: waiter.until().since(now), ..waiter.waits };
            return self.wait(now, waits).map_or_else(Turn::Refused, |again| self.poll(again, now, waker));
        }
        // Any time may have passed since the permit was set aside, so the lease is checked only now.
        let lost = guard.loss.has_lost(generation, &now).then_some(Refusal::NoLease);
        if let Some(refusal) = guard.check(now).err().or(lost) {
            let in_outage = || self.in_outage(now, 0, || guard.loss.generation());
            let Some(present) = self.covered_since_outage(now).or_else(in_outage) else {
                self.release_all(taken);
                return Turn::Refused(refusal);
            };
            generation = present;
        }
        self.stats.note_wait(now.since(waiter.since));
        Turn::Served(Ticket { basis: taken.into(), generation, start: self.stats.note_slow_admission(now) })
    }

    /// Were it to leave at once, the first in line would often leave just as the leader sent it a permit.
    fn ask_once_more(&self, waiter: &mut Waiter, now: Moment) {
        let is_worth_asking = waiter.waits.borrow_wait.is_none() && !self.hints.is_quiet(now);
        let answer_wait = if is_worth_asking { self.group.answer_wait() } else { Duration::ZERO };
        // The first permit of a key or a class takes a commit, so until then a call has as long as a borrow.
        let is_first = !answer_wait.is_zero() && !self.name.is_default() && self.admitted() == 0;
        let answer_by = if is_first { waiter.since + DEFAULT_BORROW_WAIT } else { Moment::ZERO };
        let least = waiter.since + waiter.waits.least_in_queue();
        waiter.overdue_until = Some((now + answer_wait).max(least).max(answer_by));
        if now < waiter.until() {
            self.semaphore.end_wait(&waiter.place, answer_by);
            self.notify();
        }
    }

    fn leave(&self, waiter: Waiter) {
        match self.semaphore.leave(waiter.place) {
            Some(taken) => self.release_all(taken),
            None => self.note_refusal(waiter.waits.cost),
        }
        self.notify();
    }

    fn give_back(&self, ticket: Ticket) {
        self.stats.note_given_back();
        self.end_call(ticket.basis);
    }

    fn admit_without_permit(&self, now: Moment, waits: Waits) -> Option<Ticket> {
        self.admit_if_observing(now, waits)
            .or_else(|| self.admit_in_outage(now, self.group.costs.permits_for(waits.cost)))
    }
}

impl Pool {
    /// Asks for a permit on behalf of a caller that was refused and may try again, and says what to tell it.
    pub fn note_miss(&self, now: Moment, cost: u32) -> Refusal {
        self.note_refusal(cost);
        if self.paused_until(now).is_some() {
            return Refusal::Paused;
        }
        self.ask_unattended(now, cost);
        self.hints.shortage()
    }

    /// Fails for a caller that is not to wait at all.
    fn wait_until(&self, now: Moment, waits: Waits, queued: bool) -> Result<Moment, Refusal> {
        if self.paused_until(now).is_some_and(|until| !queued || now + waits.max_wait <= until) {
            return Err(Refusal::Paused);
        }
        self.check_cost(waits.cost)?;
        self.hints.check_worth_waiting(now, queued)?;
        match waits.longest(queued) {
            Duration::ZERO if !queued => Err(Refusal::Full),
            wait => Ok(now + wait),
        }
    }

    fn admit_if_observing(&self, now: Moment, waits: Waits) -> Option<Ticket> {
        let generation = self.group.guard.loss.generation();
        if self.group.guard.check(now).is_err() || !self.group.observing.try_begin_call() {
            return None;
        }
        // A call may well be over before a rate's permit comes, and would have spent that all the same.
        let kind = if self.group.guard.is_rate() { Kind::LastingShadow } else { Kind::Shadow };
        let permits = self.group.costs.permits_for(waits.cost);
        let joined = self.semaphore.join(now, kind, permits, waits.queue_limit, |queued| {
            self.wait_until(
                now,
                Waits { max_wait: waits.max_wait.max(waits.least_in_queue()), ..waits },
                queued,
            )
        });
        let shadow = joined.ok().map(|(place, until)| Shadow { place, until });
        self.observer.begin_call(shadow.as_ref());
        if shadow.is_some() {
            self.notify()
        } else {
            self.ask_unattended(now, waits.cost)
        }
        Some(Ticket {
            basis: Basis::Observed(shadow.filter(|_| kind == Kind::Shadow).map(Box::new)),
            generation,
            start: self.stats.note_slow_admission(now),
        })
    }

    /// Asks for the permits that such a call would lack, if it tried again.
    pub fn ask_ahead(&self, now: Moment, cost: u32) {
        if self.semaphore.idle() < self.group.costs.permits_for(cost) {
            self.ask_unattended(now, cost);
        }
    }

    fn ask_unattended(&self, now: Moment, cost: u32) {
        if !self.hints.is_quiet(now) && self.check_cost(cost).is_ok() {
            let permits = self.group.costs.permits_for(cost);
            if permits > 1 {
                self.costs.note_tried(permits);
            }
            let _ = self
                .unattended_misses
                .fetch_update(Relaxed, Relaxed, |sum| Some(sum.saturating_add(permits)));
            self.notify();
        }
    }

    fn note_refusal(&self, cost: u32) {
        self.stats.note_refusal();
        if self.group.costs.are_counted() {
            self.costs.note_refused(self.group.costs.permits_for(cost));
        }
    }
}
