//! Applies changes to limits (R8).

use fleetcap_proto::{
    LimitName,
    internal::{DeleteLimit, LimitRecord, MarkEnforced, SetLimit},
};

use super::{Applied, Limit, State};
use crate::fault::{Fault, parse_name};

pub const DEFAULT_LEASE_TTL_MS: u32 = 10_000;
pub const DEFAULT_GRACE_MS: u32 = 5_000;
pub const MAX_LIMITS: usize = 100_000;

impl Limit {
    pub fn is_enforced(&self) -> bool {
        self.record.promised == self.record.max_concurrent && self.record.promised_hold == self.record.hold
    }

    /// How long calls can outlast a renewal under the present settings.
    pub fn term_ms(&self) -> u32 {
        self.record.lease_ttl_ms.saturating_add(self.record.grace_ms)
    }

    fn mark_enforced(&mut self) {
        self.record.promised = self.record.max_concurrent;
        self.record.promised_hold = self.record.hold;
    }
}

impl State {
    pub(super) fn set_limit(&mut self, index: u64, change: SetLimit) -> Result<Applied, Fault> {
        let name = parse_name("name", &change.name)?;
        let old = self.live_limit(&name).ok().map(|limit| limit.record);
        check_version(change.if_version, old.map_or(0, |record| record.version))?;
        if self.limits.len() >= MAX_LIMITS && !self.limits.contains_key(&name) {
            return Err(Fault::Exhausted(format!(
                "a cluster holds at most {MAX_LIMITS} limits; delete some"
            )));
        }
        let Some(max_concurrent) = change.max_concurrent.or(old.map(|record| record.max_concurrent)) else {
            return Err(Fault::invalid("max_concurrent", format!("it is required to create \"{name}\"")));
        };
        let base = old.unwrap_or(LimitRecord {
            lease_ttl_ms: DEFAULT_LEASE_TTL_MS,
            grace_ms: DEFAULT_GRACE_MS,
            ..Default::default()
        });
        let new = LimitRecord {
            max_concurrent,
            lease_ttl_ms: change.lease_ttl_ms.unwrap_or(base.lease_ttl_ms),
            grace_ms: change.grace_ms.unwrap_or(base.grace_ms),
            hold: change.hold.unwrap_or(base.hold),
            ..base
        };
        if old != Some(new) {
            self.replace_settings(&name, index, new);
        }
        Ok(Applied::LimitSet(name))
    }

    pub(super) fn delete_limit(&mut self, index: u64, change: DeleteLimit) -> Result<Applied, Fault> {
        let name = parse_name("name", &change.name)?;
        let old = self.live_limit(&name)?.record;
        check_version(change.if_version, old.version)?;
        self.replace_settings(
            &name,
            index,
            LimitRecord { max_concurrent: 0, hold: false, deleted: true, ..old },
        );
        Ok(Applied::LimitDeleted(name))
    }

    pub(super) fn mark_enforced(&mut self, change: MarkEnforced) -> Result<Applied, Fault> {
        let name = parse_name("name", &change.name)?;
        match self.limits.get_mut(&name) {
            Some(limit) if limit.record.version == change.version => {
                limit.mark_enforced();
                Ok(Applied::Enforced(name))
            }
            _ => Ok(Applied::Nothing),
        }
    }

    /// A limit made over a tombstone inherits its promise and its leases.
    fn replace_settings(&mut self, name: &LimitName, index: u64, settings: LimitRecord) {
        let limit = self.limits.entry(name.clone()).or_default();
        limit.record = LimitRecord {
            version: index,
            promised: limit.record.promised.max(settings.max_concurrent),
            promised_hold: limit.record.promised_hold || settings.hold,
            ..settings
        };
        // Longer terms reach a lease's record with this entry, so before any agent can be told them.
        for id in &limit.leases {
            if let Some(lease) = self.leases.get_mut(id) {
                lease.longest_term_ms = lease.longest_term_ms.max(limit.term_ms());
            }
        }
        self.settle_if_unleased(name.as_str());
    }

    /// With no leases there is nothing to drain.
    pub(super) fn settle_if_unleased(&mut self, name: &str) {
        let Some(limit) = self.limits.get_mut(name).filter(|limit| limit.leases.is_empty()) else { return };
        limit.mark_enforced();
        if limit.record.deleted {
            self.limits.remove(name);
        }
    }
}

fn check_version(expected: Option<u64>, actual: u64) -> Result<(), Fault> {
    match expected {
        Some(expected) if expected != actual => Err(Fault::StaleVersion { expected, actual }),
        _ => Ok(()),
    }
}
