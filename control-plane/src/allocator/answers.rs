//! Answers those for whom there is no permit.

use std::time::Duration;

use fleetcap_proto::{Dialect, Moment, SlotName, SlotRef, v1::Recall};

use super::{
    LedgerAccess,
    excess::{cut_while, largest_cut},
    fair_wait::FairWait,
    index::SlotIndex,
    rivals::{reuse_allowed, richer_than},
    scope::{cap_met, sources},
    search::{Search, likeliest_lender},
    slot::SlotState,
    tuning::{BRIEF_QUIET, FLOOD, LONG_QUEUE, QUIET, SATURATION_SHOWN, SHORT_CALL, SHORT_TRIP, SURELY_IDLE},
};
use crate::ledger::Sums;

#[derive(Debug, Default)]
pub struct Answers {
    pub fair_wait: FairWait,
    pub saturated_until: Moment,
    /// A refused call was first in line, and those behind it may fit in what was kept for it.
    pub has_cleared_a_way: bool,
}

impl Answers {
    /// For a group whose search is over: the queued stand, and the rest are refused.
    pub fn settle(&mut self, now: Moment, name: &SlotName, index: &mut SlotIndex, access: &mut LedgerAccess) {
        while let Some(&id) = index.group(name).and_then(|group| group.unsettled.first()) {
            tell_listeners(now, id, name, index, access);
            let slot = index.get(id).expect("it is in the index");
            let (claim, is_first_release) = (&slot.claim, slot.dialect == Dialect::First);
            let is_next = || claim.signalled > 0 || self.fair_wait.is_owed(now, slot, index, access.sums());
            let waits = now < claim.answer_by
                && (claim.chance_ends.is_some() || (claim.wants.queued == 0 && is_next()));
            if (claim.wants.borrowing > 0 && !waits) || is_first_release {
                self.refuse(now, id, index, access);
            }
            index.edit(id, |slot| {
                slot.claim.settled = true;
                slot.claim.stand();
            });
        }
    }

    /// Takes the next step for callers that only tried. They get a few recalls, and then a place in line.
    pub fn seek_for_tries(
        &mut self,
        now: Moment,
        id: SlotRef,
        search: &Search,
        index: &mut SlotIndex,
        access: &mut LedgerAccess,
    ) {
        while let Some((lender, lacking)) = next_probe(now, id, search, index, access.sums()) {
            let expected = search.recall(now, lender, lacking, Some(id), index, access);
            index.edit(id, |slot| slot.claim.probing += expected);
        }
        let Some(slot) = index.get(id).filter(|slot| slot.claim.probing == 0) else { return };
        let fair = richer_than(now, slot, index, access.sums()).map_or(0, |(_, permits)| permits);
        let wish = fair.min(slot.claim.wish.saturating_add(slot.claim.wants.tries).into()).max(1) as u32;
        tell_listeners(now, id, &slot.name.clone(), index, access);
        self.refuse(now, id, index, access);
        index.edit(id, |slot| slot.claim.wish_for(now, wish));
        cut_while(index, access, |index, sums| {
            let slot = index.get(id)?;
            let (richer, _) = richer_than(now, slot, index, sums)?;
            largest_cut(&richer.holders, u64::from(wish).saturating_sub(richer.holders.load.due_back()))
        });
    }

