//! An agent's interest in one limit, which outlives each of its leases.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{
    LeaseId, LimitName, Moment,
    v1::{LeaseTerms, Open, OpenRefused, ToLeader},
};

use super::{Outbox, demand::Demand, lease::Lease};
use crate::pool::{Pool, Standing};

/// How long a process's first calls wait for its first lease: enough to see an election out.
const FIRST_LEASE_WAIT: Duration = Duration::from_secs(3);
/// How much of that may go on waiting for the lease's first permit.
const FIRST_PERMIT_WAIT: Duration = Duration::from_millis(250);
const REOPEN_INTERVAL: Duration = Duration::from_secs(1);

pub struct Interest {
    pub limit: LimitName,
    pub pool: Arc<Pool>,
    pub demand: Demand,
    pub lease: Option<Lease>,
    /// When the `Open` that the present stream has yet to answer was sent.
    pub opening: Option<Moment>,
    open_at: Moment,
    unknown: bool,
    /// `ZERO` once the start is over.
    starting_until: Moment,
    /// What the pool was last told.
    shown: (Standing, Moment),
}

impl Interest {
    pub fn new(now: Moment, limit: LimitName, pool: Arc<Pool>) -> Self {
        Self {
            limit,
            pool,
            demand: Demand::default(),
            lease: None,
            opening: None,
            open_at: now,
            unknown: false,
            starting_until: now + FIRST_LEASE_WAIT,
            shown: (Standing::Starting, Moment::ZERO),
        }
    }

    pub fn handle_opened(
        &mut self,
        now: Moment,
        terms: LeaseTerms,
        cancel_linger: Duration,
    ) -> Option<LeaseId> {
        let sent_at = self.opening.take()?;
        tracing::info!(limit = %self.limit, lease = terms.lease_id, "lease opened");
        let lease = self.lease.insert(Lease::new(LeaseId(terms.lease_id)));
        lease.trade.restart(&self.pool);
        lease.renew(sent_at, terms, cancel_linger, &self.pool);
        self.unknown = false;
        self.starting_until = self.starting_until.min(now + FIRST_PERMIT_WAIT);
        Some(lease.id)
    }

    pub fn handle_open_refused(&mut self, now: Moment, refusal: &OpenRefused) {
        if self.opening.take().is_none() {
            return;
        }
        if !self.unknown {
            tracing::error!(limit = %self.limit, cause = ?refusal.detail, "no lease can be had; calls are refused");
        }
        self.unknown = refusal.unknown_limit;
        self.open_at = now + REOPEN_INTERVAL;
        self.end_start();
    }

    pub fn end_start(&mut self) {
        self.starting_until = Moment::ZERO;
    }

    /// R6: the permits are gone. Calls that run on only reduce what the next lease admits.
    pub fn drop_lease(&mut self, cancel_calls: bool) {
        let Some(lease) = self.lease.take() else { return };
        if !lease.closing {
            tracing::warn!(limit = %self.limit, lease = lease.id.0, "lease lost");
        }
        self.pool.allow(0);
        self.pool.show_permits(0);
        self.unknown = lease.terms.deleted;
        if cancel_calls || !lease.terms.hold {
            self.pool.lose_calls();
        }
    }

    /// Brings the pool up to date with the time. It needs no stream.
    pub fn keep_time(&mut self, now: Moment, leaving: bool) {
        if now >= self.starting_until {
            self.end_start();
        }
        let deleted = self.lease.as_ref().is_some_and(|lease| lease.terms.deleted || lease.closing);
        let admit_until = self.lease.as_ref().map(|lease| lease.admit_until).filter(|until| now < *until);
        let shown = match admit_until {
            _ if leaving => (Standing::ShuttingDown, Moment::ZERO),
            _ if self.unknown || deleted => (Standing::UnknownLimit, Moment::ZERO),
            until if now < self.starting_until => (Standing::Starting, until.unwrap_or(Moment::ZERO)),
            Some(until) => (Standing::Leased, until),
            None => (Standing::NoLease, Moment::ZERO),
        };
        if shown != self.shown {
            if (self.shown.0, shown.0) == (Standing::Leased, Standing::NoLease) {
                tracing::warn!(limit = %self.limit, "no valid lease; calls are refused");
            }
            self.shown = shown;
            self.pool.set_standing(shown.0, shown.1);
        }
        if let Some(lease) = &mut self.lease {
            lease.lose_calls_if_due(now, &self.pool);
        }
    }

    /// Says whatever needs saying on an attached stream.
    pub fn act(&mut self, now: Moment, leaving: bool, out: &mut Outbox) {
        let rung = self.pool.answer_bell();
        match &mut self.lease {
            Some(lease) => {
                if !lease.has_reported(leaving) {
                    lease.report(&self.demand, leaving, &self.pool, out);
                }
                lease.trade.act(now, rung, &self.pool, out);
                if leaving || lease.terms.deleted || lease.closing {
                    lease.close_if_drained(&self.pool, out);
                }
            }
            None if !leaving && self.opening.is_none() && now >= self.open_at => {
                self.opening = Some(now);
                out.send(ToLeader::Open(Open { limit: self.limit.to_string() }));
            }
            None => {}
        }
    }

    pub fn next_timeout(&self, attached: bool, leaving: bool) -> Moment {
        let times =
            [self.starting_until, self.shown.1, self.lease.as_ref().map_or(Moment::NEVER, Lease::lose_at)];
        let for_stream = match &self.lease {
            Some(lease) if attached => lease.trade.next_timeout(),
            None if attached && !leaving && self.opening.is_none() => self.open_at,
            _ => Moment::NEVER,
        };
        times.into_iter().filter(|time| *time > Moment::ZERO).fold(for_stream, Moment::min)
    }
}
