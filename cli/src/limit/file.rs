//! A file of limits: what `apply` reads, and `limit list` writes.

use std::{collections::BTreeMap, fmt::Write, path::Path, str::FromStr};

use anyhow::{Context, bail};
use fleetcap_proto::{
    LimitName,
    v1::{Class, Limit, SetLimitRequest},
};
use serde::Deserialize;
use serde_json::json;
use serde_saphyr::Spanned;

use crate::{
    output::to_std,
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
    #[serde(default, deserialize_with = "parsed", alias = "leaseTtl", alias = "lease-ttl")]
    lease_ttl: Option<Time>,
    #[serde(default, deserialize_with = "parsed")]
    grace: Option<Time>,
    #[serde(default, alias = "onOutage", alias = "on-outage")]
    on_outage: Option<String>,
    mode: Option<String>,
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

/// Each limit with its `FILE:LINE`.
pub fn read(path: &Path) -> anyhow::Result<Vec<(String, SetLimitRequest)>> {
    let File { limits } = yaml::read(path)?;
    let limits =
        limits.with_context(|| format!("{}: limits: it is required; use [] for none", path.display()))?;
    let (mut requests, mut lines) = (Vec::new(), BTreeMap::new());
    for (index, entry) in limits.into_iter().enumerate() {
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
            lease_ttl: self.lease_ttl.map(|time| time.0.try_into()).transpose()?,
            grace: self.grace.map(|time| time.0.try_into()).transpose()?,
            on_outage: self.on_outage,
            mode: self.mode,
            classes: self.classes.into_iter().flatten().map(class).collect(),
            per_key_max: count(self.per_key_max),
            key_overrides: overrides.collect::<anyhow::Result<_>>()?,
            ..Default::default()
        })
    }
}

/// Leaves out temporary changes, which a file would make last.
pub fn write(limits: Vec<Limit>) -> Result<String, std::fmt::Error> {
    let mut text = String::from(if limits.is_empty() { "limits: []\n" } else { "limits:\n" });
    for limit in limits.into_iter().map(Limit::into_settings) {
        let [lease_ttl, grace] =
            [limit.lease_ttl, limit.grace].map(|time| humantime::format_duration(to_std(time)));
        writeln!(text, "  - name: {}\n    max_concurrent: {}", json!(limit.name), limit.max_concurrent())?;
        writeln!(text, "    lease_ttl: {lease_ttl}\n    grace: {grace}")?;
        writeln!(text, "    on_outage: {}\n    mode: {}", limit.on_outage(), limit.mode())?;
        for (index, class) in limit.classes.iter().enumerate() {
            let (title, name) = (if index == 0 { "    classes:\n" } else { "" }, json!(class.name));
            let max = class.max.map(|max| format!(", max: {max}")).unwrap_or_default();
            let (reserved, lendable, share) = (class.reserved(), class.lendable(), class.share());
            writeln!(
                text,
                "{title}      - {{name: {name}, reserved: {reserved}, lendable: {lendable}, share: {share}{max}}}"
            )?;
        }
        if let Some(max) = limit.per_key_max {
            writeln!(text, "    per_key_max: {max}")?;
        }
        for (index, (key, max)) in limit.key_overrides.iter().enumerate() {
            writeln!(
                text,
                "{}      {}: {max}",
                if index == 0 { "    key_overrides:\n" } else { "" },
                quoted(key)
            )?;
        }
    }
    Ok(text)
}

/// A key is any text. Whatever a terminal or a YAML reader might act on is escaped.
fn quoted(key: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\'' => c.into(),
        _ if c.escape_debug().len() > 1 && u32::from(c) < 0x100 => format!("\\x{:02x}", u32::from(c)),
        _ if c.escape_debug().len() > 1 && u32::from(c) < 0x1_0000 => format!("\\u{:04x}", u32::from(c)),
        _ if c.escape_debug().len() > 1 => format!("\\U{:08x}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", key.chars().map(escape).collect::<String>())
}
