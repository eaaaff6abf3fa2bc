//! The agent's side of the lease rules.
//!
//! It has no I/O or clock. Feed it with the `handle_*` methods, call [`Agent::act`] after each input and at
//! [`Agent::next_timeout`], and carry out its actions in order.

mod balance;
mod claim;
mod cooling;
mod demand;
mod lease;
mod limit_session;
mod limits;
mod linking;
mod outage;
mod outbox;
mod pushback;
mod slot;
mod slots;
mod standing;
mod stream;
mod timetable;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{
    AgentId, Dialect, LeaseId, LimitName, Moment, SlotId,
    bounds::{MAX_LEASES_PER_AGENT, MAX_SLOTS_PER_AGENT},
    v1::{ToAgent, ToLeader},
};

use limit_session::{Ending, LimitSession};
use outbox::Outbox;
use slot::Slot;
use stream::StreamState;

use crate::pool::{Groups, Pool};

const BUSY_SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps sampling, and the reports that follow from it, to a fixed part of the agent's time.
const SAMPLE_INTERVAL_PER_SLOT: Duration = Duration::from_micros(100);
/// Leaves room for slots that have no key, which are never closed.
const MAX_SLOTS_FOR_KEYS: usize = 30_000;
/// How long a drained agent tries to close its leases before it leaves them to expire.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Config {
    pub pod: String,
    /// Empty unless the pod is a job that runs one.
    pub program: String,
    pub cancel_linger: Duration,
    pub groups: Arc<Groups>,
    /// The agent's id comes from this, so it must differ between processes.
    pub seed: u64,
}

pub struct Agent {
    id: AgentId,
    pod: String,
    program: String,
    cancel_linger: Duration,
    random: fastrand::Rng,

    cluster_id: Option<u64>,
    /// The highest seen.
    term: u64,
    epoch: u64,
    stream: StreamState,
    /// Of the present stream, or the last.
    dialect: Dialect,
    /// Streams lost since a renewal was last answered.
    failures: u32,
    /// Whether one of those was for its credentials.
    denied: bool,
    /// As the last renewal said.
    fleet_size: u32,

    groups: Arc<Groups>,
    sessions: BTreeMap<LimitName, LimitSession>,
    /// Limits that the application has released, or that have lost a link to them.
    maybe_unused: BTreeSet<LimitName>,
    limits_by_lease: BTreeMap<LeaseId, LimitName>,
    /// The leases of removed limits, whose end the present stream has yet to confirm. It would refuse another on each.
    closing: BTreeMap<LeaseId, LimitName>,
    sampled_at: Moment,
    /// Whether any pool has asked for attention since the last sample, or had calls or demand at it.
    busy: bool,
    leaving: bool,
    /// Set when the last call of a leaving agent has ended.
    give_up_at: Option<Moment>,
    out: Outbox,
}

#[derive(Debug)]
pub enum Action {
    /// Open a stream. It should go to another node than last time, unless that one only relayed.
    Dial,
    Send(ToLeader),
    /// Drop the stream or the attempt at one. Nothing more may be passed in from it.
    HangUp,
}

impl Agent {
    pub fn new(now: Moment, config: Config) -> Self {
        let mut random = fastrand::Rng::with_seed(config.seed);
        Self {
            id: AgentId(random.u64(..)),
            pod: config.pod,
            program: config.program,
            cancel_linger: config.cancel_linger,
            random,
            cluster_id: None,
            term: 0,
            epoch: 0,
            stream: StreamState::Down { dial_at: now },
            dialect: Dialect::First,
            failures: 0,
            denied: false,
            fleet_size: 0,
            groups: config.groups,
            sessions: BTreeMap::new(),
            maybe_unused: BTreeSet::new(),
            limits_by_lease: BTreeMap::new(),
            closing: BTreeMap::new(),
            sampled_at: now,
            busy: false,
            leaving: false,
            give_up_at: None,
            out: Outbox::default(),
        }
    }

