//! When this node applied the entries that spent permits cool from.
//!
//! Every node keeps that, so an election does not make those permits cool from the start again.

use std::collections::VecDeque;

use fleetcap_proto::{Moment, bounds::LONGEST_WINDOW};

pub struct ApplyTimes {
    /// By index, oldest first.
    entries: VecDeque<(u64, Moment)>,
    /// When it last read a snapshot, which is after every entry in that.
    loaded_at: Moment,
}

impl ApplyTimes {
    pub fn new(loaded_at: Moment) -> Self {
        Self { entries: VecDeque::new(), loaded_at }
    }

    pub fn note_snapshot(&mut self, now: Moment) {
        self.loaded_at = now;
    }

    pub fn note(&mut self, now: Moment, index: u64) {
        // By then the longest window and the longest margin are over.
        while self.entries.pop_front_if(|(_, at)| now > *at + 2 * LONGEST_WINDOW).is_some() {}
        self.entries.push_back((index, now));
    }

    /// It may be later than the truth. It is earlier only if the entry's permits have cooled either way.
    pub fn of(&self, index: u64) -> Moment {
        let place = self.entries.binary_search_by_key(&index, |(index, _)| *index);
        place.map_or(self.loaded_at, |place| self.entries[place].1)
    }
}
