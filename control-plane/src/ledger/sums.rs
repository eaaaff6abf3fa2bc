//! The sums that a slot's count belongs to: its limit's, its class's and its key's. A grant must pass them all.
//!
//! Reservations are floors. What a class lacks of its floor is withheld from every other.

use std::{collections::BTreeMap, sync::Arc};

use fleetcap_proto::SlotName;

use super::{Source, sum::Sum};
use crate::state::{Settings, UNCAPPED};

#[derive(Debug, Default)]
pub struct Sums {
    settings: Settings,
    enforced: bool,
    total: Sum,
    /// Those that are defined, and any other that has slots.
    classes: BTreeMap<Arc<str>, Class>,
    /// Only those that have slots.
    keys: BTreeMap<Arc<str>, Key>,
    keys_over_cap: usize,
    /// Also of keys that have no slots.
    soft_key_caps: BTreeMap<Arc<str>, u32>,
}

#[derive(Debug, Default)]
struct Class {
    sum: Sum,
    slots: usize,
    terms: ClassTerms,
    /// How much of its reservation policy expects it to use, and so does not lend.
    expected: u32,
}

/// A class's settings, scaled down under a soft cap, or if the cap has been lowered under the reservations.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClassTerms {
    pub reserved: u32,
    /// What is reserved and not lendable.
    pub floor: u32,
    pub max: u32,
    pub share: u32,
}

#[derive(Debug)]
struct Key {
    sum: Sum,
    slots: usize,
}

impl Class {
    fn lacks(&self, floor: u32) -> u32 {
        u64::from(floor).saturating_sub(self.sum.counted()) as u32
    }

    fn kept(&self) -> u32 {
        self.expected.clamp(self.terms.floor, self.terms.reserved)
    }
}

impl Sums {
    pub fn configure(&mut self, settings: &Settings, enforced: bool) {
        (self.settings, self.enforced) = (settings.clone(), enforced);
        self.total.set_cap(settings.cap(), enforced);
        self.classes.retain(|name, class| class.slots > 0 || settings.classes.contains_key(&**name));
        for name in settings.classes.keys() {
            self.classes.entry(name.as_str().into()).or_default();
        }
        for (name, class) in &mut self.classes {
            class.terms = terms_of(settings, self.total.usable_cap(), name);
            class.sum.set_cap(class.terms.max, enforced);
        }
        self.keys.iter_mut().for_each(|(name, key)| key.sum.set_cap(settings.key_cap(name), enforced));
        self.keys_over_cap = self.keys.values().filter(|key| !key.sum.fits()).count();
    }

    pub fn set_soft_cap(&mut self, soft_cap: Option<u32>) {
        let before = self.total.usable_cap();
        self.total.set_soft_cap(soft_cap);
        if self.total.usable_cap() != before {
            for (name, class) in &mut self.classes {
                class.terms = terms_of(&self.settings, self.total.usable_cap(), name);
            }
        }
    }

    pub fn set_soft_cap_of_key(&mut self, key: &Arc<str>, soft_cap: Option<u32>) {
        self.soft_key_caps.remove(key);
        self.soft_key_caps.extend(soft_cap.map(|cap| (key.clone(), cap)));
        self.keys.get_mut(key).into_iter().for_each(|key| key.sum.set_soft_cap(soft_cap));
    }

    pub fn add_slot(&mut self, name: &SlotName) {
        let class = self.classes.entry(name.class.clone()).or_insert_with(|| {
            let terms = terms_of(&self.settings, self.total.usable_cap(), &name.class);
            Class { sum: Sum::new(terms.max, self.enforced), terms, ..Class::default() }
        });
        class.slots += 1;
        if name.has_key() {
            let new = || Key { sum: Sum::new(self.settings.key_cap(&name.key), self.enforced), slots: 0 };
            let key = self.keys.entry(name.key.clone()).or_insert_with(new);
            key.sum.set_soft_cap(self.soft_key_caps.get(&name.key).copied());
            key.slots += 1;
        }
    }

    /// Its count must have been taken out of the sums.
    pub fn remove_slot(&mut self, name: &SlotName) {
        let class = self.classes.get_mut(&name.class).expect("every slot has its class");
        class.slots -= 1;
        if class.slots == 0 && !self.settings.classes.contains_key(&*name.class) {
            self.classes.remove(&name.class);
        }
        if let Some(key) = self.keys.get_mut(&name.key) {
            key.slots -= 1;
            if key.slots == 0 {
                self.keys.remove(&name.key);
            }
        }
    }

    /// Does the same to each sum that the slot belongs to.
    pub fn change(&mut self, name: &SlotName, change: impl Fn(&mut Sum)) {
        change(&mut self.total);
        change(&mut self.classes.get_mut(&name.class).expect("every slot has its class").sum);
        if let Some(Key { sum, .. }) = self.keys.get_mut(&name.key) {
            self.keys_over_cap -= usize::from(!sum.fits());
            change(sum);
            self.keys_over_cap += usize::from(!sum.fits());
        }
    }

