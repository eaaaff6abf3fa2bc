//! Changes that the leader makes when their time comes: reverts, and the end of the wait after a restore.

use std::time::Duration;

use fleetcap_proto::{
    Moment,
    internal::{Author, Change, EndRestoreWait, RevertLimit},
};

use super::Leader;
use crate::state::State;

/// No caller can have this name.
const ITSELF: &str = "(fleetcap)";

impl Leader {
    /// The wall clock is the one measure of time that outlasts a leader. The cap never rests on it.
    pub fn revert_what_is_due(&mut self, unix_ms: u64, state: &State) {
        let proposed = std::mem::replace(&mut self.reverting, state.due_to_revert(unix_ms).collect());
        for (name, version) in &self.reverting - &proposed {
            let change = Change::RevertLimit(RevertLimit { name: name.to_string(), version });
            self.propose_as(Some(Author { caller: ITSELF.into(), unix_ms }), change);
        }
    }

    pub fn restore_wait_left(&self, now: Moment) -> Option<Duration> {
        (self.restore_wait_ends != Moment::NEVER).then(|| self.restore_wait_ends.since(now))
    }

    pub(super) fn end_restore_wait_if_due(&mut self, now: Moment) {
        if now >= self.restore_wait_ends {
            self.restore_wait_ends = Moment::NEVER;
            self.propose(Change::EndRestoreWait(EndRestoreWait {}));
        }
    }
}

/// Like an expiry, it is timed from the election.
pub fn restore_wait_end(elected_at: Moment, state: &State) -> Moment {
    state.restore_wait_ms().map_or(Moment::NEVER, |wait| elected_at + Duration::from_millis(wait.max(1)))
}
