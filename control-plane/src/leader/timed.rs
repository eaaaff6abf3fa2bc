//! Changes that the leader makes when their time comes: reverts, and the end of the wait after a restore.

use std::{collections::BTreeSet, time::Duration};

use fleetcap_proto::{LimitName, Moment};

use super::Proposals;
use crate::state::{Author, Change, State};

/// No caller can have this name.
const ITSELF: &str = "(fleetcap)";

pub struct TimedChanges {
    /// Like an expiry, it is timed from the election.
    restore_wait_ends: Option<Moment>,
    /// The versions whose revert has been proposed.
    reverting: BTreeSet<(LimitName, u64)>,
}

impl TimedChanges {
    pub fn new(elected_at: Moment, state: &State) -> Self {
        let restore_wait_ends =
            state.restore_wait().map(|wait| elected_at + wait.max(Duration::from_millis(1)));
        Self { restore_wait_ends, reverting: BTreeSet::new() }
    }

    /// The wall clock is the one measure of time that outlasts a leader. The cap never rests on it.
    pub fn revert_what_is_due(&mut self, unix_ms: u64, state: &State, proposals: &mut Proposals) {
        let proposed = std::mem::replace(&mut self.reverting, state.limits.due_to_revert(unix_ms).collect());
        for (name, version) in &self.reverting - &proposed {
            proposals.push_as(
                Some(Author { caller: ITSELF.into(), unix_ms }),
                Change::RevertLimit { name, version },
            );
        }
    }

    pub fn end_restore_wait_if_due(&mut self, now: Moment, proposals: &mut Proposals) {
        if self.restore_wait_ends.take_if(|ends| now >= *ends).is_some() {
            proposals.push(Change::EndRestoreWait);
        }
    }

    pub fn restore_wait_ends(&self) -> Option<Moment> {
        self.restore_wait_ends
    }
}
