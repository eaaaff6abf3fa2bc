//! What all of a client's bulkheads and permits for one limit share.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use fleetcap_agent::pool::Pool;

use crate::metrics::LimitMetrics;

const COPIES: usize = 16;

/// Aligned so that each copy's reference count has a cache line to itself.
#[derive(Clone)]
#[repr(align(64))]
pub struct Source {
    pub limit: Arc<str>,
    pub pool: Arc<Pool>,
    pub metrics: LimitMetrics,
}

/// Copies of one source. Each permit holds a reference, and a count that all threads shared would cost more than
/// the pool's own word does.
#[derive(Clone)]
pub struct SharedSource(Arc<[Arc<Source>; COPIES]>);

impl SharedSource {
    pub fn new(source: &Source) -> Self {
        Self(Arc::new(std::array::from_fn(|_| Arc::new(source.clone()))))
    }

    #[inline]
    pub fn for_this_thread(&self) -> Arc<Source> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static COPY: usize = THREADS.fetch_add(1, Relaxed));
        self.0[COPY.with(|copy| *copy) % COPIES].clone()
    }
}

impl Deref for SharedSource {
    type Target = Source;

    #[inline]
    fn deref(&self) -> &Source {
        &self.0[0]
    }
}
