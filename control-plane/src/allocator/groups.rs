//! What is kept in order for the slots of one class and key, and for those of one class.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use fleetcap_proto::{Moment, SlotRef, words::Fairness};

use super::slot::{Rank, SlotState};

/// Fractions are summed as whole numbers of this many to the unit, so that a sum never drifts.
const SCALE: f64 = 1024.0;

#[derive(Debug, Default)]
pub struct ClassGroup {
    pub keys: BTreeMap<Arc<str>, KeyGroup>,
    pub holders: Holders,
    /// These are by key. One that is at its cap is left out of the first three, and of `callers`.
    pub line: BTreeSet<(Rank, Arc<str>)>,
    pub unsettled: BTreeSet<Arc<str>>,
    pub standing: BTreeSet<Arc<str>>,
    pub reusing: BTreeSet<Arc<str>>,
    pub largest: BTreeSet<(Reverse<u64>, Arc<str>)>,
    pub callers: u64,
}

/// The slots that have one class and one key.
#[derive(Debug, Default)]
pub struct KeyGroup {
    pub slots: usize,
    pub holders: Holders,
    pub largest: BTreeSet<(Reverse<u32>, SlotRef)>,
    pub line: BTreeSet<(Rank, SlotRef)>,
    /// Those with callers that are owed an answer, or have yet to stand.
    pub unsettled: BTreeSet<SlotRef>,
    /// By how many permits each lets the others reuse.
    pub standing: BTreeSet<(u32, SlotRef)>,
    /// The key has no room for the first in line.
    pub is_at_cap: bool,
    served_at: Moment,
}

/// Some slots, as those who have permits.
#[derive(Debug, Default)]
pub struct Holders {
    pub load: Load,
    /// By how far each is over its demand, measured in its own spread.
    pub lenders: BTreeSet<(Reverse<i64>, SlotRef)>,
    pub reusers: BTreeSet<(Reverse<u32>, SlotRef)>,
    /// They take turns at being told, since one may keep its permit. Otherwise the largest is first.
    pub listeners: BTreeSet<((Moment, Reverse<u32>), SlotRef)>,
}

/// Sums over some slots.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub held: u64,
    pub reuse: u64,
    /// Of the claims that are in line: all that they want, their callers, and the queued among those.
    pub wanted: u64,
    pub callers: u64,
    pub queued: u64,
    /// Unanswered recalls, and the permits that they are counted on for.
    pub recalls: u64,
    pub expected: u64,
    demand: u64,
    spread: u64,
}

impl ClassGroup {
    /// That of the first in line.
    pub fn next_cost(&self) -> u32 {
        self.line.first().map_or(1, |(rank, _)| rank.cost)
    }

    /// The only way to change a key's group.
    pub fn edit_key(&mut self, key: &Arc<str>, change: impl FnOnce(&mut KeyGroup)) {
        let Some(group) = self.keys.get_mut(key) else { return };
        let mut update = |group: &KeyGroup, present| {
            let Load { held, callers, .. } = group.holders.load;
            list(&mut self.largest, (held > 0).then(|| (Reverse(held), key.clone())), present);
            list(&mut self.reusing, (!group.holders.reusers.is_empty()).then(|| key.clone()), present);
            if let Some(&(first, _)) = group.line.first().filter(|_| !group.is_at_cap) {
                let rank = Rank { held, since: first.since.max(group.served_at), ..first };
                list(&mut self.line, Some((rank, key.clone())), present);
                list(&mut self.unsettled, (!group.unsettled.is_empty()).then(|| key.clone()), present);
                list(&mut self.standing, (!group.standing.is_empty()).then(|| key.clone()), present);
                tally(&mut self.callers, callers, present);
            }
        };
        update(group, false);
        change(group);
        update(group, true);
    }
}

impl KeyGroup {
    /// That of the first in line.
    pub fn next_cost(&self) -> u32 {
        self.line.first().map_or(1, |(rank, _)| rank.cost)
    }

    pub fn update(&mut self, slot: &SlotState, fairness: Fairness, present: bool) {
        self.holders.update(slot, present);
        self.served_at = self.served_at.max(slot.served_at);
        list(&mut self.largest, (slot.held > 0).then_some((Reverse(slot.held), slot.id)), present);
        if let Some(rank) = slot.rank(fairness) {
            let is_unsettled = slot.claim.wants.callers() > 0 && !slot.claim.settled;
            list(&mut self.line, Some((rank, slot.id)), present);
            list(&mut self.unsettled, is_unsettled.then_some(slot.id), present);
            let standing = slot.claim.is_standing().then(|| (slot.reuse_left_to_others(fairness), slot.id));
            list(&mut self.standing, standing, present);
        }
    }
}

impl Holders {
    pub fn update(&mut self, slot: &SlotState, present: bool) {
        self.load.update(slot, present);
        let surplus = || (SCALE * (f64::from(slot.reuse) - slot.usage.demand) / slot.usage.spread()) as i64;
        let is_reusing = slot.reuse > 0 && slot.spared_until.is_none();
        let is_listening = slot.listening.min(slot.held) > 0;
        list(&mut self.lenders, slot.can_lend().then(|| (Reverse(surplus()), slot.id)), present);
        list(&mut self.reusers, is_reusing.then_some((Reverse(slot.reuse), slot.id)), present);
        list(
            &mut self.listeners,
            is_listening.then_some(((slot.told_at, Reverse(slot.held)), slot.id)),
            present,
        );
    }
}

impl Load {
    pub fn update(&mut self, slot: &SlotState, present: bool) {
        let claim = Some(&slot.claim).filter(|claim| !claim.blocked);
        tally(&mut self.held, slot.held.into(), present);
        tally(&mut self.reuse, slot.reuse.into(), present);
        tally(&mut self.wanted, claim.map_or(0, |claim| claim.total().into()), present);
        tally(&mut self.callers, claim.map_or(0, |claim| claim.wants.callers().into()), present);
        tally(&mut self.queued, claim.map_or(0, |claim| claim.wants.queued.into()), present);
        tally(&mut self.recalls, slot.recall.is_some().into(), present);
        tally(&mut self.expected, slot.recall.map_or(0, |recall| recall.expected.into()), present);
        tally(&mut self.demand, (SCALE * slot.usage.demand) as u64, present);
        tally(&mut self.spread, (SCALE * slot.usage.spread()) as u64, present);
    }

    pub fn demand(self) -> f64 {
        self.demand as f64 / SCALE
    }

    pub fn spread(self) -> f64 {
        self.spread as f64 / SCALE
    }

    /// The permits that come back as their calls end.
    pub fn due_back(self) -> u64 {
        self.held - self.reuse
    }
}

pub fn list<T: Ord>(set: &mut BTreeSet<T>, entry: Option<T>, present: bool) {
    match entry {
        Some(entry) if present => _ = set.insert(entry),
        Some(entry) => _ = set.remove(&entry),
        None => {}
    }
}

fn tally(sum: &mut u64, amount: u64, present: bool) {
    if present { *sum += amount } else { *sum -= amount }
}
