//! One limit's ledger and allocator, and how far the fleet is from obeying its settings (R8).

use std::collections::BTreeSet;

use fleetcap_proto::{LeaseId, Moment, SlotId, internal::LeaseRecord};

use crate::{allocator::Allocator, ledger::Ledger, state::Limit};

#[derive(Default)]
pub struct Book {
    pub ledger: Ledger,
    pub allocator: Allocator,
    pub wake_at: Moment,
    version: u64,
    /// The limit went from `hold` to `stop`, and these leases may not know.
    may_hold: BTreeSet<LeaseId>,
    leaving_hold: bool,
    enforced: bool,
    enforcement_proposed: bool,
}

impl Book {
    /// Takes up the limit's applied record, and says whether its settings are new.
    pub fn follow(&mut self, limit: &Limit) -> bool {
        self.enforced = limit.is_enforced();
        self.ledger.set_cap(limit.record.max_concurrent, self.enforced);
        if self.version == limit.record.version {
            return false;
        }
        self.version = limit.record.version;
        self.enforcement_proposed = false;
        self.leaving_hold = limit.record.promised_hold && !limit.record.hold;
        self.may_hold = if self.leaving_hold { limit.leases.clone() } else { BTreeSet::new() };
        self.allocator.handle_cap_changed();
        true
    }

    pub fn add_lease(&mut self, id: LeaseId, record: &LeaseRecord) {
        let ceiling = record.ceilings.get(&SlotId::DEFAULT.0).copied().unwrap_or(0);
        self.ledger.inherit(id.default_account(), ceiling);
        if self.leaving_hold {
            self.may_hold.insert(id);
        }
    }

    pub fn remove_lease(&mut self, id: LeaseId) {
        let account = id.default_account();
        self.ledger.remove(account);
        self.allocator.leave(account);
        self.may_hold.remove(&id);
    }

    /// Says whether that was news.
    pub fn note_obeyed(&mut self, id: LeaseId, version: u64) -> bool {
        version == self.version && self.may_hold.remove(&id)
    }

    /// The version to mark enforced, once, when the fleet has come to obey it.
    pub fn newly_enforced(&mut self) -> Option<u64> {
        let obeyed = self.ledger.counted() <= self.ledger.cap().into() && self.may_hold.is_empty();
        let due = obeyed && !self.enforced && !self.enforcement_proposed;
        self.enforcement_proposed |= due;
        due.then_some(self.version)
    }
}
