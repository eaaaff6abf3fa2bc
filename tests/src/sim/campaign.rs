//! One seed's story: load and faults for ten lease lifetimes, then calm, after which everything must work.

use std::{
    collections::BTreeMap,
    iter::repeat_with,
    ops::Range,
    panic::catch_unwind,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use fleetcap_proto::{
    LeaseId,
    internal::{Change, Classes, DeleteLimit, EvictLease, KeyCap, KeyOverrides, SetLimit},
};

use super::{
    Load, Names, Patience, Setup, World, millis, secs,
    settings::{MAX_CAP, MAX_GRACE_MS, MAX_TTL_MS},
    trace,
};
use crate::arrivals::CallLength;

const LIFETIME: Duration = millis((MAX_TTL_MS + MAX_GRACE_MS) as u64);
/// Long enough to outlast a lease and the election before its expiry.
const LONGEST_FAULT: Duration = secs(8);
const MAX_PODS: usize = 6;
/// What pods' calls name, in the seeds that have classes and keys.
const NAMES: [Names; 5] = [
    Names::NONE,
    Names { classes: &["web"], keys: &[""] },
    Names { classes: &["", "web", "jobs"], keys: &[""] },
    Names { classes: &[""], keys: &["k", "l"] },
    Names { classes: &["", "web", "jobs"], keys: &["", "k", "k", "l", "m"] },
];

/// What a run of many seeds must have reached, or it has shown less than it claims.
pub const MUST_REACH: &[&str] = &[
    "one-way partition",
    "two-way partition",
    "delay, loss, duplication and reordering",
    "pod cut off",
    "stalled stream",
    "half-open stream",
    "stream reset",
    "node crash",
    "power cut on every node",
    "unsynced write lost",
    "disk stall",
    "node frozen",
    "node suspended",
    "pod frozen",
    "pod suspended",
    "leadership handed over",
    "pod killed",
    "pod shut down",
    "settings changed",
    "limit deleted",
    "lease evicted",
    "election",
    "log compacted",
    "snapshot installed from the leader",
    "stream relayed",
    "grant by a deposed leader",
    "grant from spare",
    "expiry",
    "live pod told that its lease is over",
    "call cancelled for a lost lease",
    "lowering enforced",
    "read checked",
    "call admitted",
    "class at its cap",
    "key at its cap",
    "slot closed",
    "call let through by observe",
    "learner promoted",
    "voter removed",
    "disk lost",
    "restore waited out",
    "file applied",
    "temporary change reverted",
];

pub type Tally = BTreeMap<&'static str, u64>;

/// Adds up what the seeds reached, or gives the first that is seen to fail.
pub fn run_many(seeds: Range<u64>, threads: usize) -> Result<Tally, u64> {
    let (next, total) = (AtomicU64::new(seeds.start), Mutex::new(Ok(Tally::new())));
    let work = || {
        for seed in repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| seeds.contains(seed)) {
            match (catch_unwind(|| run(seed, None)), &mut *total.lock().unwrap()) {
                (Ok(tally), Ok(total)) => {
                    tally.into_iter().for_each(|(what, n)| *total.entry(what).or_default() += n)
                }
                (Err(_), total @ Ok(_)) => return *total = Err(seed),
                (_, Err(_)) => return,
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    total.into_inner().unwrap()
}

/// Panics if any check fails.
pub fn run(seed: u64, trace: Option<Box<dyn FnMut(String)>>) -> Tally {
    let mut random = fastrand::Rng::with_seed(!seed);
    let mut world = World::new(Setup {
        seed,
        nodes: [1, 3, 3, 3, 3, 3, 5][random.usize(..7)],
        limits: ["a", "b"][..random.usize(1..=2)].iter().map(|name| name.parse().unwrap()).collect(),
        round_trip: [Duration::from_micros(300), millis(2), millis(15)][random.usize(..3)],
        disk_write: [millis(1), millis(5), millis(40)][random.usize(..3)],
        snapshot_every: [5, 20, 10_000][random.usize(..3)],
        trace,
    });
    world.has_parts = seed % 2 == 1;
    let reshaping = [None, None, Some(World::grow_or_shrink as fn(&mut World)), Some(World::replace_a_node)]
        [seed as usize / 2 % 4];
    world.has_operations = reshaping.is_some();
    for limit in 0..world.limits.len() {
        let settings = world.any_settings(true);
        world.set(limit, settings);
    }
    (0..random.usize(2..MAX_PODS)).for_each(|_| world.add_busy_pod());

    // Each seed has its own mix: a fault that is left out gives the others room to go deep.
    let kinds: Vec<_> = (0..FAULTS.len()).filter(|_| random.u32(..3) > 0).chain([0]).collect();
    let pace = [millis(400), secs(1), secs(3)][random.usize(..3)];
    let calm_at = world.now + 10 * LIFETIME;
    while world.now < calm_at {
        // Faults that come close together find what each alone would not.
        let longest_pause =
            if random.u32(..3) == 0 { 4 * world.round_trip + world.disk_write } else { 2 * pace };
        let pause = world.between(Duration::ZERO, longest_pause);
        world.run_for(pause);
        let longest = [millis(300), secs(3), LONGEST_FAULT][random.usize(..3)];
        let duration = world.between(millis(1), longest);
        FAULTS[kinds[random.usize(..kinds.len())]](&mut world, duration);
        match (reshaping, reshaping.map(|_| random.u32(..100))) {
            (_, Some(0)) => world.restore(),
            (Some(reshape), Some(1..40)) => reshape(&mut world),
            _ => {}
        }
        let (node, limit) = (world.any_leader(), random.usize(..world.limits.len()));
        world.send_read(node, limit);
        // A deleted or paused limit tests little, so it does not stay so for long.
        if world
            .committed_state()
            .limits_after("")
            .filter(|(_, limit)| limit.record.max_concurrent > 0)
            .count()
            < world.limits.len()
        {
            world.change_settings(duration);
        }
    }
    world.demand_recovery();
    world.tally
}

const FAULTS: &[fn(&mut World, Duration)] = &[
    |world, _| world.on_a_pod(|world, pod| world.change_load(pod)),
    |world, duration| {
        let (from, to) = (world.any_node(), world.any_node());
        world.cut_one_way(from, to, duration);
    },
    |world, duration| world.on_a_node(|world, node| world.isolate(node, duration)),
    World::make_network_flaky,
    |world, duration| world.on_a_node(|world, node| world.crash(node, duration / 2)),
    |world, duration| {
        world.note("power cut on every node");
        (0..world.nodes.len()).for_each(|node| world.crash(node, duration / 4));
    },
    |world, duration| world.on_a_node(|world, node| world.stall_disk(node, duration)),
    |world, duration| world.on_a_node(|world, node| world.freeze_node(node, duration)),
    |world, duration| world.on_a_node(|world, node| world.suspend_node(node, duration)),
    |world, _| world.on_a_node(World::hand_over),
    |world, duration| world.on_a_pod(|world, pod| world.cut_pod(pod, duration)),
    |world, duration| {
        // A split brain: the leader keeps one pod to itself.
        let leader = world.any_leader();
        let others = (0..world.nodes.len()).filter(move |node| *node != leader);
        world.on_a_pod(|world, pod| world.cut_pod_from(pod, others, duration));
        if world.random.bool() { world.isolate(leader, duration) } else { world.stall_disk(leader, duration) }
    },
    |world, duration| world.on_a_pod(|world, pod| world.stall_some_way(pod, duration)),
    |world, _| world.on_a_pod(|world, pod| world.stall_some_way(pod, Duration::MAX)),
    |world, _| world.on_a_pod(World::reset_stream),
    |world, duration| world.on_a_pod(|world, pod| world.freeze_pod(pod, duration)),
    |world, duration| world.on_a_pod(|world, pod| world.suspend_pod(pod, duration)),
    |world, _| world.replace_a_pod(World::kill_pod),
    |world, _| world.replace_a_pod(World::shut_down_pod),
    World::change_settings,
    World::change_settings,
    |world, _| {
        let name = world.any_limit();
        world.operate("limit deleted", Change::DeleteLimit(DeleteLimit { name, if_version: None }));
    },
    |world, _| {
        world.on_a_pod(|world, pod| {
            let (lease_id, force) = (world.pods[pod].bulkheads[0].lease.0, world.random.u32(..4) == 0);
            world.operate("lease evicted", Change::EvictLease(EvictLease { lease_id, force }));
        });
    },
];

impl World {
    /// Every permit must become usable again, and no lease may be left without a pod, nor any trace of a key.
    fn demand_recovery(&mut self) {
        trace!(self, "CALM");
        self.run_for(LONGEST_FAULT);
        self.demand_whole_cluster();
        let caps: Vec<_> = self.limits.iter().map(|_| self.random.u32(1..=MAX_CAP)).collect();
        for (limit, &cap) in caps.iter().enumerate() {
            let (lease_ttl_ms, grace_ms, hold) = (Some(MAX_TTL_MS), Some(0), Some(false));
            let (classes, per_key_max, key_overrides) =
                (Some(Classes::default()), Some(KeyCap::default()), Some(KeyOverrides::default()));
            let (max_concurrent, observe) = (Some(cap), Some(false));
            self.set(
                limit,
                SetLimit {
                    max_concurrent,
                    lease_ttl_ms,
                    grace_ms,
                    hold,
                    observe,
                    classes,
                    per_key_max,
                    key_overrides,
                    ..Default::default()
                },
            );
            (0..self.pods.len()).for_each(|pod| self.set_load(pod, limit, None));
        }
        let pods = self.staying_pods();
        self.expect("a return to one lease for each pod", secs(30), |world| {
            let state = world.committed_state();
            let settled = |(limit, name): (usize, &fleetcap_proto::LimitName)| {
                let leases = pods.iter().map(|pod| world.pods[*pod].bulkheads[limit].lease);
                let sound = |lease: &LeaseId| state.lease(*lease).is_some_and(|record| !record.evicted);
                let record = state.live_limit(name).unwrap();
                let whole = record.leases.len() == pods.len() && leases.filter(sound).count() == pods.len();
                let no_keys = || {
                    record
                        .leases
                        .iter()
                        .flat_map(|id| state.lease(*id).unwrap().slots.values())
                        .all(|slot| slot.key.is_empty())
                };
                whole && record.is_obeyed() && world.in_flight(limit) == 0 && no_keys()
            };
            world.limits.iter().enumerate().all(settled)
                && world.pods.iter().all(|pod| !pod.leaving || !pod.is_alive())
        });
        self.run_for(secs(2));

        let pod = pods[self.random.usize(..pods.len())];
        for (limit, &cap) in caps.iter().enumerate() {
            self.offer(
                pod,
                limit,
                cap + 1,
                secs(60),
                Patience::Queue { limit: usize::MAX, max_wait: secs(60) },
            );
            self.expect("the use of every permit", secs(3), |world| world.in_flight(limit) == cap);
        }
        self.run_for(secs(1));
    }

    fn any_node(&mut self) -> usize {
        self.random.choice(self.running_nodes()).unwrap()
    }

    /// Any node that believes that it leads, deposed or not.
    pub(super) fn any_leader(&mut self) -> usize {
        let leaders: Vec<_> =
            (0..self.nodes.len()).filter(|node| self.nodes[*node].leading_term().is_some()).collect();
        self.random.choice(leaders).unwrap_or(0)
    }

    pub(super) fn any_limit(&mut self) -> String {
        self.random.choice(&self.limits).unwrap().to_string()
    }

    fn on_a_node(&mut self, fault: impl FnOnce(&mut Self, usize)) {
        let node = if self.random.bool() { self.any_leader() } else { self.any_node() };
        fault(self, node);
    }

    fn staying_pods(&self) -> Vec<usize> {
        (0..self.pods.len()).filter(|pod| self.pods[*pod].is_alive() && !self.pods[*pod].leaving).collect()
    }

    fn on_a_pod(&mut self, fault: impl FnOnce(&mut Self, usize)) {
        let pod = self.random.choice(self.staying_pods()).unwrap();
        fault(self, pod);
    }

    fn stall_some_way(&mut self, pod: usize, duration: Duration) {
        let directions = [[true, false], [false, true], [true, true]][self.random.usize(..3)];
        self.stall_stream(pod, directions, duration);
    }

    fn replace_a_pod(&mut self, end: fn(&mut Self, usize)) {
        self.on_a_pod(|world, pod| {
            if world.now >= world.pods[pod].frozen_until {
                end(world, pod);
            }
        });
        let wanted = self.random.usize(2..=MAX_PODS);
        (self.staying_pods().len()..wanted).for_each(|_| self.add_busy_pod());
    }

    fn add_busy_pod(&mut self) {
        let pod = self.add_pod();
        self.pods[pod].relayed = self.random.bool();
        self.change_load(pod);
    }

    fn change_load(&mut self, pod: usize) {
        for limit in 0..self.limits.len() {
            let queue = Patience::Queue { limit: 4, max_wait: millis(700) };
            // The long calls outlast a lease.
            let mean = [millis(150), millis(500), millis(500), secs(3)][self.random.usize(..4)];
            let load = Load {
                erlangs: [0.3, 2.0, 5.0, 10.0][self.random.usize(..4)],
                length: CallLength::Uniform(mean),
                patience: [Patience::Try, Patience::Borrow, Patience::Borrow, queue][self.random.usize(..4)],
            };
            let names = if self.has_parts { NAMES[self.random.usize(..NAMES.len())] } else { Names::NONE };
            self.set_load(pod, limit, None);
            self.add_load(pod, limit, load, names);
        }
    }
}
