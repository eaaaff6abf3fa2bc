//! Opens and closes the slots that agents speak of.

use fleetcap_proto::{
    Account, LimitName, Moment, SlotId, SlotName,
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
        let refusal = |unknown_class| {
            Ok(Some(Saturated {
                lease_id: account.lease.0,
                slot: account.slot.0,
                quiet_ms: QUIET_MS,
                unknown_class,
            }))
        };
        let (Some(book), Some(tenure)) = (self.books.get_mut(limit), self.leases.get_mut(&account.lease))
        else {
            return refusal(false);
        };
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
        let has_room = tenure.slots < MAX_SLOTS_PER_AGENT
            && book.ledger.len() < MAX_SLOTS_PER_LIMIT
            && state.record_count() + self.proposals.len() < MAX_RECORDS;
        if !defined || !has_room || !tenure.takes_permits() {
            return refusal(!defined);
        }
        tenure.slots += 1;
        book.open_slot(now, account, name);
        Ok(None)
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
            self.leases.entry(account.lease).and_modify(|tenure| tenure.slots -= 1);
            self.carry_out(&limit, orders);
            self.settle(now, &limit, state);
        }
        Ok(())
    }
}
