//! Passes the leadership on, so that the successor knows as much as this leader.
//!
//! The leader first logs its counts as ceilings. Later proposals are kept back, and the first voter to have the whole
//! log takes over. Renewals, and grants within the ceilings, go on until then.

use std::time::Duration;

use fleetcap_proto::Moment;

use crate::{consensus::Consensus, leader::Leader, state::State};

/// After this the leader carries on as before. raft-rs allows a transfer as long.
const TIME_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Handover(Option<Attempt>);

struct Attempt {
    only_to: Option<u64>,
    give_up_at: Moment,
    /// How many of the queued proposals must be in the log first.
    unlogged: usize,
    has_asked: bool,
}

impl Handover {
    /// It does nothing while another is under way, or if nobody could take over.
    pub fn begin(
        &mut self,
        now: Moment,
        only_to: Option<u64>,
        leader: &mut Leader,
        state: &State,
        consensus: &Consensus,
    ) {
        if self.0.is_none() && consensus.answering_voters(now).next().is_some() {
            leader.lower_ceilings_to_counts(state.version);
            let unlogged = leader.proposals().queued();
            self.0 = Some(Attempt { only_to, give_up_at: now + TIME_LIMIT, unlogged, has_asked: false });
        }
    }

    /// How many more proposals may go into the log.
    pub fn room(&self) -> usize {
        self.0.as_ref().map_or(usize::MAX, |attempt| attempt.unlogged)
    }

    /// `logged` is how many have just done so.
    pub fn advance(&mut self, now: Moment, logged: usize, consensus: &mut Consensus) {
        self.0.take_if(|attempt| now >= attempt.give_up_at);
        let Some(attempt) = &mut self.0 else { return };
        // raft-rs takes only so much that the leader's own disk lacks. High ceilings are better than no handover.
        let is_late = now + TIME_LIMIT / 2 >= attempt.give_up_at;
        attempt.unlogged = if is_late { 0 } else { attempt.unlogged - logged };
        if attempt.unlogged == 0 && !attempt.has_asked {
            attempt.has_asked = consensus.hand_over(now, attempt.only_to);
        }
    }
}
