//! Calls that would give their permit up if another pod wanted it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Listeners {
    count: AtomicU32,
    wanted: Notify,
}

/// Counts one listener for as long as it lives.
struct Listening<'a>(&'a Listeners);

impl Listeners {
    pub fn count(&self) -> u32 {
        self.count.load(Relaxed)
    }

    /// Tells up to so many, those that have listened longest first.
    pub fn tell(&self, permits: u32) {
        (0..permits.min(self.count())).for_each(|_| self.wanted.notify_one());
    }

    /// If it is cancelled just as it is told, the next listener is told instead.
    pub async fn until_wanted(&self) {
        self.count.fetch_add(1, Relaxed);
        let _listening = Listening(self);
        self.wanted.notified().await;
    }
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Relaxed);
    }
}
