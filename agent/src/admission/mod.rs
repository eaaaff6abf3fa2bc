//! Takes one caller from asking to a permit or a refusal: at once, by borrowing, or from the queue.
//!
//! It has no clock or timer, so the SDK and the simulator drive the same code. Poll an [`Admission`] once, and again
//! when its waker is woken or the time that it named has come. Dropping it gives up its place, and loses no permit.

mod chain;
mod source;
mod tickets;
mod trying;
mod wait;

use std::{
    borrow::Borrow,
    pin::Pin,
    task::{Context, Waker},
    time::Duration,
};

use fleetcap_proto::{Moment, timing::DEFAULT_BORROW_WAIT, v1::Cap};
use tokio::sync::futures::OwnedNotified;

use chain::ChainWalk;
pub use source::Source;
pub use tickets::{LossWatch, SpentPermits, Tickets};
use wait::LimitWait;

use crate::pool::{LeaseGuard, LeaseStatus, Refusal, Waits};

pub struct Admission<S: Borrow<Source>> {
    source: S,
    waits: Waits,
    /// After this too little would be left of the caller's deadline.
    give_up_at: Moment,
    /// When the first leases' wait ended. The caller's waits are counted from then, over all the lines that it joins.
    began: Option<Moment>,
    /// `Some` while it may have to wait for a limit's first lease, as a process's first calls do.
    first_lease: Option<StatusChange>,
    /// `None` unless the limit counts cost or has links.
    walk: Option<ChainWalk>,
    wait: LimitWait,
}

pub enum Step {
    Admitted(Tickets),
    Refused(Refused),
    WaitUntil(Moment),
}

/// Why a call was refused, and by what.
pub struct Refused {
    pub refusal: Refusal,
    /// The handle's own source, or that of one of its links.
    pub by: Source,
    /// It means something only if the call was refused for want of room.
    pub cap: Cap,
}

/// A refusal that has yet to be explained.
struct Miss {
    refusal: Refusal,
    by: Source,
}

#[derive(Default)]
struct StatusChange(Option<Pin<Box<OwnedNotified>>>);

impl<S: Borrow<Source>> Admission<S> {
    pub fn new(source: S, waits: Waits, give_up_at: Moment) -> Self {
        let (first_lease, walk) = (Some(StatusChange::default()), ChainWalk::new(source.borrow()));
        Self { source, waits, give_up_at, began: None, first_lease, walk, wait: LimitWait::default() }
    }

    pub fn source(&self) -> &Source {
        self.source.borrow()
    }

    /// It must not be polled again once it has admitted or refused the call.
    pub fn poll(&mut self, now: Moment, waker: &Waker) -> Step {
        loop {
            let older_parts = self.walk.as_ref().map_or(0, ChainWalk::parts_taken);
            let outcome = self.has_present_links().then(|| self.advance(now, waker));
            // The links are read again, so that no change is missed between the first reading and the wait or the call.
            match outcome.filter(|_| self.has_present_links()) {
                Some(Ok(Some(until))) => return self.wait_until(until, now),
                Some(Ok(None)) if self.walk.as_ref().is_none_or(|walk| walk.is_valid(older_parts, now)) => {
                    return Step::Admitted(self.begin(now));
                }
                Some(Err(miss)) => return self.refuse(miss, now),
                Some(Ok(None)) | None => self.start_again(),
            }
        }
    }

    /// Says when to poll it again. `None` once it has all that it needs.
    fn advance(&mut self, now: Moment, waker: &Waker) -> Result<Option<Moment>, Miss> {
        let own = self.source.borrow();
        if let Some(changed) = &mut self.first_lease {
            if now >= self.give_up_at {
                return Err(Miss { refusal: Refusal::Deadline, by: own.clone() });
            }
            let linked = self.walk.iter().flat_map(|walk| walk.links.groups());
            let mut groups = own.pool().map(|pool| &pool.group).into_iter().chain(linked);
            // A caller that was already waiting when a link was added has only what is left of its wait.
            let longest = self.waits.max_wait.max(self.waits.borrow_wait.unwrap_or(DEFAULT_BORROW_WAIT));
            let until = self.began.map_or(Moment::NEVER, |began| began + longest);
            if now < until && groups.any(|group| changed.is_starting(&group.guard, waker)) {
                return Ok(Some(until));
            }
            self.first_lease = None;
            self.walk.iter().try_for_each(|walk| walk.check(own, self.waits.cost, now))?;
        }
        let elapsed = now.since(*self.began.get_or_insert(now));
        let Some(walk) = &mut self.walk else {
            let outcome = self.wait.poll(own, left_of(self.waits, elapsed), now, waker);
            return outcome.map_err(|refusal| Miss { refusal, by: own.clone() });
        };
        while let Some(next) = walk.next() {
            match self.wait.poll(next, left_in_chain(self.waits, elapsed), now, waker) {
                Ok(Some(until)) => return Ok(Some(until)),
                Ok(None) => walk.add(own, self.wait.finish()),
                Err(refusal) => {
                    let by = next.clone();
                    if !walk.skip(own, refusal, now) {
                        if self.waits.borrow_wait == Waits::NONE.borrow_wait {
                            walk.ask_ahead(self.waits.cost, now);
                        }
                        return Err(Miss { refusal, by });
                    }
                    self.wait.give_up(&by);
                }
            }
        }
        Ok(None)
    }

