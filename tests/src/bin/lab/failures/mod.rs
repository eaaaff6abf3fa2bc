//! What callers notice when something fails, on real nodes, under a small cap and a large one.

mod rig;

use std::time::{Duration, Instant};

use fleetcap_proto::v1::{
    SetLimitRequest, TransferLeaderRequest, cluster_service_client::ClusterServiceClient,
};
use fleetcap_sdk::{Bulkhead, Client, Permit};
use fleetcap_tests::{
    arrivals::{Call, Workload},
    quantiles,
    real::{proxy::Mode, *},
    sim::{millis, secs},
};
use rustix::process::Signal;
use tokio::time::sleep;

use crate::limiters::Limiter;
use rig::{LARGE, LEAD, Rig, SMALL};

const REPEATS: u32 = 20;
const OUTAGE: Duration = secs(20);

/// Runs those whose name has these words.
pub async fn run(only: &str) {
    println!("| Failure | {} | {} |\n|---|---|---|", SMALL.name, LARGE.name);
    row("the leader is stopped", only, async |load| leader_ends(load, Signal::TERM).await).await;
    row("the leader is killed", only, async |load| leader_ends(load, Signal::KILL).await).await;
    row("the leader freezes", only, leader_freezes).await;
    row("the leader's syncs take 700 ms", only, async |load| slow_disk(load, millis(700)).await).await;
    row("the leader's syncs take 900 ms", only, async |load| slow_disk(load, millis(900)).await).await;
    row("an idle pod dies, and the leader is stopped", only, idle_pod_dies).await;
    row("a third of the pods die", only, async |load| pods_die(load, None).await).await;
    row("they die, and the leader is stopped", only, async |load| pods_die(load, Some(Signal::TERM)).await)
        .await;
    row("they die with the leader", only, async |load| pods_die(load, Some(Signal::KILL)).await).await;
    row("one more pod is killed every 2 s", only, crash_loop).await;
    row("all nodes are down for 20 s", only, async |load| outage(load, "stop", None).await).await;
    row("down under hold", only, async |load| outage(load, "hold", None).await).await;
    row("down under hold, at 70% load", only, busy_outage).await;
    row("down under hold, pods replaced", only, async |load| outage(load, "hold", Some(0)).await).await;
    let carried = async |load: Workload| outage(load, "hold", Some(load.cap.div_ceil(5) + 2)).await;
    row("down under hold, pods replaced, with outage caps", only, carried).await;
}

async fn row(name: &str, only: &str, measure: impl AsyncFn(Workload) -> String) {
    if name.contains(only) {
        let (small, large) = tokio::join!(measure(SMALL), measure(LARGE));
        println!("| {name} | {small} | {large} |");
    }
}

async fn signal_leader(cluster: &mut Cluster, signal: Signal) -> usize {
    let leader = cluster.leader().await.unwrap();
    cluster.nodes[leader].process.as_ref().unwrap().signal(signal);
    leader
}

/// Two more pods pass the one permit of another limit between them, to time how soon permits move again.
async fn leader_ends(workload: Workload, signal: Signal) -> String {
    let mut rig = Rig::start(workload, Default::default(), |_| false).await;
    let baton = SetLimitRequest { name: "baton".into(), max_concurrent: Some(1), ..Default::default() };
    rig.fleet.limits().await.set_limit(baton).await.unwrap();
    let runners = [(); 2].map(|()| rig.client().bulkhead("baton").with_queue(1, TIMEOUT));
    let mut pauses = Vec::new();
    let fail = async |cluster: &mut Cluster, _: &_| {
        for _ in 0..REPEATS {
            let (leader, next_at) = (signal_leader(cluster, signal).await, Instant::now() + secs(2));
            let (mut moved_at, mut longest, until) =
                (Instant::now(), Duration::ZERO, Instant::now() + millis(300));
            for runner in runners.iter().cycle() {
                drop(runner.acquire().await.unwrap());
                longest = longest.max(std::mem::replace(&mut moved_at, Instant::now()).elapsed());
                if moved_at >= until {
                    break;
                }
            }
            pauses.push(longest);
            cluster.nodes[leader].process.take().unwrap().wait().await.unwrap();
            cluster.start().await.unwrap();
            tokio::time::sleep_until(next_at.into()).await;
        }
    };
    let seen = rig.observe_pods(&rig.calls(secs(2) * REPEATS), fail).await;
    let [median, longest] = quantiles(pauses, [0.5, 1.0]);
    format!("{seen}; {REPEATS} pauses of {median:.0?} at the median, and {longest:.0?} at most")
}

