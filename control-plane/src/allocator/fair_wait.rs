//! Decides which borrows wait for the next release, although the limit is full.
//!
//! If none did, a pod that retries at once, or always has callers queued, would take every permit that comes free.

use std::time::Duration;

use fleetcap_proto::{Moment, words::Fairness};

use super::{
    index::SlotIndex,
    rivals::richer_than,
    slot::SlotState,
    tuning::{
        ENDLESS_QUEUE_CALLS, GRANTS_IN_A_ROW, QUEUE_MEMORY, QUEUE_MEMORY_CALLS, REFUSALS_IN_A_ROW,
        STANDSTILL, STARVATION,
    },
};
use crate::ledger::Sums;

#[derive(Debug, Default)]
pub struct FairWait {
    /// How long calls take in the slot that last ended one.
    call: Duration,
    /// Unless another call ends by then, the vendor seems stuck, and a caller is best refused at once.
    standstill_at: Moment,
    /// Since when some caller has been queued without a break.
    queue_began: Option<Moment>,
    last_queued_at: Option<Moment>,
}

/// A slot's refusals since its last grant.
#[derive(Debug)]
pub struct Refusals {
    pub first_at: Moment,
    /// Of those that no queue explains.
    count: u32,
    /// After a long run of them it counts as shut out, until it has had this many grants in a row with no wait.
    shut_out_for: u32,
}

impl FairWait {
    pub fn note_call_ended(&mut self, now: Moment, slot: &SlotState) {
        self.call = Duration::try_from_secs_f64(slot.usage.hold_seconds).unwrap_or_default();
        self.note_progress(now);
    }

    pub fn note_progress(&mut self, now: Moment) {
        self.standstill_at = now + STANDSTILL.max(self.call.saturating_mul(2));
    }

    pub fn note_queued(&mut self, now: Moment, callers: u64) {
        if callers > 0 || self.queue_began.is_some() {
            self.last_queued_at = Some(now);
        }
        self.queue_began = (callers > 0).then(|| self.queue_began.unwrap_or(now));
    }

    pub fn calls_are_ending(&self, now: Moment) -> bool {
        now < self.standstill_at
    }

    pub fn is_owed(&self, now: Moment, slot: &SlotState, index: &SlotIndex, sums: &Sums) -> bool {
        let richer = richer_than(now, slot, index, sums).filter(|_| self.calls_are_ending(now));
        let Some((richer, _)) = richer else { return false };
        let is_own = index.group(&slot.name).is_some_and(|own| std::ptr::eq(own, richer));
        if is_own && index.fairness() == Fairness::Callers && !slot.is_starved(now) {
            return false;
        }
        // The wait is at the cost of queued callers. So beside them, it is only for one that could be shut out.
        let richest = richer.largest.first().filter(|_| is_own).and_then(|(_, id)| index.get(*id));
        let their_demand = richest.map_or(richer.holders.load.demand(), |slot| slot.usage.demand);
        !self.do_callers_queue(now)
            || slot.refusals.shut_out_for > 0
            || self.is_queue_endless(now)
            || their_demand >= sums.cap_for(&slot.name).into()
    }

    fn do_callers_queue(&self, now: Moment) -> bool {
        let memory = QUEUE_MEMORY.max(self.call.saturating_mul(QUEUE_MEMORY_CALLS));
        self.last_queued_at.is_some_and(|at| now.since(at) < memory)
    }

    fn is_queue_endless(&self, now: Moment) -> bool {
        let long = STARVATION.max(self.call.saturating_mul(ENDLESS_QUEUE_CALLS));
        self.queue_began.is_some_and(|began| now.since(began) >= long)
    }
}

impl Refusals {
    pub const NONE: Self = Self { first_at: Moment::NEVER, count: 0, shut_out_for: 0 };

    pub fn note_refusal(&mut self, now: Moment, are_callers_queued: bool) {
        self.first_at = self.first_at.min(now);
        self.count = self.count.saturating_add((!are_callers_queued).into());
        if self.count >= REFUSALS_IN_A_ROW && self.have_lasted(now) {
            self.shut_out_for = GRANTS_IN_A_ROW;
        }
    }

    pub fn note_grant(&mut self, had_to_wait: bool) {
        let shut_out_for = match self.shut_out_for {
            0 => 0,
            _ if had_to_wait => GRANTS_IN_A_ROW,
            left => left - 1,
        };
        *self = Self { shut_out_for, ..Self::NONE };
    }

    pub fn have_lasted(&self, now: Moment) -> bool {
        now.since(self.first_at) >= STARVATION
    }
}
