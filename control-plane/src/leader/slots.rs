//! Decides whether an agent may use a slot that it speaks of.

use fleetcap_proto::{
    SlotName, SlotRef,
    bounds::MAX_SLOTS_PER_AGENT,
    v1::{Cap, Saturated},
};

use super::{Access, LeaseState, LimitState};
use crate::{fault::Fault, state::Settings};

/// Keeps the leader's memory, and a snapshot, within bounds.
const MAX_RECORDS: usize = 500_000;
const MAX_SLOTS_PER_LIMIT: usize = 250_000;
/// How long an agent that cannot have a slot waits before it asks again.
const QUIET_MS: u32 = 1_000;

pub struct SlotRequest<'a> {
    pub slot: SlotRef,
    pub class: &'a str,
    pub key: &'a str,
    /// Whether the caller may use the class.
    pub is_allowed: bool,
    pub access: &'a Access,
    pub lease: &'a LeaseState,
    /// Over all the caller's agents.
    pub slots_of_caller: usize,
    /// In the log, or about to be.
    pub records: usize,
}

pub enum Verdict {
    IsOpen,
    MayOpen(SlotName),
    /// With the answer to a borrow.
    Refused(Saturated),
}

impl SlotRequest<'_> {
    pub fn judge(&self, limit: &LimitState, settings: &Settings) -> Result<Verdict, Fault> {
        let &Self { slot, class, key, access, lease, .. } = self;
        let (unauthorized, defined) = (!self.is_allowed, settings.has_class(class));
        let refused = Verdict::Refused(Saturated {
            lease_id: slot.lease.0,
            slot: slot.slot.0,
            quiet_ms: QUIET_MS,
            unauthorized,
            unknown_class: !unauthorized && !defined,
            refused: None,
            cap: Cap::Pod.into(),
            ..Default::default()
        });
        if unauthorized {
            return Ok(refused);
        }
        if let Some(known) = limit.ledger().name(slot) {
            if (&*known.class, &*known.key) != (class, key) {
                return Err(Fault::invalid("slot", "its class and key never change"));
            }
            let is_served = limit.reading(slot).is_some() && lease.takes_permits();
            return Ok(if defined && is_served { Verdict::IsOpen } else { refused });
        }
        let name = SlotName::new(class, key).map_err(|problem| Fault::invalid("slot", problem))?;
        if name.is_default() {
            return Err(Fault::invalid("slot", "only slot 0 is for calls with no class and no key"));
        }
        let has_room = lease.slots + 1 < MAX_SLOTS_PER_AGENT
            && (key.is_empty() || self.slots_of_caller < access.max_keys)
            && limit.ledger().slot_count() < MAX_SLOTS_PER_LIMIT
            && self.records < MAX_RECORDS;
        Ok(if defined && has_room && lease.takes_permits() { Verdict::MayOpen(name) } else { refused })
    }
}

/// The answer to a borrow, if one of its callers costs more than the slot can ever have. A cap of 0 only pauses calls.
pub fn cost_refusal(
    slot: SlotRef,
    class: &str,
    key: &str,
    highest_cost: u32,
    settings: &Settings,
) -> Option<Saturated> {
    let max_cost = (highest_cost > 1)
        .then(|| settings.max_cost(class, key))
        .filter(|most| (1..highest_cost).contains(most))?;
    Some(Saturated {
        lease_id: slot.lease.0,
        slot: slot.slot.0,
        max_cost: Some(max_cost),
        ..Default::default()
    })
}
