//! All the leases, as the log knows them: the most that each can hold, and for how long.

use std::{collections::BTreeMap, ops::Bound, sync::Arc, time::Duration};

use fleetcap_proto::{AgentId, Capabilities, LeaseId, LimitName, SlotId, SlotName, SlotRef};

use super::{Applied, OpenLease};
use crate::fault::Fault;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Leases {
    /// Shared, so that a copy of the state costs little.
    by_id: BTreeMap<LeaseId, Arc<Lease>>,
    ceiling_count: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub limit: LimitName,
    pub agent: AgentId,
    pub pod: Arc<str>,
    /// Who opened it. Empty if there was no authentication.
    pub caller: Arc<str>,
    pub capabilities: Capabilities,
    /// The longest `lease_ttl + grace` that its agent can be acting on.
    pub longest_lifetime: Duration,
    /// A slot that is missing has a ceiling of 0.
    pub ceilings: BTreeMap<SlotId, Ceiling>,
    pub evicted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ceiling {
    pub name: SlotName,
    pub permits: u32,
}

impl Leases {
    pub fn get(&self, id: LeaseId) -> Option<&Lease> {
        self.by_id.get(&id).map(Arc::as_ref)
    }

    pub fn all(&self) -> impl Iterator<Item = (LeaseId, &Lease)> {
        self.by_id.iter().map(|(id, lease)| (*id, &**lease))
    }

    pub fn ids_after(&self, id: LeaseId) -> impl Iterator<Item = LeaseId> {
        self.by_id.range((Bound::Excluded(id), Bound::Unbounded)).map(|(id, _)| *id)
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn ceiling_count(&self) -> usize {
        self.ceiling_count
    }

    pub(super) fn open(&mut self, id: LeaseId, open: OpenLease, longest_lifetime: Duration) {
        let OpenLease { limit, agent, pod, caller, capabilities } = open;
        self.insert(
            id,
            Lease {
                limit,
                agent,
                pod,
                caller,
                capabilities,
                longest_lifetime,
                ceilings: BTreeMap::new(),
                evicted: false,
            },
        );
    }

    pub(super) fn insert(&mut self, id: LeaseId, lease: Lease) {
        self.ceiling_count += lease.ceilings.len();
        self.by_id.insert(id, lease.into());
    }

    pub(super) fn remove(&mut self, id: LeaseId) -> Option<Arc<Lease>> {
        self.by_id.remove(&id).inspect(|lease| self.ceiling_count -= lease.ceilings.len())
    }

    pub(super) fn set_ceiling(&mut self, slot: SlotRef, name: SlotName, permits: u32) -> Applied {
        let Some(Lease { ceilings, .. }) = self.by_id.get_mut(&slot.lease).map(Arc::make_mut) else {
            return Applied::Nothing;
        };
        self.ceiling_count -= ceilings.len();
        match permits {
            0 => ceilings.remove(&slot.slot),
            _ => ceilings.insert(slot.slot, Ceiling { name, permits }),
        };
        self.ceiling_count += ceilings.len();
        Applied::CeilingSet(slot, permits)
    }

    pub(super) fn lower_ceiling(&mut self, slot: SlotRef, permits: u32) {
        if let Some(old) = self.get(slot.lease).and_then(|lease| lease.ceilings.get(&slot.slot)) {
            self.set_ceiling(slot, old.name.clone(), permits);
        }
    }

    pub(super) fn set_capabilities(&mut self, id: LeaseId, capabilities: Capabilities) {
        self.by_id.entry(id).and_modify(|lease| Arc::make_mut(lease).capabilities = capabilities);
    }

    pub(super) fn lengthen(&mut self, id: LeaseId, lifetime: Duration) {
        if let Some(lease) = self.by_id.get_mut(&id).filter(|lease| lease.longest_lifetime < lifetime) {
            Arc::make_mut(lease).longest_lifetime = lifetime;
        }
    }

    pub(super) fn shorten(&mut self, id: LeaseId, lifetime: Duration) -> Applied {
        self.by_id.entry(id).and_modify(|lease| Arc::make_mut(lease).longest_lifetime = lifetime);
        Applied::LeaseShortened(id)
    }

    pub(super) fn evict(&mut self, id: LeaseId) -> Result<&Lease, Fault> {
        let lease = self.by_id.get_mut(&id).map(Arc::make_mut).ok_or(Fault::UnknownLease(id))?;
        lease.evicted = true;
        Ok(lease)
    }
}
