//! The protocol's side of a pool. Only one thread calls these.

use std::{sync::atomic::Ordering::*, time::Duration};

use fleetcap_proto::Moment;

use super::{Pool, word::Word};
use crate::sync::AtomicU64;

/// What happened since it was last taken.
pub struct Usage {
    pub admitted: u32,
    pub refused: u32,
    pub would_refuse: u32,
    pub timed_calls: u32,
    pub timed_total: Duration,
}

impl Pool {
    /// Lets the bell ring again. Whatever made it ring is visible after this.
    pub fn answer_bell(&self) -> bool {
        self.rung.swap(false, AcqRel)
    }

    pub fn allow(&self, calls: u32) {
        if self.change_allowed(|_| calls).has_waiters() {
            self.serve_waiters();
        }
    }

    /// Stops admitting on up to `most` idle permits, leaving at least `keep` idle.
    pub fn withdraw_idle(&self, most: u32, keep: u32) {
        self.change_allowed(|word| word.allowed() - word.idle().saturating_sub(keep).min(most));
    }

    /// Stops admitting on permits, busy or not.
    pub fn withdraw(&self, permits: u32) {
        self.change_allowed(|word| word.allowed().saturating_sub(permits));
    }

    /// How many permits are in use or may yet be. Calls are admitted only below what is allowed, so this
    /// cannot rise until [`Self::allow`] is called, and any permit beyond it is safe to return (R2).
    pub fn spoken_for(&self) -> u32 {
        let word = self.load();
        word.allowed().max(word.in_flight())
    }

    pub fn idle(&self) -> u32 {
        self.load().idle()
    }

    pub fn show_permits(&self, permits: u32) {
        self.permits.store(permits, Relaxed);
    }

    /// A release that leaves more than this many idle rings the bell.
    pub fn set_keep_idle(&self, keep: u32) {
        self.keep_idle.store(keep, Relaxed);
    }

    /// Refuses callers that would have to borrow, without ringing the bell.
    pub fn keep_quiet(&self, until: Moment) {
        self.quiet_until.store(until.0, Relaxed);
        self.refuse_waiters(self.shortage());
    }

    pub fn end_quiet(&self) {
        self.quiet_until.store(0, Relaxed);
    }

    /// Returns what it was before.
    pub fn set_shortage(&self, shortage: super::Refusal) -> super::Refusal {
        let place = super::SHORTAGES.iter().position(|known| *known == shortage).unwrap_or(0);
        super::SHORTAGES[usize::from(self.shortage.swap(place as u8, Relaxed))]
    }

    pub fn take_unattended_misses(&self) -> u32 {
        self.unattended_misses.swap(0, Relaxed)
    }

    pub fn take_usage(&self) -> Usage {
        let since_taken = |total: u64, taken: &AtomicU64| {
            total.saturating_sub(taken.fetch_max(total, Relaxed)).try_into().unwrap_or(u32::MAX)
        };
        Usage {
            admitted: since_taken(self.admitted(), &self.admissions_taken),
            would_refuse: since_taken(self.would_refuse.load(Relaxed), &self.would_refuse_taken),
            refused: self.refused.swap(0, Relaxed),
            timed_calls: self.timed_calls.swap(0, Relaxed),
            timed_total: Duration::from_nanos(self.timed_nanos.swap(0, Relaxed)),
        }
    }

    /// Returns the word as it was.
    fn change_allowed(&self, allowed: impl Fn(Word) -> u32) -> Word {
        let change = |word| Some(Word(word).with_allowed(allowed(Word(word))).0);
        Word(self.word.0.fetch_update(AcqRel, Acquire, change).unwrap_or_else(|word| word))
    }
}
