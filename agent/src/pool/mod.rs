//! The permits of one slot in one pod: a semaphore behind a lease.
//!
//! The semaphore knows only how many calls are *allowed*. What the lease holds beyond that, and has yet to give back,
//! is the protocol's business, and the pool notifies the protocol when there is some to do.

mod ages;
mod chain_ticket;
mod costs;
mod group;
mod groups;
mod guard;
mod held;
mod hints;
mod links;
mod listeners;
mod local_cap;
mod loss;
mod observer;
mod outage;
mod outcomes;
mod pauses;
mod queue;
mod receipt;
mod refusal;
mod semaphore;
mod spending;
mod stats;
mod ticket;
mod waiting;
mod word;

use std::{
    sync::{Arc, Weak, atomic::Ordering::*},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use fleetcap_proto::{Moment, SlotName};

pub use chain_ticket::{ChainTicket, Part};
pub use costs::{CostTerms, Costs};
pub use group::PoolGroup;
pub use groups::{Groups, PodCaps};
pub use guard::{LeaseGuard, LeaseStatus};
pub use held::Held;
use held::Taken;
pub use hints::Hints;
pub use links::{Chain, Link, Links};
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
pub use queue::Waiting;
pub use receipt::Receipt;
pub use refusal::Refusal;
pub use semaphore::Semaphore;
pub use spending::{Correction, CorrectionKind, Spending, SpentPermit, TooLate};
pub use stats::Start;
use stats::Stats;
pub use stats::{Totals, Usage};
pub use ticket::Basis;
use ticket::MIN_ANSWER_WAIT;
pub use ticket::{Permits, Ticket, Turn, Waiter, Waits};
use word::Word;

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
    pub costs: Costs,
    chain: ArcSwapOption<Chain>,
    stats: Stats,
    observer: Observer,
    pause_check: PauseCheck,
    /// The lease's permits.
    permits: AtomicU32,
    /// The permits that callers missed, and did not stay to wait for.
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
            costs: Costs::default(),
            chain: ArcSwapOption::empty(),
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
        if self.group.pauses.may_apply(&self.pause_check) && self.paused_until(clock.now()).is_some() {
            return None;
        }
        let (held, start) = (self.semaphore.try_acquire()?, self.stats.start(soon, clock));
        let basis = if is_plain { Basis::Permit(held) } else { self.begin_on(held) };
        Some(Ticket { basis, generation, start })
    }

    /// Takes idle permits, which can still be given back.
    pub fn try_acquire(&self, now: Moment, cost: u32) -> Result<Ticket, Refusal> {
        let generation = self.group.guard.loss.generation();
        self.group.guard.check(now)?;
        if self.paused_until(now).is_some() {
            return Err(Refusal::Paused);
        }
        let taken = self.semaphore.take(self.group.costs.permits_for(cost)).ok_or(Refusal::Full)?;
        Ok(Ticket { basis: taken.into(), generation, start: self.stats.start_slowly(now) })
    }

    /// Returns how long the call took, if it was timed.
    pub fn release(&self, ticket: Ticket, clock: &impl Clock) -> Option<Duration> {
        self.release_parts(ticket.basis, ticket.start, clock)
    }

    #[inline]
    pub(crate) fn release_parts(&self, basis: Basis, start: Start, clock: &impl Clock) -> Option<Duration> {
        if let Basis::Chain(chain) = basis {
            return chain.release(clock);
        }
        self.end_call(basis);
        self.note_end(start, clock)
    }

    #[inline]
    fn note_end(&self, start: Start, clock: &impl Clock) -> Option<Duration> {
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
                // It would be let through again at once, and two callers could take turns at that for ever.
                || self.group.observing.is_on()
                || self.group.is_in_outage(now))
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

    /// Refuses the first that borrow so many permits, unless they fit in `room`, and any that come before `quiet_until`.
    /// A wrong class ends the queue too.
    pub fn refuse_borrowers(&self, permits: u32, room: u32, quiet_until: Moment) {
        self.hints.set_quiet_until(quiet_until);
        match self.hints.shortage() {
            Refusal::Full => {
                self.semaphore.refuse(Refusal::Full, |queue| queue.first_borrowers(permits, room))
            }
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
        let usage = self.stats.take_usage(self.admitted(), self.running(), self.would_refuse());
        Usage { calls: self.costs.take_sums(usage.calls), ..usage }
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
        let with_permits = self.semaphore.calls().saturating_sub(self.spending.uncounted());
        with_permits + self.spending.running() + self.observer.calls_without_permit(&self.semaphore)
    }

    /// What counts against the limit: the permits of the running calls, or on a rate the permits that are spent.
    pub fn in_use(&self) -> u32 {
        if self.group.guard.is_rate() {
            self.semaphore.in_flight() + self.spending.cooling()
        } else {
            let observed = self.observer.calls_without_permit(&self.semaphore);
            self.semaphore.in_flight().saturating_add(observed.saturating_mul(self.costs.usual()))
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

    #[inline]
    fn end_call(&self, basis: Basis) {
        match basis {
            Basis::Permit(held) => self.release_permit(held),
            Basis::Permits(taken) => self.release_all(*taken),
            Basis::Observed(shadow) => self.end_observed(shadow),
            Basis::Spent => self.end_spent(),
            Basis::Chain(_) => unreachable!("a chain has begun, and is no part of another"),
        }
    }

    #[inline]
    pub(crate) fn release_permit(&self, held: Held) {
        let after = self.semaphore.release(held);
        if !after.is_plainly_at_rest(self.hints.keep_idle()) {
            self.notify_if_due(after);
        }
    }

    #[inline(never)]
    fn release_all(&self, taken: Taken) {
        self.notify_if_due(self.semaphore.release_all(taken));
    }

    #[inline(never)]
    fn notify_if_due(&self, after: Word) {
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
            .for_each(|taken| self.release_all(taken));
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

impl Drop for Pool {
    fn drop(&mut self) {
        self.group.retire(self);
    }
}
