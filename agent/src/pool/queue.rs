//! Those who wait for a semaphore, in the order in which they came.

use std::{
    collections::{BTreeMap, BTreeSet},
    task::Waker,
};

use fleetcap_proto::{Moment, bounds::MAX_WAITS_PER_CLAIM};

use super::{Refusal, Taken};

#[derive(Default)]
pub struct Queue {
    line: BTreeMap<u64, Entry>,
    /// What each that has left the line will find. A shadow that was refused finds nothing.
    outcomes: BTreeMap<u64, Result<Taken, Refusal>>,
    /// Those in line that wait only for the leader's answer, with when they need it.
    borrowers: BTreeMap<u64, Moment>,
    /// Those of them that would queue if there were room, with how long a queue each accepts.
    overflow: BTreeMap<u64, usize>,
    /// How many in line have a place in the queue. One whose time is up keeps it while it borrows.
    queued: usize,
    /// The permits that all in line wait for, and the borrowers among them.
    permits: u64,
    borrowed_permits: u64,
    /// Those that wait for more than one, by how many.
    heavy: BTreeSet<(u32, u64)>,
    last_number: u64,
    pub shadows: ShadowCounts,
    /// The permits of lasting shadows and of debts.
    pub unclaimed: Vec<Taken>,
}

struct Entry {
    kind: Kind,
    permits: u32,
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
    /// What a call cost beyond its estimate. It waits like a queued shadow, and takes no room in the queue.
    Debt,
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
    /// The permits that those wait for, that the rest do, and that the first in line does.
    pub queued_permits: u32,
    pub borrowed_permits: u32,
    pub first_permits: u32,
    /// When the first in line came, and the same if it is a caller.
    pub first: Option<Moment>,
    pub since: Option<Moment>,
}

/// The head of the line.
pub struct Front {
    /// When each of the first few came, and how many permits it waits for.
    pub arrivals: Vec<Moment>,
    pub costs: Vec<u32>,
    /// Of all in line.
    pub highest_cost: u32,
    /// When the first that only borrows needs its answer.
    pub answer_by: Moment,
}

impl Waiting {
    pub fn all(&self) -> u32 {
        self.callers + self.shadows
    }

    pub fn permits(&self) -> u32 {
        self.queued_permits.saturating_add(self.borrowed_permits)
    }
}

impl Queue {
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// Its number, and how many permits it waits for.
    pub fn first(&self) -> Option<(u64, u32)> {
        self.line.first_key_value().map(|(number, entry)| (*number, entry.permits))
    }

    pub fn numbers(&self) -> Vec<u64> {
        self.line.keys().copied().collect()
    }

    pub fn borrowers(&self) -> Vec<u64> {
        self.borrowers.keys().copied().collect()
    }

    /// Of the first borrowers that together wait for so many permits, those that wait for more than `room`.
    pub fn first_borrowers(&self, permits: u32, room: u32) -> Vec<u64> {
        let costs = self.borrowers.keys().map(|number| (*number, self.line[number].permits));
        let first = costs.scan(0u32, |sum, (number, cost)| {
            *sum = sum.saturating_add(cost);
            (*sum <= permits).then_some((number, cost))
        });
        first.filter(|(_, cost)| *cost > room).map(|(number, _)| number).collect()
    }

    pub fn heavier_than(&self, permits: u32) -> Vec<u64> {
        self.heavy.range((permits, u64::MAX)..).map(|(_, number)| *number).collect()
    }

    pub fn front(&self) -> Front {
        let first_few = || self.line.values().take(MAX_WAITS_PER_CLAIM);
        Front {
            arrivals: first_few().map(|entry| entry.since).collect(),
            costs: first_few().map(|entry| entry.permits).collect(),
            highest_cost: self.heavy.last().map_or(1, |(permits, _)| *permits),
            answer_by: self.borrowers.values().next().copied().unwrap_or_default(),
        }
    }

