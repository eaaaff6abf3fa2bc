//! Which limits the agent keeps leases on: those that the application has named, and their links.

use std::sync::Arc;

use fleetcap_proto::{
    LimitName, Moment,
    bounds::MAX_LEASES_PER_AGENT,
    v1::{Close, LeaseTerms, ToLeader},
};

use super::{Agent, LimitSession};
use crate::pool::{LeaseStatus, PoolGroup};

impl Agent {
    /// Keeps a lease on a limit that has been named in the agent's groups.
    pub fn add_limit(&mut self, now: Moment, limit: &LimitName) {
        self.use_limit(now, limit);
    }

    /// Ends the lease on a limit that has been released there, once it has no calls and no other limit links to it.
    pub fn remove_limit(&mut self, now: Moment, limit: LimitName) {
        self.maybe_unused.insert(limit);
        self.remove_unused_limits(now);
    }

    /// Call it before the terms can admit a call.
    pub(super) fn follow_links(&mut self, now: Moment, limit: &LimitName, terms: &LeaseTerms) {
        let Some(session) = self.sessions.get_mut(limit).filter(|session| session.linking.is_behind(terms))
        else {
            return;
        };
        let (mut linking, group) = (std::mem::take(&mut session.linking), session.group.clone());
        self.maybe_unused.extend(linking.names(limit).map(LimitName::unchecked));
        linking.follow(terms, &group, |link| self.use_limit(now, &LimitName::unchecked(link)));
        self.sessions.entry(limit.clone()).and_modify(|session| session.linking = linking);
    }

    pub(super) fn remove_unused_limits(&mut self, now: Moment) {
        for limit in std::mem::take(&mut self.maybe_unused) {
            let links_to_it = |(name, session): (_, &LimitSession)| {
                session.linking.names(name).any(|it| it == limit.as_str())
            };
            if self.groups.is_named(&limit) || self.sessions.iter().any(links_to_it) {
                continue;
            }
            // The lease that an `Open` is about to bring would have nobody to close it.
            if self.sessions.get(&limit).is_some_and(|it| it.has_callers() || it.opening.is_some()) {
                self.maybe_unused.insert(limit);
            } else if self.groups.remove(&limit) {
                self.end_session(now, &limit);
            }
        }
    }

    fn use_limit(&mut self, now: Moment, limit: &LimitName) -> Arc<PoolGroup> {
        let group = self.groups.get(limit);
        if self.sessions.contains_key(limit) {
            return group;
        }
        if self.sessions.len() >= MAX_LEASES_PER_AGENT {
            tracing::error!(%limit, "a client uses at most {MAX_LEASES_PER_AGENT} limits, links included; calls are refused");
            group.set_status(LeaseStatus::NoLease, Moment::ZERO);
            return group;
        }
        let mut session = LimitSession::new(now, limit.clone(), group.clone(), self.dialect);
        if self.closing.values().any(|closing| closing == limit) {
            session.open_at(Moment::NEVER);
        }
        self.sessions.insert(limit.clone(), session);
        self.hurry(now);
        group
    }

    /// With no stream, its lease is left to expire.
    fn end_session(&mut self, now: Moment, limit: &LimitName) {
        let Some(mut session) = self.sessions.remove(limit) else { return };
        session.slots.stop_admitting();
        session.group.set_observing(false);
        session.group.set_status(LeaseStatus::NoLease, Moment::ZERO);
        session.group.set_links(None);
        self.maybe_unused.extend(session.linking.names(limit).map(LimitName::unchecked));
        let Some(lease) = session.lease else { return };
        self.limits_by_lease.remove(&lease.id);
        if self.is_attached() {
            self.closing.insert(lease.id, limit.clone());
            self.out.send(ToLeader::Close(Close { lease_id: lease.id.0, spent: session.slots.spent(now) }));
        }
    }
}
