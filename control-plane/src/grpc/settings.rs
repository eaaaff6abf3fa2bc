//! Checks a `SetLimit` request, and turns it into a log entry.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use fleetcap_proto::{
    bounds::{MAX_CLASSES, MAX_CONCURRENT, MAX_KEY_BYTES},
    internal::{ClassRecord, Classes, KeyCap, KeyOverrides, SetLimit},
    v1::{Class, SetLimitRequest},
};
use prost::Message;

use crate::{
    fault::{Fault, parse_name},
    state::{DEFAULT_GRACE_MS, DEFAULT_LEASE_TTL_MS, MAX_LIMITS},
};

const LEASE_TTL_SECONDS: RangeInclusive<u64> = 1..=3_600;
const GRACE_SECONDS: RangeInclusive<u64> = 0..=86_400;
const REVERT_SECONDS: RangeInclusive<u64> = 1..=30 * 86_400;
const COUNTS: RangeInclusive<u32> = 0..=MAX_CONCURRENT;
const SHARES: RangeInclusive<u32> = 1..=1_000;
/// With the other settings, that still fits one log entry.
const MAX_OVERRIDES_BYTES: usize = 24 * 1024;

/// The limits of an `ApplyLimits`.
pub fn check_all(requests: &[SetLimitRequest]) -> Result<Vec<SetLimit>, Fault> {
    if requests.len() > MAX_LIMITS {
        return Err(Fault::invalid(
            "limits",
            format!("there are {}; use at most {MAX_LIMITS}", requests.len()),
        ));
    }
    let check_one = |request: &SetLimitRequest| {
        let misplaced = [
            ("clear", !request.clear.is_empty()),
            ("if_version", request.if_version.is_some()),
            ("revert_after", request.revert_after.is_some()),
        ];
        match misplaced.iter().find(|(_, given)| *given) {
            Some((field, _)) => Err(Fault::invalid(field, "it is only for SetLimit")),
            None => check(request),
        }
    };
    requests
        .iter()
        .enumerate()
        .map(|(index, request)| check_one(request).map_err(|fault| fault.in_entry(index)))
        .collect()
}

pub fn check(request: &SetLimitRequest) -> Result<SetLimit, Fault> {
    parse_name("name", &request.name)?;
    let given = SetLimit {
        name: request.name.clone(),
        if_version: request.if_version,
        revert_after_ms: request
            .revert_after
            .map(|time| millis("revert_after", time, REVERT_SECONDS).map(u64::from))
            .transpose()?,
        max_concurrent: within("max_concurrent", request.max_concurrent, COUNTS)?,
        lease_ttl_ms: request.lease_ttl.map(|ttl| millis("lease_ttl", ttl, LEASE_TTL_SECONDS)).transpose()?,
        grace_ms: request.grace.map(|grace| millis("grace", grace, GRACE_SECONDS)).transpose()?,
        hold: either("on_outage", request.on_outage.as_deref(), ["stop", "hold"])?,
        observe: either("mode", request.mode.as_deref(), ["enforce", "observe"])?,
        classes: (!request.classes.is_empty()).then(|| classes(&request.classes)).transpose()?,
        per_key_max: within("per_key_max", request.per_key_max, COUNTS)?.map(|max| KeyCap { max: Some(max) }),
        key_overrides: (!request.key_overrides.is_empty())
            .then(|| overrides(&request.key_overrides))
            .transpose()?,
    };

    let mut change = given.clone();
    for field in &request.clear {
        match field.as_str() {
            "lease_ttl" | "leaseTtl" if given.lease_ttl_ms.is_none() => {
                change.lease_ttl_ms = Some(DEFAULT_LEASE_TTL_MS)
            }
            "grace" if given.grace_ms.is_none() => change.grace_ms = Some(DEFAULT_GRACE_MS),
            "on_outage" | "onOutage" if given.hold.is_none() => change.hold = Some(false),
            "mode" if given.observe.is_none() => change.observe = Some(false),
            "classes" if given.classes.is_none() => change.classes = Some(Classes::default()),
            "per_key_max" | "perKeyMax" if given.per_key_max.is_none() => {
                change.per_key_max = Some(KeyCap::default())
            }
            "key_overrides" | "keyOverrides" if given.key_overrides.is_none() => {
                change.key_overrides = Some(KeyOverrides::default())
            }
            other => {
                let remedy = "name only lease_ttl, grace, on_outage, mode, classes, per_key_max or key_overrides, \
                              and none that the request also sets";
                return Err(Fault::invalid(
                    "clear",
                    format!("{} cannot be cleared; {remedy}", quoted(other)),
                ));
            }
        }
    }
    Ok(change)
}