    fn refuse(&mut self, now: Moment, id: SlotRef, index: &mut SlotIndex, access: &mut LedgerAccess) {
        let Some(name) = index.get(id).map(|slot| slot.name.clone()) else { return };
        if is_overloaded(&name, index, access.sums()) {
            self.saturated_until = now + SATURATION_SHOWN;
        }
        let (cap, most) = (cap_met(&name, index, access.sums()), access.sums().cap_for(&name));
        let (are_callers_queued, counts_cost) = (index.load.queued > 0, index.counts_cost);
        let free = if counts_cost { access.sums().free_for(&name) } else { 0 };
        let room = index.get(id).map_or(0, |slot| room_for(slot, free, index, access.sums()));
        self.has_cleared_a_way |= free > 0;
        index.edit(id, |slot| {
            // With costs, a refusal of one call says little about the next.
            let is_flooded =
                most == 0 || (!counts_cost && slot.usage.demand >= FLOOD[1].max(FLOOD[0] * f64::from(most)));
            let (long_queue, least_quiet) = match slot.dialect {
                Dialect::Claims => (LONG_QUEUE, Duration::ZERO),
                Dialect::First => (1, BRIEF_QUIET),
            };
            let quiet = if is_flooded || slot.claim.wants.queued / slot.claim.next_cost() >= long_queue {
                QUIET
            } else {
                least_quiet
            };
            slot.refusals.note_refusal(now, are_callers_queued);
            let asked = slot.claim.wants.tries;
            let callers = slot.claim.refuse();
            // A first-release agent ends a caller's wait by itself, and several short calls end before it does.
            let is_left_to_wait = slot.dialect == Dialect::First
                && quiet < QUIET
                && slot.usage.call_seconds() < SHORT_CALL.as_secs_f64()
                && self.fair_wait.calls_are_ending(now);
            if is_left_to_wait {
                slot.claim.withhold_refusal(now, asked);
            } else {
                slot.claim.withheld = None;
                access.refuse(id, callers, cap, room, quiet);
            }
            // The grant of a permit that comes free ends the quiet.
            if is_flooded {
                slot.claim.wish_for(now, slot.claim.wish.max(1));
            }
        });
    }
}

/// What a lighter call of the slot could have of the free permits: none, if they are kept for a caller that stands.
fn room_for(slot: &SlotState, free: u32, index: &SlotIndex, sums: &Sums) -> u32 {
    if free == 0 || slot.claim.wants.queued > 0 || reuse_allowed(slot, index, sums).is_some() {
        0
    } else {
        free
    }
}

fn is_overloaded(name: &SlotName, index: &SlotIndex, sums: &Sums) -> bool {
    let loads = sources(name, index, sums).map(|holders| holders.load);
    let (demand, held) = loads.fold((0.0, 0), |sum, load| (sum.0 + load.demand(), sum.1 + load.held));
    demand > held as f64
}

/// Whom to ask for idle permits on behalf of a slot's tries, and for how many.
fn next_probe(
    now: Moment,
    id: SlotRef,
    search: &Search,
    index: &SlotIndex,
    sums: &Sums,
) -> Option<(SlotRef, u32)> {
    let slot = index.get(id).filter(|slot| slot.claim.failed_probes < slot.most_probes())?;
    let lacking = slot.claim.wants.tries.checked_sub(slot.claim.probing).filter(|lacking| *lacking > 0)?;
    let lender = likeliest_lender(now, &slot.name, index, sums)?;
    let is_short_trip = search.round_trip().as_secs_f64() < SHORT_TRIP * slot.usage.call_seconds();
    // In overload a lender will soon use the permit itself. But a first-release agent may have a caller waiting.
    let is_worth_it = !is_overloaded(&slot.name, index, sums)
        || lender.likely_idle(now) >= SURELY_IDLE
        || (is_short_trip && slot.claim.failed_probes == 0)
        || slot.dialect == Dialect::First;
    is_worth_it.then_some((lender.id, lacking))
}

/// Asks holders that have offered to give a permit up for as many as a slot lacks.
fn tell_listeners(
    now: Moment,
    id: SlotRef,
    name: &SlotName,
    index: &mut SlotIndex,
    access: &mut LedgerAccess,
) {
    let next = |index: &SlotIndex, sums: &Sums| {
        let claim = &index.get(id)?.claim;
        let lacking = claim.wants.total().checked_sub(claim.signalled).filter(|lacking| *lacking > 0)?;
        let listeners = sources(name, index, sums).flat_map(|holders| holders.listeners.iter().take(2));
        Some((listeners.filter(|(_, holder)| *holder != id).min()?.1, lacking))
    };
    while let Some((holder, lacking)) = next(index, access.sums()) {
        let told = index.edit(holder, |slot| {
            let wanted = lacking.min(slot.listening);
            slot.listening -= wanted;
            slot.told_at = now;
            slot.cut_reuse(slot.reuse.saturating_sub(wanted));
            access.recall(holder, Recall { permits: wanted, drain: true, wanted, ..Recall::default() });
            wanted
        });
        index.edit(id, |slot| slot.claim.note_signalled(now, told.unwrap_or(0)));
    }
}
