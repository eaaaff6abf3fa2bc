//! What all of a client's bulkheads and permits for one class and key of one limit share.

use std::{
    cell::Cell,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use fleetcap_agent::{
    admission::Source,
    clock::{Clock, SystemClock},
    pool::{Mishap, Pool},
};
use fleetcap_fork::Process;
use fleetcap_proto::Moment;

use crate::{metrics::ClassMetrics, timers::Timers};

const COPIES: usize = 16;

thread_local! {
    /// The reference that this thread's last permit had. Passing it on to the next saves two atomic operations.
    static LEFT_OVER: LeftOver = const { LeftOver(Cell::new(None)) };
}

struct LeftOver(Cell<Option<Arc<HandleState>>>);

impl Drop for LeftOver {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(let_go);
    }
}

/// Aligned so that each copy's reference count has a cache line to itself.
#[derive(Clone)]
#[repr(align(64))]
pub struct HandleState {
    /// The same in each copy of a [`SharedState`], and in no other state.
    pub family: u64,
    /// A forked child must leave the rest alone.
    pub process: Process,
    pub limit: Arc<str>,
    pub source: Source,
    pub metrics: Arc<ClassMetrics>,
    pub timers: Timers,
}

/// Copies of one state. Each permit holds a reference, and a count that all threads shared would cost more than
/// the pool's own word does. Their number is a power of two.
#[derive(Clone)]
pub struct SharedState {
    family: u64,
    copies: Arc<[Arc<HandleState>]>,
}

impl HandleState {
    /// Empty unless the handle has a class on a leased limit.
    pub fn class(&self) -> &str {
        self.source.pool().map_or("", |pool| &pool.name.class)
    }

    /// For a call that began then, and still has its permit.
    pub fn record(&self, began: Moment, mishap: Mishap) {
        self.metrics.count(mishap);
        self.source.record(SystemClock.now(), began, mishap);
    }

    /// The same limit and metrics, with other permits.
    pub fn with_source(&self, source: Source) -> Self {
        Self { source, ..self.clone() }
    }

    /// The same limit, metrics and local cap, with another pool.
    pub fn with_pool(&self, pool: Arc<Pool>) -> Self {
        let local_cap =
            if let Source::Leased { local_cap, .. } = &self.source { local_cap.clone() } else { None };
        self.with_source(Source::Leased { pool, local_cap })
    }
}

impl SharedState {
    pub fn new(state: &HandleState) -> Self {
        let family = new_family();
        Self {
            family,
            copies: (0..COPIES).map(|_| Arc::new(HandleState { family, ..state.clone() })).collect(),
        }
    }

    /// For a handle that may serve only one call.
    pub fn single(state: HandleState) -> Self {
        let family = new_family();
        Self { family, copies: [Arc::new(HandleState { family, ..state })].into() }
    }

    /// A reference for a permit to hold, and to [`pass_on`] when it is dropped.
    #[inline(always)]
    pub fn for_permit(&self) -> Arc<HandleState> {
        match LEFT_OVER.try_with(|left_over| left_over.0.take()).unwrap_or(None) {
            Some(state) if state.family == self.family => state,
            other => self.for_this_thread(other),
        }
    }

    #[inline(never)]
    fn for_this_thread(&self, of_another_handle: Option<Arc<HandleState>>) -> Arc<HandleState> {
        of_another_handle.into_iter().for_each(let_go);
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static COPY: usize = THREADS.fetch_add(1, Relaxed));
        // A thread that is being torn down has none.
        self.copies[COPY.try_with(|copy| *copy).unwrap_or(0) & (self.copies.len() - 1)].clone()
    }
}

fn new_family() -> u64 {
    static FAMILIES: AtomicU64 = AtomicU64::new(0);
    FAMILIES.fetch_add(1, Relaxed)
}

#[inline]
pub fn pass_on(state: Arc<HandleState>) {
    let _ = LEFT_OVER.try_with(|left_over| left_over.0.replace(Some(state)).map(let_go));
}

/// Dropping a parent's pool would take one of the parent's locks.
fn let_go(state: Arc<HandleState>) {
    if !state.process.is_current() {
        std::mem::forget(state);
    }
}

impl Deref for SharedState {
    type Target = HandleState;

    #[inline]
    fn deref(&self) -> &HandleState {
        &self.copies[0]
    }
}
