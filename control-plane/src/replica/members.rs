//! Adds, promotes and removes members, one step at a time, and never by a step that loses the quorum.
//!
//! The cluster's version rises as one more such step, so no node that is too old for it can be added meanwhile.

use std::{collections::VecDeque, time::Duration};

use fleetcap_proto::{Moment, Version};

use super::{RequestId, upgrade};
use crate::{
    consensus::Consensus,
    fault::Fault,
    leader::Proposals,
    state::{Change, Member, State},
};

const MAX_MEMBERS: usize = 9;
/// Long enough for a live node to answer, and for a dead one to count as unreachable.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(1_500);

/// Each is safe to ask for twice.
#[derive(Clone, Debug)]
pub enum Goal {
    Add { raft_id: u64, node_id: String, address: String, newest_version: Version },
    Remove(String),
    Lead(String),
}

#[derive(Default)]
pub struct MemberChanges {
    /// With when each was asked for.
    waiting: VecDeque<(RequestId, Goal, Moment)>,
    /// The request id of the entry that must be applied before the next step.
    awaited: Option<u64>,
}

/// How a request ends on this leader.
pub enum Outcome {
    Done,
    HandOver(u64),
    Failed(Fault),
}

enum Step {
    Done,
    /// `None` removes it.
    Change {
        raft_id: u64,
        member: Option<Member>,
    },
    HandOver(u64),
    /// Wait for nodes to answer, or to fall silent. If they do not, this is why the request fails.
    Blocked(String),
}

/// The members as the leader sees them now.
struct Survey<'a> {
    now: Moment,
    state: &'a State,
    consensus: &'a Consensus,
}

impl MemberChanges {
    pub fn push(&mut self, now: Moment, id: RequestId, goal: Goal) {
        self.waiting.push_back((id, goal, now));
    }

    pub fn count(&self) -> usize {
        self.waiting.len()
    }

    pub fn abandon(self) -> impl Iterator<Item = (RequestId, Fault)> {
        self.waiting.into_iter().map(|(id, ..)| (id, Fault::OutcomeUnknown))
    }

    pub fn note_applied(&mut self, request_id: u64) {
        self.awaited.take_if(|awaited| *awaited == request_id);
    }

    /// Takes the next step, if it can. When that ends a request, it gives the outcome, and may be called again.
    pub fn act(
        &mut self,
        now: Moment,
        state: &State,
        consensus: &Consensus,
        proposals: &mut Proposals,
    ) -> Option<(RequestId, Outcome)> {
        if self.awaited.is_some() {
            return None;
        }
        let survey = Survey { now, state, consensus };
        // A commit index reaches the disk only with a later entry. A node that lost it in a crash could wait
        // for ever for the vote of a member that has been removed and switched off.
        if consensus.has_unconfirmed_member_change() {
            self.awaited = Some(proposals.push(Change::Noop));
            return None;
        }
        let Some(&(id, ref goal, asked_at)) = self.waiting.front() else {
            self.awaited = survey
                .promotion()
                .or_else(|| upgrade::raise(now, state, consensus))
                .map(|change| proposals.push(change));
            return None;
        };
        let outcome = match survey.next_step(goal, asked_at) {
            Ok(Step::Change { raft_id, member }) => {
                let change = Change::ChangeMember { raft_id, member };
                self.awaited = Some(proposals.push(change));
                return None;
            }
            Ok(Step::HandOver(successor)) => Outcome::HandOver(successor),
            Ok(Step::Blocked(_)) if now < asked_at + ANSWER_TIMEOUT => return None,
            Ok(Step::Blocked(cause)) => Outcome::Failed(Fault::Precondition(cause)),
            Ok(Step::Done) => Outcome::Done,
            Err(fault) => Outcome::Failed(fault),
        };
        self.waiting.pop_front();
        Some((id, outcome))
    }
}

impl Survey<'_> {
    fn promotion(&self) -> Option<Change> {
        let is_ready =
            |(id, member): &(&u64, &Member)| member.learner && self.consensus.has_caught_up(self.now, **id);
        let (&raft_id, learner) = self.state.members.all().iter().find(is_ready)?;
        Some(Change::ChangeMember { raft_id, member: Some(Member { learner: false, ..learner.clone() }) })
    }

    fn next_step(&self, goal: &Goal, asked_at: Moment) -> Result<Step, Fault> {
        let members = self.state.members.all();
        let named = |name: &String| {
            let found = members.iter().find(|(_, member)| member.node_id == *name);
            found.map(|(id, _)| *id).ok_or_else(|| Fault::UnknownMember(name.clone()))
        };
        match goal {
            Goal::Add { raft_id, .. } if members.contains_key(raft_id) => Ok(Step::Done),
            Goal::Add { raft_id, node_id, address, newest_version } => {
                match upgrade::check_supports(*newest_version, self.state.version).map(|()| named(node_id))? {
                    Ok(old) if old == self.consensus.id() || self.consensus.has_heard_from(self.now, old) => {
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
                            Member { node_id: node_id.clone(), address: address.clone(), learner: true };
                        Ok(Step::Change { raft_id: *raft_id, member: Some(member) })
                    }
                }
            }
            Goal::Remove(name) => named(name).map_or(Ok(Step::Done), |id| self.removal(id, asked_at)),
            Goal::Lead(name) => Ok(match named(name)? {
                id if id == self.consensus.id() => Step::Done,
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
        let name = &self.state.members.all()[&id].node_id;
        let staying = self.state.members.voters().filter(|voter| *voter != id);
        let answering = staying.clone().filter(|voter| {
            *voter == self.consensus.id() || self.consensus.has_heard_since(asked_at, *voter)
        });
        let (stay, answer) = (staying.count(), answering.clone().count());
        if stay == 0 {
            return Err(Fault::Precondition(format!("node {name:?} is the last voter")));
        }
        Ok(match answering.min_by_key(|voter| self.consensus.lag(*voter)).filter(|_| answer > stay / 2) {
            None => Step::Blocked(format!(
                "without node {name:?} only {answer} of {stay} voters would answer, which is no quorum; \
                 bring the others back, or remove them first"
            )),
            Some(successor) if id == self.consensus.id() => Step::HandOver(successor),
            Some(_) => Step::Change { raft_id: id, member: None },
        })
    }
}
