//! A call that does not wait at all.

use fleetcap_proto::{Moment, v1::Cap};

use super::{ChainWalk, Miss, Refused, Source, Tickets};
use crate::pool::{Permits, Pool, Refusal, Ticket, Waits};

impl Source {
    /// It never waits, but a miss asks the leader for permits, so that a later try may succeed.
    pub fn try_acquire(&self, cost: u32, now: Moment) -> Result<Tickets, Refused> {
        loop {
            let has_links = |walk: Option<&ChainWalk>| {
                self.pool().is_none_or(|pool| pool.group.has_links(walk.map(|it| &it.links)))
            };
            match ChainWalk::new(self) {
                Some(mut walk) => {
                    self.try_chain(&mut walk, cost, now).map_err(|miss| explain(miss, now))?;
                    if has_links(Some(&walk)) {
                        return Ok(walk.begin(cost, now));
                    }
                }
                None => {
                    let (permit, local) = self.try_one(cost, now).map_err(|miss| explain(miss, now))?;
                    if has_links(None) {
                        return Ok(self.begin((permit, local)));
                    }
                    if let Some(pool) = self.pool() {
                        pool.give_back(permit);
                    }
                    self.give_back_local(local);
                }
            }
        }
    }

    fn try_chain(&self, walk: &mut ChainWalk, cost: u32, now: Moment) -> Result<(), Miss> {
        walk.check(self, cost, now)?;
        while let Some(next) = walk.next() {
            match next.try_one(cost, now) {
                Ok(taken) => walk.add(self, taken),
                Err(miss) if walk.skip(self, miss.refusal, now) => {}
                Err(miss) => {
                    walk.ask_ahead(cost, now);
                    return Err(miss);
                }
            }
        }
        Ok(())
    }

    /// Gives the permit, and the room under the local cap.
    fn try_one(&self, cost: u32, now: Moment) -> Result<(Ticket, Option<Ticket>), Miss> {
        let (waits, miss) = (Waits { cost, ..Waits::NONE }, |refusal| Miss { refusal, by: self.clone() });
        let local = self.local_cap().map(|cap| cap.take(now, waits)).transpose().map_err(miss)?;
        let refusal = match (self.permits().map_err(miss)?.take(now, waits), self.pool()) {
            (Ok(permit), _) => return Ok((permit, local)),
            (Err(Refusal::Full), Some(pool)) => pool.note_miss(now, cost),
            (Err(refusal), _) => refusal,
        };
        self.give_back_local(local);
        Err(miss(refusal))
    }
}

/// Unless the leader has said that another cap is met, a try has met only the permits that the pod has.
fn explain(Miss { refusal, by }: Miss, now: Moment) -> Refused {
    let is_at_local_cap = by.local_cap().is_some_and(|cap| cap.semaphore.idle() == 0);
    let is_known =
        |pool: &&Pool| !is_at_local_cap && (pool.hints.is_quiet(now) || now < pool.hints.room_at());
    let cap = by.pool().map(|pool| &**pool).filter(is_known).map_or(Cap::Pod, |pool| pool.hints.cap_met());
    let refusal = match by.explain(refusal, now) {
        Refusal::Full if !is_at_local_cap && by.room_at(now).is_some() => Refusal::RateExceeded,
        refusal => refusal,
    };
    Refused { refusal, by, cap }
}
