//! Observe mode: every call runs, and those that would have been refused are counted.
//!
//! A call that finds no permit runs at once, and a *shadow* of it waits in line. What becomes of the shadow is what
//! would have become of the call.

use std::{collections::BTreeSet, sync::atomic::Ordering::*};

use fleetcap_proto::Moment;

use super::{Refusal, Semaphore, Taken, queue::Place};
use crate::sync::{AtomicU32, AtomicU64, Mutex};

const ON: u64 = 1 << 63;

/// Whether a limit observes, and the calls running that this let through. They share a word, so that no call slips in
/// once it is off.
#[derive(Default)]
pub struct ObserveSwitch(AtomicU64);

/// One pool's observed calls.
pub struct Observer {
    calls: AtomicU32,
    /// Calls that would not even have waited.
    refused_at_once: AtomicU64,
    /// The places of shadows, by when they give up.
    deadlines: Mutex<BTreeSet<(Moment, u64)>>,
}

#[derive(Debug)]
pub struct Shadow {
    pub place: Place,
    pub until: Moment,
}

impl ObserveSwitch {
    pub fn is_on(&self) -> bool {
        self.0.load(Acquire) & ON != 0
    }

    pub fn running_calls(&self) -> u64 {
        self.0.load(Acquire) & !ON
    }

    /// Says whether it was on before.
    pub(super) fn set(&self, on: bool) -> bool {
        (if on { self.0.fetch_or(ON, AcqRel) } else { self.0.fetch_and(!ON, AcqRel) }) & ON != 0
    }

    /// Counts a call, unless it is off.
    pub(super) fn try_begin_call(&self) -> bool {
        self.0.fetch_update(AcqRel, Acquire, |word| (word & ON != 0).then_some(word + 1)).is_ok()
    }

    /// Says how many are left.
    pub(super) fn end_call(&self) -> u64 {
        (self.0.fetch_sub(1, AcqRel) & !ON) - 1
    }
}

impl Observer {
    pub fn new() -> Self {
        Self {
            calls: AtomicU32::new(0),
            refused_at_once: AtomicU64::new(0),
            deadlines: Mutex::new(BTreeSet::new()),
        }
    }

    /// With no shadow, the call would have been refused.
    pub fn begin_call(&self, shadow: Option<&Shadow>) {
        self.calls.fetch_add(1, Relaxed);
        match shadow {
            Some(shadow) => self.watch(shadow),
            None => _ = self.refused_at_once.fetch_add(1, Relaxed),
        }
    }

    /// Has it leave the line when its time is up.
    pub fn watch(&self, shadow: &Shadow) {
        self.deadlines.lock().insert((shadow.until, shadow.place.number));
    }

    /// Gives the permits that its shadow had got, which must then be released.
    pub fn end_call(&self, shadow: Option<Shadow>, semaphore: &Semaphore) -> Option<Taken> {
        self.calls.fetch_sub(1, Relaxed);
        let Shadow { place, until } = shadow?;
        self.deadlines.lock().remove(&(until, place.number));
        semaphore.leave(place)
    }

    /// A shadow has no caller to give up for it. Returns when the next one is due to.
    pub fn expire_shadows(&self, now: Moment, semaphore: &Semaphore) -> Moment {
        let mut deadlines = self.deadlines.lock();
        if semaphore.waiting().shadows == 0 {
            deadlines.clear();
            return Moment::NEVER;
        }
        let later = deadlines.split_off(&(now, u64::MAX));
        let next = later.first().map_or(Moment::NEVER, |(until, _)| *until);
        let due = std::mem::replace(&mut *deadlines, later);
        drop(deadlines);
        semaphore.refuse(Refusal::Full, |_| due.into_iter().map(|(_, number)| number).collect());
        next
    }

    pub fn calls_without_permit(&self, semaphore: &Semaphore) -> u32 {
        match self.calls.load(Relaxed) {
            0 => 0,
            calls => calls.saturating_sub(semaphore.shadows().served),
        }
    }

    pub fn would_refuse(&self, semaphore: &Semaphore) -> u64 {
        self.refused_at_once.load(Relaxed) + semaphore.shadows().refused
    }
}
