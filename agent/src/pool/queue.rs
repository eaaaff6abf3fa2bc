//! Those who wait for a semaphore, in the order in which they came.

use std::{collections::BTreeMap, task::Waker};

use fleetcap_proto::{Moment, bounds::MAX_WAITS_PER_CLAIM};

use super::{Refusal, semaphore::Held};

#[derive(Default)]
pub struct Queue {
    line: BTreeMap<u64, Entry>,
    /// What each that has left the line will find. A shadow that was refused finds nothing.
    outcomes: BTreeMap<u64, Result<Held, Refusal>>,
    /// Those in line that wait only for the leader's answer, with when they need it.
    borrowers: BTreeMap<u64, Moment>,
    /// Those of them that would queue if there were room, with how long a queue each accepts.
    overflow: BTreeMap<u64, usize>,
    /// How many in line have a place in the queue. One whose time is up keeps it while it borrows.
    queued: usize,
    last_number: u64,
    pub shadows: ShadowCounts,
    /// The permits of lasting shadows.
    pub unclaimed: Vec<Held>,
}

struct Entry {
    kind: Kind,
    queued: bool,
    since: Moment,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Caller,
    /// Nobody polls it, so what becomes of it is counted.
    Shadow,
    /// A shadow that stays in line when its call has ended.
    LastingShadow,
}

#[derive(Clone, Copy, Default)]
pub struct ShadowCounts {
    pub waiting: u32,
    /// Those that have a permit now.
    pub served: u32,
    /// In all.
    pub refused: u64,
}

/// A place in the line.
#[derive(Debug)]
#[must_use = "a permit that is set aside for it is held until it is polled or left"]
pub struct Place {
    pub(super) number: u64,
    kind: Kind,
    /// One that is queued waits on when the limit is full. Any other waits only for a borrow.
    pub queued: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Waiting {
    pub callers: u32,
    pub shadows: u32,
    /// Of both kinds, those that wait on when the limit is full.
    pub queued: u32,
    /// When the first in line came, and the same if it is a caller.
    pub first: Option<Moment>,
    pub since: Option<Moment>,
}

/// The head of the line.
pub struct Front {
    /// When each of the first few came.
    pub arrivals: Vec<Moment>,
    /// When the first that only borrows needs its answer.
    pub answer_by: Moment,
}

impl Waiting {
    pub fn all(&self) -> u32 {
        self.callers + self.shadows
    }
}

impl Queue {
    pub fn queued(&self) -> usize {
        self.queued
    }

    pub fn first(&self) -> Option<u64> {
        self.line.keys().next().copied()
    }

    pub fn numbers(&self) -> Vec<u64> {
        self.line.keys().copied().collect()
    }

    pub fn first_borrowers(&self, most: u32) -> Vec<u64> {
        self.borrowers.keys().take(most as usize).copied().collect()
    }

    pub fn front(&self) -> Front {
        Front {
            arrivals: self.line.values().take(MAX_WAITS_PER_CLAIM).map(|entry| entry.since).collect(),
            answer_by: self.borrowers.values().next().copied().unwrap_or_default(),
        }
    }

    pub fn waiting(&self) -> Waiting {
        let first = self.line.values().next();
        Waiting {
            callers: self.line.len() as u32 - self.shadows.waiting,
            shadows: self.shadows.waiting,
            queued: (self.line.len() - self.borrowers.len()) as u32,
            first: first.map(|entry| entry.since),
            since: first.filter(|entry| entry.kind == Kind::Caller).map(|entry| entry.since),
        }
    }

    pub fn push(&mut self, since: Moment, until: Moment, kind: Kind, queue_limit: usize) -> Place {
        let queued = self.queued < queue_limit;
        self.last_number += 1;
        if !queued && queue_limit > 0 && kind == Kind::Caller {
            self.overflow.insert(self.last_number, queue_limit);
        }
        self.borrowers.extend((!queued).then_some((self.last_number, until)));
        self.queued += usize::from(queued);
        self.shadows.waiting += u32::from(kind != Kind::Caller);
        self.line.insert(self.last_number, Entry { kind, queued, since, waker: None });
        Place { number: self.last_number, kind, queued }
    }

    /// Gives the queue's free places to those that found it full and still wait for their answer. Says whom to wake.
    pub fn fill(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        while let Some(first) = self.overflow.first_entry().filter(|first| self.queued < *first.get()) {
            let (number, _) = first.remove_entry();
            self.borrowers.remove(&number);
            self.queued += 1;
            let entry = self.line.get_mut(&number).expect("it leaves the overflow with the line");
            entry.queued = true;
            wakers.extend(entry.waker.take());
        }
        wakers
    }

    pub fn take_wakers(&mut self) -> Vec<Waker> {
        self.line.values_mut().filter_map(|entry| entry.waker.take()).collect()
    }

    /// Makes a borrower of one that was queued. It keeps its place in line.
    pub fn end_wait(&mut self, place: &Place, answer_by: Moment) {
        self.borrowers.extend(self.line.contains_key(&place.number).then_some((place.number, answer_by)));
    }

    /// Takes one out of the line, and gives whom to wake.
    pub fn decide(&mut self, number: u64, outcome: Result<Held, Refusal>) -> Option<Waker> {
        let entry = self.remove(number)?;
        match (entry.kind, outcome) {
            (Kind::Shadow | Kind::LastingShadow, Err(_)) => self.shadows.refused += 1,
            (Kind::LastingShadow, Ok(held)) => self.unclaimed.push(held),
            (kind, outcome) => {
                self.shadows.served += u32::from(kind == Kind::Shadow);
                self.outcomes.insert(number, outcome);
            }
        }
        entry.waker
    }

    /// `None` while it is in line.
    pub fn poll(&mut self, place: &mut Place, waker: &Waker) -> Option<Result<Held, Refusal>> {
        if let Some(entry) = self.line.get_mut(&place.number) {
            entry.waker = Some(waker.clone());
            place.queued = entry.queued;
        }
        self.outcomes.remove(&place.number)
    }

    /// Gives the permit that had been set aside for it, if any.
    pub fn leave(&mut self, place: Place) -> Option<Held> {
        self.remove(place.number);
        let held = self.outcomes.remove(&place.number)?.ok()?;
        self.shadows.served -= u32::from(place.kind == Kind::Shadow);
        Some(held)
    }

    fn remove(&mut self, number: u64) -> Option<Entry> {
        let entry = self.line.remove(&number)?;
        self.borrowers.remove(&number);
        self.overflow.remove(&number);
        self.queued -= usize::from(entry.queued);
        self.shadows.waiting -= u32::from(entry.kind != Kind::Caller);
        Some(entry)
    }
}
