//! One limit's counts, ceilings and spare: the only place that can grant.
//!
//! A count is never below what its agent really holds. It rises only in [`Ledger::grant`], and falls only when
//! the agent says so or the lease has ended in the log (R2). A ledger lives for one leader's term.

mod sum;
mod sums;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use fleetcap_proto::{LeaseId, SlotName, SlotRef};

use crate::state::Settings;

pub use sums::{ClassTerms, Sums};

#[derive(Debug, Default)]
pub struct Ledger {
    sums: Sums,
    entries: BTreeMap<SlotRef, Entry>,
    by_lease: LeaseTotals,
}

#[derive(Debug)]
struct Entry {
    name: SlotName,
    count: u32,
    /// Whether the agent has reported to this leader. Until then the count is only the ceiling.
    attached: bool,
    applied_ceiling: u32,
    /// In log order.
    proposed_ceilings: VecDeque<u32>,
}

/// The sum of each lease's counts, unless that is 0.
#[derive(Debug, Default)]
struct LeaseTotals(BTreeMap<LeaseId, u64>);

/// Spent permits that belong to no slot. They count in their sums until they are freed.
#[derive(Debug)]
#[must_use]
pub struct Unleased {
    pub name: SlotName,
    permits: u32,
    /// Their lease was attached in this term, so they become spare (R9).
    was_attached: bool,
}

/// What a grant was paid from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// All counts fit the cap (R1).
    Headroom,
    /// They do not, but attached leases had given these permits back (R9).
    Spare,
}

/// An agent spoke of more permits than it can have.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{claimed} is more than the {held} that the lease can hold")]
pub struct Overdrawn {
    claimed: u32,
    held: u32,
}

impl Entry {
    /// R3: the next leader may inherit any prefix of what has been proposed.
    fn ceiling_in_force(&self) -> u32 {
        self.proposed_ceilings.iter().copied().fold(self.applied_ceiling, u32::min)
    }
}

impl Unleased {
    pub fn permits(&self) -> u32 {
        self.permits
    }
}

impl LeaseTotals {
    fn change(&mut self, slot: SlotRef, old_count: u32, new_count: u32) {
        let total = self.0.entry(slot.lease).or_default();
        *total = *total + u64::from(new_count) - u64::from(old_count);
        if *total == 0 {
            self.0.remove(&slot.lease);
        }
    }
}

impl Ledger {
    pub fn configure(&mut self, settings: &Settings, enforced: bool) {
        self.sums.configure(settings, enforced);
    }

    /// R1: a slot from an earlier term counts at its ceiling until it is attached.
    pub fn inherit(&mut self, slot: SlotRef, name: SlotName, ceiling: u32) {
        self.sums.add_slot(&name);
        self.sums.change(&name, |sum| sum.add_unheard(ceiling));
        self.by_lease.change(slot, 0, ceiling);
        let entry = Entry {
            name,
            count: ceiling,
            attached: false,
            applied_ceiling: ceiling,
            proposed_ceilings: VecDeque::new(),
        };
        assert!(self.entries.insert(slot, entry).is_none(), "a slot is entered once");
    }

    /// Fails, with no change, if the agent claims more than it can hold.
    pub fn check_holds(&self, slot: SlotRef, permits: u32) -> Result<(), Overdrawn> {
        let held = self.count(slot);
        if permits > held { Err(Overdrawn { claimed: permits, held }) } else { Ok(()) }
    }

    /// Takes the agent's word for all that it holds.
    pub fn attach(&mut self, slot: SlotRef, permits: u32) -> Result<(), Overdrawn> {
        self.check_holds(slot, permits)?;
        let Some(entry) = self.entries.get_mut(&slot) else { return Ok(()) };
        if entry.attached {
            self.sums.change(&entry.name, |sum| sum.release(entry.count - permits));
        } else {
            self.sums.change(&entry.name, |sum| sum.remove_unheard(entry.count));
            self.sums.change(&entry.name, |sum| sum.add_attached(permits));
        }
        self.by_lease.change(slot, entry.count, permits);
        entry.count = permits;
        entry.attached = true;
        Ok(())
    }

    /// Books a `Return`.
    pub fn take_back(&mut self, slot: SlotRef, permits: u32) -> Result<(), Overdrawn> {
        match self.entries.get_mut(&slot).filter(|entry| entry.attached) {
            Some(entry) if permits <= entry.count => {
                entry.count -= permits;
                self.by_lease.change(slot, permits, 0);
                self.sums.change(&entry.name, |sum| sum.release(permits));
                Ok(())
            }
            entry => Err(Overdrawn { claimed: permits, held: entry.map_or(0, |entry| entry.count) }),
        }
    }

    /// Frees the permits of a slot that is closed, or whose lease's end has been applied.
    pub fn remove(&mut self, slot: SlotRef) {
        let Some(Entry { name, count, attached, .. }) = self.entries.remove(&slot) else { return };
        self.sums.change(&name, |sum| if attached { sum.release(count) } else { sum.remove_unheard(count) });
        self.sums.remove_slot(&name);
        self.by_lease.change(slot, count, 0);
    }

    /// Keeps up to so many of a slot's permits counted when its lease has ended. `None` if it is unheard.
    pub fn keep_spent(&mut self, slot: SlotRef, permits: u32) -> Option<Unleased> {
        let entry = self.entries.get_mut(&slot).filter(|entry| entry.attached)?;
        let permits = permits.min(entry.count);
        entry.count -= permits;
        self.by_lease.change(slot, permits, 0);
        self.sums.add_slot(&entry.name);
        Some(Unleased { name: entry.name.clone(), permits, was_attached: true })
    }

