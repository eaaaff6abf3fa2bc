//! One limit's permits in one pod.
//!
//! Acquire is a deadline check and a compare-and-swap; release is one subtraction. Neither takes a lock unless
//! someone is waiting. The pool knows only how many calls are *allowed*: what the lease holds beyond that, and
//! has yet to give back, is the protocol's business. `control` is the protocol's side, `waiters` the slow path.

mod control;
mod waiters;
mod word;

use std::{sync::atomic::Ordering::*, time::Duration};

use fleetcap_proto::Moment;
use tokio::sync::{Notify, futures::Notified};

pub use control::Usage;
pub use waiters::Place;
use waiters::Waiters;
use word::{ONE_ADMISSION, ONE_CALL, Word};

use crate::{
    clock::Clock,
    sync::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Mutex},
};

/// At most one call in each such interval is timed: all of them at low rates, and next to none at high ones.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(2);
/// How often the admissions in the word are carried over, well before they can wrap.
const CARRY: u64 = 1 << 16;

pub struct Pool {
    word: OwnCacheLine<AtomicU64>,

    admit_until: AtomicU64,
    /// Rises when running calls are told that their lease is lost.
    generation: AtomicU32,
    keep_idle: AtomicU32,
    sample_at: AtomicU64,
    lost_at: AtomicU64,
    standing: AtomicU8,
    quiet_until: AtomicU64,

    /// The lease's permits, for metrics only.
    permits: AtomicU32,
    admissions_carried: AtomicU64,
    admitted_after_waiting: AtomicU64,
    refused: AtomicU32,
    /// Misses by callers that did not stay to wait.
    unattended_misses: AtomicU32,
    timed_calls: AtomicU32,
    timed_nanos: AtomicU64,

    waiters: Mutex<Waiters>,
    changed: Notify,
    rung: AtomicBool,
    bell: Box<dyn Fn() + Send + Sync>,
}

/// Keeps the fields that are only read out of the line that threads fight over.
#[repr(align(128))]
struct OwnCacheLine<T>(T);

/// The right to one call. It must go back through [`Pool::release`], exactly once.
#[derive(Debug)]
pub struct Ticket {
    generation: u32,
    timed_from: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    Full,
    NoLease,
    UnknownLimit,
    ShuttingDown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The first lease is on its way.
    Starting,
    Leased,
    NoLease,
    UnknownLimit,
    ShuttingDown,
}