    /// Takes a pool that needs attention.
    pub fn handle_notified(&mut self, now: Moment, pool: Arc<Pool>) {
        pool.take_notification();
        self.busy = true;
        self.hurry(now);
        let most =
            if pool.name.has_key() { MAX_SLOTS_FOR_KEYS } else { MAX_SLOTS_PER_AGENT - MAX_LEASES_PER_AGENT };
        let has_room = self.slot_count() < most;
        // It may be from before its limit was removed and added again.
        let session = self.sessions.get_mut(&*pool.group.limit);
        if let Some(session) = session.filter(|session| Arc::ptr_eq(&session.group, &pool.group)) {
            session.slots.handle_notified(now, pool, has_room);
        }
    }

    /// Stops admitting, returns permits as calls end, and then closes the leases.
    pub fn shut_down(&mut self, now: Moment) {
        self.leaving = true;
        self.hurry(now);
        self.keep_time(now);
        self.sessions.values_mut().for_each(|session| session.slots.stop_admitting());
    }

    pub fn handle_disconnected(&mut self, now: Moment, cause: &str) {
        self.lose_stream(now, cause);
    }

    /// A node turned the agent's credentials down. Leases last until their deadlines, and it keeps trying.
    pub fn handle_denied(&mut self, now: Moment, cause: &str) {
        if !std::mem::replace(&mut self.denied, true) {
            tracing::error!(cause, "the control plane does not accept this client's credentials");
        }
        self.sessions.values_mut().for_each(LimitSession::handle_denied);
        self.hang_up(now, cause);
    }

    pub fn handle_message(&mut self, now: Moment, message: ToAgent) {
        // Calls that were due to be told of a lost lease are told, even if this message revives it.
        self.keep_time(now);
        match (&self.stream, message) {
            (StreamState::Dialling { .. }, ToAgent::Hello(hello)) => self.handle_hello(now, &hello),
            (StreamState::Attached { .. }, message) => drop(self.handle_attached(now, message)),
            _ => self.hang_up(now, "the node did not begin with Hello"),
        }
    }

