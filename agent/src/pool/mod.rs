//! The permits of one slot in one pod: a semaphore behind a lease.
//!
//! The semaphore knows only how many calls are *allowed*. What the lease holds beyond that, and has yet to give back,
//! is the protocol's business, and the pool notifies the protocol when there is some to do.

mod ages;
mod group;
mod guard;
mod hints;
mod listeners;
mod local_cap;
mod loss;
mod observer;
mod outage;
mod outcomes;
mod pauses;
mod queue;
mod refusal;
mod semaphore;
mod spending;
mod stats;
mod ticket;
mod word;

use std::{
    sync::{Arc, Weak, atomic::Ordering::*},
    task::Waker,
    time::Duration,
};

use fleetcap_proto::{Moment, SlotName, timing::DEFAULT_BORROW_WAIT};

pub use group::PoolGroup;
pub use guard::{LeaseGuard, LeaseStatus};
pub use hints::Hints;
pub use listeners::Listeners;
pub use local_cap::LocalCap;
use loss::Generation;
pub use loss::{CallId, LossSignal};
pub use observer::ObserveSwitch;
use observer::{Observer, Shadow};
pub use outage::OutageCap;
pub use outcomes::{Mishap, Signals};
use pauses::PauseCheck;
pub use pauses::{PauseScope, Pauses};
use queue::Kind;
pub use queue::Waiting;
pub use refusal::Refusal;
pub(crate) use semaphore::Held;
pub use semaphore::Semaphore;
pub use spending::{Spending, SpentPermit, TooLate};
pub(crate) use stats::Start;
use stats::Stats;
pub use stats::{Totals, Usage};
pub(crate) use ticket::Basis;
use ticket::MIN_ANSWER_WAIT;
pub use ticket::{Permits, Ticket, Turn, Waiter, Waits};

use crate::{
    clock::Clock,
    sync::{AtomicBool, AtomicU32},
};

pub struct Pool {
    pub semaphore: Semaphore,
    pub group: Arc<PoolGroup>,
    pub name: SlotName,
    pub hints: Hints,
    pub listeners: Listeners,
    pub spending: Spending,
    stats: Stats,
    observer: Observer,
    pause_check: PauseCheck,
    /// The lease's permits.
    permits: AtomicU32,
    /// Misses by callers that did not stay to wait.
    unattended_misses: AtomicU32,
    notified: AtomicBool,
    this: Weak<Self>,
}