    pub fn expect_use(&mut self, class: &str, permits: u32) {
        if let Some(class) = self.classes.get_mut(class) {
            class.expected = permits;
        }
    }

    /// How many permits a slot can be granted now.
    pub fn free_for(&self, name: &SlotName) -> u32 {
        self.offered_to(&name.class).min(self.free_in_class(&name.class)).min(self.free_in_key(&name.key))
    }

    /// What the limit has free, less what is withheld for other classes.
    pub fn offered_to(&self, class: &str) -> u32 {
        let (mut own, mut others) = ([0; 2], [0; 2]);
        for (name, each) in self.classes.iter().filter(|(_, each)| each.terms.reserved > 0) {
            let lacking = if **name == *class { &mut own } else { &mut others };
            *lacking = [lacking[0] + each.lacks(each.terms.floor), lacking[1] + each.lacks(each.kept())];
        }
        // When there is too little for all of them, floors come before what is only expected to be used.
        let free = self.total.free();
        free.saturating_sub(others[1]).max(own[1].min(free.saturating_sub(others[0]))).max(own[0].min(free))
    }

    pub fn free_in_class(&self, class: &str) -> u32 {
        self.classes.get(class).map_or(0, |class| class.sum.free())
    }

    pub fn free_in_key(&self, key: &str) -> u32 {
        self.keys.get(key).map_or(UNCAPPED, |key| key.sum.free())
    }

    pub fn source_of(&self, permits: u32) -> Source {
        self.total.source_of(permits)
    }

    pub fn total(&self) -> &Sum {
        &self.total
    }

    /// The most that a slot could ever be granted.
    pub fn cap_for(&self, name: &SlotName) -> u32 {
        self.total.cap().min(self.class_terms(&name.class).max).min(self.key_cap(&name.key))
    }

    /// The most that a slot could be granted if every permit came back, under the soft caps and reservations of now.
    pub fn within_reach_of(&self, name: &SlotName) -> u32 {
        let others = self.classes.iter().filter(|(class, _)| **class != name.class);
        let of_limit =
            others.fold(self.total.usable_cap(), |left, (_, class)| left.saturating_sub(class.kept()));
        of_limit.min(self.class_terms(&name.class).max).min(self.usable_key_cap(&name.key))
    }

    /// What a class lacks of the reservation that is kept for it.
    pub fn withheld_for(&self, class: &str) -> u32 {
        self.classes.get(class).map_or(0, |class| class.lacks(class.kept()))
    }

    pub fn class_terms(&self, class: &str) -> ClassTerms {
        self.classes
            .get(class)
            .map_or_else(|| terms_of(&self.settings, self.total.usable_cap(), class), |class| class.terms)
    }

    pub fn key_cap(&self, key: &str) -> u32 {
        self.keys.get(key).map_or(UNCAPPED, |key| key.sum.cap())
    }

    pub fn usable_key_cap(&self, key: &str) -> u32 {
        self.keys.get(key).map_or(UNCAPPED, |key| key.sum.usable_cap())
    }

    /// Those that are defined, and any other that has slots.
    pub fn class_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.classes.keys()
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// How much of a class's reservation is not being lent.
    pub fn kept_for(&self, class: &str) -> u32 {
        self.classes.get(class).map_or(0, Class::kept)
    }

    /// How many of its permits a class could give up for others to have.
    pub fn lendable_by(&self, class: &str) -> u64 {
        self.classes.get(class).map_or(0, |class| class.sum.counted().saturating_sub(class.kept().into()))
    }

    /// How many must come back for the attached counts, and all that is withheld, to fit the cap.
    pub fn excess(&self) -> u64 {
        self.total.excess(self.classes.values().map(|class| u64::from(class.lacks(class.kept()))).sum())
    }

    pub fn excess_of_class(&self, class: &str) -> u64 {
        self.classes.get(class).map_or(0, |class| class.sum.excess(0))
    }

    pub fn excess_of_key(&self, key: &str) -> u64 {
        self.keys.get(key).map_or(0, |key| key.sum.excess(0))
    }

    pub fn all_fit(&self) -> bool {
        self.total.fits() && self.keys_over_cap == 0 && self.classes.values().all(|class| class.sum.fits())
    }
}

fn terms_of(settings: &Settings, usable_cap: u32, class: &str) -> ClassTerms {
    // A soft cap shrinks what is reserved and what is not alike, so that it shuts no class out.
    let all = settings.total_reserved().max(settings.cap().into()).max(1);
    let scaled = |permits: u32| (u64::from(permits) * u64::from(usable_cap) / all) as u32;
    let defined = settings.classes.get(class).copied().unwrap_or_default();
    ClassTerms {
        reserved: scaled(defined.reserved),
        floor: scaled(defined.reserved.saturating_sub(defined.lendable)),
        max: settings.class_cap(class),
        share: defined.share.max(1),
    }
}
