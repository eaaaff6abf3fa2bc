//! The right to have one call in flight.

use std::{fmt, sync::Arc};

use fleetcap_agent::{
    clock::SystemClock,
    pool::{Gate, Generation, Pool, Ticket},
};

use crate::source::Source;

/// The right to have one call in flight. Dropping it gives it back.
///
/// Keep it until the call is over, and end the call when [`lost`](Self::lost) completes: the cap rests on both.
/// [`Bulkhead::run`](crate::Bulkhead::run) does that for you.
#[must_use = "the permit is given back when it is dropped"]
pub struct Permit {
    pub(crate) source: Arc<Source>,
    ticket: Ticket,
    /// Dropped after the permit is released, so that whoever gets it next finds that permit idle.
    pub(crate) seat: Option<Seat>,
}

/// A place under a local cap.
pub(crate) struct Seat {
    pub pool: Arc<Pool>,
    pub ticket: Ticket,
}

/// Tells when a permit is lost, without holding it.
pub(crate) struct LossSignal(Arc<Gate>, Generation);

impl Permit {
    #[inline]
    pub(crate) fn new(source: Arc<Source>, ticket: Ticket) -> Self {
        Self { source, ticket, seat: None }
    }

    pub(crate) fn loss_signal(&self) -> LossSignal {
        LossSignal(self.source.pool.gate().clone(), self.ticket.generation())
    }

    /// Whether the call must end now, because its permit is about to go to another pod.
    pub fn is_lost(&self) -> bool {
        self.source.pool.is_lost(&self.ticket, &SystemClock)
    }

    /// Completes when the permit [is lost](Self::is_lost). Cancelling it has no effect.
    pub async fn lost(&self) {
        self.loss_signal().lost().await;
    }
}

impl LossSignal {
    pub fn is_lost(&self) -> bool {
        self.0.is_lost(self.1, &SystemClock)
    }

    pub async fn lost(&self) {
        loop {
            let changed = self.0.changed();
            if self.is_lost() {
                return;
            }
            changed.await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.pool.release(&self.ticket, &SystemClock);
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
        f.debug_struct("Permit").field("limit", self.source.pool.gate().limit()).finish_non_exhaustive()
    }
}
