//! An agent's use of one limit, which outlives each of its leases.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{
    Dialect, LeaseId, LimitName, Moment, SlotName,
    timing::TRAFFIC_INTERVAL,
    v1::{Calls, Close, Holding, LeaseTerms, Open, OpenRefused, Paused, Renewal, ToLeader, Traffic},
};

use super::{
    Outbox, lease::Lease, linking::Linking, outage::Outage, pushback::Pushback, slots::Slots,
    standing::Standing,
};
use crate::pool::{LeaseStatus, PoolGroup};

/// How long a process's first calls wait for its first lease: enough to see an election out.
const FIRST_LEASE_WAIT: Duration = Duration::from_secs(3);
/// How much of that may go on waiting for the lease's first permit: this, or four times what the lease took.
const FIRST_PERMIT_WAIT: Duration = Duration::from_millis(250);
const REOPEN_INTERVAL: Duration = Duration::from_secs(1);
/// A key that has been idle for this long, or for a quarter of `lease_ttl`, is forgotten.
const MAX_IDLE: Duration = Duration::from_millis(2_500);
const ROUND_TRIPS_KEPT: usize = 4;

pub struct LimitSession {
    pub limit: LimitName,
    pub group: Arc<PoolGroup>,
    pub slots: Slots,
    pub lease: Option<Lease>,
    pub linking: Linking,
    /// When the `Open` that the present stream has yet to answer was sent.
    pub opening: Option<Moment>,
    open_at: Moment,
    unknown: bool,
    unauthorized: bool,
    /// Why the last `Open` was refused, so that it is logged once.
    refused_for: String,
    /// `ZERO` once the start is over.
    starting_until: Moment,
    /// What the group was last told.
    shown: (LeaseStatus, Moment),
    standing: Standing,
    outage: Outage,
    pushback: Pushback,
    /// The lease has lapsed, and calls run on the outage cap in place of its permits.
    is_suspended: bool,
    traffic_at: Moment,
    /// Of the present stream's last few renewals. The least counts, since a leader keeps most of them waiting.
    round_trips: [Duration; ROUND_TRIPS_KEPT],
}

/// Why a lease is over.
#[derive(Clone, Copy)]
pub enum Ending {
    Expired,
    /// By an operator.
    Forced,
    OtherCluster,
}

