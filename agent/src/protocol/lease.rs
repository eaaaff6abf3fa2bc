//! One lease as its agent sees it: deadlines and terms (R5).

use std::time::Duration;

use fleetcap_proto::{LeaseId, Moment, v1::LeaseTerms};

use crate::pool::PoolGroup;

pub struct Lease {
    pub id: LeaseId,
    pub terms: LeaseTerms,
    pub admit_until: Moment,
    /// `NEVER` once running calls have been told.
    lose_at: Moment,
    pub obeyed_version: u64,
    /// Calls that began under a longer `lease_ttl + grace` than the present one may be running. They are marked.
    pub has_marked_calls: bool,
    /// From then on it admits nothing, whatever the leader says.
    pub closing: bool,
    /// What the present stream has been told.
    pub close_sent: bool,
    pub leaving_sent: bool,
}

impl Lease {
    pub fn new(id: LeaseId) -> Self {
        Self {
            id,
            terms: LeaseTerms::default(),
            admit_until: Moment::ZERO,
            lose_at: Moment::NEVER,
            obeyed_version: 0,
            has_marked_calls: false,
            closing: false,
            close_sent: false,
            leaving_sent: false,
        }
    }

    /// R5: time runs from when the request was sent, since the answer may have been delayed for any time.
    pub fn renew(&mut self, sent_at: Moment, terms: LeaseTerms, cancel_linger: Duration, group: &PoolGroup) {
        let lifetime = |terms: &LeaseTerms| u64::from(terms.lease_ttl_ms) + u64::from(terms.grace_ms);
        let is_shorter = lifetime(&terms) < lifetime(&self.terms);
        self.terms = terms;
        let terms = &self.terms;
        let deadline = sent_at + self.ttl();
        // Calls are cancelled early enough for their permits to linger, but a lease is never given up to that.
        let lead = cancel_linger.min(self.ttl() / 4);
        let lose_at = match terms.window() {
            Some(_) => Moment::NEVER,
            None => deadline + Duration::from_millis(terms.grace_ms.into()) - lead,
        };
        (self.admit_until, self.lose_at) = if self.outlasts_outages() {
            (Moment::NEVER, Moment::NEVER)
        } else {
            (deadline.min(lose_at), lose_at)
        };
        group.set_window(terms.window());
        group.guard.set_valid_until(deadline.min(lose_at));
        group.guard.loss.set_lost_at(self.lose_at);
        group.set_observing(terms.observe);
        if is_shorter && terms.window().is_none() {
            self.has_marked_calls = true;
            group.pools().iter().for_each(|pool| pool.semaphore.mark_calls());
        }
    }

    pub fn ttl(&self) -> Duration {
        Duration::from_millis(self.terms.lease_ttl_ms.into())
    }

    pub fn outlasts_outages(&self) -> bool {
        self.terms.hold || self.terms.observe
    }

    pub fn lose_calls_if_due(&mut self, now: Moment, group: &PoolGroup) {
        if now >= self.lose_at {
            self.lose_at = Moment::NEVER;
            match group.outage.calls() {
                0 => group.guard.loss.lose_calls(),
                _ => group.lose_calls_beyond_outage_cap_if_due(now),
            }
        }
    }

    pub fn lose_at(&self) -> Moment {
        self.lose_at
    }
}
