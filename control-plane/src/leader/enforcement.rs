//! How far one limit's fleet is from obeying its settings (R8).

use std::collections::BTreeSet;

use fleetcap_proto::LeaseId;

use crate::state::Limit;

#[derive(Default)]
pub struct Enforcement {
    version: u64,
    stage: Stage,
    /// Set if the limit went from `hold` to `stop`, or from `observe` to `enforce`: the leases that may not know.
    unacknowledged: Option<BTreeSet<LeaseId>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Draining,
    Proposed,
    Enforced,
}

impl Enforcement {
    pub fn new(limit: &Limit) -> Self {
        Self {
            version: limit.version,
            stage: if limit.is_obeyed() { Stage::Enforced } else { Stage::Draining },
            unacknowledged: limit.awaits_acknowledgements().then(|| limit.leases.clone()),
        }
    }

    pub fn is_about(&self, limit: &Limit) -> bool {
        self.version == limit.version && (self.stage == Stage::Enforced) == limit.is_obeyed()
    }

    pub fn awaits(&self, lease: LeaseId, version: u64) -> bool {
        version == self.version && self.unacknowledged.as_ref().is_some_and(|leases| leases.contains(&lease))
    }

    /// A pod that was observing goes on doing so until it has its next lease's terms.
    pub fn add_lease(&mut self, lease: LeaseId) {
        self.unacknowledged.as_mut().map(|leases| leases.insert(lease));
    }

    /// It has acknowledged the version, or has ended.
    pub fn stop_awaiting(&mut self, lease: LeaseId) {
        self.unacknowledged.as_mut().map(|leases| leases.remove(&lease));
    }

    /// The version to mark enforced, once, when the fleet has come to obey it.
    pub fn newly_obeyed(&mut self, counts_fit: impl FnOnce() -> bool) -> Option<u64> {
        let acknowledged = self.unacknowledged.as_ref().is_none_or(BTreeSet::is_empty);
        (self.stage == Stage::Draining && acknowledged && counts_fit()).then(|| {
            self.stage = Stage::Proposed;
            self.version
        })
    }
}
