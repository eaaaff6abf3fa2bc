//! The limits that have permits out, a change under way or pushback in force, and which of them must be acted on.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_proto::{LimitName, Moment, v1::Paused};

use super::LimitState;
use crate::{
    allocator::Order,
    state::{Limit, State},
};

#[derive(Default)]
pub struct Limits {
    by_name: BTreeMap<LimitName, Entry>,
    wakeups: BTreeSet<(Moment, LimitName)>,
    /// Those that have been edited, or whose time has come, since they last acted.
    pending: BTreeSet<LimitName>,
}

#[derive(Default)]
struct Entry {
    limit: LimitState,
    wake_at: Moment,
}

/// What a limit wants done.
pub struct Decisions {
    pub limit: LimitName,
    pub orders: Vec<Order>,
    /// For every pod, before the orders.
    pub paused: Option<Paused>,
    /// The version that the fleet has just come to obey.
    pub obeyed_version: Option<u64>,
    /// The entries whose spent permits have all cooled.
    pub cooled: Vec<u64>,
}

impl Limits {
    pub fn get(&self, name: &LimitName) -> Option<&LimitState> {
        self.by_name.get(name).map(|entry| &entry.limit)
    }

    pub(super) fn names(&self) -> Vec<LimitName> {
        self.by_name.keys().cloned().collect()
    }

    /// The only way to change a limit, so none can be changed and then not acted on.
    pub(super) fn edit(&mut self, name: &LimitName) -> &mut LimitState {
        self.pending.insert(name.clone());
        &mut self.by_name.entry(name.clone()).or_default().limit
    }

    pub(super) fn wake(&mut self, now: Moment) {
        self.pending
            .extend(self.wakeups.iter().take_while(|(at, _)| *at <= now).map(|(_, name)| name.clone()));
    }

    pub(super) fn next_timeout(&self) -> Moment {
        self.wakeups.first().map_or(Moment::NEVER, |(at, _)| *at)
    }

    /// Lets one pending limit act. `None` when there are no more.
    pub(super) fn act(&mut self, now: Moment, state: &State) -> Option<Decisions> {
        let name = self.pending.pop_first()?;
        let entry = self.by_name.get_mut(&name).expect("a limit is removed only here");
        let is_remembered = entry.limit.reactions().is_in_force();
        let is_needed = |record: &&Limit| !record.is_at_rest() || (is_remembered && !record.deleted);
        let Some(record) = state.limits.get(&name).filter(is_needed) else {
            self.wakeups.remove(&(entry.wake_at, name.clone()));
            self.by_name.remove(&name);
            let (orders, paused, obeyed_version, cooled) = Default::default();
            return Some(Decisions { limit: name, orders, paused, obeyed_version, cooled });
        };
        let (orders, paused) = entry.limit.act(now, record);
        if record.is_at_rest() && !entry.limit.reactions().is_in_force() {
            self.pending.insert(name.clone());
        }
        // Until then, pods may be acting on the settings of the cluster that the backup came from.
        let obeyed_version = state.restore_wait().is_none().then(|| entry.limit.newly_obeyed(now)).flatten();
        let (cooled, wake_at) = (entry.limit.take_cooled(), entry.limit.next_timeout());
        if wake_at != entry.wake_at {
            self.wakeups.remove(&(std::mem::replace(&mut entry.wake_at, wake_at), name.clone()));
            self.wakeups.insert((wake_at, name.clone()));
        }
        Some(Decisions { limit: name, orders, paused, obeyed_version, cooled })
    }
}
