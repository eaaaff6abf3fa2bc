//! Logs when a pod's calls stop, and start again, to run under a valid lease.

use fleetcap_proto::{LimitName, Moment};

use crate::pool::{LeaseStatus, PoolGroup};

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// A pod that waits for its first lease has lost nothing.
    NotLeasedYet,
    Valid,
    Holding,
    NoLease,
}

impl Standing {
    pub fn follow(&mut self, now: Moment, limit: &LimitName, group: &PoolGroup) {
        let outage_cap = group.outage.calls();
        let standing = match group.guard.status() {
            LeaseStatus::Leased if now < group.guard.valid_until() => Self::Valid,
            LeaseStatus::Leased if !group.observing.is_on() => Self::Holding,
            LeaseStatus::NoLease if *self != Self::NotLeasedYet || outage_cap > 0 => Self::NoLease,
            _ => return,
        };
        match (std::mem::replace(self, standing), standing) {
            (Self::Holding | Self::NoLease, Self::Valid) => tracing::info!(%limit, "the lease is valid"),
            (before, Self::Holding) if before != standing => {
                tracing::warn!(%limit, "the lease is past its deadline; calls go on under hold")
            }
            (before, Self::NoLease) if before != standing => {
                let beyond =
                    if outage_cap > 0 { format!(" beyond {outage_cap} at once") } else { String::new() };
                tracing::warn!(%limit, "no valid lease; calls{beyond} are refused")
            }
            _ => {}
        }
    }
}