fn classes(given: &[Class]) -> Result<Classes, Fault> {
    if given.len() > MAX_CLASSES {
        return Err(Fault::invalid(
            "classes",
            format!("there are {}; use at most {MAX_CLASSES}", given.len()),
        ));
    }
    let mut by_name = BTreeMap::new();
    for class in given {
        let name = parse_name("classes.name", &class.name)?;
        let field = |field: &str| format!("classes.{name}.{field}");
        let max = within(&field("max"), class.max, COUNTS)?;
        let reserved =
            within(&field("reserved"), class.reserved, 0..=max.unwrap_or(MAX_CONCURRENT))?.unwrap_or(0);
        let lendable = within(&field("lendable"), class.lendable, 0..=reserved)?.unwrap_or(0);
        let share = within(&field("share"), class.share, SHARES)?.unwrap_or(1);
        if by_name.insert(class.name.clone(), ClassRecord { reserved, lendable, max, share }).is_some() {
            return Err(Fault::invalid("classes", format!("\"{name}\" appears twice")));
        }
    }
    Ok(Classes { by_name })
}

fn overrides(given: &BTreeMap<String, u32>) -> Result<KeyOverrides, Fault> {
    for (key, max) in given {
        let field = format!("key_overrides.{}", quoted(key));
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            return Err(Fault::invalid(&field, format!("a key is 1 to {MAX_KEY_BYTES} bytes long")));
        }
        within(&field, Some(*max), COUNTS)?;
    }
    let overrides = KeyOverrides { by_key: given.clone() };
    match overrides.encoded_len() {
        ..=MAX_OVERRIDES_BYTES => Ok(overrides),
        bytes => Err(Fault::invalid(
            "key_overrides",
            format!("they take {bytes} bytes; use at most {MAX_OVERRIDES_BYTES}"),
        )),
    }
}

fn within(field: &str, given: Option<u32>, range: RangeInclusive<u32>) -> Result<Option<u32>, Fault> {
    let Some(value) = given.filter(|value| !range.contains(value)) else { return Ok(given) };
    let problem = if value > *range.end() { "too large" } else { "too small" };
    Err(Fault::invalid(field, format!("{value} is {problem}; use {} to {}", range.start(), range.end())))
}

/// Whether it is the second of two words.
fn either(field: &str, given: Option<&str>, [first, second]: [&str; 2]) -> Result<Option<bool>, Fault> {
    match given {
        Some(other) if other != first && other != second => {
            Err(Fault::invalid(field, format!("{} is unknown; use {first} or {second}", quoted(other))))
        }
        _ => Ok(given.map(|word| word == second)),
    }
}

fn millis(field: &str, given: prost_types::Duration, seconds: RangeInclusive<u64>) -> Result<u32, Fault> {
    let range = Duration::from_secs(*seconds.start())..=Duration::from_secs(*seconds.end());
    let whole = u64::try_from(given.seconds).ok().zip(u32::try_from(given.nanos).ok());
    match whole.map(|(seconds, nanos)| {
        Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanos.into()))
    }) {
        Some(duration) if range.contains(&duration) && given.nanos % 1_000_000 == 0 => {
            Ok(duration.as_millis() as u32)
        }
        _ => {
            let (given, least, most) =
                (given.seconds as f64 + f64::from(given.nanos) / 1e9, range.start(), range.end());
            Err(Fault::invalid(
                field,
                format!("{given}s is not allowed; use {least:?} to {most:?}, in whole milliseconds"),
            ))
        }
    }
}

/// A status travels in a header, which has little room.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}
