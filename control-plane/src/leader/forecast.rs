//! When a rate that is used up should have room again. It only informs refusals.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{Moment, SlotName, SlotRef, v1::Cap};

/// For a permit that has cooled to reach the leader.
const RETURN_TIME: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Forecast {
    first_due: BTreeMap<Holder, Moment>,
    by_sum: BTreeSet<(Sum, Moment, Holder)>,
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
    /// `due` is when the first of its spent permits has cooled.
    pub fn set(&mut self, holder: Holder, name: &SlotName, due: Option<Moment>) {
        let before = match due {
            Some(due) => self.first_due.insert(holder, due),
            None => self.first_due.remove(&holder),
        };
        if before != due {
            let class = (!name.class.is_empty()).then(|| Sum::Class(name.class.clone()));
            let key = name.has_key().then(|| Sum::Key(name.key.clone()));
            for sum in [Sum::Limit].into_iter().chain(class).chain(key) {
                before.inspect(|before| _ = self.by_sum.remove(&(sum.clone(), *before, holder)));
                self.by_sum.extend(due.map(|due| (sum, due, holder)));
            }
        }
    }

    /// `None` if no pod has said. Its permits were then spent a moment ago, or it is silent.
    pub fn room_in(&self, now: Moment, name: &SlotName, met: Cap) -> Option<Duration> {
        let sum = match met {
            Cap::Key => Sum::Key(name.key.clone()),
            Cap::Class => Sum::Class(name.class.clone()),
            Cap::Limit | Cap::Pod | Cap::Unspecified => Sum::Limit,
        };
        let first = self.by_sum.range((sum.clone(), Moment::ZERO, Holder::Closed(0, 0))..).next();
        first.filter(|(its, ..)| *its == sum).map(|(_, due, _)| due.since(now) + RETURN_TIME)
    }
}
