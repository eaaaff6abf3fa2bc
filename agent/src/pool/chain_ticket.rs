//! All that a call holds on a limit that counts cost or has links.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::*},
    },
    time::Duration,
};

use fleetcap_proto::Moment;

use super::{Basis, Links, LocalCap, Permits, Pool, Receipt, Start, Ticket, receipt::Spend};
use crate::clock::Clock;

pub struct ChainTicket {
    parts: Vec<Part>,
    /// The place of the limit that the call was made on.
    own: usize,
    cost: u32,
    is_settled: AtomicBool,
    _links: Arc<Links>,
}

/// What it has of one limit.
pub struct Part {
    pub pool: Arc<Pool>,
    pub ticket: Ticket,
    local: Option<(Arc<LocalCap>, Ticket)>,
    /// Which of the pool's leases its permits are from.
    lease: u32,
    counts_cost: bool,
    /// Of a cap's permits, how many have gone back already.
    refunded: AtomicU32,
}

impl ChainTicket {
    /// The call begins now, which spends the permits of its rates.
    pub fn begin(now: Moment, mut parts: Vec<Part>, made_on: &Pool, cost: u32, links: Arc<Links>) -> Ticket {
        parts.iter_mut().for_each(|part| part.begin(now, cost));
        let own = parts.iter().position(|part| Arc::ptr_eq(&part.pool.group, &made_on.group)).unwrap_or(0);
        let Ticket { generation, start, .. } = parts[own].ticket;
        let chain = Self { parts, own, cost, is_settled: AtomicBool::new(false), _links: links };
        Ticket { basis: Basis::Chain(Box::new(chain)), generation, start }
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    pub fn cost(&self) -> u32 {
        self.cost
    }

    /// Only the first call has an effect.
    pub fn settle(&self, now: Moment, actual: u32) {
        if !self.is_settled.swap(true, AcqRel) {
            let counted = self.parts.iter().filter(|part| part.counts_cost);
            counted.for_each(|part| part.settle(now, self.cost, actual));
        }
    }

    /// Takes over the right to settle. `None` if that is used, or the call has spent no cost on a rate.
    pub fn take_receipt(&self) -> Option<Receipt> {
        let spends: Vec<_> = self.parts.iter().filter_map(|part| part.spend(self.cost)).collect();
        (!spends.is_empty() && !self.is_settled.swap(true, AcqRel)).then_some(Receipt(spends))
    }

    /// Returns how long the call took, if it was timed.
    pub(super) fn release(self, clock: &impl Clock) -> Option<Duration> {
        let release = |length, (place, part): (usize, Part)| {
            part.release(clock).filter(|_| place == self.own).or(length)
        };
        // The last was taken last, so whoever gets an earlier one next finds the later ones idle.
        self.parts.into_iter().enumerate().rev().fold(None, release)
    }
}

impl Part {
    pub fn new(pool: Arc<Pool>, ticket: Ticket, local: Option<(Arc<LocalCap>, Ticket)>) -> Self {
        let (lease, counts_cost) = (pool.spending.lease(), pool.group.costs.are_counted());
        Self { lease, counts_cost, pool, ticket, local, refunded: AtomicU32::new(0) }
    }

    /// Whether its call may still begin, although it was taken a while ago.
    pub fn is_valid(&self, now: Moment) -> bool {
        let group = &self.pool.group;
        (group.guard.check(now).is_ok() || group.is_in_outage(now))
            && self.pool.covers(&self.ticket, now)
            && (self.lease, self.counts_cost) == (self.pool.spending.lease(), group.costs.are_counted())
    }

    /// For a call that was never made.
    pub fn give_back(self) {
        self.pool.give_back(self.ticket);
        self.local.into_iter().for_each(|(cap, ticket)| cap.give_back(ticket));
    }

    fn begin(&mut self, now: Moment, cost: u32) {
        let Self { pool, ticket, .. } = self;
        ticket.start = Start::new(now, ticket.is_timed());
        if self.counts_cost {
            pool.costs.note_admitted(pool.group.costs.permits_for(cost));
        }
        if pool.group.guard.is_rate() {
            ticket.basis = pool.spend_in_chain(std::mem::replace(&mut ticket.basis, Basis::Spent));
        }
    }

    fn spend(&self, cost: u32) -> Option<Spend> {
        (self.counts_cost && matches!(self.ticket.basis, Basis::Spent)).then(|| Spend {
            pool: self.pool.clone(),
            lease: self.lease,
            at: self.ticket.began(),
            estimate: self.pool.group.costs.permits_for(cost),
        })
    }

    fn settle(&self, now: Moment, cost: u32, actual: u32) {
        if let Some(spend) = self.spend(cost) {
            return spend.settle(now, actual);
        }
        let (pool, estimate) = (&self.pool, self.pool.group.costs.permits_for(cost));
        pool.costs.note_settled(estimate, actual);
        match &self.ticket.basis {
            // A call that runs keeps a permit, so that it is still counted as one.
            Basis::Permits(taken) if actual.max(1) < taken.permits => {
                let permits = taken.permits - actual.max(1);
                self.refunded.store(permits, Release);
                pool.notify_if_due(pool.semaphore.release_some(taken, permits));
            }
            _ if actual > estimate => pool.charge(now, actual - estimate),
            _ => {}
        }
    }

    fn release(self, clock: &impl Clock) -> Option<Duration> {
        let Self { pool, ticket: Ticket { mut basis, start, .. }, local, refunded, .. } = self;
        if let Basis::Permits(taken) = &mut basis {
            taken.permits -= refunded.into_inner();
        }
        match basis {
            Basis::Spent => pool.end_spent_in_chain(),
            basis => pool.end_call(basis),
        }
        local.into_iter().for_each(|(cap, ticket)| cap.give_back(ticket));
        pool.note_end(start, clock)
    }
}

impl fmt::Debug for ChainTicket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.parts.iter().map(|part| (&part.pool.group.limit, &part.ticket))).finish()
    }
}
