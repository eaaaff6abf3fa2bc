//! A client's Prometheus metrics.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    lock::Mutex,
    pool::{LeaseStatus, Mishap, PoolGroup, Totals},
};
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
    core::{Collector, MetricVec, MetricVecBuilder},
};

use crate::{Outcome, Reason, call::Ending};

const LABELS: &[&str] = &["limit", "class"];
const WAIT_BUCKETS: &[f64] = &[0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 1.0, 5.0];
const HOLD_BUCKETS: &[f64] =
    &[0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];

pub struct Metrics {
    /// Held from a scrape's first reading, so that no counter is set from an older one.
    scrape: Mutex<()>,
    /// Held for any use of a series by its labels. Their own locks are parking_lot's, and a wait for one of those is not
    /// safe across a fork.
    registry: Mutex<Registry>,
    permits: GaugeVec,
    in_flight: GaugeVec,
    queued: GaugeVec,
    oldest_wait: GaugeVec,
    local_cap: GaugeVec,
    outage_cap: GaugeVec,
    unleased_calls: GaugeVec,
    lease_state: GaugeVec,
    admitted: IntCounterVec,
    would_reject: IntCounterVec,
    rejected: IntCounterVec,
    calls: IntCounterVec,
    outcomes: IntCounterVec,
    long_holds: IntCounterVec,
    wait: HistogramVec,
    hold: HistogramVec,
}

/// One class's series, looked up once so that calls need not.
pub struct ClassMetrics {
    pub rejected: [IntCounter; Reason::ALL.len()],
    pub calls: [IntCounter; Ending::NAMES.len()],
    pub long_holds: IntCounter,
    outcomes: [IntCounter; Outcome::NAMES.len()],
    pub wait: Histogram,
    pub hold: Histogram,
}

/// What one limit's pools have now.
pub struct LimitReading<'a> {
    pub name: &'a str,
    pub local_cap: Option<u32>,
    pub lease: Option<LeaseReading>,
    pub by_class: BTreeMap<Arc<str>, Totals>,
}

pub struct LeaseReading {
    pub state: &'static str,
    pub outage_cap: u32,
    pub unleased_calls: u64,
}

impl LeaseReading {
    const STATES: [&str; 7] =
        ["starting", "valid", "holding", "none", "unknown_limit", "unauthorized", "shutting_down"];

    pub fn of(group: &PoolGroup) -> Self {
        let (guard, now) = (&group.guard, SystemClock.now());
        let state = match guard.status() {
            LeaseStatus::Starting => "starting",
            LeaseStatus::Leased if now < guard.valid_until() => "valid",
            LeaseStatus::Leased if guard.check(now).is_ok() => "holding",
            LeaseStatus::Leased | LeaseStatus::NoLease => "none",
            LeaseStatus::UnknownLimit => "unknown_limit",
            LeaseStatus::Unauthorized => "unauthorized",
            LeaseStatus::ShuttingDown => "shutting_down",
        };
        Self { state, outage_cap: group.outage.calls(), unleased_calls: group.unleased_calls(now) }
    }
}

impl ClassMetrics {
    pub fn count(&self, mishap: Mishap) {
        let [_, pushed_back, failed, timed_out] = &self.outcomes;
        match mishap {
            Mishap::PushedBack(_) => pushed_back.inc(),
            Mishap::Failed => failed.inc(),
            Mishap::TimedOut { .. } => timed_out.inc(),
        }
    }
}

impl Metrics {
    pub fn new() -> Self {
        Self::register().expect("the names are valid, and differ")
    }

