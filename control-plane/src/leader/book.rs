//! One limit's ledger and allocator, and how far the fleet is from obeying its settings (R8).

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_proto::{Account, LeaseId, Moment, SlotId, SlotName, internal::LeaseRecord};

use crate::{
    allocator::{Allocator, Desk, Order},
    ledger::Ledger,
    state::Limit,
};

#[derive(Default)]
pub struct Book {
    pub ledger: Ledger,
    pub allocator: Allocator,
    /// What each open slot last reported. The ledger's other accounts are unheard, or being closed.
    pub readings: BTreeMap<Account, Reading>,
    pub wake_at: Moment,
    version: u64,
    /// The limit went from `hold` to `stop` or from `observe` to `enforce`, and these leases may not know.
    unacknowledged: BTreeSet<LeaseId>,
    needs_acknowledgements: bool,
    obeyed: bool,
    enforcement_proposed: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub in_flight: u32,
    pub waiting: u32,
    pub demand: f32,
}

impl Book {
    /// Takes up the limit's applied record, and says whether its settings are new.
    pub fn follow(&mut self, limit: &Limit) -> bool {
        let new = self.version != limit.record.version;
        if new || self.obeyed != limit.is_obeyed() {
            self.obeyed = limit.is_obeyed();
            self.ledger.configure(&limit.record, self.obeyed);
        }
        if new {
            self.version = limit.record.version;
            self.enforcement_proposed = false;
            self.needs_acknowledgements = limit.awaits_acknowledgements();
            self.unacknowledged =
                if self.needs_acknowledgements { limit.leases.clone() } else { BTreeSet::new() };
            self.allocator.handle_cap_changed();
        }
        new
    }

    pub fn add_lease(&mut self, id: LeaseId, record: &LeaseRecord) {
        for (&slot, record) in &record.slots {
            self.ledger.inherit(
                Account::new(id.0, slot),
                SlotName::unchecked(&record.class, &record.key),
                record.ceiling,
            );
        }
        if !record.slots.contains_key(&SlotId::DEFAULT.0) {
            self.ledger.inherit(id.default_account(), SlotName::default(), 0);
        }
        if self.needs_acknowledgements && !self.obeyed {
            self.unacknowledged.insert(id);
        }
    }

    pub fn remove_lease(&mut self, id: LeaseId) {
        for account in self.accounts_of(id) {
            self.allocator.leave(account);
            self.ledger.remove(account);
            self.readings.remove(&account);
        }
        self.unacknowledged.remove(&id);
    }

    /// Takes the agent's word, which has been checked, for all that it holds. Slots that it leaves out are closed.
    pub fn attach(&mut self, id: LeaseId, holdings: &BTreeMap<SlotId, u32>, orders: &mut Vec<Order>) {
        for account in self.accounts_of(id) {
            match holdings.get(&account.slot).copied().or((account.slot == SlotId::DEFAULT).then_some(0)) {
                Some(permits) => {
                    self.ledger.attach(account, permits).expect("the report was checked");
                    self.readings.entry(account).or_default();
                }
                None => self.close_slot(account, orders),
            }
        }
    }

    /// Lets the allocator give to the lease and ask of it. Returns what it holds in classes that it may not use.
    pub fn enlist(&mut self, now: Moment, id: LeaseId, may_use: impl Fn(&str) -> bool) -> Vec<(SlotId, u32)> {
        let mut barred = Vec::new();
        for &account in self.readings.range(id.accounts()).map(|(account, _)| account) {
            let (name, count) =
                (self.ledger.name(account).expect("an open slot has an account"), self.ledger.count(account));
            if may_use(&name.class) {
                self.allocator.join(now, account, name.clone(), count);
            } else if count > 0 {
                barred.push((account.slot, count));
            }
        }
        barred
    }

    pub fn withdraw(&mut self, id: LeaseId) {
        self.ledger.accounts_of(id).for_each(|account| self.allocator.leave(account));
    }

    pub fn open_slot(&mut self, now: Moment, account: Account, name: SlotName) {
        self.ledger.inherit(account, name.clone(), 0);
        self.ledger.attach(account, 0).expect("anyone may hold nothing");
        self.readings.insert(account, Reading::default());
        self.allocator.join(now, account, name, 0);
    }

    /// The agent holds nothing in it, and drops any grant that is on its way. The account lasts until the log,
    /// too, has forgotten the slot.
    pub fn close_slot(&mut self, account: Account, orders: &mut Vec<Order>) {
        self.readings.remove(&account);
        self.allocator.leave(account);
        self.ledger.attach(account, 0).expect("anyone may hold nothing");
        if self.ledger.planned_ceiling(account) > 0 {
            Desk::new(&mut self.ledger, orders).propose_ceiling(account, 0);
        }
        self.forget_if_closed(account);
    }

    pub fn apply_ceiling(&mut self, account: Account, ceiling: u32) {
        self.ledger.apply_ceiling(account, ceiling);
        self.allocator.handle_ceiling_applied(account);
        self.forget_if_closed(account);
    }

    /// Says whether that was news.
    pub fn note_obeyed(&mut self, id: LeaseId, version: u64) -> bool {
        version == self.version && self.unacknowledged.remove(&id)
    }

    /// The version to mark enforced, once, when the fleet has come to obey it.
    pub fn newly_enforced(&mut self) -> Option<u64> {
        let awaited = !self.obeyed && !self.enforcement_proposed;
        let due = awaited && self.unacknowledged.is_empty() && self.ledger.sums().all_fit();
        self.enforcement_proposed |= due;
        due.then_some(self.version)
    }

    pub fn accounts_of(&self, id: LeaseId) -> Vec<Account> {
        self.ledger.accounts_of(id).collect()
    }

    fn forget_if_closed(&mut self, account: Account) {
        if !self.readings.contains_key(&account) && self.ledger.is_unlogged(account) {
            self.ledger.remove(account);
        }
    }
}
