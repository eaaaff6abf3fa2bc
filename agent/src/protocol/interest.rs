//! An agent's interest in one limit, which outlives each of its leases.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{
    LeaseId, LimitName, Moment, SlotName,
    v1::{Calls, Close, Holding, LeaseTerms, Open, OpenRefused, Renewal, ToLeader, Traffic},
};

use super::{Outbox, lease::Lease, slots::Slots};
use crate::pool::{Gate, Standing};

/// How long a process's first calls wait for its first lease: enough to see an election out.
const FIRST_LEASE_WAIT: Duration = Duration::from_secs(3);
/// How much of that may go on waiting for the lease's first permit.
const FIRST_PERMIT_WAIT: Duration = Duration::from_millis(250);
const REOPEN_INTERVAL: Duration = Duration::from_secs(1);
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(1);
/// A key that has been idle for this long, or for a quarter of `lease_ttl`, is forgotten.
const MAX_IDLE: Duration = Duration::from_millis(2_500);

pub struct Interest {
    pub limit: LimitName,
    pub gate: Arc<Gate>,
    pub slots: Slots,
    pub lease: Option<Lease>,
    /// When the `Open` that the present stream has yet to answer was sent.
    pub opening: Option<Moment>,
    open_at: Moment,
    unknown: bool,
    unauthorized: bool,
    /// Why the last `Open` was refused, so that it is logged once.
    refused_for: String,
    /// `ZERO` once the start is over.
    starting_until: Moment,
    /// What the gate was last told.
    shown: (Standing, Moment),
    traffic_at: Moment,
}

