//! A limit's slots, kept in order so that no message causes a scan of them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use fleetcap_proto::{Moment, SlotName, SlotRef, words::Fairness};

use super::{
    groups::{ClassGroup, KeyGroup, Load, list},
    slot::SlotState,
};
use crate::ledger::Sums;

/// Silent slots are left out of every order and sum.
#[derive(Debug, Default)]
pub struct SlotIndex {
    slots: BTreeMap<SlotRef, SlotState>,
    pub classes: BTreeMap<Arc<str>, ClassGroup>,
    pub load: Load,
    fairness: Fairness,
    pub counts_cost: bool,
    pub timers: BTreeSet<(Moment, SlotRef)>,
    /// Those whose tries have a next step.
    pub trying: BTreeSet<SlotRef>,
    /// The keys that something has happened to since the allocator last acted.
    pub touched_keys: BTreeSet<Arc<str>>,
}

impl SlotIndex {
    pub fn get(&self, id: SlotRef) -> Option<&SlotState> {
        self.slots.get(&id)
    }

    pub fn fairness(&self) -> Fairness {
        self.fairness
    }

    pub fn group(&self, name: &SlotName) -> Option<&KeyGroup> {
        self.classes.get(&name.class)?.keys.get(&name.key)
    }

    /// One for each class in which the key is used, with that class.
    pub fn groups_of_key(&self, key: &str) -> impl Iterator<Item = (&Arc<str>, &KeyGroup)> {
        self.classes.iter().filter_map(move |(class, group)| Some((class, group.keys.get(key)?)))
    }

    /// Every key is touched, since its cap may have changed too.
    pub fn configure(&mut self, fairness: Fairness) {
        let all: Vec<_> = self.slots.keys().copied().collect();
        all.iter().for_each(|id| self.update(*id, false));
        self.fairness = fairness;
        all.iter().for_each(|id| self.update(*id, true));
    }

    pub fn insert(&mut self, slot: SlotState) {
        let id = slot.id;
        self.remove(id);
        let class = self.classes.entry(slot.name.class.clone()).or_default();
        class.keys.entry(slot.name.key.clone()).or_default().slots += 1;
        self.slots.insert(id, slot);
        self.update(id, true);
    }

    pub fn remove(&mut self, id: SlotRef) -> Option<SlotState> {
        self.update(id, false);
        let slot = self.slots.remove(&id)?;
        let class = self.classes.get_mut(&slot.name.class).expect("every slot has its class");
        let group = class.keys.get_mut(&slot.name.key).expect("every slot has its key");
        group.slots -= 1;
        if group.slots == 0 {
            class.keys.remove(&slot.name.key);
        }
        if class.keys.is_empty() {
            self.classes.remove(&slot.name.class);
        }
        Some(slot)
    }

    /// The only way to change a slot, so that the orders always agree with it.
    pub fn edit<T>(&mut self, id: SlotRef, change: impl FnOnce(&mut SlotState) -> T) -> Option<T> {
        self.update(id, false);
        let outcome = self.slots.get_mut(&id).map(change);
        self.update(id, true);
        outcome
    }

    pub fn touch(&mut self, name: &SlotName) {
        self.touched_keys.extend(name.has_key().then(|| name.key.clone()));
    }

    /// Whether it lacks room for its first in line, in any class. Lighter calls of another would otherwise take it all.
    pub fn is_key_at_cap(&self, key: &str, sums: &Sums) -> bool {
        let free = sums.free_in_key(key);
        free == 0 || (self.counts_cost && self.groups_of_key(key).any(|(_, group)| free < group.next_cost()))
    }

    /// That of a class's first in line.
    pub fn next_cost_of(&self, class: &str) -> u32 {
        if self.counts_cost { self.classes.get(class).map_or(1, ClassGroup::next_cost) } else { 1 }
    }

    /// Takes a key that is at its cap out of its classes' lines, or puts it back.
    pub fn check_key(&mut self, key: &Arc<str>, sums: &Sums) {
        let is_at_cap = self.is_key_at_cap(key, sums);
        for class in self.classes.values_mut() {
            if class.keys.get(key).is_some_and(|group| group.is_at_cap != is_at_cap) {
                class.edit_key(key, |group| group.is_at_cap = is_at_cap);
            }
        }
    }

    fn update(&mut self, id: SlotRef, present: bool) {
        let Some(slot) = self.slots.get(&id).filter(|slot| !slot.silent) else { return };
        let is_trying = slot.claim.wants.tries > 0 && slot.claim.probing == 0 && !slot.claim.blocked;
        list(&mut self.trying, (is_trying && slot.claim.wants.borrowing == 0).then_some(id), present);
        list(&mut self.timers, Some((slot.due(), id)), present);
        self.load.update(slot, present);
        let class = self.classes.get_mut(&slot.name.class).expect("every slot has its class");
        class.holders.update(slot, present);
        class.edit_key(&slot.name.key, |group| group.update(slot, self.fairness, present));
        if slot.name.has_key() {
            self.touched_keys.insert(slot.name.key.clone());
        }
    }
}
