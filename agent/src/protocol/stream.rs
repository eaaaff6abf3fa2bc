//! The life of the agent's one stream: dialling, fencing (R4), renewing, and giving up on it.

use std::time::Duration;

use fleetcap_proto::{
    AgentId, Capabilities, Dialect, LeaseId, Moment,
    timing::MAX_RENEW_INTERVAL,
    v1::{Attach, Hello, Renew, Renewed, ToLeader},
};

use super::{Action, Agent, Ending, LimitSession};

/// Short, since the first few attempts may only be finding a node that is up.
const FIRST_BACKOFF: Duration = Duration::from_millis(4);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const MIN_DIAL_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_RENEW_TIMEOUT: Duration = Duration::from_millis(300);
/// About what attaching one agent costs the nodes.
const ATTACH_TIME: Duration = Duration::from_micros(160);
/// Longer than for a renewal, because each retry leaves a lease behind to expire.
const OPEN_TIMEOUT: Duration = Duration::from_secs(4);

pub enum StreamState {
    Down { dial_at: Moment },
    Dialling { give_up_at: Moment },
    Attached { renew_at: Moment, renewal_sent: Option<Moment> },
}

impl Agent {
    pub(super) fn handle_hello(&mut self, now: Moment, hello: &Hello) {
        if self.cluster_id.replace(hello.cluster_id).is_some_and(|known| known != hello.cluster_id) {
            self.start_over();
        }
        // R4: a deposed leader may not know that it is, and would grant what its successor also grants.
        if hello.term < self.term {
            return self.hang_up(now, "the node is a deposed leader");
        }
        self.term = hello.term;
        self.epoch += 1;
        self.stream = StreamState::Attached { renew_at: now, renewal_sent: None };
        self.dialect = Dialect::with_claims(hello.takes_claims);

        let sessions = self.sessions.values_mut();
        let holdings = sessions.flat_map(|session| session.restart(self.dialect, self.leaving)).collect();
        let (agent_id, pod) = (self.id.0, self.pod.clone());
        self.out.send(ToLeader::Attach(Attach {
            agent_id,
            pod,
            term: self.term,
            epoch: self.epoch,
            holdings,
            capabilities: Some(Capabilities::OURS.0),
            sends_claims: hello.takes_claims,
            program: self.program.clone(),
        }));
    }

    pub(super) fn handle_renewed(&mut self, now: Moment, renewed: Renewed) {
        let StreamState::Attached { renewal_sent, .. } = &mut self.stream else { return };
        let Some(sent_at) = renewal_sent.take() else { return };
        if std::mem::take(&mut self.failures) > 0 {
            tracing::info!(term = self.term, "connected to the control plane");
        }
        self.denied = false;
        self.fleet_size = renewed.fleet_size;
        let (cancel_linger, mut has_new_window) = (self.cancel_linger, false);
        for terms in renewed.leases {
            if let Some(limit) = self.limits_by_lease.get(&LeaseId(terms.lease_id)).cloned() {
                self.follow_links(now, &limit, &terms);
            }
            if let Some(session) = self.session_mut(terms.lease_id) {
                has_new_window |= session.group.guard.window() != terms.window();
                session.handle_renewed(now, sent_at, terms, cancel_linger);
            }
        }
        // The leader waits a whole window from when it hears that every pod has it.
        self.renew_by(if has_new_window { now } else { sent_at + self.renew_interval() });
    }

    pub(super) fn renew_by(&mut self, at: Moment) {
        if let StreamState::Attached { renew_at, .. } = &mut self.stream {
            *renew_at = at.min(*renew_at);
        }
    }

    /// Dials, renews or hangs up, if it is time to.
    pub(super) fn tend_stream(&mut self, now: Moment) {
        if now < self.stream_timeout() {
            return;
        }
        match self.stream {
            StreamState::Down { .. } => {
                // A follower holds a new stream through an election, so waiting saves a second dial.
                let backlog = MIN_DIAL_TIMEOUT / 8 * self.failures.min(16);
                let timeout = self.renew_interval().max(MIN_DIAL_TIMEOUT) + backlog;
                self.stream = StreamState::Dialling {
                    give_up_at: now + timeout.min(MAX_DIAL_TIMEOUT) + self.fleets_attach_time() / 2,
                };
                self.out.actions.push_back(Action::Dial);
            }
            StreamState::Attached { renew_at, renewal_sent: None } if now >= renew_at => self.renew(now),
            StreamState::Dialling { .. } | StreamState::Attached { .. } => {
                self.hang_up(now, "no answer in time")
            }
        }
    }

