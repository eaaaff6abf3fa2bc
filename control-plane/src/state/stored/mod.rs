//! Converts the state and its commands to and from protobuf, for the log, snapshots and backups.
//!
//! Both directions take each value apart in full, so a field that is added on one side alone does not compile.

mod commands;
mod limits;

use std::{collections::BTreeMap, time::Duration};

use fleetcap_proto::{AgentId, Capabilities, LimitName, SlotId, SlotName, Version, internal as pb};
use prost::Message;

use super::{Author, Ceiling, Class, Difference, Lease, Member, Patch, Record, Revision};

#[derive(Debug, thiserror::Error)]
#[error("the stored state is not valid")]
pub struct Unreadable;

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
