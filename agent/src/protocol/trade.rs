//! Moves one slot's permits between its pool and the leader (R2).

use std::time::Duration;

use fleetcap_proto::{
    Account, Moment,
    bounds::MAX_CONCURRENT,
    v1::{Borrow, Grant, Recall, Return, Saturated, ToLeader},
};

use super::Outbox;
use crate::pool::{Pool, Refusal};

/// Lets a worker that has just finished a call start its next before the permit counts as surplus.
const SURPLUS_PATIENCE: Duration = Duration::from_millis(2);
/// How long a permit that was asked for waits for the caller's next try.
const UNUSED_PATIENCE: Duration = Duration::from_secs(1);
/// A burst of misses grows one borrow at this pace, instead of sending one each.
const ASK_INTERVAL: Duration = Duration::from_millis(1);
const ASK_LIFETIME: Duration = Duration::from_secs(1);

pub struct Trade {
    pub account: Account,
    /// All that the leader counts on this agent to account for, including permits that are being drained.
    pub permits: u32,
    keep_idle: u32,
    shed_at: Moment,
    /// Permits wanted for callers that were refused and did not wait.
    unattended: u32,
    asked: u32,
    asked_at: Moment,
    /// When to look again at whether to ask.
    ask_at: Moment,
    quiet_until: Moment,
}

impl Trade {
    /// A slot with no key starts by wanting one permit, so that a pod's first call finds one.
    pub fn new(account: Account, pool: &Pool) -> Self {
        Self {
            account,
            permits: 0,
            keep_idle: u32::MAX,
            shed_at: Moment::NEVER,
            unattended: (!pool.name().has_key()).into(),
            asked: 0,
            asked_at: Moment::ZERO,
            ask_at: Moment::ZERO,
            quiet_until: Moment::ZERO,
        }
    }

    /// A new stream knows nothing of earlier borrows, drains or advice.
    pub fn restart(&mut self, pool: &Pool) {
        self.asked = 0;
        self.handle_advice(Moment::ZERO, None, pool);
        pool.allow(self.permits);
    }

    pub fn handle_grant(&mut self, now: Moment, grant: &Grant, pool: &Pool, leaving: bool) {
        self.set_permits(self.permits.saturating_add(grant.permits), pool);
        self.asked = self.asked.saturating_sub(grant.permits);
        let waiting = pool.waiting();
        let waiting = waiting.callers + waiting.shadows;
        pool.set_shortage(Refusal::Full);
        self.unattended = self.unattended.saturating_sub(grant.permits.saturating_sub(waiting));
        self.handle_advice(now, grant.keep_idle, pool);
        pool.allow(if leaving { 0 } else { self.permits });
    }

    pub fn handle_advice(&mut self, now: Moment, keep_idle: Option<u32>, pool: &Pool) {
        self.keep_idle = keep_idle.unwrap_or(u32::MAX);
        pool.set_keep_idle(self.keep_idle);
        self.shed_at = keep_idle.map_or(Moment::NEVER, |_| now + UNUSED_PATIENCE);
        self.end_quiet(pool);
    }

    pub fn handle_recall(&mut self, recall: &Recall, pool: &Pool, out: &mut Outbox) {
        if recall.drain {
            pool.withdraw(recall.permits);
        } else {
            pool.withdraw_idle(recall.permits, 0);
        }
        self.give_back(true, pool, out);
    }

    pub fn handle_saturated(&mut self, now: Moment, saturated: &Saturated, pool: &Pool) {
        let quiet_until = now + Duration::from_millis(saturated.quiet_ms.into());
        let shortage = match saturated {
            Saturated { unauthorized: true, .. } => Refusal::Unauthorized,
            Saturated { unknown_class: true, .. } => Refusal::UnknownClass,
            _ => Refusal::Full,
        };
        // Every agent asks for a permit with no class, whether or not it makes such calls.
        if pool.set_shortage(shortage) != shortage && shortage != Refusal::Full && !pool.name().is_default() {
            tracing::error!(limit = %pool.gate().limit(), class = %pool.name().class, cause = ?shortage, "the class cannot be used");
        }
        pool.keep_quiet(quiet_until);
        pool.take_unattended_misses();
        (self.asked, self.unattended) = (0, 0);
        (self.quiet_until, self.ask_at) = (quiet_until, quiet_until);
    }

    /// `rung` says that a caller has missed, or has released a permit that may be due back.
    pub fn act(&mut self, now: Moment, rung: bool, pool: &Pool, out: &mut Outbox) {
        if now >= self.shed_at {
            self.shed_at = Moment::NEVER;
            if pool.idle() > self.keep_idle {
                pool.withdraw_idle(u32::MAX, self.keep_idle);
                // The leader takes an unasked return to mean that this pod wants nothing.
                (self.asked, self.unattended) = (0, 0);
                self.end_quiet(pool);
            }
        } else if rung && pool.idle() > self.keep_idle {
            self.shed_at = self.shed_at.min(now + SURPLUS_PATIENCE);
        }
        self.give_back(false, pool, out);
        if rung || now >= self.ask_at {
            self.ask(now, pool, out);
        }
    }

    /// Whether the pool has a reason to have rung.
    pub fn is_behind(&self, pool: &Pool) -> bool {
        let waiting = pool.waiting();
        let surplus = pool.idle() > self.keep_idle && self.shed_at == Moment::NEVER;
        surplus || self.permits > pool.spoken_for() || waiting.callers + waiting.shadows > self.asked
    }

    pub fn next_timeout(&self) -> Moment {
        self.shed_at.min(self.ask_at)
    }

    fn ask(&mut self, now: Moment, pool: &Pool, out: &mut Outbox) {
        if self.asked > 0 && now >= self.asked_at + ASK_LIFETIME {
            (self.asked, self.unattended) = (0, 0);
        }
        self.unattended = self.unattended.saturating_add(pool.take_unattended_misses());
        let waiting = pool.waiting();
        let permits = (waiting.callers + waiting.shadows).saturating_add(self.unattended).min(MAX_CONCURRENT);
        let earliest = self.quiet_until.max(if self.asked > 0 { self.asked_at + ASK_INTERVAL } else { now });
        if permits > self.asked && now >= earliest {
            let (lease_id, slot) = (self.account.lease.0, self.account.slot.0);
            let (class, key, queued) =
                (pool.name().class.to_string(), pool.name().key.to_string(), waiting.any_queued);
            out.send(ToLeader::Borrow(Borrow { lease_id, slot, permits, queued, class, key }));
            (self.asked, self.asked_at) = (permits, now);
        }
        self.ask_at = match self.asked {
            _ if now < self.quiet_until => self.quiet_until,
            asked if permits > asked => earliest,
            0 => Moment::NEVER,
            _ => self.asked_at + ASK_LIFETIME,
        };
    }

    fn give_back(&mut self, answers_recall: bool, pool: &Pool, out: &mut Outbox) {
        let permits = self.permits.saturating_sub(pool.spoken_for());
        if permits > 0 || answers_recall {
            self.set_permits(self.permits - permits, pool);
            let (lease_id, slot, in_flight) = (self.account.lease.0, self.account.slot.0, pool.running());
            out.send(ToLeader::Return(Return { lease_id, slot, permits, in_flight, answers_recall }));
        }
    }

    fn end_quiet(&mut self, pool: &Pool) {
        (self.quiet_until, self.ask_at) = (Moment::ZERO, Moment::ZERO);
        pool.end_quiet();
    }

    fn set_permits(&mut self, permits: u32, pool: &Pool) {
        self.permits = permits;
        pool.show_permits(permits);
    }
}
