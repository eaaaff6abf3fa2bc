//! When the cluster's version may rise, and what to tell those who are too early or too old for it.

use fleetcap_proto::{Moment, Version};

use crate::{
    consensus::Consensus,
    fault::Fault,
    state::{Change, State},
};

/// `None` unless every member, learners too, is answering and supports a newer version than the cluster's.
pub fn raise(now: Moment, state: &State, consensus: &Consensus) -> Option<Change> {
    let supported = state.members.all().keys().map(|id| consensus.present_version_of(now, *id));
    supported.min()?.filter(|lowest| *lowest > state.version).map(Change::RaiseVersion)
}

/// For a request that uses a feature of a later version.
pub fn too_early(needed: Version, state: &State, consensus: &Consensus) -> Fault {
    let lagging = state.members.all().iter().filter(|(id, _)| consensus.version_of(**id) < Some(needed));
    let mut names: Vec<_> = lagging.map(|(_, member)| format!("{:?}", member.node_id)).collect();
    names.sort();
    let remedy = match names.as_slice() {
        [] => "it rises once every member is answering; see `fleetcap cluster status`".into(),
        [name] => format!("upgrade or remove node {name}"),
        _ => format!("upgrade or remove the nodes {}", names.join(", ")),
    };
    Fault::Precondition(format!(
        "this needs cluster version {needed}, and the cluster is at {}; {remedy}",
        state.version
    ))
}

/// Fails for a node that could not read the cluster's log.
pub fn check_supports(node: Version, cluster: Version) -> Result<(), Fault> {
    if node >= cluster {
        return Ok(());
    }
    Err(Fault::Precondition(format!(
        "the cluster is at version {cluster}, and a node that supports only up to {node} cannot take part; upgrade that node"
    )))
}
