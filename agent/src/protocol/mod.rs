//! The agent's side of the lease rules.
//!
//! It has no I/O or clock. Feed it with the `handle_*` methods, call [`Agent::act`] after each input and at
//! [`Agent::next_timeout`], and carry out its actions in order.

mod demand;
mod interest;
mod lease;
mod outbox;
mod session;
mod slot;
mod slots;
mod trade;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fleetcap_proto::{
    AgentId, LeaseId, LimitName, Moment, SlotId,
    bounds::{MAX_LEASES_PER_AGENT, MAX_SLOTS_PER_AGENT},
    v1::{ToAgent, ToLeader},
};

use interest::Interest;
use outbox::Outbox;
use session::Session;
use slot::Slot;

use crate::pool::{Gate, Pool};

const BUSY_SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps sampling, and the reports that follow from it, to a fixed part of the agent's time.
const SAMPLE_INTERVAL_PER_SLOT: Duration = Duration::from_micros(100);
/// Leaves room for slots that have no key, which are never closed.
const MAX_SLOTS_FOR_KEYS: usize = 30_000;
/// How long a drained agent tries to close its leases before it leaves them to expire.
const CLOSE_PATIENCE: Duration = Duration::from_secs(3);

pub struct Config {
    pub pod: String,
    pub cancel_linger: Duration,
    /// The agent's id comes from this, so it must differ between processes.
    pub seed: u64,
}

pub struct Agent {
    id: AgentId,
    pod: String,
    cancel_linger: Duration,
    random: fastrand::Rng,

    cluster_id: Option<u64>,
    /// The highest seen.
    term: u64,
    epoch: u64,
    session: Session,
    /// Streams lost since a renewal was last answered.
    failures: u32,
    /// Whether one of those was for its credentials.
    denied: bool,

    interests: BTreeMap<LimitName, Interest>,
    limits_by_lease: BTreeMap<LeaseId, LimitName>,
    sampled_at: Moment,
    /// Whether any pool has rung since the last sample, or had calls or demand at it.
    busy: bool,
    leaving: bool,
    /// Set when the last call of a leaving agent has ended.
    give_up_at: Option<Moment>,
    out: Outbox,
}

