//! Adds, removes and replaces nodes, and founds a new cluster from a backup.

use std::time::Duration;

use fleetcap_control_plane::{backup, consensus::Store, replica::Goal, state::State};
use fleetcap_proto::{
    Version,
    internal::{Cluster, Founder},
};

use super::{Node, World, secs, trace};

impl World {
    /// Starts a node with an empty disk, and gives what would add it.
    pub fn start_newcomer(&mut self, name: String) -> Goal {
        self.nodes.push(Node::new(name, Version::NEWEST, &mut self.random));
        self.start_node(self.nodes.len() - 1);
        self.addition_of(self.nodes.len() - 1)
    }

    pub fn retire(&mut self, node: usize) {
        trace!(self, "node {node} is gone for good");
        self.nodes[node].retired = true;
        self.crash(node, Duration::ZERO);
    }

    /// Stops every node, and starts one from a backup of what they had committed.
    pub fn restore(&mut self) {
        (0..self.nodes.len()).for_each(|node| self.retire(node));
        let contents = backup::read(&backup::write(self.committed_state(), self.committed_index())).unwrap();
        let (index, wait) = (self.nodes.len(), contents.safe_wait());
        trace!(self, "FAULT restore as node {index}, waiting {wait:?}");
        let founder =
            Founder { node_id: index.to_string(), raft_id: index as u64 + 1, address: String::new() };
        self.cluster = Cluster { id: self.cluster.id + 1, founders: vec![founder] };
        let batch = contents.first_batch(&self.cluster, wait);
        self.checker.follow_restore(State::decode(&batch.snapshot.as_ref().unwrap().data).unwrap());
        self.nodes.push(Node::new(index.to_string(), Version::NEWEST, &mut self.random));
        self.nodes[index].disk.write(&batch).unwrap();
        self.nodes[index].format = batch.version;
        self.start_node(index);
    }

    pub(super) fn running_nodes(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|node| !self.nodes[*node].retired).collect()
    }

    pub(super) fn grow_or_shrink(&mut self) {
        let (leader, running) = (self.any_leader(), self.running_nodes());
        if running.len() < 6 && self.random.bool() {
            let goal = self.start_newcomer(self.nodes.len().to_string());
            self.send_goal(leader, goal);
        } else {
            let node = self.random.choice(running).unwrap();
            let request = self.send_goal(leader, Goal::Remove(self.nodes[node].name.clone()));
            // Some are left running, and must do no harm.
            if self.random.bool() {
                self.operator.removals.insert(request, node);
            }
        }
    }

    /// A disk is lost only when that is the cluster's one lasting fault, since two would cost the quorum.
    pub(super) fn replace_a_node(&mut self) {
        let (running, state) = (self.running_nodes(), self.committed_state());
        let knows_members =
            |node: &usize| self.nodes[*node].disk.0.hard_state.commit >= self.checker.members_changed.0;
        if running.len() >= 3
            && self.is_whole()
            && running.iter().all(knows_members)
            && state.members.all().len() == running.len()
        {
            let node = self.random.choice(running).unwrap();
            self.note("disk lost");
            self.retire(node);
            self.start_newcomer(self.nodes[node].name.clone());
        }
        if let Some(goal) = self.replacement() {
            let leader = self.any_leader();
            self.send_goal(leader, goal);
        }
    }

    /// Every member must come to run and to vote.
    pub(super) fn demand_whole_cluster(&mut self) {
        if let Some(goal) = self.replacement() {
            self.pursue(&goal).unwrap();
        }
        // An addition whose outcome was unknown may have taken effect after its node was switched off.
        for node in self.operator.given_up.clone() {
            if self.is_member(node) {
                self.pursue(&Goal::Remove(self.nodes[node].name.clone())).unwrap();
            }
        }
        self.expect("a vote for every member", secs(20), |world| {
            world.committed_state().members.all().values().all(|it| !it.learner)
        });
        for node in self.running_nodes() {
            if !self.is_member(node) {
                self.operator.given_up.push(node);
                self.retire(node);
            }
        }
        assert!(self.is_whole(), "a member is gone for good");
    }

    /// What would add a node that has taken a lost one's name.
    fn replacement(&self) -> Option<Goal> {
        let last = self.nodes.len() - 1;
        let waits =
            self.nodes[last].name != last.to_string() && !self.nodes[last].retired && !self.is_member(last);
        waits.then(|| self.addition_of(last))
    }

    fn is_member(&self, node: usize) -> bool {
        self.committed_state().members.all().contains_key(&(node as u64 + 1))
    }

    fn is_whole(&self) -> bool {
        self.committed_state()
            .members
            .voters()
            .eq(self.running_nodes().into_iter().map(|node| node as u64 + 1))
    }

    pub fn addition_of(&self, node: usize) -> Goal {
        Goal::Add {
            raft_id: node as u64 + 1,
            node_id: self.nodes[node].name.clone(),
            address: String::new(),
            newest_version: self.nodes[node].newest_version,
        }
    }
}
