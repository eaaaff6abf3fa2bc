//! One pool that the agent is looking after.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{
    Dialect, Moment, SlotRef,
    timing::BORROW_REPEAT_INTERVAL,
    v1::{Calls, Report, ToLeader},
    whole_millis,
};

use super::{Outbox, balance::PermitBalance, demand::Demand};
use crate::pool::{Pool, Refusal};

/// Below this, the demand of a fleet's many quiet pods would be most of what the leader hears.
const SMALL_DEMAND: f32 = 1.0;
/// How long a permit that was fetched for a first call waits for one, if permits are scarce.
const FIRST_CALL_WAIT: Duration = Duration::from_secs(1);

pub struct Slot {
    pub pool: Arc<Pool>,
    pub balance: PermitBalance,
    pub demand: Demand,
    /// A caller has missed, or has released a permit that may be due back.
    pub notified: bool,
    pub used_at: Moment,
    has_had_callers: bool,
    /// When it was first seen with a permit and no caller so far.
    unused_since: Moment,
    /// What the present stream was last told.
    reported: Option<Readings>,
    /// While callers wait, the leader must hear of the slot by then.
    report_by: Moment,
}

/// What a report would tell the leader.
#[derive(Clone, Copy, PartialEq)]
pub enum News {
    None,
    /// It can wait until the agent has something else to say, at the latest its next renewal.
    Minor,
    Urgent,
}

#[derive(Clone, Copy, Default)]
struct Readings {
    in_use: u32,
    first_due: Option<Moment>,
    waiting: u32,
    listening: u32,
    demand: f32,
}

impl Slot {
    pub fn new(now: Moment, slot_ref: SlotRef, pool: Arc<Pool>, dialect: Dialect) -> Self {
        let (mut balance, demand) = (PermitBalance::new(slot_ref, &pool), Demand::default());
        balance.restart(dialect, &pool);
        Self {
            pool,
            balance,
            demand,
            notified: true,
            used_at: now,
            has_had_callers: false,
            unused_since: Moment::NEVER,
            reported: None,
            report_by: Moment::NEVER,
        }
    }

    /// A new stream knows nothing of earlier reports.
    pub fn restart(&mut self, dialect: Dialect, admitting: bool) {
        self.reported = None;
        self.balance.restart(dialect, &self.pool);
        if admitting {
            self.balance.reuse_all(&self.pool);
        }
    }

    /// Says whatever needs saying, and when to do so next.
    pub fn act(&mut self, now: Moment, leaving: bool, out: &mut Outbox) -> Moment {
        let shadows_due = self.pool.expire_shadows(now);
        self.balance.act(now, std::mem::take(&mut self.notified), &self.pool, out);
        let stands = self.balance.claim.stands();
        if stands && now >= self.report_by {
            self.report(now, leaving, out);
        }
        self.report_by =
            if stands { self.report_by.min(now + BORROW_REPEAT_INTERVAL) } else { Moment::NEVER };
        self.balance.next_timeout().min(shadows_due).min(self.report_by)
    }

    /// R6: the permits are gone. Calls that run on only reduce what the next lease admits.
    pub fn drop_permits(&mut self) {
        self.balance.stop_admitting(&self.pool);
        self.balance.cooling.forget(&self.pool);
        self.pool.show_permits(0);
        let cooling = std::mem::take(&mut self.balance.cooling);
        self.balance = PermitBalance::new(self.balance.slot_ref, &self.pool);
        self.balance.cooling = cooling;
    }

    /// Adds what has happened since the last sample to `calls`.
    pub fn sample(&mut self, now: Moment, elapsed: Duration, calls: &mut Calls) {
        let usage = self.pool.take_usage();
        self.demand.sample(elapsed, &usage, &self.pool);
        calls.add(&usage.calls);
        if usage.calls.admitted > 0 || usage.calls.refused > 0 || !self.is_idle() {
            self.used_at = now;
            self.has_had_callers = true;
        }
    }

