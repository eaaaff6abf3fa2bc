//! One rate's spent permits whose leases are closed, until they have cooled.

use std::{collections::BTreeMap, time::Duration};

use fleetcap_proto::{LeaseId, Moment, SlotName};

use super::forecast::{Forecast, Holder};
use crate::{
    ledger::{Ledger, Unleased},
    state::{Limit, UNCAPPED},
};

/// An entry that recorded spent permits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Closing {
    pub index: u64,
    /// When this node applied it.
    pub at: Moment,
}

#[derive(Default)]
pub struct ClosedLeases {
    /// By when each has cooled, and then by its entry and its place in that.
    batches: BTreeMap<(Moment, Closing, usize), Unleased>,
    /// How many each entry has left.
    left: BTreeMap<u64, usize>,
    /// The entries that have none, until the log is asked to forget them.
    cooled: Vec<u64>,
    /// The most that any cools for.
    longest: Duration,
    restore_ends: Option<Moment>,
}

impl ClosedLeases {
    /// `lease` is the one that the entry closed, if the ledger still has that.
    pub fn add(
        &mut self,
        closing: Closing,
        lease: Option<LeaseId>,
        limit: &Limit,
        ledger: &mut Ledger,
        forecast: &mut Forecast,
    ) {
        let Some(spent) = limit.spent.get(&closing.index) else { return };
        let holders = lease.into_iter().flat_map(|id| ledger.slots_of(id)).filter(|it| ledger.count(*it) > 0);
        let slots: BTreeMap<_, _> =
            holders.filter_map(|slot| Some((ledger.name(slot)?.clone(), slot))).collect();
        // The agent may since have returned the first to cool, so what its slots still have goes to the last.
        for (place, batch) in spent.iter().enumerate().rev() {
            let slot = slots.get(&batch.name);
            let unheard = if lease.is_some() && slot.is_none() { 0 } else { batch.permits };
            let kept = slot.and_then(|slot| ledger.keep_spent(*slot, batch.permits));
            let permits = kept.unwrap_or_else(|| ledger.inherit_spent(batch.name.clone(), unheard));
            self.insert((closing.at + batch.left.min(limit.cooling()), closing, place), permits, forecast);
        }
        self.left.insert(closing.index, spent.len());
        self.longest = self.longest.max(limit.cooling());
    }

    /// The window in force may have become shorter.
    pub fn follow_window(&mut self, cooling: Duration, forecast: &mut Forecast) {
        if cooling < std::mem::replace(&mut self.longest, cooling) {
            for ((due, closing, place), permits) in std::mem::take(&mut self.batches) {
                self.insert((due.min(closing.at + cooling), closing, place), permits, forecast);
            }
        }
    }

    /// Frees what has cooled, and gives the names of those permits.
    pub fn free(&mut self, now: Moment, ledger: &mut Ledger, forecast: &mut Forecast) -> Vec<SlotName> {
        self.restore_ends.take_if(|ends| now >= *ends);
        let mut names = Vec::new();
        while let Some(first) = self.batches.first_entry().filter(|first| now >= first.key().0) {
            let ((_, Closing { index, .. }, place), permits) = first.remove_entry();
            forecast.set(Holder::Closed(index, place), &permits.name, &[]);
            names.push(permits.name.clone());
            ledger.free_spent(permits);
            match self.left.remove(&index) {
                Some(left @ 2..) => _ = self.left.insert(index, left - 1),
                _ => self.cooled.push(index),
            }
        }
        names
    }

    /// The entries that the log can now forget.
    pub fn take_cooled(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.cooled)
    }

    pub fn next_timeout(&self) -> Moment {
        self.batches.keys().next().map_or(Moment::NEVER, |(due, ..)| *due)
    }

    /// Until when a restored rate grants nothing.
    pub fn restore_ends(&self) -> Option<Moment> {
        self.restore_ends
    }

    /// Those that are known to have been spent.
    pub fn batches(&self) -> impl Iterator<Item = (&SlotName, u32)> {
        self.batches
            .values()
            .map(|batch| (&batch.name, batch.permits()))
            .filter(|(_, permits)| *permits != UNCAPPED)
    }

    fn insert(
        &mut self,
        (due, closing, place): (Moment, Closing, usize),
        permits: Unleased,
        forecast: &mut Forecast,
    ) {
        forecast.set(
            Holder::Closed(closing.index, place),
            &permits.name,
            (permits.permits() > 0).then_some((due, permits.permits())).as_slice(),
        );
        self.restore_ends = (permits.permits() == UNCAPPED).then_some(due).or(self.restore_ends);
        self.batches.insert((due, closing, place), permits);
    }
}
