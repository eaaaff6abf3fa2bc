//! Binds leases to a stream: old ones by `Attach` (R4), new ones by `Open` (R5).

use std::collections::BTreeSet;

use fleetcap_proto::{
    AgentId, LeaseId, LimitName, Moment,
    bounds::{MAX_LEASES_PER_AGENT, MAX_POD_NAME_BYTES},
    internal::{Change, OpenLease},
    v1::{Attach, Expired, Open, OpenRefused, Opened, ToAgent},
};

use super::{Leader, StreamId, permits::account_of, renewal::terms};
use crate::{
    fault::{Fault, parse_name},
    state::{Applied, State},
};

impl Leader {
    pub(super) fn attach(
        &mut self,
        now: Moment,
        from: StreamId,
        attach: Attach,
        state: &State,
    ) -> Result<(), Fault> {
        let agent_id = AgentId(attach.agent_id);
        let last_epoch = self.agents.get(&agent_id).map_or(0, |agent| agent.epoch);
        if attach.term != self.term || attach.epoch <= last_epoch {
            return Err(Fault::Superseded);
        }
        self.check_attach(&attach)?;

        if let Some(older) = self.agents.get(&agent_id).and_then(|agent| agent.stream) {
            self.close_stream(now, older, Fault::Superseded, state);
        }
        let agent = self.agents.entry(agent_id).or_default();
        agent.epoch = attach.epoch;
        agent.stream = Some(from);
        self.stream(from).agent = Some((agent_id, attach.pod));
        for holding in attach.holdings {
            let lease = LeaseId(holding.lease_id);
            if self.leases.get(&lease).is_some_and(|tenure| !tenure.ending) {
                self.bind(now, from, lease, holding.permits, state);
            } else {
                self.send(from, ToAgent::Expired(Expired { lease_id: lease.0, forced: false }));
            }
        }
        Ok(())
    }

    /// All of it is checked first, so that a bad report changes nothing.
    fn check_attach(&self, attach: &Attach) -> Result<(), Fault> {
        if attach.pod.len() > MAX_POD_NAME_BYTES {
            return Err(Fault::invalid("pod", format!("a name is at most {MAX_POD_NAME_BYTES} bytes long")));
        }
        if attach.holdings.len() > MAX_LEASES_PER_AGENT {
            return Err(too_many_leases());
        }
        let mut limits = BTreeSet::new();
        for holding in &attach.holdings {
            let account = account_of(holding.lease_id, holding.slot)?;
            let Some(tenure) = self.leases.get(&account.lease) else { continue };
            if tenure.agent != AgentId(attach.agent_id) {
                return Err(Fault::invalid(
                    "lease_id",
                    format!("lease {} is another agent's", holding.lease_id),
                ));
            }
            if !limits.insert(&tenure.limit) {
                return Err(Fault::invalid("holdings", format!("limit \"{}\" appears twice", tenure.limit)));
            }
            let ledger = &self.books[&tenure.limit].ledger;
            ledger
                .check_holds(account, holding.permits)
                .map_err(|problem| Fault::invalid("permits", problem))?;
        }
        Ok(())
    }

    pub(super) fn open(&mut self, from: StreamId, open: &Open, state: &State) -> Result<(), Fault> {
        let limit = parse_name("limit", &open.limit)?;
        if let Err(fault) = state.check_can_open(&limit) {
            self.refuse_open(from, &limit, &fault);
            return Ok(());
        }
        let stream = self.stream(from);
        if stream.leases.len() + stream.opening.len() >= MAX_LEASES_PER_AGENT {
            return Err(too_many_leases());
        }
        if stream.leases.contains_key(&limit) || !stream.opening.insert(limit.clone()) {
            return Err(Fault::invalid("limit", format!("this stream already has a lease on \"{limit}\"")));
        }
        let (agent, pod) = stream.agent.clone().expect("only an attached stream gets this far");
        let change = OpenLease { limit: open.limit.clone(), agent_id: agent.0, pod };
        let request_id = self.propose(Change::OpenLease(change));
        self.opens.insert(request_id, (from, limit));
        Ok(())
    }

    /// If the stream is gone, nobody ever names the new lease, and it expires.
    pub(super) fn answer_open(
        &mut self,
        now: Moment,
        to: StreamId,
        limit: LimitName,
        outcome: &Result<Applied, Fault>,
        state: &State,
    ) {
        let Some(stream) = self.streams.get_mut(&to) else { return };
        stream.opening.remove(&limit);
        match outcome {
            Ok(Applied::LeaseOpened(lease)) => {
                self.send(
                    to,
                    ToAgent::Opened(Opened { limit: limit.to_string(), terms: terms(*lease, state) }),
                );
                self.bind(now, to, *lease, 0, state);
            }
            Ok(_) => {}
            Err(fault) => self.refuse_open(to, &limit, fault),
        }
    }

    fn refuse_open(&mut self, to: StreamId, limit: &LimitName, fault: &Fault) {
        let unknown_limit = matches!(fault, Fault::UnknownLimit(_));
        let refusal = OpenRefused { limit: limit.to_string(), unknown_limit, detail: fault.to_string() };
        self.send(to, ToAgent::OpenRefused(refusal));
    }

    fn bind(&mut self, now: Moment, stream: StreamId, lease: LeaseId, permits: u32, state: &State) {
        let Some(tenure) = self.leases.get_mut(&lease) else { return };
        tenure.stream = Some(stream);
        let (limit, evicted) = (tenure.limit.clone(), tenure.evicted);
        self.agents.entry(tenure.agent).or_default().attached.insert(lease);
        self.stream(stream).leases.insert(limit.clone(), lease);

        let account = lease.default_account();
        let book = self.book(&limit);
        book.ledger.attach(account, permits).expect("the report was checked");
        if evicted {
            self.evict(now, lease, state);
        } else {
            book.allocator.join(now, account, permits);
            self.settle(now, &limit, state);
        }
    }

    pub(super) fn stream(&mut self, id: StreamId) -> &mut super::Stream {
        self.streams.get_mut(&id).expect("messages from closed streams are dropped")
    }
}

pub(super) fn too_many_leases() -> Fault {
    Fault::Exhausted(format!("an agent holds at most {MAX_LEASES_PER_AGENT} leases"))
}
