//! What the leader remembers of each lease: when it expires (R6), and what it uses of its caller's allowance.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{Capabilities, LeaseId, LimitName, Moment, SlotId, timing::with_clock_margin};

use crate::state::{Lease, Limit, State};

#[derive(Default)]
pub struct Leases {
    by_id: BTreeMap<LeaseId, LeaseState>,
    /// When to look at each lease again. Renewals leave it alone, so an entry may be early.
    expiry_checks: BTreeSet<(Moment, LeaseId)>,
    by_caller: BTreeMap<Arc<str>, Usage>,
}

pub struct LeaseState {
    /// These three are kept here too, since they are needed just after the log has dropped the lease.
    pub limit: LimitName,
    pub pod: Arc<str>,
    pub caller: Arc<str>,
    /// As its agent last stated them, which the log may not have yet.
    pub capabilities: Capabilities,
    /// When the last renewal arrived, or when this leader first knew the lease.
    pub renewed_at: Moment,
    pub outage: OutageUse,
    pub evicted: bool,
    /// Its end has been proposed, so it is never renewed again.
    pub ending: bool,
    /// How many are open, besides slot 0.
    pub slots: usize,
    /// Its agent is shutting down.
    leaving: bool,
    settled_version: u64,
    check_at: Moment,
}

/// What a lease's last renewal said of its pod's `outage_cap`.
#[derive(Clone, Copy, Default)]
pub struct OutageUse {
    pub cap: u32,
    pub calls: u32,
}

/// What one caller has, over all its agents.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// With those that are being opened.
    pub leases: usize,
    /// Beyond the one that each lease has.
    pub slots: usize,
}

impl LeaseState {
    pub fn takes_permits(&self) -> bool {
        !self.ending && !self.evicted && !self.leaving
    }

    /// From then on it can have no calls left, and its spent permits have cooled, unless it is renewed.
    pub fn expires_at(&self, record: &Lease, state: &State) -> Moment {
        let cooling = state.limits.get(&record.limit).map_or(Duration::ZERO, Limit::cooling);
        self.renewed_at + with_clock_margin(record.longest_lifetime + cooling)
    }
}

impl Leases {
    pub fn get(&self, id: LeaseId) -> Option<&LeaseState> {
        self.by_id.get(&id)
    }

    pub(super) fn usage(&self, caller: &str) -> Usage {
        self.by_caller.get(caller).copied().unwrap_or_default()
    }

    /// Starts timing a lease, as if it had just been renewed.
    pub(super) fn add(&mut self, now: Moment, id: LeaseId, record: &Lease, state: &State) {
        let lease = LeaseState {
            limit: record.limit.clone(),
            pod: record.pod.clone(),
            caller: record.caller.clone(),
            capabilities: record.capabilities,
            renewed_at: now,
            outage: OutageUse::default(),
            evicted: record.evicted,
            ending: false,
            slots: 0,
            leaving: false,
            settled_version: 0,
            check_at: Moment::NEVER,
        };
        self.by_id.insert(id, lease);
        self.reserve(&record.caller);
        self.set_slots(id, record.ceilings.keys().filter(|slot| **slot != SlotId::DEFAULT).count());
        self.check_again(id, record, state);
    }

    pub(super) fn remove(&mut self, id: LeaseId) -> Option<LeaseState> {
        self.set_slots(id, 0);
        let lease = self.by_id.remove(&id)?;
        self.expiry_checks.remove(&(lease.check_at, id));
        self.unreserve(&lease.caller);
        Some(lease)
    }

    /// Counts a lease against a caller while it is being opened.
    pub(super) fn reserve(&mut self, caller: &Arc<str>) {
        self.by_caller.entry(caller.clone()).or_default().leases += 1;
    }

    pub(super) fn unreserve(&mut self, caller: &Arc<str>) {
        self.by_caller.entry(caller.clone()).or_default().leases -= 1;
    }

    pub(super) fn set_slots(&mut self, id: LeaseId, slots: usize) {
        let Some(lease) = self.by_id.get_mut(&id) else { return };
        let usage = self.by_caller.entry(lease.caller.clone()).or_default();
        usage.slots = usage.slots + slots - std::mem::replace(&mut lease.slots, slots);
    }

    pub(super) fn renew(&mut self, now: Moment, id: LeaseId, outage: OutageUse) {
        self.by_id.entry(id).and_modify(|lease| (lease.renewed_at, lease.outage) = (now, outage));
    }

    pub(super) fn set_capabilities(&mut self, id: LeaseId, capabilities: Capabilities) {
        self.by_id.entry(id).and_modify(|lease| lease.capabilities = capabilities);
    }

    pub(super) fn set_leaving(&mut self, id: LeaseId, leaving: bool) {
        self.by_id.entry(id).and_modify(|lease| lease.leaving = leaving);
    }

    pub(super) fn set_evicted(&mut self, id: LeaseId) {
        self.by_id.entry(id).and_modify(|lease| lease.evicted = true);
    }

    pub(super) fn set_ending(&mut self, id: LeaseId) {
        self.by_id.entry(id).and_modify(|lease| lease.ending = true);
    }

    /// Says whether that is news, so that one entry is proposed for each version.
    pub(super) fn note_settled(&mut self, id: LeaseId, version: u64) -> bool {
        self.by_id
            .get_mut(&id)
            .is_some_and(|it| std::mem::replace(&mut it.settled_version, version) != version)
    }

    /// Its lifetime, or its limit's window, has been shortened.
    pub(super) fn reschedule(&mut self, id: LeaseId, state: &State) {
        if let (Some(lease), Some(record)) = (self.by_id.get(&id), state.leases.get(id)) {
            self.expiry_checks.remove(&(lease.check_at, id));
            self.check_again(id, record, state);
        }
    }

    /// A lease whose time is up, and whose end must now be proposed.
    pub(super) fn pop_expired(&mut self, now: Moment, state: &State) -> Option<LeaseId> {
        while self.next_timeout() <= now {
            let (_, id) = self.expiry_checks.pop_first()?;
            let (Some(lease), Some(record)) = (self.by_id.get(&id), state.leases.get(id)) else { continue };
            if lease.expires_at(record, state) > now {
                self.check_again(id, record, state);
            } else if !lease.ending {
                return Some(id);
            }
        }
        None
    }

    pub(super) fn next_timeout(&self) -> Moment {
        self.expiry_checks.first().map_or(Moment::NEVER, |(at, _)| *at)
    }

    fn check_again(&mut self, id: LeaseId, record: &Lease, state: &State) {
        let Some(lease) = self.by_id.get_mut(&id) else { return };
        lease.check_at = lease.expires_at(record, state);
        self.expiry_checks.insert((lease.check_at, id));
    }
}
