//! Limits, with their classes and keys, as tables.

use fleetcap_proto::v1::{Class, Limit, Usage};

use super::diagnosis;
use crate::{
    lease::leases_table,
    output::{setting, table, time},
};

const NONE: &str = "-";

pub fn overview(all: &[Limit]) -> String {
    limits(all) + &paragraph(diagnosis::cluster_warning(all).into_iter().chain(diagnosis::troubles(all)))
}

fn limits(limits: &[Limit]) -> String {
    let header = [
        "NAME",
        "CAP",
        "GRANTED",
        "IN FLIGHT",
        "DEMAND",
        "PODS",
        "TTL",
        "GRACE",
        "ON OUTAGE",
        "VERSION",
        "STATE",
    ];
    let row = |limit: &Limit| {
        [
            limit.name.clone(),
            limit.cap_or_rate(),
            limit.granted().to_string(),
            limit.in_flight().to_string(),
            limit.demand().to_string(),
            limit.pods().to_string(),
            setting(limit.lease_ttl),
            setting(limit.grace),
            limit.on_outage.clone(),
            limit.version.to_string(),
            state(limit)
                + if limit.serves_callers_in_order() { "; fairness: callers" } else { "" }
                + &later_settings(limit)
                + &limit.worst_case.map(|calls| format!("; up to {calls} in an outage")).unwrap_or_default()
                + &limit.reverts_at.map(|at| format!("; reverts at {}", time(Some(at)))).unwrap_or_default(),
        ]
    };
    table(header, limits.iter().map(row))
}

pub fn settings(limit: &Limit) -> String {
    limits(std::slice::from_ref(limit)) + &class_and_key_tables(limit)
}

pub fn details(limit: &Limit) -> String {
    let leases = (!limit.leases.is_empty()).then(|| format!("\n{}", leases_table(&limit.leases)));
    let diagnosis = paragraph(diagnosis::cluster_warning([limit]).into_iter().chain(diagnosis::lines(limit)));
    limits(std::slice::from_ref(limit))
        + &diagnosis
        + &class_and_key_tables(limit)
        + &leases.unwrap_or_default()
}

/// Whichever of the tables of classes and of keys the limit has, each after a blank line.
pub fn class_and_key_tables(limit: &Limit) -> String {
    [classes(limit), keys(limit)].into_iter().flatten().map(|table| format!("\n{table}")).collect()
}

/// After a blank line, if there is anything to say.
fn paragraph(lines: impl Iterator<Item = String>) -> String {
    let text: String = lines.map(|line| line + "\n").collect();
    if text.is_empty() { text } else { format!("\n{text}") }
}

/// The leader's word for it, and a figure or names that go with that. An older leader lists limits with no word.
fn state(limit: &Limit) -> String {
    let detail = match limit {
        _ if !limit.outdated_pods.is_empty() => format!("outdated pods: {}", limit.outdated_pods.join(", ")),
        _ if limit.is_observing() => {
            return format!("observing; would have refused {}", limit.would_refuse());
        }
        _ if limit.unleased_calls() > 0 => format!("{} on outage caps", limit.unleased_calls()),
        _ if limit.promised.is_none() => "leaving observe".into(),
        _ if limit.max_rate() != limit.rate_in_force => format!("{} until enforced", limit.rate_in_force),
        _ if limit.promised() > limit.cap() => format!("draining from {}", limit.promised()),
        Limit { soft_target: Some(target), .. } => format!("soft target {target}"),
        _ => String::new(),
    };
    let parts: Vec<_> =
        [&limit.condition, &detail].into_iter().filter(|it| !it.is_empty()).cloned().collect();
    if parts.is_empty() { NONE.into() } else { parts.join("; ") }
}

fn later_settings(limit: &Limit) -> String {
    let given = Limit { reverts_to: None, ..limit.clone() }.into_settings().without_later_defaults();
    let listed = |names: &[String]| (!names.is_empty()).then(|| names.join(", "));
    let settings = [
        ("counts", given.counts),
        ("also", listed(&given.also)),
        ("linked from", listed(&limit.linked_from)),
        ("rate_margin", given.rate_margin.map(Some).map(setting)),
        ("on_pushback", given.on_pushback),
        ("pushback_scope", given.pushback_scope),
        ("max_pause", given.max_pause.map(Some).map(setting)),
        ("min_concurrent", given.min_concurrent.map(|calls| calls.to_string())),
    ];
    settings.into_iter().filter_map(|(name, value)| Some(format!("; {name}: {}", value?))).collect()
}

fn classes(limit: &Limit) -> Option<String> {
    let observing = limit.is_observing();
    let refusals = if observing { "WOULD REFUSE" } else { "REFUSED" };
    let row = |usage: &Usage| {
        let unnamed = Class { name: "(none)".into(), share: Some(1), ..Default::default() };
        let class = limit.classes.iter().find(|class| class.name == usage.name).unwrap_or(&unnamed);
        [
            class.name.clone(),
            class.reserved().to_string(),
            class.lendable().to_string(),
            optional(class.max),
            class.share().to_string(),
            usage.granted().to_string(),
            usage.in_flight().to_string(),
            usage.demand().to_string(),
            if observing { usage.would_refuse() } else { usage.refused() }.to_string(),
        ]
    };
    let header = ["CLASS", "RESERVED", "LENDABLE", "MAX", "SHARE", "GRANTED", "BUSY", "DEMAND", refusals];
    (!limit.classes.is_empty()).then(|| table(header, limit.class_usage.iter().map(row)))
}

/// The busiest, then the other overrides, then the rule for the rest.
fn keys(limit: &Limit) -> Option<String> {
    let cap_of = |key: &String| optional(limit.key_overrides.get(key).copied().or(limit.per_key_max));
    let busy = limit.busiest_keys.iter().map(|usage| {
        let [granted, in_flight, demand] =
            [usage.granted(), usage.in_flight(), usage.demand()].map(|n| n.to_string());
        [usage.name.clone(), cap_of(&usage.name), granted, in_flight, demand]
    });
    let unlisted =
        limit.key_overrides.keys().filter(|key| limit.busiest_keys.iter().all(|usage| usage.name != **key));
    let rest = limit.per_key_max.map(|max| ("(any other)".into(), max.to_string()));
    let rules = unlisted.map(|key| (key.clone(), cap_of(key))).chain(rest);
    let rows: Vec<_> =
        busy.chain(rules.map(|(key, cap)| [key, cap, NONE.into(), NONE.into(), NONE.into()])).collect();
    let title = format!("KEY ({} in use)", limit.keys());
    (!rows.is_empty()).then(|| table([&title, "MAX", "GRANTED", "BUSY", "DEMAND"], rows))
}

fn optional(count: Option<u32>) -> String {
    count.map_or(NONE.into(), |count| count.to_string())
}
