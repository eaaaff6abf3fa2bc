//! What a client keeps for one limit.

use std::{collections::BTreeMap, sync::Arc};

use fleetcap_agent::{
    admission::Source,
    lock::Mutex,
    pool::{LeaseStatus, PoolGroup},
};
use fleetcap_proto::{SlotName, bounds::MAX_CLASS_NAMES};

use crate::{
    handle::{HandleState, SharedState},
    metrics::{LeaseReading, LimitReading, Metrics},
};

pub struct Limit {
    /// For calls with no class and no key.
    pub state: SharedState,
    /// Those that have metrics of their own.
    classes: Mutex<BTreeMap<Arc<str>, SharedState>>,
}

impl Limit {
    pub fn new(state: SharedState) -> Arc<Self> {
        Arc::new(Self { state, classes: Mutex::default() })
    }

    /// `group` is this limit's.
    pub fn state_for(&self, group: &Arc<PoolGroup>, name: &SlotName, metrics: &Metrics) -> SharedState {
        let of_class =
            if name.class.is_empty() { Some(self.state.clone()) } else { self.class(group, name, metrics) };
        match of_class {
            Some(of_class) if !name.has_key() => of_class,
            _ => SharedState::single(of_class.as_ref().unwrap_or(&self.state).with_pool(group.pool(name))),
        }
    }

    pub fn is_starting(&self) -> bool {
        let is_starting = |group: &Arc<PoolGroup>| group.guard.status() == LeaseStatus::Starting;
        self.state.source.pool().is_some_and(|pool| {
            is_starting(&pool.group) || pool.group.linked_groups().iter().any(is_starting)
        })
    }

    /// Each with the classes that it defines.
    pub fn links(&self) -> Vec<(Arc<PoolGroup>, Vec<String>)> {
        let links = self.state.source.pool().and_then(|pool| pool.group.links());
        let all = links.iter().flat_map(|links| &links.limits);
        all.filter_map(|link| Some((link.group.clone()?, link.classes.clone()))).collect()
    }

    /// Whether calls are running, or are still in a rate's window.
    pub fn has_calls(&self) -> bool {
        self.state
            .source
            .pool()
            .is_some_and(|pool| pool.group.pools().iter().any(|it| it.running() + it.in_use() > 0))
    }

    pub fn reading(&self) -> LimitReading<'_> {
        let mut by_class = match &self.state.source {
            Source::Leased { pool, .. } => pool.group.totals(|class| self.has_label(class)),
            Source::Local(cap) => [(Arc::default(), cap.totals())].into(),
            Source::Invalid(_) => BTreeMap::new(),
        };
        let local_cap = self.state.source.local_cap().map(|cap| {
            by_class.entry(Arc::default()).or_default().add_waiters(cap.semaphore.waiting());
            cap.semaphore.allowed()
        });
        let lease = self.state.source.pool().map(|pool| LeaseReading::of(&pool.group));
        LimitReading { name: &self.state.limit, local_cap, lease, by_class }
    }

    /// By class: the permits that have been held since before this was last called, and were not counted then.
    pub fn count_long_holds(&self) -> BTreeMap<Arc<str>, u64> {
        let mut by_class = BTreeMap::<_, u64>::new();
        let mut add = |class, permits| *by_class.entry(class).or_default() += u64::from(permits);
        match &self.state.source {
            // A rate's permits come back by themselves.
            Source::Leased { pool, .. } if pool.group.guard.is_rate() => {}
            Source::Leased { pool, .. } => {
                for pool in pool.group.pools() {
                    let class = Some(pool.name.class.clone()).filter(|class| self.has_label(class));
                    add(class.unwrap_or_default(), pool.semaphore.count_long_holds());
                }
            }
            Source::Local(cap) => add(Arc::default(), cap.semaphore.count_long_holds()),
            Source::Invalid(_) => {}
        }
        by_class
    }

    fn has_label(&self, class: &str) -> bool {
        self.classes.lock().contains_key(class)
    }

    /// `None` if it has no metrics of its own, and nothing is kept for it. Class names may come from callers, so past
    /// the first few a name must have been given a permit.
    fn class(&self, group: &Arc<PoolGroup>, name: &SlotName, metrics: &Metrics) -> Option<SharedState> {
        let (mut classes, class) = (self.classes.lock(), &name.class);
        if classes.contains_key(class) {
            return classes.get(class).cloned();
        }
        let asked = group.pool(name);
        let is_real = asked.admitted() > 0 && !group.observing.is_on();
        if classes.len() >= if is_real { 2 * MAX_CLASS_NAMES } else { MAX_CLASS_NAMES } {
            return None;
        }
        let pool = group.pool(&SlotName { class: class.clone(), key: Arc::default() });
        // So that the class's first call finds a permit.
        pool.notify();
        let state =
            HandleState { metrics: metrics.for_class(&group.limit, class), ..self.state.with_pool(pool) };
        Some(classes.entry(class.clone()).or_insert(SharedState::new(&state)).clone())
    }
}

/// For a limit that the application has no handle on.
pub fn reading_of_link<'a>(group: &'a PoolGroup, classes: &[String]) -> LimitReading<'a> {
    LimitReading {
        name: &group.limit,
        local_cap: group.local_cap().map(|cap| cap.semaphore.allowed()),
        lease: Some(LeaseReading::of(group)),
        by_class: group.totals(|class| classes.iter().any(|its| its == class)),
    }
}
