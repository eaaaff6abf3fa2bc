//! Converts settings to and from the public API's messages, and checks what comes in.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    ops::RangeInclusive,
    str::FromStr,
    time::Duration,
};

use fleetcap_proto::{
    LimitName, Rate,
    bounds::{LONGEST_WINDOW, MAX_CLASSES, MAX_CONCURRENT, MAX_KEY_BYTES, MAX_LINKS, MAX_RATE},
    internal::KeyOverrides,
    v1::{self, SetLimitRequest},
    words::{Counts, Fairness, Mode, OnOutage, OnPushback, PushbackScope},
};
use prost::Message;

use super::{Class, Difference, Limit, MAX_LIMITS, Patch, Record, Revision, SetLimit, Settings};
use crate::fault::{Fault, parse_name};

const LEASE_TTL_SECONDS: RangeInclusive<u64> = 1..=3_600;
const GRACE_SECONDS: RangeInclusive<u64> = 0..=86_400;
const PAUSE_SECONDS: RangeInclusive<u64> = 1..=86_400;
const MARGIN_SECONDS: RangeInclusive<u64> = 0..=LONGEST_WINDOW.as_secs();
const REVERT_SECONDS: RangeInclusive<u64> = 1..=30 * 86_400;
const SHARES: RangeInclusive<u32> = 1..=1_000;
/// With the other settings, that still fits one log entry.
const MAX_OVERRIDES_BYTES: usize = 24 * 1024;

/// The limits of an `ApplyLimits`.
pub fn check_all(requests: &[SetLimitRequest]) -> Result<Vec<(LimitName, Patch)>, Fault> {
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
            None => check(request).map(|change| (change.name, change.patch)),
        }
    };
    requests
        .iter()
        .enumerate()
        .map(|(index, request)| check_one(request).map_err(|fault| fault.in_entry(index)))
        .collect()
}

pub fn check(request: &SetLimitRequest) -> Result<SetLimit, Fault> {
    let SetLimitRequest {
        name,
        max_concurrent,
        max_rate,
        rate_margin,
        lease_ttl,
        grace,
        on_outage,
        mode,
        classes,
        per_key_max,
        key_overrides,
        fairness,
        on_pushback,
        pushback_scope,
        max_pause,
        min_concurrent,
        counts,
        also,
        clear,
        if_version,
        revert_after,
    } = request;
    let name = parse_name("name", name)?;
    let revert_after = check_time("revert_after", *revert_after, REVERT_SECONDS)?;
    if max_concurrent.is_some() && max_rate.is_some() {
        return Err(Fault::invalid(
            "max_rate",
            "a limit has this or max_concurrent, and not both; make two limits",
        ));
    }
    // A request that names neither cap may be for a rate. The limit's kind is checked when the change is applied.
    let most = if max_concurrent.is_some() { MAX_CONCURRENT } else { MAX_RATE };
    let given = Patch {
        max_concurrent: within("max_concurrent", *max_concurrent, 0..=MAX_CONCURRENT)?,
        max_rate: max_rate.as_deref().map(check_rate).transpose()?.map(Some),
        rate_margin: check_time("rate_margin", *rate_margin, MARGIN_SECONDS)?.map(Some),
        lease_ttl: check_time("lease_ttl", *lease_ttl, LEASE_TTL_SECONDS)?,
        grace: check_time("grace", *grace, GRACE_SECONDS)?,
        on_outage: one_of("on_outage", on_outage.as_deref(), [OnOutage::Stop, OnOutage::Hold])?,
        mode: one_of("mode", mode.as_deref(), [Mode::Enforce, Mode::Observe])?,
        classes: (!classes.is_empty()).then(|| check_classes(classes, most)).transpose()?,
        per_key_max: within("per_key_max", *per_key_max, 0..=most)?.map(Some),
        key_overrides: (!key_overrides.is_empty())
            .then(|| check_overrides(key_overrides, most))
            .transpose()?,
        fairness: one_of("fairness", fairness.as_deref(), [Fairness::Pods, Fairness::Callers])?,
        on_pushback: one_of(
            "on_pushback",
            on_pushback.as_deref(),
            [OnPushback::Ignore, OnPushback::Pause, OnPushback::Adapt],
        )?,
        pushback_scope: one_of(
            "pushback_scope",
            pushback_scope.as_deref(),
            [PushbackScope::Limit, PushbackScope::Key],
        )?,
        max_pause: check_time("max_pause", *max_pause, PAUSE_SECONDS)?,
        min_concurrent: within("min_concurrent", *min_concurrent, 1..=most)?,
        counts: one_of("counts", counts.as_deref(), [Counts::Calls, Counts::Cost])?,
        also: (!also.is_empty()).then(|| check_links(also)).transpose()?,
    };
    let mut patch = given.clone();
    for field in clear {
        let Some(default) = default_of(field).filter(|it| it.clone().except(&given) == *it) else {
            let remedy = "name only lease_ttl, grace, on_outage, mode, classes, per_key_max, key_overrides, \
                          fairness, on_pushback, pushback_scope, max_pause, min_concurrent, rate_margin or also, \
                          and none that the request also sets";
            return Err(Fault::invalid("clear", format!("{} cannot be cleared; {remedy}", quoted(field))));
        };
        patch = patch.or(default);
    }
    Ok(SetLimit { name, patch, if_version: *if_version, revert_after })
}

