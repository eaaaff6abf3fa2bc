//! The leader under thousands of agents, limits or watchers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use fleetcap_proto::v1::{limit_service_client::LimitServiceClient, *};
use fleetcap_tests::{
    real::{pki::Authority, *},
    sim::{millis, secs},
};
use fleetcap_transport::CredentialSources;
use rustix::process::Signal;
use tokio::{task::JoinSet, time::sleep};

use crate::{
    agents::Agents,
    usage::{cpu_time, megabytes, percent, pid},
};

const SPAN: Duration = secs(8);
/// Longer than a lease, so that any lapse has shown.
const AFTERMATH: Duration = secs(12);
const POLL_INTERVAL: Duration = millis(200);
const WATCHING: Duration = secs(25);
/// Keeps a request under its size limit.
const LIMITS_PER_REQUEST: usize = 50_000;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 5_000)]
    agents: usize,
    #[arg(long, default_value_t = 10)]
    limits: usize,
    #[arg(long)]
    tls: bool,
}

#[derive(clap::Args)]
pub struct WatchArgs {
    #[arg(long, default_value_t = 1_000)]
    watchers: usize,
    #[arg(long, default_value_t = 10_000)]
    limits: usize,
}

pub async fn run(args: Args) {
    // Each has a fleet of its own, since the first leaves the agents on two nodes.
    for (event, signal) in [("a handover", Signal::TERM), ("a kill", Signal::KILL)] {
        let authority = Authority::default();
        let (mut fleet, mut agents) = start(&args, &authority).await;
        if signal == Signal::TERM {
            measure_load(&fleet, &args).await;
            pause_leader(&fleet, args.agents).await;
        }
        let (leader, old_term) = (fleet.cluster.leader().await.unwrap(), term(&fleet).await);
        let (began, process) = (Instant::now(), fleet.cluster.nodes[leader].process.take().unwrap());
        process.signal(signal);
        wait_for("every agent", async || {
            sleep(POLL_INTERVAL).await;
            (term(&fleet).await > old_term && attached(&fleet).await? == args.agents).then_some(())
        })
        .await;
        let took = began.elapsed();
        sleep(AFTERMATH.saturating_sub(took)).await;
        let leader = pid(&fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()]);
        println!(
            "{event}: all attached again after {took:.1?} and {} terms; {} leases lapsed; the new leader took {:.0} MB",
            term(&fleet).await - old_term,
            agents.count().await[1],
            megabytes(leader, "VmHWM")
        );
    }
}

async fn start(&Args { agents: count, limits, tls }: &Args, authority: &Authority) -> (Fleet, Agents) {
    let mut cluster = Cluster::plan(&crate::program(), 3).unwrap();
    let tls_ca = tls.then(|| authority.ca_file());
    if let Some(ca) = &tls_ca {
        let [cert, key] = authority.issue(&["127.0.0.1"]);
        let flags =
            [format!("--tls-cert={cert}"), format!("--tls-key={key}"), format!("--tls-ca={}", ca.display())];
        cluster.nodes.iter_mut().for_each(|node| node.flags = flags.to_vec());
        cluster.credentials =
            CredentialSources { tls_ca: tls_ca.clone(), ..Default::default() }.load().unwrap();
    }
    let fleet = Fleet::around(crate::program(), cluster).await;
    create_limits(&fleet, limits).await;
    let mut agents = Agents::start(&fleet.cluster, count, limits, 1, tls_ca);
    wait_for("every lease", async || {
        sleep(POLL_INTERVAL).await;
        (agents.count().await[0] == count).then_some(())
    })
    .await;
    sleep(secs(5)).await;
    (fleet, agents)
}

async fn measure_load(fleet: &Fleet, Args { agents, limits, .. }: &Args) {
    let leader = pid(&fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()]);
    let cpu = cpu_time(leader);
    sleep(SPAN).await;
    let (cpu, memory) = (percent(cpu_time(leader) - cpu, SPAN), megabytes(leader, "VmHWM"));
    println!("{agents} agents on {limits} limits: the leader takes {cpu:.0}% of a core and {memory:.0} MB");
}

