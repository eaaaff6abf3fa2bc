//! What Raft replicates: limits, leases and their ceilings, the members, and the history.
//!
//! Applying the same entries gives the same state on every node. Counts and timers are not here: the log only
//! bounds what a lease may hold. Protobuf appears only in `stored`, for the disk, and in `public`, for the API.

mod command;
mod history;
mod leases;
mod limit;
mod limits;
mod links;
mod members;
pub mod public;
mod rates;
mod settings;
pub(crate) mod stored;
#[cfg(test)]
mod tests;

use std::time::Duration;

use fleetcap_proto::{
    Capabilities, LeaseId, LimitName, SlotId, SlotRef, Version, Window,
    internal::{Cluster, StateImage},
    words::{Counts, Mode},
};
use prost::Message;
use raft::prelude::Snapshot;

pub use command::{Author, Change, Command, OpenLease, SetLimit};
pub use history::{Difference, History, Record, Revision};
pub use leases::{Ceiling, Lease, Leases};
pub use limit::{Definition, Limit, Loosest, Temporary};
use limits::Edit;
pub use limits::{Limits, MAX_LIMITS};
pub use members::{Member, Members};
pub use rates::Spent;
pub use settings::{Class, Patch, Settings, UNCAPPED};
pub use stored::Unreadable;

use crate::fault::Fault;

const MAX_LEASES: usize = 200_000;
/// Keeps a limit with all its leases under gRPC's usual 4 MiB.
const MAX_LEASES_PER_LIMIT: usize = 15_000;

/// Others may read its fields. Only [`State::apply`] changes them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub limits: Limits,
    pub leases: Leases,
    pub members: Members,
    pub history: History,
    pub version: Version,
    /// From the entries so far of an `ApplyLimits`.
    staged: Vec<(LimitName, Patch)>,
    restore_wait: Option<Duration>,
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
    VersionRaised,
    RestoreWaitEnded,
    LeaseOpened(LeaseId),
    CeilingSet(SlotRef, u32),
    CeilingsLowered(Vec<(SlotRef, u32)>),
    CapabilitiesSet(LeaseId),
    LeaseShortened(LeaseId),
    LeaseEvicted(LeaseId),
    LeaseEnded {
        lease: LeaseId,
        forced: bool,
    },
    /// Its limit has its spent permits, if there were any, under this index.
    LeaseClosed {
        lease: LeaseId,
        index: u64,
    },
    SpentForgotten(LimitName),
}

impl State {
    pub fn apply(&mut self, index: u64, term: u64, command: Command) -> Result<Applied, Fault> {
        // The entries of a long list come in a row, so any other entry means that their leader was deposed.
        let mut staged = std::mem::take(&mut self.staged);
        // R7: raft-rs would forward a deposed leader's proposals, and they rest on what only it believed.
        let Some(change) = command.change.filter(|_| command.decided_term == term) else {
            return Ok(Applied::Nothing);
        };
        let author = command.author.unwrap_or_default();
        Ok(match change {
            Change::SetLimit(change) => {
                let name = change.name.clone();
                if let Some(edit) = self.limits.plan_set(change, author.unix_ms)? {
                    self.edit_limit(index, &author, edit);
                }
                Applied::LimitSet(name)
            }
            Change::DeleteLimit { name, if_version } => {
                self.edit_limit(index, &author, self.limits.plan_delete(&name, if_version)?);
                Applied::LimitDeleted(name)
            }
            Change::RevertLimit { name, version } => {
                self.edit_limit(index, &author, self.limits.plan_revert(&name, version)?);
                Applied::LimitSet(name)
            }
            Change::ApplyLimits { limits, prune, more_follow } => {
                staged.extend(limits);
                if more_follow {
                    self.staged = staged;
                    return Ok(Applied::Nothing);
                }
                let edits = self.limits.plan_apply(staged, prune)?;
                let revisions = edits.iter().map(|edit| edit.revision.clone()).collect();
                edits.into_iter().for_each(|edit| self.edit_limit(index, &author, edit));
                Applied::LimitsApplied(revisions)
            }
            Change::MarkEnforced { name, version } => self.limits.mark_enforced(name, version),
            Change::OpenLease(open) => {
                let limit = self.check_can_open(&open.limit, open.capabilities)?;
                let (id, lifetime) = (LeaseId(index), limit.settings().lease_lifetime());
                // Not checked before the proposal, since a restored cluster's first entries raise its version.
                if self.restore_wait.is_some() && self.version < Version::SHORTER_WAITS {
                    return Err(Fault::restoring());
                }
                self.limits.add_lease(&open.limit, id);
                self.leases.open(id, open, lifetime);
                Applied::LeaseOpened(id)
            }
            Change::SetCeiling { slot, name, ceiling } => self.leases.set_ceiling(slot, name, ceiling),
            Change::LowerCeilings(ceilings) => {
                ceilings.iter().for_each(|(slot, ceiling)| self.leases.lower_ceiling(*slot, *ceiling));
                Applied::CeilingsLowered(ceilings)
            }
            Change::EvictLease { lease, force } => {
                let revision = Revision::of_eviction(lease, self.leases.evict(lease)?, force);
                self.history.add(&author, revision);
                if force { self.end_lease(lease, true) } else { Applied::LeaseEvicted(lease) }
            }
            Change::SetCapabilities(lease, capabilities) => {
                self.leases.set_capabilities(lease, capabilities);
                Applied::CapabilitiesSet(lease)
            }
            Change::ShortenLease { lease, version } => match self.shorter_lifetime(lease, version) {
                Some(lifetime) => self.leases.shorten(lease, lifetime),
                None => Applied::Nothing,
            },
            Change::EndLease(lease) => self.end_lease(lease, false),
            Change::CloseLease { lease, spent } => self.close_lease(index, lease, spent),
            Change::ForgetSpent { limit, indexes } => {
                indexes.into_iter().for_each(|index| self.limits.forget_spent(&limit, index));
                self.finish_if_unleased(&limit);
                Applied::SpentForgotten(limit)
            }
            Change::ChangeMember { raft_id, member } => {
                self.members.change(raft_id, member);
                Applied::MemberChanged
            }
            Change::EndRestoreWait => {
                self.end_restore_wait(index);
                Applied::RestoreWaitEnded
            }
            Change::Noop => Applied::Nothing,
            Change::RaiseVersion(version) => {
                self.version = self.version.max(version);
                Applied::VersionRaised
            }
        })
    }

