//! Keeps a slot from reusing a permit that another has the better claim to.
//!
//! A slot may hand a permit straight to its own next caller only while the line would have given it back anyway.

use std::{cmp::Reverse, sync::Arc};

use fleetcap_proto::{Moment, SlotName};

use super::{
    LedgerAccess,
    groups::KeyGroup,
    index::SlotIndex,
    scope::{can_pass, level},
    slot::SlotState,
};
use crate::ledger::Sums;

/// How many permits a slot may reuse. `None` if no standing claim could use them.
pub fn reuse_allowed(slot: &SlotState, index: &SlotIndex, sums: &Sums) -> Option<u32> {
    if is_wanted_by_another_group(&slot.name, index, sums) {
        return Some(0);
    }
    let (least, _) = index.group(&slot.name)?.standing.iter().find(|(_, rival)| *rival != slot.id)?;
    Some(*least)
}

/// Lowers every reuse that is now too high. Only a grant raises one, so this costs at most a message for each.
pub fn make_way(touched_keys: &[Arc<str>], index: &mut SlotIndex, access: &mut LedgerAccess) {
    let name = |class: &Arc<str>, key: &Arc<str>| SlotName { class: class.clone(), key: key.clone() };
    let contested = index.classes.iter().filter(|(class, _)| {
        index
            .classes
            .iter()
            .any(|(other, group)| !group.standing.is_empty() && can_pass(class, other, index, access.sums()))
    });
    let of_classes =
        contested.flat_map(|(class, group)| group.reusing.iter().map(move |key| name(class, key)));
    let of_keys =
        touched_keys.iter().flat_map(|key| index.groups_of_key(key).map(move |(class, _)| name(class, key)));
    for name in of_classes.chain(of_keys).collect::<Vec<_>>() {
        let too_high = |index: &SlotIndex, sums: &Sums| {
            // The first may be the very slot that the others make way for.
            index.group(&name)?.holders.reusers.iter().take(2).find_map(|&(Reverse(reuse), id)| {
                Some((id, reuse_allowed(index.get(id)?, index, sums).filter(|allowed| *allowed < reuse)?))
            })
        };
        while let Some((id, allowed)) = too_high(index, access.sums()) {
            index.edit(id, |slot| slot.make_way(allowed, access));
        }
    }
}

/// A group that would still have no less than a slot's own if it gave up some permits, and how many. With more
/// parties than permits there is none, so for a slot that is starved, half a permit counts as one.
pub fn richer_than<'a>(
    now: Moment,
    slot: &SlotState,
    index: &'a SlotIndex,
    sums: &Sums,
) -> Option<(&'a KeyGroup, u64)> {
    let SlotName { class, key } = &slot.name;
    let (own_class, own) = (index.classes.get(class)?, index.group(&slot.name)?);
    let rounding = u64::from(slot.is_starved(now));
    let half_of = |theirs: u64, ours: u64| (theirs.saturating_sub(ours) + rounding) / 2;
    let half_the_gap = |group: &'a KeyGroup| (group, half_of(group.holders.load.held, own.holders.load.held));
    let other_classes =
        || index.classes.iter().filter(|(other, _)| *other != class && can_pass(other, class, index, sums));

    let of_classes = other_classes().filter(|_| !own.is_at_cap).filter_map(|(name, other)| {
        let (theirs, ours) = (sums.class_terms(name), sums.class_terms(class));
        let gap = level(theirs, other.holders.load.held) - level(ours, own_class.holders.load.held);
        let fair = gap / (1.0 / f64::from(theirs.share) + 1.0 / f64::from(ours.share));
        let is_owed = own_class.holders.load.held < ours.reserved.into();
        let unreserved = other.holders.load.held.saturating_sub(theirs.reserved.into());
        Some((
            other.keys.get(&other.largest.first()?.1)?,
            ((fair + rounding as f64 / 2.0 + 1e-9) as u64).max(is_owed.into()).min(unreserved),
        ))
    });
    let of_its_key = other_classes().filter(|_| own.is_at_cap).filter_map(|(_, other)| other.keys.get(key));
    let of_keys =
        own_class.largest.first().filter(|_| !own.is_at_cap).and_then(|(_, key)| own_class.keys.get(key));
    let of_pods =
        own.largest.first().map(|(Reverse(held), _)| (own, half_of((*held).into(), slot.held.into())));
    of_classes
        .chain(of_its_key.chain(of_keys).map(half_the_gap))
        .chain(of_pods)
        .find(|(_, permits)| *permits > 0)
}

fn is_wanted_by_another_group(name: &SlotName, index: &SlotIndex, sums: &Sums) -> bool {
    index.classes.iter().any(|(class, group)| {
        let is_own = *class == name.class;
        let in_line = group.standing.iter().take(2).any(|key| !is_own || *key != name.key);
        let at_the_keys_cap =
            || !is_own && group.keys.get(&name.key).is_some_and(|it| !it.standing.is_empty());
        (in_line || at_the_keys_cap()) && can_pass(&name.class, class, index, sums)
    })
}
