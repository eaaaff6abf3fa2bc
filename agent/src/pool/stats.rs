//! What a pool's calls have done, for metrics and for estimating demand. No permit depends on it.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use fleetcap_proto::{Moment, v1::Calls, whole_millis};

use super::{Mishap, Semaphore, Waiting};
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
    /// Those that took permits, and were not made after all.
    given_back: AtomicU64,
    refused: AtomicU32,
    unanswered: AtomicU32,
    /// Pushed back, failed, timed out and abandoned.
    mishaps: [AtomicU32; 4],
    all_mishaps: AtomicU64,
    signals: AtomicU32,
    waited_micros: AtomicU64,
    last_wait_millis: AtomicU32,
    timed_calls: AtomicU32,
    timed_nanos: AtomicU64,
    /// The totals when usage was last taken.
    admitted_before: AtomicU64,
    would_refuse_before: AtomicU64,
    ok_before: AtomicU64,
    ok_at_signal: AtomicU64,
}

/// When a call began: exactly if it is timed, and otherwise within a tick of the kernel's clock. The lowest bit says which.
#[derive(Clone, Copy, Debug)]
pub struct Start(u64);

/// What happened since it was last taken.
pub struct Usage {
    pub calls: Calls,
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

impl Start {
    #[inline]
    pub(super) fn new(at: Moment, is_timed: bool) -> Self {
        Self(at.0 & !1 | u64::from(is_timed))
    }

    pub fn at(self) -> Moment {
        Moment(self.0 & !1)
    }

    #[inline]
    pub fn is_timed(self) -> bool {
        self.0 & 1 == 1
    }
}

impl Stats {
    /// `soon` is no earlier than now.
    #[inline(always)]
    pub fn start<C: Clock>(&self, soon: Moment, clock: &C) -> Start {
        let is_timed = take_turn(&self.sample_at, soon);
        Start::new(if is_timed { clock.now() } else { soon - C::LEAD }, is_timed)
    }

    /// Likewise, for a call that is not on the hot path.
    pub fn start_slowly(&self, now: Moment) -> Start {
        Start::new(now, take_turn(&self.sample_slowly_at, now))
    }

    pub fn note_given_back(&self) {
        self.given_back.fetch_add(1, Relaxed);
    }

    /// For a call that did not find an idle permit.
    pub fn note_slow_admission(&self, now: Moment) -> Start {
        self.admitted_slowly.fetch_add(1, Relaxed);
        self.start_slowly(now)
    }

    pub fn note_wait(&self, wait: Duration) {
        self.waited_micros.fetch_add(wait.as_micros() as u64, Relaxed);
        self.last_wait_millis.store(whole_millis(wait), Relaxed);
    }

    pub fn last_wait(&self) -> Duration {
        Duration::from_millis(self.last_wait_millis.load(Relaxed).into())
    }

    pub fn note_mishap(&self, mishap: Mishap) {
        let kinds: &[usize] = match mishap {
            Mishap::PushedBack(_) => &[0],
            Mishap::Failed => &[1],
            Mishap::TimedOut { is_abandoned: false, .. } => &[2],
            Mishap::TimedOut { is_abandoned: true, .. } => &[2, 3],
        };
        kinds.iter().for_each(|kind| _ = self.mishaps[*kind].fetch_add(1, Relaxed));
        self.all_mishaps.fetch_add(1, Relaxed);
    }

    /// It is a little low while a call that has had a mishap still holds its permit.
    pub fn ended_ok(&self, admitted: u64, running: u32) -> u64 {
        admitted.saturating_sub(u64::from(running) + self.all_mishaps.load(Relaxed))
    }

    /// Says how many calls have ended well since the last, or since usage was taken if that is later.
    pub fn note_signal(&self, ok: u64) -> u32 {
        self.signals.fetch_add(1, Relaxed);
        self.ok_at_signal.fetch_max(self.ok_before.load(Relaxed), Relaxed);
        since(&self.ok_at_signal, ok)
    }

    pub fn note_unanswered(&self) {
        self.unanswered.fetch_add(1, Relaxed);
    }

    pub fn note_refusal(&self) {
        self.refused.fetch_add(1, Relaxed);
    }

    pub fn note_length(&self, length: Duration) {
        self.timed_nanos.fetch_add(length.as_nanos() as u64, Relaxed);
        self.timed_calls.fetch_add(1, Relaxed);
    }

    pub fn admitted(&self, semaphore: &Semaphore) -> u64 {
        let given_back = self.given_back.load(Relaxed);
        (semaphore.admissions() + self.admitted_slowly.load(Relaxed)).saturating_sub(given_back)
    }

    /// It is given the totals so far.
    pub fn take_usage(&self, admitted: u64, running: u32, would_refuse: u64) -> Usage {
        let [pushed_back, failed, timed_out, abandoned] =
            self.mishaps.each_ref().map(|it| it.swap(0, Relaxed));
        Usage {
            calls: Calls {
                admitted: since(&self.admitted_before, admitted),
                would_refuse: since(&self.would_refuse_before, would_refuse),
                refused: self.refused.swap(0, Relaxed),
                ok: since(&self.ok_before, self.ended_ok(admitted, running)),
                pushed_back,
                failed,
                timed_out,
                abandoned,
                unanswered: self.unanswered.swap(0, Relaxed),
                signals: self.signals.swap(0, Relaxed),
                waited_us: self.waited_micros.swap(0, Relaxed),
                ..Calls::default()
            },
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

fn since(before: &AtomicU64, total: u64) -> u32 {
    total.saturating_sub(before.fetch_max(total, Relaxed)).try_into().unwrap_or(u32::MAX)
}

#[inline]
fn take_turn(next_at: &AtomicU64, time: Moment) -> bool {
    let is_due = time.0 >= next_at.load(Relaxed);
    if is_due {
        next_at.store((time + SAMPLE_INTERVAL).0, Relaxed);
    }
    is_due
}