    fn register() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let gauge = |name, help| register(&registry, GaugeVec::new(Opts::new(name, help), LABELS));
        let counter = |name, help, more: &[&str]| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), &[LABELS, more].concat()))
        };
        let histogram = |name, help, buckets: &[f64]| {
            register(
                &registry,
                HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), LABELS),
            )
        };
        Ok(Self {
            permits: gauge("fleetcap_permits", "Permits that this pod holds, busy or idle.")?,
            in_flight: gauge("fleetcap_in_flight", "Calls running.")?,
            queued: gauge("fleetcap_queued", "Callers waiting for a permit.")?,
            oldest_wait: gauge("fleetcap_oldest_wait_seconds", "How long the first of them has waited.")?,
            local_cap: gauge("fleetcap_local_cap", "This pod's own cap on the limit.")?,
            outage_cap: gauge("fleetcap_outage_cap", "Calls that this pod may run with no valid lease.")?,
            unleased_calls: gauge("fleetcap_unleased_calls", "Calls running with no valid lease's permit.")?,
            lease_state: register(
                &registry,
                GaugeVec::new(
                    Opts::new("fleetcap_lease_state", "1 for the state that the lease is in."),
                    &["limit", "state"],
                ),
            )?,
            admitted: counter("fleetcap_admitted_total", "Calls let through.", &[])?,
            would_reject: counter(
                "fleetcap_would_reject_total",
                "Calls that only observe let through.",
                &[],
            )?,
            rejected: counter("fleetcap_rejected_total", "Calls refused.", &["reason"])?,
            calls: counter("fleetcap_calls_total", "Supervised calls, by how they ended.", &["outcome"])?,
            outcomes: counter(
                "fleetcap_outcomes_total",
                "Calls, by what the vendor made of them.",
                &["outcome"],
            )?,
            long_holds: counter("fleetcap_long_holds_total", "Permits held suspiciously long.", &[])?,
            wait: histogram("fleetcap_wait_seconds", "Time waited for a permit, sampled.", WAIT_BUCKETS)?,
            hold: histogram("fleetcap_hold_seconds", "Time a permit was held, sampled.", HOLD_BUCKETS)?,
            scrape: Mutex::default(),
            registry: Mutex::new(registry),
        })
    }

    pub fn for_class(&self, limit: &str, class: &str) -> Arc<ClassMetrics> {
        let _registry = self.registry.lock();
        Arc::new(ClassMetrics {
            rejected: Reason::ALL
                .map(|reason| self.rejected.with_label_values(&[limit, class, reason.as_str()])),
            calls: Ending::NAMES.map(|outcome| self.calls.with_label_values(&[limit, class, outcome])),
            outcomes: self.outcomes_of(limit, class),
            long_holds: self.long_holds.with_label_values(&[limit, class]),
            wait: self.wait.with_label_values(&[limit, class]),
            hold: self.hold.with_label_values(&[limit, class]),
        })
    }

    fn outcomes_of(&self, limit: &str, class: &str) -> [IntCounter; Outcome::NAMES.len()] {
        Outcome::NAMES.map(|outcome| self.outcomes.with_label_values(&[limit, class, outcome]))
    }

    /// Removes every series of a limit.
    pub fn forget(&self, limit: &str) {
        let _locks = (self.scrape.lock(), self.registry.lock());
        let Self { permits, in_flight, queued, oldest_wait, local_cap, outage_cap, unleased_calls, .. } =
            self;
        [permits, in_flight, queued, oldest_wait, local_cap, outage_cap, unleased_calls, &self.lease_state]
            .into_iter()
            .for_each(|gauges| remove_series(gauges, limit));
        [&self.admitted, &self.would_reject, &self.rejected, &self.calls, &self.outcomes, &self.long_holds]
            .into_iter()
            .for_each(|counters| remove_series(counters, limit));
        [&self.wait, &self.hold].into_iter().for_each(|histograms| remove_series(histograms, limit));
    }

    pub fn encode<'a>(&self, readings: impl Iterator<Item = LimitReading<'a>>) -> String {
        let _scrape = self.scrape.lock();
        let readings: Vec<_> = readings.collect();
        let registry = self.registry.lock();
        for LimitReading { name, local_cap, lease, by_class } in readings {
            if let Some(cap) = local_cap {
                self.local_cap.with_label_values(&[name, ""]).set(cap.into());
            }
            if let Some(LeaseReading { state, outage_cap, unleased_calls }) = lease {
                self.outage_cap.with_label_values(&[name, ""]).set(outage_cap.into());
                self.unleased_calls.with_label_values(&[name, ""]).set(unleased_calls as f64);
                for each in LeaseReading::STATES {
                    self.lease_state.with_label_values(&[name, each]).set((each == state).into());
                }
            }
            for (class, totals) in by_class {
                let labels = &[name, &class];
                self.permits.with_label_values(labels).set(totals.permits as f64);
                self.in_flight.with_label_values(labels).set(totals.running as f64);
                self.queued.with_label_values(labels).set(totals.waiting as f64);
                let waited = totals.waiting_since.map(|since| SystemClock.now().since(since));
                self.oldest_wait.with_label_values(labels).set(waited.unwrap_or_default().as_secs_f64());
                // The hot path does not count the calls that end well.
                let outcomes = self.outcomes_of(name, &class);
                let counted = outcomes.iter().map(IntCounter::get).sum::<u64>();
                outcomes[0].inc_by(totals.admitted.saturating_sub(totals.running + counted));
                for (counters, total) in
                    [(&self.admitted, totals.admitted), (&self.would_reject, totals.would_refuse)]
                {
                    let counter = counters.with_label_values(labels);
                    counter.inc_by(total.saturating_sub(counter.get()));
                }
            }
        }
        // To Prometheus an empty label is the same as none.
        TextEncoder::new()
            .encode_to_string(&registry.gather())
            .unwrap_or_default()
            .replace("{class=\"\",", "{")
    }
}

fn remove_series<T: MetricVecBuilder>(all: &MetricVec<T>, limit: &str) {
    for series in all.collect().iter().flat_map(|family| family.get_metric()) {
        let labels: HashMap<_, _> = series.get_label().iter().map(|it| (it.name(), it.value())).collect();
        if labels.get("limit") == Some(&limit) {
            // It fails only if the series is already gone.
            let _ = all.remove(&labels);
        }
    }
}

fn register<T: Collector + Clone + 'static>(
    registry: &Registry,
    made: prometheus::Result<T>,
) -> prometheus::Result<T> {
    let metric = made?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
