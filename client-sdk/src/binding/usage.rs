//! How one bulkhead's permits are being used in this pod.

use fleetcap_agent::admission::Source;

use crate::Bulkhead;

/// For the bulkhead's class and key.
#[derive(Default)]
pub struct Usage {
    pub idle_permits: u32,
    pub running_calls: u32,
    pub waiting_calls: u32,
}

impl Usage {
    pub fn of(bulkhead: &Bulkhead) -> Self {
        let (semaphore, running_calls) = match &bulkhead.state().source {
            Source::Leased { pool, .. } => (&pool.semaphore, pool.running()),
            Source::Local(cap) => (&cap.semaphore, cap.semaphore.in_flight()),
            Source::Invalid(_) => return Self::default(),
        };
        Self { idle_permits: semaphore.idle(), running_calls, waiting_calls: semaphore.waiting().all() }
    }
}
