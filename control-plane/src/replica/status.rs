//! The cluster as this node sees it.

use fleetcap_proto::{
    Moment,
    internal::Founder,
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

    /// Only a leader knows about the other members.
    pub fn status(&self, now: Moment) -> GetStatusResponse {
        let leading = self.leader.is_some();
        let member = |founder: &Founder| {
            let this_node = founder.raft_id == self.raft_id;
            let role = match (leading, this_node) {
                (true, true) => "leader",
                (true, false) => "follower",
                (false, _) => "unknown",
            };
            Member {
                node_id: founder.node_id.clone(),
                address: founder.address.clone(),
                role: role.into(),
                reachable: (leading || this_node)
                    .then(|| this_node || self.consensus.has_heard_from(now, founder.raft_id)),
                lag: leading.then(|| self.consensus.lag(founder.raft_id).try_into().unwrap_or(u32::MAX)),
            }
        };
        let members: Vec<_> = self.cluster.founders.iter().map(member).collect();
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
        }
    }
}
