//! A value that is read again from its files while the process runs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

const MAX_AGE: Duration = Duration::from_secs(1);

pub struct Reloading<T> {
    load: Box<dyn Fn() -> Result<T, String> + Send + Sync>,
    current: Mutex<Current<T>>,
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
        Ok(Arc::new(Self { load: Box::new(load), current: Mutex::new(current) }))
    }

    /// The last good value stays in force while the files are broken, or half replaced.
    pub fn get(&self) -> Arc<T> {
        let mut current = self.current.lock();
        if current.tried_at.elapsed() >= MAX_AGE {
            let problem = (self.load)().map(|value| current.value = Arc::new(value)).err();
            if let Some(cause) = problem.as_ref().filter(|_| problem != current.problem) {
                tracing::warn!(?cause, "cannot reload; carrying on with what was read before");
            }
            (current.tried_at, current.problem) = (Instant::now(), problem);
        }
        current.value.clone()
    }
}
