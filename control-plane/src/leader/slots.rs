//! Opens and closes the slots that agents speak of.

use fleetcap_proto::{
    Account, LeaseId, LimitName, Moment, SlotId, SlotName,
    bounds::MAX_SLOTS_PER_AGENT,
    v1::{CloseSlot, Saturated},
};

use super::{Leader, StreamId};
use crate::{fault::Fault, state::State};

/// Keeps the leader's memory, and a snapshot, within bounds.
const MAX_RECORDS: usize = 500_000;
const MAX_SLOTS_PER_LIMIT: usize = 250_000;
/// How long an agent that cannot have a slot waits before it asks again.
const QUIET_MS: u32 = 1_000;

impl Leader {
    /// Opens the slot if it is new. If it cannot be had, this gives the answer to a borrow.
    pub(super) fn use_slot(
        &mut self,
        now: Moment,
        limit: &LimitName,
        account: Account,
        (class, key): (&str, &str),
        state: &State,
    ) -> Result<Option<Saturated>, Fault> {
        let (lease_id, slot) = (account.lease.0, account.slot.0);
        let nothing = Saturated { lease_id, slot, quiet_ms: QUIET_MS, ..Default::default() };
        let refusal = |unknown_class| Ok(Some(Saturated { unknown_class, ..nothing }));
        let (Some(book), Some(tenure)) = (self.books.get_mut(limit), self.leases.get(&account.lease)) else {
            return refusal(false);
        };
        let Some(access) = tenure.stream.and_then(|id| self.streams.get(&id)).map(|stream| &stream.access)
        else {
            return refusal(false);
        };
        if !access.allows_class(class) {
            return Ok(Some(Saturated { unauthorized: true, ..nothing }));
        }
        let defined = class.is_empty()
            || state.limit(limit.as_str()).is_some_and(|limit| limit.record.classes.contains_key(class));
        if let Some(known) = book.ledger.name(account) {
            if (&*known.class, &*known.key) != (class, key) {
                return Err(Fault::invalid("slot", "its class and key never change"));
            }
            return if defined && book.readings.contains_key(&account) {
                Ok(None)
            } else {
                refusal(!defined)
            };
        }
        let name = SlotName::new(class, key).map_err(|problem| Fault::invalid("slot", problem))?;
        if name.is_default() {
            return Err(Fault::invalid("slot", "only slot 0 is for calls with no class and no key"));
        }
        let has_room = tenure.slots + 1 < MAX_SLOTS_PER_AGENT
            && (key.is_empty() || self.usage[&tenure.caller].slots < access.max_keys)
            && book.ledger.len() < MAX_SLOTS_PER_LIMIT
            && state.record_count() + self.proposals.len() < MAX_RECORDS;
        if !defined || !has_room || !tenure.takes_permits() {
            return refusal(!defined);
        }
        book.open_slot(now, account, name);
        self.count_slots(account.lease, |slots| slots + 1);
        Ok(None)
    }

    pub(super) fn count_slots(&mut self, lease: LeaseId, change: impl FnOnce(usize) -> usize) {
        let Some(tenure) = self.leases.get_mut(&lease) else { return };
        let (usage, slots) = (self.usage.entry(tenure.caller.clone()).or_default(), change(tenure.slots));
        usage.slots = usage.slots + slots - std::mem::replace(&mut tenure.slots, slots);
    }

    pub(super) fn close_slot(
        &mut self,
        now: Moment,
        from: StreamId,
        close: &CloseSlot,
        state: &State,
    ) -> Result<(), Fault> {
        let account = Account::new(close.lease_id, close.slot);
        if account.slot == SlotId::DEFAULT {
            return Err(Fault::invalid("slot", "slot 0 is closed only with its lease"));
        }
        let Some(limit) = self.limit_bound_to(from, account.lease)? else { return Ok(()) };
        let (book, mut orders) = (self.book(&limit), Vec::new());
        if book.readings.contains_key(&account) {
            book.close_slot(account, &mut orders);
            self.count_slots(account.lease, |slots| slots - 1);
            self.carry_out(&limit, orders);
            self.settle(now, &limit, state);
        }
        Ok(())
    }
}
