//! What a log entry says.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{AgentId, Capabilities, LeaseId, LimitName, SlotId, SlotName, SlotRef, Version};

use super::{Member, Patch};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Command {
    /// R7: the entry has no effect unless its own term is this one.
    pub decided_term: u64,
    /// Lets the leader of that term match the outcome to whoever waits for it.
    pub request_id: u64,
    /// `None` in the entry that opens a term.
    pub change: Option<Change>,
    /// Set for what goes into the history.
    pub author: Option<Author>,
}

/// Who asked for a change, and when by the leader's wall clock.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Author {
    /// Empty when there is no authentication.
    pub caller: String,
    pub unix_ms: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    SetLimit(SetLimit),
    DeleteLimit {
        name: LimitName,
        if_version: Option<u64>,
    },
    /// A long list takes several entries in a row, and has its effect at the last.
    ApplyLimits {
        limits: Vec<(LimitName, Patch)>,
        prune: bool,
        more_follow: bool,
    },
    /// Ends a temporary change.
    RevertLimit {
        name: LimitName,
        version: u64,
    },
    MarkEnforced {
        name: LimitName,
        version: u64,
    },
    OpenLease(OpenLease),
    SetCeiling {
        slot: SlotRef,
        name: SlotName,
        ceiling: u32,
    },
    LowerCeilings(Vec<(SlotRef, u32)>),
    EvictLease {
        lease: LeaseId,
        force: bool,
    },
    EndLease(LeaseId),
    /// `None` removes it.
    ChangeMember {
        raft_id: u64,
        member: Option<Member>,
    },
    EndRestoreWait,
    /// Once it is committed, a majority has on disk that all before it is.
    Noop,
    RaiseVersion(Version),
    SetCapabilities(LeaseId, Capabilities),
    /// Its agent has nothing that rests on a longer lifetime than that of this version of its limit.
    ShortenLease {
        lease: LeaseId,
        version: u64,
    },
    /// Ends a lease on a rate. Each batch is a slot, its permits, and how much longer they cool.
    CloseLease {
        lease: LeaseId,
        spent: Vec<(SlotId, u32, Duration)>,
    },
    /// The permits that began to cool with these entries have all done so.
    ForgetSpent {
        limit: LimitName,
        indexes: Vec<u64>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct SetLimit {
    pub name: LimitName,
    pub patch: Patch,
    pub if_version: Option<u64>,
    pub revert_after: Option<Duration>,
}

/// The lease's id is the index of this entry.
#[derive(Clone, Debug, PartialEq)]
pub struct OpenLease {
    pub limit: LimitName,
    pub agent: AgentId,
    pub pod: Arc<str>,
    pub caller: Arc<str>,
    pub capabilities: Capabilities,
}

impl Change {
    /// The oldest version that understands all of it. An older node would reject a command that it does not know,
    /// and silently drop such a field.
    pub fn version(&self) -> Version {
        match self {
            Self::RaiseVersion(version) => *version,
            Self::SetLimit(SetLimit { patch, revert_after: Some(_), .. }) => patch.version_to_revert(),
            Self::SetLimit(SetLimit { patch, name: _, if_version: _, revert_after: _ }) => patch.version(),
            Self::ApplyLimits { limits, prune: _, more_follow: _ } => {
                limits.iter().map(|(_, patch)| patch.version()).max().unwrap_or_default()
            }
            Self::OpenLease(OpenLease { capabilities, limit: _, agent: _, pod: _, caller: _ }) => {
                if *capabilities == Capabilities::UNSTATED {
                    Version::FIRST
                } else {
                    Version::CAPABILITIES
                }
            }
            Self::SetCapabilities(..) => Version::CAPABILITIES,
            Self::ShortenLease { lease: _, version: _ } => Version::SHORTER_WAITS,
            Self::LowerCeilings(_) => Version::BATCHED_CEILINGS,
            Self::CloseLease { lease: _, spent: _ } | Self::ForgetSpent { limit: _, indexes: _ } => {
                Version::RATES
            }
            Self::DeleteLimit { name: _, if_version: _ }
            | Self::RevertLimit { name: _, version: _ }
            | Self::MarkEnforced { name: _, version: _ }
            | Self::SetCeiling { slot: _, name: _, ceiling: _ }
            | Self::EvictLease { lease: _, force: _ }
            | Self::ChangeMember { raft_id: _, member: _ }
            | Self::EndLease(_)
            | Self::EndRestoreWait
            | Self::Noop => Version::FIRST,
        }
    }

    pub fn is_allowed_at(&self, cluster: Version) -> bool {
        matches!(self, Self::RaiseVersion(_)) || self.version() <= cluster
    }
}

impl SetLimit {
    pub fn new(name: LimitName, patch: Patch) -> Self {
        Self { name, patch, if_version: None, revert_after: None }
    }
}
