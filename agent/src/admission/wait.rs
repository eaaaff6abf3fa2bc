//! One caller's wait for one limit: for room under the pod's own cap, and for its permits.

use std::task::Waker;

use fleetcap_proto::{Moment, v1::Cap};

use super::Source;
use crate::pool::{Permits, Refusal, Ticket, Turn, Waiter, Waits};

/// Each method must be given the same source, until [`Self::finish`] or [`Self::give_up`].
#[derive(Default)]
pub struct LimitWait {
    stage: Stage,
    /// Its place in the line that the stage is about.
    waiter: Option<Waiter>,
    local: Option<Ticket>,
    permit: Option<Ticket>,
}

#[derive(Default)]
enum Stage {
    #[default]
    LocalCap,
    /// A call that waits for its own class or key must not keep the others from the local cap. So it gives that room
    /// up after one borrow's wait, and takes it again when it has its permit.
    Permit { keeps_local_until: Moment },
}

enum Progress {
    Got(Ticket),
    WaitUntil(Moment),
}

impl LimitWait {
    /// Says when to poll it again. `None` once it has all that it needs. `waits` are what is left of the caller's.
    pub fn poll(
        &mut self,
        source: &Source,
        waits: Waits,
        now: Moment,
        waker: &Waker,
    ) -> Result<Option<Moment>, Refusal> {
        loop {
            match self.stage {
                Stage::LocalCap => {
                    if let Some(cap) = source.local_cap() {
                        match take_turn(cap, &mut self.waiter, waits, now, waker)? {
                            Progress::Got(ticket) => self.local = Some(ticket),
                            Progress::WaitUntil(until) => return Ok(Some(until)),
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
                    if self.permit.is_some() {
                        return Ok(None);
                    }
                    let borrow = source.pool().map(|pool| pool.usual_borrow_wait(waits));
                    self.stage = Stage::Permit { keeps_local_until: now + borrow.unwrap_or_default() };
                }
                Stage::Permit { keeps_local_until } => {
                    match take_turn(source.permits()?, &mut self.waiter, waits, now, waker)? {
                        Progress::Got(permit) => {
                            self.permit = Some(permit);
                            if self.local.is_some() || source.local_cap().is_none() {
                                return Ok(None);
                            }
                            self.stage = Stage::LocalCap;
                        }
                        Progress::WaitUntil(until) => {
                            source.give_back_local(self.local.take_if(|_| now >= keeps_local_until));
                            return Ok(Some(if self.local.is_some() {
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

    /// Gives the permit, and the room under the local cap.
    pub fn finish(&mut self) -> (Ticket, Option<Ticket>) {
        let Self { permit, local, .. } = std::mem::take(self);
        (permit.expect("it was polled to its end"), local)
    }

    pub fn give_up(&mut self, source: &Source) {
        let Self { stage, waiter, local, permit } = std::mem::take(self);
        let Ok(permits) = source.permits() else { return };
        match (waiter, stage, source.local_cap()) {
            (Some(waiter), Stage::LocalCap, Some(cap)) => cap.leave(waiter),
            (Some(waiter), ..) => permits.leave(waiter),
            (None, ..) => {}
        }
        permit.into_iter().for_each(|ticket| permits.give_back(ticket));
        source.give_back_local(local);
    }

    /// Which cap it has met.
    pub fn cap_met(&self, source: &Source) -> Cap {
        match (&self.stage, source.pool()) {
            (Stage::Permit { .. }, Some(pool)) => pool.hints.cap_met(),
            _ => Cap::Pod,
        }
    }

    pub fn would_miss_end_of_pause(&self, source: &Source, now: Moment, give_up_at: Moment) -> bool {
        let waiting = self.waiter.as_ref().zip(source.paused_until(now));
        waiting.is_some_and(|(waiter, end)| !waiter.place.queued || waiter.until().min(give_up_at) <= end)
    }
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
