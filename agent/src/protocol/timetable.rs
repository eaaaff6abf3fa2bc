//! When each slot is next due for something.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_proto::{Moment, SlotId};

#[derive(Default)]
pub struct Timetable {
    by_time: BTreeSet<(Moment, SlotId)>,
    by_slot: BTreeMap<SlotId, Moment>,
}

impl Timetable {
    /// `NEVER` takes it off.
    pub fn set(&mut self, id: SlotId, at: Moment) {
        let before = if at == Moment::NEVER { self.by_slot.remove(&id) } else { self.by_slot.insert(id, at) };
        before.inspect(|before| _ = self.by_time.remove(&(*before, id)));
        self.by_time.extend((at != Moment::NEVER).then_some((at, id)));
    }

    /// The first that is due. It stays so until it is set again.
    pub fn due(&self, now: Moment) -> Option<SlotId> {
        self.by_time.first().filter(|(at, _)| now >= *at).map(|(_, id)| *id)
    }

    pub fn next_timeout(&self) -> Moment {
        self.by_time.first().map_or(Moment::NEVER, |(at, _)| *at)
    }
}
