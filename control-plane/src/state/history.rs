//! Says what a change does, and keeps the last changes on record.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, UNIX_EPOCH},
};

use fleetcap_proto::{
    LimitName,
    internal::{Author, Difference, HistoryRecord, LimitRecord, Revision},
};

use super::{State, settings};

const MAX_RECORDS: usize = 10_000;
const MAX_DIFFERENCES: usize = 12;
/// The last day that can be written down, in the year 9999.
const LATEST_UNIX_MS: u64 = 253_402_214_400_000;

impl State {
    /// Oldest first.
    pub fn history(&self) -> &VecDeque<HistoryRecord> {
        &self.history
    }

    pub(super) fn put_on_record(&mut self, author: &Author, mut revision: Revision) {
        if revision.differences.len() > MAX_DIFFERENCES {
            let more = revision.differences.split_off(MAX_DIFFERENCES).len();
            revision.differences.push(Difference { field: format!("and {more} more"), ..Default::default() });
            revision.differences.shrink_to_fit();
        }
        let sequence = self.history.back().map_or(1, |last| last.sequence.saturating_add(1));
        self.history.push_back(HistoryRecord {
            sequence,
            author: Some(author.clone()),
            revision: Some(revision),
        });
        if self.history.len() > MAX_RECORDS {
            self.history.pop_front();
        }
    }
}

/// Of a limit that is created or deleted, only what differs from the defaults is named.
pub fn revision(name: &LimitName, old: Option<&LimitRecord>, new: Option<&LimitRecord>) -> Revision {
    let action = match (old, new) {
        (None, _) => "created",
        (_, None) => "deleted",
        _ => "changed",
    };
    let [mut before, mut after] = [old, new].map(|record| record.map(fields).unwrap_or_default());
    if old.is_none() || new.is_none() {
        let defaults = fields(&settings::default_record());
        let is_news = |field: &String, value: &mut String| {
            field == "max_concurrent" || defaults.get(field) != Some(value)
        };
        before.retain(is_news);
        after.retain(is_news);
    }
    // The cap goes first, and the long lists last, so that what is cut from the record matters least.
    let names: BTreeSet<_> = before
        .keys()
        .chain(after.keys())
        .map(|field| (field != "max_concurrent", field.contains('.'), field))
        .collect();
    let differences = names.into_iter().map(|(.., field)| {
        let [before, after] = [&before, &after].map(|fields| fields.get(field).cloned().unwrap_or_default());
        Difference { field: field.clone(), before, after }
    });
    let differences = differences.filter(|difference| difference.before != difference.after).collect();
    Revision { limit: name.to_string(), action: action.into(), differences }
}

fn fields(record: &LimitRecord) -> BTreeMap<String, String> {
    let time = |millis: u32| format!("{:?}", Duration::from_millis(millis.into()));
    let plain = [
        ("max_concurrent", record.max_concurrent.to_string()),
        ("lease_ttl", time(record.lease_ttl_ms)),
        ("grace", time(record.grace_ms)),
        ("on_outage", if record.hold { "hold" } else { "stop" }.into()),
        ("mode", if record.observe { "observe" } else { "enforce" }.into()),
        ("per_key_max", record.per_key_max.map(|max| max.to_string()).unwrap_or_default()),
    ];
    let mut all: BTreeMap<_, _> = plain.into_iter().map(|(field, value)| (field.to_owned(), value)).collect();
    all.extend(record.classes.iter().map(|(name, class)| {
        let max = class.max.map(|max| format!(",max={max}")).unwrap_or_default();
        (
            format!("classes.{name}"),
            format!("reserved={},lendable={},share={}{max}", class.reserved, class.lendable, class.share),
        )
    }));
    all.extend(
        record.key_overrides.iter().map(|(key, max)| (format!("key_overrides.{key}"), max.to_string())),
    );
    if let Some(temporary) = &record.temporary {
        let later: Vec<_> = fields(&settings::reverted(record))
            .into_iter()
            .filter(|(field, value)| all.get(field) != Some(value))
            .collect();
        all.extend(later.into_iter().map(|(field, value)| (format!("reverts_to.{field}"), value)));
        let until = UNIX_EPOCH + Duration::from_millis(temporary.until_unix_ms.min(LATEST_UNIX_MS));
        all.insert("reverts_at".into(), humantime::format_rfc3339_seconds(until).to_string());
    }
    all
}
