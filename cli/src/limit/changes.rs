//! Changes to limits, for people.

use fleetcap_proto::v1::{FieldChange, LimitChange};

use crate::output::{table, time};

pub fn history(changes: &[LimitChange]) -> String {
    let row = |change: &LimitChange| {
        let fields = change.fields.iter().map(describe).collect::<Vec<_>>().join("; ");
        [time(change.time), change.caller.clone(), change.limit.clone(), change.action.clone(), fields]
    };
    table(["TIME", "CALLER", "LIMIT", "ACTION", "CHANGES"], changes.iter().map(row))
}

pub fn describe(FieldChange { field, before, after }: &FieldChange) -> String {
    match (before.as_str(), after.as_str()) {
        ("", "") => field.clone(),
        ("", after) => format!("{field}: {after}"),
        (before, "") => format!("{field}: {before} → none"),
        (before, after) => format!("{field}: {before} → {after}"),
    }
}
