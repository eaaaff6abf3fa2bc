//! Takes permits back after a lowering, or when a class wants its reservation back.

use std::{cmp::Reverse, sync::Arc};

use fleetcap_proto::SlotRef;

use super::{LedgerAccess, groups::Holders, index::SlotIndex, scope::level};
use crate::ledger::Sums;

/// A slot, and the reuse that it is to be left with.
type Cut = (SlotRef, u32);

pub fn drain(touched_keys: &[Arc<str>], index: &mut SlotIndex, access: &mut LedgerAccess) {
    cut_while(index, access, of_limit);
    cut_while(index, access, |index, sums| {
        index.classes.iter().find_map(|(class, group)| {
            largest_cut(
                &group.holders,
                sums.excess_of_class(class).saturating_sub(group.holders.load.due_back()),
            )
        })
    });
    for key in touched_keys {
        cut_while(index, access, |index, sums| {
            let groups = || index.groups_of_key(key).map(|(_, group)| &group.holders);
            let lacking = sums.excess_of_key(key).saturating_sub(groups().map(|it| it.load.due_back()).sum());
            largest_cut(groups().max_by_key(|it| it.load.reuse)?, lacking)
        });
    }
}

/// Takes up to `most` from whoever reuses most, but not so many at once that another should have come first.
pub fn largest_cut(holders: &Holders, most: u64) -> Option<Cut> {
    let mut reusers = holders.reusers.iter();
    let &(Reverse(reuse), id) = reusers.next().filter(|_| most > 0)?;
    let runner_up = reusers.next().map_or(0, |(Reverse(reuse), _)| *reuse);
    Some((id, reuse - most.min((reuse - runner_up).max(reuse.div_ceil(16)).into()) as u32))
}

pub fn cut_while(
    index: &mut SlotIndex,
    access: &mut LedgerAccess,
    choose: impl Fn(&SlotIndex, &Sums) -> Option<Cut>,
) {
    while let Some((id, level)) = choose(index, access.sums()) {
        index.edit(id, |slot| slot.drain_to(level, access));
    }
}

fn of_limit(index: &SlotIndex, sums: &Sums) -> Option<Cut> {
    let excess = Some(sums.excess()).filter(|excess| *excess > 0)?;
    let classes = || index.classes.iter().map(|(name, class)| (name, &class.holders));
    let coming: u64 = classes().map(|(name, it)| it.load.due_back().min(sums.lendable_by(name))).sum();
    let unkept = |name, holders: &Holders| holders.load.reuse.saturating_sub(sums.kept_for(name).into());
    let level_of =
        |(name, holders): &(&Arc<str>, &Holders)| level(sums.class_terms(name), holders.load.reuse);
    let givers = classes().filter(|(name, holders)| unkept(name, holders) > 0);
    let (name, richest) = givers.max_by(|a, b| level_of(a).total_cmp(&level_of(b)))?;
    largest_cut(richest, excess.saturating_sub(coming).min(unkept(name, richest)))
}