impl LimitSession {
    pub fn new(now: Moment, limit: LimitName, group: Arc<PoolGroup>, dialect: Dialect) -> Self {
        Self {
            limit,
            slots: Slots::new(now, group.pool(&SlotName::default()), dialect),
            group,
            lease: None,
            linking: Linking::default(),
            opening: None,
            open_at: now,
            unknown: false,
            unauthorized: false,
            refused_for: String::new(),
            starting_until: now + FIRST_LEASE_WAIT,
            shown: (LeaseStatus::Starting, Moment::ZERO),
            standing: Standing::NotLeasedYet,
            outage: Outage::new(now + FIRST_LEASE_WAIT),
            pushback: Pushback::new(),
            is_suspended: false,
            traffic_at: now,
            round_trips: [Duration::MAX; ROUND_TRIPS_KEPT],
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
        let id = self.lease.insert(Lease::new(LeaseId(terms.lease_id))).id;
        self.slots.restart(id, true);
        self.pushback.restart(&self.group);
        let observes = terms.observe;
        self.handle_renewed(now, sent_at, terms, cancel_linger);
        (self.unknown, self.unauthorized) = (false, false);
        self.refused_for.clear();
        let permit_wait = FIRST_PERMIT_WAIT.max(4 * now.since(sent_at));
        self.starting_until = self.starting_until.min(if observes { now } else { now + permit_wait });
        Some(id)
    }

    pub fn handle_renewed(
        &mut self,
        now: Moment,
        sent_at: Moment,
        terms: LeaseTerms,
        cancel_linger: Duration,
    ) {
        if let Some(lease) = &mut self.lease {
            let (window, outage_cap) = (self.group.guard.window(), self.group.outage.calls());
            let is_new_version = lease.terms.version != terms.version;
            if is_new_version {
                self.group.set_max_cost(terms.max_cost);
            }
            lease.renew(sent_at, terms, cancel_linger, &self.group);
            let terms = &lease.terms;
            if window != terms.window() || (is_new_version && terms.max_cost.is_some()) {
                self.slots.edit_all(|slot| slot.balance.claim.repeat_costs());
            }
            if outage_cap > self.group.outage.calls() {
                tracing::warn!(limit = %self.limit, "the limit is a rate, so the outage cap does not apply");
            }
            self.pushback.handle_terms(now, terms, &self.group);
            self.round_trips.rotate_right(1);
            self.round_trips[0] = now.since(sent_at);
            self.group.set_round_trip(self.round_trip().filter(|_| self.slots.dialect == Dialect::Claims));
        }
    }

    pub fn handle_paused(&mut self, now: Moment, paused: Paused) {
        Pushback::handle_paused(now, paused, &self.group);
        // No permit is on its way.
        if self.slots.default_slot().pool.is_paused() {
            self.end_start();
        }
    }

    /// `is_alone` says that the pod may use its permits, and that no leader will grant again those that pushback took
    /// out of use.
    pub fn follow_pauses(&mut self, now: Moment, is_alone: bool, has_sampled: bool) {
        let changed = self.pushback.follow_pauses(now, &self.group);
        changed.iter().for_each(|scope| self.slots.follow_pause(scope));
        let takes_pushback = self.lease.as_ref().is_some_and(|lease| lease.terms.max_pause_ms > 0);
        if is_alone && (!changed.is_empty() || (has_sampled && takes_pushback)) {
            self.slots.reuse_all();
        }
    }

    pub fn handle_hung_up(&mut self, leaving: bool) {
        self.opening = None;
        self.round_trips.fill(Duration::MAX);
        self.group.set_round_trip(None);
        if self.may_use_permits(leaving) {
            self.slots.reuse_all();
        }
    }

    pub fn may_use_permits(&self, leaving: bool) -> bool {
        !leaving && !self.is_suspended && self.lease.as_ref().is_some_and(|lease| !lease.closing)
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
        self.group.set_observing(false);
        self.end_start();
    }

    pub fn handle_denied(&mut self) {
        self.unauthorized = true;
        self.end_start();
    }

    /// `NEVER` holds its `Open` back.
    pub fn open_at(&mut self, at: Moment) {
        self.open_at = at;
    }

    pub fn end_start(&mut self) {
        self.starting_until = Moment::ZERO;
    }

    /// A pod that was observing goes on doing so until it has the next lease's terms.
    pub fn drop_lease(&mut self, cause: Ending) {
        let Some(lease) = self.lease.take() else { return };
        if !lease.closing {
            tracing::warn!(limit = %self.limit, lease = lease.id.0, "lease lost");
        }
        self.slots.drop_permits();
        self.unknown = lease.terms.deleted;
        self.group.guard.set_valid_until(Moment::ZERO);
        match cause {
            Ending::Forced => self.group.guard.loss.lose_calls(),
            Ending::Expired if lease.outlasts_outages() => {}
            Ending::Expired | Ending::OtherCluster => self.group.lose_calls_beyond_outage_cap(),
        }
    }

    /// Starts on a new stream, and says what is held.
    pub fn restart(&mut self, dialect: Dialect, leaving: bool) -> Vec<Holding> {
        self.slots.dialect = dialect;
        let admitting = self.may_use_permits(leaving);
        let Some(lease) = &mut self.lease else { return Vec::new() };
        self.unauthorized = false;
        (lease.close_sent, lease.leaving_sent) = (false, false);
        self.pushback.restart(&self.group);
        self.slots.restart(lease.id, admitting)
    }

    pub fn renewal(&mut self, now: Moment) -> Option<Renewal> {
        let obeys = self.lease.as_ref().is_some_and(|lease| self.has_just_come_to_obey(lease));
        let obeys = self.linking.is_obeyed(&self.group) && obeys;
        let lease = self.lease.as_mut().filter(|lease| !lease.closing)?;
        if obeys {
            lease.obeyed_version = lease.terms.version;
        }
        lease.has_marked_calls =
            lease.has_marked_calls && self.slots.iter().any(|slot| slot.pool.semaphore.marked_calls() > 0);
        let settled_version = if lease.has_marked_calls { 0 } else { lease.terms.version };
        let outage_cap = self.group.outage.calls();
        let unleased_calls = if outage_cap > 0 { self.group.unleased_calls(now) as u32 } else { 0 };
        Some(Renewal {
            lease_id: lease.id.0,
            obeyed_version: lease.obeyed_version,
            outage_cap,
            settled_version,
            unleased_calls,
        })
    }

    pub fn sample(&mut self, now: Moment, elapsed: Duration) {
        let timeout = self.lease.as_ref().map_or(MAX_IDLE, |lease| MAX_IDLE.min(lease.ttl() / 4));
        self.slots.sample(now, elapsed, timeout);
    }

    pub fn has_calls(&self) -> bool {
        self.group.observing.running_calls() > 0 || self.slots.iter().any(|slot| slot.pool.running() > 0)
    }

    pub fn has_callers(&self) -> bool {
        self.has_calls() || self.slots.iter().any(|slot| slot.pool.semaphore.waiting().all() > 0)
    }

    pub fn is_in_use(&self) -> bool {
        self.slots.iter().any(|slot| slot.balance.permits > 0 || !slot.is_idle())
    }

    /// Brings the group up to date with the time. It needs no stream.
    pub fn keep_time(&mut self, now: Moment, leaving: bool) {
        if now >= self.starting_until {
            self.end_start();
        }
        let deleted = self.lease.as_ref().is_some_and(|lease| lease.terms.deleted || lease.closing);
        let between_leases = || self.group.observing.is_on().then_some(Moment::NEVER);
        let admit_until = self.lease.as_ref().map(|lease| lease.admit_until).or_else(between_leases);
        let admit_until = admit_until.filter(|until| now < *until);
        let shown = match admit_until {
            _ if leaving => (LeaseStatus::ShuttingDown, Moment::ZERO),
            _ if self.unknown || deleted => (LeaseStatus::UnknownLimit, Moment::ZERO),
            until if now < self.starting_until => (LeaseStatus::Starting, until.unwrap_or(Moment::ZERO)),
            Some(until) => (LeaseStatus::Leased, until),
            None if self.unauthorized => (LeaseStatus::Unauthorized, Moment::ZERO),
            None => (LeaseStatus::NoLease, Moment::ZERO),
        };
        if shown != self.shown {
            self.shown = shown;
            self.group.set_status(shown.0, shown.1);
        }
        self.standing.follow(now, &self.limit, &self.group);
        if let Some(lease) = &mut self.lease {
            lease.lose_calls_if_due(now, &self.group);
        }
        if self.group.outage.calls() > 0 {
            self.follow_outage(now, self.lease.is_some() && admit_until.is_none(), leaving);
        } else {
            self.outage.rest();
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
            self.slots.default_slot().report(now, true, out);
        }
        // First, so that the leader knows of it before it gets the permits back.
        self.pushback.act(now, id, self.round_trip().unwrap_or_default(), &self.group, out);
        self.slots.act(now, leaving, out);
        // A few calls can wait for a message that must be sent anyway, at the latest the next renewal.
        if now >= self.traffic_at && (out.is_speaking() || self.slots.has_many_calls_untold()) {
            self.send_traffic(now, id, out);
        }
        if ending {
            self.close_if_drained(now, out);
        }
    }

    pub fn next_timeout(&self, attached: bool, leaving: bool, out: &Outbox) -> Moment {
        let lose_at = self.lease.as_ref().map_or(Moment::NEVER, Lease::lose_at);
        let times = [
            self.starting_until,
            self.shown.1,
            lose_at,
            self.outage.next_timeout(),
            self.pushback.next_end(),
            self.slots.next_cooling(),
        ];
        let for_stream = match &self.lease {
            Some(_) if attached => self.slots.next_timeout(out).min(self.pushback.tell_at(&self.group, out)),
            None if attached && !leaving && self.opening.is_none() => self.open_at,
            _ => Moment::NEVER,
        };
        times.into_iter().filter(|time| *time > Moment::ZERO).fold(for_stream, Moment::min)
    }

    fn round_trip(&self) -> Option<Duration> {
        self.round_trips.into_iter().min().filter(|least| *least < Duration::MAX)
    }

    fn follow_outage(&mut self, now: Moment, has_lapsed: bool, leaving: bool) {
        let lasts = self.outage.follow(now, self.lease.as_ref(), &self.group);
        self.group.outage.set_outlasts_lease(lasts && !self.unauthorized);
        // Permits that may not be used must not be handed to queued callers, who would then be refused.
        match (std::mem::replace(&mut self.is_suspended, has_lapsed), has_lapsed) {
            (false, true) => self.slots.stop_admitting(),
            (true, false) if self.may_use_permits(leaving) => self.slots.reuse_all(),
            _ => {}
        }
    }

    /// Calls that `observe` let through, or that are left over from a lease held through an outage, obey nothing.
    fn has_just_come_to_obey(&self, lease: &Lease) -> bool {
        let covered =
            || self.slots.iter().all(|slot| slot.pool.semaphore.in_flight() <= slot.balance.permits);
        let strict = || self.group.observing.running_calls() == 0 && covered();
        lease.obeyed_version != lease.terms.version && (lease.terms.observe || strict())
    }

    fn send_traffic(&mut self, now: Moment, lease: LeaseId, out: &mut Outbox) {
        self.traffic_at = now + TRAFFIC_INTERVAL;
        let (mut calls, lengths) = (std::mem::take(&mut self.slots.calls), self.group.take_call_lengths());
        calls.retain(|_, calls| *calls != Calls::default());
        if !calls.is_empty() || !lengths.is_empty() {
            out.send(ToLeader::Traffic(Traffic { lease_id: lease.0, calls, holds: lengths }));
        }
    }

    fn close_if_drained(&mut self, now: Moment, out: &mut Outbox) {
        let drained = !self.has_calls() && self.slots.is_drained(now);
        let Some(lease) = &mut self.lease else { return };
        lease.closing |= drained;
        if lease.closing && !std::mem::replace(&mut lease.close_sent, true) {
            let id = lease.id;
            self.sample(now, TRAFFIC_INTERVAL);
            self.send_traffic(now, id, out);
            self.slots.stop_admitting();
            out.send(ToLeader::Close(Close { lease_id: id.0, spent: self.slots.spent(now) }));
        }
    }
}
