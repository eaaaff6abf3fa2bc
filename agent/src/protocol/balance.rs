//! Moves one slot's permits between its pool and the leader (R2).

use std::time::Duration;

use fleetcap_proto::{
    Dialect, Moment, SlotRef,
    bounds::MAX_BATCHES_PER_REPORT,
    v1::{Advice, Grant, Recall, Return, Saturated, SpentPermits, ToLeader},
    whole_millis,
};

use super::{Outbox, claim::Claim, cooling::Cooling};
use crate::pool::{Pool, Refusal};

/// A leader of the first release leaves two things to the agent. A worker that has just finished a call has this long
/// to start its next, before the permit counts as surplus.
const SURPLUS_DELAY: Duration = Duration::from_millis(2);
/// And a permit that was asked for waits this long for the caller's next try.
const UNUSED_PERMIT_WAIT: Duration = Duration::from_secs(1);

pub struct PermitBalance {
    pub slot_ref: SlotRef,
    /// All that the leader counts on this agent to account for, including permits that are due back.
    pub permits: u32,
    pub claim: Claim,
    pub cooling: Cooling,
    /// How many permits the leader believes to be in use, and when it believes that the first has cooled.
    pub told_in_use: u32,
    pub told_first_due: Option<Moment>,
    dialect: Dialect,
    /// Those that the leader wants back whether or not a caller waits for them.
    draining: u32,
    keep_idle: u32,
    shed_at: Moment,
    /// The leader asked for quiet while callers were queued here, and perhaps only for that reason.
    is_quiet_for_queue: bool,
}

impl PermitBalance {
    pub fn new(slot_ref: SlotRef, pool: &Pool) -> Self {
        Self {
            slot_ref,
            permits: 0,
            claim: Claim::new(pool),
            cooling: Cooling::default(),
            told_in_use: 0,
            told_first_due: None,
            dialect: Dialect::First,
            draining: 0,
            keep_idle: u32::MAX,
            shed_at: Moment::NEVER,
            is_quiet_for_queue: false,
        }
    }

    /// A new stream knows nothing of earlier borrows, drains or advice.
    pub fn restart(&mut self, dialect: Dialect, pool: &Pool) {
        (self.dialect, self.draining, self.told_in_use, self.told_first_due) = (dialect, 0, 0, None);
        self.claim.restart(dialect);
        self.set_keep_idle(Moment::ZERO, None, pool);
        self.end_quiet(pool);
    }

    /// With no stream, a permit can reach no other pod's caller. So this pod's may as well use it.
    pub fn reuse_all(&mut self, pool: &Pool) {
        self.cooling.allow(if pool.is_paused() { 0 } else { self.permits - self.draining }, pool);
    }

    /// Each of its permits goes back once it is no longer in use.
    pub fn stop_admitting(&mut self, pool: &Pool) {
        self.cooling.allow(0, pool);
    }

    /// For a message that says so: how many permits are in use, and how soon the first of them has cooled.
    pub fn tell_use(&mut self, now: Moment, pool: &Pool) -> (u32, Option<u32>) {
        (self.told_in_use, self.told_first_due) = (pool.in_use(), self.cooling.first_due(pool));
        (self.told_in_use, self.told_first_due.map(|due| whole_millis(due.since(now))))
    }

    /// What is cooling, in at most so many batches.
    pub fn spent(&self, now: Moment, most: usize, pool: &Pool) -> Vec<SpentPermits> {
        let batch = |(permits, left)| SpentPermits {
            slot: self.slot_ref.slot.0,
            permits,
            left_ms: whole_millis(left),
        };
        self.cooling.schedule(now, most, pool).into_iter().map(batch).collect()
    }

    /// The leader needs it to say when a cost will fit. For a single permit, the first to cool is enough.
    pub fn spent_to_report(&self, now: Moment, pool: &Pool) -> Vec<SpentPermits> {
        if pool.group.costs.are_counted() {
            self.spent(now, MAX_BATCHES_PER_REPORT, pool)
        } else {
            Vec::new()
        }
    }

    pub fn handle_grant(&mut self, now: Moment, grant: &Grant, pool: &Pool, leaving: bool) {
        self.set_permits(self.permits.saturating_add(grant.permits), pool);
        self.draining = 0;
        if self.dialect == Dialect::Claims && grant.keep_idle == Some(0) {
            self.told_in_use = self.told_in_use.saturating_add(grant.permits);
        }
        self.claim.handle_grant(grant.permits, pool.semaphore.waiting().permits());
        pool.hints.set_shortage(Refusal::Full);
        pool.hints.set_room_at(Moment::ZERO);
        self.set_keep_idle(now, grant.keep_idle, pool);
        self.end_quiet(pool);
        self.cooling.allow(if leaving || pool.is_paused() { 0 } else { self.permits }, pool);
        grant.reuse.into_iter().for_each(|most| self.cooling.allow_at_most(most, pool));
    }

    pub fn handle_advice(&mut self, now: Moment, advice: &Advice, pool: &Pool) {
        self.set_keep_idle(now, advice.keep_idle, pool);
        self.end_quiet(pool);
        advice.reuse.into_iter().for_each(|most| self.cooling.allow_at_most(most, pool));
    }

    pub fn handle_recall(&mut self, now: Moment, recall: &Recall, pool: &Pool, out: &mut Outbox) {
        if recall.drain {
            self.draining = self.draining.saturating_add(recall.permits).min(self.permits);
            self.cooling.withdraw(recall.permits, pool);
        } else {
            pool.semaphore.withdraw_idle(recall.permits, 0);
        }
        pool.listeners.tell(recall.wanted);
        let returned = self.give_back(now, !recall.drain || self.dialect == Dialect::First, pool, out);
        if recall.last && returned == 0 {
            self.set_keep_idle(now, Some(0), pool);
        }
    }

