//! A node's Prometheus metrics.

use fleetcap_proto::v1::{self, ToAgent, ToLeader};
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
    exponential_buckets,
};

use crate::{leader::Counters, replica::Replica};

/// What is counted as it happens.
pub struct Metrics {
    pub disk_write_seconds: Histogram,
    messages: IntCounterVec,
    permit_messages: IntCounter,
    upkeep_messages: IntCounter,
}

/// What is read from the replica at each scrape.
pub struct Sample {
    is_leader: bool,
    has_leader: bool,
    term: u64,
    applied_index: u64,
    agents: usize,
    counters: Counters,
    limits: Vec<v1::Limit>,
}

type Reading = fn(&v1::Limit) -> Option<u32>;

/// A node that does not lead knows only the first.
const LIMIT_GAUGES: [(&str, &str, Reading); 7] = [
    ("fleetcap_limit_max_concurrent", "The cap.", |limit| limit.max_concurrent),
    ("fleetcap_limit_granted", "Permits that pods hold.", |limit| limit.granted),
    ("fleetcap_limit_in_flight", "Calls running, as pods last reported.", |limit| limit.in_flight),
    ("fleetcap_limit_waiting", "Callers waiting, as pods last reported.", |limit| limit.waiting),
    ("fleetcap_limit_demand", "Calls that would be in flight with no cap.", |limit| limit.demand),
    ("fleetcap_limit_leases", "Leases on the limit.", |limit| limit.pods),
    ("fleetcap_limit_enforced", "0 while a lowering drains.", |limit| limit.enforced.map(u32::from)),
];

impl Sample {
    pub fn of(replica: &Replica) -> Self {
        let leader = replica.leader();
        let live = replica.state().limits_after("").filter(|(_, limit)| !limit.record.deleted);
        let limits = live.map(|(name, limit)| match leader {
            Some(leader) => leader.view_limit(name, limit),
            None => v1::Limit {
                name: name.to_string(),
                max_concurrent: Some(limit.record.max_concurrent),
                ..Default::default()
            },
        });
        Self {
            is_leader: leader.is_some(),
            has_leader: replica.known_leader().is_some(),
            term: replica.term(),
            applied_index: replica.applied_index(),
            agents: leader.map_or(0, |leader| leader.stream_count()),
            counters: leader.map(|leader| leader.counters()).unwrap_or_default(),
            limits: limits.collect(),
        }
    }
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

    /// There is no sample while the node has yet to join a cluster.
    pub fn encode(&self, sample: Option<Sample>) -> prometheus::Result<String> {
        let registry = Registry::new();
        registry.register(Box::new(self.disk_write_seconds.clone()))?;
        registry.register(Box::new(self.messages.clone()))?;
        let gauge = |name, help, read: fn(&Sample) -> u64| {
            let gauge = IntGauge::new(name, help)?;
            gauge.set(sample.as_ref().map_or(0, read) as i64);
            registry.register(Box::new(gauge))
        };
        gauge("fleetcap_raft_is_leader", "1 if this node leads.", |sample| sample.is_leader.into())?;
        gauge("fleetcap_raft_has_leader", "1 if this node knows of a leader.", |sample| {
            sample.has_leader.into()
        })?;
        gauge("fleetcap_raft_term", "The Raft term.", |sample| sample.term)?;
        gauge("fleetcap_raft_applied_index", "The last log entry applied.", |sample| sample.applied_index)?;
        gauge("fleetcap_agents", "Agents with a stream to this leader.", |sample| sample.agents as u64)?;

        let expired =
            IntCounter::new("fleetcap_leases_expired_total", "Leases expired in this leader's term.")?;
        expired.inc_by(sample.as_ref().map_or(0, |sample| sample.counters.expiries));
        registry.register(Box::new(expired))?;

        for (name, help, read) in LIMIT_GAUGES {
            let gauges = IntGaugeVec::new(Opts::new(name, help), &["limit"])?;
            for limit in sample.iter().flat_map(|sample| &sample.limits) {
                read(limit).inspect(|value| gauges.with_label_values(&[&limit.name]).set((*value).into()));
            }
            registry.register(Box::new(gauges))?;
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
