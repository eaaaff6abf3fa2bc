//! The cluster as one node sees it.

use fleetcap_proto::{Moment, v1, words::MemberRole};

use crate::{
    consensus::Consensus,
    state::{Member, State},
};

/// In order of node id. Only a leader knows about the others. `describe` gives what Raft does not know of a member.
pub fn members(
    now: Moment,
    state: &State,
    consensus: &Consensus,
    leading: bool,
    describe: impl Fn(u64) -> v1::Member,
) -> Vec<v1::Member> {
    let show = |(&id, member): (&u64, &Member)| {
        let this_node = id == consensus.id();
        let is_reachable = this_node || consensus.has_heard_from(now, id);
        let role = match (leading, this_node) {
            _ if member.learner => MemberRole::Learner,
            (true, true) => MemberRole::Leader,
            (true, false) => MemberRole::Follower,
            (false, _) => MemberRole::Unknown,
        };
        v1::Member {
            node_id: member.node_id.clone(),
            role: role.to_string(),
            reachable: (leading || this_node).then_some(is_reachable),
            newest_cluster_version: consensus.version_of(id).map(|version| version.0),
            lag: (leading && is_reachable).then(|| consensus.lag(id).try_into().unwrap_or(u32::MAX)),
            ..describe(id)
        }
    };
    let mut members: Vec<_> = state.members.all().iter().map(show).collect();
    members.sort_by(|a, b| a.node_id.cmp(&b.node_id));
    members
}
