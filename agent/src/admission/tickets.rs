//! What a running call holds, and what it can do with that. With links, each is done on every limit that it took.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use fleetcap_proto::Moment;

use super::Source;
use crate::{
    clock::Clock,
    pool::{Basis, CallId, ChainTicket, Held, Mishap, Pool, Receipt, SpentPermit, Start, Ticket, TooLate},
};

/// All that one call holds. [`Source::release`] uses it up.
///
/// Each field is whole words. A copy of narrower ones stalls the processor, for as long as all the rest of an acquire takes.
#[derive(Debug)]
#[must_use = "its permits are held until it is released"]
pub struct Tickets {
    pub(super) permit: Ticket,
    /// Not a whole ticket: the hot path copies this type, and is slower for each word of it.
    pub(super) local: Option<Held>,
}

/// Tells when a call is lost, without holding its permits.
pub struct LossWatch {
    call: CallId,
    /// If there are any, they stand in for that.
    parts: Vec<(Arc<Pool>, CallId)>,
}

/// The rates' permits of a call that may have yet to be sent.
#[derive(Clone)]
pub struct SpentPermits(Vec<(Arc<Pool>, SpentPermit)>);

/// Each method that takes a source must be given the one that the tickets came from.
impl Tickets {
    pub(super) fn of_chain(permit: Ticket) -> Self {
        Self { permit, local: None }
    }

    #[inline]
    pub fn is_timed(&self) -> bool {
        self.permit.is_timed()
    }

    /// All that a release needs. The parts travel in registers, and the whole would be copied.
    #[inline]
    pub fn into_parts(self) -> (Basis, Start, Option<Held>) {
        let (basis, start) = self.permit.into_parts();
        (basis, start, self.local)
    }

    pub fn began(&self) -> Moment {
        self.permit.began()
    }

    /// Corrects the call's cost on each of its limits that counts that. Only the first call has an effect.
    pub fn settle(&self, now: Moment, actual: u32) {
        self.permit.chain().inspect(|chain| chain.settle(now, actual));
    }

    /// Lets the call be settled on its rates after its release. [`settle`](Self::settle) then has no effect.
    #[inline]
    pub fn take_receipt(&self) -> Option<Receipt> {
        self.permit.chain()?.take_receipt()
    }

    /// For a call that did not end well.
    pub fn record(&self, source: &Source, now: Moment, mishap: Mishap) {
        self.parts(source).for_each(|(pool, ticket)| pool.record(now, ticket.began(), mishap));
    }

    pub fn is_lost(&self, source: &Source, clock: &impl Clock) -> bool {
        match self.permit.chain() {
            Some(chain) => chain.parts().iter().any(|part| part.pool.is_lost(part.ticket.call_id(), clock)),
            None => source.is_lost(self.permit.call_id(), clock),
        }
    }

    pub fn watch_loss(&self) -> LossWatch {
        let parts = self.permit.chain().into_iter().flat_map(ChainTicket::parts);
        LossWatch {
            call: self.permit.call_id(),
            parts: parts.map(|it| (it.pool.clone(), it.ticket.call_id())).collect(),
        }
    }

    /// When to warn a call that needs `notice` to stop, unless its leases are renewed first.
    pub fn warn_at(&self, source: &Source, notice: Duration) -> Moment {
        self.parts(source).map(|(pool, _)| pool.group.guard.warn_at(notice)).fold(Moment::NEVER, Moment::min)
    }

    /// `None` unless the call has spent a rate's permits.
    pub fn spent(&self, source: &Source) -> Option<SpentPermits> {
        let cost = self.permit.chain().map_or(1, ChainTicket::cost);
        let spent =
            |(pool, ticket): (&Arc<Pool>, _)| pool.spent_permit(ticket, cost).map(|it| (pool.clone(), it));
        Some(SpentPermits(self.parts(source).filter_map(spent).collect())).filter(|all| !all.0.is_empty())
    }

    fn parts<'a>(&'a self, source: &'a Source) -> impl Iterator<Item = (&'a Arc<Pool>, &'a Ticket)> {
        let only = source.pool().filter(|_| self.permit.chain().is_none()).map(|pool| (pool, &self.permit));
        let parts = self.permit.chain().into_iter().flat_map(ChainTicket::parts);
        parts.map(|part| (&part.pool, &part.ticket)).chain(only)
    }
}

impl LossWatch {
    pub fn is_lost(&self, source: &Source, clock: &impl Clock) -> bool {
        match &*self.parts {
            [] => source.is_lost(self.call, clock),
            parts => parts.iter().any(|(pool, call)| pool.is_lost(*call, clock)),
        }
    }

    pub async fn until_lost(&self, source: &Source, clock: &impl Clock) {
        while let Some(raised) = source.loss().map(|loss| loss.raised()) {
            let mut of_links: Vec<_> =
                self.parts.iter().map(|(pool, _)| Box::pin(pool.group.guard.loss.raised())).collect();
            if self.is_lost(source, clock) {
                return;
            }
            let mut raised = std::pin::pin!(raised);
            poll_fn(|context| {
                let mut all = of_links.iter_mut().map(|it| it.as_mut()).chain([raised.as_mut()]);
                if all.any(|it| it.poll(context).is_ready()) { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
        }
    }
}

impl SpentPermits {
    /// Call it just before the call is sent, or sent again. The permits then cool from now.
    pub fn restart_cooling(&mut self, clock: &impl Clock) -> Result<(), TooLate> {
        self.0.iter_mut().try_for_each(|(pool, permit)| pool.restart_cooling(permit, clock))
    }
}