    fn wait_until(&mut self, until: Moment, now: Moment) -> Step {
        let refusal = match () {
            () if now >= self.give_up_at => Refusal::Deadline,
            () if self.wait.would_miss_end_of_pause(self.awaited(), now, self.give_up_at) => Refusal::Paused,
            () => return Step::WaitUntil(until.min(self.give_up_at)),
        };
        self.refuse(Miss { refusal, by: self.awaited().clone() }, now)
    }

    fn begin(&mut self, now: Moment) -> Tickets {
        match self.walk.take() {
            Some(walk) => walk.begin(self.waits.cost, now),
            None => self.source.borrow().begin(self.wait.finish()),
        }
    }

    fn refuse(&mut self, Miss { refusal, by }: Miss, now: Moment) -> Step {
        let cap = self.wait.cap_met(&by);
        self.give_up();
        // A call that only tries has had no answer of its own.
        let was_answered = self.waits.borrow_wait != Waits::NONE.borrow_wait;
        let has_met_rate = by.pool().is_some_and(|pool| pool.group.guard.is_rate())
            && matches!(cap, Cap::Limit | Cap::Class | Cap::Key)
            && (was_answered || by.room_at(now).is_some());
        let refusal = match by.explain(refusal, now) {
            Refusal::Full if has_met_rate => Refusal::RateExceeded,
            refusal => refusal,
        };
        Step::Refused(Refused { refusal, by, cap })
    }

    fn has_present_links(&self) -> bool {
        self.source()
            .pool()
            .is_none_or(|pool| pool.group.has_links(self.walk.as_ref().map(|walk| &walk.links)))
    }

    fn awaited(&self) -> &Source {
        self.walk.as_ref().and_then(ChainWalk::next).unwrap_or(self.source())
    }

    fn start_again(&mut self) {
        self.give_up();
        (self.first_lease, self.walk) = (Some(StatusChange::default()), ChainWalk::new(self.source()));
    }

    fn give_up(&mut self) {
        let walk = self.walk.take();
        self.wait.give_up(walk.as_ref().and_then(ChainWalk::next).unwrap_or(self.source.borrow()));
    }
}

impl<S: Borrow<Source>> Drop for Admission<S> {
    fn drop(&mut self) {
        self.give_up();
    }
}

impl StatusChange {
    /// If it is, the waker is woken when that changes.
    fn is_starting(&mut self, guard: &LeaseGuard, waker: &Waker) -> bool {
        while guard.status() == LeaseStatus::Starting {
            let changed = self.0.insert(Box::pin(guard.status_changed()));
            if guard.status() == LeaseStatus::Starting
                && changed.as_mut().poll(&mut Context::from_waker(waker)).is_pending()
            {
                return true;
            }
        }
        false
    }
}

fn left_of(waits: Waits, elapsed: Duration) -> Waits {
    let queue_limit = if waits.max_wait.is_zero() { 0 } else { waits.queue_limit };
    Waits { queue_limit, max_wait: waits.max_wait.saturating_sub(elapsed), ..waits }
}

/// A call that does not queue has one borrow's wait for all its limits.
fn left_in_chain(waits: Waits, elapsed: Duration) -> Waits {
    let (left, whole) = (left_of(waits, elapsed), waits.borrow_wait.unwrap_or(DEFAULT_BORROW_WAIT));
    if left.queue_limit > 0 || elapsed.is_zero() || whole.is_zero() {
        return left;
    }
    // With none at all it would only try, and be told that the limit is full.
    Waits { borrow_wait: Some(whole.saturating_sub(elapsed).max(Duration::from_nanos(1))), ..left }
}
