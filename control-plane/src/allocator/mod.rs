//! Policy for one limit: a central semaphore first, and a cache only where that pays. It acts only through a
//! [`LedgerAccess`], so it cannot break the cap.
//!
//! One borrow goes like this:
//!
//! 1. It replaces its slot's `claim`, and the slot takes its place in `line`.
//! 2. A free permit goes to the first in line. The grant lets the slot *keep* idle permits only if `caching` pays, and
//!    *reuse* a permit for its own next caller only as far as its `rivals` allow. With neither right, the permit comes
//!    back when its call ends, as it would to a semaphore on a server.
//! 3. With none free, a `search` recalls idle permits from the slots that keep them.
//! 4. Once every such slot has answered, the limit is really full. `answers` refuses the callers that only borrow,
//!    unless they are owed a `fair_wait`. The rest *stand*: they stay in line, and others lose the rights that would
//!    keep a permit from them.
//!
//! With `counts: cost` every number here is of permits, and `line` grants only whole calls.
//!
//! Rights are given only with grants, and each is taken away at most once. That bounds the messages for a call.

mod answers;
mod caching;
mod ceilings;
mod claim;
mod costs;
mod excess;
mod fair_wait;
mod groups;
mod index;
mod ledger_access;
mod line;
mod opening;
mod reservations;
mod rivals;
mod scope;
mod search;
mod slot;
#[cfg(test)]
mod tests;
mod tuning;

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{
    Dialect, Moment, SlotName, SlotRef,
    v1::{Borrow, Report, Return},
    words::{Counts, Fairness},
};

use answers::Answers;
use index::SlotIndex;
pub use ledger_access::{LedgerAccess, Order};
use opening::Opening;
use reservations::Reservations;
use scope::cap_met;
use search::Search;
use slot::{PendingRecall, SlotState};

#[derive(Debug, Default)]
pub struct Allocator {
    index: SlotIndex,
    search: Search,
    answers: Answers,
    reservations: Reservations,
    opening: Opening,
}

impl Allocator {
    /// The slot's agent has a stream, and holds exactly this many.
    pub fn join(&mut self, now: Moment, slot: SlotRef, name: SlotName, held: u32, dialect: Dialect) {
        self.leave(slot, &name);
        self.index.insert(SlotState::new(now, slot, name, held, dialect));
    }

    /// The slot can no longer be given or asked for anything, and its count may be about to fall.
    pub fn leave(&mut self, slot: SlotRef, name: &SlotName) {
        let recall = self.index.remove(slot).and_then(|slot| slot.recall);
        self.end_probe(recall, false);
        self.index.touch(name);
    }

    /// Any of the limit's settings may have changed.
    pub fn configure(&mut self, fairness: Fairness, counts: Counts) {
        self.index.counts_cost = counts == Counts::Cost;
        self.index.configure(fairness);
    }

    /// More or fewer of these keys' permits may be free.
    pub fn handle_keys_changed(&mut self, keys: Vec<Arc<str>>) {
        self.index.touched_keys.extend(keys.into_iter().filter(|key| !key.is_empty()));
    }

    /// The most that a slot's lease may be brought up to, whatever is free.
    pub fn set_allowance(&mut self, slot: SlotRef, allowance: Option<u32>) {
        // Its other slots may have made room meanwhile.
        if self.index.get(slot).is_some_and(|slot| slot.allowance.or(allowance).is_some()) {
            self.index.edit(slot, |slot| (slot.allowance, slot.claim.blocked) = (allowance, false));
        }
    }

    /// Soft caps and reservations change with no word to a claim, so each report is a reason to look at its cost again.
    pub fn review_cost(&mut self, slot: SlotRef, access: &mut LedgerAccess) {
        if self.index.get(slot).is_some_and(|slot| slot.claim.next_cost() > 1) {
            self.index.edit(slot, |slot| {
                slot.claim.blocked = ceilings::is_in_the_way(slot.id, slot.claim.next_cost(), access);
                slot.hold_back_if_out_of_reach(access);
            });
        }
    }

    pub fn handle_ceiling_applied(&mut self, now: Moment, slot: SlotRef) {
        self.index.edit(slot, |slot| slot.claim.unblock(now));
    }