async fn leader_freezes(workload: Workload) -> String {
    let mut rig = Rig::start(workload, Default::default(), |_| false).await;
    let fail = async |cluster: &mut Cluster, _: &_| _ = signal_leader(cluster, Signal::STOP).await;
    rig.observe_pods(&rig.calls(secs(12)), fail).await
}

/// The node with that disk is made the leader. Every call has a key of its own, and so needs a commit.
async fn slow_disk(workload: Workload, sync: Duration) -> String {
    let (scripts, mut cluster) = (tempfile::tempdir().unwrap(), Cluster::plan(&crate::program(), 3).unwrap());
    cluster.start().await.unwrap();
    let slow = (cluster.leader().await.unwrap() + 1) % 3;
    cluster.nodes[slow].kill().await;
    cluster.nodes[slow].program =
        crate::slow_disk::program(&crate::program(), scripts.path(), "fdatasync", sync);
    let fleet = Fleet::around(crate::program(), cluster).await;
    let mut rig = Rig::around(fleet, workload, Default::default(), |_| false).await;
    let (pods, mut calls) = (rig.pods.clone(), rig.calls(secs(15)));
    // It can take over only while the log is quiet.
    calls.retain(|call| call.at >= LEAD);
    let keyed = |call: &Call| pods[call.pod].clone().with_key(call.at.as_nanos().to_string());
    let request = TransferLeaderRequest { node_id: rig.fleet.cluster.nodes[slow].id.clone() };
    let mut service = ClusterServiceClient::new(rig.fleet.cluster.connect().await.unwrap());
    wait_for("the slow node to lead", async || service.transfer_leader(request.clone()).await.ok()).await;
    let seen = rig.observe(&calls, keyed, async |_, _| ()).await;
    let leads = if rig.fleet.cluster.leader().await.unwrap() == slow { "still leads" } else { "handed over" };
    format!("{seen}; it {leads}")
}

async fn idle_pod_dies(workload: Workload) -> String {
    let mut rig = Rig::start(workload, Default::default(), |pod| pod == 0).await;
    let mut calls = rig.calls(secs(5));
    calls.retain(|call| call.pod != 0);
    let fail = async |cluster: &mut Cluster, plug: &proxy::Proxy| {
        plug.set(Mode::Cut);
        signal_leader(cluster, Signal::TERM).await;
    };
    let seen = rig.observe_pods(&calls, fail).await;
    format!("{seen}; {} held for it", rig.fleet.limit().await.permit_states.unwrap().silent())
}

/// Their machine is gone, so nobody sees their connections close.
async fn pods_die(workload: Workload, leader: Option<Signal>) -> String {
    let doomed = |pod: usize| pod % 3 == 1;
    let mut rig = Rig::start(workload, Default::default(), doomed).await;
    let mut calls = rig.calls(secs(20));
    calls.retain(|call| call.at + call.length < LEAD || !doomed(call.pod));
    let fail = async |cluster: &mut Cluster, plug: &proxy::Proxy| {
        plug.set(Mode::Blackhole);
        if let Some(signal) = leader {
            signal_leader(cluster, signal).await;
        }
    };
    rig.observe_pods(&calls, fail).await
}

