//! A cap inside one process. It has no lease, so there is nobody to borrow from.

use std::{sync::atomic::Ordering::*, task::Waker, time::Duration};

use fleetcap_proto::Moment;

use super::{
    LossSignal, Permits, Refusal, Semaphore, Start, Ticket, Totals, Turn, Waiter, Waits, queue::Kind,
    stats::Stats, ticket::Basis,
};
use crate::{clock::Clock, sync::AtomicU8};

const NOT_REFUSING: u8 = u8::MAX;

pub struct LocalCap {
    pub semaphore: Semaphore,
    /// Only a test's fake limit raises it.
    pub loss: LossSignal,
    stats: Stats,
    refusing: AtomicU8,
}

impl LocalCap {
    pub fn new(permits: u32) -> Self {
        let semaphore = Semaphore::new();
        semaphore.allow(permits);
        Self {
            semaphore,
            loss: LossSignal::new(),
            stats: Stats::default(),
            refusing: AtomicU8::new(NOT_REFUSING),
        }
    }

    /// Refuses every new or waiting call, or stops doing so.
    pub fn refuse_with(&self, refusal: Option<Refusal>) {
        self.refusing.store(refusal.map_or(NOT_REFUSING, |refusal| refusal as u8), Release);
        refusal.into_iter().for_each(|refusal| self.semaphore.refuse_all(refusal));
    }

    #[inline]
    pub fn check(&self) -> Result<(), Refusal> {
        Refusal::ALL.get(usize::from(self.refusing.load(Acquire))).map_or(Ok(()), |refusal| Err(*refusal))
    }

    #[inline(always)]
    pub fn try_acquire(&self, clock: &impl Clock) -> Result<Ticket, Refusal> {
        let generation = self.loss.generation();
        self.check()?;
        let held = self.semaphore.try_acquire().ok_or(Refusal::Full)?;
        let start = self.stats.start(clock.now_at_most(), clock);
        Ok(Ticket { basis: Basis::Permit(held), generation, start })
    }

    /// Returns how long the call took, if it was timed.
    pub fn release(&self, ticket: Ticket, clock: &impl Clock) -> Option<Duration> {
        self.release_parts(ticket.basis, ticket.start, clock)
    }

    #[inline]
    pub(crate) fn release_parts(&self, basis: Basis, start: Start, clock: &impl Clock) -> Option<Duration> {
        if let Basis::Permit(held) = basis {
            self.semaphore.release(held);
        }
        start.is_timed().then(|| clock.now().since(start.at()))
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals {
            permits: self.semaphore.allowed().into(),
            running: self.semaphore.in_flight().into(),
            admitted: self.stats.admitted(&self.semaphore),
            ..Totals::default()
        };
        totals.add_waiters(self.semaphore.waiting());
        totals
    }
}

impl Permits for LocalCap {
    fn take(&self, now: Moment, _: Waits) -> Result<Ticket, Refusal> {
        self.try_acquire(&now).map(|ticket| Ticket { start: self.stats.start_slowly(now), ..ticket })
    }

    fn wait(&self, now: Moment, waits: Waits) -> Result<Waiter, Refusal> {
        let generation = self.loss.generation();
        let check =
            |queued: bool| self.check().and(queued.then_some(now + waits.max_wait).ok_or(Refusal::Full));
        let (place, _) = self.semaphore.join(now, Kind::Caller, 1, waits.queue_limit, check)?;
        Ok(Waiter::new(place, now, waits, generation))
    }

    fn poll(&self, mut waiter: Waiter, now: Moment, waker: &Waker) -> Turn {
        let lost = || self.loss.has_lost(waiter.generation, &now).then_some(Refusal::NoLease);
        match (self.semaphore.poll(&mut waiter.place, waker), self.check().err().or_else(lost)) {
            (None, _) => Turn::Waiting(waiter),
            (Some(Err(refusal)), _) => Turn::Refused(refusal),
            (Some(Ok(taken)), Some(refusal)) => {
                self.semaphore.release_all(taken);
                Turn::Refused(refusal)
            }
            (Some(Ok(taken)), None) => Turn::Served(Ticket {
                basis: taken.into(),
                generation: waiter.generation,
                start: self.stats.note_slow_admission(now),
            }),
        }
    }

    fn ask_once_more(&self, _: &mut Waiter, _: Moment) {}

    fn leave(&self, waiter: Waiter) {
        self.semaphore.leave(waiter.place).map(|taken| self.semaphore.release_all(taken));
    }

    fn give_back(&self, ticket: Ticket) {
        ticket.into_held().map(|held| self.semaphore.release(held));
    }

    fn admit_without_permit(&self, _: Moment, _: Waits) -> Option<Ticket> {
        None
    }
}
