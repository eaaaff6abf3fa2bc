//! The trials' configurations and the hard cases, on real nodes and in real time.

use std::{process::ExitCode, time::Duration};

use fleetcap_sdk::Bulkhead;
use fleetcap_tests::{
    real::{Caller, Vendor, embed_at, node_metric},
    sim::{Fate, Wait, secs},
    trials::{Call, Callers, Config, Run, Verdict, Workers, cases, draw_calls},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    limiters::{Limiter, RedisServer},
    replay::replay,
    stage::{Stage, behind, suits_real_time},
    trials::report,
};

#[derive(clap::Args)]
pub struct Args {
    /// How long each runs
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// How many random configurations to run
    #[arg(long, default_value_t = 20)]
    pub configurations: usize,
    /// Where the search for their seeds begins
    #[arg(long, default_value_t = 0)]
    pub first: u64,
}

pub async fn run_cases(duration: Duration, only: Option<String>) -> ExitCode {
    let mut missed = 0;
    for case in
        cases(duration).iter().filter(|case| only.as_ref().is_none_or(|words| case.name.contains(words)))
    {
        let outcome = case.judge(&on_fleetcap(&case.config, &case.calls, &case.workers, duration).await);
        missed += u8::from(outcome.is_err());
        println!(
            "{}{}\n{}",
            case.name,
            if outcome.is_err() { ": MISSED" } else { "" },
            outcome.unwrap_or_else(|it| it)
        );
    }
    ExitCode::from(missed)
}

/// Redis and fleetcap run at the same time, so that both have the same noise.
pub async fn run_beside_redis(Args { duration, configurations, first }: Args) -> ExitCode {
    let mut all = Vec::new();
    for config in (first..).map(Config::draw).filter(|it| suits_redis(it, duration)).take(configurations) {
        let calls = draw_calls(&config, duration);
        let (ours, redis) =
            tokio::join!(on_fleetcap(&config, &calls, &[], duration), on_redis(&config, &calls));
        let verdict = Verdict::against(&config, duration, &calls, &ours, &redis);
        eprintln!("{config}\n{verdict}");
        all.push((config, verdict));
    }
    report(all)
}

/// The Redis semaphore has no classes or key caps, and no call that only tries.
fn suits_redis(config: &Config, span: Duration) -> bool {
    let is_plain = config.settings.classes.is_empty() && config.settings.per_key_max.is_none();
    is_plain && suits_real_time(config, span) && !matches!(config.callers, Callers::All(Wait::Try))
}

async fn on_redis(config: &Config, calls: &[Call]) -> Run {
    let (server, mut links, mut pods) = (RedisServer::start().await, Vec::new(), Vec::new());
    for (pod, round_trip) in config.round_trips.iter().enumerate() {
        let address = behind(&server.address, *round_trip, &mut links).await;
        pods.push(server.pod(&address, config.settings.max_concurrent, config.wait_of(pod)).await);
    }
    sleep(secs(3)).await;
    let fates = offer(calls, |call| pods[call.pod].clone(), &Vendor::start().await.unwrap()).await;
    Run { fates, messages: [2 * server.round_trips(), 0], commits: 0 }
}

async fn on_fleetcap(config: &Config, calls: &[Call], workers: &[Workers], span: Duration) -> Run {
    let stage = Stage::start(&crate::program(), config).await;
    let (fleet, leader, mut starting) = (&stage.fleet, stage.leader(), JoinSet::new());
    for (pod, address) in stage.servers.iter().cloned().enumerate() {
        starting.spawn(async move { (pod, embed_at(address.as_str(), &pod.to_string()).await.1) });
    }
    let mut pods = starting.join_all().await;
    pods.sort_by_key(|(pod, _)| *pod);
    let bulkhead = |pod: usize, wait| match wait {
        Wait::Queue { limit, max_wait } => pods[pod].1.clone().with_queue(limit, max_wait),
        Wait::Try | Wait::Borrow => pods[pod].1.clone(),
    };
    let read = async |series: &str| node_metric(leader, series).await.unwrap() as u64;
    let meters = async || {
        let messages = async |kind| read(&format!("fleetcap_agent_messages_total{{kind=\"{kind}\"}}")).await;
        [messages("permits").await, messages("upkeep").await, read("fleetcap_raft_applied_index").await]
    };
    sleep(secs(1)).await;

    let (before, began, mut working) = (meters().await, Instant::now(), JoinSet::new());
    for (seed, worker) in (0..).zip(workers.iter().flat_map(|group| std::iter::repeat_n(*group, group.count)))
    {
        let caller = Caller::new(fleet.vendor.address(), "worker");
        working.spawn(work(worker, seed, bulkhead(worker.pod, worker.wait), caller, began, span));
    }
    let named =
        |call: &Call| bulkhead(call.pod, call.wait).with_class(&call.name.class).with_key(&call.name.key);
    let mut fates = offer(calls, named, &fleet.vendor).await;
    fates.extend(working.join_all().await.into_iter().flatten());
    assert!(fleet.vendor.counts().peak <= config.settings.max_concurrent, "the cap broke");
    let after = meters().await;
    let [permits, upkeep, commits] = [0, 1, 2].map(|meter| after[meter] - before[meter]);
    Run { fates, messages: [permits, upkeep], commits }
}

async fn offer<L: Limiter>(calls: &[Call], limiter_for: impl Fn(&Call) -> L, vendor: &Vendor) -> Vec<Fate> {
    let outcomes = replay(calls.iter().map(|call| (call.at, call.length, limiter_for(call))), vendor).await;
    let waits = outcomes.into_iter().map(|it| it.map(|it| if it.local { Duration::ZERO } else { it.waited }));
    calls
        .iter()
        .zip(waits)
        .map(|(call, waited)| call.fate(waited.unwrap_or_default(), waited.is_some()))
        .collect()
}

async fn work(
    worker: Workers,
    seed: u64,
    bulkhead: Bulkhead,
    mut caller: Caller,
    began: Instant,
    span: Duration,
) -> Vec<Fate> {
    let (mut random, mut fates) = (fastrand::Rng::with_seed(seed), Vec::new());
    while began.elapsed() < span {
        let call = worker.call(began.elapsed(), &mut random);
        let permit = bulkhead.acquire().await;
        fates.push(call.fate(began.elapsed() - call.at, permit.is_ok()));
        match permit {
            Ok(_permit) => caller.call(call.length).await.unwrap(),
            Err(_) => sleep(Workers::RETRY_AFTER).await,
        }
    }
    fates
}
