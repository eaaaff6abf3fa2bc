//! Decides for how long a pod may use its outage cap although its lease admits calls.
//!
//! That is past its deadline under `hold`. It is also after any outage, while the leader still holds permits for pods
//! that it has not heard from: otherwise the recovery would be worse than the outage.

use fleetcap_proto::Moment;

use super::lease::Lease;
use crate::pool::PoolGroup;

pub struct Outage {
    /// Since when the pod may use the cap. `NEVER` while all is well.
    since: Moment,
    follow_at: Moment,
}

impl Outage {
    /// A new pod has had no valid lease yet, and gives the cluster until then.
    pub fn new(first_lease_by: Moment) -> Self {
        Self { since: first_lease_by, follow_at: Moment::NEVER }
    }

    /// Says whether it lasts.
    pub fn follow(&mut self, now: Moment, lease: Option<&Lease>, group: &PoolGroup) -> bool {
        match lease.filter(|_| now < group.guard.valid_until()) {
            Some(lease) if lease.terms.has_unheard => {}
            Some(_) => self.since = Moment::NEVER,
            None if self.since == Moment::NEVER => self.since = now,
            None => {}
        }
        let changes = [self.since, group.guard.valid_until()].into_iter().filter(|time| *time > now);
        self.follow_at = changes.min().unwrap_or(Moment::NEVER);
        now >= self.since
    }

    /// The outage cap does not apply.
    pub fn rest(&mut self) {
        self.follow_at = Moment::NEVER;
    }

    pub fn next_timeout(&self) -> Moment {
        self.follow_at
    }
}
