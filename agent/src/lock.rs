//! The lock that agents and the SDK use.

use std::sync::{self, MutexGuard, PoisonError};

/// The standard one, without poisoning.
///
/// parking_lot's locks share one table of waiting threads. A fork can leave that locked, and so block a child on a lock
/// that the child itself has made.
#[derive(Default)]
pub struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
