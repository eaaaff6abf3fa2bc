//! Commands, as log entries carry them.

use std::time::Duration;

use fleetcap_proto::{
    AgentId, Capabilities, LeaseId, SlotId, SlotName, SlotRef, Version,
    internal::{self as pb, command::Change as Stored},
};
use prost::Message;

use super::{Unreadable, duration, load_name, load_named, millis, store_capabilities, store_named};
use crate::state::{Author, Change, Command, OpenLease, SetLimit};

impl Command {
    pub fn encode(self) -> Vec<u8> {
        let Self { decided_term, request_id, change, author } = self;
        let (change, author) = (change.map(Stored::from), author.map(pb::Author::from));
        pb::Command { decided_term, request_id, change, author }.encode_to_vec()
    }

    /// A kind of change that this release does not know is read as none.
    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let pb::Command { decided_term, request_id, change, author } =
            Message::decode(bytes).or(Err(Unreadable))?;
        let (change, author) = (change.map(Change::try_from).transpose()?, author.map(Author::from));
        Ok(Self { decided_term, request_id, change, author })
    }
}

impl From<Change> for Stored {
    fn from(change: Change) -> Self {
        match change {
            Change::SetLimit(SetLimit { name, patch, if_version, revert_after }) => {
                let revert_after_ms = revert_after.map(|time| time.as_millis() as u64);
                Self::SetLimit(pb::SetLimit { if_version, revert_after_ms, ..store_named((name, patch)) })
            }
            Change::DeleteLimit { name, if_version } => {
                Self::DeleteLimit(pb::DeleteLimit { name: name.to_string(), if_version })
            }
            Change::ApplyLimits { limits, prune, more_follow } => {
                let limits = limits.into_iter().map(store_named).collect();
                Self::ApplyLimits(pb::ApplyLimits { limits, prune, more_follow })
            }
            Change::RevertLimit { name, version } => {
                Self::RevertLimit(pb::RevertLimit { name: name.to_string(), version })
            }
            Change::MarkEnforced { name, version } => {
                Self::MarkEnforced(pb::MarkEnforced { name: name.to_string(), version })
            }
            Change::OpenLease(OpenLease { limit, agent, pod, caller, capabilities }) => {
                Self::OpenLease(pb::OpenLease {
                    limit: limit.to_string(),
                    agent_id: agent.0,
                    pod: pod.to_string(),
                    caller: caller.to_string(),
                    capabilities: store_capabilities(capabilities),
                })
            }
            Change::SetCapabilities(lease, Capabilities(capabilities)) => {
                Self::SetCapabilities(pb::SetCapabilities { lease_id: lease.0, capabilities })
            }
            Change::ShortenLease { lease, version } => {
                Self::ShortenLease(pb::ShortenLease { lease_id: lease.0, version })
            }
            Change::LowerCeilings(ceilings) => {
                let store = |(SlotRef { lease, slot }, ceiling)| pb::SetCeiling {
                    lease_id: lease.0,
                    slot: slot.0,
                    ceiling,
                    ..Default::default()
                };
                Self::LowerCeilings(pb::LowerCeilings { ceilings: ceilings.into_iter().map(store).collect() })
            }
            Change::SetCeiling { slot, name: SlotName { class, key }, ceiling } => {
                Self::SetCeiling(pb::SetCeiling {
                    lease_id: slot.lease.0,
                    slot: slot.slot.0,
                    ceiling,
                    class: class.to_string(),
                    key: key.to_string(),
                })
            }
            Change::EvictLease { lease, force } => {
                Self::EvictLease(pb::EvictLease { lease_id: lease.0, force })
            }
            Change::EndLease(lease) => Self::EndLease(pb::EndLease { lease_id: lease.0 }),
            Change::CloseLease { lease, spent } => {
                let store =
                    |(SlotId(slot), permits, left)| pb::SpentInSlot { slot, permits, left_ms: millis(left) };
                Self::CloseLease(pb::CloseLease {
                    lease_id: lease.0,
                    spent: spent.into_iter().map(store).collect(),
                })
            }
            Change::ForgetSpent { limit, indexes } => {
                Self::ForgetSpent(pb::ForgetSpent { limit: limit.to_string(), indexes })
            }
            Change::ChangeMember { raft_id, member } => {
                Self::ChangeMember(pb::ChangeMember { raft_id, member: member.map(Into::into) })
            }
            Change::EndRestoreWait => Self::EndRestoreWait(pb::EndRestoreWait {}),
            Change::Noop => Self::Noop(pb::Noop {}),
            Change::RaiseVersion(Version(version)) => Self::RaiseVersion(pb::RaiseVersion { version }),
        }
    }
}

