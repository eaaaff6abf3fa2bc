//! Keeps the leader told of who wants permits in one slot.
//!
//! Both ends count each answer off the last claim alike. So the agent knows what the leader believes, and speaks only
//! when that is wrong. Costs make that count inexact, so with them it speaks again after each answer.

use std::{collections::VecDeque, time::Duration};

use fleetcap_proto::{
    Dialect, Moment, SlotRef, Wants,
    bounds::{MAX_CONCURRENT, MAX_RATE},
    timing::BORROW_REPEAT_INTERVAL,
    v1::{self, Borrow},
};

use crate::pool::Pool;

/// From this many queued callers, a change of under a quarter makes no difference to the next few grants.
const LONG_QUEUE: u32 = 8;
/// How long such a change may go untold.
const SMALL_CHANGE_DELAY: Duration = Duration::from_millis(100);
/// A leader of the first release starts a search for each borrow, so a burst of misses grows one at this pace.
const FIRST_DIALECT_DELAY: Duration = Duration::from_millis(1);

pub struct Claim {
    dialect: Dialect,
    /// Permits wanted for callers that were refused and did not wait.
    tries: u32,
    /// So that a pod's first call finds a permit.
    wants_first_permit: bool,

    /// What the leader believes: who waits, and when the first few came.
    told: Wants,
    told_arrivals: VecDeque<Moment>,
    /// The cost of the first in line, or 0 if the leader may have that wrong.
    told_cost: u32,
    told_at: Moment,
    /// The sums of the answers that the slot has had on this stream.
    granted: u32,
    refused: u32,
    /// The leader wants no borrow until then.
    muted_until: Moment,
    due: Moment,
}

impl Claim {
    pub fn new(pool: &Pool) -> Self {
        Self::for_stream(Dialect::First, 0, !pool.name.has_key())
    }

    /// A new stream knows nothing of earlier borrows.
    pub fn restart(&mut self, dialect: Dialect) {
        *self = Self::for_stream(dialect, self.tries, self.wants_first_permit);
    }

    /// `waiting` is how many permits the callers in line wait for.
    pub fn handle_grant(&mut self, permits: u32, waiting: u32) {
        self.granted = self.granted.wrapping_add(permits);
        // The leader may seek fewer permits for tries than it was told, so the first that come answer them all.
        let answered = if permits > self.told.callers() { std::mem::take(&mut self.told.tries) } else { 0 };
        self.told.grant(permits);
        self.told_arrivals.drain(..self.told_arrivals.len().min(permits as usize));
        self.tries = self.tries.saturating_sub(permits.saturating_sub(waiting).max(answered));
        (self.wants_first_permit, self.told_cost) = (false, 0);
    }

    /// The limit's settings have changed, and a cost that could fit may no longer.
    pub fn repeat_costs(&mut self) {
        self.told_cost = 0;
    }

    pub fn handle_refused(&mut self, callers: u32) {
        self.refused = self.refused.wrapping_add(callers);
        self.told = Wants { borrowing: self.told.borrowing.saturating_sub(callers), tries: 0, ..self.told };
        (self.tries, self.wants_first_permit, self.told_cost) = (0, false, 0);
    }

    /// The leader has forgotten the claim.
    pub fn forget(&mut self, muted_until: Moment) {
        self.handle_refused(0);
        self.told = Wants::default();
        self.muted_until = muted_until;
    }

    pub fn unmute(&mut self) {
        self.muted_until = Moment::ZERO;
    }

    /// Gives the borrow that is due now, if any.
    pub fn act(&mut self, now: Moment, slot: SlotRef, pool: &Pool) -> Option<Borrow> {
        if now >= self.repeat_at() {
            self.forget(self.muted_until);
        }
        self.tries = self.tries.saturating_add(pool.take_unattended_misses());
        let wants = self.wants(pool);
        self.wants_first_permit &= wants.callers() == 0;
        self.due = self.tell_at(wants, pool).max(self.muted_until);
        (now >= self.due).then(|| self.tell(now, wants, slot, pool))
    }

    /// Whether the leader counts on callers that wait here.
    pub fn stands(&self) -> bool {
        self.dialect == Dialect::Claims && self.told.callers() > 0
    }

    pub fn is_behind(&self, pool: &Pool) -> bool {
        self.tell_at(self.wants(pool), pool) < self.due
    }

