//! Real processes under real faults, against the counting vendor. It touches only what it started.

use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use tokio::time::sleep;

use super::{
    Cluster, Fleet, Pod, eventually,
    proxy::{Mode, PeerLink, Proxy, between_peers},
};

pub const CAP: u32 = 50;
const PODS: usize = 6;
/// Few enough that pods stay busy by themselves, and enough that any three could pass the cap.
const WORKERS: usize = 25;
/// Longer than a lease's term and an election together.
const LONGEST_FAULT_MS: u64 = 7_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillLeader,
    TerminateLeader,
    KillAllNodes,
    StopLeader,
    CutLeader,
    BlackholeLeader,
    BlackholeLeaderOneWay,
    KillPod,
    StopPod,
    CutPod,
    BlackholePod,
}

const FAULTS: [Fault; 11] = {
    use Fault::*;
    [
        KillLeader,
        TerminateLeader,
        KillAllNodes,
        StopLeader,
        CutLeader,
        BlackholeLeader,
        BlackholeLeaderOneWay,
        KillPod,
        StopPod,
        CutPod,
        BlackholePod,
    ]
};

#[derive(Default)]
pub struct Report {
    pub peak: u32,
    outcomes: BTreeMap<String, u64>,
    /// From the end of each fault until the cap was full again, with every pod served.
    recoveries: BTreeMap<Fault, Vec<Duration>>,
}

struct Chaos {
    fleet: Fleet,
    links: Vec<PeerLink>,
    /// Each reaches the cluster through a balancer of its own.
    pods: Vec<(Pod, Proxy)>,
    pods_started: usize,
    report: Report,
}

pub async fn run(program: &Path, seed: u64, span: Duration) -> Report {
    let mut cluster = Cluster::plan(program, 3).unwrap();
    let links = between_peers(&mut cluster).await;
    let fleet = Fleet::around(program, cluster).await;
    fleet.set_brief(CAP).await;
    let mut chaos = Chaos { fleet, links, pods: Vec::new(), pods_started: 0, report: Report::default() };
    chaos.heal().await;

    let (mut random, began) = (fastrand::Rng::with_seed(seed), Instant::now());
    while began.elapsed() < span {
        let leader = chaos.fleet.cluster.leader().await.unwrap();
        // Often two at once, such as the leader and a pod.
        let at_once = 1 + usize::from(random.u32(..3) == 0);
        let faults = random.choose_multiple(FAULTS, at_once);
        for (victim, fault) in faults.iter().enumerate() {
            chaos.inflict(*fault, leader, random.usize(..2) * 2 + victim).await;
        }
        sleep(Duration::from_millis(random.u64(200..LONGEST_FAULT_MS))).await;
        let healed = Instant::now();
        chaos.heal().await;
        faults
            .into_iter()
            .for_each(|fault| chaos.report.recoveries.entry(fault).or_default().push(healed.elapsed()));
    }
    while !chaos.pods.is_empty() {
        chaos.retire(0).await;
    }
    Report { peak: chaos.fleet.vendor.counts().peak, ..chaos.report }
}

impl Chaos {
    async fn inflict(&mut self, fault: Fault, leader: usize, pod: usize) {
        let node = &mut self.fleet.cluster.nodes[leader];
        let set_links = |mode, both_ways: bool| {
            let links =
                self.links.iter().filter(|link| link.from == leader || (both_ways && link.to == leader));
            links.for_each(|link| link.proxy.set(mode));
        };
        match fault {
            Fault::KillLeader => node.kill().await,
            Fault::TerminateLeader => {
                if let Some(mut process) = node.process.take() {
                    // Another fault may have frozen it.
                    [Signal::CONT, Signal::TERM].into_iter().for_each(|signal| process.signal(signal));
                    process.wait().await.unwrap();
                }
            }
            Fault::KillAllNodes => self.fleet.cluster.kill().await,
            Fault::StopLeader => node.process.iter().for_each(|process| process.signal(Signal::STOP)),
            Fault::CutLeader => set_links(Mode::Cut, true),
            Fault::BlackholeLeader => set_links(Mode::Blackhole, true),
            Fault::BlackholeLeaderOneWay => set_links(Mode::Blackhole, false),
            Fault::KillPod => self.retire(pod).await,
            Fault::StopPod => self.pods[pod].0.process.signal(Signal::STOP),
            Fault::CutPod => self.pods[pod].1.set(Mode::Cut),
            Fault::BlackholePod => self.pods[pod].1.set(Mode::Blackhole),
        }
    }

    async fn retire(&mut self, pod: usize) {
        let (mut pod, _) = self.pods.remove(pod);
        pod.process.signal(Signal::CONT);
        for (outcome, count) in pod.outcomes().await.unwrap() {
            *self.report.outcomes.entry(outcome).or_default() += count;
        }
        pod.process.kill().await;
    }

    /// Undoes every fault, and waits for the fleet to recover.
    async fn heal(&mut self) {
        let nodes = self.fleet.cluster.nodes.iter().filter_map(|node| node.process.as_ref());
        nodes
            .chain(self.pods.iter().map(|(pod, _)| &pod.process))
            .for_each(|process| process.signal(Signal::CONT));
        let proxies =
            self.links.iter().map(|link| &link.proxy).chain(self.pods.iter().map(|(_, proxy)| proxy));
        proxies.for_each(|proxy| proxy.set(Mode::Open));
        while self.pods.len() < PODS {
            let balancer = Proxy::start(self.fleet.cluster.addresses()).await;
            self.pods_started += 1;
            self.pods.push((
                self.fleet.pod_at(balancer.address.as_str(), self.pods_started, WORKERS, 200),
                balancer,
            ));
        }
        self.fleet.cluster.start().await.unwrap();
        let recovered = || {
            let counts = self.fleet.vendor.counts();
            counts.in_flight >= CAP && self.pods.iter().all(|(pod, _)| counts.of(&pod.name) > 0)
        };
        eventually("a recovery", recovered).await;
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "peak at the vendor: {} (cap {CAP})\ncalls: {:?}", self.peak, self.outcomes)?;
        writeln!(f, "{:22} {:>5} {:>16} {:>8}", "fault", "times", "median recovery", "longest")?;
        for (fault, times) in &self.recoveries {
            let [median, longest] = crate::quantiles(times.clone(), [0.5, 1.0]);
            writeln!(f, "{:22} {:5} {median:16.1?} {longest:8.1?}", format!("{fault:?}"), times.len())?;
        }
        Ok(())
    }
}