    pub fn handle_report(&mut self, now: Moment, slot: SlotRef, report: &Report) {
        self.index.edit(slot, |slot| {
            let hold_seconds = f64::from(report.hold_seconds);
            if hold_seconds != std::mem::replace(&mut slot.usage.hold_seconds, hold_seconds) {
                self.answers.fair_wait.note_call_ended(now, slot);
            }
            slot.usage.demand = report.demand.into();
            slot.usage.see(now, report.in_flight);
            slot.listening = report.listening;
            slot.claim.hear(now);
            slot.silent &= slot.recall.is_some();
            if slot.dialect == Dialect::First {
                slot.claim.wants.queued = slot.claim.wants.queued.min(report.waiting);
            }
        });
    }

    /// A pod that reuses its permits at a steady pace gives no other sign that its calls end.
    pub fn handle_calls_admitted(&mut self, now: Moment) {
        self.answers.fair_wait.note_progress(now);
    }

    pub fn handle_borrow(&mut self, now: Moment, slot: SlotRef, borrow: &Borrow, access: &mut LedgerAccess) {
        let (cap, search_time) = (access.ledger().cap_for(slot), 2 * self.search.answer_wait());
        self.index.edit(slot, |slot| {
            slot.claim.replace(now, borrow, cap, search_time);
            slot.usage.cost =
                borrow.claim.iter().find_map(|it| it.costs.first().copied()).unwrap_or(slot.usage.cost);
            slot.silent &= slot.recall.is_some();
            let need = slot.held.saturating_add(slot.claim.total().min(slot.allowance_left(access))).min(cap);
            slot.peak.note(need);
            if need > access.ledger().planned_ceiling(slot.id) {
                ceilings::make_room(slot.id, need, access);
            }
            slot.claim.blocked = ceilings::is_in_the_way(slot.id, slot.claim.next_cost(), access);
            if slot.claim.wants.total() > 0 {
                slot.usage.see(now, slot.held);
            }
            slot.hold_back_if_out_of_reach(access);
            if slot.claim.wants.queued > 0 {
                self.opening.note_queued_since(slot.claim.since());
            }
        });
    }

    /// The leader has refused all the slot's callers itself.
    pub fn drop_claim(&mut self, slot: SlotRef) {
        self.index.edit(slot, |slot| slot.claim.clear());
    }

    /// The ledger has already booked it.
    pub fn handle_return(&mut self, now: Moment, slot: SlotRef, name: &SlotName, returned: &Return) {
        self.index.touch(name);
        let found = returned.permits > 0;
        let recall = self.index.edit(slot, |slot| {
            // An agent of the first release that has more than it can use forgets what it asked for.
            if slot.dialect == Dialect::First && !returned.answers_recall && slot.reuse == slot.held {
                slot.claim.clear();
            }
            slot.held -= returned.permits;
            if found {
                slot.claim.blocked = false;
                self.answers.fair_wait.note_call_ended(now, slot);
            }
            slot.reuse = slot.reuse.min(slot.held);
            slot.usage.see(now, returned.in_flight);
            let recall = slot.recall.take_if(|_| returned.answers_recall)?;
            slot.keeps &= found || !recall.last;
            slot.silent = false;
            Some(recall)
        });
        if let Some(recall) = recall.flatten() {
            self.search.note_answer(now.since(recall.sent_at), found);
            self.end_probe(Some(recall), found);
        }
    }

    /// Acts on all that has been handled. Call it after each input, and at [`Self::next_timeout`].
    pub fn act(&mut self, now: Moment, access: &mut LedgerAccess) {
        while let Some(&(_, slot)) = self.index.timers.first().filter(|(at, _)| now >= *at) {
            self.keep_time(now, slot, access);
        }
        self.opening.keep_time(now, access.ledger());
        self.reservations.update(now, &self.index, access);
        loop {
            for key in self.index.touched_keys.clone() {
                self.index.check_key(&key, access.sums());
            }
            if self.opening.may_serve(access.ledger()) {
                self.index.touched_keys.extend(self.opening.take_waiting_keys());
                self.move_permits(now, access);
            }
            if !std::mem::take(&mut self.answers.has_cleared_a_way) {
                break;
            }
        }
        self.answers.fair_wait.note_queued(now, self.index.load.queued);
        self.opening.leave_for_later(std::mem::take(&mut self.index.touched_keys));
    }

    pub fn next_timeout(&self) -> Moment {
        let of_slots = self.index.timers.first().map_or(Moment::NEVER, |(at, _)| *at);
        of_slots.min(self.opening.next_timeout()).min(self.reservations.next_timeout())
    }

    /// How many of a slot's permits come back as their calls end.
    pub fn due_back(&self, slot: SlotRef) -> u32 {
        self.index.get(slot).map_or(0, |slot| slot.held - slot.reuse)
    }

