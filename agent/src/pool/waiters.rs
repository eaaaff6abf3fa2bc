//! Callers that wait for a permit, served first come first.
//!
//! Under `observe` a call that finds no permit runs at once, and a shadow of it waits in its stead. What becomes of
//! the shadow is what would have become of the call.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{PoisonError, atomic::Ordering::*},
    task::{Poll, Waker},
    time::Duration,
};

use fleetcap_proto::Moment;

use super::{
    Pool, Refusal, Stamp, Ticket,
    word::{ONE_CALL, WAITERS, Word},
};
use crate::sync::MutexGuard;

#[derive(Default)]
pub struct Waiters {
    /// By place. The word's flag is set exactly while this is not empty.
    line: BTreeMap<u64, Waiter>,
    /// What each waiter that has left the line will find. A shadow that was refused finds nothing.
    outcomes: BTreeMap<u64, Result<Stamp, Refusal>>,
    /// The places of shadows, by when they give up.
    shadows: BTreeSet<(Moment, u64)>,
    queued: usize,
    next_place: u64,
}

struct Waiter {
    waker: Option<Waker>,
    queued: bool,
    since: Moment,
    shadow_until: Option<Moment>,
}

/// How long a caller would wait.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    pub borrow_wait: Duration,
    pub queue_limit: usize,
    pub max_wait: Duration,
}

/// A place in the line. It must be polled until ready, or else given to [`Pool::leave`].
#[derive(Debug)]
pub struct Place {
    number: u64,
    /// A queued caller waits on when the limit is saturated; any other is refused then.
    pub queued: bool,
    pub wait: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Waiting {
    pub callers: u32,
    pub shadows: u32,
    pub any_queued: bool,
    /// When the first in line came, if it is a caller.
    pub since: Option<Moment>,
}

impl Waiters {
    fn remove(&mut self, number: u64) -> Option<Waiter> {
        let waiter = self.line.remove(&number)?;
        self.queued -= usize::from(waiter.queued);
        waiter.shadow_until.map(|until| self.shadows.remove(&(until, number)));
        Some(waiter)
    }

    fn new_place(&mut self, patience: Patience) -> Place {
        self.next_place += 1;
        let queued = self.queued < patience.queue_limit;
        let wait = if queued { patience.max_wait.max(patience.borrow_wait) } else { patience.borrow_wait };
        Place { number: self.next_place, queued, wait }
    }
}

impl Pool {
    /// Joins the line, as a queued caller if the queue has room.
    pub fn wait(&self, now: Moment, patience: Patience) -> Result<Place, Refusal> {
        let mut waiters = self.lock();
        self.gate.check_lease(now)?;
        let place = waiters.new_place(patience);
        if self.is_hopeless(now, &place) {
            self.refused.fetch_add(1, Relaxed);
            return Err(self.shortage());
        }
        self.join(waiters, &place, now, None);
        Ok(place)
    }

    /// Lets a call through with no permit, if the limit only observes.
    #[cold]
    pub fn admit_if_observing(&self, now: Moment, patience: Patience) -> Option<Ticket> {
        let stamp = Stamp { generation: self.gate.generation(), era: 0 };
        if !self.gate.begin_observed() {
            return None;
        }
        self.admitted_slowly.fetch_add(1, Relaxed);
        self.unpermitted.fetch_add(1, Relaxed);
        let mut waiters = self.lock();
        let place = waiters.new_place(patience);
        if self.is_hopeless(now, &place) {
            self.would_refuse.fetch_add(1, Relaxed);
        } else if place.wait.is_zero() {
            self.would_refuse.fetch_add(1, Relaxed);
            self.unattended_misses.fetch_add(1, Relaxed);
            self.ring();
        } else {
            waiters.shadows.insert((now + place.wait, place.number));
            self.join(waiters, &place, now, Some(now + place.wait));
        }
        Some(Ticket { stamp, timed_from: self.sample(now, &now), observed: Some(place.number) })
    }

    pub fn poll_place(&self, place: &Place, now: Moment, waker: &Waker) -> Poll<Result<Ticket, Refusal>> {
        let mut waiters = self.lock();
        let Some(outcome) = waiters.outcomes.remove(&place.number) else {
            waiters.line.entry(place.number).and_modify(|waiter| waiter.waker = Some(waker.clone()));
            return Poll::Pending;
        };
        drop(waiters);
        Poll::Ready(outcome.and_then(|stamp| self.collect(stamp, now)))
    }

    /// Gives up a place. A permit that had just arrived for it goes to the next in line.
    pub fn leave(&self, place: &Place) {
        let (was_in_line, _) = self.withdraw_from_line(place.number);
        self.refused.fetch_add(was_in_line.into(), Relaxed);
    }

    pub fn waiting(&self) -> Waiting {
        if !self.load().has_waiters() {
            return Waiting::default();
        }
        let waiters = self.lock();
        let first = waiters.line.values().next().filter(|waiter| waiter.shadow_until.is_none());
        Waiting {
            callers: (waiters.line.len() - waiters.shadows.len()) as u32,
            shadows: waiters.shadows.len() as u32,
            any_queued: waiters.queued > 0,
            since: first.map(|waiter| waiter.since),
        }
    }