impl Interest {
    pub fn new(now: Moment, limit: LimitName, gate: Arc<Gate>) -> Self {
        Self {
            limit,
            slots: Slots::new(now, gate.pool(&SlotName::default())),
            gate,
            lease: None,
            opening: None,
            open_at: now,
            unknown: false,
            unauthorized: false,
            refused_for: String::new(),
            starting_until: now + FIRST_LEASE_WAIT,
            shown: (Standing::Starting, Moment::ZERO),
            traffic_at: now,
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
        self.slots.restart(lease.id, true);
        lease.renew(sent_at, terms, cancel_linger, &self.gate);
        (self.unknown, self.unauthorized) = (false, false);
        self.refused_for.clear();
        self.starting_until =
            self.starting_until.min(if terms.observe { now } else { now + FIRST_PERMIT_WAIT });
        Some(lease.id)
    }

    pub fn handle_open_refused(&mut self, now: Moment, refusal: &OpenRefused) {
        if self.opening.take().is_none() {
            return;
        }
        if std::mem::replace(&mut self.refused_for, refusal.detail.clone()) != refusal.detail {
            tracing::error!(limit = %self.limit, cause = ?refusal.detail, "no lease can be had; calls are refused");
        }
        (self.unknown, self.unauthorized) = (refusal.unknown_limit, refusal.unauthorized);
        self.open_at = now + REOPEN_INTERVAL;
        self.gate.set_observing(false);
        self.end_start();
    }

    pub fn handle_denied(&mut self) {
        self.unauthorized = true;
        self.end_start();
    }

    pub fn end_start(&mut self) {
        self.starting_until = Moment::ZERO;
    }

    /// A pod that was observing goes on doing so until it has the next lease's terms.
    pub fn drop_lease(&mut self, cancel_calls: bool) {
        let Some(lease) = self.lease.take() else { return };
        if !lease.closing {
            tracing::warn!(limit = %self.limit, lease = lease.id.0, "lease lost");
        }
        self.slots.drop_permits();
        self.unknown = lease.terms.deleted;
        if cancel_calls || !lease.outlasts_outages() {
            self.gate.lose_calls();
        }
    }

    /// Starts on a new stream, and says what is held.
    pub fn restart(&mut self, leaving: bool) -> Vec<Holding> {
        let Some(lease) = &mut self.lease else { return Vec::new() };
        self.unauthorized = false;
        (lease.close_sent, lease.leaving_sent) = (false, false);
        self.slots.restart(lease.id, !leaving && !lease.closing)
    }

    pub fn renewal(&mut self) -> Option<Renewal> {
        let obeys = self.lease.as_ref().is_some_and(|lease| self.has_just_come_to_obey(lease));
        let lease = self.lease.as_mut().filter(|lease| !lease.closing)?;
        if obeys {
            lease.obeyed_version = lease.terms.version;
        }
        Some(Renewal { lease_id: lease.id.0, obeyed_version: lease.obeyed_version })
    }

    pub fn sample(&mut self, now: Moment, elapsed: Duration) {
        let patience = self.lease.as_ref().map_or(MAX_IDLE, |lease| MAX_IDLE.min(lease.ttl() / 4));
        self.slots.sample(now, elapsed, patience);
    }

    pub fn has_calls(&self) -> bool {
        self.gate.observed_calls() > 0 || self.slots.iter().any(|slot| slot.pool.in_flight() > 0)
    }

    /// Brings the gate up to date with the time. It needs no stream.
    pub fn keep_time(&mut self, now: Moment, leaving: bool) {
        if now >= self.starting_until {
            self.end_start();
        }
        let deleted = self.lease.as_ref().is_some_and(|lease| lease.terms.deleted || lease.closing);
        let between_leases = || self.gate.is_observing().then_some(Moment::NEVER);
        let admit_until = self.lease.as_ref().map(|lease| lease.admit_until).or_else(between_leases);
        let admit_until = admit_until.filter(|until| now < *until);
        let shown = match admit_until {
            _ if leaving => (Standing::ShuttingDown, Moment::ZERO),
            _ if self.unknown || deleted => (Standing::UnknownLimit, Moment::ZERO),
            until if now < self.starting_until => (Standing::Starting, until.unwrap_or(Moment::ZERO)),
            Some(until) => (Standing::Leased, until),
            None if self.unauthorized => (Standing::Unauthorized, Moment::ZERO),
            None => (Standing::NoLease, Moment::ZERO),
        };
        if shown != self.shown {
            if (self.shown.0, shown.0) == (Standing::Leased, Standing::NoLease) {
                tracing::warn!(limit = %self.limit, "no valid lease; calls are refused");
            }
            self.shown = shown;
            self.gate.set_standing(shown.0, shown.1);
        }
        if let Some(lease) = &mut self.lease {
            lease.lose_calls_if_due(now, &self.gate);
        }
    }

    /// Says whatever needs saying on an attached stream.
    pub fn act(&mut self, now: Moment, leaving: bool, out: &mut Outbox) {
        let Some(lease) = &mut self.lease else {
            self.slots.forget_closed();
            if !leaving && self.opening.is_none() && now >= self.open_at {
                self.opening = Some(now);
                out.send(ToLeader::Open(Open { limit: self.limit.to_string() }));
            }
            return;
        };
        let (id, ending) = (lease.id, leaving || lease.terms.deleted || lease.closing);
        if leaving && !std::mem::replace(&mut lease.leaving_sent, true) {
            self.slots.default_slot().report(true, out);
        }
        self.slots.act(now, leaving, out);
        if now >= self.traffic_at {
            self.send_traffic(now, id, out);
        }
        if ending {
            self.close_if_drained(now, out);
        }
    }

    pub fn next_timeout(&self, attached: bool, leaving: bool, out: &Outbox) -> Moment {
        let times =
            [self.starting_until, self.shown.1, self.lease.as_ref().map_or(Moment::NEVER, Lease::lose_at)];
        let for_stream = match &self.lease {
            Some(_) if attached => self.slots.next_timeout(out),
            None if attached && !leaving && self.opening.is_none() => self.open_at,
            _ => Moment::NEVER,
        };
        times.into_iter().filter(|time| *time > Moment::ZERO).fold(for_stream, Moment::min)
    }

    /// Calls that `observe` let through, or that are left over from a lease held through an outage, obey nothing.
    fn has_just_come_to_obey(&self, lease: &Lease) -> bool {
        let covered = || self.slots.iter().all(|slot| slot.pool.in_flight() <= slot.trade.permits);
        let strict = || self.gate.observed_calls() == 0 && covered();
        lease.obeyed_version != lease.terms.version && (lease.terms.observe || strict())
    }

    fn send_traffic(&mut self, now: Moment, lease: LeaseId, out: &mut Outbox) {
        self.traffic_at = now + TRAFFIC_INTERVAL;
        let (mut calls, holds) = (std::mem::take(&mut self.slots.calls), self.gate.take_holds());
        calls.retain(|_, calls| *calls != Calls::default());
        if !calls.is_empty() || !holds.is_empty() {
            out.send(ToLeader::Traffic(Traffic { lease_id: lease.0, calls, holds }));
        }
    }

    fn close_if_drained(&mut self, now: Moment, out: &mut Outbox) {
        let drained = self.slots.iter().all(|slot| slot.trade.permits == 0) && !self.has_calls();
        let Some(lease) = &mut self.lease else { return };
        lease.closing |= drained;
        if lease.closing && !std::mem::replace(&mut lease.close_sent, true) {
            let id = lease.id;
            self.sample(now, TRAFFIC_INTERVAL);
            self.send_traffic(now, id, out);
            out.send(ToLeader::Close(Close { lease_id: id.0 }));
        }
    }
}
