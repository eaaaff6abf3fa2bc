//! Checks a `SetLimit` request, and turns it into a log entry.

use std::{ops::RangeInclusive, time::Duration};

use fleetcap_proto::{bounds::MAX_CONCURRENT, internal::SetLimit, v1::SetLimitRequest};

use crate::{
    fault::{Fault, parse_name},
    state::{DEFAULT_GRACE_MS, DEFAULT_LEASE_TTL_MS},
};

const LEASE_TTL_SECONDS: RangeInclusive<u64> = 1..=3_600;
const GRACE_SECONDS: RangeInclusive<u64> = 0..=86_400;

pub fn check(request: &SetLimitRequest) -> Result<SetLimit, Fault> {
    parse_name("name", &request.name)?;
    if let Some(cap) = request.max_concurrent.filter(|cap| *cap > MAX_CONCURRENT) {
        return Err(Fault::invalid(
            "max_concurrent",
            format!("{cap} is too large; use 0 to {MAX_CONCURRENT}"),
        ));
    }
    let hold = match request.on_outage.as_deref() {
        None => None,
        Some("stop") => Some(false),
        Some("hold") => Some(true),
        Some(other) => {
            return Err(Fault::invalid(
                "on_outage",
                format!("{} is unknown; use stop or hold", quoted(other)),
            ));
        }
    };
    let given = SetLimit {
        name: request.name.clone(),
        if_version: request.if_version,
        max_concurrent: request.max_concurrent,
        lease_ttl_ms: request.lease_ttl.map(|ttl| millis("lease_ttl", ttl, LEASE_TTL_SECONDS)).transpose()?,
        grace_ms: request.grace.map(|grace| millis("grace", grace, GRACE_SECONDS)).transpose()?,
        hold,
    };

    let mut change = given.clone();
    for field in &request.clear {
        match field.as_str() {
            "lease_ttl" | "leaseTtl" if given.lease_ttl_ms.is_none() => {
                change.lease_ttl_ms = Some(DEFAULT_LEASE_TTL_MS)
            }
            "grace" if given.grace_ms.is_none() => change.grace_ms = Some(DEFAULT_GRACE_MS),
            "on_outage" | "onOutage" if given.hold.is_none() => change.hold = Some(false),
            other => {
                let remedy = "name only lease_ttl, grace or on_outage, and none that the request also sets";
                return Err(Fault::invalid(
                    "clear",
                    format!("{} cannot be cleared; {remedy}", quoted(other)),
                ));
            }
        }
    }
    Ok(change)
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
