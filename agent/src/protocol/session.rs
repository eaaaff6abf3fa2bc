//! The life of the agent's one stream: dialling, fencing (R4), renewing, and giving up on it.

use std::time::Duration;

use fleetcap_proto::{
    AgentId, Moment,
    v1::{Attach, Hello, Renew, Renewed, ToLeader},
};

use super::{Action, Agent, Interest};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const MIN_DIAL_PATIENCE: Duration = Duration::from_secs(1);
const MAX_DIAL_PATIENCE: Duration = Duration::from_secs(3);
const MAX_RENEW_INTERVAL: Duration = Duration::from_secs(2);
const MIN_RENEW_PATIENCE: Duration = Duration::from_millis(300);
/// Longer than for a renewal, because each retry leaves a lease behind to expire.
const OPEN_PATIENCE: Duration = Duration::from_secs(4);

pub enum Session {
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
        self.session = Session::Attached { renew_at: now, renewal_sent: None };

        let holdings =
            self.interests.values_mut().flat_map(|interest| interest.restart(self.leaving)).collect();
        let (agent_id, pod) = (self.id.0, self.pod.clone());
        self.out.send(ToLeader::Attach(Attach {
            agent_id,
            pod,
            term: self.term,
            epoch: self.epoch,
            holdings,
        }));
    }

    pub(super) fn handle_renewed(&mut self, renewed: Renewed) {
        let Session::Attached { renewal_sent, .. } = &mut self.session else { return };
        let Some(sent_at) = renewal_sent.take() else { return };
        if std::mem::take(&mut self.failures) > 0 {
            tracing::info!(term = self.term, "connected to the control plane");
        }
        self.denied = false;
        let cancel_linger = self.cancel_linger;
        for terms in renewed.leases {
            if let Some(Interest { lease: Some(lease), gate, .. }) = self.interest_mut(terms.lease_id) {
                lease.renew(sent_at, terms, cancel_linger, gate);
            }
        }
        self.renew_by(sent_at + self.renew_interval());
    }

    pub(super) fn renew_by(&mut self, at: Moment) {
        if let Session::Attached { renew_at, .. } = &mut self.session {
            *renew_at = at.min(*renew_at);
        }
    }

    /// Dials, renews or hangs up, if it is time to.
    pub(super) fn tend_session(&mut self, now: Moment) {
        if now < self.session_timeout() {
            return;
        }
        match self.session {
            Session::Down { .. } => {
                // A follower holds a new stream through an election, so patience saves a second dial.
                let backlog = MIN_DIAL_PATIENCE / 8 * self.failures.min(16);
                let patience = self.renew_interval().max(MIN_DIAL_PATIENCE) + backlog;
                self.session = Session::Dialling { give_up_at: now + patience.min(MAX_DIAL_PATIENCE) };
                self.out.actions.push_back(Action::Dial);
            }
            Session::Attached { renew_at, renewal_sent: None } if now >= renew_at => self.renew(now),
            Session::Dialling { .. } | Session::Attached { .. } => self.hang_up(now, "no answer in time"),
        }
    }

    pub(super) fn session_timeout(&self) -> Moment {
        match self.session {
            Session::Down { dial_at } => dial_at,
            Session::Dialling { give_up_at } => give_up_at,
            Session::Attached { renew_at, renewal_sent } => {
                let patience = || self.renew_interval().max(MIN_RENEW_PATIENCE);
                let opens =
                    self.interests.values().filter_map(|interest| Some(interest.opening? + OPEN_PATIENCE));
                opens.fold(renewal_sent.map_or(renew_at, |sent_at| sent_at + patience()), Moment::min)
            }
        }
    }

    /// Abandons the stream for good (R4), with whatever was still to be sent on it.
    pub(super) fn hang_up(&mut self, now: Moment, cause: &str) {
        // The first few failures are an election; after that, say so less and less often.
        if self.failures >= 4 && self.failures.is_power_of_two() {
            tracing::warn!(cause, attempts = self.failures, "cannot reach the control plane; still trying");
        } else {
            tracing::debug!(cause, "lost the stream to the control plane");
        }
        let backoff = (FIRST_BACKOFF * (1 << self.failures.min(8))).min(MAX_BACKOFF);
        self.session = Session::Down { dial_at: now + backoff.mul_f64(self.random.f64()) };
        self.failures = self.failures.saturating_add(1);
        self.interests.values_mut().for_each(|interest| interest.opening = None);
        self.out.actions.clear();
        self.out.actions.push_back(Action::HangUp);
    }

    /// A fifth of the shortest lease leaves time to notice a dead node and to try several others.
    pub(super) fn renew_interval(&self) -> Duration {
        let leases = self.interests.values().filter_map(|interest| interest.lease.as_ref());
        leases.map(|lease| lease.ttl() / 5).fold(MAX_RENEW_INTERVAL, Duration::min)
    }

    fn renew(&mut self, now: Moment) {
        let leases = self.interests.values_mut().filter_map(Interest::renewal).collect();
        self.out.send(ToLeader::Renew(Renew { leases }));
        // Jitter spreads out a fleet that attached all at once.
        let interval = self.renew_interval().mul_f64(1.0 - self.random.f64() / 5.0);
        self.session = Session::Attached { renew_at: now + interval, renewal_sent: Some(now) };
    }

    /// Another cluster knows nothing of this agent's leases, and has its own terms.
    fn start_over(&mut self) {
        tracing::warn!("the control plane is a different cluster; starting over");
        (self.id, self.term, self.epoch) = (AgentId(self.random.u64(..)), 0, 0);
        self.limits_by_lease.clear();
        self.interests.values_mut().for_each(|interest| interest.drop_lease(true));
    }
}
