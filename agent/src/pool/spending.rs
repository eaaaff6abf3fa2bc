//! A rate's permits, from when calls spend them until the protocol has counted them.
//!
//! A spent permit stays taken in the semaphore, so it cannot be used or returned. The protocol counts such permits,
//! reads the time after that, and cools them from then. So no caller has to record a time.

use std::{sync::atomic::Ordering::*, time::Duration};

use fleetcap_proto::{Moment, Window};

use super::{Basis, Generation, Held, LeaseStatus, Pool, Taken, Ticket, observer::Shadow, queue::Kind};
use crate::{
    clock::Clock,
    sync::{AtomicU32, AtomicU64, Mutex},
};

const ONE_RUNNING: u64 = 1;
const ONE_UNCOUNTED: u64 = 1 << 32;
/// The protocol is going to count again, and needs no notice.
const WATCHED: u64 = 1 << 63;
/// A call may be sent this part of the margin after its permit was spent, and the permit need not cool again.
const SEND_DELAY_PART: u32 = 4;

pub struct Spending {
    /// From the low bits up: calls running, permits that have yet to be counted, and a flag.
    word: AtomicU64,
    /// Those that have been counted, and have yet to cool.
    cooling: AtomicU32,
    /// Calls that have a [`ChainTicket`](super::ChainTicket). The word counts the others.
    running_in_chains: AtomicU32,
    /// Rises whenever the pool's permits are gone with their lease.
    lease: AtomicU32,
    corrections: Mutex<Vec<Correction>>,
}

/// What a call has to say about permits that it has spent.
pub struct Correction {
    /// No later than when they were.
    pub spent_at: Moment,
    pub permits: u32,
    pub kind: CorrectionKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CorrectionKind {
    /// They must cool from the start.
    Restart,
    /// They were not needed. They were taken under this value of [`Spending::lease`].
    Refund(u32),
}

/// The permit of a call that may have yet to be sent.
#[derive(Clone, Copy, Debug)]
pub struct SpentPermit {
    generation: Generation,
    at: Moment,
    permits: u32,
    /// As it was then.
    window: Duration,
}

/// The permit may have gone to another call.
#[derive(Debug, PartialEq)]
pub struct TooLate;

impl Spending {
    pub(super) fn new() -> Self {
        let [cooling, running_in_chains, lease] = [(); 3].map(|()| AtomicU32::new(0));
        Self {
            word: AtomicU64::new(0),
            cooling,
            running_in_chains,
            lease,
            corrections: Mutex::new(Vec::new()),
        }
    }

    pub fn running(&self) -> u32 {
        self.running_plainly() + self.running_in_chains.load(Acquire)
    }

    /// Those that began while the limit had no links.
    pub fn running_plainly(&self) -> u32 {
        self.word.load(Acquire) as u32
    }

    pub fn uncounted(&self) -> u32 {
        uncounted_in(self.word.load(Acquire))
    }

    /// Whether permits have been spent that the protocol has no plan to count.
    pub fn is_unwatched(&self) -> bool {
        let word = self.word.load(Acquire);
        uncounted_in(word) > 0 && word & WATCHED == 0
    }

    /// If there were any, it must be called again. If there were none, the next notifies the protocol.
    pub fn take_uncounted(&self) -> u32 {
        let take = |word| Some(u64::from(word as u32) | if uncounted_in(word) > 0 { WATCHED } else { 0 });
        uncounted_in(self.word.fetch_update(AcqRel, Acquire, take).unwrap_or_else(|word| word))
    }

    pub fn take_corrections(&self) -> Vec<Correction> {
        std::mem::take(&mut self.corrections.lock())
    }

    pub fn lease(&self) -> u32 {
        self.lease.load(Acquire)
    }

    pub fn end_lease(&self) {
        self.lease.fetch_add(1, AcqRel);
    }

    pub fn cooling(&self) -> u32 {
        self.cooling.load(Relaxed)
    }

    pub fn show_cooling(&self, permits: u32) {
        self.cooling.store(permits, Relaxed);
    }
}

fn uncounted_in(word: u64) -> u32 {
    ((word & !WATCHED) / ONE_UNCOUNTED) as u32
}

impl Pool {
    /// The ticket's call begins now. On a rate, that spends its permit.
    pub(crate) fn begin(&self, ticket: Ticket) -> Ticket {
        match ticket.basis {
            Basis::Permit(held) => Ticket { basis: self.begin_on(held), ..ticket },
            _ => ticket,
        }
    }

