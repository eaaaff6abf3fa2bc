//! What a leader does for agents: attach, renewal, expiry, and moving permits.
//!
//! A `Leader` is made once its node has applied an entry of its own term (R1), and dropped when the term ends,
//! with all its counts and streams (R4). Whatever must outlive it goes through the log. It only routes: each fact is
//! kept by one of `sessions`, `leases`, `limits`, `renewals` and `proposals`.

mod access;
mod attach;
mod enforcement;
mod forecast;
mod leases;
mod limit_state;
mod limits;
mod messages;
mod pod_names;
mod proposals;
mod renewals;
mod sessions;
mod slots;
mod spent;
mod timed;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use fleetcap_proto::{
    LeaseId, LimitName, Moment, Version,
    v1::{Expired, Hello, Paused, RenewNow, Renewed, ToAgent, ToLeader, Traffic},
};

pub use access::Access;
pub use leases::{LeaseState, Leases, OutageUse};
pub use limit_state::LimitState;
use limits::Decisions;
pub use limits::Limits;
use messages::Conversation;
pub use proposals::Proposals;
use renewals::{Renewal, Renewals, terms};
pub use sessions::{Sessions, StreamId, StreamOutput};
use spent::Closing;
use timed::TimedChanges;

use crate::{
    allocator::Order,
    fault::Fault,
    ledger::Source,
    state::{Applied, Change, State},
};

/// A ceiling or an index takes at most 30 bytes, which keeps an entry under its size limit.
const ITEMS_PER_ENTRY: usize = 900;

pub struct Leader {
    cluster_id: u64,
    sessions: Sessions,
    leases: Leases,
    limits: Limits,
    renewals: Renewals,
    proposals: Proposals,
    timed: TimedChanges,
    events: VecDeque<Event>,
    counters: Counters,
}

pub enum Input<'a> {
    StreamOpened(StreamId, Arc<Access>),
    /// `next_round` is the first quorum round that has yet to begin.
    Message {
        from: StreamId,
        message: ToLeader,
        next_round: u64,
    },
    StreamClosed(StreamId),
    /// `request_id` is set if this leader proposed the entry.
    Applied {
        request_id: Option<u64>,
        outcome: &'a Result<Applied, Fault>,
    },
    /// A quorum has confirmed that this node leads.
    Confirmed {
        round: u64,
    },
    /// An operator ends the limit's pauses.
    Resume(LimitName),
    WallClock {
        unix_ms: u64,
    },
    Timeout,
}

/// News for operators. Nothing that the leader decides rests on it.
pub enum Event {
    Changed(LimitName),
    Lease { limit: LimitName, pod: Arc<str>, event: LeaseEvent },
    Traffic(LimitName, Traffic),
    Paused(LimitName, Paused),
}

#[derive(Clone, Copy, PartialEq)]
pub enum LeaseEvent {
    Join,
    Exit,
    Expiry,
    Eviction,
}

/// What has happened in this term.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub grants: u64,
    pub grants_from_spare: u64,
    pub expiries: u64,
}

impl Leader {
    /// `applied_at` says when this node applied an entry that spent permits cool from.
    pub fn new(
        now: Moment,
        cluster_id: u64,
        term: u64,
        state: &State,
        applied_at: impl Fn(u64) -> Moment,
    ) -> Self {
        let mut leader = Self {
            cluster_id,
            sessions: Sessions::new(now),
            leases: Leases::default(),
            limits: Limits::default(),
            renewals: Renewals::default(),
            proposals: Proposals::new(term),
            timed: TimedChanges::new(now, state),
            events: VecDeque::new(),
            counters: Counters::default(),
        };
        // R6: an earlier leader may have renewed any of them until a moment ago.
        state.leases.all().for_each(|(id, _)| leader.add_lease(now, id, state));
        for (name, record) in state.limits.after("").filter(|(_, record)| !record.is_at_rest()) {
            let limit = leader.limits.edit(name);
            for &index in record.spent.keys() {
                limit.add_spent(Closing { index, at: applied_at(index) }, None, record);
            }
        }
        leader.act(now, state);
        leader
    }

