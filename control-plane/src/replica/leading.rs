//! All that a node has only while it leads.

use std::time::Duration;

use fleetcap_proto::Moment;

use super::{
    Output, Query, Request, RequestId,
    handover::Handover,
    members::{MemberChanges, Outcome},
    requests::Requests,
    upgrade,
};
use crate::{
    consensus::Consensus,
    fault::Fault,
    insight::{Insight, View},
    leader::{Input, Leader},
    state::State,
};

const MAX_WAITING_REQUESTS: usize = 10_000;

pub struct Leading {
    pub leader: Leader,
    pub insight: Insight,
    pub requests: Requests,
    pub members: MemberChanges,
    pub handover: Handover,
}

impl Leading {
    pub fn new(leader: Leader, insight: Insight) -> Self {
        let (requests, members, handover) = Default::default();
        Self { leader, insight, requests, members, handover }
    }

    pub fn handle(&mut self, now: Moment, input: Input, state: &State) {
        self.leader.handle(now, input, state);
        self.insight.follow(now, &mut self.leader, state);
    }

    pub fn add_request(
        &mut self,
        now: Moment,
        id: RequestId,
        request: Request,
        state: &State,
        consensus: &Consensus,
    ) -> Result<(), Fault> {
        if self.requests.count() + self.members.count() >= MAX_WAITING_REQUESTS {
            return Err(Fault::Exhausted(format!(
                "{MAX_WAITING_REQUESTS} requests are already waiting; retry later"
            )));
        }
        match request {
            Request::Change(change, _) if !change.is_allowed_at(state.version) => {
                return Err(upgrade::too_early(change.version(), state, consensus));
            }
            Request::Change(change, author) => {
                self.requests.add_change(id, change, &author, self.leader.proposals())
            }
            Request::Members(goal) => self.members.push(now, id, goal),
            // The answer waits for a quorum, so a deposed leader has the request made again.
            Request::Resume(name) => {
                self.handle(now, Input::Resume(name.clone()), state);
                self.requests.add_query(id, Query::Limit(name), consensus.next_round());
            }
            Request::Query(query) => self.requests.add_query(id, query, consensus.next_round()),
        }
        Ok(())
    }

    /// Works on the changes of members, until one fails or it must wait.
    pub fn change_members(&mut self, now: Moment, state: &State, consensus: &Consensus) -> Option<Output> {
        loop {
            match self.members.act(now, state, consensus, self.leader.proposals())? {
                (id, Outcome::Failed(fault)) => return Some(Output::Reply(id, Err(fault))),
                // The request is then made again, and finds the new leader.
                (id, Outcome::HandOver(successor)) => {
                    self.handover.begin(now, Some(successor), &mut self.leader, state, consensus);
                    return Some(Output::Reply(id, Err(Fault::NotLeader)));
                }
                // A deposed leader could call a node gone that its successor is about to make a member.
                (id, Outcome::Done) => self.requests.add_query(id, Query::Barrier, consensus.next_round()),
            }
        }
    }

    /// How soon after the last quorum round the next is wanted, if at all.
    pub fn round_interval(&self) -> Option<Duration> {
        self.requests.awaits_round().then_some(Duration::ZERO).or(self.leader.round_interval())
    }

    pub fn view<'a>(&'a self, now: Moment, state: &'a State) -> View<'a> {
        View { now, state, leader: &self.leader, insight: &self.insight }
    }

    /// R4: counts and streams end with the term.
    pub fn step_down(self) -> impl Iterator<Item = Output> {
        let requests = self.requests.abandon().chain(self.members.abandon());
        self.leader
            .step_down()
            .map(Output::Stream)
            .chain(requests.map(|(id, fault)| Output::Reply(id, Err(fault))))
    }
}
