//! Reads a file of limits.

use std::{collections::BTreeMap, path::Path, str::FromStr};

use anyhow::{Context, bail};
use fleetcap_proto::{
    LimitName, Rate,
    v1::{Class, SetLimitRequest},
};
use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::{
    values::Time,
    yaml::{self, parsed},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// Not optional, so that a file that is empty or cut short never prunes everything.
    limits: Option<Vec<Spanned<Entry>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    #[serde(default, deserialize_with = "parsed")]
    name: Option<LimitName>,
    #[serde(default, deserialize_with = "parsed", alias = "maxConcurrent", alias = "max-concurrent")]
    max_concurrent: Option<Count>,
    #[serde(default, deserialize_with = "parsed", alias = "maxRate", alias = "max-rate")]
    max_rate: Option<Rate>,
    #[serde(default, deserialize_with = "parsed", alias = "rateMargin", alias = "rate-margin")]
    rate_margin: Option<Time>,
    #[serde(default, deserialize_with = "parsed", alias = "leaseTtl", alias = "lease-ttl")]
    lease_ttl: Option<Time>,
    #[serde(default, deserialize_with = "parsed")]
    grace: Option<Time>,
    #[serde(default, alias = "onOutage", alias = "on-outage")]
    on_outage: Option<String>,
    mode: Option<String>,
    counts: Option<String>,
    also: Option<Vec<String>>,
    fairness: Option<String>,
    #[serde(default, alias = "onPushback", alias = "on-pushback")]
    on_pushback: Option<String>,
    #[serde(default, alias = "pushbackScope", alias = "pushback-scope")]
    pushback_scope: Option<String>,
    #[serde(default, deserialize_with = "parsed", alias = "maxPause", alias = "max-pause")]
    max_pause: Option<Time>,
    #[serde(default, deserialize_with = "parsed", alias = "minConcurrent", alias = "min-concurrent")]
    min_concurrent: Option<Count>,
    classes: Option<Vec<ClassEntry>>,
    #[serde(default, deserialize_with = "parsed", alias = "perKeyMax", alias = "per-key-max")]
    per_key_max: Option<Count>,
    #[serde(default, alias = "keyOverrides", alias = "key-overrides")]
    key_overrides: Option<BTreeMap<String, Override>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClassEntry {
    name: String,
    #[serde(default, deserialize_with = "parsed")]
    reserved: Option<Count>,
    #[serde(default, deserialize_with = "parsed")]
    lendable: Option<Count>,
    #[serde(default, deserialize_with = "parsed")]
    max: Option<Count>,
    #[serde(default, deserialize_with = "parsed")]
    share: Option<Count>,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Override(#[serde(deserialize_with = "parsed")] Option<Count>);

struct Count(u32);

impl FromStr for Count {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // YAML 1.1 reads 050 as forty, and YAML 1.2 as fifty.
        let ambiguous = text.len() > 1 && text.starts_with('0');
        text.trim_end_matches(".0")
            .parse()
            .ok()
            .filter(|_| !ambiguous)
            .map(Self)
            .ok_or("use a whole number from 0 up, with no leading zero")
    }
}

/// Each limit with its `FILE:LINE`. Several documents are read as one list.
pub fn read(path: &Path) -> anyhow::Result<Vec<(String, SetLimitRequest)>> {
    let documents = yaml::read_documents(path)?;
    let lists: Option<Vec<_>> = documents.into_iter().map(|File { limits }| limits).collect();
    let lists = lists.filter(|lists| !lists.is_empty());
    let lists =
        lists.with_context(|| format!("{}: limits: it is required; use [] for none", path.display()))?;
    let (mut requests, mut lines) = (Vec::new(), BTreeMap::new());
    for (index, entry) in lists.into_iter().flat_map(|list| list.into_iter().enumerate()) {
        let (place, line) = (yaml::place_of(path, &entry), entry.referenced.line());
        let request = entry.value.into_request().with_context(|| format!("{place}: limits[{index}]"))?;
        if let Some(first) = lines.insert(request.name.clone(), line) {
            bail!("{place}: limits[{index}].name: \"{}\" is also on line {first}", request.name);
        }
        requests.push((place, request));
    }
    Ok(requests)
}

impl Entry {
    fn into_request(self) -> anyhow::Result<SetLimitRequest> {
        let count = |count: Option<Count>| count.map(|Count(count)| count);
        let class = |ClassEntry { name, reserved, lendable, max, share }| Class {
            name,
            reserved: count(reserved),
            lendable: count(lendable),
            max: count(max),
            share: count(share),
        };
        let overrides = self.key_overrides.into_iter().flatten().map(|(key, Override(max))| {
            let max = count(max).with_context(|| format!("key_overrides: {key:?} has no cap"))?;
            Ok((key, max))
        });
        Ok(SetLimitRequest {
            name: self.name.context("name: it is required")?.to_string(),
            max_concurrent: count(self.max_concurrent),
            max_rate: self.max_rate.map(|rate| rate.to_string()),
            rate_margin: self.rate_margin.map(|time| time.0.try_into()).transpose()?,
            lease_ttl: self.lease_ttl.map(|time| time.0.try_into()).transpose()?,
            grace: self.grace.map(|time| time.0.try_into()).transpose()?,
            // Released nodes take only lower case.
            on_outage: self.on_outage.as_deref().map(str::to_ascii_lowercase),
            mode: self.mode.as_deref().map(str::to_ascii_lowercase),
            fairness: self.fairness.as_deref().map(str::to_ascii_lowercase),
            on_pushback: self.on_pushback,
            pushback_scope: self.pushback_scope,
            max_pause: self.max_pause.map(|time| time.0.try_into()).transpose()?,
            min_concurrent: count(self.min_concurrent),
            counts: self.counts,
            also: self.also.unwrap_or_default(),
            classes: self.classes.into_iter().flatten().map(class).collect(),
            per_key_max: count(self.per_key_max),
            key_overrides: overrides.collect::<anyhow::Result<_>>()?,
            clear: Vec::new(),
            if_version: None,
            revert_after: None,
        })
    }
}
