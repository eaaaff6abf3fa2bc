//! Applies changes to limits (R8).

use fleetcap_proto::{
    LimitName,
    internal::{Author, DeleteLimit, LimitRecord, MarkEnforced, RevertLimit, Revision, SetLimit, Temporary},
};
use prost::Message;

use super::{Applied, Limit, State, caps, history::revision, settings};
use crate::fault::{Fault, parse_name};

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
    pub(super) fn set_limit(
        &mut self,
        index: u64,
        author: &Author,
        change: SetLimit,
    ) -> Result<Applied, Fault> {
        let name = parse_name("name", &change.name)?;
        let old = self.live_record(&name);
        check_version(change.if_version, old.map_or(0, |record| record.version))?;
        if old.is_none() && change.revert_after_ms.is_some() {
            return Err(Fault::UnknownLimit(name));
        }
        if old.is_none() && change.max_concurrent.is_none() {
            return Err(Fault::invalid("max_concurrent", format!("it is required to create \"{name}\"")));
        }
        let base = old.cloned().unwrap_or_else(settings::default_record);
        let (defines_classes, temporary) =
            (change.classes.is_some(), temporary_after(&base, &change, author));
        let new = LimitRecord { temporary, ..settings::changed(base, change) };
        // A lowering on its own always succeeds, and scales the reservations down.
        if defines_classes {
            check_reservations(&new)?;
        }
        self.check_room([(&name, &new)])?;
        if old != Some(&new) {
            self.put_on_record(author, revision(&name, old, Some(&new)));
            self.replace_settings(&name, index, new);
        }
        Ok(Applied::LimitSet(name))
    }

    pub(super) fn delete_limit(
        &mut self,
        index: u64,
        author: &Author,
        change: DeleteLimit,
    ) -> Result<Applied, Fault> {
        let name = parse_name("name", &change.name)?;
        let old = &self.live_limit(&name)?.record;
        check_version(change.if_version, old.version)?;
        self.put_on_record(author, revision(&name, Some(old), None));
        self.replace_or_delete(&name, index, None);
        Ok(Applied::LimitDeleted(name))
    }

    /// The limits whose temporary change is over by then, with their versions.
    pub fn due_to_revert(&self, unix_ms: u64) -> impl Iterator<Item = (LimitName, u64)> {
        let due = self.temporaries.iter().take_while(move |(until, _)| *until <= unix_ms);
        due.map(|(_, name)| (name.clone(), self.limits[name].record.version))
    }

    pub(super) fn revert_limit(
        &mut self,
        index: u64,
        author: &Author,
        change: RevertLimit,
    ) -> Result<Applied, Fault> {
        let name = parse_name("name", &change.name)?;
        let old = &self.live_limit(&name)?.record;
        check_version(Some(change.version), old.version)?;
        let new = settings::reverted(old);
        self.put_on_record(
            author,
            Revision { action: "reverted".into(), ..revision(&name, Some(old), Some(&new)) },
        );
        self.replace_settings(&name, index, new);
        Ok(Applied::LimitSet(name))
    }

    pub(super) fn end_restore_wait(&mut self) -> Applied {
        self.restore_wait_ms = None;
        for name in self.limits.keys().cloned().collect::<Vec<_>>() {
            self.settle_if_unleased(name.as_str());
        }
        Applied::RestoreWaitEnded
    }

    pub(super) fn live_record(&self, name: &LimitName) -> Option<&LimitRecord> {
        self.live_limit(name).ok().map(|limit| &limit.record)
    }

    pub(super) fn check_room<'a>(
        &self,
        changes: impl IntoIterator<Item = (&'a LimitName, &'a LimitRecord)>,
    ) -> Result<(), Fault> {
        let (mut count, mut bytes) = (self.limits.len(), self.settings_bytes);
        for (name, new) in changes {
            let old = self.limits.get(name);
            count += usize::from(old.is_none());
            bytes = bytes + parts_bytes(new) - old.map_or(0, |limit| parts_bytes(&limit.record));
        }
        if count > MAX_LIMITS {
            return Err(Fault::Exhausted(format!(
                "a cluster holds at most {MAX_LIMITS} limits; delete some"
            )));
        }
        if bytes > MAX_SETTINGS_BYTES.max(self.settings_bytes) {
            let most = MAX_SETTINGS_BYTES >> 20;
            return Err(Fault::Exhausted(format!(
                "a cluster holds at most {most} MiB of classes and key_overrides"
            )));
        }
        Ok(())
    }

    pub(super) fn replace_or_delete(&mut self, name: &LimitName, index: u64, settings: Option<LimitRecord>) {
        let tombstone = || {
            let old = self.limits[name].record.clone();
            LimitRecord {
                max_concurrent: 0,
                hold: false,
                observe: false,
                deleted: true,
                temporary: None,
                ..old
            }
        };
        self.replace_settings(name, index, settings.unwrap_or_else(tombstone));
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
        revert_key(name, &limit.record).map(|key| self.temporaries.remove(&key));
        self.temporaries.extend(revert_key(name, &settings));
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

    /// With no leases there is nothing to drain, unless they are those of the cluster that a backup came from.
    pub(super) fn settle_if_unleased(&mut self, name: &str) {
        if self.restore_wait_ms.is_some() {
            return;
        }
        let Some(limit) = self.limits.get_mut(name).filter(|limit| limit.leases.is_empty()) else { return };
        limit.mark_enforced();
        if limit.record.deleted {
            self.settings_bytes -= parts_bytes(&limit.record);
            self.limits.remove(name);
        }
    }
}

/// Another temporary change moves the end, but not what is gone back to. A lasting one settles the fields it sets.
fn temporary_after(old: &LimitRecord, change: &SetLimit, author: &Author) -> Option<Temporary> {
    let displaced = settings::displaced(old);
    let (lasting, until_unix_ms) = match change.revert_after_ms {
        Some(after) => (
            settings::overlay(&settings::only(&settings::of(old), change), &displaced),
            author.unix_ms.saturating_add(after),
        ),
        None => (settings::except(&displaced, change), old.temporary.as_ref()?.until_unix_ms),
    };
    (lasting != SetLimit::default()).then_some(Temporary { lasting: Some(lasting), until_unix_ms })
}

pub(super) fn revert_key(name: &LimitName, record: &LimitRecord) -> Option<(u64, LimitName)> {
    Some((record.temporary.as_ref()?.until_unix_ms, name.clone()))
}

pub(super) fn check_reservations(record: &LimitRecord) -> Result<(), Fault> {
    let (reserved, cap) = (caps::total_reserved(record), record.max_concurrent);
    if reserved > cap.into() {
        let problem = format!("they reserve {reserved} permits, and max_concurrent is {cap}; reserve fewer");
        return Err(Fault::invalid("classes", problem));
    }
    Ok(())
}

pub(super) fn parts_bytes(record: &LimitRecord) -> usize {
    let classes = record.classes.iter().map(|(name, class)| name.len() + class.encoded_len());
    let parts =
        classes.chain(record.key_overrides.keys().map(String::len)).map(|bytes| bytes + ENTRY_OVERHEAD);
    parts.chain(record.temporary.as_ref().map(Message::encoded_len)).sum()
}

fn check_version(expected: Option<u64>, actual: u64) -> Result<(), Fault> {
    match expected {
        Some(expected) if expected != actual => Err(Fault::StaleVersion { expected, actual }),
        _ => Ok(()),
    }
}