impl Pool {
    fn new(group: Arc<PoolGroup>, name: SlotName) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            semaphore: Semaphore::new(),
            group,
            name,
            hints: Hints::new(),
            listeners: Listeners::default(),
            spending: Spending::new(),
            stats: Stats::default(),
            observer: Observer::new(),
            pause_check: PauseCheck::default(),
            permits: AtomicU32::new(0),
            unattended_misses: AtomicU32::new(0),
            notified: AtomicBool::new(false),
            this: this.clone(),
        })
    }

    /// Begins a call on an idle permit: a deadline check and a compare-and-swap.
    #[inline(always)]
    pub fn try_begin(&self, clock: &impl Clock) -> Option<Ticket> {
        let guard = &self.group.guard;
        // Read first, so that a ticket taken while its lease is ending is born lost.
        let generation = guard.loss.generation();
        // The caller reads the clock itself: after a pause it may run before any timer does.
        let soon = clock.now_at_most();
        let is_plain = guard.admits_plainly_at(soon);
        if !is_plain && !guard.admits_at(soon) {
            guard.check(clock.now()).ok()?;
        }
        // Both kinds of limit share this path. A ticket that a call returned would have to pass through memory.
        let ticket = self.take_idle(generation, soon, clock).ok()?;
        Some(if is_plain { ticket } else { self.begin(ticket) })
    }

    /// Takes an idle permit, which can still be given back.
    pub fn try_acquire(&self, clock: &impl Clock) -> Result<Ticket, Refusal> {
        let generation = self.group.guard.loss.generation();
        let now = clock.now();
        self.group.guard.check(now)?;
        self.take_idle(generation, now, &now)
    }

    #[inline(always)]
    fn take_idle(&self, generation: Generation, soon: Moment, clock: &impl Clock) -> Result<Ticket, Refusal> {
        if self.group.pauses.may_apply(&self.pause_check) && self.paused_until(clock.now()).is_some() {
            return Err(Refusal::Paused);
        }
        let basis = Basis::Permit(self.semaphore.try_acquire().ok_or(Refusal::Full)?);
        Ok(Ticket { basis, generation, start: self.stats.start(soon, clock) })
    }

    /// Returns how long the call took, if it was timed.
    pub fn release(&self, ticket: Ticket, clock: &impl Clock) -> Option<Duration> {
        self.release_parts(ticket.basis, ticket.start, clock)
    }

    #[inline]
    pub(crate) fn release_parts(&self, basis: Basis, start: Start, clock: &impl Clock) -> Option<Duration> {
        self.end_call(basis);
        start.is_timed().then(|| self.note_length(clock.now().since(start.at())))
    }

    pub fn is_lost(&self, call: CallId, clock: &impl Clock) -> bool {
        let loss = &self.group.guard.loss;
        // However long its call runs, a spent permit comes back at the same time.
        if call.is_spent {
            return false;
        }
        if self.group.outage.calls() == 0 {
            return loss.has_lost(call.generation, clock);
        }
        let now = clock.now();
        self.group.lose_calls_beyond_outage_cap_if_due(now);
        loss.is_lost(std::ptr::from_ref(self).addr(), call, &now)
    }

    /// Whether a call may still begin on a ticket that was taken a while ago, given that calls may begin at all.
    pub(crate) fn covers(&self, ticket: &Ticket, now: Moment) -> bool {
        !self.group.guard.loss.has_lost(ticket.generation, &now)
            && self.paused_until(now).is_none()
            && (self.group.outage.calls() == 0
                || self.every_call_has_a_permit()
                || self.group.is_in_outage(now))
    }

    /// Asks for a permit on behalf of a caller that was refused and may try again, and says what to tell it.
    pub fn note_miss(&self, now: Moment) -> Refusal {
        self.stats.note_refusal();
        if self.paused_until(now).is_some() {
            return Refusal::Paused;
        }
        self.ask_unattended(now);
        self.hints.shortage()
    }

    /// Has the protocol look at this pool.
    pub fn notify(&self) {
        // A notification that is dropped is made up for when the pool is next sampled.
        if !self.notified.swap(true, AcqRel) && !self.this.upgrade().is_some_and(&self.group.notify) {
            self.notified.store(false, Release);
        }
    }

    /// Lets the pool notify again. Whatever made it do so is visible after this.
    pub fn take_notification(&self) -> bool {
        self.notified.swap(false, AcqRel)
    }

    /// Refuses the first few that borrow, and any that come before `quiet_until`. A wrong class ends the queue too.
    pub fn refuse_borrowers(&self, most: u32, quiet_until: Moment) {
        self.hints.set_quiet_until(quiet_until);
        match self.hints.shortage() {
            Refusal::Full => self.semaphore.refuse(Refusal::Full, |queue| queue.first_borrowers(most)),
            shortage => self.semaphore.refuse_all(shortage),
        }
    }

    /// How long a borrow takes that needs no long search.
    pub fn usual_borrow_wait(&self, waits: Waits) -> Duration {
        waits.borrow_wait.unwrap_or(self.group.answer_wait().max(MIN_ANSWER_WAIT))
    }

    /// Returns when to call it again.
    pub fn expire_shadows(&self, now: Moment) -> Moment {
        self.observer.expire_shadows(now, &self.semaphore)
    }

    pub fn take_unattended_misses(&self) -> u32 {
        self.unattended_misses.swap(0, Relaxed)
    }

    pub fn take_usage(&self) -> Usage {
        self.stats.take_usage(self.admitted(), self.running(), self.would_refuse())
    }

    /// For a call that was refused with `no_answer` or `no_lease`.
    pub fn note_unanswered(&self) {
        self.stats.note_unanswered();
    }

    /// How long the first caller in line has waited, or with none, how long the last that had to wait did.
    pub fn latest_wait(&self, now: Moment) -> Duration {
        self.semaphore.waiting().since.map_or(self.stats.last_wait(), |since| now.since(since))
    }

    /// Calls that hold a permit, and those that run without one under `observe`.
    pub fn running(&self) -> u32 {
        let with_permits = self.semaphore.in_flight().saturating_sub(self.spending.uncounted());
        with_permits + self.spending.running() + self.observer.calls_without_permit(&self.semaphore)
    }

    /// What counts against the limit: the running calls, or on a rate the permits that are spent.
    pub fn in_use(&self) -> u32 {
        if self.group.guard.is_rate() {
            self.semaphore.in_flight() + self.spending.cooling()
        } else {
            self.running()
        }
    }

    pub fn permits(&self) -> u32 {
        self.permits.load(Relaxed)
    }

    pub fn show_permits(&self, permits: u32) {
        self.permits.store(permits, Relaxed);
    }

    pub fn admitted(&self) -> u64 {
        self.stats.admitted(&self.semaphore)
    }

    fn would_refuse(&self) -> u64 {
        self.observer.would_refuse(&self.semaphore)
    }

    /// Fails for a caller that is not to wait at all.
    fn wait_until(&self, now: Moment, waits: Waits, queued: bool) -> Result<Moment, Refusal> {
        if self.paused_until(now).is_some_and(|until| !queued || now + waits.max_wait <= until) {
            return Err(Refusal::Paused);
        }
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
        let joined = self.semaphore.join(now, kind, waits.queue_limit, |queued| {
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
            self.ask_unattended(now)
        }
        Some(Ticket {
            basis: Basis::Observed(shadow.filter(|_| kind == Kind::Shadow).map(Box::new)),
            generation,
            start: self.stats.note_slow_admission(now),
        })
    }

    fn ask_unattended(&self, now: Moment) {
        if !self.hints.is_quiet(now) {
            self.unattended_misses.fetch_add(1, Relaxed);
            self.notify();
        }
    }

    #[inline]
    fn end_call(&self, basis: Basis) {
        match basis {
            Basis::Permit(held) => self.release_permit(held),
            Basis::Observed(shadow) => self.end_observed(shadow),
            Basis::Spent => self.end_spent(),
        }
    }

    #[inline]
    pub(crate) fn release_permit(&self, held: Held) {
        let after = self.semaphore.release(held);
        let recalled = after.in_flight() >= after.allowed();
        if recalled || after.has_waiters() || after.idle() > self.hints.keep_idle() {
            self.notify();
        }
    }

    #[cold]
    fn end_observed(&self, shadow: Option<Box<Shadow>>) {
        let was_in_line = shadow.is_some();
        self.observer
            .end_call(shadow.map(|it| *it), &self.semaphore)
            .into_iter()
            .for_each(|held| self.release_permit(held));
        // A shutdown may be waiting for the last one.
        if self.group.observing.end_call() == 0 || was_in_line {
            self.notify();
        }
    }

    #[cold]
    fn note_length(&self, length: Duration) -> Duration {
        self.stats.note_length(length);
        self.group.note_length(length);
        length
    }
}

