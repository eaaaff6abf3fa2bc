//! A node's Prometheus metrics, as they are read at each scrape.

use std::sync::Arc;

use fleetcap_proto::{Moment, v1};
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};

use super::node::Node;
use crate::{
    leader::Counters,
    replica::{KnownLeader, Replica},
    state::{Limit, public::show_limit},
};

/// How many limits and leases are read at a time, on the task that also renews leases.
const RECORDS_PER_TURN: usize = 1_000;

/// All zeros while the node has yet to join a cluster.
#[derive(Default)]
struct Sample {
    is_leader: bool,
    has_leader: bool,
    term: u64,
    applied_index: u64,
    agents: usize,
    counters: Counters,
}

type Reading = fn(&v1::Limit) -> Option<u32>;

/// A node that does not lead knows only the first two.
const LIMIT_GAUGES: [(&str, &str, Reading); 11] = [
    ("fleetcap_limit_max_concurrent", "The cap.", |limit| limit.max_concurrent),
    ("fleetcap_limit_observing", "1 under observe.", |limit| Some(limit.is_observing().into())),
    ("fleetcap_limit_granted", "Permits that pods hold.", |limit| limit.granted),
    ("fleetcap_limit_in_flight", "Calls running, as pods last reported.", |limit| limit.in_flight),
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

pub async fn scrape(node: Arc<Node>) -> Result<String, String> {
    let sample = node.inspect(|replica, _| Sample::of(replica)).await.unwrap_or_default();
    let members = node.status().await.unwrap_or_default().members;
    let mut limits = Vec::<v1::Limit>::new();
    loop {
        let after = limits.last().map(|last| last.name.clone()).unwrap_or_default();
        let more = node.inspect(move |replica, now| limits_after(replica, now, &after)).await;
        let Some(more) = more.filter(|more| !more.is_empty()) else { break };
        limits.extend(more);
    }
    let encode = move || {
        let registry = Registry::new();
        node.metrics.register(&registry)?;
        register_node(&registry, &node, &sample, &members)?;
        register_members(&registry, if sample.is_leader { &members } else { &[] })?;
        register_limits(&registry, &limits)?;
        TextEncoder::new().encode_to_string(&registry.gather())
    };
    let encoded = tokio::task::spawn_blocking(encode).await.map_err(|problem| problem.to_string())?;
    encoded.map_err(|problem| problem.to_string())
}

impl Sample {
    fn of(replica: &Replica) -> Self {
        let leader = replica.leader();
        Self {
            is_leader: leader.is_some(),
            has_leader: !matches!(replica.known_leader(), KnownLeader::None | KnownLeader::Elected),
            term: replica.term(),
            applied_index: replica.applied_index(),
            agents: leader.map_or(0, |leader| leader.sessions().stream_count()),
            counters: leader.map(|leader| leader.counters()).unwrap_or_default(),
        }
    }
}

fn limits_after(replica: &Replica, now: Moment, after: &str) -> Vec<v1::Limit> {
    let (view, mut records) = (replica.view(now), 0);
    let some = replica.state().limits.live_after(after).take_while(|(_, limit)| {
        let has_room = records < RECORDS_PER_TURN;
        records += 1 + limit.leases.len();
        has_room
    });
    let show = |(name, limit): (_, &Limit)| match &view {
        // The gauge of leases counts the silent ones too.
        Some(view) => v1::Limit { pods: Some(limit.leases.len() as u32), ..view.limit(name, limit) },
        None => show_limit(name, limit),
    };
    some.map(show).collect()
}

fn register_node(
    registry: &Registry,
    node: &Node,
    sample: &Sample,
    members: &[v1::Member],
) -> prometheus::Result<()> {
    let stands_alone = node.introduction.stands_alone && members.len() > 1;
    let gauges = [
        ("fleetcap_raft_is_leader", "1 if this node leads.", sample.is_leader.into()),
        ("fleetcap_raft_has_leader", "1 if this node knows of a leader.", sample.has_leader.into()),
        ("fleetcap_raft_term", "The Raft term.", sample.term),
        ("fleetcap_raft_applied_index", "The last log entry applied.", sample.applied_index),
        ("fleetcap_agents", "Agents with a stream to this leader.", sample.agents as u64),
        (
            "fleetcap_node_stands_alone",
            "1 if it has other members, and no --join or --peer.",
            stands_alone.into(),
        ),
    ];
    for (name, help, value) in gauges {
        let gauge = IntGauge::new(name, help)?;
        gauge.set(value as i64);
        registry.register(Box::new(gauge))?;
    }
    let expired = IntCounter::new("fleetcap_leases_expired_total", "Leases expired in this leader's term.")?;
    expired.inc_by(sample.counters.expiries);
    registry.register(Box::new(expired))?;

    let help =
        "When the certificate that this node serves expires, and the last of the roots that it trusts.";
    let expiry =
        IntGaugeVec::new(Opts::new("fleetcap_certificate_expiry_timestamp_seconds", help), &["kind"])?;
    if let Some(times) = node.certificates.as_ref().map(|certificates| certificates.get()) {
        expiry.with_label_values(&["node"]).set(times.own);
        times.roots.inspect(|time| expiry.with_label_values(&["roots"]).set(*time));
    }
    registry.register(Box::new(expiry))
}

fn register_members(registry: &Registry, members: &[v1::Member]) -> prometheus::Result<()> {
    let gauges = |name, help| IntGaugeVec::new(Opts::new(name, help), &["node"]);
    let reachable = gauges("fleetcap_member_reachable", "1 if the leader has just heard from the member.")?;
    let lag = gauges("fleetcap_member_lag", "Log entries that a reachable member lacks.")?;
    for member in members {
        reachable.with_label_values(&[&member.node_id]).set(member.reachable().into());
        member.lag.inspect(|entries| lag.with_label_values(&[&member.node_id]).set((*entries).into()));
    }
    registry.register(Box::new(reachable))?;
    registry.register(Box::new(lag))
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