    /// A shadow has no caller to give up for it. Returns when the next one is due to.
    pub fn expire_shadows(&self, now: Moment) -> Moment {
        if !self.load().has_waiters() {
            return Moment::NEVER;
        }
        let mut waiters = self.lock();
        while let Some(&(_, number)) = waiters.shadows.first().filter(|(until, _)| *until <= now) {
            self.settle(&mut waiters, number, Err(Refusal::Full));
        }
        let next = waiters.shadows.first().map_or(Moment::NEVER, |(until, _)| *until);
        self.serve(waiters, Vec::new());
        next
    }

    /// `Full` spares those that are queued.
    pub(super) fn refuse_waiters(&self, refusal: Refusal) {
        self.refuse_where(refusal, |waiter| !waiter.queued || refusal != Refusal::Full);
    }

    pub fn refuse_all_waiters(&self) {
        self.refuse_where(Refusal::Full, |_| true);
    }

    #[cold]
    pub(super) fn serve_waiters(&self) {
        self.serve(self.lock(), Vec::new());
    }

    #[cold]
    pub(super) fn end_observed(&self, number: u64) {
        let (_, had_permit) = self.withdraw_from_line(number);
        self.unpermitted.fetch_sub((!had_permit).into(), Relaxed);
        if self.gate.end_observed() {
            self.ring();
        }
    }

    fn is_hopeless(&self, now: Moment, place: &Place) -> bool {
        self.is_quiet(now) && (!place.queued || self.shortage() != Refusal::Full)
    }

    fn join(
        &self,
        mut waiters: MutexGuard<'_, Waiters>,
        place: &Place,
        since: Moment,
        shadow_until: Option<Moment>,
    ) {
        waiters.queued += usize::from(place.queued);
        waiters.line.insert(place.number, Waiter { waker: None, queued: place.queued, since, shadow_until });
        // A release from now on sees the flag, and one before now left its permit for `serve` to find.
        self.word.0.fetch_or(WAITERS, AcqRel);
        self.serve(waiters, Vec::new());
        self.ring();
    }

    /// Says whether it was still in line, and whether it had a permit, which is now released.
    fn withdraw_from_line(&self, number: u64) -> (bool, bool) {
        let mut waiters = self.lock();
        let permit = waiters.outcomes.remove(&number).and_then(Result::ok);
        let was_in_line = waiters.remove(number).is_some();
        self.serve(waiters, Vec::new());
        (was_in_line, permit.map(|stamp| self.vacate(stamp)).is_some())
    }

    fn refuse_where(&self, refusal: Refusal, chosen: impl Fn(&Waiter) -> bool) {
        let mut waiters = self.lock();
        let numbers: Vec<_> =
            waiters.line.iter().filter(|(_, waiter)| chosen(waiter)).map(|(n, _)| *n).collect();
        let wakers = numbers.into_iter().filter_map(|n| self.settle(&mut waiters, n, Err(refusal))).collect();
        self.serve(waiters, wakers);
    }

    fn settle(&self, waiters: &mut Waiters, number: u64, outcome: Result<Stamp, Refusal>) -> Option<Waker> {
        let waiter = waiters.remove(number)?;
        match (waiter.shadow_until, outcome) {
            (Some(_), Err(_)) => {
                self.would_refuse.fetch_add(1, Relaxed);
                return None;
            }
            (Some(_), Ok(_)) => self.unpermitted.fetch_sub(1, Relaxed),
            (None, outcome) => self.refused.fetch_add(outcome.is_err().into(), Relaxed),
        };
        waiters.outcomes.insert(number, outcome);
        waiter.waker
    }

    /// Hands idle permits to the head of the line. Wakers run other people's code, so the lock is let go first.
    fn serve(&self, mut waiters: MutexGuard<'_, Waiters>, mut wakers: Vec<Waker>) {
        while let Some(&number) = waiters.line.keys().next() {
            let (generation, era) = (self.gate.generation(), self.ages.era());
            let take = |word| (Word(word).idle() > 0).then(|| word + ONE_CALL);
            let Ok(before) = self.word.0.fetch_update(AcqRel, Acquire, take) else { break };
            wakers.extend(self.settle(
                &mut waiters,
                number,
                Ok(Stamp { generation, era: Word(before).era(era) }),
            ));
        }
        if waiters.line.is_empty() {
            self.word.0.fetch_and(!WAITERS, AcqRel);
        }
        drop(waiters);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Any time may have passed since the permit was set aside, so the lease is checked only now.
    fn collect(&self, stamp: Stamp, now: Moment) -> Result<Ticket, Refusal> {
        let current = if self.gate.is_lost(stamp.generation, &now) { Err(Refusal::NoLease) } else { Ok(()) };
        self.gate.check_lease(now).and(current).inspect_err(|_| self.vacate(stamp))?;
        self.admitted_slowly.fetch_add(1, Relaxed);
        Ok(Ticket { stamp, timed_from: self.sample(now, &now), observed: None })
    }

    fn lock(&self) -> MutexGuard<'_, Waiters> {
        self.waiters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