/// That pod is a process of its own, which keeps a share's worth of calls running.
async fn crash_loop(workload: Workload) -> String {
    let mut rig = Rig::start(workload, Default::default(), |_| false).await;
    let (mut service, vendor, mut stranded) = (rig.fleet.limits().await, rig.fleet.vendor.address(), 0);
    let fail = async |cluster: &mut Cluster, _: &_| {
        for _ in 0..REPEATS {
            let (name, server, limit) = ("dying".into(), cluster.servers(), LIMIT.into());
            let workers = (workload.cap as usize).div_ceil(workload.pods + 1);
            let args = pod::Args { name, server, limit, vendor, workers, call_ms: 200, max_cost: None };
            let mut pod = Pod::start(&crate::program(), pod::SUBCOMMAND, args).unwrap();
            sleep(secs(2)).await;
            let request = fleetcap_proto::v1::GetLimitRequest { name: LIMIT.into() };
            let limit = service.get_limit(request).await.unwrap().into_inner().limit.unwrap();
            stranded = stranded.max(limit.permit_states.unwrap().silent());
            pod.process.kill().await;
        }
    };
    let seen = rig.observe_pods(&rig.calls(secs(2) * REPEATS), fail).await;
    format!("{seen}; at most {stranded} stranded")
}

/// The load is even, and every call is one that a shared pool would have admitted.
async fn busy_outage(workload: Workload) -> String {
    let settings = SetLimitRequest { on_outage: Some("hold".into()), ..Default::default() };
    let workload = Workload { erlangs: 0.7 * f64::from(workload.cap), ..workload };
    let mut rig = Rig { most_calls: workload.cap, ..Rig::start(workload, settings, |_| false).await };
    rig.observe_pods(&rig.calls(OUTAGE), async |cluster, _| cluster.kill().await).await
}

/// With `replaced`, every pod is replaced as the outage begins, by one that has this outage cap.
async fn outage(workload: Workload, on_outage: &str, replaced: Option<u32>) -> String {
    let settings = SetLimitRequest { on_outage: Some(on_outage.into()), ..Default::default() };
    let doomed: fn(usize) -> bool = if replaced.is_some() { |_| true } else { |_| false };
    let mut rig = Rig::start(workload, settings, doomed).await;
    let client = |cap| Client::builder().servers(rig.fleet.cluster.servers()).outage_cap(LIMIT, cap).build();
    let new: Vec<_> =
        replaced.iter().flat_map(|cap| rig.pods.iter().map(|_| client(*cap).unwrap())).collect();
    let (old, mut calls) = (rig.pods.clone(), rig.calls(OUTAGE + secs(20)));
    // The new pods take their limit up once the cluster is down, and have 3 s to start.
    calls.retain(|call| new.is_empty() || !(LEAD..LEAD + millis(3_500)).contains(&call.at));
    let handle = |call: &Call| {
        let client = new.get(call.pod).filter(|_| call.at >= LEAD).cloned();
        Lazy { old: old[call.pod].clone(), client }
    };
    let fail = async |cluster: &mut Cluster, plug: &proxy::Proxy| {
        cluster.kill().await;
        plug.set(Mode::Cut);
        new.iter().for_each(|client| drop(client.bulkhead(LIMIT)));
        sleep(OUTAGE).await;
        cluster.start().await.unwrap();
    };
    rig.observe(&calls, handle, fail).await
}

/// A pod that has been replaced, if there is a `client`. That takes its limit up no sooner than the call is made.
#[derive(Clone)]
struct Lazy {
    old: Bulkhead,
    client: Option<Client>,
}

impl Limiter for Lazy {
    type Permit = Permit;

    async fn acquire(&self) -> Option<(Permit, bool)> {
        let bulkhead = self.client.as_ref().map_or_else(|| self.old.clone(), |client| client.bulkhead(LIMIT));
        Limiter::acquire(&bulkhead).await
    }

    async fn release(&self, _: Permit) {}
}