impl Pool {
    /// `bell` tells the protocol that the pool needs attention. It may be called from any thread.
    pub fn new(bell: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            word: OwnCacheLine(AtomicU64::new(0)),
            admit_until: AtomicU64::new(0),
            generation: AtomicU32::new(0),
            keep_idle: AtomicU32::new(u32::MAX),
            sample_at: AtomicU64::new(0),
            lost_at: AtomicU64::new(0),
            standing: AtomicU8::new(Standing::Starting as u8),
            quiet_until: AtomicU64::new(0),
            permits: AtomicU32::new(0),
            admissions_carried: AtomicU64::new(0),
            admitted_after_waiting: AtomicU64::new(0),
            refused: AtomicU32::new(0),
            unattended_misses: AtomicU32::new(0),
            timed_calls: AtomicU32::new(0),
            timed_nanos: AtomicU64::new(0),
            waiters: Mutex::new(Waiters::default()),
            changed: Notify::new(),
            rung: AtomicBool::new(false),
            bell: Box::new(bell),
        }
    }

    /// Takes an idle permit. After `Full`, call either [`Self::note_miss`] or [`Self::wait`].
    #[inline]
    pub fn try_acquire(&self, clock: &impl Clock) -> Result<Ticket, Refusal> {
        // Read first, so that a ticket taken while its lease is ending is born lost.
        let generation = self.generation.load(Acquire);
        // The caller reads the clock itself: after a pause it may run before any timer does.
        let soon = clock.now_at_most();
        if soon.0 >= self.admit_until.load(Acquire) {
            self.check_lease(clock.now())?;
        }
        let admit = |word| {
            let admissible = Word(word).idle() > 0 && !Word(word).has_waiters();
            admissible.then(|| word.wrapping_add(ONE_CALL + ONE_ADMISSION))
        };
        let before = Word(self.word.0.fetch_update(AcqRel, Relaxed, admit).map_err(|_| Refusal::Full)?);
        if before.admissions() % CARRY == CARRY - 1 {
            self.admissions_carried.fetch_add(CARRY, Release);
        }
        Ok(Ticket { generation, timed_from: self.sample(soon, clock) })
    }

    /// Returns how long the permit was held, if this call was timed.
    #[inline]
    pub fn release(&self, ticket: &Ticket, clock: &impl Clock) -> Option<Duration> {
        self.vacate();
        let held = ticket.timed_from.map(|from| clock.now().since(from))?;
        self.timed_nanos.fetch_add(held.as_nanos() as u64, Relaxed);
        self.timed_calls.fetch_add(1, Relaxed);
        Some(held)
    }

    /// Asks for a permit on behalf of a caller that was refused and may try again.
    pub fn note_miss(&self, now: Moment) {
        self.refused.fetch_add(1, Relaxed);
        if !self.is_quiet(now) {
            self.unattended_misses.fetch_add(1, Relaxed);
            self.ring();
        }
    }

    pub fn is_lost(&self, ticket: &Ticket, clock: &impl Clock) -> bool {
        let lost_at = Moment(self.lost_at.load(Acquire));
        let overdue = clock.now_at_most() >= lost_at && clock.now() >= lost_at;
        overdue || ticket.generation != self.generation.load(Acquire)
    }

    /// Fails unless calls may be admitted now.
    pub fn check_lease(&self, now: Moment) -> Result<(), Refusal> {
        if now.0 < self.admit_until.load(Acquire) {
            return Ok(());
        }
        Err(match self.standing() {
            Standing::UnknownLimit => Refusal::UnknownLimit,
            Standing::ShuttingDown => Refusal::ShuttingDown,
            Standing::Starting | Standing::Leased | Standing::NoLease => Refusal::NoLease,
        })
    }

    pub fn standing(&self) -> Standing {
        use Standing::*;
        [Starting, Leased, NoLease, UnknownLimit, ShuttingDown][usize::from(self.standing.load(Acquire))]
    }

    /// Completes when the standing changes or the lease is lost, counting from this call and not the first poll.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub fn in_flight(&self) -> u32 {
        self.load().in_flight()
    }

    pub fn permits(&self) -> u32 {
        self.permits.load(Relaxed)
    }

    pub fn admitted(&self) -> u64 {
        let carried = self.admissions_carried.load(Acquire);
        self.load().admissions_since(carried) + self.admitted_after_waiting.load(Relaxed)
    }

    fn load(&self) -> Word {
        Word(self.word.0.load(Acquire))
    }

    #[inline]
    fn vacate(&self) {
        let after = Word(self.word.0.fetch_sub(ONE_CALL, AcqRel) - ONE_CALL);
        if after.has_waiters() {
            self.serve_waiters();
        }
        let recalled = after.in_flight() >= after.allowed();
        if recalled || after.idle() > self.keep_idle.load(Relaxed) {
            self.ring();
        }
    }

    #[inline]
    fn sample(&self, soon: Moment, clock: &impl Clock) -> Option<Moment> {
        (soon.0 >= self.sample_at.load(Relaxed)).then(|| {
            self.sample_at.store((soon + SAMPLE_INTERVAL).0, Relaxed);
            clock.now()
        })
    }

    fn is_quiet(&self, now: Moment) -> bool {
        now.0 < self.quiet_until.load(Relaxed)
    }

    fn ring(&self) {
        if !self.rung.swap(true, AcqRel) {
            (self.bell)();
        }
    }
}

impl Ticket {
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.timed_from.is_some()
    }
}