    /// Were this pod to die, a permit that it never used would be lost to the others until its lease expired.
    pub fn give_up_unused_permit(&mut self, now: Moment) {
        if !self.has_had_callers && self.balance.permits > 0 {
            self.unused_since = self.unused_since.min(now);
            if now >= self.unused_since + FIRST_CALL_WAIT {
                self.pool.semaphore.withdraw_idle(u32::MAX, 0);
            }
        }
    }

    /// Whether to close it when it is idle. Keys and mistaken class names come from no bounded set.
    pub fn is_passing(&self) -> bool {
        self.pool.name.has_key()
            || !self.pool.name.is_default() && self.pool.hints.shortage() != Refusal::Full
    }

    pub fn is_busy(&self) -> bool {
        self.demand.calls > 0.0 || !self.is_idle()
    }

    pub fn is_idle(&self) -> bool {
        self.pool.running() + self.pool.in_use() + self.pool.semaphore.waiting().all() == 0
    }

    /// Stops admitting, if it has no calls. After that it may be forgotten with all its permits.
    pub fn try_to_vacate(&mut self) -> bool {
        if !self.is_idle() {
            return false;
        }
        self.pool.semaphore.withdraw_idle(u32::MAX, 0);
        if self.balance.cooling.spoken_for(&self.pool) > 0 {
            // A call slipped in. What was withdrawn goes back to the leader.
            self.pool.notify();
            return false;
        }
        self.drop_permits();
        self.balance.restart(Dialect::First, &self.pool);
        true
    }

    /// The leader no longer counts the listeners that it has told.
    pub fn note_told(&mut self, listeners: u32) {
        self.reported.iter_mut().for_each(|last| last.listening = last.listening.saturating_sub(listeners));
    }

    pub fn news(&self) -> News {
        // The leader takes a slot that it has not heard of to be idle.
        let untold = self.pool.name.has_key().then(Readings::default);
        let Some(last) = self.reported.or(untold) else { return News::Urgent };
        let (in_use, first_due) = (self.balance.told_in_use, self.balance.told_first_due);
        Readings { in_use, first_due, ..last }.news(self.readings())
    }

    pub fn report(&mut self, now: Moment, leaving: bool, out: &mut Outbox) {
        let Readings { waiting, listening, demand, .. } = *self.reported.insert(self.readings());
        let (in_flight, cools_in_ms) = self.balance.tell_use(now, &self.pool);
        self.report_by = self.report_by.max(now + BORROW_REPEAT_INTERVAL);
        out.send(ToLeader::Report(Report {
            lease_id: self.balance.slot_ref.lease.0,
            slot: self.balance.slot_ref.slot.0,
            in_flight,
            waiting,
            demand,
            hold_seconds: self.demand.hold_seconds as f32,
            leaving,
            listening,
            cools_in_ms,
            spent: self.balance.spent_to_report(now, &self.pool),
            wait_ms: whole_millis(self.pool.latest_wait(now)),
            class: self.pool.name.class.to_string(),
            key: self.pool.name.key.to_string(),
        }));
    }

    fn readings(&self) -> Readings {
        Readings {
            in_use: self.pool.in_use(),
            first_due: self.balance.cooling.first_due(&self.pool),
            waiting: self.pool.semaphore.waiting().callers,
            listening: self.pool.listeners.count(),
            demand: self.demand.calls as f32,
        }
    }
}

impl Readings {
    fn news(self, new: Self) -> News {
        let counts = |it: Self| (it.in_use, it.first_due, it.waiting, it.listening);
        let is_close = (self.demand - new.demand).abs() <= 0.1 + 0.02 * self.demand;
        match () {
            () if counts(self) != counts(new) => News::Urgent,
            () if is_close && (self.demand == 0.0) == (new.demand == 0.0) => News::None,
            () if self.demand.max(new.demand) < SMALL_DEMAND => News::Minor,
            () => News::Urgent,
        }
    }
}