    pub fn handle(&mut self, now: Moment, input: Input, state: &State) {
        match input {
            Input::StreamOpened(id, access) => {
                let (cluster_id, term) = (self.cluster_id, self.term());
                let hello = Hello { cluster_id, term, leader_address: String::new(), takes_claims: true };
                self.sessions.open(now, id, access, hello);
            }
            Input::Message { from, .. } if !self.sessions.is_open(from) => {}
            Input::Message { from: stream, message, next_round } => {
                if let Err(fault) =
                    (Conversation { leader: self, stream, now, state }).handle(message, next_round)
                {
                    self.close_stream(now, stream, Some(fault));
                }
            }
            Input::StreamClosed(id) => self.close_stream(now, id, None),
            Input::Applied { request_id, outcome } => self.follow_log(now, request_id, outcome, state),
            Input::Confirmed { round } => self.answer_renewals(round, state),
            Input::WallClock { unix_ms } => {
                self.timed.revert_what_is_due(unix_ms, state, &mut self.proposals)
            }
            Input::Resume(name) => self.limits.edit(&name).resume(now),
            Input::Timeout => self.keep_time(now, state),
        }
        self.act(now, state);
    }

    pub fn next_timeout(&self) -> Moment {
        let restore = self.timed.restore_wait_ends().unwrap_or(Moment::NEVER);
        self.leases
            .next_timeout()
            .min(self.limits.next_timeout())
            .min(self.sessions.next_timeout())
            .min(restore)
    }

