//! Applies changes to limits (R8).

use fleetcap_proto::{
    LimitName,
    internal::{DeleteLimit, LimitRecord, MarkEnforced, SetLimit},
};
use prost::Message;

use super::{Applied, Limit, State, caps};
use crate::fault::{Fault, parse_name};

pub const DEFAULT_LEASE_TTL_MS: u32 = 10_000;
pub const DEFAULT_GRACE_MS: u32 = 5_000;
pub const MAX_LIMITS: usize = 100_000;
/// Keeps a snapshot within what a node will take, however many limits have long lists of keys.
const MAX_SETTINGS_BYTES: usize = 64 << 20;
/// The most that an entry of a map takes beyond its name, when encoded.
const ENTRY_OVERHEAD: usize = 10;

impl Limit {
    /// Whether no pod can be acting on looser settings than the present ones.
    pub fn is_obeyed(&self) -> bool {
        let record = &self.record;
        (record.promised, record.promised_hold, record.promised_observe, record.promised_looser_parts)
            == (record.max_concurrent, record.hold, record.observe, false)
    }

    /// Counts show that a cap is obeyed. Only a pod can say that it has stopped holding or observing.
    pub fn awaits_acknowledgements(&self) -> bool {
        let record = &self.record;
        (record.promised_hold && !record.hold) || (record.promised_observe && !record.observe)
    }

    /// How long calls can outlast a renewal under the present settings.
    pub fn term_ms(&self) -> u32 {
        self.record.lease_ttl_ms.saturating_add(self.record.grace_ms)
    }

    fn mark_enforced(&mut self) {
        self.record.promised = self.record.max_concurrent;
        self.record.promised_hold = self.record.hold;
        self.record.promised_observe = self.record.observe;
        self.record.promised_looser_parts = false;
    }
}

impl State {
    pub(super) fn set_limit(&mut self, index: u64, change: SetLimit) -> Result<Applied, Fault> {
        let name = parse_name("name", &change.name)?;
        let old = self.live_limit(&name).ok().map(|limit| &limit.record);
        check_version(change.if_version, old.map_or(0, |record| record.version))?;
        if self.limits.len() >= MAX_LIMITS && !self.limits.contains_key(&name) {
            return Err(Fault::Exhausted(format!(
                "a cluster holds at most {MAX_LIMITS} limits; delete some"
            )));
        }
        let Some(max_concurrent) = change.max_concurrent.or(old.map(|record| record.max_concurrent)) else {
            return Err(Fault::invalid("max_concurrent", format!("it is required to create \"{name}\"")));
        };
        let base = old.cloned().unwrap_or(LimitRecord {
            lease_ttl_ms: DEFAULT_LEASE_TTL_MS,
            grace_ms: DEFAULT_GRACE_MS,
            ..Default::default()
        });
        let defines_classes = change.classes.is_some();
        let new = LimitRecord {
            max_concurrent,
            lease_ttl_ms: change.lease_ttl_ms.unwrap_or(base.lease_ttl_ms),
            grace_ms: change.grace_ms.unwrap_or(base.grace_ms),
            hold: change.hold.unwrap_or(base.hold),
            observe: change.observe.unwrap_or(base.observe),
            classes: change.classes.map_or(base.classes, |classes| classes.by_name),
            per_key_max: change.per_key_max.map_or(base.per_key_max, |cap| cap.max),
            key_overrides: change.key_overrides.map_or(base.key_overrides, |overrides| overrides.by_key),
            ..base
        };
        // A lowering on its own always succeeds, and scales the reservations down.
        let reserved = caps::total_reserved(&new);
        if defines_classes && reserved > max_concurrent.into() {
            let problem = format!(
                "they reserve {reserved} permits, and max_concurrent is {max_concurrent}; reserve fewer"
            );
            return Err(Fault::invalid("classes", problem));
        }
        let growth = parts_bytes(&new).saturating_sub(old.map_or(0, parts_bytes));
        if self.settings_bytes + growth > MAX_SETTINGS_BYTES {
            let most = MAX_SETTINGS_BYTES >> 20;
            return Err(Fault::Exhausted(format!(
                "a cluster holds at most {most} MiB of classes and key_overrides"
            )));
        }
        if old != Some(&new) {
            self.replace_settings(&name, index, new);
        }
        Ok(Applied::LimitSet(name))
    }

    pub(super) fn delete_limit(&mut self, index: u64, change: DeleteLimit) -> Result<Applied, Fault> {
        let name = parse_name("name", &change.name)?;
        let old = self.live_limit(&name)?.record.clone();
        check_version(change.if_version, old.version)?;
        self.replace_settings(
            &name,
            index,
            LimitRecord { max_concurrent: 0, hold: false, observe: false, deleted: true, ..old },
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
        self.settings_bytes = self.settings_bytes + parts_bytes(&settings) - parts_bytes(&limit.record);
        limit.record = LimitRecord {
            version: index,
            promised: limit.record.promised.max(settings.max_concurrent),
            promised_hold: limit.record.promised_hold || settings.hold,
            promised_observe: limit.record.promised_observe || settings.observe,
            promised_looser_parts: limit.record.promised_looser_parts
                || caps::tightens_a_part(&limit.record, &settings),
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
            self.settings_bytes -= parts_bytes(&limit.record);
            self.limits.remove(name);
        }
    }
}

pub(super) fn parts_bytes(record: &LimitRecord) -> usize {
    let classes = record.classes.iter().map(|(name, class)| name.len() + class.encoded_len());
    classes.chain(record.key_overrides.keys().map(String::len)).map(|bytes| bytes + ENTRY_OVERHEAD).sum()
}

fn check_version(expected: Option<u64>, actual: u64) -> Result<(), Fault> {
    match expected {
        Some(expected) if expected != actual => Err(Fault::StaleVersion { expected, actual }),
        _ => Ok(()),
    }
}
