//! Callers that wait for a permit, served first come first.

use std::{
    collections::BTreeMap,
    sync::{PoisonError, atomic::Ordering::*},
    task::{Poll, Waker},
};

use fleetcap_proto::Moment;

use super::{
    Pool, Refusal, Ticket,
    word::{ONE_CALL, WAITERS, Word},
};
use crate::sync::MutexGuard;

#[derive(Default)]
pub struct Waiters {
    /// By place. The word's flag is set exactly while this is not empty.
    line: BTreeMap<u64, Waiter>,
    /// What each waiter that has left the line will find: a permit of some generation, or a refusal.
    outcomes: BTreeMap<u64, Result<u32, Refusal>>,
    queued: usize,
    next_place: u64,
}

struct Waiter {
    waker: Option<Waker>,
    queued: bool,
}

/// A place in the line. It must be polled until ready, or else given to [`Pool::leave`].
#[derive(Debug)]
pub struct Place {
    number: u64,
    queued: bool,
}

impl Place {
    /// A queued caller waits on when the limit is saturated; any other is refused then.
    pub fn is_queued(&self) -> bool {
        self.queued
    }
}

impl Waiters {
    fn remove(&mut self, number: u64) -> Option<Waiter> {
        self.line.remove(&number).inspect(|waiter| self.queued -= usize::from(waiter.queued))
    }

    fn settle(&mut self, number: u64, outcome: Result<u32, Refusal>) -> Option<Waker> {
        self.outcomes.insert(number, outcome);
        self.remove(number)?.waker
    }
}

impl Pool {
    /// Joins the line, as a queued caller if fewer than `queue_limit` are.
    pub fn wait(&self, now: Moment, queue_limit: usize) -> Result<Place, Refusal> {
        let mut waiters = self.lock();
        self.check_lease(now)?;
        let (quiet, queued) = (self.is_quiet(now), waiters.queued < queue_limit);
        if quiet && !queued {
            self.refused.fetch_add(1, Relaxed);
            return Err(Refusal::Full);
        }
        let number = waiters.next_place;
        waiters.next_place += 1;
        waiters.queued += usize::from(queued);
        waiters.line.insert(number, Waiter { waker: None, queued });
        // A release from now on sees the flag, and one before now left its permit for `serve` to find.
        self.word.0.fetch_or(WAITERS, AcqRel);
        self.serve(waiters, Vec::new());
        self.ring();
        Ok(Place { number, queued })
    }

    pub fn poll_place(&self, place: &Place, now: Moment, waker: &Waker) -> Poll<Result<Ticket, Refusal>> {
        let mut waiters = self.lock();
        let Some(outcome) = waiters.outcomes.remove(&place.number) else {
            waiters.line.entry(place.number).and_modify(|waiter| waiter.waker = Some(waker.clone()));
            return Poll::Pending;
        };
        drop(waiters);
        Poll::Ready(outcome.and_then(|generation| self.collect(generation, now)))
    }

    /// Gives up a place. A permit that had just arrived for it goes to the next in line.
    pub fn leave(&self, place: &Place) {
        let mut waiters = self.lock();
        let outcome = waiters.outcomes.remove(&place.number);
        if waiters.remove(place.number).is_some() {
            self.refused.fetch_add(1, Relaxed);
        }
        self.serve(waiters, Vec::new());
        if matches!(outcome, Some(Ok(_))) {
            self.vacate();
        }
    }

    /// How many are waiting, and whether any of them is queued.
    pub fn waiting(&self) -> (u32, bool) {
        if !self.load().has_waiters() {
            return (0, false);
        }
        let waiters = self.lock();
        (waiters.line.len() as u32, waiters.queued > 0)
    }

    /// `Full` spares those that are queued.
    pub(super) fn refuse_waiters(&self, refusal: Refusal) {
        let mut waiters = self.lock();
        let refused = waiters.line.iter().filter(|(_, waiter)| !waiter.queued || refusal != Refusal::Full);
        let numbers: Vec<_> = refused.map(|(number, _)| *number).collect();
        self.refused.fetch_add(numbers.len() as u32, Relaxed);
        let wakers = numbers.into_iter().filter_map(|number| waiters.settle(number, Err(refusal))).collect();
        self.serve(waiters, wakers);
    }

    #[cold]
    pub(super) fn serve_waiters(&self) {
        self.serve(self.lock(), Vec::new());
    }

    /// Hands idle permits to the head of the line. Wakers run other people's code, so the lock is let go first.
    fn serve(&self, mut waiters: MutexGuard<'_, Waiters>, mut wakers: Vec<Waker>) {
        while let Some(&number) = waiters.line.keys().next() {
            let generation = self.generation.load(Acquire);
            let take = |word| (Word(word).idle() > 0).then(|| word + ONE_CALL);
            if self.word.0.fetch_update(AcqRel, Acquire, take).is_err() {
                break;
            }
            wakers.extend(waiters.settle(number, Ok(generation)));
        }
        if waiters.line.is_empty() {
            self.word.0.fetch_and(!WAITERS, AcqRel);
        }
        drop(waiters);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Any time may have passed since the permit was set aside, so the lease is checked only now.
    fn collect(&self, generation: u32, now: Moment) -> Result<Ticket, Refusal> {
        let ticket = Ticket { generation, timed_from: self.sample(now, &now) };
        let valid = self.check_lease(now).and(if self.is_lost(&ticket, &now) {
            Err(Refusal::NoLease)
        } else {
            Ok(())
        });
        valid.inspect_err(|_| self.vacate())?;
        self.admitted_after_waiting.fetch_add(1, Relaxed);
        Ok(ticket)
    }

    fn lock(&self) -> MutexGuard<'_, Waiters> {
        self.waiters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
