//! Converts the state and its commands to and from protobuf, for the log, snapshots and backups.
//!
//! Both directions take each value apart in full, so a field that is added on one side alone does not compile.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fleetcap_proto::{
    AgentId, Capabilities, LeaseId, LimitName, SlotId, SlotName, SlotRef, Version,
    internal::{self as pb, command::Change as Stored},
    words::{Fairness, Mode, OnOutage},
};
use prost::Message;

use super::{
    Author, Ceiling, Change, Class, Command, Definition, Difference, Lease, Limit, Loosest, Member,
    OpenLease, Patch, Record, Revision, SetLimit, Settings, Temporary,
};

/// The most that an entry of a map takes beyond its name.
const ENTRY_OVERHEAD: usize = 10;

#[derive(Debug, thiserror::Error)]
#[error("the stored state is not valid")]
pub struct Unreadable;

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
            Stored::ChangeMember(pb::ChangeMember { raft_id, member }) => {
                Self::ChangeMember { raft_id, member: member.map(Into::into) }
            }
            Stored::EndRestoreWait(pb::EndRestoreWait {}) => Self::EndRestoreWait,
            Stored::Noop(pb::Noop {}) => Self::Noop,
            Stored::RaiseVersion(pb::RaiseVersion { version }) => Self::RaiseVersion(Version(version)),
        })
    }
}

/// The cluster version of an encoded state.
pub fn version_of(image: &[u8]) -> Version {
    pb::StateVersion::decode(image).ok().and_then(|it| it.cluster_version).map_or(Version::FIRST, Version)
}

pub fn store_named((name, patch): (LimitName, Patch)) -> pb::SetLimit {
    pb::SetLimit { name: name.to_string(), ..patch.into() }
}

pub fn load_named(stored: pb::SetLimit) -> Result<(LimitName, Patch), Unreadable> {
    Ok((load_name(&stored.name)?, stored.into()))
}

pub fn load_name(name: &str) -> Result<LimitName, Unreadable> {
    name.parse().or(Err(Unreadable))
}

impl From<Patch> for pb::SetLimit {
    fn from(patch: Patch) -> Self {
        let Patch {
            max_concurrent,
            lease_ttl,
            grace,
            on_outage,
            mode,
            classes,
            per_key_max,
            key_overrides,
            fairness,
        } = patch;
        Self {
            max_concurrent,
            lease_ttl_ms: lease_ttl.map(millis),
            grace_ms: grace.map(millis),
            hold: on_outage.map(|it| it == OnOutage::Hold),
            observe: mode.map(|it| it == Mode::Observe),
            classes: classes.map(|classes| pb::Classes { by_name: convert_values(classes) }),
            per_key_max: per_key_max.map(|max| pb::KeyCap { max }),
            key_overrides: key_overrides.map(|by_key| pb::KeyOverrides { by_key }),
            by_caller: fairness.map(|it| it == Fairness::Callers),
            name: String::new(),
            if_version: None,
            revert_after_ms: None,
        }
    }
}

impl From<pb::SetLimit> for Patch {
    fn from(stored: pb::SetLimit) -> Self {
        let pb::SetLimit {
            max_concurrent,
            lease_ttl_ms,
            grace_ms,
            hold,
            observe,
            classes,
            per_key_max,
            key_overrides,
            by_caller,
            name: _,
            if_version: _,
            revert_after_ms: _,
        } = stored;
        Self {
            max_concurrent,
            lease_ttl: lease_ttl_ms.map(duration),
            grace: grace_ms.map(duration),
            on_outage: hold.map(on_outage),
            mode: observe.map(mode),
            classes: classes.map(|classes| convert_values(classes.by_name)),
            per_key_max: per_key_max.map(|cap| cap.max),
            key_overrides: key_overrides.map(|overrides| overrides.by_key),
            fairness: by_caller.map(fairness),
        }
    }
}

