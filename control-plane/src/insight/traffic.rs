//! All that is kept of the calls that one limit's pods report.

use std::collections::BTreeMap;

use fleetcap_proto::{
    Moment,
    v1::{Calls, Traffic},
};

use super::{advice::PastHour, recent::Recent};
use crate::state::Limit;

#[derive(Default)]
pub struct TrafficLog {
    /// In this term.
    pub all: CallCounts,
    pub by_class: BTreeMap<String, CallCounts>,
    pub recent: Recent,
    pub past_hour: PastHour,
}

#[derive(Clone, Copy, Default)]
pub struct CallCounts {
    pub admitted: u64,
    pub refused: u64,
    pub would_refuse: u64,
    pub ok: u64,
    pub pushed_back: u64,
    pub failed: u64,
    pub timed_out: u64,
}

impl TrafficLog {
    pub fn add(&mut self, now: Moment, traffic: &Traffic, limit: &Limit) {
        let is_defined = |class: &String| limit.settings().has_class(class);
        self.by_class.retain(|class, _| is_defined(class));
        let mut sum = Calls::default();
        for (class, calls) in &traffic.calls {
            sum.add(calls);
            if is_defined(class) {
                self.by_class.entry(class.clone()).or_default().add(calls);
            }
        }
        self.all.add(&sum);
        self.recent.add(now, &sum, &traffic.holds);
        self.past_hour.add(now, &sum, self.recent.offered(now), &traffic.holds);
    }
}

impl CallCounts {
    fn add(&mut self, calls: &Calls) {
        let sums = [
            (&mut self.admitted, calls.admitted),
            (&mut self.refused, calls.refused),
            (&mut self.would_refuse, calls.would_refuse),
            (&mut self.ok, calls.ok),
            (&mut self.pushed_back, calls.pushed_back),
            (&mut self.failed, calls.failed),
            (&mut self.timed_out, calls.timed_out),
        ];
        sums.into_iter().for_each(|(sum, more)| *sum = sum.saturating_add(more.into()));
    }
}
