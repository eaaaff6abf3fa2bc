//! A client's Prometheus metrics.

use std::sync::{Arc, Mutex, PoisonError};

use fleetcap_agent::clock::{Clock, SystemClock};
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
    core::Collector,
};

use crate::{Reason, call::Outcome, limit::Limit};

const LABELS: &[&str] = &["limit", "class"];
const WAIT_BUCKETS: &[f64] = &[0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 1.0, 5.0];
const HOLD_BUCKETS: &[f64] =
    &[0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];

pub struct Metrics {
    /// Locked while a scrape copies the pools' numbers in.
    registry: Mutex<Registry>,
    permits: GaugeVec,
    in_flight: GaugeVec,
    queued: GaugeVec,
    oldest_wait: GaugeVec,
    local_cap: GaugeVec,
    admitted: IntCounterVec,
    would_reject: IntCounterVec,
    rejected: IntCounterVec,
    calls: IntCounterVec,
    long_holds: IntCounterVec,
    wait: HistogramVec,
    hold: HistogramVec,
}

/// One class's series, looked up once so that calls need not.
pub struct ClassMetrics {
    pub rejected: [IntCounter; Reason::ALL.len()],
    pub calls: [IntCounter; Outcome::NAMES.len()],
    pub long_holds: IntCounter,
    pub wait: Histogram,
    pub hold: Histogram,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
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
            admitted: counter("fleetcap_admitted_total", "Calls let through.", &[])?,
            would_reject: counter(
                "fleetcap_would_reject_total",
                "Calls that only observe let through.",
                &[],
            )?,
            rejected: counter("fleetcap_rejected_total", "Calls refused.", &["reason"])?,
            calls: counter("fleetcap_calls_total", "Supervised calls, by how they ended.", &["outcome"])?,
            long_holds: counter("fleetcap_long_holds_total", "Permits held suspiciously long.", &[])?,
            wait: histogram("fleetcap_wait_seconds", "Time waited for a permit, sampled.", WAIT_BUCKETS)?,
            hold: histogram("fleetcap_hold_seconds", "Time a permit was held, sampled.", HOLD_BUCKETS)?,
            registry: Mutex::new(registry),
        })
    }

    pub fn for_class(&self, limit: &str, class: &str) -> Arc<ClassMetrics> {
        Arc::new(ClassMetrics {
            rejected: Reason::ALL
                .map(|reason| self.rejected.with_label_values(&[limit, class, reason.as_str()])),
            calls: Outcome::NAMES.map(|outcome| self.calls.with_label_values(&[limit, class, outcome])),
            long_holds: self.long_holds.with_label_values(&[limit, class]),
            wait: self.wait.with_label_values(&[limit, class]),
            hold: self.hold.with_label_values(&[limit, class]),
        })
    }

    pub fn encode(&self, limits: &[Arc<Limit>]) -> String {
        let registry = self.registry.lock().unwrap_or_else(PoisonError::into_inner);
        for limit in limits {
            let (name, mut by_class) = (&**limit.gate().limit(), limit.gate().totals());
            if let Some(local_cap) = &limit.source.local_cap {
                self.local_cap.with_label_values(&[name, ""]).set(local_cap.permits().into());
                by_class.entry(Arc::default()).or_default().add_waiters(local_cap);
            }
            for (class, totals) in by_class {
                let labels = &[name, &class];
                self.permits.with_label_values(labels).set(totals.permits as f64);
                self.in_flight.with_label_values(labels).set(totals.running as f64);
                self.queued.with_label_values(labels).set(totals.waiting as f64);
                let waited = totals.waiting_since.map(|since| SystemClock.now().since(since));
                self.oldest_wait.with_label_values(labels).set(waited.unwrap_or_default().as_secs_f64());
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

fn register<T: Collector + Clone + 'static>(
    registry: &Registry,
    made: prometheus::Result<T>,
) -> prometheus::Result<T> {
    let metric = made?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
