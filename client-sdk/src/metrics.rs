//! A client's Prometheus metrics.

use std::sync::{Mutex, PoisonError};

use fleetcap_agent::pool::Pool;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry,
    TextEncoder, core::Collector,
};

use crate::Reason;

const WAIT_BUCKETS: &[f64] = &[0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 1.0, 5.0];
const HOLD_BUCKETS: &[f64] =
    &[0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];

pub struct Metrics {
    /// Locked while a scrape copies the pools' numbers in.
    registry: Mutex<Registry>,
    permits: IntGaugeVec,
    in_flight: IntGaugeVec,
    queued: IntGaugeVec,
    admitted: IntCounterVec,
    rejected: IntCounterVec,
    wait: HistogramVec,
    hold: HistogramVec,
}

/// One limit's series, looked up once so that calls need not.
#[derive(Clone)]
pub struct LimitMetrics {
    pub rejected: [IntCounter; Reason::ALL.len()],
    pub wait: Histogram,
    pub hold: Histogram,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let gauge = |name, help| register(&registry, IntGaugeVec::new(Opts::new(name, help), &["limit"]));
        let counter =
            |name, help, labels| register(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let histogram = |name, help, buckets: &[f64]| {
            register(
                &registry,
                HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), &["limit"]),
            )
        };
        Ok(Self {
            permits: gauge("fleetcap_permits", "Permits that this pod holds, busy or idle.")?,
            in_flight: gauge("fleetcap_in_flight", "Calls that hold a permit.")?,
            queued: gauge("fleetcap_queued", "Callers waiting for a permit.")?,
            admitted: counter("fleetcap_admitted_total", "Calls given a permit.", &["limit"])?,
            rejected: counter("fleetcap_rejected_total", "Calls refused.", &["limit", "reason"])?,
            wait: histogram("fleetcap_wait_seconds", "Time waited for a permit, sampled.", WAIT_BUCKETS)?,
            hold: histogram("fleetcap_hold_seconds", "Time a permit was held, sampled.", HOLD_BUCKETS)?,
            registry: Mutex::new(registry),
        })
    }

    pub fn for_limit(&self, limit: &str) -> LimitMetrics {
        LimitMetrics {
            rejected: Reason::ALL.map(|reason| self.rejected.with_label_values(&[limit, reason.as_str()])),
            wait: self.wait.with_label_values(&[limit]),
            hold: self.hold.with_label_values(&[limit]),
        }
    }

    pub fn encode<'a>(&self, pools: impl Iterator<Item = (&'a str, &'a Pool)>) -> String {
        let registry = self.registry.lock().unwrap_or_else(PoisonError::into_inner);
        for (limit, pool) in pools {
            self.permits.with_label_values(&[limit]).set(pool.permits().into());
            self.in_flight.with_label_values(&[limit]).set(pool.in_flight().into());
            self.queued.with_label_values(&[limit]).set(pool.waiting().0.into());
            let admitted = self.admitted.with_label_values(&[limit]);
            admitted.inc_by(pool.admitted().saturating_sub(admitted.get()));
        }
        TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_default()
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
