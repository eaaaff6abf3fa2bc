//! Counts the permits that have been held since some moment, with no record of each and no extra write on the hot path.
//!
//! Time is cut into eras. Only a call that outlives the era in which it began is counted when it ends, so those
//! that have not ended can be told by subtraction.

use std::sync::atomic::Ordering::*;

use crate::sync::{AtomicU32, AtomicU64};

pub struct Ages {
    era: AtomicU32,
    /// The calls that were running at the last check for long holds, and at the one before.
    recent: Cohort,
    reported: Cohort,
    marked: Cohort,
}

/// The calls that were running when an era began, and are still: that era in the high half, and their number below.
struct Cohort(AtomicU64);

/// `flip` changes the era's bit in the word, and gives the calls in flight at that instant.
impl Ages {
    pub fn new() -> Self {
        let [recent, reported, marked] = [(); 3].map(|()| Cohort(AtomicU64::new(0)));
        Self { era: AtomicU32::new(0), recent, reported, marked }
    }

    #[inline]
    pub fn era(&self) -> u32 {
        self.era.load(Acquire)
    }

    #[inline]
    pub fn note_end(&self, began_in: u32, ended_in: u32, permits: u32) {
        if began_in != ended_in {
            self.leave_cohorts(began_in, ended_in, permits);
        }
    }

    /// Says how many permits have been held since this was last called, and were not reported then.
    pub fn count_long_holds(&self, flip: impl FnOnce() -> u32) -> u32 {
        let old = self.recent.0.load(Acquire);
        let known = self.reported.0.swap(old, AcqRel);
        self.begin_era(&self.recent, flip);
        running_in(old).saturating_sub(running_in(known))
    }

    pub fn mark(&self, flip: impl FnOnce() -> u32) {
        self.begin_era(&self.marked, flip);
    }

    pub fn marked(&self) -> u32 {
        running_in(self.marked.0.load(Acquire))
    }

    fn begin_era(&self, cohort: &Cohort, flip: impl FnOnce() -> u32) {
        cohort.0.store(u64::from(self.era() + 1) << 32, Release);
        let running = flip();
        self.era.fetch_add(1, Release);
        cohort.add(running, |_| true);
    }

    #[cold]
    fn leave_cohorts(&self, began_in: u32, ended_in: u32, permits: u32) {
        // In this order, a call that ends while one is copied to the other is never taken off twice.
        for cohort in [&self.reported, &self.recent, &self.marked] {
            cohort.add(permits.wrapping_neg(), |era| began_in < era && era <= ended_in);
        }
    }
}

impl Cohort {
    fn add(&self, calls: u32, applies_to: impl Fn(u32) -> bool) {
        let _ = self.0.fetch_update(AcqRel, Acquire, |word| {
            let sum = word >> 32 << 32 | u64::from((word as u32).wrapping_add(calls));
            applies_to((word >> 32) as u32).then_some(sum)
        });
    }
}

/// A call that is just ending can put the number below zero for a moment.
fn running_in(cohort: u64) -> u32 {
    (cohort as i32).max(0) as u32
}
