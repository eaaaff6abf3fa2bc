//! Keeps a busy class's reservation from being lent.

use std::{collections::BTreeMap, sync::Arc};

use fleetcap_proto::Moment;

use super::{
    LedgerAccess,
    index::SlotIndex,
    tuning::{RESERVATION_HEADROOM, RESERVATION_WINDOW},
};

#[derive(Debug, Default)]
pub struct Reservations {
    /// By class: the highest demand in this window and in the last. A loan comes back only as slowly as calls end, so a
    /// dip must not start one.
    peaks: BTreeMap<Arc<str>, [f64; 2]>,
    window_ends: Moment,
}

impl Reservations {
    pub fn update(&mut self, now: Moment, index: &SlotIndex, access: &mut LedgerAccess) {
        if now >= self.window_ends {
            self.window_ends = now + RESERVATION_WINDOW;
            self.peaks.values_mut().for_each(|peaks| *peaks = [0.0, peaks[0]]);
        }
        for (name, class) in &index.classes {
            if access.sums().class_terms(name).reserved > 0 {
                let [peak, _] = self.peaks.entry(name.clone()).or_default();
                *peak = peak.max(class.holders.load.demand());
            }
        }
        self.peaks.retain(|name, [this, last]| {
            let demand = this.max(*last);
            access.expect_use(name, (demand + RESERVATION_HEADROOM * demand.sqrt()).round() as u32);
            demand > 0.0
        });
    }

    pub fn next_timeout(&self) -> Moment {
        if self.peaks.is_empty() { Moment::NEVER } else { self.window_ends }
    }
}