    /// What applying these would do.
    pub fn rehearse(&self, limits: Vec<(LimitName, Patch)>, prune: bool) -> Result<Vec<Revision>, Fault> {
        Ok(self.limits.plan_apply(limits, prune)?.into_iter().map(|edit| edit.revision).collect())
    }

    pub fn check_can_open(&self, name: &LimitName, capabilities: Capabilities) -> Result<&Limit, Fault> {
        let limit = self.limits.live(name)?;
        // It would use a permit again as soon as its call had ended.
        if limit.window().is_some() && !capabilities.includes(Capabilities::RATES) {
            return Err(Fault::Precondition(format!(
                "\"{name}\" is a rate, and this agent is too old to keep one; upgrade it"
            )));
        }
        if limit.settings().counts == Counts::Cost && !capabilities.includes(Capabilities::COSTS) {
            return Err(Fault::Precondition(format!(
                "\"{name}\" counts cost, and this agent is too old to do that; upgrade it"
            )));
        }
        if limit.leases.len() >= MAX_LEASES_PER_LIMIT {
            return Err(Fault::Exhausted(format!("a limit has at most {MAX_LEASES_PER_LIMIT} leases")));
        }
        // A limit that observes promises nothing, and cannot come to be enforced before the wait is over.
        let observes = limit.settings().mode == Mode::Observe;
        if self.restore_wait.is_some() && !observes {
            return Err(Fault::restoring());
        }
        if self.leases.count() >= MAX_LEASES {
            return Err(Fault::Exhausted(format!("a cluster holds at most {MAX_LEASES} leases")));
        }
        Ok(limit)
    }

    /// What a lease's lifetime can be lowered to, if its agent has settled on that version of its limit.
    pub fn shorter_lifetime(&self, id: LeaseId, version: u64) -> Option<Duration> {
        let lease = self.leases.get(id)?;
        let limit = self.limits.get(&lease.limit).filter(|limit| limit.version == version)?;
        Some(limit.settings().lease_lifetime()).filter(|lifetime| *lifetime < lease.longest_lifetime)
    }

    pub fn record_count(&self) -> usize {
        self.limits.count() + self.limits.spent_batches() + self.leases.count() + self.leases.ceiling_count()
    }

    /// Set after a restore: a leader opens no lease on a limit that enforces until it has led for so long.
    pub fn restore_wait(&self) -> Option<Duration> {
        self.restore_wait
    }

    /// Before its first snapshot, a cluster's members are its founders.
    pub fn or_founded_by(self, cluster: &Cluster) -> Self {
        Self { members: self.members.or_founders_of(cluster), ..self }
    }

    pub fn with_restore_wait(self, wait: Duration) -> Self {
        Self { restore_wait: Some(wait), ..self }
    }

    /// What a backup keeps: the limits, with what pods may be acting on, and the history.
    pub fn encode_for_backup(&self) -> Vec<u8> {
        let StateImage { mut limits, history, .. } = self.image();
        limits.values_mut().for_each(|limit| limit.spent.clear());
        let cluster_version = Some(self.version_of_limits().0).filter(|version| *version > Version::FIRST.0);
        StateImage { limits, history, cluster_version, ..Default::default() }.encode_to_vec()
    }

