//! The agent's side of the lease rules.
//!
//! It has no I/O or clock. Feed it with the `handle_*` methods, call [`Agent::act`] after each input, each ring
//! of a pool's bell and at [`Agent::next_timeout`], and carry out its actions in order.

mod demand;
mod interest;
mod lease;
mod session;
mod trade;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{
    AgentId, LeaseId, LimitName, Moment,
    v1::{ToAgent, ToLeader},
};

use interest::Interest;
use lease::Lease;
use session::Session;

use crate::pool::Pool;

const BUSY_SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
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

    interests: BTreeMap<LimitName, Interest>,
    limits_by_lease: BTreeMap<LeaseId, LimitName>,
    sampled_at: Moment,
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

#[derive(Default)]
struct Outbox {
    actions: VecDeque<Action>,
}

impl Outbox {
    fn send(&mut self, message: ToLeader) {
        self.actions.push_back(Action::Send(message));
    }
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
            interests: BTreeMap::new(),
            limits_by_lease: BTreeMap::new(),
            sampled_at: now,
            leaving: false,
            give_up_at: None,
            out: Outbox::default(),
        }
    }

    /// Keeps a lease on `limit` for `pool` from now on.
    pub fn add_limit(&mut self, now: Moment, limit: LimitName, pool: Arc<Pool>) {
        self.interests.insert(limit.clone(), Interest::new(now, limit, pool));
    }

    /// Stops admitting, returns permits as calls end, and then closes the leases.
    pub fn shut_down(&mut self, now: Moment) {
        self.leaving = true;
        self.keep_time(now);
        self.interests.values().for_each(|interest| interest.pool.allow(0));
    }

    pub fn handle_disconnected(&mut self, now: Moment, cause: &str) {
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
                interest.demand.sample(elapsed, &interest.pool);
                if let Some(lease) = interest.lease.as_mut().filter(|_| attached) {
                    lease.report(&interest.demand, self.leaving, &interest.pool, &mut self.out);
                }
            }
            if attached {
                interest.act(now, self.leaving, &mut self.out);
            }
        }
        if self.leaving && self.interests.values().all(|interest| interest.pool.in_flight() == 0) {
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
            .map(|interest| interest.next_timeout(self.is_attached(), self.leaving))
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
                let (lease, pool) = self.lease_mut(grant.lease_id)?;
                lease.trade.handle_grant(now, &grant, pool, leaving || lease.closing);
                self.interest_mut(grant.lease_id)?.end_start();
            }
            ToAgent::Saturated(saturated) => {
                let (lease, pool) = self.lease_mut(saturated.lease_id)?;
                lease.trade.handle_saturated(now + Duration::from_millis(saturated.quiet_ms.into()), pool);
                self.interest_mut(saturated.lease_id)?.end_start();
            }
            ToAgent::Advice(advice) => {
                let (lease, pool) = self.lease_mut(advice.lease_id)?;
                lease.trade.handle_advice(now, advice.keep_idle, pool);
            }
            ToAgent::Recall(recall) => {
                let interest =
                    self.interests.get_mut(self.limits_by_lease.get(&LeaseId(recall.lease_id))?)?;
                interest.lease.as_mut()?.trade.handle_recall(&recall, &interest.pool, &mut self.out);
            }
        }
        Some(())
    }

    fn keep_time(&mut self, now: Moment) {
        self.interests.values_mut().for_each(|interest| interest.keep_time(now, self.leaving));
    }

    fn is_attached(&self) -> bool {
        matches!(self.session, Session::Attached { .. })
    }

    fn sample_at(&self) -> Moment {
        let busy = |interest: &Interest| {
            interest.demand.calls > 0.0 || interest.pool.in_flight() > 0 || interest.pool.has_refused()
        };
        self.sampled_at
            + if self.interests.values().any(busy) { BUSY_SAMPLE_INTERVAL } else { IDLE_SAMPLE_INTERVAL }
    }

    fn interest_mut(&mut self, lease_id: u64) -> Option<&mut Interest> {
        self.interests.get_mut(self.limits_by_lease.get(&LeaseId(lease_id))?)
    }

    fn lease_mut(&mut self, lease_id: u64) -> Option<(&mut Lease, &Pool)> {
        let interest = self.interest_mut(lease_id)?;
        Some((interest.lease.as_mut()?, &interest.pool))
    }
}
