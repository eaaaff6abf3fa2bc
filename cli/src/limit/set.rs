//! The flags of `fleetcap limit set`.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use fleetcap_proto::{
    LimitName, Rate,
    bounds::{MAX_CONCURRENT, MAX_RATE},
    v1::{Class, SetLimitRequest},
};

use crate::values::Time;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fleetcap limit set fraud-vendor --max-concurrent 50 --per-key-max 10 --key-overrides big-customer=20
  fleetcap limit set inventory-db --max-concurrent 30 \\
      --classes interactive:reserved=24,lendable=12 --classes background:reserved=6,max=12
  fleetcap limit set fraud-vendor --on-pushback adapt --min-concurrent 5
  fleetcap limit set geocoder --max-rate 120/1m
  fleetcap limit set llm-tokens --max-rate 90000/1m --counts cost
  fleetcap limit set llm --max-concurrent 8 --also llm-requests,llm-tokens
  fleetcap limit set inventory-db --clear classes
  fleetcap limit set fraud-vendor --max-concurrent 10 --for 1h")]
pub struct Args {
    /// 1 to 63 of a-z 0-9 . _ -
    name: LimitName,
    /// The cap on calls in flight across the fleet. 0 pauses all calls
    #[arg(long, value_name = "CALLS", allow_negative_numbers = true, value_parser = count(0, MAX_CONCURRENT))]
    max_concurrent: Option<u32>,
    /// In place of that: the most calls that begin in any window, such as 120/1m or 10/s
    #[arg(long, value_name = "CALLS/WINDOW", conflicts_with = "max_concurrent", allow_hyphen_values = true)]
    max_rate: Option<Rate>,
    /// Added to a rate's window, for calls that reach the vendor late [on creation: 2% of it, and at least 50ms]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    rate_margin: Option<prost_types::Duration>,
    /// What a call takes: one permit, or as many as its cost. It cannot be changed later [on creation: calls]
    #[arg(long, value_name = "WHAT", value_parser = ["calls", "cost"], ignore_case = true)]
    counts: Option<String>,
    /// Up to four other limits that each call on this one counts against. They replace all its links
    #[arg(long, value_name = "LIMIT", value_delimiter = ',', value_parser = |name: &str| name.trim().parse::<LimitName>())]
    also: Vec<LimitName>,
    /// How long a pod admits calls after its last renewal [on creation: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    lease_ttl: Option<prost_types::Duration>,
    /// How much longer its calls may run before its permits go to others [on creation: 5s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    grace: Option<prost_types::Duration>,
    /// What a pod does when its lease runs out [on creation: stop]
    #[arg(long, value_name = "MODE", value_parser = ["stop", "hold"], ignore_case = true)]
    on_outage: Option<String>,
    /// observe admits everything, and counts what would be refused [on creation: enforce]
    #[arg(long, value_parser = ["enforce", "observe"], ignore_case = true)]
    mode: Option<String>,
    /// Who gets a contended permit: the pod that has fewest, or the caller that has waited longest [on creation: pods]
    #[arg(long, value_name = "BETWEEN", value_parser = ["pods", "callers"], ignore_case = true)]
    fairness: Option<String>,
    /// pause obeys the vendor's Retry-After across the fleet. adapt also finds its real cap [on creation: ignore]
    #[arg(long, value_name = "REACTION", value_parser = ["ignore", "pause", "adapt"], ignore_case = true)]
    on_pushback: Option<String>,
    /// What a pause stops: the whole limit, or the key whose call was pushed back [on creation: limit]
    #[arg(long, value_name = "SCOPE", value_parser = ["limit", "key"], ignore_case = true)]
    pushback_scope: Option<String>,
    /// The longest pause, whatever the vendor asks for [on creation: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    max_pause: Option<prost_types::Duration>,
    /// The fewest calls that adapt allows [on creation: 1]
    #[arg(long, value_name = "CALLS", allow_negative_numbers = true, value_parser = count(1, MAX_RATE))]
    min_concurrent: Option<u32>,
    /// A class, with any of reserved, lendable, max and share. Give it for each: they replace all the classes
    #[arg(long, visible_alias = "class", value_name = "NAME[:FIELD=N,...]", value_parser = parse_class)]
    classes: Vec<Class>,
    /// The cap for each key
    #[arg(long, value_name = "CALLS", allow_negative_numbers = true, value_parser = count(0, MAX_RATE))]
    per_key_max: Option<u32>,
    /// A key's own cap. Give it for each: they replace all the overrides
    #[arg(long, visible_alias = "key-override", value_name = "KEY=CALLS", value_parser = parse_override)]
    key_overrides: Vec<(String, u32)>,
    /// Settings to reset to their defaults, such as classes or per-key-max
    #[arg(long, value_name = "SETTING", value_delimiter = ',')]
    clear: Vec<String>,
    /// Undo this change after so long
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    revert_after: Option<prost_types::Duration>,
    /// Fail unless the limit is at this version. 0 means that it must not exist
    #[arg(long, value_name = "VERSION")]
    if_version: Option<u64>,
}

