//! Takes one caller from asking to a permit or a refusal: at once, by borrowing, or from the queue.
//!
//! It has no clock or timer, so the SDK and the simulator drive the same code. Poll an [`Admission`] once, and again
//! when its waker is woken or the time that it named has come. Dropping it gives up its place, and loses no permit.

mod source;

use std::{
    borrow::Borrow,
    pin::Pin,
    task::{Context, Waker},
};

use fleetcap_proto::{Moment, v1::Cap};
use tokio::sync::futures::OwnedNotified;

pub use source::{Source, Tickets};

use crate::pool::{LeaseStatus, Permits, Refusal, Ticket, Turn, Waiter, Waits};

pub struct Admission<S: Borrow<Source>> {
    source: S,
    waits: Waits,
    /// After this too little would be left of the caller's deadline.
    give_up_at: Moment,
    /// When the first lease's wait ended. The queue's wait is counted from then, over both lines.
    began: Moment,
    stage: Stage,
    /// Its place in the line that the stage is about.
    waiter: Option<Waiter>,
    local: Option<Ticket>,
    permit: Option<Ticket>,
}

enum Stage {
    /// A process's first calls wait for its first lease.
    FirstLease(Option<Pin<Box<OwnedNotified>>>),
    LocalCap,
    /// A call that waits for its own class or key must not keep the others from the local cap. So it gives that room
    /// up after one borrow's wait, and takes it again when it has its permit.
    Permit {
        keeps_local_until: Moment,
    },
}

pub enum Step {
    Admitted(Tickets),
    Refused(Refusal),
    WaitUntil(Moment),
}

enum Progress {
    Got(Ticket),
    WaitUntil(Moment),
}

impl<S: Borrow<Source>> Admission<S> {
    pub fn new(source: S, waits: Waits, give_up_at: Moment) -> Self {
        let stage = Stage::FirstLease(None);
        Self {
            source,
            waits,
            give_up_at,
            began: Moment::ZERO,
            stage,
            waiter: None,
            local: None,
            permit: None,
        }
    }

    pub fn source(&self) -> &Source {
        self.source.borrow()
    }

    /// Which cap a call that it refused had met.
    pub fn cap_met(&self) -> Cap {
        match (&self.stage, self.source().pool()) {
            (Stage::Permit { .. }, Some(pool)) => pool.hints.cap_met(),
            _ => Cap::Pod,
        }
    }

    /// It must not be polled again once it has admitted or refused the call.
    pub fn poll(&mut self, now: Moment, waker: &Waker) -> Step {
        let refusal = match self.advance(now, waker) {
            Ok(Step::WaitUntil(_)) if now >= self.give_up_at => Refusal::Deadline,
            Ok(Step::WaitUntil(_)) if self.would_miss_end_of_pause(now) => Refusal::Paused,
            Ok(Step::WaitUntil(until)) => return Step::WaitUntil(until.min(self.give_up_at)),
            Ok(step) => return step,
            Err(refusal) => refusal,
        };
        self.give_up();
        Step::Refused(match self.source().explain(refusal, now) {
            Refusal::Full if self.has_met_rate(now) => Refusal::RateExceeded,
            refusal => refusal,
        })
    }

    /// A call that only tries has had no answer of its own.
    fn has_met_rate(&self, now: Moment) -> bool {
        let was_answered = self.waits.borrow_wait != Waits::NONE.borrow_wait;
        self.source().pool().is_some_and(|pool| pool.group.guard.is_rate())
            && matches!(self.cap_met(), Cap::Limit | Cap::Class | Cap::Key)
            && (was_answered || self.source().room_at(now).is_some())
    }

    fn would_miss_end_of_pause(&self, now: Moment) -> bool {
        let waiting = self.waiter.as_ref().zip(self.source().paused_until(now));
        waiting
            .is_some_and(|(waiter, end)| !waiter.place.queued || waiter.until().min(self.give_up_at) <= end)
    }