impl TryFrom<Stored> for Change {
    type Error = Unreadable;

    fn try_from(stored: Stored) -> Result<Self, Unreadable> {
        Ok(match stored {
            Stored::SetLimit(stored) => {
                let (if_version, revert_after) =
                    (stored.if_version, stored.revert_after_ms.map(Duration::from_millis));
                let (name, patch) = load_named(stored)?;
                Self::SetLimit(SetLimit { name, patch, if_version, revert_after })
            }
            Stored::DeleteLimit(pb::DeleteLimit { name, if_version }) => {
                Self::DeleteLimit { name: load_name(&name)?, if_version }
            }
            Stored::ApplyLimits(pb::ApplyLimits { limits, prune, more_follow }) => {
                let limits = limits.into_iter().map(load_named).collect::<Result<_, _>>()?;
                Self::ApplyLimits { limits, prune, more_follow }
            }
            Stored::RevertLimit(pb::RevertLimit { name, version }) => {
                Self::RevertLimit { name: load_name(&name)?, version }
            }
            Stored::MarkEnforced(pb::MarkEnforced { name, version }) => {
                Self::MarkEnforced { name: load_name(&name)?, version }
            }
            Stored::OpenLease(pb::OpenLease { limit, agent_id, pod, caller, capabilities }) => {
                Self::OpenLease(OpenLease {
                    limit: load_name(&limit)?,
                    agent: AgentId(agent_id),
                    pod: pod.into(),
                    caller: caller.into(),
                    capabilities: Capabilities::from_field(capabilities),
                })
            }
            Stored::SetCapabilities(pb::SetCapabilities { lease_id, capabilities }) => {
                Self::SetCapabilities(LeaseId(lease_id), Capabilities(capabilities))
            }
            Stored::ShortenLease(pb::ShortenLease { lease_id, version }) => {
                Self::ShortenLease { lease: LeaseId(lease_id), version }
            }
            Stored::LowerCeilings(pb::LowerCeilings { ceilings }) => Self::LowerCeilings(
                ceilings.iter().map(|it| (SlotRef::new(it.lease_id, it.slot), it.ceiling)).collect(),
            ),
            Stored::SetCeiling(pb::SetCeiling { lease_id, slot, ceiling, class, key }) => Self::SetCeiling {
                slot: SlotRef::new(lease_id, slot),
                name: SlotName::unchecked(&class, &key),
                ceiling,
            },
            Stored::EvictLease(pb::EvictLease { lease_id, force }) => {
                Self::EvictLease { lease: LeaseId(lease_id), force }
            }
            Stored::EndLease(pb::EndLease { lease_id }) => Self::EndLease(LeaseId(lease_id)),
            Stored::CloseLease(pb::CloseLease { lease_id, spent }) => {
                let load =
                    |pb::SpentInSlot { slot, permits, left_ms }| (SlotId(slot), permits, duration(left_ms));
                Self::CloseLease { lease: LeaseId(lease_id), spent: spent.into_iter().map(load).collect() }
            }
            Stored::ForgetSpent(pb::ForgetSpent { limit, indexes }) => {
                Self::ForgetSpent { limit: load_name(&limit)?, indexes }
            }
            Stored::ChangeMember(pb::ChangeMember { raft_id, member }) => {
                Self::ChangeMember { raft_id, member: member.map(Into::into) }
            }
            Stored::EndRestoreWait(pb::EndRestoreWait {}) => Self::EndRestoreWait,
            Stored::Noop(pb::Noop {}) => Self::Noop,
            Stored::RaiseVersion(pb::RaiseVersion { version }) => Self::RaiseVersion(Version(version)),
        })
    }
}
