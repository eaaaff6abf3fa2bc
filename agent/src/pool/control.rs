//! The protocol's side of a pool. Only one thread calls these.

use std::{sync::atomic::Ordering::*, time::Duration};

use fleetcap_proto::Moment;

use super::{Pool, Refusal, Standing, word::Word};

/// What happened since it was last taken.
pub struct Usage {
    pub refused: u32,
    pub timed_calls: u32,
    pub timed_total: Duration,
}

impl Pool {
    /// Says whether the bell has rung, and lets it ring again.
    pub fn answer_bell(&self) -> bool {
        self.rung.load(Relaxed) && self.rung.swap(false, AcqRel)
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
        self.refuse_waiters(Refusal::Full);
    }

    pub fn end_quiet(&self) {
        self.quiet_until.store(0, Relaxed);
    }

    pub fn set_lost_at(&self, lost_at: Moment) {
        self.lost_at.store(lost_at.0, Release);
    }

    /// `admit_until` is `ZERO` when nothing may be admitted, and the standing then gives the reason.
    pub fn set_standing(&self, standing: Standing, admit_until: Moment) {
        // A caller never sees admission stopped without its reason, or a lease announced before it admits.
        self.admit_until.fetch_max(admit_until.0, AcqRel);
        let changed = self.standing.swap(standing as u8, AcqRel) != standing as u8;
        self.admit_until.store(admit_until.0, Release);
        if let Err(refusal) = self.check_lease(Moment::ZERO) {
            self.refuse_waiters(refusal);
        }
        if changed {
            self.changed.notify_waiters();
        }
    }

    /// Tells every running call that its lease is lost. A later renewal does not undo that.
    pub fn lose_calls(&self) {
        self.generation.fetch_add(1, AcqRel);
        self.changed.notify_waiters();
    }

    pub fn take_unattended_misses(&self) -> u32 {
        self.unattended_misses.swap(0, Relaxed)
    }

    pub fn has_refused(&self) -> bool {
        self.refused.load(Relaxed) > 0
    }

    pub fn take_usage(&self) -> Usage {
        Usage {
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
