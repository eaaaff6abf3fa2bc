//! One word and one sentence on a limit's state. Every view and metric takes them from here.

use std::time::Duration;

use fleetcap_proto::{
    figures::{number, percent, time},
    v1::{self, Activity},
    words::{Condition, OnPushback},
};

use super::view::seconds;

/// A part of the recent calls is trouble from this much, if it is also more than a few.
const MANY_REFUSED: f64 = 0.02;
pub const MANY_ENDED_BADLY: f64 = 0.05;
const FEW_CALLS: u32 = 2;
/// Times the usual.
pub const SLOWER: f64 = 2.0;
const BUSIER: f64 = 1.5;
/// Calls are stuck if none has ended for this long, nor for so many times their usual length.
const STUCK: Duration = Duration::from_secs(5);
const STUCK_CALLS: u32 = 5;

type Finding = Option<(Condition, String)>;

/// What is known of a limit beyond its picture.
pub struct Facts<'a> {
    pub restore_wait: Option<Duration>,
    /// How much longer a restored rate waits for the old cluster's calls to leave its window.
    pub restored_window: Option<Duration>,
    /// A rate's change is enforced only once a window has passed. That begins when every pod has acknowledged it.
    pub awaits_a_window: bool,
    pub window_left: Option<Duration>,
    /// So is a new link.
    pub awaits_links: bool,
    /// The link that has refused most of late, with its calls.
    pub refusing_link: Option<(&'a str, Activity)>,
    /// A pod, and a setting that it cannot obey.
    pub outdated: Option<(&'a str, &'a str)>,
    pub has_leases: bool,
    /// How long it is since a call ended, and how long they usually take.
    pub standstill: Option<(Duration, Duration)>,
}

/// The first that applies.
pub fn summarise(limit: &v1::Limit, facts: &Facts) -> (Condition, String) {
    let recent = limit.activity.unwrap_or_default();
    // A rate's spent permits outlive their leases.
    let is_used = facts.has_leases || limit.in_flight() > 0;
    let trouble = of_settings(limit, facts).or_else(|| of_answers(limit, &recent));
    trouble.or_else(|| of_room(limit, &recent, facts)).or_else(|| of_links(facts)).unwrap_or_else(|| {
        match is_used {
            true => {
                let (calls, cap) = (limit.in_flight(), limit.cap_or_rate());
                let state = if limit.max_rate.is_some() { "spent" } else { "in use" };
                (Condition::Healthy, format!("Healthy: {calls} of {cap} {state}{}", and_refused(&recent)))
            }
            false => (Condition::Unused, "Unused: no pod has a lease".into()),
        }
    })
}

/// Where the cap is not simply in force.
fn of_settings(limit: &v1::Limit, facts: &Facts) -> Finding {
    let (cap, demand, states) =
        (limit.cap_or_rate(), limit.demand(), limit.permit_states.unwrap_or_default());
    let is_lowering = limit.promised() > limit.cap();
    if let Some(wait) = facts.restore_wait.filter(|_| !limit.is_observing()) {
        let summary =
            format!("Restored from a backup: no pod gets a lease for another {} s", wait.as_secs() + 1);
        return Some((Condition::Restored, summary));
    }
    if let Some(wait) = facts.restored_window.filter(|_| !limit.is_observing()) {
        let summary = format!(
            "Restored from a backup: the rate counts as used up for another {} s",
            wait.as_secs() + 1
        );
        return Some((Condition::Restored, summary));
    }
    if let Some((pod, setting)) = facts.outdated {
        let others = if limit.outdated_pods.len() > 1 { ", and nor can others" } else { "" };
        let summary = format!("Outdated: pod {pod:?} cannot obey {setting}{others}; upgrade its agent");
        return Some((Condition::Outdated, summary));
    }
    Some(match () {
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
                and_held(limit)
            ),
        ),
        () if facts.awaits_a_window => (Condition::Tightening, of_new_window(limit, facts)),
        () if facts.awaits_links => {
            let when = facts.window_left.map_or("once every pod has heard of them".into(), |left| {
                format!("in {} s", left.as_secs() + 1)
            });
            (
                Condition::Tightening,
                format!("Tightening: its new links are enforced {when}{}", and_held(limit)),
            )
        }
        () if is_lowering && limit.counts_cost() && (limit.max_rate.is_some() || states.recalling() > 0) => (
            Condition::Lowering,
            format!("Lowering to {cap}: calls that cost {} still count{}", limit.granted(), and_held(limit)),
        ),
        () if is_lowering && limit.max_rate.is_some() => (
            Condition::Lowering,
            format!(
                "Lowering to {cap}: {} still in the window{}",
                counted(limit.granted(), "call is", "calls are"),
                and_held(limit)
            ),
        ),
        () if is_lowering && states.recalling() > 0 => (
            Condition::Lowering,
            format!(
                "Lowering to {cap}: {} still draining{}",
                counted(states.recalling(), "call", "calls"),
                and_held(limit)
            ),
        ),
        () if is_lowering && states.silent() > 0 => {
            (Condition::Lowering, format!("Lowering to {cap}: {}", held(limit)))
        }
        () if !limit.enforced() && limit.max_rate.is_some() => (
            Condition::Tightening,
            format!("Tightening: the window has more calls than the new settings allow{}", and_held(limit)),
        ),
        () if !limit.enforced() => (
            Condition::Tightening,
            format!("Tightening: some pods do not obey the new settings yet{}", and_held(limit)),
        ),
        () if limit.cap() == 0 => {
            (Condition::Paused, "Paused: the cap is 0, so every call is refused".into())
        }
        () => return None,
    })
}

