//! The cluster as this node sees it.

use fleetcap_proto::{
    Moment,
    internal::MemberRecord,
    v1::{GetStatusResponse, Member},
};

use super::Replica;

impl Replica {
    pub fn term(&self) -> u64 {
        self.consensus.term()
    }

    /// The Raft id of the node that this one takes to be the leader, and its term.
    pub fn known_leader(&self) -> Option<(u64, u64)> {
        let id = self.consensus.leader_id().filter(|id| *id != self.raft_id || self.leader.is_some())?;
        Some((id, self.consensus.term()))
    }

    /// Only a leader knows about the other members. `describe` gives a member's address and version.
    pub fn status(&self, now: Moment, describe: impl Fn(u64) -> (String, String)) -> GetStatusResponse {
        let leading = self.leader.is_some();
        let member = |(&id, record): (&u64, &MemberRecord)| {
            let (this_node, (address, version)) = (id == self.raft_id, describe(id));
            let role = match (leading, this_node) {
                _ if record.learner => "learner",
                (true, true) => "leader",
                (true, false) => "follower",
                (false, _) => "unknown",
            };
            Member {
                node_id: record.node_id.clone(),
                address,
                version,
                role: role.into(),
                reachable: (leading || this_node)
                    .then(|| this_node || self.consensus.has_heard_from(now, id)),
                lag: leading.then(|| self.consensus.lag(id).try_into().unwrap_or(u32::MAX)),
            }
        };
        let mut members: Vec<_> = self.state.members().iter().map(member).collect();
        members.sort_by(|a, b| a.node_id.cmp(&b.node_id));
        GetStatusResponse {
            cluster_id: format!("{:016x}", self.cluster.id),
            leader: members
                .iter()
                .find(|m| m.role == "leader")
                .map(|m| m.node_id.clone())
                .unwrap_or_default(),
            term: self.consensus.term(),
            commit_index: self.consensus.commit_index(),
            members,
            restore_wait: self.leader().and_then(|leader| leader.restore_wait_left(now)?.try_into().ok()),
        }
    }
}
