//! What all of one limit's pools in a pod share: whether their lease lets calls in.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32 as Tally, Ordering::*},
    },
    time::Duration,
};

use fleetcap_proto::{Moment, holds};
use tokio::sync::{Notify, futures::Notified};

use super::{Pool, Refusal, registry::Registry};
use crate::{
    clock::Clock,
    sync::{AtomicU8, AtomicU32, AtomicU64},
};

const OBSERVING: u64 = 1 << 63;

pub struct Gate {
    limit: Arc<str>,
    admit_until: AtomicU64,
    generation: AtomicU32,
    lost_at: AtomicU64,
    standing: AtomicU8,
    /// A flag, and the calls running that it let through. In one word, so that none slips in once it is off.
    observed: AtomicU64,
    changed: Notify,
    holds: Box<[Tally]>,
    pub(super) registry: Registry,
    bell: Box<dyn Fn(Arc<Pool>) -> bool + Send + Sync>,
}

/// Rises when running calls are told that their lease is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The first lease is on its way.
    Starting,
    Leased,
    NoLease,
    UnknownLimit,
    ShuttingDown,
    Unauthorized,
}

impl Gate {
    /// `bell` passes the protocol a pool that needs attention, from any thread, and says whether it could.
    pub fn new(limit: &str, bell: impl Fn(Arc<Pool>) -> bool + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            limit: limit.into(),
            admit_until: AtomicU64::new(0),
            generation: AtomicU32::new(0),
            lost_at: AtomicU64::new(0),
            standing: AtomicU8::new(Standing::Starting as u8),
            observed: AtomicU64::new(0),
            changed: Notify::new(),
            holds: (0..holds::BUCKETS).map(|_| Tally::new(0)).collect(),
            registry: Registry::default(),
            bell: Box::new(bell),
        })
    }

    pub fn limit(&self) -> &Arc<str> {
        &self.limit
    }

    /// Fails unless calls may be admitted now.
    pub fn check_lease(&self, now: Moment) -> Result<(), Refusal> {
        if self.admits_at(now) {
            return Ok(());
        }
        Err(match self.standing() {
            Standing::UnknownLimit => Refusal::UnknownLimit,
            Standing::Unauthorized => Refusal::Unauthorized,
            Standing::ShuttingDown => Refusal::ShuttingDown,
            Standing::Starting | Standing::Leased | Standing::NoLease => Refusal::NoLease,
        })
    }

    pub fn is_lost(&self, generation: Generation, clock: &impl Clock) -> bool {
        let lost_at = Moment(self.lost_at.load(Acquire));
        let overdue = clock.now_at_most() >= lost_at && clock.now() >= lost_at;
        overdue || generation != self.generation()
    }

    pub fn standing(&self) -> Standing {
        use Standing::*;
        [Starting, Leased, NoLease, UnknownLimit, ShuttingDown, Unauthorized]
            [usize::from(self.standing.load(Acquire))]
    }

    /// Completes when the standing changes or the lease is lost, counting from this call and not the first poll.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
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
            self.pools().iter().for_each(|pool| pool.refuse_waiters(refusal));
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

    pub fn set_observing(&self, observing: bool) {
        if !observing {
            self.observed.fetch_and(!OBSERVING, AcqRel);
        } else if self.observed.fetch_or(OBSERVING, AcqRel) & OBSERVING == 0 {
            // Each of them then tries again, and is let through.
            self.pools().iter().for_each(|pool| pool.refuse_all_waiters());
        }
    }

    pub fn is_observing(&self) -> bool {
        self.observed.load(Acquire) & OBSERVING != 0
    }

    /// How many calls that `observe` let through are still running.
    pub fn observed_calls(&self) -> u64 {
        self.observed.load(Acquire) & !OBSERVING
    }

    /// The calls timed since this was last called, by bucket.
    pub fn take_holds(&self) -> BTreeMap<u32, u32> {
        let used = (0..).zip(&self.holds).filter(|(_, calls)| calls.load(Relaxed) > 0);
        used.map(|(bucket, calls)| (bucket, calls.swap(0, Relaxed))).collect()
    }

    #[inline]
    pub(super) fn admits_at(&self, time: Moment) -> bool {
        time.0 < self.admit_until.load(Acquire)
    }

    #[inline]
    pub(super) fn generation(&self) -> Generation {
        Generation(self.generation.load(Acquire))
    }

    pub(super) fn begin_observed(&self) -> bool {
        self.observed
            .fetch_update(AcqRel, Acquire, |word| (word & OBSERVING != 0).then_some(word + 1))
            .is_ok()
    }

    /// Says whether it was the last, which a shutdown may be waiting for.
    pub(super) fn end_observed(&self) -> bool {
        self.observed.fetch_sub(1, AcqRel) & !OBSERVING == 1
    }

    pub(super) fn note_hold(&self, held: Duration) {
        self.holds[holds::bucket_of(held)].fetch_add(1, Relaxed);
    }

    pub(super) fn ring(&self, pool: Arc<Pool>) -> bool {
        (self.bell)(pool)
    }
}
