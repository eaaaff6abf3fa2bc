//! Ends leases, always through the log (R6).

use std::time::Duration;

use fleetcap_proto::{
    Account, LeaseId, Moment,
    internal::{Change, EndLease, LeaseRecord},
    v1::{Recall, ToAgent},
};

use super::{Kind, Leader, StreamId, Tenure};
use crate::{fault::Fault, state::State};

/// When a lease last renewed at `renewed_at` can have no calls left. The 2% covers clocks that run at
/// different rates.
pub fn due(renewed_at: Moment, record: &LeaseRecord) -> Moment {
    renewed_at + Duration::from_micros(u64::from(record.longest_term_ms) * 1_020)
}

impl Leader {
    pub(super) fn expire_overdue(&mut self, now: Moment, state: &State) {
        while let Some(&(at, id)) = self.expiry_checks.first().filter(|(at, _)| *at <= now) {
            self.expiry_checks.remove(&(at, id));
            let (Some(tenure), Some(record)) = (self.leases.get_mut(&id), state.lease(id)) else { continue };
            tenure.check_at = due(tenure.renewed_at, record);
            if tenure.check_at > now {
                self.expiry_checks.insert((tenure.check_at, id));
            } else if !tenure.ending {
                tracing::warn!(lease = id.0, limit = %tenure.limit, pod = ?record.pod, "lease expired");
                self.counters.expiries += 1;
                self.mark(now, id, Kind::Expiry);
                self.end(id);
            }
        }
    }

    pub(super) fn close(&mut self, now: Moment, from: StreamId, id: LeaseId) -> Result<(), Fault> {
        let Some(limit) = self.limit_bound_to(from, id)? else { return Ok(()) };
        // Grants that crossed this message are dropped by the agent, so the count need not be zero.
        if !self.leases[&id].ending {
            self.mark(now, id, Kind::Exit);
            self.end(id);
        }
        self.changed.insert(limit);
        Ok(())
    }

    /// An evicted lease only waits to expire, but a pod that is alive can give its permits back sooner.
    pub(super) fn evict(&mut self, now: Moment, id: LeaseId, state: &State) {
        let Some(tenure) = self.leases.get_mut(&id) else { return };
        tenure.evicted = true;
        let (limit, stream) = (tenure.limit.clone(), tenure.stream);
        let book = self.book(&limit);
        book.withdraw(id);
        let recall = |account: Account| Recall {
            lease_id: id.0,
            slot: account.slot.0,
            permits: book.ledger.count(account),
            drain: true,
        };
        let recalls: Vec<_> =
            book.ledger.accounts_of(id).map(recall).filter(|recall| recall.permits > 0).collect();
        if let Some(stream) = stream {
            recalls.into_iter().for_each(|recall| self.send(stream, ToAgent::Recall(recall)));
        }
        self.settle(now, &limit, state);
    }

    /// The lease's end has been applied, so its permits are free.
    pub(super) fn forget(&mut self, now: Moment, id: LeaseId, forced: bool, state: &State) {
        if let Some(&Tenure { stream: Some(stream), evicted, .. }) = self.leases.get(&id) {
            // Under `hold` nothing else would end an evicted pod's calls.
            self.expel(stream, id, forced || evicted);
        }
        self.count_slots(id, |_| 0);
        let Some(tenure) = self.leases.remove(&id) else { return };
        self.usage(&tenure.caller).leases -= 1;
        self.expiry_checks.remove(&(tenure.check_at, id));
        if let Some(agent) = self.agents.get_mut(&tenure.agent) {
            agent.attached.remove(&id);
        }
        self.forget_agent_if_gone(tenure.agent);
        self.book(&tenure.limit).remove_lease(id);
        self.settle(now, &tenure.limit, state);
    }

    fn end(&mut self, id: LeaseId) {
        let Some(tenure) = self.leases.get_mut(&id) else { return };
        tenure.ending = true;
        let limit = tenure.limit.clone();
        self.book(&limit).withdraw(id);
        self.propose(Change::EndLease(EndLease { lease_id: id.0 }));
    }
}
