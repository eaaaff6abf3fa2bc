//! Recalls idle permits for callers that wait.
//!
//! The likeliest lender is asked first, and more at once as recalls find nothing. All that wait share one search. Once
//! a search has gone on for a while, a slot that had nothing idle stops keeping. So it is not asked again before its next
//! grant, and the search ends.

use std::time::Duration;

use fleetcap_proto::{Moment, SlotName, SlotRef, bounds::MAX_RATE};

use super::{
    LedgerAccess,
    index::SlotIndex,
    scope::sources,
    slot::{PendingRecall, SlotState},
    tuning::{DEFAULT_ROUND_TRIP, FORGIVEN_RECALLS, LENDERS_WEIGHED, SILENCE},
};
use crate::ledger::Sums;

#[derive(Debug, Default)]
pub struct Search {
    /// Recalls that have found nothing of late.
    failures: u32,
    /// Of recalls: a moving mean, and a slowly fading longest.
    round_trips: Option<[Duration; 2]>,
}

impl Search {
    /// Says whether no idle permit is left that the callers could use.
    pub fn is_over(
        &mut self,
        now: Moment,
        name: &SlotName,
        callers: u64,
        index: &mut SlotIndex,
        access: &mut LedgerAccess,
    ) -> bool {
        // Permits can be free while callers wait, if they are too few for a cost.
        let gathered = if index.counts_cost { access.sums().free_for(name) } else { 0 };
        let callers = callers.saturating_sub(gathered.into()).max(1);
        loop {
            let loads = sources(name, index, access.sums()).map(|holders| holders.load);
            let (recalls, expected) =
                loads.fold((0, 0), |sum, load| (sum.0 + load.recalls, sum.1 + load.expected));
            let Some(lender) = likeliest_lender(now, name, index, access.sums()) else {
                return recalls == 0;
            };
            let lacking = (callers + u64::from(self.failures).pow(2)).saturating_sub(expected);
            if lacking == 0 {
                return false;
            }
            self.recall(
                now,
                lender.id,
                lacking.min(callers).min(MAX_RATE.into()) as u32,
                None,
                index,
                access,
            );
        }
    }

    /// Says how many permits to expect. One that is for `probe_for`'s tries does not end the lender's keeping.
    pub fn recall(
        &self,
        now: Moment,
        lender: SlotRef,
        lacking: u32,
        probe_for: Option<SlotRef>,
        index: &mut SlotIndex,
        access: &mut LedgerAccess,
    ) -> u32 {
        let expected = index.edit(lender, |slot| {
            let idle = slot.likely_idle(now).max(0.0) as u32;
            let expected = idle.clamp(1, lacking);
            let (due, last) =
                (now + self.answer_wait(), probe_for.is_none() && self.failures >= FORGIVEN_RECALLS);
            // Half of the rest too, so that the next few borrows need no recall.
            let permits = lacking + idle.saturating_sub(lacking) / 2;
            slot.send_recall(permits, PendingRecall { sent_at: now, expected, due, last, probe_for }, access);
            expected
        });
        expected.unwrap_or(0)
    }

    pub fn note_answer(&mut self, round_trip: Duration, found: bool) {
        self.failures = if found { self.failures / 2 } else { self.failures.saturating_add(1) };
        let round_trip = round_trip.min(SILENCE[1]);
        let [mean, longest] = self.round_trips.unwrap_or([round_trip, DEFAULT_ROUND_TRIP]);
        self.round_trips = Some([(7 * mean + round_trip) / 8, round_trip.max(longest - longest / 64)]);
    }

    /// Nobody waits, so the next search starts with one recall.
    pub fn rest(&mut self) {
        self.failures = 0;
    }

    pub fn round_trip(&self) -> Duration {
        self.round_trips.map_or(DEFAULT_ROUND_TRIP / 5, |[mean, _]| mean)
    }

    /// How long an answer is counted on before others are asked too.
    pub fn answer_wait(&self) -> Duration {
        (2 * self.round_trip()).min(SILENCE[0])
    }

    /// How long it is waited for at all.
    pub fn silence(&self) -> Duration {
        (4 * self.round_trips.map_or(DEFAULT_ROUND_TRIP, |[_, longest]| longest))
            .clamp(SILENCE[0], SILENCE[1])
    }
}

pub fn likeliest_lender<'a>(
    now: Moment,
    name: &SlotName,
    index: &'a SlotIndex,
    sums: &Sums,
) -> Option<&'a SlotState> {
    let weighed = sources(name, index, sums).flat_map(|holders| holders.lenders.iter().take(LENDERS_WEIGHED));
    let chance = |slot: &SlotState| slot.likely_idle(now) / slot.usage.spread();
    weighed.filter_map(|(_, id)| index.get(*id)).max_by(|a, b| chance(a).total_cmp(&chance(b)))
}
