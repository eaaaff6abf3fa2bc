//! All that policy may do to a ledger. Nothing here can lower a count or break the cap.

use std::{collections::BTreeMap, time::Duration};

use fleetcap_proto::{
    SlotRef,
    v1::{Advice, Cap, Grant, Recall, Saturated, ToAgent},
};

use crate::ledger::{Ledger, Source, Sums};

pub struct LedgerAccess<'a> {
    ledger: &'a mut Ledger,
    orders: &'a mut Vec<Order>,
    unsent: BTreeMap<SlotRef, (u32, Source)>,
}

/// What the leader must do for the allocator.
#[derive(Debug, PartialEq)]
pub enum Order {
    /// The ledger has already counted it.
    Grant(Grant, Source),
    Tell(SlotRef, ToAgent),
    ProposeCeiling(SlotRef, u32),
}

impl<'a> LedgerAccess<'a> {
    pub fn new(ledger: &'a mut Ledger, orders: &'a mut Vec<Order>) -> Self {
        Self { ledger, orders, unsent: BTreeMap::new() }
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

    /// The most that the ledger would let a slot be granted now.
    pub fn grantable(&self, to: SlotRef) -> u32 {
        self.ledger.free_for(to).min(self.ledger.room(to))
    }

    /// Books as many of `wanted` as the ledger allows, and says how many that was.
    pub fn book(&mut self, to: SlotRef, wanted: u32) -> u32 {
        let permits = wanted.min(self.grantable(to));
        let Some(source) = (permits > 0).then(|| self.ledger.grant(to, permits)).flatten() else { return 0 };
        let unsent = self.unsent.entry(to).or_insert((0, source));
        *unsent = (unsent.0 + permits, if source == Source::Spare { source } else { unsent.1 });
        permits
    }

    /// A slot that has permits booked, and has yet to be sent them.
    pub fn next_unsent(&self) -> Option<SlotRef> {
        self.unsent.keys().next().copied()
    }

    /// Sends a slot all that has been booked for it.
    pub fn grant(&mut self, to: SlotRef, keeps: bool, reuse: Option<u32>) {
        let Some((permits, source)) = self.unsent.remove(&to) else { return };
        let grant =
            Grant { lease_id: to.lease.0, slot: to.slot.0, permits, keep_idle: (!keeps).then_some(0), reuse };
        self.orders.push(Order::Grant(grant, source));
    }

    pub fn propose_ceiling(&mut self, slot: SlotRef, ceiling: u32) {
        if self.ledger.propose_ceiling(slot, ceiling) {
            self.orders.push(Order::ProposeCeiling(slot, ceiling));
        }
    }

    pub fn recall(&mut self, from: SlotRef, recall: Recall) {
        let recall = Recall { lease_id: from.lease.0, slot: from.slot.0, ..recall };
        self.orders.push(Order::Tell(from, ToAgent::Recall(recall)));
    }

    pub fn drain(&mut self, from: SlotRef, permits: u32) {
        self.recall(from, Recall { permits, drain: true, ..Recall::default() });
    }

    /// Callers that cost no more than `room` ask again.
    pub fn refuse(&mut self, to: SlotRef, callers: u32, cap: Cap, room: u32, quiet: Duration) {
        let saturated = Saturated {
            lease_id: to.lease.0,
            slot: to.slot.0,
            quiet_ms: quiet.as_millis() as u32,
            refused: Some(callers),
            cap: cap.into(),
            room,
            ..Default::default()
        };
        self.orders.push(Order::Tell(to, ToAgent::Saturated(saturated)));
    }

    pub fn stop_keeping(&mut self, to: SlotRef, reuse: Option<u32>) {
        let advice = Advice { lease_id: to.lease.0, slot: to.slot.0, keep_idle: Some(0), reuse };
        self.orders.push(Order::Tell(to, ToAgent::Advice(advice)));
    }
}
