//! The permits of one slot in one pod.
//!
//! Acquire is a deadline check and a compare-and-swap; release is one subtraction. Neither takes a lock unless
//! someone is waiting. The pool knows only how many calls are *allowed*: what the lease holds beyond that, and
//! has yet to give back, is the protocol's business. `control` is the protocol's side, `waiters` the slow path,
//! and `gate` what all the pools of one limit share.

mod ages;
mod control;
mod gate;
mod registry;
mod waiters;
mod word;

use std::{
    sync::{Arc, Weak, atomic::Ordering::*},
    time::Duration,
};

use fleetcap_proto::{Moment, SlotName};

use ages::Ages;
pub use control::Usage;
pub use gate::{Gate, Generation, Standing};
pub use registry::Totals;
use waiters::Waiters;
pub use waiters::{Patience, Place, Waiting};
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
    gate: Arc<Gate>,
    name: SlotName,
    this: Weak<Self>,

    keep_idle: AtomicU32,
    sample_at: AtomicU64,
    ages: Ages,
    quiet_until: AtomicU64,
    /// Why the leader last had nothing to give, as a place in [`SHORTAGES`].
    shortage: AtomicU8,

    /// The lease's permits, for metrics only.
    permits: AtomicU32,
    admissions_carried: AtomicU64,
    admitted_slowly: AtomicU64,
    admissions_taken: AtomicU64,
    refused: AtomicU32,
    would_refuse: AtomicU64,
    would_refuse_taken: AtomicU64,
    /// Calls that `observe` let through, and that have no permit.
    unpermitted: AtomicU32,
    /// Misses by callers that did not stay to wait.
    unattended_misses: AtomicU32,
    timed_calls: AtomicU32,
    timed_nanos: AtomicU64,

    waiters: Mutex<Waiters>,
    rung: AtomicBool,
}

/// Keeps the fields that are only read out of the line that threads fight over.
#[repr(align(128))]
struct OwnCacheLine<T>(T);

/// The right to one call. It must go back through [`Pool::release`], exactly once.
#[derive(Debug)]
pub struct Ticket {
    stamp: Stamp,
    timed_from: Option<Moment>,
    /// Set if only `observe` let it through: the place in line that it would have had.
    observed: Option<u64>,
}

/// When a permit was taken.
#[derive(Clone, Copy, Debug)]
struct Stamp {
    generation: Generation,
    era: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    Full,
    NoLease,
    UnknownLimit,
    UnknownClass,
    Unauthorized,
    ShuttingDown,
}

const SHORTAGES: [Refusal; 3] = [Refusal::Full, Refusal::UnknownClass, Refusal::Unauthorized];

