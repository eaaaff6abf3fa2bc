//! All that policy may do to a ledger. Nothing here can lower a count or break the cap.

use std::time::Duration;

use fleetcap_proto::{
    Account,
    v1::{Advice, Grant, Recall, Saturated, ToAgent},
};

use crate::ledger::{Ledger, Source, Sums};

pub struct Desk<'a> {
    ledger: &'a mut Ledger,
    orders: &'a mut Vec<Order>,
}

/// What the leader must do for the allocator.
#[derive(Debug, PartialEq)]
pub enum Order {
    /// The ledger has already counted it.
    Grant(Grant, Source),
    Tell(Account, ToAgent),
    ProposeCeiling(Account, u32),
}

impl<'a> Desk<'a> {
    pub fn new(ledger: &'a mut Ledger, orders: &'a mut Vec<Order>) -> Self {
        Self { ledger, orders }
    }

    pub fn ledger(&self) -> &Ledger {
        self.ledger
    }

    pub fn sums(&self) -> &Sums {
        self.ledger.sums()
    }

    pub fn expect_use(&mut self, class: &str, permits: u32) {
        self.ledger.expect_use(class, permits);
    }

    /// Grants as many of `wanted` as the ledger allows, and says how many that was.
    pub fn grant(&mut self, to: Account, wanted: u32, keep_idle: Option<u32>) -> u32 {
        let permits = wanted.min(self.ledger.free_for(to)).min(self.ledger.room(to));
        let Some(source) = (permits > 0).then(|| self.ledger.grant(to, permits)).flatten() else { return 0 };
        self.orders
            .push(Order::Grant(Grant { lease_id: to.lease.0, slot: to.slot.0, permits, keep_idle }, source));
        permits
    }

    pub fn propose_ceiling(&mut self, account: Account, ceiling: u32) {
        if self.ledger.propose_ceiling(account, ceiling) {
            self.orders.push(Order::ProposeCeiling(account, ceiling));
        }
    }

    pub fn recall(&mut self, from: Account, permits: u32, drain: bool) {
        let recall = Recall { lease_id: from.lease.0, slot: from.slot.0, permits, drain };
        self.orders.push(Order::Tell(from, ToAgent::Recall(recall)));
    }

    pub fn say_saturated(&mut self, to: Account, quiet: Duration) {
        let saturated = Saturated {
            lease_id: to.lease.0,
            slot: to.slot.0,
            quiet_ms: quiet.as_millis() as u32,
            ..Default::default()
        };
        self.orders.push(Order::Tell(to, ToAgent::Saturated(saturated)));
    }

    pub fn advise(&mut self, to: Account, keep_idle: Option<u32>) {
        let advice = Advice { lease_id: to.lease.0, slot: to.slot.0, keep_idle };
        self.orders.push(Order::Tell(to, ToAgent::Advice(advice)));
    }
}
