//! One pool that the agent is looking after.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{
    Account, Moment,
    v1::{Calls, Report, ToLeader},
};

use super::{Outbox, demand::Demand, trade::Trade};
use crate::pool::Pool;

pub struct Slot {
    pub pool: Arc<Pool>,
    pub trade: Trade,
    pub demand: Demand,
    /// A caller has missed, or has released a permit that may be due back.
    pub rung: bool,
    pub due: Moment,
    pub used_at: Moment,
    /// What the present stream was last told: calls running and waiting, and demand.
    reported: Option<(u32, u32, f32)>,
}

impl Slot {
    pub fn new(now: Moment, account: Account, pool: Arc<Pool>) -> Self {
        let (trade, demand) = (Trade::new(account, &pool), Demand::default());
        Self { pool, trade, demand, rung: true, due: Moment::NEVER, used_at: now, reported: None }
    }

    /// A new stream knows nothing of earlier reports.
    pub fn restart(&mut self, admitting: bool) {
        self.reported = None;
        if admitting {
            self.trade.restart(&self.pool);
        }
    }

    /// R6: the permits are gone. Calls that run on only reduce what the next lease admits.
    pub fn drop_permits(&mut self) {
        self.pool.allow(0);
        self.pool.show_permits(0);
        self.trade = Trade::new(self.trade.account, &self.pool);
    }

    /// Adds what has happened since the last sample to `calls`.
    pub fn sample(&mut self, now: Moment, elapsed: Duration, calls: &mut Calls) {
        let usage = self.pool.take_usage();
        self.demand.sample(elapsed, &usage, &self.pool);
        calls.admitted = calls.admitted.saturating_add(usage.admitted);
        calls.refused = calls.refused.saturating_add(usage.refused);
        calls.would_refuse = calls.would_refuse.saturating_add(usage.would_refuse);
        if usage.admitted > 0 || usage.refused > 0 || !self.is_idle() {
            self.used_at = now;
        }
    }

    pub fn is_busy(&self) -> bool {
        self.demand.calls > 0.0 || !self.is_idle()
    }

    pub fn is_idle(&self) -> bool {
        let waiting = self.pool.waiting();
        self.pool.running() + waiting.callers + waiting.shadows == 0
    }

    /// Stops admitting, if it has no calls. After that it may be forgotten with all its permits.
    pub fn try_to_vacate(&mut self) -> bool {
        if !self.is_idle() {
            return false;
        }
        self.pool.withdraw_idle(u32::MAX, 0);
        if self.pool.spoken_for() > 0 {
            // A call slipped in. What was withdrawn goes back to the leader.
            self.pool.ring();
            return false;
        }
        self.drop_permits();
        self.trade.restart(&self.pool);
        true
    }

    pub fn needs_report(&self) -> bool {
        let (running, waiting, demand) = self.readings();
        // The leader takes a slot that it has not heard of to be idle.
        let untold = (self.pool.name().has_key()).then_some((0, 0, 0.0));
        !self.reported.or(untold).is_some_and(|last| {
            let close = (last.2 - demand).abs() <= 0.1 + 0.02 * last.2;
            (last.0, last.1) == (running, waiting) && close && (last.2 == 0.0) == (demand == 0.0)
        })
    }

    pub fn report(&mut self, leaving: bool, out: &mut Outbox) {
        let (in_flight, waiting, demand) = *self.reported.insert(self.readings());
        out.send(ToLeader::Report(Report {
            lease_id: self.trade.account.lease.0,
            slot: self.trade.account.slot.0,
            in_flight,
            waiting,
            demand,
            hold_seconds: self.demand.hold_seconds as f32,
            leaving,
            class: self.pool.name().class.to_string(),
            key: self.pool.name().key.to_string(),
        }));
    }

    fn readings(&self) -> (u32, u32, f32) {
        (self.pool.running(), self.pool.waiting().callers, self.demand.calls as f32)
    }
}