    pub fn poll_output(&mut self) -> Option<StreamOutput> {
        self.sessions.poll_output()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Before a handover: the next leader then counts each pod that it does not hear from at what the pod held.
    pub fn lower_ceilings_to_counts(&mut self, version: Version) {
        let mut batched = Vec::new();
        for name in self.limits.names() {
            for order in self.limits.edit(&name).lower_all_ceilings() {
                match order {
                    Order::ProposeCeiling(slot, ceiling) if version >= Version::BATCHED_CEILINGS => {
                        batched.push((slot, ceiling))
                    }
                    order => self.carry_out(&name, order),
                }
            }
        }
        for ceilings in batched.chunks(ITEMS_PER_ENTRY) {
            self.proposals.push(Change::LowerCeilings(ceilings.to_vec()));
        }
    }

    /// Ends every stream, with the term.
    pub fn step_down(self) -> impl Iterator<Item = StreamOutput> {
        self.sessions.close_all()
    }

    pub fn term(&self) -> u64 {
        self.proposals.term()
    }

    pub fn round_interval(&self) -> Option<Duration> {
        self.renewals.round_interval()
    }

    pub fn restore_wait_left(&self, now: Moment) -> Option<Duration> {
        self.timed.restore_wait_ends().map(|ends| ends.since(now))
    }

    pub fn proposals(&mut self) -> &mut Proposals {
        &mut self.proposals
    }

    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Lets each limit that an input has touched act, and carries out what it decides.
    fn act(&mut self, now: Moment, state: &State) {
        while let Some(Decisions { limit, orders, paused, obeyed_version, cooled }) =
            self.limits.act(now, state)
        {
            if let Some(paused) = paused {
                for id in state.limits.get(&limit).iter().flat_map(|record| &record.leases) {
                    self.sessions
                        .send_to_holder(*id, ToAgent::Paused(Paused { lease_id: id.0, ..paused.clone() }));
                }
                self.events.push_back(Event::Paused(limit.clone(), paused));
            }
            orders.into_iter().for_each(|order| self.carry_out(&limit, order));
            if let Some(version) = obeyed_version {
                self.proposals.push(Change::MarkEnforced { name: limit.clone(), version });
            }
            for indexes in cooled.chunks(ITEMS_PER_ENTRY) {
                self.proposals.push(Change::ForgetSpent { limit: limit.clone(), indexes: indexes.to_vec() });
            }
            self.events.push_back(Event::Changed(limit));
        }
    }

    fn carry_out(&mut self, limit: &LimitName, order: Order) {
        match order {
            Order::Grant(grant, source) => {
                self.counters.grants += 1;
                self.counters.grants_from_spare += u64::from(source == Source::Spare);
                self.sessions.send_to_holder(LeaseId(grant.lease_id), ToAgent::Grant(grant));
            }
            Order::Tell(slot, message) => self.sessions.send_to_holder(slot.lease, message),
            Order::ProposeCeiling(slot, ceiling) => {
                let name = self
                    .limits
                    .get(limit)
                    .and_then(|limit| limit.ledger().name(slot))
                    .filter(|_| ceiling > 0);
                self.proposals.push(Change::SetCeiling {
                    slot,
                    name: name.cloned().unwrap_or_default(),
                    ceiling,
                });
            }
        }
    }

    fn follow_log(
        &mut self,
        now: Moment,
        request_id: Option<u64>,
        outcome: &Result<Applied, Fault>,
        state: &State,
    ) {
        match outcome {
            Ok(Applied::LimitSet(name) | Applied::LimitDeleted(name)) => self.announce(now, name, state),
            Ok(Applied::LimitsApplied(revisions)) => {
                revisions.iter().for_each(|it| self.announce(now, &it.limit, state))
            }
            Ok(Applied::Enforced(name)) => {
                self.limits.edit(name);
                self.follow_window(now, name, state);
            }
            Ok(Applied::SpentForgotten(name)) => _ = self.limits.edit(name),
            Ok(Applied::RestoreWaitEnded) => {
                self.limits.names().iter().for_each(|name| _ = self.limits.edit(name));
                for (name, record) in state.limits.after("") {
                    let last = record.spent.last_key_value();
                    if let Some((index, _)) = last.filter(|(_, spent)| spent[0].is_from_before_restore()) {
                        self.limits.edit(name).add_spent(Closing { index: *index, at: now }, None, record);
                    }
                    self.events.push_back(Event::Changed(name.clone()));
                }
            }
            Ok(Applied::LeaseOpened(id)) => {
                self.add_lease(now, *id, state);
                self.note(*id, LeaseEvent::Join);
            }
            Ok(Applied::CeilingSet(slot, ceiling)) => {
                self.edit_limit_of(slot.lease, |limit| limit.apply_ceiling(now, *slot, *ceiling))
            }
            Ok(Applied::CeilingsLowered(ceilings)) => {
                for &(slot, ceiling) in ceilings {
                    self.edit_limit_of(slot.lease, |limit| limit.apply_ceiling(now, slot, ceiling));
                }
            }
            Ok(Applied::LeaseEvicted(id)) => {
                self.note(*id, LeaseEvent::Eviction);
                self.leases.set_evicted(*id);
                self.edit_limit_of(*id, |limit| limit.evict(*id));
            }
            Ok(Applied::LeaseEnded { lease, forced }) => self.remove_lease(*lease, *forced),
            Ok(Applied::LeaseClosed { lease, index }) => {
                if let Some(record) = self.leases.get(*lease).and_then(|it| state.limits.get(&it.limit)) {
                    self.edit_limit_of(*lease, |limit| {
                        limit.add_spent(Closing { index: *index, at: now }, Some(*lease), record)
                    });
                }
                self.remove_lease(*lease, false);
            }
            Ok(Applied::VersionRaised) => {
                state.leases.all().for_each(|(id, _)| self.record_capabilities(id, state))
            }
            // The agent may have stated others while this entry was on its way.
            Ok(Applied::CapabilitiesSet(id)) => self.record_capabilities(*id, state),
            // The entry may have taken longer than the lease now lasts.
            Ok(Applied::LeaseShortened(id)) => {
                self.leases.reschedule(*id, state);
                self.expire_leases(now, state);
            }
            Ok(Applied::Nothing | Applied::MemberChanged) | Err(_) => {}
        }
        let Some(open) = request_id.and_then(|id| self.proposals.take_open(id)) else { return };
        self.leases.unreserve(&open.caller);
        // If the stream is gone, nobody ever names the new lease, and it expires.
        if self.sessions.is_open(open.stream) {
            Conversation { leader: self, stream: open.stream, now, state }.answer_open(open, outcome);
        }
    }

    /// Has a limit's agents fetch its settings, if they are new.
    fn announce(&mut self, now: Moment, name: &LimitName, state: &State) {
        self.follow_window(now, name, state);
        let limit = self.limits.edit(name);
        for id in
            state.limits.get(name).filter(|record| limit.is_behind(record)).iter().flat_map(|it| &it.leases)
        {
            self.sessions.send_to_holder(*id, ToAgent::RenewNow(RenewNow {}));
        }
    }

    /// A shorter window brings expiries forward.
    fn follow_window(&mut self, now: Moment, name: &LimitName, state: &State) {
        if let Some(rate) = state.limits.get(name).filter(|limit| limit.window().is_some()) {
            rate.leases.iter().for_each(|id| self.leases.reschedule(*id, state));
            self.expire_leases(now, state);
        }
    }

    /// R5: answers every renewal that arrived before `round` began.
    fn answer_renewals(&mut self, round: u64, state: &State) {
        let fleet_size = self.sessions.stream_count() as u32;
        while let Some(Renewal { stream, leases, .. }) = self.renewals.pop_confirmed(round) {
            let renewable = |id: &LeaseId| self.leases.get(*id).is_some_and(|lease| !lease.ending);
            let leases = leases
                .into_iter()
                .filter(renewable)
                .filter_map(|id| terms(id, &self.limits, state))
                .collect();
            if self.sessions.is_open(stream) {
                self.sessions.send(stream, ToAgent::Renewed(Renewed { leases, fleet_size }));
            }
        }
    }

    fn expire_leases(&mut self, now: Moment, state: &State) {
        while let Some(id) = self.leases.pop_expired(now, state) {
            if let Some(LeaseState { limit, pod, .. }) = self.leases.get(id) {
                tracing::warn!(lease = id.0, %limit, ?pod, "lease expired");
            }
            self.counters.expiries += 1;
            self.propose_end(id, LeaseEvent::Expiry, Change::EndLease(id));
        }
    }

    fn keep_time(&mut self, now: Moment, state: &State) {
        self.expire_leases(now, state);
        self.sessions
            .find_silent(now)
            .into_iter()
            .for_each(|id| self.close_stream(now, id, Some(Fault::Silent)));
        self.timed.end_restore_wait_if_due(now, &mut self.proposals);
        self.limits.wake(now);
    }

    /// R2: a broken stream changes no count. `fault` is `None` if the agent closed it.
    fn close_stream(&mut self, now: Moment, id: StreamId, fault: Option<Fault>) {
        for (limit, lease) in self.sessions.close(id) {
            let limit = self.limits.edit(&limit);
            limit.fall_silent(now, lease);
            // The pod may be dead, and the next leader would count it at its ceilings.
            if fault != Some(Fault::Superseded) {
                limit.lower_ceilings_of(lease);
            }
        }
        if let Some(fault) = fault {
            self.sessions.tell_closed(id, fault);
        }
    }

    fn add_lease(&mut self, now: Moment, id: LeaseId, state: &State) {
        let lease = state.leases.get(id).expect("the lease is in the log");
        let limit = state.limits.get(&lease.limit).expect("every lease has its limit");
        self.leases.add(now, id, lease, state);
        self.limits.edit(&lease.limit).add_lease(now, id, lease, limit);
    }

    /// Puts what a lease's agent can obey in the log, so that the next leader knows before it hears from the agent.
    fn record_capabilities(&mut self, id: LeaseId, state: &State) {
        if let (Some(lease), Some(record)) = (self.leases.get(id), state.leases.get(id))
            && lease.capabilities != record.capabilities
            && state.version >= Version::CAPABILITIES
        {
            self.proposals.push(Change::SetCapabilities(id, lease.capabilities));
        }
    }

    /// R6: a lease ends only through the log.
    fn propose_end(&mut self, id: LeaseId, cause: LeaseEvent, end: Change) {
        if self.leases.get(id).is_some_and(|lease| !lease.ending) {
            self.note(id, cause);
            self.leases.set_ending(id);
            self.edit_limit_of(id, |limit| limit.stop_serving(id));
            self.proposals.push(end);
        }
    }

    /// The lease's end has been applied, so its permits are free.
    fn remove_lease(&mut self, id: LeaseId, forced: bool) {
        if forced {
            self.note(id, LeaseEvent::Eviction);
        }
        let Some(lease) = self.leases.remove(id) else { return };
        // Under `hold` nothing else would end an evicted pod's calls.
        self.sessions.send_to_holder(
            id,
            ToAgent::Expired(Expired { lease_id: id.0, forced: forced || lease.evicted }),
        );
        self.sessions.forget(id);
        self.limits.edit(&lease.limit).remove_lease(id);
    }

    fn edit_limit_of(&mut self, id: LeaseId, change: impl FnOnce(&mut LimitState)) {
        if let Some(lease) = self.leases.get(id) {
            change(self.limits.edit(&lease.limit));
        }
    }

    fn note(&mut self, id: LeaseId, event: LeaseEvent) {
        let about = self.leases.get(id);
        self.events.extend(about.map(|lease| Event::Lease {
            limit: lease.limit.clone(),
            pod: lease.pod.clone(),
            event,
        }));
    }
}
