//! What a pool's calls have done, for metrics and for estimating demand. No permit depends on it.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use fleetcap_proto::Moment;

use super::{Semaphore, Waiting};
use crate::{
    clock::Clock,
    sync::{AtomicU32, AtomicU64},
};

/// At most one call in each such interval is timed: all of them at low rates, and next to none at high ones.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Stats {
    sample_at: AtomicU64,
    /// Apart, since the hot path reads a clock that runs ahead, and would take every turn.
    sample_slowly_at: AtomicU64,
    /// Those that the semaphore's word does not count.
    admitted_slowly: AtomicU64,
    refused: AtomicU32,
    timed_calls: AtomicU32,
    timed_nanos: AtomicU64,
    /// The totals when usage was last taken.
    admitted_before: AtomicU64,
    would_refuse_before: AtomicU64,
}

/// What happened since it was last taken.
pub struct Usage {
    pub admitted: u32,
    pub refused: u32,
    pub would_refuse: u32,
    pub timed_calls: u32,
    pub timed_total: Duration,
}

/// The sums over some pools.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub permits: u64,
    pub running: u64,
    pub waiting: u64,
    pub waiting_since: Option<Moment>,
    pub admitted: u64,
    pub would_refuse: u64,
}

impl Stats {
    /// When a call that starts now began, if it is to be timed. `soon` is no earlier than now.
    #[inline]
    pub fn start_timing(&self, soon: Moment, clock: &impl Clock) -> Option<Moment> {
        take_turn(&self.sample_at, soon).then(|| clock.now())
    }

    /// Likewise, for a call that is not on the hot path.
    pub fn start_timing_slowly(&self, now: Moment) -> Option<Moment> {
        take_turn(&self.sample_slowly_at, now).then_some(now)
    }

    /// For a call that did not find an idle permit. It starts timing too.
    pub fn note_slow_admission(&self, now: Moment) -> Option<Moment> {
        self.admitted_slowly.fetch_add(1, Relaxed);
        self.start_timing_slowly(now)
    }

    pub fn note_refusal(&self) {
        self.refused.fetch_add(1, Relaxed);
    }

    pub fn note_length(&self, length: Duration) {
        self.timed_nanos.fetch_add(length.as_nanos() as u64, Relaxed);
        self.timed_calls.fetch_add(1, Relaxed);
    }

    pub fn admitted(&self, semaphore: &Semaphore) -> u64 {
        semaphore.admissions() + self.admitted_slowly.load(Relaxed)
    }

    /// It is given the totals so far.
    pub fn take_usage(&self, admitted: u64, would_refuse: u64) -> Usage {
        let since = |before: &AtomicU64, total: u64| {
            total.saturating_sub(before.fetch_max(total, Relaxed)).try_into().unwrap_or(u32::MAX)
        };
        Usage {
            admitted: since(&self.admitted_before, admitted),
            would_refuse: since(&self.would_refuse_before, would_refuse),
            refused: self.refused.swap(0, Relaxed),
            timed_calls: self.timed_calls.swap(0, Relaxed),
            timed_total: Duration::from_nanos(self.timed_nanos.swap(0, Relaxed)),
        }
    }
}

impl Totals {
    pub fn add_waiters(&mut self, waiting: Waiting) {
        self.waiting += u64::from(waiting.callers);
        self.waiting_since = self.waiting_since.into_iter().chain(waiting.since).min();
    }
}

#[inline]
fn take_turn(next_at: &AtomicU64, time: Moment) -> bool {
    let is_due = time.0 >= next_at.load(Relaxed);
    if is_due {
        next_at.store((time + SAMPLE_INTERVAL).0, Relaxed);
    }
    is_due
}
