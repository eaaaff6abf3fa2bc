//! Routes each message from an agent. An error closes the agent's stream.

use std::time::Duration;

use fleetcap_proto::{
    AgentId, Capabilities, Dialect, LeaseId, LimitName, Moment, SlotId, SlotRef, Version,
    bounds::{MAX_BATCHES_PER_CLOSE, MAX_CLASS_NAMES, MAX_KEY_BYTES, MAX_PAUSED_KEYS, MAX_SIGNALS},
    call_lengths,
    v1::{
        Attach, Calls, Close, Expired, OpenRefused, Opened, Paused, Pushback, Renew, Report, SpentPermits,
        ToAgent, ToLeader, Traffic,
    },
    words::Counts,
};

use super::{
    Event, Leader, LeaseEvent, OutageUse, StreamId,
    attach::{self, Holdings},
    proposals::PendingOpen,
    renewals::{Renewal, terms},
    sessions::{Introduction, check_lease_count},
    slots::{SlotRequest, Verdict, cost_refusal},
};
use crate::{
    fault::{Fault, parse_name},
    state::{Applied, Change, OpenLease, State},
};

/// Far above any real demand or length of a call, and low enough to do arithmetic on.
const MAX_REPORTED: f32 = 1e9;

/// With so many permits for each, the pods that have made no call hold at most a tenth of the cap.
const PLENTY_PER_LEASE: usize = 10;

/// Over all limits. It keeps a snapshot within bounds.
const MAX_SPENT_BATCHES: usize = 200_000;

/// The leader while it deals with one stream.
pub struct Conversation<'a> {
    pub leader: &'a mut Leader,
    pub stream: StreamId,
    pub now: Moment,
    pub state: &'a State,
}

