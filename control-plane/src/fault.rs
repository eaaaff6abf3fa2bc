//! Why a request or a stream was refused, in terms that the pure cores can use.

use fleetcap_proto::{LeaseId, LimitName};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Invalid(String),
    #[error("name: there is no limit called \"{0}\"; create it by setting max_concurrent or max_rate")]
    UnknownLimit(LimitName),
    #[error("id: there is no lease {}; list the leases to see their ids", .0.0)]
    UnknownLease(LeaseId),
    #[error("if_version: the limit is at version {actual}, not {expected}; read it again and retry")]
    StaleVersion { expected: u64, actual: u64 },
    #[error("{0}")]
    Exhausted(String),
    #[error("node_id: the cluster has no node {0:?}; see `fleetcap cluster status`")]
    UnknownMember(String),
    /// The request is sound, but not for the cluster as it is now.
    #[error("{0}")]
    Precondition(String),
    #[error("{0}")]
    Denied(String),
    /// Nothing was done, so the request may be sent elsewhere.
    #[error("this node is not the leader")]
    NotLeader,
    #[error("the leader did not confirm the change; read the state to see whether it took effect")]
    OutcomeUnknown,
    #[error("a newer stream or term has replaced this one")]
    Superseded,
    #[error("the stream was silent for too long")]
    Silent,
}

impl Fault {
    pub fn restoring() -> Self {
        Self::Precondition("the cluster was restored, and is waiting for old leases to end".into())
    }

    pub fn invalid(field: &str, problem: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{field}: {problem}"))
    }

    /// Says which of a list's limits it is about.
    pub fn in_entry(self, index: usize) -> Self {
        match self {
            Self::Invalid(problem) => Self::Invalid(format!("limits[{index}].{problem}")),
            other => other,
        }
    }
}

pub fn parse_name(field: &str, name: &str) -> Result<LimitName, Fault> {
    name.parse().map_err(|problem| Fault::invalid(field, problem))
}

/// An empty name means all limits.
pub fn parse_optional_name(field: &str, name: &str) -> Result<Option<LimitName>, Fault> {
    (!name.is_empty()).then(|| parse_name(field, name)).transpose()
}