fn of_new_window(limit: &v1::Limit, facts: &Facts) -> String {
    let (asked, in_force) = (limit.cap_or_rate(), &limit.rate_in_force);
    let when = match facts.window_left {
        Some(left) => format!("in {} s", left.as_secs() + 1),
        None => "a window after every pod has heard of it".into(),
    };
    let meanwhile =
        if asked == *in_force { String::new() } else { format!(", and {in_force} applies until then") };
    format!("Tightening: {asked} is enforced {when}{meanwhile}{}", and_held(limit))
}

/// Where the vendor, or the control plane, answers badly or not at all.
fn of_answers(limit: &v1::Limit, recent: &Activity) -> Finding {
    let is_many = |calls| calls > FEW_CALLS && recent.part_of_ended(calls) >= MANY_ENDED_BADLY;
    let of_ended = |calls| percent(recent.part_of_ended(calls));
    let (cap, unanswered) = (limit.cap_or_rate(), recent.part_of_offered(recent.unanswered()));
    let pushback = |text| (Condition::Pushback, format!("Vendor pushes back: {text}"));
    Some(match limit.soft_target {
        _ if limit.paused_for.is_some() => (
            Condition::VendorPaused,
            format!("Paused by the vendor: calls resume in {} s", seconds(limit.paused_for).ceil()),
        ),
        _ if recent.unanswered() > FEW_CALLS && unanswered >= MANY_REFUSED => (
            Condition::Unanswered,
            format!(
                "Control plane in trouble: {} of calls were refused because pods could not reach it in time",
                percent(unanswered)
            ),
        ),
        _ if is_many(recent.timed_out()) && limit.max_rate.is_some() => {
            (Condition::TimingOut, format!("Calls time out: {} of them", of_ended(recent.timed_out())))
        }
        _ if is_many(recent.abandoned()) => (
            Condition::TimingOut,
            format!(
                "Calls time out: {} of them, so the vendor may be working on more than {cap}; raise the timeout, or set finish_abandoned",
                of_ended(recent.timed_out())
            ),
        ),
        _ if is_many(recent.timed_out()) => (
            Condition::TimingOut,
            format!(
                "Calls time out: {} of them, and they keep their permits until the vendor is done",
                of_ended(recent.timed_out())
            ),
        ),
        Some(target) => pushback(format!(
            "the soft target is {target} of {cap}, and demand is {}{}",
            limit.demand(),
            and_refused(recent)
        )),
        None if limit.paused_keys() > 0 => {
            pushback(format!("{} paused", counted(limit.paused_keys(), "key is", "keys are")))
        }
        None if is_many(recent.pushed_back()) => {
            let adapts = limit.on_pushback.parse() == Ok(OnPushback::Adapt);
            let remedy = if adapts { "" } else { "; lower the cap, or set on_pushback to adapt" };
            pushback(format!("it turns away {} of calls{remedy}", of_ended(recent.pushed_back())))
        }
        None => return None,
    })
}

