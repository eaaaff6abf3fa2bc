//! The same seeded calls against an ideal pool, a static split, a Redis semaphore and fleetcap.

use std::{path::PathBuf, time::Duration};

use fleetcap_tests::{
    arrivals::{Call, Workload},
    pooling::{
        MAX_WAIT, QUEUE_LIMIT, SPARSE, Score, Served, WARM_UP, WORKLOADS, ideal_pool, static_split, wait_of,
    },
    quantiles,
    real::{Fleet, Vendor, embed_at, node_metric},
};
use tokio::time::{Instant, sleep};

use crate::{
    chart,
    limiters::{Limiter, RedisServer},
    replay::replay,
    usage::{cpu_time, percent, pid},
};

#[derive(clap::Args)]
pub struct Args {
    /// How long each limiter is scored on each workload
    #[arg(long, default_value = "25s", value_parser = humantime::parse_duration)]
    duration: Duration,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Only the workloads of these names
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Draw the refusals here, as SVG
    #[arg(long)]
    chart: Option<PathBuf>,
}

/// What only a real limiter has.
struct Costs {
    mean: Duration,
    median: Duration,
    p99: Duration,
    /// Among the calls that waited on a message.
    remote_median: Duration,
    /// Of one core: for the coordinator's leader, and for all its processes together.
    cpu: [f64; 2],
}

pub async fn run(args: Args) {
    println!(
        "| Workload | Limiter | Peak | Refused | Utilisation | Fairness | Local | Messages | Upkeep | Mean | p50 | p99 | Remote p50 | Leader's CPU | All CPU |"
    );
    println!("|{}", "---|".repeat(15));
    let mut bars = Vec::new();
    for workload in
        WORKLOADS.iter().filter(|w| args.only.is_empty() || args.only.iter().any(|name| name == w.name))
    {
        let calls = workload.calls(args.seed, WARM_UP + args.duration);
        let (ideal, split) = (ideal_pool(workload, &calls), static_split(workload, &calls));
        // Neither has a queue.
        if !workload.queued {
            print_row(workload, "ideal pool", &ideal, None);
            print_row(workload, "static split", &split, None);
        }
        let (redis, costs) = on_redis(workload, &calls).await;
        print_row(workload, "Redis", &redis, Some(costs));
        let (fleetcap, costs) = on_fleetcap(workload, &calls, false).await;
        print_row(workload, "fleetcap", &fleetcap, Some(costs));
        if workload.name == SPARSE.name {
            let (relayed, costs) = on_fleetcap(workload, &calls, true).await;
            print_row(workload, "fleetcap, relayed", &relayed, Some(costs));
        }
        if workload.erlangs < workload.cap.into() {
            bars.push((*workload, [ideal, split, redis, fleetcap].map(|score| score.refused)));
        }
    }
    if let Some(path) = args.chart {
        std::fs::write(path, chart::draw(&bars)).unwrap();
    }
}

async fn on_redis(workload: &Workload, calls: &[Call]) -> (Score, Costs) {
    let (server, mut pods) = (RedisServer::start().await, Vec::new());
    for _ in 0..workload.pods {
        pods.push(server.pod(&server.address, workload.cap, wait_of(workload)).await);
    }
    let messages = async || [2 * server.round_trips(), 0];
    measure(
        workload,
        calls,
        &pods,
        &Vendor::start().await.unwrap(),
        &[server.process.id().unwrap()],
        messages,
    )
    .await
}

async fn on_fleetcap(workload: &Workload, calls: &[Call], relayed: bool) -> (Score, Costs) {
    let fleet = Fleet::start(crate::program(), 3).await;
    fleet.set_cap(workload.cap).await;
    let (nodes, leader) = (&fleet.cluster.nodes, fleet.cluster.leader().await.unwrap());
    let servers = if relayed { nodes[(leader + 1) % 3].grpc.to_string() } else { fleet.cluster.servers() };
    let (mut clients, mut pods) = (Vec::new(), Vec::new());
    for pod in 0..workload.pods {
        let (client, bulkhead) = embed_at(&servers, &pod.to_string()).await;
        clients.push(client);
        pods.push(if workload.queued { bulkhead.with_queue(QUEUE_LIMIT, MAX_WAIT) } else { bulkhead });
    }
    let count = async |kind| {
        node_metric(&nodes[leader], &format!("fleetcap_agent_messages_total{{kind=\"{kind}\"}}"))
            .await
            .unwrap() as u64
    };
    let messages = async || [count("permits").await, count("upkeep").await];
    let result = measure(
        workload,
        calls,
        &pods,
        &fleet.vendor,
        &[0, 1, 2].map(|step| pid(&nodes[(leader + step) % 3])),
        messages,
    )
    .await;
    assert_eq!(fleet.cluster.leader().await.unwrap(), leader, "an election would have hidden messages");
    for client in clients {
        client.shutdown().await;
    }
    result
}

/// The first of the coordinators leads.
async fn measure(
    workload: &Workload,
    calls: &[Call],
    pods: &[impl Limiter],
    vendor: &Vendor,
    coordinators: &[u32],
    messages: impl AsyncFn() -> [u64; 2],
) -> (Score, Costs) {
    let read = async || {
        let cpu = [&coordinators[..1], coordinators]
            .map(|some| some.iter().copied().map(cpu_time).sum::<Duration>());
        (Instant::now(), cpu, messages().await)
    };
    let meters = async {
        sleep(WARM_UP).await;
        let before = read().await;
        sleep(calls[calls.len() - 1].at - WARM_UP).await;
        let after = read().await;
        (
            [0, 1].map(|kind| percent(after.1[kind] - before.1[kind], after.0 - before.0)),
            [0, 1].map(|kind| after.2[kind] - before.2[kind]),
        )
    };
    let (outcomes, (cpu, messages)) = tokio::join!(
        replay(calls.iter().map(|call| (call.at, call.length, pods[call.pod].clone())), vendor),
        meters
    );

    let mut served = vec![Served::default(); workload.pods];
    let (mut waits, mut remote_waits) = (Vec::new(), Vec::new());
    for (call, outcome) in calls.iter().zip(outcomes).filter(|(call, _)| call.at >= WARM_UP) {
        let Some(admitted) = outcome else { continue };
        served[call.pod].add(call.length, admitted.local);
        waits.push(admitted.waited);
        remote_waits.extend((!admitted.local).then_some(admitted.waited));
    }
    let mean = waits.iter().sum::<Duration>() / waits.len() as u32;
    let ([median, p99], [remote_median]) = (quantiles(waits, [0.5, 0.99]), quantiles(remote_waits, [0.5]));
    (
        Score::new(workload, calls, &served, vendor.counts().peak, messages),
        Costs { mean, median, p99, remote_median, cpu },
    )
}

fn print_row(workload: &Workload, limiter: &str, score: &Score, costs: Option<Costs>) {
    let Score { peak, refused, utilisation, fairness, local, messages, upkeep } = score;
    let costs = costs.map_or(" | | | | | | | |".into(), |Costs { mean, median, p99, remote_median, cpu }| {
        format!("{local:.1}% | {messages:.2} | {upkeep:.2} | {mean:.1?} | {median:.1?} | {p99:.1?} | {remote_median:.1?} | {:.1}% | {:.1}%", cpu[0], cpu[1])
    });
    println!(
        "| {} | {limiter} | {peak} | {refused:.2}% | {utilisation:.1}% | {fairness:.0}% | {costs} |",
        workload.name
    );
}
