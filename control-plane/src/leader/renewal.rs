//! Renews leases, but only once a quorum has confirmed that this node still leads (R5).

use fleetcap_proto::{
    LeaseId, Moment,
    bounds::MAX_LEASES_PER_AGENT,
    v1::{Expired, LeaseTerms, Renew, Renewed, ToAgent},
};

use super::{Leader, StreamId, attach::too_many_leases};
use crate::{fault::Fault, state::State};

pub struct Waiting {
    round: u64,
    stream: StreamId,
    leases: Vec<LeaseId>,
}

impl Leader {
    pub(super) fn renew(
        &mut self,
        now: Moment,
        from: StreamId,
        renew: &Renew,
        round: u64,
        state: &State,
    ) -> Result<(), Fault> {
        if renew.leases.len() > MAX_LEASES_PER_AGENT {
            return Err(too_many_leases());
        }
        if std::mem::replace(&mut self.stream(from).renewing, true) {
            return Err(Fault::Exhausted("renew: wait for the answer to one before sending the next".into()));
        }
        let mut leases = Vec::with_capacity(renew.leases.len());
        for renewal in &renew.leases {
            let id = LeaseId(renewal.lease_id);
            let Some(tenure) = self.leases.get_mut(&id).filter(|tenure| tenure.stream == Some(from)) else {
                self.expel(from, id, false);
                continue;
            };
            // The agent hears of an expiry only once it is applied. A leader with no quorum cannot end a lease, and
            // must not make a pod drop permits that `hold` lets it keep.
            if tenure.evicted || tenure.ending {
                continue;
            }
            tenure.renewed_at = now;
            leases.push(id);
            let limit = tenure.limit.clone();
            if self.book(&limit).note_obeyed(id, renewal.obeyed_version) {
                self.settle(now, &limit, state);
            }
            self.changed.insert(limit);
        }
        self.renewals.push_back(Waiting { round, stream: from, leases });
        Ok(())
    }

    pub fn awaits_round(&self) -> bool {
        !self.renewals.is_empty()
    }

    /// Answers every renewal that arrived before `round` began.
    pub fn handle_confirmed(&mut self, round: u64, state: &State) {
        while let Some(waiting) = self.renewals.pop_front_if(|waiting| waiting.round <= round) {
            let Some(stream) = self.streams.get_mut(&waiting.stream) else { continue };
            stream.renewing = false;
            let renewable = |id: &LeaseId| self.leases.get(id).is_some_and(|tenure| !tenure.ending);
            let leases =
                waiting.leases.into_iter().filter(renewable).filter_map(|id| terms(id, state)).collect();
            self.send(waiting.stream, ToAgent::Renewed(Renewed { leases }));
        }
    }

    /// Tells a stream that a lease is no longer its own, which leaves it free to open another.
    pub(super) fn expel(&mut self, from: StreamId, id: LeaseId, forced: bool) {
        if let Some(tenure) = self.leases.get_mut(&id).filter(|tenure| tenure.stream == Some(from)) {
            tenure.stream = None;
            let limit = tenure.limit.clone();
            self.stream(from).leases.remove(&limit);
        }
        self.send(from, ToAgent::Expired(Expired { lease_id: id.0, forced }));
    }
}

/// `None` for a lease that may not be renewed.
pub fn terms(id: LeaseId, state: &State) -> Option<LeaseTerms> {
    let lease = state.lease(id).filter(|record| !record.evicted)?;
    let limit = &state.limit(&lease.limit)?.record;
    Some(LeaseTerms {
        lease_id: id.0,
        version: limit.version,
        lease_ttl_ms: limit.lease_ttl_ms,
        grace_ms: limit.grace_ms,
        hold: limit.hold,
        deleted: limit.deleted,
        observe: limit.observe,
    })
}
