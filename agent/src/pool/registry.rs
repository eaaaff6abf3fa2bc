//! Finds a limit's pools by name. A pool that nobody holds any more leaves nothing behind but its counts.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, atomic::Ordering::Relaxed},
};

use fleetcap_proto::{Moment, SlotName};

use super::{Gate, Pool};

#[derive(Default)]
pub struct Registry(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    pools: BTreeMap<SlotName, Weak<Pool>>,
    /// What the pools that are gone had counted, by class.
    retired: BTreeMap<Arc<str>, Totals>,
}

/// The sums over one class's pools.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub permits: u64,
    pub running: u64,
    pub waiting: u64,
    pub waiting_since: Option<Moment>,
    pub admitted: u64,
    pub would_refuse: u64,
}

impl Registry {
    /// No pool may be dropped while this is held.
    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Gate {
    /// Everyone who asks for one name gets the same pool, for as long as any of them keeps it.
    pub fn pool(self: &Arc<Self>, name: &SlotName) -> Arc<Pool> {
        let mut entries = self.registry.lock();
        entries.pools.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let pool = Pool::new(self.clone(), name.clone());
            entries.pools.insert(name.clone(), Arc::downgrade(&pool));
            pool
        })
    }

    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.registry.lock().pools.values().filter_map(Weak::upgrade).collect()
    }

    /// By class. A pool that is just being dropped is missed, but none is counted twice.
    pub fn totals(&self) -> BTreeMap<Arc<str>, Totals> {
        let entries = self.registry.lock();
        let pools: Vec<_> = entries.pools.values().filter_map(Weak::upgrade).collect();
        let mut by_class = entries.retired.clone();
        drop(entries);
        for pool in pools {
            let totals = by_class.entry(pool.name.class.clone()).or_default();
            totals.permits += u64::from(pool.permits());
            totals.running += u64::from(pool.running());
            totals.add_waiters(&pool);
            totals.add_counts(&pool);
        }
        by_class
    }
}

impl Totals {
    pub fn add_waiters(&mut self, pool: &Pool) {
        let waiting = pool.waiting();
        self.waiting += u64::from(waiting.callers);
        self.waiting_since = self.waiting_since.into_iter().chain(waiting.since).min();
    }

    fn add_counts(&mut self, pool: &Pool) {
        self.admitted += pool.admitted();
        self.would_refuse += pool.would_refuse.load(Relaxed);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut entries = self.gate.registry.lock();
        // A new pool may already have taken the name.
        if entries.pools.get(&self.name).is_some_and(|entry| entry.ptr_eq(&self.this)) {
            entries.pools.remove(&self.name);
        }
        entries.retired.entry(self.name.class.clone()).or_default().add_counts(self);
    }
}
