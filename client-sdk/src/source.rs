//! What all of a client's bulkheads and permits for one class and key of one limit share.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use fleetcap_agent::pool::Pool;

use crate::{metrics::ClassMetrics, timers::Timers};

const COPIES: usize = 16;

/// Aligned so that each copy's reference count has a cache line to itself.
#[derive(Clone)]
#[repr(align(64))]
pub struct Source {
    pub pool: Arc<Pool>,
    pub local_cap: Option<Arc<Pool>>,
    pub metrics: Arc<ClassMetrics>,
    pub timers: Timers,
}

/// Copies of one source. Each permit holds a reference, and a count that all threads shared would cost more than
/// the pool's own word does. Their number is a power of two.
#[derive(Clone)]
pub struct SharedSource(Arc<[Arc<Source>]>);

impl SharedSource {
    pub fn new(source: &Source) -> Self {
        Self((0..COPIES).map(|_| Arc::new(source.clone())).collect())
    }

    /// For a handle that may serve only one call.
    pub fn single(source: Source) -> Self {
        Self([Arc::new(source)].into())
    }

    #[inline]
    pub fn for_this_thread(&self) -> &Arc<Source> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static COPY: usize = THREADS.fetch_add(1, Relaxed));
        // A thread that is being torn down has none.
        &self.0[COPY.try_with(|copy| *copy).unwrap_or(0) & (self.0.len() - 1)]
    }
}

impl Deref for SharedSource {
    type Target = Source;

    #[inline]
    fn deref(&self) -> &Source {
        &self.0[0]
    }
}
