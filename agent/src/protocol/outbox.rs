//! What the agent has yet to do, and how fast it may speak.

use std::{collections::VecDeque, time::Duration};

use fleetcap_proto::{Moment, v1::ToLeader};

use super::Action;

/// How far ahead of its allowance an agent may be when it trades permits, and when it does what can wait.
const TRADING_BURST: Duration = Duration::from_millis(100);
const CHORES_BURST: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Outbox {
    pub actions: VecDeque<Action>,
    /// When the messages so far will have been paid for.
    paid_at: Moment,
}

impl Outbox {
    /// An agent keeps to half of what the leader allows, since the network can bunch messages up.
    pub fn send(&mut self, message: ToLeader) {
        self.paid_at = self.paid_at + 2 * message.cost();
        self.actions.push_back(Action::Send(message));
    }

    /// An allowance that was not used is not saved up.
    pub fn keep_time(&mut self, now: Moment) {
        self.paid_at = self.paid_at.max(now);
    }

    pub fn may_trade_at(&self) -> Moment {
        self.paid_at - TRADING_BURST
    }

    pub fn may_do_chores_at(&self) -> Moment {
        self.paid_at - CHORES_BURST
    }
}