impl From<&Limit> for pb::LimitRecord {
    fn from(Limit { definition, version, loosest, deleted, leases: _ }: &Limit) -> Self {
        let Definition { settings, temporary } = definition.clone();
        let Settings {
            max_concurrent,
            lease_ttl,
            grace,
            on_outage,
            mode,
            classes,
            per_key_max,
            key_overrides,
            fairness,
        } = settings;
        let Loosest {
            max_concurrent: promised,
            on_outage: loosest_on_outage,
            mode: loosest_mode,
            has_higher_class_or_key_cap,
        } = *loosest;
        Self {
            max_concurrent,
            lease_ttl_ms: millis(lease_ttl),
            grace_ms: millis(grace),
            hold: on_outage == OnOutage::Hold,
            observe: mode == Mode::Observe,
            classes: convert_values(classes),
            per_key_max,
            key_overrides,
            by_caller: fairness == Fairness::Callers,
            temporary: temporary.map(Into::into),
            version: *version,
            deleted: *deleted,
            promised,
            promised_hold: loosest_on_outage == OnOutage::Hold,
            promised_observe: loosest_mode == Mode::Observe,
            promised_looser_parts: has_higher_class_or_key_cap,
        }
    }
}

impl From<pb::LimitRecord> for Limit {
    fn from(stored: pb::LimitRecord) -> Self {
        let pb::LimitRecord {
            max_concurrent,
            lease_ttl_ms,
            grace_ms,
            hold,
            observe,
            classes,
            per_key_max,
            key_overrides,
            by_caller,
            temporary,
            version,
            deleted,
            promised,
            promised_hold,
            promised_observe,
            promised_looser_parts,
        } = stored;
        let settings = Settings {
            max_concurrent,
            lease_ttl: duration(lease_ttl_ms),
            grace: duration(grace_ms),
            on_outage: on_outage(hold),
            mode: mode(observe),
            classes: convert_values(classes),
            per_key_max,
            key_overrides,
            fairness: fairness(by_caller),
        };
        let loosest = Loosest {
            max_concurrent: promised,
            on_outage: on_outage(promised_hold),
            mode: mode(promised_observe),
            has_higher_class_or_key_cap: promised_looser_parts,
        };
        let definition = Definition { settings, temporary: temporary.map(Into::into) };
        Self { definition, version, loosest, deleted, leases: BTreeSet::new() }
    }
}

impl Definition {
    /// What its lists take when stored. Every release must work this out alike, or replicas would disagree on
    /// whether a change fits.
    pub(super) fn list_bytes(&self) -> usize {
        let Settings { classes, key_overrides, .. } = &self.settings;
        let classes =
            classes.iter().map(|(name, class)| name.len() + pb::ClassRecord::from(*class).encoded_len());
        let entries =
            classes.chain(key_overrides.keys().map(String::len)).map(|bytes| bytes + ENTRY_OVERHEAD);
        entries.chain(self.temporary.clone().map(|it| pb::Temporary::from(it).encoded_len())).sum()
    }
}

impl From<Temporary> for pb::Temporary {
    fn from(Temporary { displaced, until_unix_ms }: Temporary) -> Self {
        Self { lasting: Some(displaced.into()), until_unix_ms }
    }
}

impl From<pb::Temporary> for Temporary {
    fn from(pb::Temporary { lasting, until_unix_ms }: pb::Temporary) -> Self {
        Self { displaced: lasting.unwrap_or_default().into(), until_unix_ms }
    }
}

impl From<&Lease> for pb::LeaseRecord {
    fn from(
        Lease { limit, agent, pod, caller, capabilities, longest_lifetime, ceilings, evicted }: &Lease,
    ) -> Self {
        let slot = |(id, Ceiling { name: SlotName { class, key }, permits }): (&SlotId, &Ceiling)| {
            (id.0, pb::SlotRecord { ceiling: *permits, class: class.to_string(), key: key.to_string() })
        };
        Self {
            limit: limit.to_string(),
            agent_id: agent.0,
            pod: pod.to_string(),
            caller: caller.to_string(),
            capabilities: store_capabilities(*capabilities),
            longest_term_ms: millis(*longest_lifetime),
            slots: ceilings.iter().map(slot).collect(),
            evicted: *evicted,
        }
    }
}