    pub fn handle_saturated(&mut self, now: Moment, saturated: &Saturated, pool: &Pool) {
        if let Some(max_cost) = saturated.max_cost {
            pool.refuse_costs_over(max_cost);
            pool.take_unattended_misses();
            return self.claim.forget(Moment::ZERO);
        }
        let quiet_until = now + Duration::from_millis(saturated.quiet_ms.into());
        let shortage = match saturated {
            Saturated { unauthorized: true, .. } => Refusal::Unauthorized,
            Saturated { unknown_class: true, .. } => Refusal::UnknownClass,
            _ => Refusal::Full,
        };
        // Every agent asks for a permit with no class, whether or not it makes such calls. And a class may be a link's.
        let is_links = || pool.group.links().is_some_and(|links| links.has_class(&pool.name.class));
        if pool.hints.set_shortage(shortage) != shortage
            && shortage != Refusal::Full
            && !pool.name.is_default()
            && !(shortage == Refusal::UnknownClass && is_links())
        {
            tracing::error!(limit = %pool.group.limit, class = %pool.name.class, cause = ?shortage, "the class cannot be used");
        }
        pool.hints.set_cap_met(saturated.cap());
        let room_in = Duration::from_millis(saturated.room_in_ms.into());
        pool.hints.set_room_at(if room_in.is_zero() { Moment::ZERO } else { now + room_in });
        pool.refuse_borrowers(saturated.refused.unwrap_or(u32::MAX), saturated.room, quiet_until);
        pool.take_unattended_misses();
        match saturated.refused {
            Some(callers) => self.claim.handle_refused(callers),
            None => self.claim.forget(quiet_until),
        }
        self.is_quiet_for_queue = saturated.refused.is_some() && pool.semaphore.waiting().queued > 0;
    }

    /// `notified` says that a caller has missed, or has released a permit that may be due back.
    pub fn act(&mut self, now: Moment, notified: bool, pool: &Pool, out: &mut Outbox) {
        if self.dialect == Dialect::Claims || now >= self.shed_at {
            self.shed(pool);
        } else if notified && pool.semaphore.idle() > self.keep_idle {
            self.shed_at = self.shed_at.min(now + SURPLUS_DELAY);
        }
        // They are too few for the first in line. Two pods that each kept such a part could wait for each other for ever.
        if pool.group.costs.are_counted() && pool.semaphore.waiting().all() > 0 {
            pool.semaphore.withdraw_idle(u32::MAX, 0);
            // Before the claim, or the leader might refuse it for want of these very permits.
            self.give_back(now, false, pool, out);
        }
        if self.is_quiet_for_queue && pool.semaphore.waiting().queued == 0 {
            self.end_quiet(pool);
        }
        // The claim goes first, or the leader might send the permit straight back for a caller that has gone.
        if let Some(borrow) = self.claim.act(now, self.slot_ref, pool) {
            out.send(ToLeader::Borrow(borrow));
        }
        self.give_back(now, false, pool, out);
    }

    /// Whether the pool has a reason to have notified the agent.
    pub fn is_behind(&self, pool: &Pool) -> bool {
        let surplus = pool.semaphore.idle() > self.keep_idle && self.shed_at == Moment::NEVER;
        let is_due_back = self.permits > self.cooling.spoken_for(pool);
        surplus || is_due_back || self.claim.is_behind(pool) || pool.spending.is_unwatched()
    }

    pub fn next_timeout(&self) -> Moment {
        self.shed_at.min(self.claim.next_timeout())
    }

    fn shed(&mut self, pool: &Pool) {
        self.shed_at = Moment::NEVER;
        if pool.semaphore.idle() > self.keep_idle {
            pool.semaphore.withdraw_idle(u32::MAX, self.keep_idle);
            self.end_quiet(pool);
            // Such a leader takes an unasked return to mean that this pod wants nothing.
            if self.dialect == Dialect::First {
                self.claim.forget(Moment::ZERO);
            }
        }
    }

    /// Says how many it returned.
    fn give_back(&mut self, now: Moment, answers_recall: bool, pool: &Pool, out: &mut Outbox) -> u32 {
        let permits = self.permits.saturating_sub(self.cooling.spoken_for(pool));
        if permits > 0 || answers_recall {
            self.set_permits(self.permits - permits, pool);
            self.draining = self.draining.saturating_sub(permits);
            let (lease_id, slot) = (self.slot_ref.lease.0, self.slot_ref.slot.0);
            let (in_flight, cools_in_ms) = self.tell_use(now, pool);
            out.send(ToLeader::Return(Return {
                lease_id,
                slot,
                permits,
                in_flight,
                answers_recall,
                cools_in_ms,
                spent: self.spent_to_report(now, pool),
            }));
        }
        permits
    }

    fn set_keep_idle(&mut self, now: Moment, keep_idle: Option<u32>, pool: &Pool) {
        self.keep_idle = keep_idle.unwrap_or(u32::MAX);
        pool.hints.set_keep_idle(self.keep_idle);
        self.shed_at = keep_idle.map_or(Moment::NEVER, |_| now + UNUSED_PERMIT_WAIT);
    }

    fn end_quiet(&mut self, pool: &Pool) {
        self.is_quiet_for_queue = false;
        self.claim.unmute();
        pool.hints.end_quiet();
    }

    fn set_permits(&mut self, permits: u32, pool: &Pool) {
        self.permits = permits;
        pool.show_permits(permits);
    }
}
