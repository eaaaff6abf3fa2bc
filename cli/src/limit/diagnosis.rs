//! What the leader makes of a limit, as lines of text.

use fleetcap_proto::{
    figures::{number, percent, time},
    v1::{Activity, Limit},
    words::Condition,
};

use crate::output::{printable, seconds, to_std};

/// Its state, its recent calls, and the keys that are paused.
pub fn lines(limit: &Limit) -> Vec<String> {
    let pauses =
        limit.key_pauses.iter().map(|pause| match (&*pause.key, seconds(to_std(pause.paused_for))) {
            ("", left) => format!("Calls with no key are paused for {left}"),
            (key, left) => format!("Key {key:?} is paused for {left}"),
        });
    // An older leader fills in neither field.
    let recent = limit.paused_keys.map(|_| limit.activity.unwrap_or_default());
    let activity = recent.iter().flat_map(|recent| [calls(recent), outcomes(recent)]);
    let lines = [limit.summary.clone()].into_iter().chain(activity).chain(pauses);
    lines.filter(|line| !line.is_empty()).map(|line| printable(&line)).collect()
}

/// One line for each limit that is in trouble.
pub fn troubles(limits: &[Limit]) -> Vec<String> {
    let troubled = limits.iter().filter(|limit| !is_calm(limit) && !limit.summary.is_empty());
    troubled.map(|limit| printable(&format!("{}: {}", limit.name, limit.summary))).collect()
}

/// It is the same for every limit.
pub fn cluster_warning<'a>(limits: impl IntoIterator<Item = &'a Limit>) -> Option<String> {
    Some(printable(&limits.into_iter().next()?.cluster_warning)).filter(|warning| !warning.is_empty())
}

pub fn is_calm(limit: &Limit) -> bool {
    limit.is(Condition::Healthy) || limit.is(Condition::Unused)
}

fn calls(recent: &Activity) -> String {
    let length =
        recent.call_time.map(|it| format!(", call time {}", time(to_std(Some(it))))).unwrap_or_default();
    format!(
        "Last 10 s: {} calls/s{length}, wait {}, {} refused",
        number(recent.call_rate()),
        time(to_std(recent.wait_time)),
        percent(recent.part_of_offered(recent.refused()))
    )
}

fn outcomes(recent: &Activity) -> String {
    let all = [
        (recent.ok(), "ok"),
        (recent.pushed_back(), "pushed back"),
        (recent.failed(), "failed"),
        (recent.timed_out(), "timed out"),
    ];
    let parts = all.map(|(calls, word)| format!("{} {word}", percent(recent.part_of_ended(calls))));
    let is_known = all.iter().any(|(calls, _)| *calls > 0);
    format!("Outcomes: {}", if is_known { parts.join(", ") } else { "none reported".into() })
}
