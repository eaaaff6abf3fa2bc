//! A node's Prometheus metrics, as they are read at each scrape.

use std::sync::Arc;

use fleetcap_proto::{Moment, v1};
use prometheus::{IntCounter, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};

use super::{
    limit_metrics::{self, LimitReading},
    node::Node,
};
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

pub async fn scrape(node: Arc<Node>) -> Result<String, String> {
    let sample = node.inspect(|replica, _| Sample::of(replica)).await.unwrap_or_default();
    let members = node.status().await.unwrap_or_default().members;
    let mut limits = Vec::<LimitReading>::new();
    loop {
        let after = limits.last().map(|(last, _)| last.name.clone()).unwrap_or_default();
        let more = node.inspect(move |replica, now| limits_after(replica, now, &after)).await;
        let Some(more) = more.filter(|more| !more.is_empty()) else { break };
        limits.extend(more);
    }
    let encode = move || {
        let registry = Registry::new();
        node.metrics.register(&registry)?;
        register_node(&registry, &node, &sample, &members)?;
        register_members(&registry, if sample.is_leader { &members } else { &[] })?;
        limit_metrics::register(&registry, &limits)?;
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

fn limits_after(replica: &Replica, now: Moment, after: &str) -> Vec<LimitReading> {
    let (view, mut records) = (replica.view(now), 0);
    let some = replica.state().limits.live_after(after).take_while(|(_, limit)| {
        let has_room = records < RECORDS_PER_TURN;
        records += 1 + limit.leases.len();
        has_room
    });
    let show = |(name, limit): (_, &Limit)| match &view {
        // The gauge of leases counts the silent ones too.
        Some(view) => (
            v1::Limit { pods: Some(limit.leases.len() as u32), ..view.limit(name, limit) },
            Some(view.call_counts(name)),
        ),
        None => (show_limit(name, limit), None),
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
    if let Some(certificates) = node.certificates.as_ref().map(|certificates| certificates.get()) {
        expiry.with_label_values(&["node"]).set(certificates.own_expiry());
        certificates.roots_expiry().inspect(|time| expiry.with_label_values(&["roots"]).set(*time));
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
