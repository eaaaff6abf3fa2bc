//! The cluster's nodes. The leader has checked each change to them, one at a time.

use std::collections::BTreeMap;

use fleetcap_proto::internal::Cluster;
use raft::prelude::ConfState;

/// By Raft id.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Members(BTreeMap<u64, Member>);

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub node_id: String,
    /// Where it was when it was added. Empty for a founder, since each node may know that by another address.
    pub address: String,
    /// It gets the log, but has no vote yet.
    pub learner: bool,
}

impl Members {
    pub(super) fn new(by_id: BTreeMap<u64, Member>) -> Self {
        Self(by_id)
    }

    pub fn all(&self) -> &BTreeMap<u64, Member> {
        &self.0
    }

    pub fn voters(&self) -> impl Iterator<Item = u64> + Clone {
        self.0.iter().filter(|(_, member)| !member.learner).map(|(id, _)| *id)
    }

    pub fn conf_state(&self) -> ConfState {
        let learners = self.0.iter().filter(|(_, member)| member.learner).map(|(id, _)| *id);
        ConfState::from((self.voters(), learners))
    }

    pub(super) fn or_founders_of(mut self, cluster: &Cluster) -> Self {
        if self.0.is_empty() {
            self.0.extend(cluster.founders.iter().map(|founder| {
                (
                    founder.raft_id,
                    Member { node_id: founder.node_id.clone(), address: String::new(), learner: false },
                )
            }));
        }
        self
    }

    pub(super) fn change(&mut self, raft_id: u64, member: Option<Member>) {
        match member {
            // raft-rs, too, refuses to be left with no voter.
            None | Some(Member { learner: true, .. }) if self.voters().eq([raft_id]) => None,
            Some(member) => self.0.insert(raft_id, member),
            None => self.0.remove(&raft_id),
        };
    }
}
