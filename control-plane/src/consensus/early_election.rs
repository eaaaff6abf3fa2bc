//! An election that does not wait for its timeout, because the leader's process is known to be gone.
//!
//! The cap never rests on an election's timing (R5). A follower that is mistaken only fails to get its pre-votes, since
//! the others still hear the leader.

use std::time::Duration;

use fleetcap_proto::Moment;
use raft::{
    INVALID_ID, Raft, StateRole,
    prelude::{Message, MessageType},
};

use super::{ELECTION_TICKS, TICK, log::Log};

/// How long a better candidate has to win, before this node tries again.
const RIVALS_TURN: Duration = Duration::from_millis(300);

pub struct EarlyElection {
    term: u64,
    campaign_at: Moment,
    /// The usual timeouts take over then.
    ends: Moment,
}

impl EarlyElection {
    /// `None` unless the node follows that leader.
    pub fn begin(now: Moment, lost_leader: u64, raft: &mut Raft<Log>) -> Option<Self> {
        if raft.state != StateRole::Follower || raft.leader_id != lost_leader {
            return None;
        }
        // raft-rs ignores requests for votes while it knows of a leader.
        raft.leader_id = INVALID_ID;
        Some(Self { term: raft.term, campaign_at: now, ends: now + TICK * ELECTION_TICKS as u32 })
    }

    pub fn is_over(&self, now: Moment, raft: &Raft<Log>) -> bool {
        now >= self.ends || raft.term != self.term || raft.leader_id != INVALID_ID
    }

    /// Requests are repeated, since a voter ignores those that come before it has noticed the loss too.
    pub fn is_time_to_campaign(&self, now: Moment) -> bool {
        now >= self.campaign_at
    }

    /// All followers notice at once, and would split the vote. So the longer log goes first, and then the lower id.
    pub fn give_way(&mut self, now: Moment, message: &Message, raft: &mut Raft<Log>) {
        let own = (raft.raft_log.last_term(), raft.raft_log.last_index(), message.from);
        if message.msg_type == MessageType::MsgRequestPreVote
            && message.term > raft.term
            && (message.log_term, message.index, raft.id) > own
        {
            self.campaign_at = now + RIVALS_TURN;
            raft.become_follower(raft.term, INVALID_ID);
        }
    }
}