impl Pool {
    fn new(gate: Arc<Gate>, name: SlotName) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            word: OwnCacheLine(AtomicU64::new(0)),
            gate,
            name,
            this: this.clone(),
            keep_idle: AtomicU32::new(u32::MAX),
            sample_at: AtomicU64::new(0),
            ages: Ages::new(),
            quiet_until: AtomicU64::new(0),
            shortage: AtomicU8::new(0),
            permits: AtomicU32::new(0),
            admissions_carried: AtomicU64::new(0),
            admitted_slowly: AtomicU64::new(0),
            admissions_taken: AtomicU64::new(0),
            refused: AtomicU32::new(0),
            would_refuse: AtomicU64::new(0),
            would_refuse_taken: AtomicU64::new(0),
            unpermitted: AtomicU32::new(0),
            unattended_misses: AtomicU32::new(0),
            timed_calls: AtomicU32::new(0),
            timed_nanos: AtomicU64::new(0),
            waiters: Mutex::new(Waiters::default()),
            rung: AtomicBool::new(false),
        })
    }

    /// Takes an idle permit. After `Full`, call [`Self::admit_if_observing`], and then either
    /// [`Self::note_miss`] or [`Self::wait`].
    #[inline]
    pub fn try_acquire(&self, clock: &impl Clock) -> Result<Ticket, Refusal> {
        // Read first, so that a ticket taken while its lease is ending is born lost.
        let generation = self.gate.generation();
        // The caller reads the clock itself: after a pause it may run before any timer does.
        let soon = clock.now_at_most();
        if !self.gate.admits_at(soon) {
            self.gate.check_lease(clock.now())?;
        }
        let admit = |word| {
            let admissible = Word(word).idle() > 0 && !Word(word).has_waiters();
            admissible.then(|| word.wrapping_add(ONE_CALL + ONE_ADMISSION))
        };
        let era = self.ages.era();
        let before = Word(self.word.0.fetch_update(AcqRel, Relaxed, admit).map_err(|_| Refusal::Full)?);
        if before.admissions() % CARRY == CARRY - 1 {
            self.admissions_carried.fetch_add(CARRY, Release);
        }
        let stamp = Stamp { generation, era: before.era(era) };
        Ok(Ticket { stamp, timed_from: self.sample(soon, clock), observed: None })
    }

    /// Returns how long the permit was held, if this call was timed.
    #[inline]
    pub fn release(&self, ticket: &Ticket, clock: &impl Clock) -> Option<Duration> {
        match ticket.observed {
            None => self.vacate(ticket.stamp),
            Some(place) => self.end_observed(place),
        }
        ticket.timed_from.map(|from| self.note_hold(clock.now().since(from)))
    }

    /// Asks for a permit on behalf of a caller that was refused and may try again, and says what to tell it.
    pub fn note_miss(&self, now: Moment) -> Refusal {
        self.refused.fetch_add(1, Relaxed);
        if !self.is_quiet(now) {
            self.unattended_misses.fetch_add(1, Relaxed);
            self.ring();
        }
        self.shortage()
    }

    pub fn is_lost(&self, ticket: &Ticket, clock: &impl Clock) -> bool {
        self.gate.is_lost(ticket.generation(), clock)
    }

    #[inline]
    pub fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    pub fn name(&self) -> &SlotName {
        &self.name
    }

    /// Calls that hold a permit.
    pub fn in_flight(&self) -> u32 {
        self.load().in_flight()
    }

    /// Those, and the calls that run without one under `observe`.
    pub fn running(&self) -> u32 {
        self.in_flight() + self.unpermitted.load(Relaxed)
    }

    pub fn permits(&self) -> u32 {
        self.permits.load(Relaxed)
    }

    pub fn admitted(&self) -> u64 {
        let carried = self.admissions_carried.load(Acquire);
        self.load().admissions_since(carried) + self.admitted_slowly.load(Relaxed)
    }

    /// Has the protocol look at this pool.
    pub fn ring(&self) {
        // A ring that is dropped is made up for when the pool is next sampled.
        if !self.rung.swap(true, AcqRel) && !self.this.upgrade().is_some_and(|this| self.gate.ring(this)) {
            self.rung.store(false, Release);
        }
    }

    fn load(&self) -> Word {
        Word(self.word.0.load(Acquire))
    }

    #[inline]
    fn vacate(&self, stamp: Stamp) {
        let era = self.ages.era();
        let after = Word(self.word.0.fetch_sub(ONE_CALL, AcqRel) - ONE_CALL);
        self.ages.note_end(stamp.era, after.era(era));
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

    #[cold]
    fn note_hold(&self, held: Duration) -> Duration {
        self.timed_nanos.fetch_add(held.as_nanos() as u64, Relaxed);
        self.timed_calls.fetch_add(1, Relaxed);
        self.gate.note_hold(held);
        held
    }

    fn is_quiet(&self, now: Moment) -> bool {
        now.0 < self.quiet_until.load(Relaxed)
    }

    fn shortage(&self) -> Refusal {
        SHORTAGES[usize::from(self.shortage.load(Relaxed))]
    }
}

impl Ticket {
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.timed_from.is_some()
    }

    #[inline]
    pub fn generation(&self) -> Generation {
        self.stamp.generation
    }
}
