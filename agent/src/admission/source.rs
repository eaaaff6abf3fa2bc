//! Where a handle's permits come from.

use std::{sync::Arc, task::Poll, time::Duration};

use fleetcap_proto::Moment;

use super::{ChainWalk, Tickets};
use crate::{
    clock::Clock,
    pool::{Basis, CallId, Held, LocalCap, LossSignal, Mishap, Permits, Pool, Refusal, Start, Ticket},
};

#[derive(Clone)]
pub enum Source {
    /// A call needs a permit of the pool, and room under the pod's own cap if it has one.
    Leased {
        pool: Arc<Pool>,
        local_cap: Option<Arc<LocalCap>>,
    },
    Local(Arc<LocalCap>),
    /// A handle that can never admit a call, such as one whose key is too long.
    Invalid(Refusal),
}

impl Source {
    /// The usual case: an idle permit, and no second cap. A miss has no effect.
    #[inline(always)]
    pub fn take_idle(&self, clock: &impl Clock) -> Option<Tickets> {
        let permit = match self {
            Self::Leased { pool, local_cap: None } => pool.try_begin(clock),
            Self::Local(cap) => cap.try_acquire(clock).ok(),
            Self::Leased { .. } | Self::Invalid(_) => return None,
        };
        Some(Tickets { permit: permit?, local: None })
    }

    /// When a rate should have room, if the leader has said that it is used up until then.
    pub fn room_at(&self, now: Moment) -> Option<Moment> {
        self.pool().map(|pool| pool.hints.room_at()).filter(|at| now < *at)
    }

    /// The call has all that it needs, and begins now.
    pub(super) fn begin(&self, (permit, local): (Ticket, Option<Ticket>)) -> Tickets {
        let permit = match self.pool() {
            Some(pool) => pool.begin(permit),
            None => permit,
        };
        Tickets { permit, local: local.and_then(Ticket::into_held) }
    }

    /// [`Tickets::record`], for a holder that does not have the tickets. The call began then, and must still hold them.
    pub fn record(&self, now: Moment, began: Moment, mishap: Mishap) {
        let Some(own) = self.pool() else { return };
        match own.group.links() {
            Some(links) => own
                .chain(&links)
                .pools
                .iter()
                .for_each(|pool| pool.as_ref().unwrap_or(own).record(now, began, mishap)),
            None => own.record(now, began, mishap),
        }
    }

    /// When calls may begin again, if the vendor has asked them to wait.
    pub fn paused_until(&self, now: Moment) -> Option<Moment> {
        self.pool()?.paused_until(now)
    }

    /// The reason that a caller is given. During a pause, whether there was room is beside the point.
    pub(super) fn explain(&self, refusal: Refusal, now: Moment) -> Refusal {
        use Refusal::*;
        match refusal {
            Full | QueueFull | WaitTimeout | NoAnswer if self.paused_until(now).is_some() => return Paused,
            NoAnswer | NoLease => _ = self.pool().inspect(|pool| pool.note_unanswered()),
            _ => {}
        }
        refusal
    }

    /// Returns how long the call took, if it was timed.
    #[inline]
    pub fn release(&self, tickets: Tickets, clock: &impl Clock) -> Option<Duration> {
        let (basis, start, local) = tickets.into_parts();
        self.release_parts(basis, start, local, clock)
    }

    #[inline]
    pub fn release_parts(
        &self,
        basis: Basis,
        start: Start,
        local: Option<Held>,
        clock: &impl Clock,
    ) -> Option<Duration> {
        match (self, basis, local) {
            (Self::Leased { pool, .. }, Basis::Permit(held), None) if !start.is_timed() => {
                pool.release_permit(held);
                None
            }
            (Self::Leased { pool, .. }, Basis::Spent, None) if !start.is_timed() => {
                pool.end_spent();
                None
            }
            (_, basis, local) => self.release_any(basis, start, local, clock),
        }
    }

    #[inline(never)]
    fn release_any(
        &self,
        basis: Basis,
        start: Start,
        local: Option<Held>,
        clock: &impl Clock,
    ) -> Option<Duration> {
        let length = match self {
            Self::Leased { pool, .. } => pool.release_parts(basis, start, clock),
            Self::Local(cap) => cap.release_parts(basis, start, clock),
            Self::Invalid(_) => None,
        };
        // Second, so that whoever gets that room next finds the permit idle.
        if let Some(held) = local
            && let Some(cap) = self.local_cap()
        {
            cap.semaphore.release(held);
        }
        length
    }

    /// Fails unless calls may be admitted now, whether or not there is a permit.
    pub fn check(&self, now: Moment) -> Result<(), Refusal> {
        match self {
            Self::Leased { pool, .. } => pool.group.guard.check(now),
            Self::Local(cap) => cap.check(),
            Self::Invalid(refusal) => Err(*refusal),
        }
    }

    /// The same, for each of the limit's links. It gives the name of the one that fails.
    pub fn check_links(&self, now: Moment) -> Result<(), (Refusal, Arc<str>)> {
        let mut groups = self.pool().into_iter().flat_map(|pool| pool.group.linked_groups());
        groups.try_for_each(|group| group.guard.check(now).map_err(|refusal| (refusal, group.limit.clone())))
    }

    /// Like [`Self::check`], but an outage cap will do in place of a lease.
    pub(super) fn check_may_call(&self, now: Moment) -> Result<(), Refusal> {
        if self.pool().is_some_and(|pool| pool.group.is_in_outage(now)) { Ok(()) } else { self.check(now) }
    }

    pub(super) fn is_lost(&self, call: CallId, clock: &impl Clock) -> bool {
        match self {
            Self::Leased { pool, .. } => pool.is_lost(call, clock),
            Self::Local(cap) => cap.loss.is_lost(0, call, clock),
            Self::Invalid(_) => true,
        }
    }

    pub(super) fn loss(&self) -> Option<&LossSignal> {
        match self {
            Self::Leased { pool, .. } => Some(&pool.group.guard.loss),
            Self::Local(cap) => Some(&cap.loss),
            Self::Invalid(_) => None,
        }
    }

    /// Never completes for a source that no other pod shares.
    pub async fn until_wanted(&self) {
        let pools: Vec<_> = match ChainWalk::new(self) {
            // A rate's permits are spent, so the call has none of those to give up.
            Some(walk) => walk.pools().filter(|pool| !pool.group.guard.is_rate()).cloned().collect(),
            None => self.pool().into_iter().cloned().collect(),
        };
        let mut all: Vec<_> = pools.iter().map(|pool| Box::pin(pool.listeners.until_wanted())).collect();
        std::future::poll_fn(|context| {
            let is_wanted = all.iter_mut().any(|wanted| wanted.as_mut().poll(context).is_ready());
            if is_wanted { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    pub fn pool(&self) -> Option<&Arc<Pool>> {
        if let Self::Leased { pool, .. } = self { Some(pool) } else { None }
    }

    /// The pod's own cap on a leased limit.
    #[inline]
    pub fn local_cap(&self) -> Option<&LocalCap> {
        if let Self::Leased { local_cap, .. } = self { local_cap.as_deref() } else { None }
    }

    pub(super) fn permits(&self) -> Result<&dyn Permits, Refusal> {
        match self {
            Self::Leased { pool, .. } => Ok(&**pool),
            Self::Local(cap) => Ok(&**cap),
            Self::Invalid(refusal) => Err(*refusal),
        }
    }

    pub(super) fn give_back_local(&self, ticket: Option<Ticket>) {
        if let Some(ticket) = ticket
            && let Some(cap) = self.local_cap()
        {
            cap.give_back(ticket);
        }
    }
}