    pub fn waiting(&self) -> Waiting {
        let first = self.line.values().next();
        Waiting {
            callers: self.line.len() as u32 - self.shadows.waiting,
            shadows: self.shadows.waiting,
            queued: (self.line.len() - self.borrowers.len()) as u32,
            queued_permits: (self.permits - self.borrowed_permits).try_into().unwrap_or(u32::MAX),
            borrowed_permits: self.borrowed_permits.try_into().unwrap_or(u32::MAX),
            first_permits: first.map_or(0, |entry| entry.permits),
            first: first.map(|entry| entry.since),
            since: first.filter(|entry| entry.kind == Kind::Caller).map(|entry| entry.since),
        }
    }

    pub fn push(
        &mut self,
        since: Moment,
        until: Moment,
        kind: Kind,
        permits: u32,
        queue_limit: usize,
    ) -> Place {
        let queued = self.queued < queue_limit;
        self.last_number += 1;
        if !queued && queue_limit > 0 && kind == Kind::Caller {
            self.overflow.insert(self.last_number, queue_limit);
        }
        self.queued += usize::from(queued);
        self.shadows.waiting += u32::from(kind != Kind::Caller);
        self.line.insert(self.last_number, Entry { kind, permits, queued, since, waker: None });
        self.permits += u64::from(permits);
        self.heavy.extend((permits > 1).then_some((permits, self.last_number)));
        if !queued && kind != Kind::Debt {
            self.add_borrower(self.last_number, until);
        }
        Place { number: self.last_number, kind, queued }
    }

    /// Gives the queue's free places to those that found it full and still wait for their answer. Says whom to wake.
    pub fn fill(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        while let Some(first) = self.overflow.first_entry().filter(|first| self.queued < *first.get()) {
            let (number, _) = first.remove_entry();
            self.remove_borrower(number);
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
        self.add_borrower(place.number, answer_by);
    }

    /// Takes one out of the line, and gives whom to wake.
    pub fn decide(&mut self, number: u64, outcome: Result<Taken, Refusal>) -> Option<Waker> {
        let entry = self.remove(number)?;
        match (entry.kind, outcome) {
            (Kind::Shadow | Kind::LastingShadow, Err(_)) => self.shadows.refused += 1,
            (Kind::Debt, Err(_)) => {}
            (Kind::LastingShadow | Kind::Debt, Ok(taken)) => self.unclaimed.push(taken),
            (kind, outcome) => {
                self.shadows.served += u32::from(kind == Kind::Shadow);
                self.outcomes.insert(number, outcome);
            }
        }
        entry.waker
    }

    /// `None` while it is in line.
    pub fn poll(&mut self, place: &mut Place, waker: &Waker) -> Option<Result<Taken, Refusal>> {
        if let Some(entry) = self.line.get_mut(&place.number) {
            entry.waker = Some(waker.clone());
            place.queued = entry.queued;
        }
        self.outcomes.remove(&place.number)
    }

    /// Gives the permits that had been set aside for it, if any.
    pub fn leave(&mut self, place: Place) -> Option<Taken> {
        self.remove(place.number);
        let taken = self.outcomes.remove(&place.number)?.ok()?;
        self.shadows.served -= u32::from(place.kind == Kind::Shadow);
        Some(taken)
    }

    fn add_borrower(&mut self, number: u64, answer_by: Moment) {
        if let Some(entry) = self.line.get(&number)
            && self.borrowers.insert(number, answer_by).is_none()
        {
            self.borrowed_permits += u64::from(entry.permits);
        }
    }

    fn remove_borrower(&mut self, number: u64) {
        if self.borrowers.remove(&number).is_some() {
            self.borrowed_permits -= u64::from(self.line[&number].permits);
        }
    }

    fn remove(&mut self, number: u64) -> Option<Entry> {
        self.remove_borrower(number);
        let entry = self.line.remove(&number)?;
        self.permits -= u64::from(entry.permits);
        self.heavy.remove(&(entry.permits, number));
        self.overflow.remove(&number);
        self.queued -= usize::from(entry.queued);
        self.shadows.waiting -= u32::from(entry.kind != Kind::Caller);
        Some(entry)
    }
}
