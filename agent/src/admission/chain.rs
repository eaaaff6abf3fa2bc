//! One caller's way through a limit and its links, which it takes one after another.
//!
//! It spends nothing until it has them all. So a call that one of them refuses has used up no rate.

use std::sync::Arc;

use fleetcap_proto::Moment;

use super::{Miss, Source, Tickets};
use crate::pool::{Chain, ChainTicket, Links, Part, Pool, Refusal, Ticket};

pub struct ChainWalk {
    pub links: Arc<Links>,
    chain: Arc<Chain>,
    /// The handle's own.
    pool: Arc<Pool>,
    /// Of the limit that it must take next, and its place. `None` at the end.
    next: Option<Source>,
    place: usize,
    parts: Vec<Part>,
    skipped: Vec<Arc<Pool>>,
}

impl ChainWalk {
    /// `None` unless the source's limit counts cost or has links.
    pub fn new(own: &Source) -> Option<Self> {
        let pool = own.pool()?;
        let links = pool.group.links()?;
        let (chain, parts) = (pool.chain(&links), Vec::with_capacity(links.limits.len()));
        let mut walk =
            Self { links, chain, pool: pool.clone(), next: None, place: 0, parts, skipped: Vec::new() };
        walk.next = walk.source_at(0, own);
        Some(walk)
    }

    pub fn next(&self) -> Option<&Source> {
        self.next.as_ref()
    }

    pub fn parts_taken(&self) -> usize {
        self.parts.len()
    }

    /// Fails at once for what no wait would mend, so that the caller does not first wait for an earlier limit.
    pub fn check(&self, own: &Source, cost: u32, now: Moment) -> Result<(), Miss> {
        let by_own = |refusal| Miss { refusal, by: own.clone() };
        own.check_may_call(now).map_err(by_own)?;
        if self.chain.lacks_class && !self.pool.group.observing.is_on() {
            return Err(by_own(Refusal::UnknownClass));
        }
        for (place, pool) in self.pools().enumerate().filter(|(_, pool)| !pool.group.observing.is_on()) {
            let by = || self.source_at(place, own).expect("it is one of the chain's");
            pool.check_cost(cost).map_err(|refusal| Miss { refusal, by: by() })?;
        }
        Ok(())
    }

    /// The next limit's permit, and its room under the local cap.
    pub fn add(&mut self, own: &Source, (permit, local): (Ticket, Option<Ticket>)) {
        if let Some(Source::Leased { pool, local_cap }) = self.next.take() {
            self.parts.push(Part::new(pool, permit, local_cap.zip(local)));
        }
        self.step(own);
    }

    /// Passes a link that has no lease, if `hold` or an outage cap is what lets the call through. Says whether it did.
    pub fn skip(&mut self, own: &Source, refusal: Refusal, now: Moment) -> bool {
        let may_skip = refusal == Refusal::NoLease && self.place != self.chain.own && self.runs_unleased(now);
        if may_skip {
            self.skipped.extend(self.next.as_ref().and_then(Source::pool).cloned());
            self.step(own);
        }
        may_skip
    }

    /// Whether the call may begin, given that it took the first few parts a while ago.
    pub fn is_valid(&self, older_parts: usize, now: Moment) -> bool {
        self.parts[..older_parts].iter().all(|part| part.is_valid(now))
            && self.skipped.iter().all(|link| link.group.guard.check(now).is_err() && self.runs_unleased(now))
    }

    /// For a call that only tried, so that its next try does not just get one limit further.
    pub fn ask_ahead(&self, cost: u32, now: Moment) {
        self.pools().skip(self.place + 1).for_each(|pool| pool.ask_ahead(now, cost));
    }

    pub fn begin(mut self, cost: u32, now: Moment) -> Tickets {
        Tickets::of_chain(ChainTicket::begin(
            now,
            std::mem::take(&mut self.parts),
            &self.pool,
            cost,
            self.links.clone(),
        ))
    }

    fn runs_unleased(&self, now: Moment) -> bool {
        let group = &self.pool.group;
        now >= group.guard.valid_until()
            && !group.observing.is_on()
            && (group.guard.check(now).is_ok() || group.is_in_outage(now))
    }

    fn step(&mut self, own: &Source) {
        self.place += 1;
        self.next = self.source_at(self.place, own);
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.chain.pools.iter().map(|pool| pool.as_ref().unwrap_or(&self.pool))
    }

    fn source_at(&self, place: usize, own: &Source) -> Option<Source> {
        let pool = self.pools().nth(place)?.clone();
        let local_cap = match own {
            Source::Leased { local_cap, .. } if place == self.chain.own => local_cap.clone(),
            _ => pool.group.local_cap().cloned(),
        };
        Some(Source::Leased { pool, local_cap })
    }
}

impl Drop for ChainWalk {
    fn drop(&mut self) {
        self.parts.drain(..).rev().for_each(Part::give_back);
    }
}
