//! What calls cost on a limit that counts that: the most that can fit, and the sums that the leader is told.

use std::sync::atomic::Ordering::*;

use fleetcap_proto::{bounds::MAX_RATE, v1::Calls};

use super::{Pool, Refusal};
use crate::sync::{AtomicU32, AtomicU64};

/// The limit counts calls.
const UNCOUNTED: u32 = u32::MAX;
/// About how many calls the usual cost is a mean of.
const CALLS_IN_MEAN: u64 = 8;

/// One limit's.
pub struct CostTerms {
    max_cost: AtomicU32,
    /// Rises whenever the limit's settings may have changed.
    revision: AtomicU32,
}

/// One pool's.
#[derive(Default)]
pub struct Costs {
    /// The most that the leader said can fit this class and key, and in the high half the revision that it said so under.
    max_cost: AtomicU64,
    usual: AtomicU32,
    /// Among the calls that have missed and not waited, since the leader was last told.
    highest_tried: AtomicU32,
    admitted: AtomicU64,
    refunded: AtomicU64,
    refused: AtomicU64,
}

impl CostTerms {
    pub(super) fn new() -> Self {
        Self { max_cost: AtomicU32::new(UNCOUNTED), revision: AtomicU32::new(0) }
    }

    pub fn are_counted(&self) -> bool {
        self.max_cost.load(Acquire) != UNCOUNTED
    }

    pub(super) fn set(&self, max_cost: Option<u32>) {
        self.max_cost.store(max_cost.unwrap_or(UNCOUNTED), Release);
        self.revision.fetch_add(1, Release);
    }

    /// How many permits a call of this cost takes.
    pub fn permits_for(&self, cost: u32) -> u32 {
        if self.are_counted() { cost.clamp(1, MAX_RATE + 1) } else { 1 }
    }
}

impl Costs {
    /// Of the last few calls. 1 on a limit that counts calls.
    pub fn usual(&self) -> u32 {
        self.usual.load(Relaxed).max(1)
    }

    pub fn take_highest_tried(&self) -> u32 {
        self.highest_tried.swap(0, Relaxed)
    }

    pub(super) fn note_tried(&self, cost: u32) {
        self.highest_tried.fetch_max(cost, Relaxed);
    }

    pub(super) fn note_admitted(&self, cost: u32) {
        self.admitted.fetch_add(cost.into(), Relaxed);
        let before = Some(self.usual.load(Relaxed)).filter(|usual| *usual > 0).unwrap_or(cost);
        let sum = (CALLS_IN_MEAN - 1) * u64::from(before) + u64::from(cost);
        let mean = if cost > before { sum.div_ceil(CALLS_IN_MEAN) } else { sum / CALLS_IN_MEAN };
        self.usual.store(mean as u32, Relaxed);
    }

    pub(super) fn note_settled(&self, estimate: u32, actual: u32) {
        let sum = if actual > estimate { &self.admitted } else { &self.refunded };
        sum.fetch_add(actual.abs_diff(estimate).into(), Relaxed);
    }

    pub(super) fn note_refused(&self, cost: u32) {
        self.refused.fetch_add(cost.into(), Relaxed);
    }

    /// Adds the sums since this was last called. A refund that is larger than those is kept for the next time.
    pub(super) fn take_sums(&self, calls: Calls) -> Calls {
        let admitted = self.admitted.swap(0, Relaxed);
        let refunded = self.refunded.load(Relaxed).min(admitted);
        self.refunded.fetch_sub(refunded, Relaxed);
        Calls { admitted_cost: admitted - refunded, refused_cost: self.refused.swap(0, Relaxed), ..calls }
    }
}

impl Pool {
    /// The highest cost that can ever fit, as far as this pod knows. A cap of 0 only pauses calls, so it gives `None`.
    pub fn max_cost(&self) -> Option<u32> {
        let (terms, told) = (&self.group.costs, self.costs.max_cost.load(Acquire));
        let of_slot = ((told >> 32) as u32 == terms.revision.load(Acquire)).then_some(told as u32);
        let of_limit = Some(terms.max_cost.load(Acquire)).filter(|most| *most != UNCOUNTED)?;
        of_slot.into_iter().chain([of_limit]).filter(|most| *most > 0).min()
    }

    pub fn check_cost(&self, cost: u32) -> Result<(), Refusal> {
        if self.max_cost().is_some_and(|most| cost > most) { Err(Refusal::CostTooHigh) } else { Ok(()) }
    }

    /// Refuses all who wait for more, and any that come until the limit's settings change.
    pub fn refuse_costs_over(&self, max_cost: u32) {
        let revision = self.group.costs.revision.load(Acquire);
        self.costs.max_cost.store(u64::from(revision) << 32 | u64::from(max_cost), Release);
        self.semaphore.refuse(Refusal::CostTooHigh, |queue| queue.heavier_than(max_cost));
    }
}