    pub fn act(&mut self, now: Moment) {
        self.keep_time(now);
        self.tend_stream(now);
        let attached = self.is_attached();
        let elapsed =
            (now >= self.sample_at()).then(|| now.since(std::mem::replace(&mut self.sampled_at, now)));
        for session in self.sessions.values_mut() {
            if let Some(elapsed) = elapsed {
                session.sample(now, elapsed);
            }
            session.follow_pauses(now, !attached && session.may_use_permits(self.leaving), elapsed.is_some());
            session.slots.cool(now);
            session.group.serve_in_outage(now);
            if attached {
                session.act(now, self.leaving, &mut self.out);
            } else {
                session.slots.forget_closed();
            }
        }
        if elapsed.is_some() {
            self.remove_unused_limits(now);
            self.busy = self.sessions.values().flat_map(|session| session.slots.iter()).any(Slot::is_busy);
        }
        if self.leaving && !self.sessions.values().any(LimitSession::has_calls) {
            self.give_up_at.get_or_insert(now + CLOSE_TIMEOUT);
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.out.actions.pop_front()
    }

    pub fn next_timeout(&self) -> Moment {
        let own = self.stream_timeout().min(self.sample_at()).min(self.give_up_at.unwrap_or(Moment::NEVER));
        let sessions = self.sessions.values();
        sessions
            .map(|session| session.next_timeout(self.is_attached(), self.leaving, &self.out))
            .fold(own, Moment::min)
    }

    /// Whether a shutdown is complete.
    pub fn has_left(&self, now: Moment) -> bool {
        let closed =
            || self.sessions.values().all(|session| session.lease.is_none() && session.opening.is_none());
        self.give_up_at.is_some_and(|give_up_at| now >= give_up_at || closed())
    }

    /// `None` for a message about a lease or a limit that this agent does not have.
    fn handle_attached(&mut self, now: Moment, message: ToAgent) -> Option<()> {
        let leaving = self.leaving;
        match message {
            ToAgent::Hello(_) => self.hang_up(now, "the node said Hello twice"),
            ToAgent::Opened(opened) => {
                let session =
                    self.sessions.get(opened.limit.as_str()).filter(|session| session.opening.is_some())?;
                let (limit, terms) = (session.limit.clone(), opened.terms?);
                self.follow_links(now, &limit, &terms);
                let session = self.sessions.get_mut(&limit)?;
                let id = session.handle_opened(now, terms, self.cancel_linger)?;
                session.slots.permits_are_scarce = opened.permits_are_scarce;
                self.limits_by_lease.insert(id, session.limit.clone());
                // A renewal tells the leader of the outage cap.
                let has_news = session.group.outage.calls() > 0;
                self.renew_by(if has_news { now } else { now + self.renew_interval() });
            }
            ToAgent::OpenRefused(refusal) => {
                self.sessions.get_mut(refusal.limit.as_str())?.handle_open_refused(now, &refusal);
            }
            ToAgent::Renewed(renewed) => self.handle_renewed(now, renewed),
            ToAgent::RenewNow(_) => self.renew_by(now),
            ToAgent::Expired(expired) => {
                if let Some(limit) = self.closing.remove(&LeaseId(expired.lease_id)) {
                    self.sessions.get_mut(&limit)?.open_at(now);
                }
                let limit = self.limits_by_lease.remove(&LeaseId(expired.lease_id))?;
                self.sessions.get_mut(&limit)?.drop_lease(if expired.forced {
                    Ending::Forced
                } else {
                    Ending::Expired
                });
            }
            ToAgent::Grant(grant) => {
                let session = self.session_mut(grant.lease_id)?;
                let draining = !session.may_use_permits(leaving);
                session.slots.edit(SlotId(grant.slot), |slot| {
                    slot.balance.handle_grant(now, &grant, &slot.pool, draining)
                });
                session.end_start();
            }
            ToAgent::Saturated(saturated) => {
                let session = self.session_mut(saturated.lease_id)?;
                session.slots.edit(SlotId(saturated.slot), |slot| {
                    slot.balance.handle_saturated(now, &saturated, &slot.pool)
                });
                session.end_start();
            }
            ToAgent::Advice(advice) => {
                let slots = &mut self.session_mut(advice.lease_id)?.slots;
                slots
                    .edit(SlotId(advice.slot), |slot| slot.balance.handle_advice(now, &advice, &slot.pool))?;
            }
            ToAgent::Paused(paused) => self.session_mut(paused.lease_id)?.handle_paused(now, paused),
            ToAgent::Recall(recall) => {
                let slots =
                    &mut self.sessions.get_mut(self.limits_by_lease.get(&LeaseId(recall.lease_id))?)?.slots;
                slots.edit(SlotId(recall.slot), |slot| {
                    slot.note_told(recall.wanted);
                    slot.balance.handle_recall(now, &recall, &slot.pool, &mut self.out)
                })?;
            }
        }
        Some(())
    }

    fn keep_time(&mut self, now: Moment) {
        self.out.keep_time(now);
        self.sessions.values_mut().for_each(|session| session.keep_time(now, self.leaving));
    }

    fn is_attached(&self) -> bool {
        matches!(self.stream, StreamState::Attached { .. })
    }

    fn sample_at(&self) -> Moment {
        let interval = if self.busy { BUSY_SAMPLE_INTERVAL } else { IDLE_SAMPLE_INTERVAL };
        self.sampled_at + interval.max(SAMPLE_INTERVAL_PER_SLOT * self.slot_count() as u32)
    }

    fn slot_count(&self) -> usize {
        self.sessions.values().map(|session| session.slots.len()).sum()
    }

    fn session_mut(&mut self, lease_id: u64) -> Option<&mut LimitSession> {
        self.sessions.get_mut(self.limits_by_lease.get(&LeaseId(lease_id))?)
    }
}
