//! When a rate that is used up should have room again. It only informs refusals.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fleetcap_proto::{Moment, SlotName, SlotRef, v1::Cap};

/// For a permit that has cooled to reach the leader.
const RETURN_TIME: Duration = Duration::from_millis(10);
/// Bounds the work for one refusal.
const MAX_BATCHES_WEIGHED: usize = 256;

#[derive(Default)]
pub struct Forecast {
    /// When each of a holder's batches has cooled.
    dues: BTreeMap<Holder, Vec<Moment>>,
    /// With each batch's permits.
    by_sum: BTreeMap<(Sum, Moment, Holder), u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    /// An entry that closed a lease, and a batch in it.
    Closed(u64, usize),
    Slot(SlotRef),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Sum {
    Limit,
    Class(Arc<str>),
    Key(Arc<str>),
}

impl Forecast {
    /// Each batch is some of its spent permits, and when they have cooled. The first is enough if calls take one each.
    pub fn set(&mut self, holder: Holder, name: &SlotName, batches: &[(Moment, u32)]) {
        let before = match batches {
            [] => self.dues.remove(&holder),
            _ => self.dues.insert(holder, batches.iter().map(|(due, _)| *due).collect()),
        };
        if before.is_none() && batches.is_empty() {
            return;
        }
        let class = (!name.class.is_empty()).then(|| Sum::Class(name.class.clone()));
        let key = name.has_key().then(|| Sum::Key(name.key.clone()));
        for sum in [Sum::Limit].into_iter().chain(class).chain(key) {
            before.iter().flatten().for_each(|due| _ = self.by_sum.remove(&(sum.clone(), *due, holder)));
            for (due, permits) in batches {
                let all = self.by_sum.entry((sum.clone(), *due, holder)).or_default();
                *all = all.saturating_add(*permits);
            }
        }
    }

    /// How soon so many permits have cooled. `None` if too few are known of: they were then spent a moment ago, or their
    /// pods are silent.
    pub fn room_in(&self, now: Moment, name: &SlotName, met: Cap, mut lacking: u32) -> Option<Duration> {
        let sum = match met {
            Cap::Key => Sum::Key(name.key.clone()),
            Cap::Class => Sum::Class(name.class.clone()),
            Cap::Limit | Cap::Pod | Cap::Unspecified => Sum::Limit,
        };
        let from_first = self.by_sum.range((sum.clone(), Moment::ZERO, Holder::Closed(0, 0))..);
        let mut batches = from_first.take_while(|((its, ..), _)| *its == sum).take(MAX_BATCHES_WEIGHED);
        let ((_, due, _), _) = batches.find(|(_, permits)| {
            lacking = lacking.saturating_sub(**permits);
            lacking == 0
        })?;
        Some(due.since(now) + RETURN_TIME)
    }
}