#[derive(Debug)]
pub enum Action {
    /// Open a stream, to another node than last time if there is one.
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
            cancel_linger: config.cancel_linger,
            random,
            cluster_id: None,
            term: 0,
            epoch: 0,
            session: Session::Down { dial_at: now },
            failures: 0,
            denied: false,
            interests: BTreeMap::new(),
            limits_by_lease: BTreeMap::new(),
            sampled_at: now,
            busy: false,
            leaving: false,
            give_up_at: None,
            out: Outbox::default(),
        }
    }

    /// Keeps a lease on `limit` for the pools behind `gate` from now on.
    pub fn add_limit(&mut self, now: Moment, limit: LimitName, gate: Arc<Gate>) {
        self.interests.insert(limit.clone(), Interest::new(now, limit, gate));
    }

    /// Takes a pool whose bell has rung.
    pub fn handle_rung(&mut self, now: Moment, pool: Arc<Pool>) {
        pool.answer_bell();
        self.busy = true;
        let most = if pool.name().has_key() {
            MAX_SLOTS_FOR_KEYS
        } else {
            MAX_SLOTS_PER_AGENT - MAX_LEASES_PER_AGENT
        };
        let has_room = self.slot_count() < most;
        if let Some(interest) = self.interests.get_mut(&**pool.gate().limit()) {
            interest.slots.handle_rung(now, pool, has_room);
        }
    }

    /// Stops admitting, returns permits as calls end, and then closes the leases.
    pub fn shut_down(&mut self, now: Moment) {
        self.leaving = true;
        self.keep_time(now);
        self.interests.values_mut().for_each(|interest| interest.slots.stop_admitting());
    }

    pub fn handle_disconnected(&mut self, now: Moment, cause: &str) {
        self.hang_up(now, cause);
    }

    /// A node turned the agent's credentials down. Leases last until their deadlines, and it keeps trying.
    pub fn handle_denied(&mut self, now: Moment, cause: &str) {
        if !std::mem::replace(&mut self.denied, true) {
            tracing::error!(cause, "the control plane does not accept this client's credentials");
        }
        self.interests.values_mut().for_each(Interest::handle_denied);
        self.hang_up(now, cause);
    }

    pub fn handle_message(&mut self, now: Moment, message: ToAgent) {
        // Calls that were due to be told of a lost lease are told, even if this message revives it.
        self.keep_time(now);
        match (&self.session, message) {
            (Session::Dialling { .. }, ToAgent::Hello(hello)) => self.handle_hello(now, &hello),
            (Session::Attached { .. }, message) => drop(self.handle_attached(now, message)),
            _ => self.hang_up(now, "the node did not begin with Hello"),
        }
    }

    pub fn act(&mut self, now: Moment) {
        self.keep_time(now);
        self.tend_session(now);
        let attached = self.is_attached();
        let elapsed =
            (now >= self.sample_at()).then(|| now.since(std::mem::replace(&mut self.sampled_at, now)));
        for interest in self.interests.values_mut() {
            if let Some(elapsed) = elapsed {
                interest.sample(now, elapsed);
            }
            if attached {
                interest.act(now, self.leaving, &mut self.out);
            } else {
                interest.slots.forget_closed();
            }
        }
        if elapsed.is_some() {
            self.busy = self.interests.values().flat_map(|interest| interest.slots.iter()).any(Slot::is_busy);
        }
        if self.leaving && !self.interests.values().any(Interest::has_calls) {
            self.give_up_at.get_or_insert(now + CLOSE_PATIENCE);
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.out.actions.pop_front()
    }

    pub fn next_timeout(&self) -> Moment {
        let own = self.session_timeout().min(self.sample_at()).min(self.give_up_at.unwrap_or(Moment::NEVER));
        let interests = self.interests.values();
        interests
            .map(|interest| interest.next_timeout(self.is_attached(), self.leaving, &self.out))
            .fold(own, Moment::min)
    }

    /// Whether a shutdown is complete.
    pub fn has_left(&self, now: Moment) -> bool {
        let closed =
            || self.interests.values().all(|interest| interest.lease.is_none() && interest.opening.is_none());
        self.give_up_at.is_some_and(|give_up_at| now >= give_up_at || closed())
    }

    /// `None` for a message about a lease or a limit that this agent does not have.
    fn handle_attached(&mut self, now: Moment, message: ToAgent) -> Option<()> {
        let leaving = self.leaving;
        match message {
            ToAgent::Hello(_) => self.hang_up(now, "the node said Hello twice"),
            ToAgent::Opened(opened) => {
                let interest = self.interests.get_mut(opened.limit.as_str())?;
                let id = interest.handle_opened(now, opened.terms?, self.cancel_linger)?;
                self.limits_by_lease.insert(id, interest.limit.clone());
                self.renew_by(now + self.renew_interval());
            }
            ToAgent::OpenRefused(refusal) => {
                self.interests.get_mut(refusal.limit.as_str())?.handle_open_refused(now, &refusal);
            }
            ToAgent::Renewed(renewed) => self.handle_renewed(renewed),
            ToAgent::RenewNow(_) => self.renew_by(now),
            ToAgent::Expired(expired) => {
                let limit = self.limits_by_lease.remove(&LeaseId(expired.lease_id))?;
                self.interests.get_mut(&limit)?.drop_lease(expired.forced);
            }
            ToAgent::Grant(grant) => {
                let interest = self.interest_mut(grant.lease_id)?;
                let draining = leaving || interest.lease.as_ref()?.closing;
                interest.slots.edit(SlotId(grant.slot), |slot| {
                    slot.trade.handle_grant(now, &grant, &slot.pool, draining)
                });
                interest.end_start();
            }
            ToAgent::Saturated(saturated) => {
                let interest = self.interest_mut(saturated.lease_id)?;
                interest.slots.edit(SlotId(saturated.slot), |slot| {
                    slot.trade.handle_saturated(now, &saturated, &slot.pool)
                });
                interest.end_start();
            }
            ToAgent::Advice(advice) => {
                let slots = &mut self.interest_mut(advice.lease_id)?.slots;
                slots.edit(SlotId(advice.slot), |slot| {
                    slot.trade.handle_advice(now, advice.keep_idle, &slot.pool)
                })?;
            }
            ToAgent::Recall(recall) => {
                let slots =
                    &mut self.interests.get_mut(self.limits_by_lease.get(&LeaseId(recall.lease_id))?)?.slots;
                slots.edit(SlotId(recall.slot), |slot| {
                    slot.trade.handle_recall(&recall, &slot.pool, &mut self.out)
                })?;
            }
        }
        Some(())
    }

    fn keep_time(&mut self, now: Moment) {
        self.out.keep_time(now);
        self.interests.values_mut().for_each(|interest| interest.keep_time(now, self.leaving));
    }

    fn is_attached(&self) -> bool {
        matches!(self.session, Session::Attached { .. })
    }

    fn sample_at(&self) -> Moment {
        let interval = if self.busy { BUSY_SAMPLE_INTERVAL } else { IDLE_SAMPLE_INTERVAL };
        self.sampled_at + interval.max(SAMPLE_INTERVAL_PER_SLOT * self.slot_count() as u32)
    }

    fn slot_count(&self) -> usize {
        self.interests.values().map(|interest| interest.slots.len()).sum()
    }

    fn interest_mut(&mut self, lease_id: u64) -> Option<&mut Interest> {
        self.interests.get_mut(self.limits_by_lease.get(&LeaseId(lease_id))?)
    }
}
