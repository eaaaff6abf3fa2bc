//! A value that is read again from its files while the process runs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;

const MAX_AGE: Duration = Duration::from_secs(1);

pub struct Reloading<T> {
    load: Box<dyn Fn() -> Result<T, String> + Send + Sync>,
    /// It has no lock, so that a forked child can use it.
    current: ArcSwap<Current<T>>,
}

struct Current<T> {
    value: Arc<T>,
    tried_at: Instant,
    /// What the last try said, so that it is logged once.
    problem: Option<String>,
}

impl<T> Reloading<T> {
    pub fn new(load: impl Fn() -> Result<T, String> + Send + Sync + 'static) -> Result<Arc<Self>, String> {
        let current = Current { value: Arc::new(load()?), tried_at: Instant::now(), problem: None };
        Ok(Arc::new(Self { load: Box::new(load), current: ArcSwap::from_pointee(current) }))
    }

    /// The last good value stays in force while the files are broken, or half replaced.
    pub fn get(&self) -> Arc<T> {
        let current = self.current.load();
        if current.tried_at.elapsed() < MAX_AGE {
            return current.value.clone();
        }
        let (value, problem) = match (self.load)() {
            Ok(value) => (Arc::new(value), None),
            Err(problem) => (current.value.clone(), Some(problem)),
        };
        let next = Current { value: value.clone(), tried_at: Instant::now(), problem: problem.clone() };
        let before = self.current.swap(Arc::new(next));
        if let Some(cause) = problem.as_ref().filter(|_| problem != before.problem) {
            tracing::warn!(?cause, "cannot reload; carrying on with what was read before");
        }
        value
    }
}
