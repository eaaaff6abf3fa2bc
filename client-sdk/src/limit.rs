//! What a client keeps for one limit.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use fleetcap_agent::pool::{Gate, Pool, Standing};
use fleetcap_proto::{Moment, SlotName, bounds::MAX_CLASS_NAMES};

use crate::{
    Reason,
    metrics::Metrics,
    source::{SharedSource, Source},
};

pub struct Limit {
    /// For calls with no class and no key.
    pub source: SharedSource,
    /// It has no lease behind it, so there is nobody to borrow from, and classes and keys mean nothing.
    pub is_local: bool,
    classes: Mutex<BTreeMap<Arc<str>, SharedSource>>,
    /// A place in [`Reason::ALL`], which stands in for the pool's own reasons.
    forced_reason: AtomicUsize,
}

/// A pool with so many permits of its own.
pub fn local_pool(limit: &str, permits: u32) -> Arc<Pool> {
    let pool = Gate::new(limit, |_| true).pool(&SlotName::default());
    pool.gate().set_lost_at(Moment::NEVER);
    pool.gate().set_standing(Standing::Leased, Moment::NEVER);
    pool.keep_quiet(Moment::NEVER);
    pool.show_permits(permits);
    pool.allow(permits);
    pool
}

impl Limit {
    pub fn new(source: SharedSource, is_local: bool) -> Arc<Self> {
        Arc::new(Self {
            source,
            is_local,
            classes: Mutex::default(),
            forced_reason: AtomicUsize::new(usize::MAX),
        })
    }

    /// One that refuses every call, and counts that in the metrics of `like`.
    pub fn refusing(name: &str, reason: Reason, like: &Source) -> Arc<Self> {
        let limit = Self::new(
            SharedSource::single(Source { pool: local_pool(name, 0), local_cap: None, ..like.clone() }),
            true,
        );
        limit.force(Some(reason));
        limit
    }

    pub fn gate(&self) -> &Arc<Gate> {
        self.source.pool.gate()
    }

    /// Only for a local limit.
    pub fn force(&self, reason: Option<Reason>) {
        self.forced_reason.store(reason.map_or(usize::MAX, |reason| reason as usize), Relaxed);
        match reason {
            // Any standing that nobody waits out would do.
            Some(_) => self.gate().set_standing(Standing::ShuttingDown, Moment::ZERO),
            None => self.gate().set_standing(Standing::Leased, Moment::NEVER),
        }
    }

    pub fn forced_reason(&self) -> Option<Reason> {
        Reason::ALL.get(self.forced_reason.load(Relaxed)).copied()
    }

    /// `None` if the client has used too many class names on this limit.
    pub fn source_for(&self, name: &SlotName, metrics: &Metrics) -> Option<SharedSource> {
        let of_class =
            if name.class.is_empty() { self.source.clone() } else { self.class(&name.class, metrics)? };
        Some(match name.has_key() {
            true => SharedSource::single(Source { pool: self.gate().pool(name), ..(*of_class).clone() }),
            false => of_class,
        })
    }

    fn class(&self, class: &Arc<str>, metrics: &Metrics) -> Option<SharedSource> {
        let mut classes = self.classes.lock().unwrap_or_else(PoisonError::into_inner);
        if !classes.contains_key(class) && classes.len() < MAX_CLASS_NAMES {
            let pool = self.gate().pool(&SlotName { class: class.clone(), key: Arc::default() });
            // So that the class's first call finds a permit.
            pool.ring();
            let metrics = metrics.for_class(self.gate().limit(), class);
            classes.insert(
                class.clone(),
                SharedSource::new(&Source { pool, metrics, ..(*self.source).clone() }),
            );
        }
        classes.get(class).cloned()
    }
}