/// What any node knows of a limit.
pub fn show_limit(name: &LimitName, limit: &Limit) -> v1::Limit {
    let temporary = limit.definition.temporary.as_ref();
    v1::Limit {
        version: limit.version,
        rate_in_force: limit.in_force().max_rate.map(|rate| rate.to_string()).unwrap_or_default(),
        reverts_at: temporary.and_then(|temporary| timestamp(temporary.until_unix_ms)),
        reverts_to: temporary.map(|_| show_settings(name, limit.definition.lasting()).into_settings()),
        ..show_settings(name, limit.settings().clone())
    }
}

pub fn show_revision(Revision { limit, action, differences }: Revision) -> v1::LimitChange {
    let fields = differences.into_iter().map(|Difference { field, before, after }| v1::FieldChange {
        field,
        before,
        after,
    });
    v1::LimitChange {
        limit: limit.to_string(),
        action: action.to_string(),
        fields: fields.collect(),
        caller: String::new(),
        time: None,
    }
}

pub fn show_record(Record { sequence: _, author, revision }: Record) -> v1::LimitChange {
    let caller = if author.caller.is_empty() { "anonymous".into() } else { author.caller };
    v1::LimitChange { caller, time: timestamp(author.unix_ms), ..show_revision(revision) }
}

pub fn timestamp(unix_ms: u64) -> Option<prost_types::Timestamp> {
    std::time::UNIX_EPOCH.checked_add(Duration::from_millis(unix_ms)).map(Into::into)
}

fn show_settings(name: &LimitName, settings: Settings) -> v1::Limit {
    let Settings {
        max_concurrent,
        max_rate,
        rate_margin,
        lease_ttl,
        grace,
        on_outage,
        mode,
        classes,
        per_key_max,
        key_overrides,
        fairness,
        on_pushback,
        pushback_scope,
        max_pause,
        min_concurrent,
        counts,
        also,
    } = settings;
    let class = |(name, Class { reserved, lendable, max, share })| v1::Class {
        name,
        reserved: Some(reserved),
        lendable: Some(lendable),
        max,
        share: Some(share),
    };
    v1::Limit {
        name: name.to_string(),
        max_concurrent: max_rate.is_none().then_some(max_concurrent),
        max_rate: max_rate.map(|rate| rate.to_string()),
        rate_margin: rate_margin.and_then(|margin| margin.try_into().ok()),
        lease_ttl: lease_ttl.try_into().ok(),
        grace: grace.try_into().ok(),
        on_outage: on_outage.to_string(),
        mode: mode.to_string(),
        classes: classes.into_iter().map(class).collect(),
        per_key_max,
        key_overrides,
        fairness: fairness.to_string(),
        on_pushback: on_pushback.to_string(),
        pushback_scope: pushback_scope.to_string(),
        max_pause: max_pause.try_into().ok(),
        min_concurrent: Some(min_concurrent),
        counts: counts.to_string(),
        also: also.iter().map(LimitName::to_string).collect(),
        ..Default::default()
    }
}

