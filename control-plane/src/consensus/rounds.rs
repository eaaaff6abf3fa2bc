//! Paces the quorum rounds that confirm leadership, so that one round serves all who wait.

use std::time::Duration;

use fleetcap_proto::Moment;

const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// raft-rs can drop a read without a word.
const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Rounds {
    begun: u64,
    confirmed: u64,
    begun_at: Moment,
}

impl Rounds {
    /// What a request that arrives now must wait for. A round already begun may have been answered before it.
    pub fn next(&self) -> u64 {
        self.begun + 1
    }

    pub fn due_at(&self, interval: Duration) -> Moment {
        self.begun_at + if self.confirmed == self.begun { interval.max(MIN_INTERVAL) } else { RETRY_AFTER }
    }

    /// Returns the round's context. It is never reused, across restarts either, or an old answer could
    /// confirm a new round.
    pub fn begin(&mut self, now: Moment, term: u64) -> Vec<u8> {
        self.begun += 1;
        self.begun_at = now;
        [term.to_be_bytes(), self.begun.to_be_bytes()].concat()
    }

    pub fn confirm(&mut self, context: &[u8], term: u64) -> Option<u64> {
        let round = u64::from_be_bytes(context.strip_prefix(&term.to_be_bytes())?.try_into().ok()?);
        self.confirmed = self.confirmed.max(round);
        Some(round)
    }
}
