//! What Raft replicates: limits, leases and their ceilings.
//!
//! Applying the same entries gives the same state on every node. Counts and timers are not here: the log only
//! bounds what a lease may hold.

pub mod caps;
mod leases;
mod limits;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use fleetcap_proto::{
    Account, LeaseId, LimitName,
    internal::{Change, Command, LeaseRecord, LimitRecord, StateImage},
};
use prost::Message;

pub use limits::{DEFAULT_GRACE_MS, DEFAULT_LEASE_TTL_MS, MAX_LIMITS};

use crate::fault::Fault;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    limits: BTreeMap<LimitName, Limit>,
    leases: BTreeMap<LeaseId, LeaseRecord>,
    /// Over all leases.
    slots: usize,
    /// Of all classes and key overrides.
    settings_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limit {
    pub record: LimitRecord,
    pub leases: BTreeSet<LeaseId>,
}

/// What an entry did.
#[derive(Debug, PartialEq)]
pub enum Applied {
    Nothing,
    LimitSet(LimitName),
    LimitDeleted(LimitName),
    Enforced(LimitName),
    LeaseOpened(LeaseId),
    CeilingSet(Account, u32),
    LeaseEvicted(LeaseId),
    LeaseEnded { lease: LeaseId, forced: bool },
}

#[derive(Debug, thiserror::Error)]
#[error("the snapshot does not hold a valid state")]
pub struct BadImage;

impl State {
    pub fn apply(&mut self, index: u64, term: u64, command: Command) -> Result<Applied, Fault> {
        // R7: raft-rs would forward a deposed leader's proposals, and they rest on what only it believed.
        if command.decided_term != term {
            return Ok(Applied::Nothing);
        }
        match command.change {
            Some(Change::SetLimit(change)) => self.set_limit(index, change),
            Some(Change::DeleteLimit(change)) => self.delete_limit(index, change),
            Some(Change::MarkEnforced(change)) => self.mark_enforced(change),
            Some(Change::OpenLease(change)) => self.open_lease(LeaseId(index), change),
            Some(Change::SetCeiling(change)) => Ok(self.set_ceiling(change)),
            Some(Change::EvictLease(change)) => self.evict_lease(change),
            Some(Change::EndLease(change)) => Ok(self.end_lease(LeaseId(change.lease_id), false)),
            None => Ok(Applied::Nothing),
        }
    }

    /// Tombstones included.
    pub fn limit(&self, name: &str) -> Option<&Limit> {
        self.limits.get(name)
    }

    pub fn live_limit(&self, name: &LimitName) -> Result<&Limit, Fault> {
        self.limits
            .get(name)
            .filter(|limit| !limit.record.deleted)
            .ok_or_else(|| Fault::UnknownLimit(name.clone()))
    }

    /// In name order, tombstones included.
    pub fn limits_after(&self, name: &str) -> impl Iterator<Item = (&LimitName, &Limit)> + use<'_> {
        self.limits.range::<str, _>((Bound::Excluded(name), Bound::Unbounded))
    }

    pub fn lease(&self, id: LeaseId) -> Option<&LeaseRecord> {
        self.leases.get(&id)
    }

    pub fn leases_after(&self, id: LeaseId) -> impl Iterator<Item = (LeaseId, &LeaseRecord)> {
        self.leases.range((Bound::Excluded(id), Bound::Unbounded)).map(|(id, record)| (*id, record))
    }

    pub fn record_count(&self) -> usize {
        self.limits.len() + self.leases.len() + self.slots
    }

    pub fn encode(&self) -> Vec<u8> {
        let limits =
            self.limits.iter().map(|(name, limit)| (name.to_string(), limit.record.clone())).collect();
        let leases = self.leases.iter().map(|(id, record)| (id.0, record.clone())).collect();
        StateImage { limits, leases }.encode_to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, BadImage> {
        let image = StateImage::decode(bytes).map_err(|_| BadImage)?;
        let mut state = Self::default();
        for (name, record) in image.limits {
            state.settings_bytes += limits::parts_bytes(&record);
            state
                .limits
                .insert(name.parse().map_err(|_| BadImage)?, Limit { record, leases: BTreeSet::new() });
        }
        for (id, record) in image.leases {
            state.limits.get_mut(record.limit.as_str()).ok_or(BadImage)?.leases.insert(LeaseId(id));
            state.slots += record.slots.len();
            state.leases.insert(LeaseId(id), record);
        }
        Ok(state)
    }
}