/// A patch that resets one field.
fn default_of(field: &str) -> Option<Patch> {
    let Patch {
        max_concurrent: _,
        max_rate: _,
        rate_margin,
        lease_ttl,
        grace,
        on_outage,
        mode,
        classes,
        per_key_max,
        key_overrides,
        fairness,
        on_pushback,
        pushback_scope,
        max_pause,
        min_concurrent,
        counts: _,
        also,
    } = Settings::default().into();
    let none = Patch::default();
    Some(match field {
        "lease_ttl" | "leaseTtl" => Patch { lease_ttl, ..none },
        "grace" => Patch { grace, ..none },
        "on_outage" | "onOutage" => Patch { on_outage, ..none },
        "mode" => Patch { mode, ..none },
        "classes" => Patch { classes, ..none },
        "per_key_max" | "perKeyMax" => Patch { per_key_max, ..none },
        "key_overrides" | "keyOverrides" => Patch { key_overrides, ..none },
        "fairness" => Patch { fairness, ..none },
        "on_pushback" | "onPushback" => Patch { on_pushback, ..none },
        "pushback_scope" | "pushbackScope" => Patch { pushback_scope, ..none },
        "max_pause" | "maxPause" => Patch { max_pause, ..none },
        "min_concurrent" | "minConcurrent" => Patch { min_concurrent, ..none },
        "rate_margin" | "rateMargin" => Patch { rate_margin, ..none },
        "also" => Patch { also, ..none },
        _ => return None,
    })
}

fn check_rate(text: &str) -> Result<Rate, Fault> {
    text.parse()
        .map_err(|problem| Fault::invalid("max_rate", format!("{} is not allowed: {problem}", quoted(text))))
}

fn check_links(given: &[String]) -> Result<BTreeSet<LimitName>, Fault> {
    if given.len() > MAX_LINKS {
        return Err(Fault::invalid("also", format!("there are {}; use at most {MAX_LINKS}", given.len())));
    }
    let mut names = BTreeSet::new();
    for name in given {
        if !names.insert(parse_name("also", name)?) {
            return Err(Fault::invalid("also", format!("\"{name}\" appears twice")));
        }
    }
    Ok(names)
}

fn check_classes(given: &[v1::Class], most: u32) -> Result<BTreeMap<String, Class>, Fault> {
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
        let max = within(&field("max"), class.max, 0..=most)?;
        let reserved = within(&field("reserved"), class.reserved, 0..=max.unwrap_or(most))?.unwrap_or(0);
        let lendable = within(&field("lendable"), class.lendable, 0..=reserved)?.unwrap_or(0);
        let share = within(&field("share"), class.share, SHARES)?.unwrap_or(1);
        if by_name.insert(class.name.clone(), Class { reserved, lendable, max, share }).is_some() {
            return Err(Fault::invalid("classes", format!("\"{name}\" appears twice")));
        }
    }
    Ok(by_name)
}

fn check_overrides(given: &BTreeMap<String, u32>, most: u32) -> Result<BTreeMap<String, u32>, Fault> {
    for (key, max) in given {
        let field = format!("key_overrides.{}", quoted(key));
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            return Err(Fault::invalid(&field, format!("a key is 1 to {MAX_KEY_BYTES} bytes long")));
        }
        within(&field, Some(*max), 0..=most)?;
    }
    let overrides = KeyOverrides { by_key: given.clone() };
    match overrides.encoded_len() {
        ..=MAX_OVERRIDES_BYTES => Ok(overrides.by_key),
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

fn one_of<T: FromStr + Display, const N: usize>(
    field: &str,
    given: Option<&str>,
    known: [T; N],
) -> Result<Option<T>, Fault> {
    let unknown = |word| {
        let known = known.map(|word| word.to_string());
        let problem =
            format!("{} is unknown; use {} or {}", quoted(word), known[..N - 1].join(", "), known[N - 1]);
        Fault::invalid(field, problem)
    };
    given.map(|word| word.parse().map_err(|_| unknown(word))).transpose()
}

fn check_time(
    field: &str,
    given: Option<prost_types::Duration>,
    seconds: RangeInclusive<u64>,
) -> Result<Option<Duration>, Fault> {
    let Some(given) = given else { return Ok(None) };
    let range = Duration::from_secs(*seconds.start())..=Duration::from_secs(*seconds.end());
    let whole = u64::try_from(given.seconds).ok().zip(u32::try_from(given.nanos).ok());
    match whole.map(|(seconds, nanos)| {
        Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanos.into()))
    }) {
        Some(duration) if range.contains(&duration) && given.nanos % 1_000_000 == 0 => Ok(Some(duration)),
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
