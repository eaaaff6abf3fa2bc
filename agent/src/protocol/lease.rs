//! One lease as its agent sees it: deadlines and terms (R5), and the way to a clean close.

use std::time::Duration;

use fleetcap_proto::{
    LeaseId, Moment,
    v1::{Close, LeaseTerms, Report, ToLeader},
};

use super::{Outbox, demand::Demand, trade::Trade};
use crate::pool::Pool;

pub struct Lease {
    pub id: LeaseId,
    pub trade: Trade,
    pub terms: LeaseTerms,
    pub admit_until: Moment,
    /// `NEVER` once running calls have been told.
    lose_at: Moment,
    obeyed_version: u64,
    /// From then on it admits nothing, whatever the leader says.
    pub closing: bool,
    /// What the present stream has been told.
    close_sent: bool,
    reported: Option<Report>,
}

impl Lease {
    pub fn new(id: LeaseId) -> Self {
        Self {
            id,
            trade: Trade::new(id.default_account()),
            terms: LeaseTerms::default(),
            admit_until: Moment::ZERO,
            lose_at: Moment::NEVER,
            obeyed_version: 0,
            closing: false,
            close_sent: false,
            reported: None,
        }
    }

    /// R5: time runs from when the request was sent, since the answer may have been delayed for any time.
    pub fn renew(&mut self, sent_at: Moment, terms: LeaseTerms, cancel_linger: Duration, pool: &Pool) {
        self.terms = terms;
        let deadline = sent_at + self.ttl();
        // Calls are cancelled early enough for their permits to linger, but a lease is never given up to that.
        let lead = cancel_linger.min(self.ttl() / 4);
        let lose_at = deadline + Duration::from_millis(terms.grace_ms.into()) - lead;
        (self.admit_until, self.lose_at) =
            if terms.hold { (Moment::NEVER, Moment::NEVER) } else { (deadline.min(lose_at), lose_at) };
        pool.set_lost_at(self.lose_at);
    }

    pub fn ttl(&self) -> Duration {
        Duration::from_millis(self.terms.lease_ttl_ms.into())
    }

    /// Calls left over from a lease that was held through an outage are obeying nothing.
    pub fn obeyed_version(&mut self, pool: &Pool) -> u64 {
        if pool.in_flight() <= self.trade.permits {
            self.obeyed_version = self.terms.version;
        }
        self.obeyed_version
    }

    pub fn lose_calls_if_due(&mut self, now: Moment, pool: &Pool) {
        if now >= self.lose_at {
            self.lose_at = Moment::NEVER;
            pool.lose_calls();
        }
    }

    pub fn lose_at(&self) -> Moment {
        self.lose_at
    }

    pub fn restart(&mut self, pool: &Pool, leaving: bool) {
        self.close_sent = false;
        self.reported = None;
        if !leaving && !self.closing {
            self.trade.restart(pool);
        }
    }

    pub fn close_if_drained(&mut self, pool: &Pool, out: &mut Outbox) {
        self.closing |= self.trade.permits == 0 && pool.in_flight() == 0;
        if self.closing && !std::mem::replace(&mut self.close_sent, true) {
            out.send(ToLeader::Close(Close { lease_id: self.id.0 }));
        }
    }

    pub fn has_reported(&self, leaving: bool) -> bool {
        self.reported.is_some_and(|report| report.leaving == leaving)
    }

    /// Sends a report unless the last one is still good.
    pub fn report(&mut self, demand: &Demand, leaving: bool, pool: &Pool, out: &mut Outbox) {
        let account = self.id.default_account();
        let report = Report {
            lease_id: account.lease.0,
            slot: account.slot.0,
            in_flight: pool.in_flight(),
            waiting: pool.waiting().0,
            demand: demand.calls as f32,
            hold_seconds: demand.hold_seconds as f32,
            leaving,
        };
        let still_good = self.reported.is_some_and(|last| {
            let close = (last.demand - report.demand).abs() <= 0.1 + 0.02 * last.demand;
            let same =
                (last.in_flight, last.waiting, last.leaving) == (report.in_flight, report.waiting, leaving);
            same && close && (last.demand == 0.0) == (report.demand == 0.0)
        });
        if !still_good {
            self.reported = Some(report);
            out.send(ToLeader::Report(report));
        }
    }
}
