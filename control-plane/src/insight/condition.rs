//! One word and one sentence on a limit's state.

use std::time::Duration;

use fleetcap_proto::{v1, words::Condition};

/// The word, and the sentence. `outdated` is a pod, and a setting that it cannot obey.
pub fn summarise(
    limit: &v1::Limit,
    restore_wait: Option<Duration>,
    outdated: Option<(&str, &str)>,
) -> (Condition, String) {
    let (cap, demand, states) =
        (limit.max_concurrent(), limit.demand(), limit.permit_states.unwrap_or_default());
    let held = || format!("{} held for silent pods", counted(states.silent(), "permit is", "permits are"));
    let and_held = || if states.silent() > 0 { format!(", and {}", held()) } else { String::new() };
    if let Some(wait) = restore_wait.filter(|_| !limit.is_observing()) {
        return (
            Condition::Restored,
            format!("Restored from a backup: no pod gets a lease for another {} s", wait.as_secs() + 1),
        );
    }
    if let Some((pod, setting)) = outdated {
        let others = if limit.outdated_pods.len() > 1 { ", and nor can others" } else { "" };
        return (
            Condition::Outdated,
            format!("Outdated: pod {pod:?} cannot obey {setting}{others}; upgrade its agent"),
        );
    }
    match () {
        () if limit.is_observing() => (
            Condition::Observing,
            format!(
                "Observing: demand is {demand} for {cap}, and {} would have been refused",
                limit.would_refuse()
            ),
        ),
        () if limit.unleased_calls() > 0 => (
            Condition::Outage,
            format!(
                "Outage caps in use: {} without a permit, so there can be up to {} for {cap}{}",
                counted(limit.unleased_calls().try_into().unwrap_or(u32::MAX), "call runs", "calls run"),
                limit.worst_case(),
                and_held()
            ),
        ),
        () if limit.promised() > cap && states.recalling() > 0 => (
            Condition::Lowering,
            format!(
                "Lowering to {cap}: {} still draining{}",
                counted(states.recalling(), "call", "calls"),
                and_held()
            ),
        ),
        () if limit.promised() > cap && states.silent() > 0 => {
            (Condition::Lowering, format!("Lowering to {cap}: {}", held()))
        }
        () if !limit.enforced() => (
            Condition::Tightening,
            format!("Tightening: some pods do not obey the new settings yet{}", and_held()),
        ),
        () if cap == 0 => (Condition::Paused, "Paused: the cap is 0, so every call is refused".into()),
        () if demand > cap || (limit.saturated() && states.silent() > 0) => {
            (Condition::Saturated, format!("Saturated: demand is {demand} for {cap}{}", and_held()))
        }
        () if limit.saturated() && (!limit.classes.is_empty() || limit.keys() > 0) => (
            Condition::Saturated,
            format!("Saturated in part: demand is {demand} for {cap}, but a class or a key has no more room"),
        ),
        () if states.silent() > 0 => (Condition::Silent, format!("Short of permits: {}", held())),
        () if limit.recently_refused() > 0 => {
            let refused = counted(limit.recently_refused(), "call", "calls");
            (
                Condition::Refusing,
                format!(
                    "Refusing some: {refused} in the last 10 s, although demand is only {demand} for {cap}"
                ),
            )
        }
        () if limit.leases.is_empty() => (Condition::Unused, "Unused: no pod has a lease".into()),
        () => (Condition::Healthy, format!("Healthy: {} of {cap} in use", states.in_use())),
    }
}

fn counted(count: u32, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