    pub fn inherit_spent(&mut self, name: SlotName, permits: u32) -> Unleased {
        self.sums.add_slot(&name);
        self.sums.change(&name, |sum| sum.add_inherited(permits));
        Unleased { name, permits, was_attached: false }
    }

    /// They have cooled.
    pub fn free_spent(&mut self, Unleased { name, permits, was_attached }: Unleased) {
        self.sums.change(&name, |sum| {
            if was_attached { sum.release(permits) } else { sum.remove_inherited(permits) }
        });
        self.sums.remove_slot(&name);
    }

    /// Raises a count, if the ceiling and every sum that the slot belongs to allow it.
    pub fn grant(&mut self, slot: SlotRef, permits: u32) -> Option<Source> {
        if permits > self.room(slot).min(self.free_for(slot)) {
            return None;
        }
        let (entry, source) = (self.entries.get_mut(&slot)?, self.sums.source_of(permits));
        self.sums.change(&entry.name, |sum| sum.take(permits));
        entry.count += permits;
        self.by_lease.change(slot, 0, permits);
        Some(source)
    }

    /// Lends no more of a class's reservation than is left beyond `permits`. It can only make grants rarer.
    pub fn expect_use(&mut self, class: &str, permits: u32) {
        self.sums.expect_use(class, permits);
    }

    /// Grants nothing beyond it, and has permits over it recalled. It can only make grants rarer.
    pub fn set_soft_cap(&mut self, soft_cap: Option<u32>) {
        self.sums.set_soft_cap(soft_cap);
    }

    /// Likewise.
    pub fn set_soft_cap_of_key(&mut self, key: &Arc<str>, soft_cap: Option<u32>) {
        self.sums.set_soft_cap_of_key(key, soft_cap);
    }

    /// Notes a ceiling that is about to be proposed. It is refused if it is below the count (R3).
    #[must_use]
    pub fn propose_ceiling(&mut self, slot: SlotRef, ceiling: u32) -> bool {
        let entry = self.entries.get_mut(&slot).filter(|entry| entry.attached && ceiling >= entry.count);
        entry.map(|entry| entry.proposed_ceilings.push_back(ceiling)).is_some()
    }

    pub fn apply_ceiling(&mut self, slot: SlotRef, ceiling: u32) {
        let Some(entry) = self.entries.get_mut(&slot) else { return };
        assert_eq!(
            entry.proposed_ceilings.pop_front(),
            Some(ceiling),
            "ceilings apply in the order proposed"
        );
        assert!(entry.count <= ceiling, "the log must bound every count");
        entry.applied_ceiling = ceiling;
    }

    pub fn sums(&self) -> &Sums {
        &self.sums
    }

    /// How many permits the sums would let a slot be granted now.
    pub fn free_for(&self, slot: SlotRef) -> u32 {
        self.name(slot).map_or(0, |name| self.sums.free_for(name))
    }

    /// The most that a slot could ever be granted.
    pub fn cap_for(&self, slot: SlotRef) -> u32 {
        self.name(slot).map_or(0, |name| self.sums.cap_for(name))
    }

    pub fn name(&self, slot: SlotRef) -> Option<&SlotName> {
        self.entries.get(&slot).map(|entry| &entry.name)
    }

    pub fn slot_count(&self) -> usize {
        self.entries.len()
    }

    /// Each slot, with its name and its count.
    pub fn slots(&self) -> impl Iterator<Item = (SlotRef, &SlotName, u32)> {
        self.entries.iter().map(|(slot, entry)| (*slot, &entry.name, entry.count))
    }

    pub fn slots_of(&self, lease: LeaseId) -> impl Iterator<Item = SlotRef> {
        self.entries.range(lease.slots()).map(|(slot, _)| *slot)
    }

    /// Whether the log has no record of it, and is not about to.
    pub fn is_unlogged(&self, slot: SlotRef) -> bool {
        self.entries
            .get(&slot)
            .is_none_or(|entry| entry.applied_ceiling == 0 && entry.proposed_ceilings.is_empty())
    }

    pub fn count(&self, slot: SlotRef) -> u32 {
        self.entries.get(&slot).map_or(0, |entry| entry.count)
    }

    /// Over all its slots.
    pub fn held_by(&self, lease: LeaseId) -> u32 {
        self.by_lease.0.get(&lease).map_or(0, |total| (*total).try_into().unwrap_or(u32::MAX))
    }

    pub fn is_attached(&self, slot: SlotRef) -> bool {
        self.entries.get(&slot).is_some_and(|entry| entry.attached)
    }

    /// How far the count may rise without a new log entry.
    pub fn room(&self, slot: SlotRef) -> u32 {
        let entry = self.entries.get(&slot).filter(|entry| entry.attached);
        entry.map_or(0, |entry| entry.ceiling_in_force().saturating_sub(entry.count))
    }

    /// The ceiling once all that is proposed has been applied.
    pub fn planned_ceiling(&self, slot: SlotRef) -> u32 {
        let planned =
            |entry: &Entry| entry.proposed_ceilings.back().copied().unwrap_or(entry.applied_ceiling);
        self.entries.get(&slot).map_or(0, planned)
    }
}