    pub fn next_timeout(&self) -> Moment {
        self.due.min(self.repeat_at())
    }

    fn for_stream(dialect: Dialect, tries: u32, wants_first_permit: bool) -> Self {
        Self {
            dialect,
            tries,
            wants_first_permit,
            told: Wants::default(),
            told_arrivals: VecDeque::new(),
            told_cost: 0,
            told_at: Moment::ZERO,
            granted: 0,
            refused: 0,
            muted_until: Moment::ZERO,
            due: Moment::ZERO,
        }
    }

    fn wants(&self, pool: &Pool) -> Wants {
        // Its callers claim their places again, with how long they have waited, when the pause ends.
        if pool.is_paused() {
            return Wants::default();
        }
        let waiting = pool.semaphore.waiting();
        let tries = self.tries.max((self.wants_first_permit && waiting.all() == 0).into());
        let most = if pool.group.costs.are_counted() { MAX_RATE } else { MAX_CONCURRENT };
        let room = pool.group.most_usable().map_or(most, |most| most.saturating_sub(pool.permits()));
        Wants { queued: waiting.queued_permits, borrowing: waiting.borrowed_permits, tries: tries.min(room) }
    }

    fn tell_at(&self, wants: Wants, pool: &Pool) -> Moment {
        let told = self.told;
        if self.dialect == Dialect::First {
            let at = if told.total() > 0 { self.told_at + FIRST_DIALECT_DELAY } else { Moment::ZERO };
            return if wants.total() > told.total() { at } else { Moment::NEVER };
        }
        let change = wants.queued.abs_diff(told.queued);
        let is_small = wants.queued.min(told.queued) >= LONG_QUEUE && change <= told.queued / 4;
        let has_new_first =
            wants.queued > 0 && pool.semaphore.waiting().first != self.told_arrivals.front().copied();
        let has_new_cost = || wants.callers() > 0 && pool.semaphore.waiting().first_permits != self.told_cost;
        let is_urgent = (change > 0 && !is_small)
            || (pool.group.costs.are_counted() && has_new_cost())
            || wants.borrowing > told.borrowing
            || wants.tries >= told.tries.saturating_mul(2).max(1)
            // The leader asks no pod for an idle permit while it believes that callers wait there.
            || (told.callers() > 0 && pool.semaphore.idle() > 0)
            // With no permit to reuse, its callers depend on their places in the leader's line.
            || (has_new_first && pool.semaphore.allowed() == 0);
        match () {
            () if is_urgent => Moment::ZERO,
            () if wants.callers() != told.callers() || has_new_first => self.told_at + SMALL_CHANGE_DELAY,
            () => Moment::NEVER,
        }
    }

    fn tell(&mut self, now: Moment, wants: Wants, slot: SlotRef, pool: &Pool) -> Borrow {
        let front = pool.semaphore.front();
        let (costs, highest_cost) = if pool.group.costs.are_counted() {
            (front.costs, front.highest_cost.max(pool.costs.take_highest_tried()))
        } else {
            Default::default()
        };
        self.told_cost = costs.first().copied().unwrap_or(0);
        let claim = v1::Claim {
            queued: wants.queued,
            borrowing: wants.borrowing,
            tries: wants.tries,
            granted: self.granted,
            refused: self.refused,
            waited_us: front.arrivals.iter().map(|at| now.since(*at).as_micros() as u64).collect(),
            time_left_ms: front.answer_by.since(now).as_millis().try_into().unwrap_or(u32::MAX),
            most: pool.group.most_usable(),
            costs,
            highest_cost,
        };
        (self.told, self.told_arrivals) = (wants, front.arrivals.into());
        (self.told_at, self.due) = (now, Moment::NEVER);
        Borrow {
            lease_id: slot.lease.0,
            slot: slot.slot.0,
            permits: wants.total().min(MAX_CONCURRENT),
            queued: wants.queued > 0,
            class: pool.name.class.to_string(),
            key: pool.name.key.to_string(),
            claim: (self.dialect == Dialect::Claims).then_some(claim),
        }
    }

    /// A leader of the first release forgets a borrow that is not repeated.
    fn repeat_at(&self) -> Moment {
        let must_repeat = self.dialect == Dialect::First && self.told.total() > 0;
        if must_repeat { self.told_at + BORROW_REPEAT_INTERVAL } else { Moment::NEVER }
    }
}
