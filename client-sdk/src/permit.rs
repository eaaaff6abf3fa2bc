//! The right to have one call in flight.

use std::{fmt, sync::Arc};

use fleetcap_agent::{clock::SystemClock, pool::Ticket};

use crate::source::Source;

/// The right to have one call in flight. Dropping it gives it back.
///
/// Keep it until the call is over, and end the call when [`lost`](Self::lost) completes: the cap rests on both.
/// [`Bulkhead::run`](crate::Bulkhead::run) does that for you.
#[must_use = "the permit is given back when it is dropped"]
pub struct Permit {
    source: Arc<Source>,
    ticket: Ticket,
}

impl Permit {
    #[inline]
    pub(crate) fn new(source: Arc<Source>, ticket: Ticket) -> Self {
        Self { source, ticket }
    }

    /// Whether the call must end now, because its permit is about to go to another pod.
    pub fn is_lost(&self) -> bool {
        self.source.pool.is_lost(&self.ticket, &SystemClock)
    }

    /// Completes when the permit [is lost](Self::is_lost). Cancelling it has no effect.
    pub async fn lost(&self) {
        loop {
            let changed = self.source.pool.changed();
            if self.is_lost() {
                return;
            }
            changed.await;
        }
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if let Some(held) = self.source.pool.release(&self.ticket, &SystemClock) {
            self.source.metrics.hold.observe(held.as_secs_f64());
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("limit", &self.source.limit).finish_non_exhaustive()
    }
}