    #[inline]
    pub(super) fn begin_on(&self, held: Held) -> Basis {
        if !self.group.guard.is_rate() {
            return Basis::Permit(held);
        }
        self.spend(held, 1, ONE_RUNNING);
        Basis::Spent
    }

    /// Likewise, for a part of a chain. Gives its basis from now on.
    pub(super) fn spend_in_chain(&self, basis: Basis) -> Basis {
        let taken = match basis {
            Basis::Permit(first) => Taken { first, permits: 1 },
            Basis::Permits(taken) => *taken,
            other => return other,
        };
        self.spending.running_in_chains.fetch_add(1, AcqRel);
        self.spend_all(taken);
        Basis::Spent
    }

    /// Spends the permits that have come for debts, and for calls that `observe` let run without waiting for them.
    pub fn spend_unclaimed(&self) {
        self.semaphore.take_unclaimed().into_iter().for_each(|taken| self.spend_all(taken));
    }

    pub(super) fn refund(&self, lease: u32, spent_at: Moment, permits: u32) {
        self.correct(Correction { spent_at, permits, kind: CorrectionKind::Refund(lease) });
    }

    /// On a rate, spends so many more permits ahead of the pool's later calls, if they come within a window.
    pub(super) fn charge(&self, now: Moment, permits: u32) {
        let (Some(window), Some(most)) = (self.group.guard.window(), self.max_cost()) else { return };
        let check = |_| self.group.guard.check(now).map(|()| now + window.cooling());
        if let Ok((place, until)) = self.semaphore.join(now, Kind::Debt, permits.min(most), 0, check) {
            self.observer.watch(&Shadow { place, until });
            self.notify();
        }
    }

    /// Call it just before a call is sent, or sent again. The permit then cools from now.
    pub fn restart_cooling<C: Clock>(&self, permit: &mut SpentPermit, clock: &C) -> Result<(), TooLate> {
        let (guard, now) = (&self.group.guard, clock.now());
        let is_late = |window: &Window| now.since(permit.at) > window.margin / SEND_DELAY_PART;
        let Some(window) = guard.window().filter(is_late) else { return Ok(()) };
        // The hot path's clock can run ahead, and the permit's batch must not be missed for that.
        let earliest = permit.at - C::LEAD;
        let is_leased = now < guard.valid_until() && !guard.loss.has_lost(permit.generation, &now);
        if !is_leased || now.since(earliest) >= window.length.min(permit.window) {
            return if self.group.observing.is_on() { Ok(()) } else { Err(TooLate) };
        }
        self.correct(Correction {
            spent_at: earliest,
            permits: permit.permits,
            kind: CorrectionKind::Restart,
        });
        permit.at = now;
        Ok(())
    }

    /// `None` unless the ticket's permit is spent.
    pub(crate) fn spent_permit(&self, ticket: &Ticket, cost: u32) -> Option<SpentPermit> {
        let window = matches!(ticket.basis, Basis::Spent).then(|| self.group.guard.window())??;
        let permits = self.group.costs.permits_for(cost);
        Some(SpentPermit {
            generation: ticket.generation,
            at: ticket.began(),
            permits,
            window: window.length,
        })
    }

    #[inline]
    pub(crate) fn end_spent(&self) {
        self.note_spent_ended(self.spending.word.fetch_sub(ONE_RUNNING, AcqRel) as u32);
    }

    pub(super) fn end_spent_in_chain(&self) {
        self.note_spent_ended(self.spending.running_in_chains.fetch_sub(1, AcqRel));
    }

    #[inline]
    fn note_spent_ended(&self, running_before: u32) {
        // A lease is closed only once its calls have ended.
        if running_before == 1 && self.group.guard.status() != LeaseStatus::Leased {
            self.notify();
        }
    }

    fn correct(&self, correction: Correction) {
        self.spending.corrections.lock().push(correction);
        self.notify();
    }

    fn spend_all(&self, taken: Taken) {
        let permits = taken.permits;
        self.spend(self.semaphore.detach(taken), permits, 0);
    }

    #[inline]
    fn spend(&self, _used_up: Held, permits: u32, running: u64) {
        if self.spending.word.fetch_add(u64::from(permits) * ONE_UNCOUNTED + running, AcqRel) & WATCHED == 0 {
            self.notify();
        }
    }
}
