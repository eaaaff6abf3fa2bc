//! What a node counts as it happens.

use fleetcap_proto::v1::{ToAgent, ToLeader};
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, exponential_buckets};

pub struct Metrics {
    pub disk_write_seconds: Histogram,
    messages: IntCounterVec,
    permit_messages: IntCounter,
    upkeep_messages: IntCounter,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let disk =
            HistogramOpts::new("fleetcap_disk_write_seconds", "Time to write and sync one batch of the log.");
        let help = "Messages between agents and this leader, both ways: those that move permits, and upkeep.";
        let messages = IntCounterVec::new(Opts::new("fleetcap_agent_messages_total", help), &["kind"])?;
        Ok(Self {
            disk_write_seconds: Histogram::with_opts(disk.buckets(exponential_buckets(0.00025, 2.0, 15)?))?,
            permit_messages: messages.with_label_values(&["permits"]),
            upkeep_messages: messages.with_label_values(&["upkeep"]),
            messages,
        })
    }

    pub fn count_received(&self, message: &ToLeader) {
        self.count(message.moves_permits());
    }

    pub fn count_sent(&self, message: &ToAgent) {
        self.count(message.moves_permits());
    }

    fn count(&self, moves_permits: bool) {
        if moves_permits { self.permit_messages.inc() } else { self.upkeep_messages.inc() }
    }

    pub fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        registry.register(Box::new(self.disk_write_seconds.clone()))?;
        registry.register(Box::new(self.messages.clone()))
    }
}
