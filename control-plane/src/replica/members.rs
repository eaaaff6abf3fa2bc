//! Adds, promotes and removes members, one step at a time, and never by a step that loses the quorum.

use std::{collections::VecDeque, time::Duration};

use fleetcap_proto::{
    Moment,
    internal::{Change, ChangeMember, MemberRecord, Noop},
};

use super::{Output, Query, Replica, RequestId};
use crate::fault::Fault;

const MAX_MEMBERS: usize = 9;
/// Long enough for a live node to answer, and for a dead one to count as unreachable.
const PATIENCE: Duration = Duration::from_millis(1_500);

/// Each is safe to ask for twice.
#[derive(Clone, Debug)]
pub enum Goal {
    Add { raft_id: u64, node_id: String, address: String },
    Remove(String),
    Lead(String),
}

#[derive(Default)]
pub struct Errands {
    /// With when each was asked for.
    waiting: VecDeque<(RequestId, Goal, Moment)>,
    /// The request id of the entry that must be applied before the next step.
    awaited: Option<u64>,
}

enum Step {
    Done,
    Change(ChangeMember),
    HandOver(u64),
    /// Wait for nodes to answer, or to fall silent. If they do not, this is why the request fails.
    Blocked(String),
}

impl Errands {
    pub fn push(&mut self, now: Moment, id: RequestId, goal: Goal) {
        self.waiting.push_back((id, goal, now));
    }

    pub fn count(&self) -> usize {
        self.waiting.len()
    }

    pub fn abandon(self) -> impl Iterator<Item = RequestId> {
        self.waiting.into_iter().map(|(id, ..)| id)
    }
}

impl Replica {
    pub(super) fn tend_members(&mut self, now: Moment) {
        while self.leader.is_some() && self.errands.awaited.is_none() {
            let Some((id, goal, asked_at)) = self.errands.waiting.front() else {
                return self.promote_a_learner(now);
            };
            let (id, overdue) = (*id, now >= *asked_at + PATIENCE);
            let fault = match self.next_step(now, goal, *asked_at) {
                Ok(Step::Change(change)) => return self.await_entry(Change::ChangeMember(change)),
                // The request is then made again, and finds the new leader.
                Ok(Step::HandOver(successor)) if self.consensus.hand_over_to(successor) => {
                    Some(Fault::NotLeader)
                }
                Ok(Step::Blocked(cause)) if overdue => Some(Fault::Precondition(cause)),
                Ok(Step::HandOver(_) | Step::Blocked(_)) => return,
                Ok(Step::Done) => None,
                Err(fault) => Some(fault),
            };
            self.errands.waiting.pop_front();
            match fault {
                Some(fault) => self.outputs.push_back(Output::Reply(id, Err(fault))),
                // A deposed leader could call a node gone that its successor is about to make a member.
                None => self.queries.push_back((self.consensus.next_round(), id, Query::Barrier)),
            }
        }
    }

    pub(super) fn note_applied_to_members(
        &mut self,
        now: Moment,
        request_id: Option<u64>,
        members_changed: bool,
    ) {
        self.members_settled &= !members_changed;
        let was_awaited = self.errands.awaited.take_if(|awaited| Some(*awaited) == request_id).is_some();
        if !self.members_settled && self.errands.awaited.is_none() {
            // A commit index reaches the disk only with a later entry. A node that lost it in a crash could wait
            // for ever for the vote of a member that has been removed and switched off.
            self.await_entry(Change::Noop(Noop {}));
        } else if was_awaited {
            self.tend_members(now);
        }
    }

    fn await_entry(&mut self, change: Change) {
        self.errands.awaited = self.leader.as_mut().map(|leader| leader.propose(change));
    }

    fn promote_a_learner(&mut self, now: Moment) {
        let mut members = self.state.members().iter();
        if let Some((&raft_id, learner)) =
            members.find(|(id, member)| member.learner && self.consensus.has_caught_up(now, **id))
        {
            let member = Some(MemberRecord { learner: false, ..learner.clone() });
            self.await_entry(Change::ChangeMember(ChangeMember { raft_id, member }));
        }
    }

    fn next_step(&self, now: Moment, goal: &Goal, asked_at: Moment) -> Result<Step, Fault> {
        let members = self.state.members();
        let named = |name: &String| {
            let found = members.iter().find(|(_, member)| member.node_id == *name);
            found.map(|(id, _)| *id).ok_or_else(|| Fault::UnknownMember(name.clone()))
        };
        match goal {
            Goal::Add { raft_id, .. } if members.contains_key(raft_id) => Ok(Step::Done),
            Goal::Add { raft_id, node_id, address } => match named(node_id) {
                Ok(old) if old == self.raft_id || self.consensus.has_heard_from(now, old) => {
                    Ok(Step::Blocked(format!(
                        "another node {node_id:?} is a member, and is running; remove it first"
                    )))
                }
                Ok(old) => self.removal(old, asked_at),
                Err(_) if members.len() >= MAX_MEMBERS => {
                    Err(Fault::Exhausted(format!("a cluster has at most {MAX_MEMBERS} members")))
                }
                Err(_) => {
                    let member =
                        MemberRecord { node_id: node_id.clone(), address: address.clone(), learner: true };
                    Ok(Step::Change(ChangeMember { raft_id: *raft_id, member: Some(member) }))
                }
            },
            Goal::Remove(name) => named(name).map_or(Ok(Step::Done), |id| self.removal(id, asked_at)),
            Goal::Lead(name) => Ok(match named(name)? {
                id if id == self.raft_id => Step::Done,
                id if members[&id].learner => {
                    Step::Blocked(format!("node {name:?} is still a learner, and cannot lead"))
                }
                id if self.consensus.has_heard_since(asked_at, id) => Step::HandOver(id),
                _ => Step::Blocked(format!("node {name:?} does not answer")),
            }),
        }
    }

    /// Only an answer that came after the request shows that a node is still there.
    fn removal(&self, id: u64, asked_at: Moment) -> Result<Step, Fault> {
        let name = &self.state.members()[&id].node_id;
        let staying = self.state.voters().filter(|voter| *voter != id);
        let answering = staying
            .clone()
            .filter(|voter| *voter == self.raft_id || self.consensus.has_heard_since(asked_at, *voter));
        let (stay, answer) = (staying.count(), answering.clone().count());
        if stay == 0 {
            return Err(Fault::Precondition(format!("node {name:?} is the last voter")));
        }
        Ok(match answering.min_by_key(|voter| self.consensus.lag(*voter)).filter(|_| answer > stay / 2) {
            None => Step::Blocked(format!(
                "without node {name:?} only {answer} of {stay} voters would answer, which is no quorum; \
                 bring the others back, or remove them first"
            )),
            Some(successor) if id == self.raft_id => Step::HandOver(successor),
            Some(_) => Step::Change(ChangeMember { raft_id: id, member: None }),
        })
    }
}