impl TryFrom<pb::LeaseRecord> for Lease {
    type Error = Unreadable;

    fn try_from(stored: pb::LeaseRecord) -> Result<Self, Unreadable> {
        let pb::LeaseRecord { limit, agent_id, pod, caller, capabilities, longest_term_ms, slots, evicted } =
            stored;
        let ceiling = |(id, pb::SlotRecord { ceiling, class, key })| {
            (SlotId(id), Ceiling { name: SlotName::unchecked(&class, &key), permits: ceiling })
        };
        Ok(Self {
            limit: load_name(&limit)?,
            agent: AgentId(agent_id),
            pod: pod.into(),
            caller: caller.into(),
            capabilities: Capabilities::from_field(capabilities),
            longest_lifetime: duration(longest_term_ms),
            ceilings: slots.into_iter().map(ceiling).collect(),
            evicted,
        })
    }
}

impl From<Record> for pb::HistoryRecord {
    fn from(Record { sequence, author, revision: Revision { limit, action, differences } }: Record) -> Self {
        let differences = differences.into_iter().map(Into::into).collect();
        let revision = pb::Revision { limit: limit.to_string(), action: action.to_string(), differences };
        Self { sequence, author: Some(author.into()), revision: Some(revision) }
    }
}

impl TryFrom<pb::HistoryRecord> for Record {
    type Error = Unreadable;

    fn try_from(
        pb::HistoryRecord { sequence, author, revision }: pb::HistoryRecord,
    ) -> Result<Self, Unreadable> {
        let pb::Revision { limit, action, differences } = revision.ok_or(Unreadable)?;
        let revision = Revision {
            limit: load_name(&limit)?,
            action: action.parse().or(Err(Unreadable))?,
            differences: differences.into_iter().map(Into::into).collect(),
        };
        Ok(Self { sequence, author: author.unwrap_or_default().into(), revision })
    }
}

/// Both directions, for a type whose fields are stored as they are.
macro_rules! stored_as {
    ($type:ident, $stored:ident: $($field:ident),*) => {
        impl From<$type> for pb::$stored {
            fn from($type { $($field),* }: $type) -> Self {
                Self { $($field),* }
            }
        }

        impl From<pb::$stored> for $type {
            fn from(pb::$stored { $($field),* }: pb::$stored) -> Self {
                Self { $($field),* }
            }
        }
    };
}

stored_as!(Author, Author: caller, unix_ms);
stored_as!(Class, ClassRecord: reserved, lendable, max, share);
stored_as!(Difference, Difference: field, before, after);
stored_as!(Member, MemberRecord: node_id, address, learner);

pub fn convert_values<K: Ord, A: Into<B>, B>(map: BTreeMap<K, A>) -> BTreeMap<K, B> {
    map.into_iter().map(|(key, value)| (key, value.into())).collect()
}

/// The API's own bounds keep every time far below the most that fits.
pub fn millis(time: Duration) -> u32 {
    time.as_millis().try_into().unwrap_or(u32::MAX)
}

/// The default is left out, so that a cluster at version 1 stores what its older members do.
fn store_capabilities(capabilities: Capabilities) -> Option<u64> {
    (capabilities != Capabilities::UNSTATED).then_some(capabilities.0)
}

fn duration(millis: u32) -> Duration {
    Duration::from_millis(millis.into())
}

fn on_outage(hold: bool) -> OnOutage {
    if hold { OnOutage::Hold } else { OnOutage::Stop }
}

fn mode(observe: bool) -> Mode {
    if observe { Mode::Observe } else { Mode::Enforce }
}

fn fairness(by_caller: bool) -> Fairness {
    if by_caller { Fairness::Callers } else { Fairness::Pods }
}