impl Args {
    pub fn into_request(self) -> anyhow::Result<SetLimitRequest> {
        let mut key_overrides = BTreeMap::new();
        for (key, max) in self.key_overrides {
            ensure!(key_overrides.insert(key.clone(), max).is_none(), "--key-overrides names {key:?} twice");
        }
        Ok(SetLimitRequest {
            name: self.name.to_string(),
            max_concurrent: self.max_concurrent,
            max_rate: self.max_rate.map(|rate| rate.to_string()),
            rate_margin: self.rate_margin,
            lease_ttl: self.lease_ttl,
            grace: self.grace,
            on_outage: self.on_outage.as_deref().map(str::to_ascii_lowercase),
            mode: self.mode.as_deref().map(str::to_ascii_lowercase),
            fairness: self.fairness.as_deref().map(str::to_ascii_lowercase),
            on_pushback: self.on_pushback,
            pushback_scope: self.pushback_scope,
            max_pause: self.max_pause,
            min_concurrent: self.min_concurrent,
            counts: self.counts,
            also: self.also.iter().map(LimitName::to_string).collect(),
            classes: self.classes,
            per_key_max: self.per_key_max,
            key_overrides,
            clear: self.clear.iter().map(|setting| setting.replace('-', "_")).collect(),
            if_version: self.if_version,
            revert_after: self.revert_after,
        })
    }
}

fn count(least: u32, most: u32) -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(i64::from(least)..=i64::from(most))
}

fn parse_duration(text: &str) -> anyhow::Result<prost_types::Duration> {
    Ok(text.parse::<Time>()?.0.try_into()?)
}

fn parse_class(text: &str) -> anyhow::Result<Class> {
    let mut parts = text.split([':', ',']).map(str::trim);
    let name: LimitName = parts.next().unwrap_or_default().parse()?;
    let mut class = Class { name: name.to_string(), ..Default::default() };
    for part in parts {
        let (field, value) =
            part.split_once('=').context("use NAME:FIELD=N,..., such as batch:reserved=2,max=8")?;
        let setting = match field.trim() {
            "reserved" => &mut class.reserved,
            "lendable" => &mut class.lendable,
            "max" => &mut class.max,
            "share" => &mut class.share,
            other => bail!("{other:?} is unknown; use reserved, lendable, max or share"),
        };
        let value = value.trim().parse().ok().with_context(|| format!("{field} must be a whole number"))?;
        ensure!(setting.replace(value).is_none(), "{field} is given twice");
    }
    Ok(class)
}

/// A key may itself contain `=`.
fn parse_override(text: &str) -> anyhow::Result<(String, u32)> {
    let parsed = text.rsplit_once('=').and_then(|(key, max)| Some((key.into(), max.trim().parse().ok()?)));
    parsed.context("use KEY=CALLS, such as big-customer=20")
}
