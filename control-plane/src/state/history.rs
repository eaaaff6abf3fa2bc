//! Says what a change does, and keeps the last changes on record.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, UNIX_EPOCH},
};

use fleetcap_proto::{LeaseId, LimitName, words::Action};

use super::{Author, Class, Definition, Lease, Settings};

/// A limit has one of these.
const CAPS: [&str; 2] = ["max_concurrent", "max_rate"];
const MAX_RECORDS: usize = 10_000;
const MAX_DIFFERENCES: usize = 12;
/// The last day that can be written down, in the year 9999.
const LATEST_UNIX_MS: u64 = 253_402_214_400_000;

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History(VecDeque<Record>);

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// Counts up from 1.
    pub sequence: u64,
    pub author: Author,
    pub revision: Revision,
}

/// What happens to one limit, in the words that users see.
#[derive(Clone, Debug, PartialEq)]
pub struct Revision {
    pub limit: LimitName,
    pub action: Action,
    pub differences: Vec<Difference>,
}

/// An empty value means unset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Difference {
    pub field: String,
    pub before: String,
    pub after: String,
}

impl History {
    pub(super) fn new(records: VecDeque<Record>) -> Self {
        Self(records)
    }

    pub fn records(&self) -> &VecDeque<Record> {
        &self.0
    }

    pub fn last_sequence(&self) -> u64 {
        self.0.back().map_or(0, |last| last.sequence)
    }

    pub(super) fn add(&mut self, author: &Author, mut revision: Revision) {
        if revision.differences.len() > MAX_DIFFERENCES {
            let more = revision.differences.split_off(MAX_DIFFERENCES).len();
            revision.differences.push(Difference { field: format!("and {more} more"), ..Default::default() });
            revision.differences.shrink_to_fit();
        }
        let sequence = self.last_sequence().saturating_add(1);
        self.0.push_back(Record { sequence, author: author.clone(), revision });
        if self.0.len() > MAX_RECORDS {
            self.0.pop_front();
        }
    }
}

impl Revision {
    /// Of a limit that is created or deleted, only what differs from the defaults is named.
    pub(super) fn between(name: &LimitName, old: Option<&Definition>, new: Option<&Definition>) -> Self {
        let action = match (old, new) {
            (None, _) => Action::Created,
            (_, None) => Action::Deleted,
            _ => Action::Changed,
        };
        let [mut before, mut after] = [old, new].map(|definition| definition.map(fields).unwrap_or_default());
        if action != Action::Changed {
            let defaults = fields_of_settings(&Settings::default());
            let is_news =
                |field: &String, value: &mut String| is_cap(field) || defaults.get(field) != Some(value);
            before.retain(is_news);
            after.retain(is_news);
        }
        // The cap goes first, and the long lists last, so that what is cut from the record matters least.
        let names: BTreeSet<_> = before
            .keys()
            .chain(after.keys())
            .map(|field| (!is_cap(field), field.contains('.'), field))
            .collect();
        let differences = names.into_iter().map(|(.., field)| {
            let [before, after] =
                [&before, &after].map(|fields| fields.get(field).cloned().unwrap_or_default());
            Difference { field: field.clone(), before, after }
        });
        let differences = differences.filter(|difference| difference.before != difference.after).collect();
        Self { limit: name.clone(), action, differences }
    }

    pub(super) fn of_eviction(id: LeaseId, lease: &Lease, force: bool) -> Self {
        let after = if force { "forced out" } else { "evicted" }.into();
        let difference =
            Difference { field: format!("leases.{}", id.0), before: lease.pod.to_string(), after };
        Self { limit: lease.limit.clone(), action: Action::Evicted, differences: vec![difference] }
    }

    /// `None` unless the limit had a cap, and now has another.
    pub fn change_of_cap(&self) -> Option<&Difference> {
        self.differences.iter().find(|it| is_cap(&it.field) && !it.before.is_empty() && !it.after.is_empty())
    }
}

fn is_cap(field: &str) -> bool {
    CAPS.contains(&field)
}

fn fields(definition: &Definition) -> BTreeMap<String, String> {
    let mut all = fields_of_settings(&definition.settings);
    if let Some(temporary) = &definition.temporary {
        let mut later = fields_of_settings(&definition.lasting());
        later.retain(|field, value| all.get(field) != Some(value));
        all.extend(later.into_iter().map(|(field, value)| (format!("reverts_to.{field}"), value)));
        let until = UNIX_EPOCH + Duration::from_millis(temporary.until_unix_ms.min(LATEST_UNIX_MS));
        all.insert("reverts_at".into(), humantime::format_rfc3339_seconds(until).to_string());
    }
    all
}

fn fields_of_settings(settings: &Settings) -> BTreeMap<String, String> {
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
    let plain = [
        max_rate.map_or((CAPS[0], max_concurrent.to_string()), |rate| (CAPS[1], rate.to_string())),
        ("rate_margin", rate_margin.map(|margin| format!("{margin:?}")).unwrap_or_default()),
        ("lease_ttl", format!("{lease_ttl:?}")),
        ("grace", format!("{grace:?}")),
        ("on_outage", on_outage.to_string()),
        ("mode", mode.to_string()),
        ("fairness", fairness.to_string()),
        ("on_pushback", on_pushback.to_string()),
        ("pushback_scope", pushback_scope.to_string()),
        ("max_pause", format!("{max_pause:?}")),
        ("min_concurrent", min_concurrent.to_string()),
        ("counts", counts.to_string()),
        ("also", also.iter().map(LimitName::as_str).collect::<Vec<_>>().join(",")),
        ("per_key_max", per_key_max.map(|max| max.to_string()).unwrap_or_default()),
    ];
    let classes = classes.iter().map(|(name, Class { reserved, lendable, max, share })| {
        let max = max.map(|max| format!(",max={max}")).unwrap_or_default();
        (format!("classes.{name}"), format!("reserved={reserved},lendable={lendable},share={share}{max}"))
    });
    let keys = key_overrides.iter().map(|(key, max)| (format!("key_overrides.{key}"), max.to_string()));
    plain.into_iter().map(|(field, value)| (field.to_owned(), value)).chain(classes).chain(keys).collect()
}
