//! A rate's permits, from when calls spend them until the protocol has counted them.
//!
//! A spent permit stays taken in the semaphore, so it cannot be used or returned. The protocol counts such permits,
//! reads the time after that, and cools them from then. So no caller has to record a time.

use std::{sync::atomic::Ordering::*, time::Duration};

use fleetcap_proto::{Moment, Window};

use super::{Basis, Generation, Held, LeaseStatus, Pool, Ticket};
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
    /// For each permit that must cool from the start: a time no later than when it was spent.
    restarts: Mutex<Vec<Moment>>,
}

/// The permit of a call that may have yet to be sent.
#[derive(Clone, Copy, Debug)]
pub struct SpentPermit {
    generation: Generation,
    at: Moment,
    /// As it was then.
    window: Duration,
}

/// The permit may have gone to another call.
#[derive(Debug, PartialEq)]
pub struct TooLate;

impl Spending {
    pub(super) fn new() -> Self {
        Self { word: AtomicU64::new(0), cooling: AtomicU32::new(0), restarts: Mutex::new(Vec::new()) }
    }

    pub fn running(&self) -> u32 {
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

    pub fn take_restarts(&self) -> Vec<Moment> {
        std::mem::take(&mut self.restarts.lock())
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
    #[inline]
    pub(crate) fn begin(&self, ticket: Ticket) -> Ticket {
        match ticket.basis {
            Basis::Permit(held) if self.group.guard.is_rate() => {
                self.spend(held, ONE_RUNNING);
                Ticket { basis: Basis::Spent, ..ticket }
            }
            _ => ticket,
        }
    }

    /// Under `observe`: spends the permits that have come for calls that ran without waiting for them.
    pub fn spend_for_shadows(&self) {
        self.semaphore.take_unclaimed().into_iter().for_each(|held| self.spend(held, 0));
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
        self.spending.restarts.lock().push(earliest);
        permit.at = now;
        self.notify();
        Ok(())
    }

    /// `None` unless the ticket's permit is spent.
    pub(crate) fn spent_permit(&self, ticket: &Ticket) -> Option<SpentPermit> {
        let window = matches!(ticket.basis, Basis::Spent).then(|| self.group.guard.window())??;
        Some(SpentPermit { generation: ticket.generation, at: ticket.began(), window: window.length })
    }

    #[inline]
    pub(super) fn end_spent(&self) {
        let was_last = self.spending.word.fetch_sub(ONE_RUNNING, AcqRel) as u32 == 1;
        // A lease is closed only once its calls have ended.
        if was_last && self.group.guard.status() != LeaseStatus::Leased {
            self.notify();
        }
    }

    #[inline]
    fn spend(&self, _used_up: Held, running: u64) {
        if self.spending.word.fetch_add(ONE_UNCOUNTED + running, AcqRel) & WATCHED == 0 {
            self.notify();
        }
    }
}
