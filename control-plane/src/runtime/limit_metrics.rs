//! The Prometheus series of each limit.

use fleetcap_proto::{Rate, v1};
use prometheus::{GaugeVec, IntCounterVec, IntGaugeVec, Opts, Registry};

use crate::insight::{CallCounts, seconds};

/// Only a leader has the counts.
pub type LimitReading = (v1::Limit, Option<CallCounts>);

type Reading = fn(&v1::Limit) -> Option<u32>;

/// A node that does not lead knows only the first five.
const LIMIT_GAUGES: [(&str, &str, Reading); 16] = [
    ("fleetcap_limit_max_concurrent", "The cap.", |limit| limit.max_concurrent),
    ("fleetcap_limit_max_rate", "The most calls in a rate's window.", |limit| Some(rate(limit)?.calls)),
    ("fleetcap_limit_window_seconds", "That window, rounded down.", |limit| {
        Some(rate(limit)?.window.as_secs() as u32)
    }),
    ("fleetcap_limit_observing", "1 under observe.", |limit| Some(limit.is_observing().into())),
    ("fleetcap_limit_counts_cost", "1 if a call takes as many permits as its cost.", |limit| {
        Some(limit.counts_cost().into())
    }),
    ("fleetcap_limit_granted", "Permits that pods hold.", |limit| limit.granted),
    ("fleetcap_limit_in_flight", "Calls running, or in a rate's window, as pods last reported.", |limit| {
        limit.in_flight
    }),
    ("fleetcap_limit_waiting", "Callers waiting, as pods last reported.", |limit| limit.waiting),
    ("fleetcap_limit_demand", "Calls that would be in flight with no cap.", |limit| limit.demand),
    ("fleetcap_limit_leases", "Leases on the limit.", |limit| limit.pods),
    ("fleetcap_limit_enforced", "0 under observe, and while a lowering drains.", |limit| {
        limit.enforced.map(u32::from)
    }),
    ("fleetcap_limit_worst_case", "The cap plus the pods' outage caps, if any has one.", |limit| {
        limit.worst_case.map(|calls| calls.try_into().unwrap_or(u32::MAX))
    }),
    ("fleetcap_limit_unleased_calls", "Calls that run on outage caps, as pods last reported.", |limit| {
        limit.unleased_calls.map(|calls| calls.try_into().unwrap_or(u32::MAX))
    }),
    ("fleetcap_limit_keys", "Keys in use.", |limit| limit.keys),
    ("fleetcap_limit_soft_target", "What the vendor seems to take: the cap, or less under adapt.", |limit| {
        limit.enforced.and(limit.soft_target.or(Some(limit.cap())))
    }),
    ("fleetcap_limit_paused_keys", "Keys that the vendor has asked to wait.", |limit| limit.paused_keys),
];

type Measure = fn(&v1::Limit) -> f64;

const MEASURES: [(&str, &str, Measure); 4] = [
    ("fleetcap_limit_call_rate", "Calls offered a second, over the last 10 s.", |limit| {
        limit.activity.unwrap_or_default().call_rate()
    }),
    ("fleetcap_limit_call_seconds", "The mean time that a permit was held, over the last 10 s.", |limit| {
        limit.activity.and_then(|it| it.call_time).map_or(f64::NAN, |time| seconds(Some(time)))
    }),
    ("fleetcap_limit_wait_seconds", "The mean wait for a permit, over the last 10 s.", |limit| {
        seconds(limit.activity.and_then(|it| it.wait_time))
    }),
    (
        "fleetcap_limit_paused_seconds",
        "How much longer the vendor has asked the whole limit to wait.",
        |limit| seconds(limit.paused_for),
    ),
];

type ClassReading = fn(&v1::Usage) -> Option<u32>;

const CLASS_GAUGES: [(&str, &str, ClassReading); 4] = [
    ("fleetcap_class_granted", "Permits that pods hold for the class.", |class| class.granted),
    ("fleetcap_class_in_flight", "The class's calls running, as pods last reported.", |class| {
        class.in_flight
    }),
    ("fleetcap_class_waiting", "The class's callers waiting, as pods last reported.", |class| class.waiting),
    ("fleetcap_class_demand", "The class's calls that would be in flight with no cap.", |class| class.demand),
];