    /// That of the slot's last caller to be first in line.
    pub fn last_cost(&self, slot: SlotRef) -> u32 {
        self.index.get(slot).map_or(1, |slot| slot.usage.cost.max(1))
    }

    pub fn demand(&self) -> f64 {
        self.index.load.demand()
    }

    pub fn queued(&self) -> u64 {
        self.index.load.queued
    }

    pub fn dialect(&self, slot: SlotRef) -> Option<Dialect> {
        self.index.get(slot).map(|slot| slot.dialect)
    }

    pub fn is_saturated(&self, now: Moment) -> bool {
        now < self.answers.saturated_until
            || self.index.classes.values().any(|class| !class.standing.is_empty())
    }

    fn move_permits(&mut self, now: Moment, access: &mut LedgerAccess) {
        line::serve(now, &mut self.index, access);
        let keys: Vec<_> = self.index.touched_keys.iter().cloned().collect();
        excess::drain(&keys, &mut self.index, access);
        self.seek_for_callers(now, &keys, access);
        if !self.opening.may_refuse() {
            return;
        }
        while let Some(&slot) = self.index.trying.first() {
            self.answers.seek_for_tries(now, slot, &self.search, &mut self.index, access);
        }
        rivals::make_way(&keys, &mut self.index, access);
        if self.index.load.callers == 0 {
            self.search.rest();
        }
    }

    /// The callers of a key that is at its cap have a search of their own. All others of a class share one.
    fn seek_for_callers(&mut self, now: Moment, keys: &[Arc<str>], access: &mut LedgerAccess) {
        let Self { index, search, answers, opening, .. } = self;
        let name = |class: &Arc<str>, key: &Arc<str>| SlotName { class: class.clone(), key: key.clone() };
        let of_keys = keys.iter().flat_map(|key| {
            let at_cap = index.groups_of_key(key).filter(|(_, group)| group.is_at_cap);
            at_cap.map(move |(class, group)| (name(class, key), group.holders.load.callers))
        });
        let of_classes =
            index.classes.iter().map(|(class, group)| (name(class, &Arc::default()), group.callers));
        for (scope, callers) in
            of_keys.chain(of_classes).filter(|(_, callers)| *callers > 0).collect::<Vec<_>>()
        {
            if !search.is_over(now, &scope, callers, index, access) || !opening.may_refuse() {
                continue;
            }
            let unsettled = index.classes[&scope.class].unsettled.iter().map(|key| name(&scope.class, key));
            let groups: Vec<_> = if scope.has_key() { vec![scope] } else { unsettled.collect() };
            groups.iter().for_each(|group| answers.settle(now, group, index, access));
        }
    }

    fn keep_time(&mut self, now: Moment, slot: SlotRef, access: &mut LedgerAccess) {
        let withheld = self.index.get(slot).filter(|slot| slot.claim.withheld.is_some());
        let cap = withheld.map(|slot| cap_met(&slot.name, &self.index, access.sums())).unwrap_or_default();
        let late = self.index.edit(slot, |slot| {
            slot.spared_until.take_if(|until| now >= *until);
            slot.claim.keep_time(now);
            if slot.claim.withheld.take_if(|withheld| now >= withheld.until).is_some() {
                access.refuse(slot.id, 0, cap, 0, Duration::ZERO);
            }
            slot.silent = slot.claim.has_lapsed(now);
            if now >= slot.peak.window_ends() {
                slot.peak.roll(now, slot.id, slot.usage.hold_seconds > 0.0, access);
                // A caller may be queued for hours, and must not then lose its turn to a commit.
                slot.peak
                    .note(slot.held.saturating_add(slot.claim.total()).min(access.ledger().cap_for(slot.id)));
            }
            let recall = slot.recall.as_mut().filter(|recall| now >= recall.due)?;
            let due = recall.sent_at + self.search.silence();
            slot.silent |= now >= due;
            Some(std::mem::replace(recall, PendingRecall { expected: 0, probe_for: None, due, ..*recall }))
        });
        self.end_probe(late.flatten(), false);
    }

    fn end_probe(&mut self, recall: Option<PendingRecall>, found: bool) {
        if let Some(PendingRecall { probe_for: Some(seeker), expected, .. }) = recall {
            self.index.edit(seeker, |slot| {
                slot.claim.probing = slot.claim.probing.saturating_sub(expected);
                slot.claim.failed_probes += u32::from(!found);
            });
        }
    }
}
