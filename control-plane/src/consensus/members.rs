//! What raft-rs knows of the other members, and how it is told of changes to them.

use std::time::Duration;

use fleetcap_proto::Moment;
use raft::{
    StateRole,
    prelude::{Entry, EntryType},
};

use super::{Consensus, ELECTION_TICKS, HEARTBEAT_TICKS, TICK, entry};

/// A learner that is no further behind than this does not hold commits up.
const CAUGHT_UP_ENTRIES: u64 = 1_000;
const THREE_HEARTBEATS: Duration = TICK.saturating_mul(3 * HEARTBEAT_TICKS as u32);

impl Consensus {
    /// Asks the voter that is furthest along to take over.
    pub fn hand_over(&mut self, now: Moment) {
        let voters = self.node.raft.prs().conf().voters();
        let answering = self
            .heard_at
            .keys()
            .filter(|id| voters.contains(**id) && self.has_heard_since(now - THREE_HEARTBEATS, **id));
        if let Some((_, id)) = answering.map(|id| (self.lag(*id), *id)).min() {
            self.hand_over_to(id);
        }
    }

    /// False means not now.
    pub fn hand_over_to(&mut self, successor: u64) -> bool {
        let able = self.leading_term().is_some() && self.writing.is_none();
        if able {
            self.node.transfer_leader(successor);
        }
        able
    }

    pub fn has_heard_from(&self, now: Moment, peer: u64) -> bool {
        self.has_heard_since(now - TICK * ELECTION_TICKS as u32, peer)
    }

    pub fn has_heard_since(&self, time: Moment, peer: u64) -> bool {
        self.heard_at.get(&peer).is_some_and(|at| *at >= time)
    }

    /// How many entries a member lacks, as far as the leader knows.
    pub fn lag(&self, member: u64) -> u64 {
        self.node.raft.raft_log.last_index().saturating_sub(self.matched(member))
    }

    /// A snapshot is taken at each change of members, so one that has got that far knows of its own addition.
    pub fn has_caught_up(&self, now: Moment, learner: u64) -> bool {
        self.has_heard_since(now - THREE_HEARTBEATS, learner)
            && self.matched(learner) >= self.node.store().snapshot_index()
            && self.lag(learner) <= CAUGHT_UP_ENTRIES
    }

    /// It must not wait for the replica to apply the entry, since raft-rs may be stepped before then.
    pub(super) fn follow_members(&mut self, entry: &Entry) {
        if entry.entry_type != EntryType::EntryConfChange {
            return;
        }
        let Some(change) = entry::command_in(entry).as_ref().and_then(entry::conf_change_for) else { return };
        // It fails only for a change that leaves no voter, which the state ignores too.
        let _ = self.node.apply_conf_change(&change);
        let raft = &mut self.node.raft;
        self.heard_at.retain(|id, _| raft.prs().get(*id).is_some());
        // A leader that has been removed would go on leading, and could confirm a read all by itself.
        if !raft.promotable() && raft.state != StateRole::Follower {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
    }

    fn matched(&self, member: u64) -> u64 {
        self.node.raft.prs().get(member).map_or(0, |progress| progress.matched)
    }
}
