//! Writes limits as a file that `apply` takes back.

use std::collections::BTreeMap;

use fleetcap_proto::v1::{Class, Limit, SetLimitRequest};
use serde::Serialize;
use serde_saphyr::{DoubleQuoted, FlowMap, FlowSeq};

use crate::output::to_std;

#[derive(Serialize)]
struct File {
    limits: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    name: DoubleQuoted<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_concurrent: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_rate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate_margin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    counts: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    also: Option<FlowSeq<Vec<DoubleQuoted<String>>>>,
    lease_ttl: String,
    grace: String,
    on_outage: Option<String>,
    mode: Option<String>,
    /// The defaults of these five are left out, so that the first release can apply the file too.
    #[serde(skip_serializing_if = "Option::is_none")]
    fairness: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    on_pushback: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pushback_scope: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_pause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    min_concurrent: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    classes: Vec<FlowMap<ClassEntry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    per_key_max: Option<u32>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty", serialize_with = "with_quoted_keys")]
    key_overrides: BTreeMap<String, u32>,
}

#[derive(Serialize)]
struct ClassEntry {
    name: DoubleQuoted<String>,
    reserved: Option<u32>,
    lendable: Option<u32>,
    share: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<u32>,
}

/// Leaves out temporary changes, which a file would make last.
pub fn to_yaml(limits: Vec<Limit>) -> anyhow::Result<String> {
    let file = File { limits: limits.into_iter().map(Limit::into_settings).map(Entry::from).collect() };
    let options = serde_saphyr::ser_options! { compact_list_indent: false };
    let text = serde_saphyr::to_string_with_options(&file, options)?.replace("\\0\"", "\"");
    // YAML allows characters that a terminal acts on, such as those that reverse text. Only a key can have them.
    let escape = |c: char| match u32::from(c) {
        _ if c.is_ascii() || c.escape_debug().len() == 1 => c.into(),
        code @ ..=0xffff => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    Ok(text.chars().map(escape).collect())
}

/// Escapes work only inside quotes, and the library quotes a key only if it must. So each ends in a NUL for now.
fn with_quoted_keys<S: serde::Serializer>(map: &BTreeMap<String, u32>, yaml: S) -> Result<S::Ok, S::Error> {
    yaml.collect_map(map.iter().map(|(key, max)| (format!("{key}\0"), max)))
}

impl From<SetLimitRequest> for Entry {
    fn from(settings: SetLimitRequest) -> Self {
        let SetLimitRequest {
            name,
            max_concurrent,
            max_rate,
            rate_margin,
            lease_ttl,
            grace,
            on_outage,
            mode,
            fairness,
            on_pushback,
            pushback_scope,
            max_pause,
            min_concurrent,
            classes,
            per_key_max,
            key_overrides,
            counts,
            also,
            clear: _,
            if_version: _,
            revert_after: _,
        } = settings.without_later_defaults();
        let spell = |time| humantime::format_duration(to_std(time)).to_string();
        let [lease_ttl, grace] = [lease_ttl, grace].map(spell);
        let class = |Class { name, reserved, lendable, max, share }| {
            FlowMap(ClassEntry { name: DoubleQuoted(name), reserved, lendable, share, max })
        };
        let classes = classes.into_iter().map(class).collect();
        Self {
            name: DoubleQuoted(name),
            max_concurrent,
            max_rate,
            rate_margin: rate_margin.map(Some).map(spell),
            counts,
            also: (!also.is_empty()).then(|| FlowSeq(also.into_iter().map(DoubleQuoted).collect())),
            lease_ttl,
            grace,
            on_outage,
            mode,
            fairness,
            on_pushback,
            pushback_scope,
            max_pause: max_pause.map(Some).map(spell),
            min_concurrent,
            classes,
            per_key_max,
            key_overrides,
        }
    }
}