    pub(super) fn stream_timeout(&self) -> Moment {
        match self.stream {
            StreamState::Down { dial_at } => dial_at,
            StreamState::Dialling { give_up_at } => give_up_at,
            StreamState::Attached { renew_at, renewal_sent } => {
                // Giving up on a leader that is busy attaching the fleet would only add to its work.
                let busy = || if self.failures > 0 { self.fleets_attach_time() / 2 } else { Duration::ZERO };
                let timeout = || self.renew_interval().max(MIN_RENEW_TIMEOUT) + busy();
                let opens =
                    self.sessions.values().filter_map(|session| Some(session.opening? + OPEN_TIMEOUT));
                opens.fold(renewal_sent.map_or(renew_at, |sent_at| sent_at + timeout()), Moment::min)
            }
        }
    }

    /// A whole fleet loses its streams at once. So the pods with no permits and no callers spread out, and let the
    /// others go first.
    pub(super) fn lose_stream(&mut self, now: Moment, cause: &str) {
        let renew_at = match self.stream {
            StreamState::Attached { renewal_sent: Some(sent_at), .. } => Some(sent_at),
            StreamState::Attached { renew_at, .. } => Some(renew_at),
            StreamState::Down { .. } | StreamState::Dialling { .. } => None,
        };
        let waits_its_turn = self.failures == 0 && !self.sessions.values().any(LimitSession::is_in_use);
        self.hang_up(now, cause);
        if let (StreamState::Down { dial_at }, Some(renew_at), true) =
            (&self.stream, renew_at, waits_its_turn)
        {
            // Renewals are spread evenly, and those that are due first have the least of their leases left.
            let place = renew_at.since(now).div_duration_f64(self.renew_interval());
            let turn = now + self.fleets_attach_time().mul_f64(place.min(1.0));
            self.stream = StreamState::Down { dial_at: turn.max(*dial_at) };
        }
    }

    /// A caller has come, or the pod is leaving, so it waits for its turn no longer.
    pub(super) fn hurry(&mut self, now: Moment) {
        if let (StreamState::Down { dial_at }, 1) = (&mut self.stream, self.failures) {
            *dial_at = (now + FIRST_BACKOFF).min(*dial_at);
        }
    }

    /// Abandons the stream for good (R4), with whatever was still to be sent on it.
    pub(super) fn hang_up(&mut self, now: Moment, cause: &str) {
        // The first few failures are an election; after that, say so less and less often.
        if self.failures >= 8 && self.failures.is_power_of_two() {
            tracing::warn!(cause, attempts = self.failures, "cannot reach the control plane; still trying");
        } else {
            tracing::debug!(cause, "lost the stream to the control plane");
        }
        let backoff = (FIRST_BACKOFF * (1 << self.failures.min(8))).min(MAX_BACKOFF);
        self.stream = StreamState::Down { dial_at: now + backoff.mul_f64(self.random.f64()) };
        self.failures = self.failures.saturating_add(1);
        self.sessions.values_mut().for_each(|session| session.handle_hung_up(self.leaving));
        for limit in std::mem::take(&mut self.closing).into_values() {
            self.sessions.entry(limit).and_modify(|session| session.open_at(now));
        }
        self.out.actions.clear();
        self.out.actions.push_back(Action::HangUp);
    }

    /// A fifth of the shortest lease leaves time to notice a dead node and to try several others.
    pub(super) fn renew_interval(&self) -> Duration {
        let leases = self.sessions.values().filter_map(|session| session.lease.as_ref());
        leases.map(|lease| lease.ttl() / 5).fold(MAX_RENEW_INTERVAL, Duration::min)
    }

    /// It leaves most of the lease for finding a leader.
    fn fleets_attach_time(&self) -> Duration {
        (ATTACH_TIME * self.fleet_size).min(2 * self.renew_interval())
    }

    fn renew(&mut self, now: Moment) {
        let leases = self.sessions.values_mut().filter_map(|session| session.renewal(now)).collect();
        self.out.send(ToLeader::Renew(Renew { leases }));
        // Jitter spreads out a fleet that attached all at once.
        let interval = self.renew_interval().mul_f64(1.0 - self.random.f64() / 5.0);
        self.stream = StreamState::Attached { renew_at: now + interval, renewal_sent: Some(now) };
    }

    /// Another cluster knows nothing of this agent's leases, and has its own terms.
    fn start_over(&mut self) {
        tracing::warn!("the control plane is a different cluster; starting over");
        (self.id, self.term, self.epoch) = (AgentId(self.random.u64(..)), 0, 0);
        self.limits_by_lease.clear();
        self.sessions.values_mut().for_each(|session| session.drop_lease(Ending::OtherCluster));
    }
}
