//! What Raft replicates: limits, leases and their ceilings, the members, and the history.
//!
//! Applying the same entries gives the same state on every node. Counts and timers are not here: the log only
//! bounds what a lease may hold.

mod apply;
pub mod caps;
mod history;
mod leases;
mod limits;
mod members;
pub mod settings;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
};

use fleetcap_proto::{
    Account, LeaseId, LimitName,
    internal::{
        Change, Command, HistoryRecord, LeaseRecord, LimitRecord, MemberRecord, Revision, SetLimit,
        StateImage,
    },
};
use prost::Message;

pub use limits::MAX_LIMITS;
pub use settings::{DEFAULT_GRACE_MS, DEFAULT_LEASE_TTL_MS};

use crate::fault::Fault;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    limits: BTreeMap<LimitName, Limit>,
    leases: BTreeMap<LeaseId, LeaseRecord>,
    members: BTreeMap<u64, MemberRecord>,
    history: VecDeque<HistoryRecord>,
    staged: Vec<SetLimit>,
    restore_wait_ms: Option<u64>,
    /// The limits that are under a temporary change, by when it ends.
    temporaries: BTreeSet<(u64, LimitName)>,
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
    LimitsApplied(Vec<Revision>),
    Enforced(LimitName),
    MemberChanged,
    RestoreWaitEnded,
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
        // The parts of a long list come in a row, so any other entry means that their leader was deposed.
        let staged = std::mem::take(&mut self.staged);
        // R7: raft-rs would forward a deposed leader's proposals, and they rest on what only it believed.
        if command.decided_term != term {
            return Ok(Applied::Nothing);
        }
        let author = command.author.unwrap_or_default();
        match command.change {
            Some(Change::ApplyLimits(change)) => self.apply_limits(index, &author, staged, change),
            Some(Change::RevertLimit(change)) => self.revert_limit(index, &author, change),
            Some(Change::ChangeMember(change)) => Ok(self.change_member(change)),
            Some(Change::EndRestoreWait(_)) => Ok(self.end_restore_wait()),
            Some(Change::SetLimit(change)) => self.set_limit(index, &author, change),
            Some(Change::DeleteLimit(change)) => self.delete_limit(index, &author, change),
            Some(Change::MarkEnforced(change)) => self.mark_enforced(change),
            Some(Change::OpenLease(change)) => self.open_lease(LeaseId(index), change),
            Some(Change::SetCeiling(change)) => Ok(self.set_ceiling(change)),
            Some(Change::EvictLease(change)) => self.evict_lease(&author, change),
            Some(Change::EndLease(change)) => Ok(self.end_lease(LeaseId(change.lease_id), false)),
            Some(Change::Noop(_)) | None => Ok(Applied::Nothing),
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

    pub fn restore_wait_ms(&self) -> Option<u64> {
        self.restore_wait_ms
    }

    /// What a backup keeps: the limits, with what was promised under them, and the history.
    pub fn lasting_image(&self) -> StateImage {
        let limits =
            self.limits.iter().map(|(name, limit)| (name.to_string(), limit.record.clone())).collect();
        StateImage { limits, history: self.history.iter().cloned().collect(), ..Default::default() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let image = StateImage {
            leases: self.leases.iter().map(|(id, record)| (id.0, record.clone())).collect(),
            members: self.members.clone(),
            staged: self.staged.clone(),
            restore_wait_ms: self.restore_wait_ms,
            ..self.lasting_image()
        };
        image.encode_to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, BadImage> {
        let image = StateImage::decode(bytes).map_err(|_| BadImage)?;
        let mut state = Self {
            members: image.members,
            history: image.history.into(),
            staged: image.staged,
            restore_wait_ms: image.restore_wait_ms,
            ..Self::default()
        };
        for (name, record) in image.limits {
            state.settings_bytes += limits::parts_bytes(&record);
            let name: LimitName = name.parse().map_err(|_| BadImage)?;
            state.temporaries.extend(limits::revert_key(&name, &record));
            state.limits.insert(name, Limit { record, leases: BTreeSet::new() });
        }
        for (id, record) in image.leases {
            state.limits.get_mut(record.limit.as_str()).ok_or(BadImage)?.leases.insert(LeaseId(id));
            state.slots += record.slots.len();
            state.leases.insert(LeaseId(id), record);
        }
        Ok(state)
    }
}
