//! What a caller has while it waits and while it runs, and what it can take permits from.

use std::{task::Waker, time::Duration};

use fleetcap_proto::{Moment, timing::DEFAULT_BORROW_WAIT};

use super::{
    CallId, ChainTicket, Generation, Held, Refusal, Taken, observer::Shadow, queue::Place, stats::Start,
};

/// However near the leader is, an answer is given this long.
pub(super) const MIN_ANSWER_WAIT: Duration = Duration::from_millis(50);

/// The right to one call. Releasing it uses it up.
#[derive(Debug)]
#[must_use = "its permit is held until it is released"]
pub struct Ticket {
    pub(super) basis: Basis,
    pub(super) generation: Generation,
    pub(super) start: Start,
}

/// What is not one word is boxed, so that the hot path can keep it in registers. For that, the hot path also owns none
/// during a call that could unwind: the code to drop one takes its address.
#[derive(Debug)]
pub enum Basis {
    Permit(Held),
    /// More than one.
    Permits(Box<Taken>),
    /// Only `observe` let it through.
    Observed(Option<Box<Shadow>>),
    /// Its permit was a rate's, and comes back by itself.
    Spent,
    /// Its limit counts cost or has links.
    Chain(Box<ChainTicket>),
}

/// A caller in line. Polling it to its end, or leaving, uses it up.
#[derive(Debug)]
#[must_use]
pub struct Waiter {
    pub place: Place,
    pub(super) since: Moment,
    pub(super) waits: Waits,
    /// Its time in the queue is up. It waits until then only to hear whether a permit is already on its way.
    pub(super) overdue_until: Option<Moment>,
    pub(super) generation: Generation,
}

pub enum Turn {
    Waiting(Waiter),
    Served(Ticket),
    Refused(Refusal),
}

/// How long a caller is willing to wait, and for how much.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    /// `None` leaves it to the leader's round trip.
    pub borrow_wait: Option<Duration>,
    pub queue_limit: usize,
    pub max_wait: Duration,
    /// Only a limit that counts cost takes notice, and 0 counts as 1.
    pub cost: u32,
}

/// The slow path, which is the same for a leased pool and a local cap.
pub trait Permits {
    /// Takes a permit without waiting, or lets the call through without one if it may.
    fn take(&self, now: Moment, waits: Waits) -> Result<Ticket, Refusal>;

    /// Joins the line, as a queued caller if the queue has room.
    fn wait(&self, now: Moment, waits: Waits) -> Result<Waiter, Refusal>;

    fn poll(&self, waiter: Waiter, now: Moment, waker: &Waker) -> Turn;

    /// For a queued waiter whose time is up. It may make it overdue, with a little more time.
    fn ask_once_more(&self, waiter: &mut Waiter, now: Moment);

    /// A permit that had just arrived for the waiter goes to the next in line.
    fn leave(&self, waiter: Waiter);

    /// Releases a ticket whose call was never made.
    fn give_back(&self, ticket: Ticket);

    /// Lets a call through with no permit, if the limit only observes or the outage cap has room.
    fn admit_without_permit(&self, now: Moment, waits: Waits) -> Option<Ticket>;
}

impl From<Taken> for Basis {
    fn from(taken: Taken) -> Self {
        if taken.permits == 1 { Self::Permit(taken.first) } else { Self::Permits(Box::new(taken)) }
    }
}

impl Ticket {
    /// All that its release needs.
    #[inline]
    pub(crate) fn into_parts(self) -> (Basis, Start) {
        (self.basis, self.start)
    }

    pub(crate) fn into_held(self) -> Option<Held> {
        if let Basis::Permit(held) = self.basis { Some(held) } else { None }
    }

    #[inline]
    pub fn is_timed(&self) -> bool {
        self.start.is_timed()
    }

    pub fn began(&self) -> Moment {
        self.start.at()
    }

    pub fn chain(&self) -> Option<&ChainTicket> {
        if let Basis::Chain(chain) = &self.basis { Some(chain) } else { None }
    }

    #[inline]
    pub fn call_id(&self) -> CallId {
        let number = match &self.basis {
            Basis::Permit(held) => Some(held.number()),
            Basis::Permits(taken) => Some(taken.first.number()),
            Basis::Observed(_) | Basis::Spent | Basis::Chain(_) => None,
        };
        CallId { generation: self.generation, number, is_spent: matches!(self.basis, Basis::Spent) }
    }
}

impl Waiter {
    pub(super) fn new(place: Place, now: Moment, waits: Waits, generation: Generation) -> Self {
        Self { place, since: now, waits, overdue_until: None, generation }
    }

    /// When it should give up.
    pub fn until(&self) -> Moment {
        self.overdue_until.unwrap_or(self.since + self.waits.longest(self.place.queued))
    }

    pub fn is_overdue(&self) -> bool {
        self.overdue_until.is_some()
    }
}

impl Waits {
    /// For a call that only tries.
    pub const NONE: Self =
        Self { borrow_wait: Some(Duration::ZERO), queue_limit: 0, max_wait: Duration::ZERO, cost: 1 };

    pub(super) fn longest(&self, queued: bool) -> Duration {
        if queued { self.max_wait } else { self.borrow_wait.unwrap_or(DEFAULT_BORROW_WAIT) }
    }

    /// Even a call that may hardly queue at all has time to borrow.
    pub(super) fn least_in_queue(&self) -> Duration {
        self.borrow_wait.unwrap_or(MIN_ANSWER_WAIT)
    }
}
