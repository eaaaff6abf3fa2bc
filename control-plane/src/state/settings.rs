//! A limit's settings as sets of fields, which can be laid over one another.

use fleetcap_proto::internal::{Classes, KeyCap, KeyOverrides, LimitRecord, SetLimit};

pub const DEFAULT_LEASE_TTL_MS: u32 = 10_000;
pub const DEFAULT_GRACE_MS: u32 = 5_000;

macro_rules! for_each_field {
    (|$one:ident, $other:ident| $combined:expr) => {
        for_each_field!(
            $one, $other, $combined;
            max_concurrent, lease_ttl_ms, grace_ms, hold, observe, classes, per_key_max, key_overrides
        )
    };
    ($one:ident, $other:ident, $combined:expr; $($field:ident),*) => {
        SetLimit {
            $($field: {
                let ($one, $other) = (&$one.$field, &$other.$field);
                $combined.cloned()
            },)*
            ..Default::default()
        }
    };
}

/// `top`'s fields, and `base`'s where it has none.
pub fn overlay(base: &SetLimit, top: &SetLimit) -> SetLimit {
    for_each_field!(|base, top| top.as_ref().or(base.as_ref()))
}

/// Those of `settings` that `mask` has a value for.
pub fn only(settings: &SetLimit, mask: &SetLimit) -> SetLimit {
    for_each_field!(|settings, mask| settings.as_ref().filter(|_| mask.is_some()))
}

pub fn except(settings: &SetLimit, mask: &SetLimit) -> SetLimit {
    for_each_field!(|settings, mask| settings.as_ref().filter(|_| mask.is_none()))
}

/// Every field, as it is in force.
pub fn of(record: &LimitRecord) -> SetLimit {
    SetLimit {
        max_concurrent: Some(record.max_concurrent),
        lease_ttl_ms: Some(record.lease_ttl_ms),
        grace_ms: Some(record.grace_ms),
        hold: Some(record.hold),
        observe: Some(record.observe),
        classes: Some(Classes { by_name: record.classes.clone() }),
        per_key_max: Some(KeyCap { max: record.per_key_max }),
        key_overrides: Some(KeyOverrides { by_key: record.key_overrides.clone() }),
        ..Default::default()
    }
}

pub fn default_record() -> LimitRecord {
    LimitRecord { lease_ttl_ms: DEFAULT_LEASE_TTL_MS, grace_ms: DEFAULT_GRACE_MS, ..Default::default() }
}

/// `base` with the fields that `change` has.
pub fn changed(base: LimitRecord, change: SetLimit) -> LimitRecord {
    LimitRecord {
        max_concurrent: change.max_concurrent.unwrap_or(base.max_concurrent),
        lease_ttl_ms: change.lease_ttl_ms.unwrap_or(base.lease_ttl_ms),
        grace_ms: change.grace_ms.unwrap_or(base.grace_ms),
        hold: change.hold.unwrap_or(base.hold),
        observe: change.observe.unwrap_or(base.observe),
        classes: change.classes.map_or(base.classes, |classes| classes.by_name),
        per_key_max: change.per_key_max.map_or(base.per_key_max, |cap| cap.max),
        key_overrides: change.key_overrides.map_or(base.key_overrides, |overrides| overrides.by_key),
        ..base
    }
}

/// The fields that a temporary change has displaced. None, if there is no such change.
pub fn displaced(record: &LimitRecord) -> SetLimit {
    record.temporary.as_ref().and_then(|temporary| temporary.lasting.clone()).unwrap_or_default()
}

/// The limit as it will be when any temporary change has ended.
pub fn reverted(record: &LimitRecord) -> LimitRecord {
    LimitRecord { temporary: None, ..changed(record.clone(), displaced(record)) }
}
