//! The simulator's own reckoning, from the messages alone, of when a pod has no reason to use its outage cap.

use std::time::Duration;

use fleetcap_proto::{Moment, v1::LeaseTerms};

use super::pod::CANCEL_LINGER;

/// A stretch in which the pod's lease was certainly valid, and its last outage over.
#[derive(Default)]
pub struct Cover {
    since: Moment,
    until: Moment,
}

impl Cover {
    pub fn renew(&mut self, now: Moment, asked_at: Moment, terms: &LeaseTerms) {
        if now >= self.until {
            self.since = Moment::NEVER;
        }
        if !terms.has_unheard {
            self.since = self.since.min(now);
        }
        self.until =
            asked_at + Duration::from_millis(terms.lease_ttl_ms.into()).mul_f64(0.98) - CANCEL_LINGER;
    }

    pub fn is_valid(&self, now: Moment) -> bool {
        now < self.until
    }

    /// Whether a call that began then, and is still running, must have a permit.
    pub fn spans(&self, began: Moment, now: Moment) -> bool {
        self.since < began && now < self.until
    }
}
