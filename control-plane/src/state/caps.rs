//! What a limit's settings allow each class and each key.

use fleetcap_proto::internal::LimitRecord;

pub const UNCAPPED: u32 = u32::MAX;

/// Calls that name no class have no cap of their own, and a class that is not defined gets nothing.
pub fn class_cap(limit: &LimitRecord, class: &str) -> u32 {
    match limit.classes.get(class) {
        Some(class) => class.max.unwrap_or(UNCAPPED),
        None if class.is_empty() => UNCAPPED,
        None => 0,
    }
}

pub fn key_cap(limit: &LimitRecord, key: &str) -> u32 {
    limit.key_overrides.get(key).copied().or(limit.per_key_max).unwrap_or(UNCAPPED)
}

pub fn total_reserved(limit: &LimitRecord) -> u64 {
    limit.classes.values().map(|class| u64::from(class.reserved)).sum()
}

/// Whether some class or key may have less under `new` than under `old`.
pub fn tightens_a_part(old: &LimitRecord, new: &LimitRecord) -> bool {
    let mut keys = old.key_overrides.keys().chain(new.key_overrides.keys());
    old.classes.keys().any(|class| class_cap(new, class) < class_cap(old, class))
        || new.per_key_max.unwrap_or(UNCAPPED) < old.per_key_max.unwrap_or(UNCAPPED)
        || keys.any(|key| key_cap(new, key) < key_cap(old, key))
}
