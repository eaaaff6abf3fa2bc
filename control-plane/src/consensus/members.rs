//! What raft-rs knows of the other members, and how it is told of changes to them.

use std::time::Duration;

use fleetcap_proto::{Moment, Version};
use raft::{
    StateRole,
    prelude::{Entry, EntryType},
};

use super::{Consensus, ELECTION_TICKS, HEARTBEAT_TICKS, TICK, entry};
use crate::state::Change;

/// A learner that is no further behind than this does not hold commits up.
const CAUGHT_UP_ENTRIES: u64 = 1_000;
const THREE_HEARTBEATS: Duration = TICK.saturating_mul(3 * HEARTBEAT_TICKS as u32);

/// A member's last message.
pub struct Heard {
    pub at: Moment,
    /// The newest that it supports.
    pub version: Version,
}

impl Consensus {
    /// The newest version that a member supported when it was last heard from.
    pub fn version_of(&self, member: u64) -> Option<Version> {
        if member == self.id() {
            Some(self.newest_version)
        } else {
            self.heard.get(&member).map(|it| it.version)
        }
    }

    /// Like [`Self::version_of`], but only if it is answering now. A node that is down may come back older.
    pub fn present_version_of(&self, now: Moment, member: u64) -> Option<Version> {
        self.version_of(member)
            .filter(|_| member == self.id() || self.has_heard_since(now - THREE_HEARTBEATS, member))
    }

    /// Has a voter take over, if one that is answering has the whole log. Says whether one was asked.
    pub fn hand_over(&mut self, now: Moment, only_to: Option<u64>) -> bool {
        let is_ready = |id: &u64| only_to.is_none_or(|only| only == *id) && self.lag(*id) == 0;
        let ready: Vec<_> = self.answering_voters(now).filter(is_ready).collect();
        // By chance, since one whose disk has just stalled would fail each time.
        self.random.choice(ready).map(|successor| self.node.transfer_leader(successor)).is_some()
    }

    /// Other than this node.
    pub fn answering_voters(&self, now: Moment) -> impl Iterator<Item = u64> {
        let voters = self.node.raft.prs().conf().voters();
        let is_answering = move |id: &u64| self.has_heard_since(now - THREE_HEARTBEATS, *id);
        self.heard.keys().copied().filter(|id| voters.contains(*id)).filter(is_answering)
    }

    pub fn has_heard_from(&self, now: Moment, peer: u64) -> bool {
        self.has_heard_since(now - TICK * ELECTION_TICKS as u32, peer)
    }

    pub fn has_heard_since(&self, time: Moment, peer: u64) -> bool {
        self.heard.get(&peer).is_some_and(|heard| heard.at >= time)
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

    /// Whether a majority may not have on disk that the last change of members is committed.
    pub fn has_unconfirmed_member_change(&self) -> bool {
        self.unconfirmed_member_change
    }

    /// Call it as each entry is applied.
    pub fn note_applied(&mut self, change: &Change) {
        match change {
            Change::ChangeMember { .. } => self.unconfirmed_member_change = true,
            Change::Noop => self.unconfirmed_member_change = false,
            _ => {}
        }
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
        self.heard.retain(|id, _| raft.prs().get(*id).is_some());
        // A leader that has been removed would go on leading, and could confirm a read all by itself.
        if !raft.promotable() && raft.state != StateRole::Follower {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
    }

    fn matched(&self, member: u64) -> u64 {
        self.node.raft.prs().get(member).map_or(0, |progress| progress.matched)
    }
}