    fn advance(&mut self, now: Moment, waker: &Waker) -> Result<Step, Refusal> {
        let source = self.source.borrow();
        loop {
            match &mut self.stage {
                Stage::FirstLease(_) if now >= self.give_up_at => return Err(Refusal::Deadline),
                Stage::FirstLease(changed) => {
                    if is_starting(source, changed, waker) {
                        return Ok(Step::WaitUntil(Moment::NEVER));
                    }
                    self.began = now;
                    self.stage = Stage::LocalCap;
                }
                Stage::LocalCap => {
                    if let Some(cap) = source.local_cap() {
                        match take_turn(
                            cap,
                            &mut self.waiter,
                            left_of(self.waits, self.began, now),
                            now,
                            waker,
                        )? {
                            Progress::Got(ticket) => self.local = Some(ticket),
                            Progress::WaitUntil(until) => return Ok(Step::WaitUntil(until)),
                        }
                    }
                    if self.permit.is_some() {
                        source.check_may_call(now)?;
                    }
                    // While it waited here, its lease may have been replaced, or the outage that let it in may have ended.
                    let is_void = |it: &mut Ticket| source.pool().is_some_and(|pool| !pool.covers(it, now));
                    if let Some(void) = self.permit.take_if(is_void) {
                        source.permits()?.give_back(void);
                    }
                    match self.permit.take() {
                        Some(permit) => {
                            return Ok(Step::Admitted(source.begin(permit, self.local.take())));
                        }
                        None => {
                            let borrow = source.pool().map(|pool| pool.usual_borrow_wait(self.waits));
                            self.stage = Stage::Permit { keeps_local_until: now + borrow.unwrap_or_default() }
                        }
                    }
                }
                &mut Stage::Permit { keeps_local_until } => {
                    let waits = left_of(self.waits, self.began, now);
                    match take_turn(source.permits()?, &mut self.waiter, waits, now, waker)? {
                        Progress::Got(permit) if self.local.is_some() || source.local_cap().is_none() => {
                            return Ok(Step::Admitted(source.begin(permit, self.local.take())));
                        }
                        Progress::Got(permit) => {
                            self.permit = Some(permit);
                            self.stage = Stage::LocalCap;
                        }
                        Progress::WaitUntil(until) => {
                            source.give_back_local(self.local.take_if(|_| now >= keeps_local_until));
                            return Ok(Step::WaitUntil(if self.local.is_some() {
                                until.min(keeps_local_until)
                            } else {
                                until
                            }));
                        }
                    }
                }
            }
        }
    }

    fn give_up(&mut self) {
        let source = self.source.borrow();
        let Ok(permits) = source.permits() else { return };
        match (self.waiter.take(), &self.stage, source.local_cap()) {
            (Some(waiter), Stage::LocalCap, Some(cap)) => cap.leave(waiter),
            (Some(waiter), ..) => permits.leave(waiter),
            (None, ..) => {}
        }
        self.permit.take().into_iter().for_each(|ticket| permits.give_back(ticket));
        source.give_back_local(self.local.take());
    }
}

impl<S: Borrow<Source>> Drop for Admission<S> {
    fn drop(&mut self) {
        self.give_up();
    }
}

/// If it is, the waker is woken when that changes.
fn is_starting(source: &Source, changed: &mut Option<Pin<Box<OwnedNotified>>>, waker: &Waker) -> bool {
    let Some(guard) = source.pool().map(|pool| &pool.group.guard) else { return false };
    while guard.status() == LeaseStatus::Starting {
        let changed = changed.insert(Box::pin(guard.status_changed()));
        if guard.status() == LeaseStatus::Starting
            && changed.as_mut().poll(&mut Context::from_waker(waker)).is_pending()
        {
            return true;
        }
    }
    false
}

fn left_of(waits: Waits, began: Moment, now: Moment) -> Waits {
    let queue_limit = if waits.max_wait.is_zero() { 0 } else { waits.queue_limit };
    Waits { queue_limit, max_wait: waits.max_wait.saturating_sub(now.since(began)), ..waits }
}

/// Takes a permit, or joins the line, or sees how the wait is going.
fn take_turn(
    permits: &dyn Permits,
    waiter: &mut Option<Waiter>,
    waits: Waits,
    now: Moment,
    waker: &Waker,
) -> Result<Progress, Refusal> {
    let in_line = match waiter.take() {
        Some(waiter) => Ok(waiter),
        None => match permits.take(now, waits) {
            Err(Refusal::Full) => permits.wait(now, waits),
            outcome => return outcome.map(Progress::Got),
        },
    };
    let was_overdue = in_line.as_ref().is_ok_and(Waiter::is_overdue);
    let refusal = match in_line.map_or_else(Turn::Refused, |waiter| permits.poll(waiter, now, waker)) {
        Turn::Served(ticket) => return Ok(Progress::Got(ticket)),
        Turn::Waiting(mut still) => {
            if now >= still.until() && still.place.queued && !was_overdue {
                permits.ask_once_more(&mut still, now);
            }
            if now < still.until() {
                return Ok(Progress::WaitUntil(waiter.insert(still).until()));
            }
            let refusal = if still.place.queued { Refusal::WaitTimeout } else { Refusal::NoAnswer };
            permits.leave(still);
            refusal
        }
        Turn::Refused(Refusal::Full) if was_overdue => Refusal::WaitTimeout,
        Turn::Refused(Refusal::Full) if waits.queue_limit > 0 => Refusal::QueueFull,
        Turn::Refused(refusal) => refusal,
    };
    // The limit may have begun to observe meanwhile, or an outage may have begun.
    permits.admit_without_permit(now, waits).map(Progress::Got).ok_or(refusal)
}
