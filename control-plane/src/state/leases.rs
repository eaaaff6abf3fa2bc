//! Applies changes to leases.

use fleetcap_proto::{
    Account, LeaseId, LimitName,
    internal::{Author, Difference, EvictLease, LeaseRecord, OpenLease, Revision, SetCeiling, SlotRecord},
};

use super::{Applied, State};
use crate::fault::{Fault, parse_name};

const MAX_LEASES: usize = 200_000;
/// Keeps a limit with all its leases under gRPC's usual 4 MiB.
const MAX_LEASES_PER_LIMIT: usize = 15_000;

impl State {
    pub fn check_can_open(&self, name: &LimitName) -> Result<(), Fault> {
        if self.live_limit(name)?.leases.len() >= MAX_LEASES_PER_LIMIT {
            return Err(Fault::Exhausted(format!("a limit has at most {MAX_LEASES_PER_LIMIT} leases")));
        }
        if self.restore_wait_ms.is_some() {
            return Err(Fault::Precondition(
                "the cluster was restored, and is waiting for old leases to end".into(),
            ));
        }
        if self.leases.len() >= MAX_LEASES {
            return Err(Fault::Exhausted(format!("a cluster holds at most {MAX_LEASES} leases")));
        }
        Ok(())
    }

    pub(super) fn open_lease(&mut self, id: LeaseId, change: OpenLease) -> Result<Applied, Fault> {
        let name = parse_name("limit", &change.limit)?;
        self.check_can_open(&name)?;
        let limit = self.limits.entry(name).or_default();
        limit.leases.insert(id);
        let record = LeaseRecord {
            limit: change.limit,
            agent_id: change.agent_id,
            pod: change.pod,
            caller: change.caller,
            longest_term_ms: limit.term_ms(),
            ..Default::default()
        };
        self.leases.insert(id, record);
        Ok(Applied::LeaseOpened(id))
    }

    pub(super) fn set_ceiling(&mut self, change: SetCeiling) -> Applied {
        let account = Account::new(change.lease_id, change.slot);
        let Some(lease) = self.leases.get_mut(&account.lease) else { return Applied::Nothing };
        self.slots -= lease.slots.len();
        match change {
            SetCeiling { slot, ceiling: 0, .. } => lease.slots.remove(&slot),
            SetCeiling { slot, ceiling, class, key, .. } => {
                lease.slots.insert(slot, SlotRecord { ceiling, class, key })
            }
        };
        self.slots += lease.slots.len();
        Applied::CeilingSet(account, change.ceiling)
    }

    pub(super) fn evict_lease(&mut self, author: &Author, change: EvictLease) -> Result<Applied, Fault> {
        let id = LeaseId(change.lease_id);
        let lease = self.leases.get_mut(&id).ok_or(Fault::UnknownLease(id))?;
        lease.evicted = true;
        let (before, after) = (lease.pod.clone(), if change.force { "forced out" } else { "evicted" }.into());
        let differences = vec![Difference { field: format!("leases.{}", id.0), before, after }];
        let revision = Revision { limit: lease.limit.clone(), action: "evicted".into(), differences };
        self.put_on_record(author, revision);
        Ok(if change.force { self.end_lease(id, true) } else { Applied::LeaseEvicted(id) })
    }

    pub(super) fn end_lease(&mut self, id: LeaseId, forced: bool) -> Applied {
        let Some(lease) = self.leases.remove(&id) else { return Applied::Nothing };
        self.slots -= lease.slots.len();
        if let Some(limit) = self.limits.get_mut(lease.limit.as_str()) {
            limit.leases.remove(&id);
        }
        self.settle_if_unleased(&lease.limit);
        Applied::LeaseEnded { lease: id, forced }
    }
}