impl Permits for Pool {
    fn take(&self, now: Moment, waits: Waits) -> Result<Ticket, Refusal> {
        match self.try_acquire(&now) {
            Err(Refusal::Paused) => Err(Refusal::Full),
            Err(Refusal::NoLease) if self.group.is_in_outage(now) && self.paused_until(now).is_some() => {
                Err(Refusal::Full)
            }
            Err(refusal @ (Refusal::Full | Refusal::NoLease)) => {
                let may_queue = waits.queue_limit > 0 && self.group.is_in_outage(now);
                self.admit_without_permit(now, waits).ok_or(if may_queue { Refusal::Full } else { refusal })
            }
            outcome => outcome.map(|ticket| Ticket { start: self.stats.start_slowly(now), ..ticket }),
        }
    }

    fn wait(&self, now: Moment, waits: Waits) -> Result<Waiter, Refusal> {
        let generation = self.group.guard.loss.generation();
        let is_paused = self.paused_until(now).is_some();
        if is_paused && self.semaphore.allowed() > 0 {
            self.stop_for_pause();
        }
        let joined = self.semaphore.join(now, Kind::Caller, waits.queue_limit, |queued| {
            if !((queued || is_paused) && self.group.is_in_outage(now)) {
                self.group.guard.check(now)?;
            }
            self.wait_until(now, waits, queued).inspect_err(|_| self.stats.note_refusal())
        });
        match joined {
            Ok(_) => self.notify(),
            Err(Refusal::Full) => self.ask_unattended(now),
            Err(_) => {}
        }
        Ok(Waiter::new(joined?.0, now, waits, generation))
    }

    fn poll(&self, mut waiter: Waiter, now: Moment, waker: &Waker) -> Turn {
        let (guard, mut generation) = (&self.group.guard, waiter.generation);
        let held = match self.semaphore.poll(&mut waiter.place, waker) {
            None => return Turn::Waiting(waiter),
            Some(Ok(held)) => held,
            Some(Err(refusal)) => {
                self.stats.note_refusal();
                return Turn::Refused(refusal);
            }
        };
        if self.paused_until(now).is_some() {
            self.stop_for_pause();
            self.release_permit(held);
            let waits = Waits { max_wait: waiter.until().since(now), ..waiter.waits };
            return self.wait(now, waits).map_or_else(Turn::Refused, |again| self.poll(again, now, waker));
        }
        // Any time may have passed since the permit was set aside, so the lease is checked only now.
        let lost = guard.loss.has_lost(generation, &now).then_some(Refusal::NoLease);
        if let Some(refusal) = guard.check(now).err().or(lost) {
            let in_outage = || self.in_outage(now, 0, || guard.loss.generation());
            let Some(present) = self.covered_since_outage(now).or_else(in_outage) else {
                self.release_permit(held);
                return Turn::Refused(refusal);
            };
            generation = present;
        }
        self.stats.note_wait(now.since(waiter.since));
        Turn::Served(Ticket {
            basis: Basis::Permit(held),
            generation,
            start: self.stats.note_slow_admission(now),
        })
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
            Some(held) => self.release_permit(held),
            None => self.stats.note_refusal(),
        }
        self.notify();
    }

    fn give_back(&self, ticket: Ticket) {
        self.end_call(ticket.basis);
    }

    fn admit_without_permit(&self, now: Moment, waits: Waits) -> Option<Ticket> {
        self.admit_if_observing(now, waits).or_else(|| self.admit_in_outage(now))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.group.retire(self);
    }
}
