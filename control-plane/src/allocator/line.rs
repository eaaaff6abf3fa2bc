//! Gives free permits to those in line: by class, then by key, then by `fairness`.
//!
//! If they are too few for the first call's cost, they are kept for it, and those behind it wait. So a heavy call does not
//! starve, and no pod holds a part of a cost.

use std::time::Duration;

use fleetcap_proto::{Dialect, Moment, SlotName, SlotRef};

use super::{
    LedgerAccess, caching, ceilings,
    index::SlotIndex,
    rivals::reuse_allowed,
    scope::level,
    slot::{Rank, SlotState},
    tuning::NEXT_TRY,
};
use crate::ledger::Sums;

pub fn serve(now: Moment, index: &mut SlotIndex, access: &mut LedgerAccess) {
    let mut for_later = Vec::new();
    while let Some((slot, rivals)) = first_in_line(index, access.sums()) {
        let (id, free) = (slot.id, access.sums().free_for(&slot.name));
        // When there is too little for all, they take turns. Large numbers go in portions, to bound the work.
        let portion = if u64::from(free) >= index.load.wanted { free } else { free / 16 / rivals };
        let wanted = slot.claim.total().min(portion.max(slot.claim.next_cost()));
        for_later.extend(book(now, id, wanted, index, access).then_some(id));
    }
    for_later.sort_unstable();
    // Only now is it known who is left waiting, and so what each may do with its permits.
    while let Some(id) = access.next_unsent() {
        let slot = index.get(id).expect("only a slot in the index is served");
        let is_for_later = for_later.binary_search(&id).is_ok();
        let allowed = reuse_allowed(slot, index, access.sums());
        // An idle permit would use up an allowance that the lease's other slots share.
        let keeps =
            allowed.is_none() && slot.allowance.is_none() && caching::pays(slot, index, access.sums());
        if index.load.wanted == 0 && (keeps || is_for_later) {
            book(now, id, caching::extra(slot, is_for_later, index, access.sums()), index, access);
        }
        index.edit(id, |slot| send(now, slot, keeps, allowed, is_for_later, access));
    }
}

/// With about how many are in line.
fn first_in_line<'a>(index: &'a SlotIndex, sums: &Sums) -> Option<(&'a SlotState, u32)> {
    let (rank, name) = first_of_classes(index, sums, |class, cost| {
        sums.offered_to(class) > 0 && sums.free_in_class(class) >= cost
    })?;
    // What is reserved for another class is of no use to the call that permits are kept for.
    let has_its_own = |class: &str, cost| {
        sums.withheld_for(class).min(sums.offered_to(class)).min(sums.free_in_class(class)) >= cost
    };
    let fits = sums.offered_to(&name.class) >= rank.cost;
    let name = if fits { name } else { first_of_classes(index, sums, has_its_own)?.1 };
    let group = index.group(&name)?;
    let rivals = group.line.len() + index.classes.values().map(|class| class.line.len()).sum::<usize>();
    Some((index.get(group.line.first()?.1)?, rivals as u32))
}

/// Among the classes whose first in line, of the cost that it is given, `is_eligible`.
fn first_of_classes(
    index: &SlotIndex,
    sums: &Sums,
    is_eligible: impl Fn(&str, u32) -> bool,
) -> Option<(Rank, SlotName)> {
    let ranked = index.classes.iter().filter_map(|(class, group)| {
        let (rank, key) = group.line.first().filter(|(rank, _)| is_eligible(class, rank.cost))?;
        // With costs, classes that hold nothing are level. One with a larger share could otherwise always be a call ahead.
        let level = level(sums.class_terms(class), group.holders.load.held + u64::from(!index.counts_cost));
        Some((*rank, level, class, key))
    });
    let (rank, _, class, key) = ranked
        .min_by(|a, b| a.0.can_wait.cmp(&b.0.can_wait).then(a.1.total_cmp(&b.1)).then(a.0.cmp(&b.0)))?;
    Some((rank, SlotName { class: class.clone(), key: key.clone() }))
}

/// Says whether any of it is for a caller that is not there yet.
fn book(now: Moment, id: SlotRef, wanted: u32, index: &mut SlotIndex, access: &mut LedgerAccess) -> bool {
    let outcome = index.edit(id, |slot| {
        let wanted = wanted.min(slot.allowance_left(access));
        ceilings::make_room(id, slot.held.saturating_add(wanted), access);
        let permits = access.book(id, slot.claim.usable(wanted.min(access.grantable(id))));
        slot.held += permits;
        slot.peak.note(slot.held);
        if permits > 0 {
            slot.served_at = now;
            slot.refusals.note_grant(slot.claim.settled);
        }
        let is_for_later = slot.claim.grant(permits);
        // Whatever kept it from a permit, the line must move on.
        let is_stuck =
            ceilings::is_in_the_way(id, slot.claim.next_cost(), access) || (wanted > 0 && permits == 0);
        slot.claim.blocked = is_stuck && slot.claim.total() > 0;
        slot.hold_back_if_out_of_reach(access);
        (slot.name.key.clone(), is_for_later)
    });
    outcome.is_some_and(|(key, is_for_later)| {
        index.check_key(&key, access.sums());
        is_for_later
    })
}

fn send(
    now: Moment,
    slot: &mut SlotState,
    keeps: bool,
    allowed: Option<u32>,
    is_for_later: bool,
    access: &mut LedgerAccess,
) {
    // An agent of the first release waits a second for the next try by itself, and knows nothing of `reuse`.
    let (keeps, reuse) = match slot.dialect {
        Dialect::First => (keeps, None),
        Dialect::Claims if is_for_later => (true, None),
        Dialect::Claims => (keeps, allowed.filter(|level| *level < slot.held)),
    };
    access.grant(slot.id, keeps, reuse);
    slot.keeps = keeps || slot.dialect == Dialect::First;
    slot.reuse = reuse.unwrap_or(slot.held);
    slot.usage.see(now, slot.held);
    // The answer to an earlier recall says nothing of these permits.
    slot.recall.iter_mut().for_each(|recall| recall.last = false);
    if is_for_later && slot.usage.is_eager() {
        let gap = Duration::from_secs_f64(
            slot.usage.call_seconds() * slot.usage.permits_per_call() / slot.usage.demand,
        );
        slot.spared_until = Some(now + NEXT_TRY.min(2 * gap));
    }
}