async fn pause_leader(fleet: &Fleet, agents: usize) {
    let (old_term, leader) = (term(fleet).await, fleet.cluster.leader().await.unwrap());
    let process = fleet.cluster.nodes[leader].process.as_ref().unwrap();
    process.signal(Signal::STOP);
    sleep(millis(800)).await;
    process.signal(Signal::CONT);
    let mut fewest = agents;
    for _ in 0..15 {
        fewest = fewest.min(attached(fleet).await.unwrap_or(0));
        sleep(POLL_INTERVAL).await;
    }
    println!("a pause of 0.8 s: {} dropped, {} elections", agents - fewest, term(fleet).await - old_term);
}

/// Watchers on all nodes that call again after any error, while a pod makes calls.
pub async fn watch(WatchArgs { watchers, limits }: WatchArgs) {
    let fleet = Fleet::start(crate::program(), 3).await;
    create_limits(&fleet, limits).await;
    fleet.set_cap(50).await;
    let mut pod = fleet.pod("pod", 20);
    fleet.serve_calls(100).await;
    let memory = |field| fleet.cluster.nodes.iter().map(move |node| megabytes(pid(node), field));
    let (before, term) = (memory("VmRSS").collect::<Vec<_>>(), term(&fleet).await);

    let (mut watching, [read, errors]) = (JoinSet::new(), [(); 2].map(|()| Arc::new(AtomicU64::new(0))));
    for node in fleet.cluster.nodes.iter().cycle().take(watchers) {
        let (mut service, read, errors) =
            (LimitServiceClient::new(channel(&node.grpc)), read.clone(), errors.clone());
        watching.spawn(async move {
            loop {
                if let Ok(mut watch) = service.watch_limits(WatchLimitsRequest::default()).await {
                    while let Ok(Some(batch)) = watch.get_mut().message().await {
                        read.fetch_add(batch.limits.len() as u64, Relaxed);
                    }
                }
                errors.fetch_add(1, Relaxed);
            }
        });
    }
    sleep(WATCHING).await;
    let growth = memory("VmHWM").zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    println!(
        "{watchers} watchers of {limits} limits for {WATCHING:?}: {} elections, {growth:.0} MB more on one node, {} errors, \
         {} limits read by each; the pod's calls: {:?}",
        self::term(&fleet).await - term,
        errors.load(Relaxed),
        read.load(Relaxed) / watchers as u64,
        pod.outcomes().await.unwrap()
    );
}

pub async fn create_limits(fleet: &Fleet, count: usize) {
    let limit =
        |n: usize| SetLimitRequest { name: n.to_string(), max_concurrent: Some(50), ..Default::default() };
    for first in (0..count).step_by(LIMITS_PER_REQUEST) {
        let limits = (first..count.min(first + LIMITS_PER_REQUEST)).map(limit).collect();
        let mut service = fleet.limits().await.max_decoding_message_size(usize::MAX);
        service.apply_limits(ApplyLimitsRequest { limits, ..Default::default() }).await.unwrap();
    }
}

pub async fn term(fleet: &Fleet) -> u64 {
    wait_for("the status", async || {
        let mut service =
            cluster_service_client::ClusterServiceClient::new(fleet.cluster.connect().await.ok()?);
        Some(service.get_status(GetStatusRequest {}).await.ok()?.into_inner().term)
    })
    .await
}

/// How many leases have a stream to the leader.
async fn attached(fleet: &Fleet) -> Option<usize> {
    let mut service = LimitServiceClient::new(fleet.cluster.connect().await.ok()?);
    let (mut request, mut pods) = (ListLimitsRequest::default(), 0);
    loop {
        let page = service.list_limits(request.clone()).await.ok()?.into_inner();
        pods += page.limits.iter().map(|limit| limit.pods() as usize).sum::<usize>();
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return Some(pods);
        }
    }
}