type Count = fn(&CallCounts) -> u64;

const COUNTERS: [(&str, &str, Count); 3] = [
    ("fleetcap_limit_admitted_total", "Calls let through in this leader's term.", |calls| calls.admitted),
    ("fleetcap_limit_refused_total", "Calls refused for want of a permit in this leader's term.", |calls| {
        calls.refused
    }),
    (
        "fleetcap_limit_would_refuse_total",
        "Calls that only observe let through in this leader's term.",
        |calls| calls.would_refuse,
    ),
];

const OUTCOMES: [(&str, Count); 4] = [
    ("ok", |calls| calls.ok),
    ("pushed_back", |calls| calls.pushed_back),
    ("failed", |calls| calls.failed),
    ("timed_out", |calls| calls.timed_out),
];

pub fn register(registry: &Registry, readings: &[LimitReading]) -> prometheus::Result<()> {
    let limits = || readings.iter().map(|(limit, _)| limit);
    for (name, help, read) in LIMIT_GAUGES {
        let gauges = IntGaugeVec::new(Opts::new(name, help), &["limit"])?;
        for limit in limits() {
            read(limit).inspect(|value| gauges.with_label_values(&[&limit.name]).set((*value).into()));
        }
        registry.register(Box::new(gauges))?;
    }
    for (name, help, read) in CLASS_GAUGES {
        let gauges = IntGaugeVec::new(Opts::new(name, help), &["limit", "class"])?;
        for (limit, class) in
            limits().flat_map(|limit| limit.class_usage.iter().map(move |class| (limit, class)))
        {
            read(class)
                .inspect(|value| gauges.with_label_values(&[&limit.name, &class.name]).set((*value).into()));
        }
        registry.register(Box::new(gauges))?;
    }
    let links =
        Opts::new("fleetcap_limit_link", "1 for each other limit that the limit's calls count against.");
    let links = IntGaugeVec::new(links, &["limit", "link"])?;
    for limit in limits() {
        limit.also.iter().for_each(|link| links.with_label_values(&[&limit.name, link]).set(1));
    }
    registry.register(Box::new(links))?;
    register_leaders_own(
        registry,
        readings.iter().filter_map(|(limit, calls)| Some((limit, calls.as_ref()?))),
    )
}

fn rate(limit: &v1::Limit) -> Option<Rate> {
    limit.max_rate.as_ref()?.parse().ok()
}

fn register_leaders_own<'a>(
    registry: &Registry,
    limits: impl Iterator<Item = (&'a v1::Limit, &'a CallCounts)> + Clone,
) -> prometheus::Result<()> {
    for (name, help, read) in MEASURES {
        let gauges = GaugeVec::new(Opts::new(name, help), &["limit"])?;
        for (limit, _) in limits.clone() {
            gauges.with_label_values(&[&limit.name]).set(read(limit));
        }
        registry.register(Box::new(gauges))?;
    }
    for (name, help, read) in COUNTERS {
        let counters = IntCounterVec::new(Opts::new(name, help), &["limit"])?;
        limits
            .clone()
            .for_each(|(limit, calls)| counters.with_label_values(&[&limit.name]).inc_by(read(calls)));
        registry.register(Box::new(counters))?;
    }
    let outcomes = Opts::new("fleetcap_limit_outcomes_total", "How calls ended in this leader's term.");
    let outcomes = IntCounterVec::new(outcomes, &["limit", "outcome"])?;
    let conditions = Opts::new("fleetcap_limit_condition", "1 for the condition that the limit is in.");
    let conditions = IntGaugeVec::new(conditions, &["limit", "condition"])?;
    for (limit, calls) in limits {
        conditions.with_label_values(&[&limit.name, &limit.condition]).set(1);
        for (outcome, read) in OUTCOMES {
            outcomes.with_label_values(&[&limit.name, outcome]).inc_by(read(calls));
        }
    }
    registry.register(Box::new(outcomes))?;
    registry.register(Box::new(conditions))
}
