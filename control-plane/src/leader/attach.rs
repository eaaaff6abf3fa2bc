//! Checks what an agent says that it holds. All of it is checked first, so that a bad report changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_proto::{
    AgentId, LeaseId, SlotId, SlotRef,
    bounds::{MAX_POD_NAME_BYTES, MAX_SLOTS_PER_AGENT},
    v1::Attach,
};

use super::{Access, Limits, sessions::check_lease_count};
use crate::{fault::Fault, state::State};

/// One lease's permits.
pub type Holdings = BTreeMap<SlotId, u32>;

pub fn check(
    attach: &Attach,
    access: &Access,
    limits: &Limits,
    state: &State,
) -> Result<BTreeMap<LeaseId, Holdings>, Fault> {
    for (field, name) in [("pod", &attach.pod), ("program", &attach.program)] {
        if name.len() > MAX_POD_NAME_BYTES {
            return Err(Fault::invalid(field, format!("a name is at most {MAX_POD_NAME_BYTES} bytes long")));
        }
    }
    if attach.holdings.len() > MAX_SLOTS_PER_AGENT {
        return Err(Fault::Exhausted(format!("an agent has at most {MAX_SLOTS_PER_AGENT} slots")));
    }
    let mut leases = BTreeMap::<_, Holdings>::new();
    for holding in &attach.holdings {
        let of_lease = leases.entry(LeaseId(holding.lease_id)).or_default();
        if of_lease.insert(SlotId(holding.slot), holding.permits).is_some() {
            return Err(Fault::invalid("holdings", format!("slot {} appears twice", holding.slot)));
        }
    }
    check_lease_count(leases.len())?;
    let mut seen = BTreeSet::new();
    for (&id, holdings) in &leases {
        let Some(lease) = state.leases.get(id) else { continue };
        if lease.agent != AgentId(attach.agent_id) {
            return Err(Fault::invalid("lease_id", format!("lease {} is another agent's", id.0)));
        }
        if !access.may_act_for(&lease.caller) {
            return Err(Fault::Denied(format!("lease_id: lease {} is another caller's", id.0)));
        }
        if !seen.insert(&lease.limit) {
            return Err(Fault::invalid("holdings", format!("limit \"{}\" appears twice", lease.limit)));
        }
        let ledger = limits.get(&lease.limit).expect("every lease has its limit").ledger();
        for (&slot, &permits) in holdings {
            ledger
                .check_holds(SlotRef { lease: id, slot }, permits)
                .map_err(|problem| Fault::invalid("permits", problem))?;
        }
    }
    Ok(leases)
}