impl Conversation<'_> {
    pub fn handle(&mut self, message: ToLeader, next_round: u64) -> Result<(), Fault> {
        self.leader.sessions.admit(self.now, self.stream, &message)?;
        match message {
            ToLeader::Attach(attach) => self.attach(attach)?,
            ToLeader::Open(open) => self.open(parse_name("limit", &open.limit)?)?,
            ToLeader::Renew(renew) => self.renew(&renew, next_round)?,
            ToLeader::Report(report) => self.report(&report)?,
            ToLeader::Traffic(traffic) => self.traffic(traffic)?,
            ToLeader::Pushback(pushback) => self.pushback(&pushback)?,
            ToLeader::CloseSlot(close) => self.close_slot(SlotRef::new(close.lease_id, close.slot))?,
            ToLeader::Borrow(mut borrow) => {
                let slot = SlotRef::new(borrow.lease_id, borrow.slot);
                let Some(limit) = self.limit_of(slot.lease)? else { return Ok(()) };
                if self.state.limits.get(&limit).is_some_and(|it| it.settings().counts == Counts::Calls) {
                    borrow
                        .claim
                        .iter_mut()
                        .for_each(|claim| (claim.costs, claim.highest_cost) = Default::default());
                }
                let highest_cost = borrow.claim.as_ref().map_or(0, |claim| claim.highest_cost);
                match self.use_slot(&limit, slot, &borrow.class, &borrow.key, highest_cost)? {
                    Some(refusal) => self.turn_away(&limit, slot, refusal),
                    None => self.leader.limits.edit(&limit).borrow(self.now, slot, &borrow),
                }
            }
            ToLeader::Return(returned) => {
                let slot = SlotRef::new(returned.lease_id, returned.slot);
                let Some(limit) = self.limit_of(slot.lease)? else { return Ok(()) };
                let outcome = self.leader.limits.edit(&limit).take_back(self.now, slot, &returned);
                outcome.map_err(|problem| Fault::invalid("permits", problem))?;
            }
            ToLeader::Close(close) => self.close(&close)?,
        }
        Ok(())
    }

    /// R5: an `Open` is answered once its entry has been applied.
    pub fn answer_open(&mut self, PendingOpen { limit, .. }: PendingOpen, outcome: &Result<Applied, Fault>) {
        self.leader.sessions.end_opening(self.stream, &limit);
        match outcome {
            Ok(Applied::LeaseOpened(id)) => {
                self.send(ToAgent::Opened(Opened {
                    limit: limit.to_string(),
                    terms: terms(*id, &self.leader.limits, self.state),
                    permits_are_scarce: self.state.limits.get(&limit).is_some_and(|it| {
                        (it.settings().cap() as usize) < PLENTY_PER_LEASE * it.leases.len()
                    }),
                }));
                self.bind(*id, &limit, &Holdings::new());
            }
            Ok(_) => {}
            Err(fault) => self.refuse_open(&limit, fault),
        }
    }

    fn attach(&mut self, attach: Attach) -> Result<(), Fault> {
        let (leader, agent) = (&mut *self.leader, AgentId(attach.agent_id));
        if attach.term != leader.term() {
            return Err(Fault::Superseded);
        }
        leader.sessions.check_attach(self.stream, agent, attach.epoch)?;
        let access = leader.sessions.access(self.stream).clone();
        let leases = attach::check(&attach, &access, &leader.limits, self.state)?;
        let introduction = Introduction {
            agent,
            pod: attach.pod.into(),
            program: attach.program.into(),
            capabilities: Capabilities::from_field(attach.capabilities),
            dialect: Dialect::with_claims(attach.sends_claims),
        };
        if let Some(older) = leader.sessions.attach(self.stream, introduction, attach.epoch) {
            leader.close_stream(self.now, older, Some(Fault::Superseded));
        }
        for (id, holdings) in leases {
            // A lease on a limit that the caller may no longer use is left to expire.
            match self
                .state
                .leases
                .get(id)
                .filter(|lease| access.allows_limit(&lease.limit, &self.state.limits))
            {
                Some(lease) => self.bind(id, &lease.limit, &holdings),
                None => self.send(ToAgent::Expired(Expired { lease_id: id.0, forced: false })),
            }
        }
        Ok(())
    }

    fn bind(&mut self, id: LeaseId, name: &LimitName, holdings: &Holdings) {
        let stated = self.leader.sessions.introduction(self.stream).capabilities;
        if self.leader.leases.get(id).is_some_and(|lease| lease.capabilities != stated) {
            self.leader.leases.set_capabilities(id, stated);
            self.leader.record_capabilities(id, self.state);
        }
        let Leader { sessions, leases, limits, .. } = self.leader;
        sessions.bind(self.stream, id, name);
        let limit = limits.edit(name);
        limit.attach(id, holdings);
        let pauses: Vec<_> = limit.reactions().pauses().iter().flat_map(|it| it.running(self.now)).collect();
        if !pauses.is_empty() {
            sessions.send(self.stream, ToAgent::Paused(Paused { lease_id: id.0, pauses, resume: false }));
        }
        leases.set_slots(id, limit.open_slots_of(id).count() - 1);
        leases.set_leaving(id, false);
        match leases.get(id) {
            Some(lease) if lease.evicted => limit.evict(id),
            Some(lease) if lease.takes_permits() => {
                let (access, dialect) =
                    (sessions.access(self.stream), sessions.introduction(self.stream).dialect);
                limit.start_serving(self.now, id, dialect, |class| {
                    access.allows_class(class, name, &self.state.limits)
                });
            }
            _ => {}
        }
    }

    fn open(&mut self, limit: LimitName) -> Result<(), Fault> {
        let Leader { sessions, leases, proposals, .. } = self.leader;
        let access = sessions.access(self.stream).clone();
        let allowed = access.check_may_open(&limit, leases.usage(&access.caller).leases, &self.state.limits);
        let Introduction { agent, pod, capabilities, .. } = sessions.introduction(self.stream).clone();
        if let Err(fault) = allowed.and_then(|()| self.state.check_can_open(&limit, capabilities)) {
            self.refuse_open(&limit, &fault);
            return Ok(());
        }
        sessions.begin_opening(self.stream, &limit)?;
        leases.reserve(&access.caller);
        let capabilities =
            if self.state.version >= Version::CAPABILITIES { capabilities } else { Capabilities::UNSTATED };
        proposals.push_open(
            self.stream,
            OpenLease { limit, agent, pod, caller: access.caller.clone(), capabilities },
        );
        Ok(())
    }

    /// Grants that crossed the message are dropped by the agent, so the counts need not be zero.
    fn close(&mut self, close: &Close) -> Result<(), Fault> {
        let (lease, limits) = (LeaseId(close.lease_id), &self.state.limits);
        let Some(limit) = self.limit_of(lease)?.and_then(|name| limits.get(&name)) else { return Ok(()) };
        let has_room =
            close.spent.len() <= MAX_BATCHES_PER_CLOSE && limits.spent_batches() < MAX_SPENT_BATCHES;
        let batch = |it: &SpentPermits| {
            (SlotId(it.slot), it.permits, limit.cooling().min(Duration::from_millis(it.left_ms.into())))
        };
        let change = match () {
            () if close.spent.is_empty() || limit.window().is_none() => Change::EndLease(lease),
            () if has_room => Change::CloseLease { lease, spent: close.spent.iter().map(batch).collect() },
            // Its expiry waits for them all.
            () => return Ok(()),
        };
        self.leader.propose_end(lease, LeaseEvent::Exit, change);
        Ok(())
    }

    fn refuse_open(&mut self, limit: &LimitName, fault: &Fault) {
        self.send(ToAgent::OpenRefused(OpenRefused {
            limit: limit.to_string(),
            unknown_limit: matches!(fault, Fault::UnknownLimit(_)),
            unauthorized: matches!(fault, Fault::Denied(_)),
            detail: fault.to_string(),
        }));
    }

    fn renew(&mut self, renew: &Renew, round: u64) -> Result<(), Fault> {
        let Leader { sessions, leases, limits, renewals, proposals, events, .. } = self.leader;
        check_lease_count(renew.leases.len())?;
        renewals.check_none_from(self.stream)?;
        let (mut renewed, mut has_news) = (Vec::with_capacity(renew.leases.len()), false);
        for renewal in &renew.leases {
            let id = LeaseId(renewal.lease_id);
            let Some(lease) = leases.get(id).filter(|_| sessions.stream_of(id) == Some(self.stream)) else {
                sessions.send(self.stream, ToAgent::Expired(Expired { lease_id: id.0, forced: false }));
                continue;
            };
            // The agent hears of an expiry only once it is applied. A leader with no quorum cannot end a lease, and
            // must not make a pod drop permits that `hold` lets it keep.
            if lease.evicted || lease.ending {
                continue;
            }
            if limits
                .get(&lease.limit)
                .is_some_and(|limit| limit.awaits_acknowledgement(id, renewal.obeyed_version))
            {
                limits.edit(&lease.limit).acknowledge(id);
            }
            has_news |=
                self.state.limits.get(&lease.limit).is_some_and(|it| it.version > renewal.obeyed_version);
            events.push_back(Event::Changed(lease.limit.clone()));
            leases.renew(self.now, id, OutageUse { cap: renewal.outage_cap, calls: renewal.unleased_calls });
            renewed.push(id);
            let version = renewal.settled_version;
            if self.state.version >= Version::SHORTER_WAITS
                && self.state.shorter_lifetime(id, version).is_some()
                && leases.note_settled(id, version)
            {
                proposals.push(Change::ShortenLease { lease: id, version });
            }
        }
        renewals.push(Renewal { round, stream: self.stream, leases: renewed, has_news });
        Ok(())
    }

    fn report(&mut self, report: &Report) -> Result<(), Fault> {
        for (field, value) in [("demand", report.demand), ("hold_seconds", report.hold_seconds)] {
            if !(0.0..=MAX_REPORTED).contains(&value) {
                return Err(Fault::invalid(field, format!("{value} is not between 0 and {MAX_REPORTED}")));
            }
        }
        let slot = SlotRef::new(report.lease_id, report.slot);
        let Some(limit) = self.limit_of(slot.lease)? else { return Ok(()) };
        if report.leaving && self.leader.leases.get(slot.lease).is_some_and(|lease| lease.takes_permits()) {
            self.leader.leases.set_leaving(slot.lease, true);
            self.leader.limits.edit(&limit).stop_serving(slot.lease);
        }
        // Callers that are queued do not ask again, so this is how they learn that their class is gone.
        if let Some(refusal) =
            self.use_slot(&limit, slot, &report.class, &report.key, 0)?.filter(|_| report.waiting > 0)
        {
            self.turn_away(&limit, slot, refusal);
        }
        self.leader.limits.edit(&limit).report(self.now, slot, report);
        Ok(())
    }

    fn traffic(&mut self, traffic: Traffic) -> Result<(), Fault> {
        let has_bad_bucket = traffic.holds.keys().any(|bucket| *bucket as usize >= call_lengths::BUCKETS);
        if traffic.calls.len() > MAX_CLASS_NAMES + 1 || has_bad_bucket {
            return Err(Fault::invalid(
                "traffic",
                "it has too many classes, or a bucket that does not exist",
            ));
        }
        let Some(limit) = self.limit_of(LeaseId(traffic.lease_id))? else { return Ok(()) };
        // A soft target must rise again even if only pods that report no outcomes are left.
        let has_outcomes =
            self.leader.sessions.introduction(self.stream).capabilities.includes(Capabilities::PUSHBACK);
        for calls in traffic.calls.values() {
            let calls = if has_outcomes { *calls } else { Calls { ok: calls.admitted, ..*calls } };
            self.leader.limits.edit(&limit).count_calls(self.now, &calls);
        }
        self.leader.events.push_back(Event::Traffic(limit, traffic));
        Ok(())
    }

    fn pushback(&mut self, pushback: &Pushback) -> Result<(), Fault> {
        let has_long_key = pushback.pauses.iter().any(|pause| pause.key().len() > MAX_KEY_BYTES);
        if has_long_key || pushback.pauses.len() > MAX_PAUSED_KEYS || pushback.signals.len() > MAX_SIGNALS {
            return Err(Fault::invalid(
                "pushback",
                "it has too many pauses or signals, or a key that is too long",
            ));
        }
        if let Some(limit) = self.limit_of(LeaseId(pushback.lease_id))? {
            self.leader.limits.edit(&limit).push_back(self.now, pushback);
        }
        Ok(())
    }

    /// Opens the slot if it is new. If it cannot be had, this gives the answer to a borrow.
    fn use_slot(
        &mut self,
        name: &LimitName,
        slot: SlotRef,
        class: &str,
        key: &str,
        highest_cost: u32,
    ) -> Result<Option<ToAgent>, Fault> {
        let Leader { sessions, leases, limits, proposals, .. } = self.leader;
        let known = (leases.get(slot.lease), limits.get(name), self.state.limits.get(name));
        let (Some(lease), Some(limit), Some(record)) = known else { unreachable!("the lease is bound") };
        let request = SlotRequest {
            slot,
            class,
            key,
            is_allowed: sessions.access(self.stream).allows_class(class, name, &self.state.limits),
            access: sessions.access(self.stream),
            lease,
            slots_of_caller: leases.usage(&lease.caller).slots,
            records: self.state.record_count() + proposals.queued(),
        };
        match request.judge(limit, record.settings())? {
            Verdict::Refused(saturated) => return Ok(Some(ToAgent::Saturated(saturated))),
            Verdict::IsOpen => {}
            Verdict::MayOpen(slot_name) => {
                leases.set_slots(slot.lease, lease.slots + 1);
                limits.edit(name).open_slot(
                    self.now,
                    slot,
                    slot_name,
                    sessions.introduction(self.stream).dialect,
                );
            }
        }
        Ok(cost_refusal(slot, class, key, highest_cost, record.settings()).map(ToAgent::Saturated))
    }

    fn turn_away(&mut self, limit: &LimitName, slot: SlotRef, refusal: ToAgent) {
        self.leader.limits.edit(limit).drop_claim(slot);
        self.send(refusal);
    }

    fn close_slot(&mut self, slot: SlotRef) -> Result<(), Fault> {
        if slot.slot == SlotId::DEFAULT {
            return Err(Fault::invalid("slot", "slot 0 is closed only with its lease"));
        }
        let Some(name) = self.limit_of(slot.lease)? else { return Ok(()) };
        let (limit, leases) = (self.leader.limits.edit(&name), &mut self.leader.leases);
        if let (Some(_), Some(lease)) = (limit.reading(slot), leases.get(slot.lease)) {
            leases.set_slots(slot.lease, lease.slots - 1);
            limit.close_slot(slot);
        }
        Ok(())
    }

    /// `None` for a lease that has ended or been taken away, which an honest agent may not have heard yet.
    fn limit_of(&self, id: LeaseId) -> Result<Option<LimitName>, Fault> {
        let sessions = &self.leader.sessions;
        match self.leader.leases.get(id) {
            Some(lease) if sessions.stream_of(id) == Some(self.stream) => Ok(Some(lease.limit.clone())),
            Some(lease)
                if !lease.ending
                    && sessions.access(self.stream).allows_limit(&lease.limit, &self.state.limits) =>
            {
                Err(Fault::invalid("lease_id", format!("lease {} is not attached to this stream", id.0)))
            }
            _ => Ok(None),
        }
    }

    fn send(&mut self, message: ToAgent) {
        self.leader.sessions.send(self.stream, message);
    }
}
