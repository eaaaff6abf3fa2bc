//! A node's Prometheus metrics.

use fleetcap_proto::v1::{self, ToAgent, ToLeader};
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
    exponential_buckets,
};

use crate::{
    leader::{Counters, view_settings},
    replica::Replica,
};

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

/// A node that does not lead knows only the first two.
const LIMIT_GAUGES: [(&str, &str, Reading); 9] = [
    ("fleetcap_limit_max_concurrent", "The cap.", |limit| limit.max_concurrent),
    ("fleetcap_limit_observing", "1 under observe.", |limit| Some((limit.mode == "observe").into())),
    ("fleetcap_limit_granted", "Permits that pods hold.", |limit| limit.granted),
    ("fleetcap_limit_in_flight", "Calls running, as pods last reported.", |limit| limit.in_flight),
    ("fleetcap_limit_waiting", "Callers waiting, as pods last reported.", |limit| limit.waiting),
    ("fleetcap_limit_demand", "Calls that would be in flight with no cap.", |limit| limit.demand),
    ("fleetcap_limit_leases", "Leases on the limit.", |limit| limit.pods),
    ("fleetcap_limit_enforced", "0 under observe, and while a lowering drains.", |limit| {
        limit.enforced.map(u32::from)
    }),
    ("fleetcap_limit_keys", "Keys in use.", |limit| limit.keys),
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

type Count = fn(&v1::Limit) -> Option<u64>;

const LIMIT_COUNTERS: [(&str, &str, Count); 2] = [
    ("fleetcap_limit_refused_total", "Calls refused for want of a permit in this leader's term.", |limit| {
        limit.refused
    }),
    (
        "fleetcap_limit_would_refuse_total",
        "Calls that only observe let through in this leader's term.",
        |limit| limit.would_refuse,
    ),
];

impl Sample {
    pub fn of(replica: &Replica) -> Self {
        let leader = replica.leader();
        let live = replica.state().limits_after("").filter(|(_, limit)| !limit.record.deleted);
        let limits = live.map(|(name, limit)| match leader {
            Some(leader) => leader.view_limit(name, limit),
            None => view_settings(name, &limit.record),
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

        register_limits(&registry, sample.as_ref().map_or(&[], |sample| &sample.limits))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

fn register_limits(registry: &Registry, limits: &[v1::Limit]) -> prometheus::Result<()> {
    for (name, help, read) in LIMIT_GAUGES {
        let gauges = IntGaugeVec::new(Opts::new(name, help), &["limit"])?;
        for limit in limits {
            read(limit).inspect(|value| gauges.with_label_values(&[&limit.name]).set((*value).into()));
        }
        registry.register(Box::new(gauges))?;
    }
    for (name, help, read) in LIMIT_COUNTERS {
        let counters = IntCounterVec::new(Opts::new(name, help), &["limit"])?;
        for limit in limits {
            read(limit).inspect(|value| counters.with_label_values(&[&limit.name]).inc_by(*value));
        }
        registry.register(Box::new(counters))?;
    }
    for (name, help, read) in CLASS_GAUGES {
        let gauges = IntGaugeVec::new(Opts::new(name, help), &["limit", "class"])?;
        for (limit, class) in
            limits.iter().flat_map(|limit| limit.class_usage.iter().map(move |class| (limit, class)))
        {
            read(class)
                .inspect(|value| gauges.with_label_values(&[&limit.name, &class.name]).set((*value).into()));
        }
        registry.register(Box::new(gauges))?;
    }
    Ok(())
}
