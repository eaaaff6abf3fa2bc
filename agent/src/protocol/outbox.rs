//! What the agent has yet to do, and how fast it may speak.

use std::{collections::VecDeque, time::Duration};

use fleetcap_proto::{Moment, Pace, v1::ToLeader};

use super::Action;

/// How far ahead of its allowance an agent may be when it moves permits, and when it reports.
const MOVING_BURST: Duration = Duration::from_millis(100);
const REPORTING_BURST: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Outbox {
    pub actions: VecDeque<Action>,
    pace: Pace,
    now: Moment,
}

impl Outbox {
    /// An agent keeps to half of what the leader allows, since the network can bunch messages up.
    pub fn send(&mut self, message: ToLeader) {
        self.pace.spend(self.now, 2 * message.cost());
        self.actions.push_back(Action::Send(message));
    }

    pub fn keep_time(&mut self, now: Moment) {
        self.now = now;
    }

    /// Whether one more message would go in the same packet as others, and so cost the leader little.
    pub fn is_speaking(&self) -> bool {
        matches!(self.actions.back(), Some(Action::Send(_)))
    }

    pub fn may_move_permits_at(&self) -> Moment {
        self.pace.ready_at(MOVING_BURST)
    }

    pub fn may_report_at(&self) -> Moment {
        self.pace.ready_at(REPORTING_BURST)
    }
}