    /// The oldest cluster version that can hold every limit.
    pub fn version_of_limits(&self) -> Version {
        self.limits.after("").map(|(_, limit)| limit.definition.version()).max().unwrap_or_default()
    }

    pub fn encode(&self) -> Vec<u8> {
        self.image().encode_to_vec()
    }

    /// `index` and `term` are those of the last entry that was applied.
    pub fn snapshot(&self, index: u64, term: u64) -> Snapshot {
        let mut snapshot = Snapshot { data: self.encode().into(), ..Default::default() };
        let position = snapshot.mut_metadata();
        (position.index, position.term) = (index, term);
        position.set_conf_state(self.members.conf_state());
        snapshot
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let StateImage { limits, leases, members, history, staged, restore_wait_ms, cluster_version } =
            Message::decode(bytes).or(Err(Unreadable))?;
        let mut state = Self {
            limits: Limits::default(),
            leases: Leases::default(),
            members: Members::new(stored::convert_values(members)),
            history: History::new(history.into_iter().map(Record::try_from).collect::<Result<_, _>>()?),
            staged: staged.into_iter().map(stored::load_named).collect::<Result<_, _>>()?,
            version: cluster_version.map_or(Version::FIRST, Version),
            restore_wait: restore_wait_ms.map(Duration::from_millis),
        };
        for (name, limit) in limits {
            state.limits.insert(stored::load_name(&name)?, limit.into());
        }
        for (id, lease) in leases {
            let lease = Lease::try_from(lease)?;
            state.limits.get(&lease.limit).ok_or(Unreadable)?;
            state.limits.add_lease(&lease.limit, LeaseId(id));
            state.leases.insert(LeaseId(id), lease);
        }
        Ok(state)
    }

    fn image(&self) -> StateImage {
        let Self { limits, leases, members, history, version, staged, restore_wait } = self;
        StateImage {
            limits: limits.after("").map(|(name, limit)| (name.to_string(), limit.into())).collect(),
            leases: leases.all().map(|(id, lease)| (id.0, lease.into())).collect(),
            members: stored::convert_values(members.all().clone()),
            history: history.records().iter().cloned().map(Into::into).collect(),
            staged: staged.iter().cloned().map(stored::store_named).collect(),
            cluster_version: (*version > Version::FIRST).then_some(version.0),
            restore_wait_ms: restore_wait.map(|wait| wait.as_micros().div_ceil(1_000) as u64),
        }
    }

    fn edit_limit(&mut self, index: u64, author: &Author, Edit { revision, definition }: Edit) {
        let name = revision.limit.clone();
        self.history.add(author, revision);
        let limit = self.limits.redefine(&name, index, definition);
        // A longer lifetime reaches a lease's record with this entry, so before any agent can be told of it.
        limit.leases.iter().for_each(|id| self.leases.lengthen(*id, limit.settings().lease_lifetime()));
        self.finish_if_unleased(&name);
    }

    fn end_lease(&mut self, id: LeaseId, forced: bool) -> Applied {
        let Some(lease) = self.leases.remove(id) else { return Applied::Nothing };
        self.limits.remove_lease(&lease.limit, id);
        self.finish_if_unleased(&lease.limit);
        Applied::LeaseEnded { lease: id, forced }
    }

    fn close_lease(&mut self, index: u64, id: LeaseId, spent: Vec<(SlotId, u32, Duration)>) -> Applied {
        let Some(lease) = self.leases.get(id) else { return Applied::Nothing };
        // A slot with no ceiling has no permits.
        let batch = |(slot, permits, left): (_, u32, _)| {
            let ceiling = lease.ceilings.get(&slot)?;
            Some(Spent { name: ceiling.name.clone(), permits: permits.min(ceiling.permits), left })
        };
        self.limits.add_spent(&lease.limit, index, spent.into_iter().filter_map(batch).collect());
        self.end_lease(id, false);
        Applied::LeaseClosed { lease: id, index }
    }

    /// The old cluster's pods have begun their last calls, and each rate now waits for those to leave its window. A
    /// wait of zero says that they stopped long ago.
    fn end_restore_wait(&mut self, index: u64) {
        let has_waited = self.restore_wait.take().is_some_and(|wait| !wait.is_zero());
        let cooling = |limit: &Limit| {
            limit.window().filter(|_| has_waited && limit.loosest.mode == Mode::Enforce).map(Window::cooling)
        };
        let all: Vec<_> = self.limits.after("").map(|(name, limit)| (name.clone(), cooling(limit))).collect();
        for (name, cooling) in all {
            self.limits.add_spent(&name, index, cooling.map(Spent::before_restore).into_iter().collect());
            self.limits.finish_if_unleased(&name);
        }
    }

    /// After a restore, pods may have leases from the cluster that the backup came from.
    fn finish_if_unleased(&mut self, name: &LimitName) {
        if self.restore_wait.is_none() {
            self.limits.finish_if_unleased(name);
        }
    }
}
