//! Binds leases to a stream: old ones by `Attach` (R4), new ones by `Open` (R5).

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_proto::{
    Account, AgentId, LeaseId, LimitName, Moment, SlotId,
    bounds::{MAX_LEASES_PER_AGENT, MAX_POD_NAME_BYTES, MAX_SLOTS_PER_AGENT},
    internal::{Change, OpenLease},
    v1::{Attach, Expired, Open, OpenRefused, Opened, Recall, ToAgent},
};

use super::{Access, Leader, StreamId, renewal::terms};
use crate::{
    fault::{Fault, parse_name},
    state::{Applied, State},
};

type Holdings = BTreeMap<SlotId, u32>;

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
        let access = self.stream(from).access.clone();
        let leases = self.check_attach(&attach, &access)?;

        if let Some(older) = self.agents.get(&agent_id).and_then(|agent| agent.stream) {
            self.close_stream(now, older, Fault::Superseded, state);
        }
        let agent = self.agents.entry(agent_id).or_default();
        agent.epoch = attach.epoch;
        agent.stream = Some(from);
        agent.caller = access.caller.clone();
        self.stream(from).agent = Some((agent_id, attach.pod));
        for (lease, holdings) in leases {
            // A lease on a limit that the caller may no longer use is left to expire.
            if self.leases.get(&lease).is_some_and(|tenure| access.allows_limit(&tenure.limit)) {
                self.bind(now, from, lease, &holdings, state);
            } else {
                self.send(from, ToAgent::Expired(Expired { lease_id: lease.0, forced: false }));
            }
        }
        Ok(())
    }

    /// All of it is checked first, so that a bad report changes nothing.
    fn check_attach(&self, attach: &Attach, access: &Access) -> Result<BTreeMap<LeaseId, Holdings>, Fault> {
        if self.agents.get(&AgentId(attach.agent_id)).is_some_and(|agent| !access.may_act_for(&agent.caller))
        {
            return Err(Fault::Denied("agent_id: it is another caller's".into()));
        }
        if attach.pod.len() > MAX_POD_NAME_BYTES {
            return Err(Fault::invalid("pod", format!("a name is at most {MAX_POD_NAME_BYTES} bytes long")));
        }
        if attach.holdings.len() > MAX_SLOTS_PER_AGENT {
            return Err(Fault::Exhausted(format!("an agent has at most {MAX_SLOTS_PER_AGENT} slots")));
        }
        let mut leases = BTreeMap::<_, Holdings>::new();
        for holding in &attach.holdings {
            if leases
                .entry(LeaseId(holding.lease_id))
                .or_default()
                .insert(SlotId(holding.slot), holding.permits)
                .is_some()
            {
                return Err(Fault::invalid("holdings", format!("slot {} appears twice", holding.slot)));
            }
        }
        if leases.len() > MAX_LEASES_PER_AGENT {
            return Err(too_many_leases());
        }
        let mut limits = BTreeSet::new();
        for (&lease, holdings) in &leases {
            let Some(tenure) = self.leases.get(&lease) else { continue };
            if tenure.agent != AgentId(attach.agent_id) {
                return Err(Fault::invalid("lease_id", format!("lease {} is another agent's", lease.0)));
            }
            if !access.may_act_for(&tenure.caller) {
                return Err(Fault::Denied(format!("lease_id: lease {} is another caller's", lease.0)));
            }
            if !limits.insert(&tenure.limit) {
                return Err(Fault::invalid("holdings", format!("limit \"{}\" appears twice", tenure.limit)));
            }
            let ledger = &self.books[&tenure.limit].ledger;
            for (&slot, &permits) in holdings {
                ledger
                    .check_holds(Account { lease, slot }, permits)
                    .map_err(|problem| Fault::invalid("permits", problem))?;
            }
        }
        Ok(leases)
    }

    pub(super) fn open(&mut self, from: StreamId, open: &Open, state: &State) -> Result<(), Fault> {
        let limit = parse_name("limit", &open.limit)?;
        let access = self.stream(from).access.clone();
        if let Err(fault) = self.check_may_open(&access, &limit).and_then(|()| state.check_can_open(&limit)) {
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
        let change = OpenLease {
            limit: open.limit.clone(),
            agent_id: agent.0,
            pod,
            caller: access.caller.to_string(),
        };
        let request_id = self.propose(Change::OpenLease(change));
        self.opens.insert(request_id, (from, limit, access.caller.clone()));
        self.usage(&access.caller).leases += 1;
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
                self.bind(now, to, *lease, &Holdings::new(), state);
            }
            Ok(_) => {}
            Err(fault) => self.refuse_open(to, &limit, fault),
        }
    }

    fn refuse_open(&mut self, to: StreamId, limit: &LimitName, fault: &Fault) {
        let (unknown_limit, unauthorized) =
            (matches!(fault, Fault::UnknownLimit(_)), matches!(fault, Fault::Denied(_)));
        let refusal =
            OpenRefused { limit: limit.to_string(), unknown_limit, unauthorized, detail: fault.to_string() };
        self.send(to, ToAgent::OpenRefused(refusal));
    }

    fn bind(&mut self, now: Moment, stream: StreamId, lease: LeaseId, holdings: &Holdings, state: &State) {
        let Some(tenure) = self.leases.get_mut(&lease) else { return };
        (tenure.stream, tenure.leaving) = (Some(stream), false);
        let (limit, evicted, takes_permits) = (tenure.limit.clone(), tenure.evicted, tenure.takes_permits());
        self.agents.entry(tenure.agent).or_default().attached.insert(lease);
        self.stream(stream).leases.insert(limit.clone(), lease);

        let access = self.stream(stream).access.clone();
        let (book, mut orders) = (self.book(&limit), Vec::new());
        book.attach(lease, holdings, &mut orders);
        let barred = if takes_permits {
            book.enlist(now, lease, |class| access.allows_class(class))
        } else {
            Vec::new()
        };
        let slots = book.readings.range(lease.accounts()).count() - 1;
        self.count_slots(lease, |_| slots);
        for (slot, permits) in barred {
            self.send(
                stream,
                ToAgent::Recall(Recall { lease_id: lease.0, slot: slot.0, permits, drain: true }),
            );
        }
        self.carry_out(&limit, orders);
        if evicted { self.evict(now, lease, state) } else { self.settle(now, &limit, state) }
    }

    pub(super) fn stream(&mut self, id: StreamId) -> &mut super::Stream {
        self.streams.get_mut(&id).expect("messages from closed streams are dropped")
    }
}

pub(super) fn too_many_leases() -> Fault {
    Fault::Exhausted(format!("an agent holds at most {MAX_LEASES_PER_AGENT} leases"))
}