/// Where there are too few permits, and why.
fn of_room(limit: &v1::Limit, recent: &Activity, facts: &Facts) -> Finding {
    let (cap, demand, silent) =
        (limit.cap(), limit.demand(), limit.permit_states.unwrap_or_default().silent());
    let is_refusing = is_refusing(recent);
    let is_short = limit.saturated() && (is_refusing || limit.waiting() > 0);
    let caps_keys = limit.keys() > 0 && (limit.per_key_max.is_some() || !limit.key_overrides.is_empty());
    // One class or key can want more than the whole cap, and leave most of that unused.
    let has_room = demand <= cap || limit.granted() <= cap / 2;
    let is_short_in_part = is_short && has_room && (!limit.classes.is_empty() || caps_keys);
    let effects =
        format!("demand is {demand} for {}{}{}", limit.cap_or_rate(), and_refused(recent), and_held(limit));
    // A slow call takes no more of a rate than a quick one.
    Some(match slowness(recent, facts).filter(|_| limit.max_rate.is_none()) {
        _ if silent > 0 && demand <= cap => {
            (Condition::Silent, format!("Short of permits: {}{}", held(limit), and_refused(recent)))
        }
        Some(slowness) if demand > cap || is_refusing => {
            (Condition::SlowVendor, format!("Slow vendor: {slowness}; {effects}"))
        }
        _ if is_short_in_part => {
            (Condition::Saturated, format!("Saturated in part: a class or a key has no more room; {effects}"))
        }
        _ if demand > cap => (Condition::Saturated, format!("Saturated: {effects}{}", more_traffic(recent))),
        _ if is_refusing => {
            (Condition::Refusing, format!("Refusing some: {effects}{}", more_traffic(recent)))
        }
        _ => return None,
    })
}

/// Where the limit has room, and its calls are refused by a link.
fn of_links(facts: &Facts) -> Finding {
    let (link, recent) = facts.refusing_link.filter(|(_, recent)| is_refusing(recent))?;
    let part = percent(recent.part_of_offered(recent.refused()));
    Some((Condition::HeldBack, format!("Held back by a link: \"{link}\" refuses {part} of its calls")))
}

fn is_refusing(recent: &Activity) -> bool {
    recent.refused() > FEW_CALLS && recent.part_of_offered(recent.refused()) >= MANY_REFUSED
}

fn slowness(recent: &Activity, facts: &Facts) -> Option<String> {
    let ((since_last, usual), lately) =
        (facts.standstill?, Duration::from_secs_f64(seconds(recent.call_time)));
    if since_last >= STUCK.max(usual * STUCK_CALLS) {
        return Some(format!(
            "no call has ended for {} s, and they usually take {}",
            since_last.as_secs(),
            time(usual)
        ));
    }
    (lately >= usual.mul_f64(SLOWER)).then(|| format!("calls take {}, usually {}", time(lately), time(usual)))
}

fn more_traffic(recent: &Activity) -> String {
    let usual = recent.usual_call_rate.filter(|usual| recent.call_rate() >= BUSIER * usual);
    let text =
        |usual| format!("; more traffic: {} calls/s, usually {}", number(recent.call_rate()), number(usual));
    usual.map(text).unwrap_or_default()
}

fn and_refused(recent: &Activity) -> String {
    match recent.refused() {
        0 => String::new(),
        calls => format!(", with {} of calls refused", percent(recent.part_of_offered(calls))),
    }
}

fn held(limit: &v1::Limit) -> String {
    let silent = limit.permit_states.unwrap_or_default().silent();
    format!("{} held for silent pods", counted(silent, "permit is", "permits are"))
}

fn and_held(limit: &v1::Limit) -> String {
    if limit.permit_states.is_some_and(|it| it.silent() > 0) {
        format!(", and {}", held(limit))
    } else {
        String::new()
    }
}

fn counted(count: u32, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
