//! Applies changes to the cluster's members. The leader has checked them, one at a time.

use std::collections::BTreeMap;

use fleetcap_proto::internal::{ChangeMember, Cluster, MemberRecord};
use raft::prelude::ConfState;

use super::{Applied, State};

impl State {
    /// Before its first snapshot, a cluster's members start as its founders.
    pub fn or_founded_by(mut self, cluster: &Cluster) -> Self {
        if self.members.is_empty() {
            // With no address, since each node may know a founder by another.
            self.members.extend(cluster.founders.iter().map(|founder| {
                (founder.raft_id, MemberRecord { node_id: founder.node_id.clone(), ..Default::default() })
            }));
        }
        self
    }

    /// By Raft id.
    pub fn members(&self) -> &BTreeMap<u64, MemberRecord> {
        &self.members
    }

    pub fn voters(&self) -> impl Iterator<Item = u64> + Clone {
        self.members.iter().filter(|(_, member)| !member.learner).map(|(id, _)| *id)
    }

    pub fn conf_state(&self) -> ConfState {
        let learners = self.members.iter().filter(|(_, member)| member.learner).map(|(id, _)| *id);
        ConfState::from((self.voters(), learners))
    }

    pub(super) fn change_member(&mut self, ChangeMember { raft_id, member }: ChangeMember) -> Applied {
        match member {
            // raft-rs, too, refuses to be left with no voter.
            None | Some(MemberRecord { learner: true, .. }) if self.voters().eq([raft_id]) => None,
            Some(member) => self.members.insert(raft_id, member),
            None => self.members.remove(&raft_id),
        };
        Applied::MemberChanged
    }
}
