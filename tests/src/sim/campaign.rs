//! One seed's story: load and faults for ten lease lifetimes, in half the seeds with a calm stretch between
//! them. Then comes calm, after which everything must work.

use std::{
    collections::BTreeMap,
    iter::repeat_with,
    ops::{ControlFlow, Range},
    panic::catch_unwind,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use fleetcap_agent::pool::LocalCap;
use fleetcap_control_plane::state::Change;
use fleetcap_proto::{
    Capabilities, LimitName, Moment, Version,
    bounds::{MAX_CONCURRENT, MAX_RATE},
};

use super::{
    Costs, Load, Names, Setup, Wait, World, millis,
    scale::Scale,
    secs,
    settings::{Kind, MAX_GRACE, MAX_TTL},
};
use crate::arrivals::CallLength;

const LIFETIME: Duration = MAX_TTL.saturating_add(MAX_GRACE);
/// Long enough to outlast a lease and the election before its expiry.
pub(super) const LONGEST_FAULT: Duration = secs(8);
/// One seed in so many has a large fleet.
const LARGE_EVERY: u64 = 25;
/// From this seed on, the limits are rates.
pub const FIRST_RATE_SEED: u64 = 1_000_000_000;
/// And from this one on they are of every kind, count cost or calls, and are linked.
pub const FIRST_CONTRACT_SEED: u64 = 2_000_000_000;
/// What pods' calls name, in the seeds that have classes and keys.
const NAMES: [Names; 5] = [
    Names::NONE,
    Names { classes: &["web"], keys: &[""] },
    Names { classes: &["", "web", "jobs"], keys: &[""] },
    Names { classes: &[""], keys: &["k", "l"] },
    Names { classes: &["", "web", "jobs"], keys: &["", "k", "k", "l", "m"] },
];

const MUST_REACH: &[&str] = &[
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
    "slow disk",
    "peer connection reset",
    "node frozen",
    "node suspended",
    "pod frozen",
    "pod suspended",
    "leadership handed over",
    "pod killed",
    "pod restarted",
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
    "wait for a lease shortened",
    "live pod told that its lease is over",
    "lowering enforced",
    "read checked",
    "call admitted",
    "call that fits admitted",
    "large fleet",
    "pod at its local cap",
    "call on an outage cap",
    "slot closed",
    "call let through by observe",
    "learner promoted",
    "voter removed",
    "disk lost",
    "restore waited out",
    "file applied",
    "temporary change reverted",
    "downgrade refused",
    "outdated pod named",
    "call refused for a pause",
    "soft target repeated",
];
const CAPS_MUST_REACH: &[&str] = &[
    "call cancelled for a lost lease",
    "class at its cap",
    "key at its cap",
    "cluster version raised",
    "node downgraded",
];
const RATES_MUST_REACH: &[&str] = &[
    "call refused for a rate",
    "lease closed with spent permits",
    "spent permits forgotten",
    "fault while a window changes",
];
const CONTRACTS_MUST_REACH: &[&str] = &[
    "call cancelled for a lost lease",
    "call on several limits",
    "call refused by a link",
    "cost too high",
    "estimate refunded",
    "estimate exceeded",
    "call settled after its end",
    "link enforced",
    "link skipped",
    "limit used only through links",
];

/// What a run of many seeds from this one on must have reached, or it has shown less than it claims.
pub fn must_reach(first_seed: u64) -> Vec<&'static str> {
    match first_seed {
        ..FIRST_RATE_SEED => [MUST_REACH, CAPS_MUST_REACH].concat(),
        FIRST_RATE_SEED..FIRST_CONTRACT_SEED => [MUST_REACH, RATES_MUST_REACH].concat(),
        FIRST_CONTRACT_SEED.. => [MUST_REACH, RATES_MUST_REACH, CONTRACTS_MUST_REACH].concat(),
    }
}

pub type Tally = BTreeMap<&'static str, u64>;

/// Adds up what the seeds reached. A seed that fails goes to `on_failure`, which says whether to go on.
pub fn run_many(
    seeds: Range<u64>,
    threads: usize,
    on_failure: impl Fn(u64) -> ControlFlow<()> + Sync,
) -> Result<Tally, Vec<u64>> {
    let (next, total, failed) =
        (AtomicU64::new(seeds.start), Mutex::new(Tally::new()), Mutex::new(Vec::new()));
    let work = || {
        for seed in repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| seeds.contains(seed)) {
            let Ok(tally) = catch_unwind(|| run(seed, None)) else {
                failed.lock().unwrap().push(seed);
                if on_failure(seed).is_break() {
                    next.store(seeds.end, Relaxed);
                }
                continue;
            };
            let mut total = total.lock().unwrap();
            tally.into_iter().for_each(|(what, n)| *total.entry(what).or_default() += n);
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let failed = failed.into_inner().unwrap();
    if failed.is_empty() { Ok(total.into_inner().unwrap()) } else { Err(failed) }
}

/// Panics if any check fails.
pub fn run(seed: u64, trace: Option<Box<dyn FnMut(String)>>) -> Tally {
    let mut random = fastrand::Rng::with_seed(!seed);
    let (has_rates, is_contract) = (seed >= FIRST_RATE_SEED, seed >= FIRST_CONTRACT_SEED);
    let limit_counts = if is_contract { 1..=4 } else { 1..=2 };
    let mut world = World::new(Setup {
        seed,
        nodes: [1, 3, 3, 3, 3, 3, 5][random.usize(..7)],
        limits: ["a", "b", "c", "d"][..random.usize(limit_counts)]
            .iter()
            .map(|name| name.parse().unwrap())
            .collect(),
        round_trip: [Duration::from_micros(300), millis(2), millis(15)][random.usize(..3)],
        disk_write: [millis(1), millis(5), millis(40)][random.usize(..3)],
        snapshot_every: [5, 20, 10_000][random.usize(..3)],
        newest_version: if seed.is_multiple_of(3) && !has_rates { Version::FIRST } else { Version::NEWEST },
        trace,
    });
    if seed % LARGE_EVERY == LARGE_EVERY - 1 {
        world.scale = Scale::any(&mut random);
        world.note("large fleet");
    }
    world.has_classes_and_keys = seed % 2 == 1;
    world.has_outage_caps = seed % 7 < 2;
    world.has_pushback = seed % 11 < 3;
    if is_contract {
        world.draw_contract();
    } else if has_rates {
        world.kinds.fill(Kind::RATE);
    }
    let reshaping = [None, None, Some(World::grow_or_shrink as fn(&mut World)), Some(World::replace_a_node)]
        [seed as usize / 2 % 4];
    world.has_operations = reshaping.is_some();
    // A link must exist before the limit that has it.
    let last = world.limits.len() - 1;
    for limit in (0..=last).map(|limit| if is_contract { last - limit } else { limit }) {
        let settings = world.any_settings(limit, true);
        world.set(limit, settings);
    }
    (0..random.usize(world.scale.max_pods / 3..world.scale.max_pods)).for_each(|_| world.add_busy_pod());

    // Each seed has its own mix: a fault that is left out gives the others room to go deep.
    let kinds: Vec<_> = (0..FAULTS.len()).filter(|_| random.u32(..3) > 0).chain([0]).collect();
    let pace = [millis(400), secs(1), secs(3)][random.usize(..3)];
    let mut calm_at = world.now + 10 * LIFETIME;
    let mut pause_at = world.now + world.between(Duration::ZERO, 20 * LIFETIME);
    while world.now < calm_at {
        if world.now >= pause_at {
            let left = calm_at.since(world.now);
            world.heal();
            world.demand_availability();
            world.staying_pods().into_iter().for_each(|pod| world.change_load(pod));
            (calm_at, pause_at) = (world.now + left, Moment::NEVER);
        }
        // Faults that come close together find what each alone would not.
        let longest_pause =
            if random.u32(..3) == 0 { 4 * world.round_trip + world.disk_write } else { 2 * pace };
        let pause = world.between(Duration::ZERO, longest_pause);
        world.run_for(pause);
        let longest = [millis(300), secs(3), LONGEST_FAULT][random.usize(..3)];
        let duration = world.between(millis(1), longest);
        FAULTS[kinds[random.usize(..kinds.len())]](&mut world, duration);
        let changing = world.committed_state().limits.after("").filter(|(_, limit)| limit.earlier.is_some());
        world.note_many("fault while a window changes", changing.count() as u64);
        if world.has_pushback && world.random.u32(..3) == 0 {
            world.push_back(duration);
        }
        match (reshaping, reshaping.map(|_| random.u32(..100))) {
            (_, Some(0)) => world.restore(),
            (Some(reshape), Some(1..40)) => reshape(&mut world),
            _ => {}
        }
        let (node, limit) = (world.any_leader(), random.usize(..world.limits.len()));
        world.send_read(node, limit);
        // A deleted or paused limit tests little, so it does not stay so for long.
        if world.committed_state().limits.after("").filter(|(_, limit)| limit.settings().cap() > 0).count()
            < world.limits.len()
        {
            world.change_settings(duration);
        }
    }
    world.heal();
    world.demand_availability();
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
    |world, duration| {
        let by = world.between(millis(1), secs(1));
        world.on_a_node(|world, node| world.slow_disk(node, by, duration));
    },
    |world, duration| world.on_a_node(|world, node| world.kill_node(node, duration / 2)),
    |world, duration| world.on_a_node(|world, node| world.stop_node(node, duration / 2)),
    |world, _| {
        // A false alarm, on any number of the followers.
        let leader = world.any_leader();
        for _ in 0..world.nodes.len() {
            let node = world.any_node();
            world.reset_connection(node, leader);
        }
    },
    |world, duration| world.on_a_node(|world, node| world.freeze_node(node, duration)),
    |world, duration| world.on_a_node(|world, node| world.suspend_node(node, duration)),
    |world, _| world.on_a_node(World::hand_over),
    |world, duration| {
        let version = if world.random.u32(..4) == 0 { Version::FIRST } else { Version::NEWEST };
        world.on_a_node(|world, node| world.install(node, version, duration / 4));
    },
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
    |world, duration| world.on_a_pod(|world, pod| world.crash_in_a_loop(pod, duration / 8)),
    World::change_settings,
    World::change_settings,
    |world, _| {
        let name = world.any_limit();
        world.operate("limit deleted", Change::DeleteLimit { name, if_version: None });
    },
    |world, _| {
        world.on_a_pod(|world, pod| {
            let (lease, force) = (world.pods[pod].bulkheads[0].lease, world.random.u32(..4) == 0);
            world.operate("lease evicted", Change::EvictLease { lease, force });
        });
    },
];

impl World {
    fn draw_contract(&mut self) {
        self.kinds.fill_with(|| Kind { is_rate: self.random.bool(), counts_cost: self.random.bool() });
        let are_costs_capped = self.kinds.iter().any(|kind| kind.counts_cost && !kind.is_rate);
        let largest = if are_costs_capped { MAX_CONCURRENT } else { MAX_RATE } / self.scale.max_cap;
        self.scale.cost_unit = [1, 3, 100, largest][self.random.usize(..4)];
        self.has_links = self.limits.len() > 1;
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

    pub(super) fn any_limit(&mut self) -> LimitName {
        self.random.choice(&self.limits).unwrap().clone()
    }

    fn on_a_node(&mut self, fault: impl FnOnce(&mut Self, usize)) {
        let node = if self.random.bool() { self.any_leader() } else { self.any_node() };
        fault(self, node);
    }

    pub(super) fn staying_pods(&self) -> Vec<usize> {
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
        let wanted = self.random.usize(2..=self.scale.max_pods);
        (self.staying_pods().len()..wanted).for_each(|_| self.add_busy_pod());
    }

    fn crash_in_a_loop(&mut self, mut pod: usize, interval: Duration) {
        for _ in 0..self.random.u32(1..6) {
            if self.now >= self.pods[pod].frozen_until {
                pod = self.restart_pod(pod);
                self.run_for(interval);
            }
        }
    }

    fn add_busy_pod(&mut self) {
        let has_outage_cap = self.has_outage_caps && self.random.bool();
        let outage_cap = if has_outage_cap { self.random.u32(1..=self.scale.max_cap / 3) } else { 0 };
        let pod = self.add_pod_with_outage_cap(outage_cap);
        self.pods[pod].relayed = self.random.bool();
        if let Some(farthest) = self.scale.max_round_trip {
            self.pods[pod].round_trip = farthest.div_f64(100f64.powf(self.random.f64()));
        }
        // Such pods get no lease on a rate, so there are fewer of them there.
        let is_contract = self.has_links || self.kinds[0].counts_cost;
        match self.random.u32(..if self.has_rates() || is_contract { 24 } else { 8 }) {
            0 | 1 => self.pods[pod].capabilities = None,
            2 => self.pods[pod].capabilities = Some(Capabilities(self.random.u64(..8))),
            8..11 => {
                self.pods[pod].capabilities =
                    Some(Capabilities(self.random.u64(if is_contract { 8..64 } else { 8..16 })))
            }
            _ => {}
        }
        if self.random.u32(..4) == 0 {
            let cap = self.random.u32(1..self.scale.max_cap / 2);
            self.pods[pod].bulkheads[0].local_cap = Some(Arc::new(LocalCap::new(cap)));
        }
        for limit in self.limits.len() / 2..self.limits.len() {
            if self.has_links && self.random.bool() {
                self.release_limit(pod, limit);
                self.note("limit used only through links");
            }
        }
        self.change_load(pod);
    }

    fn change_load(&mut self, pod: usize) {
        for limit in 0..self.limits.len() {
            if self.pods[pod].bulkheads[limit].is_released {
                continue;
            }
            if self.kinds.iter().any(|kind| kind.counts_cost) {
                let most = self.scale.cost_unit * [1, 2, 2, 6][self.random.usize(..4)];
                let settled_at_most = [None, Some(1.0), Some(1.5)][self.random.usize(..3)];
                self.pods[pod].bulkheads[limit].costs =
                    Costs { least: 1, most, settled_at_most, settles_late: (pod + limit).is_multiple_of(3) };
            }
            let queue = Wait::Queue { limit: 4 * self.scale.load().ceil() as usize, max_wait: millis(700) };
            // The long calls outlast a lease.
            let mean = [millis(150), millis(500), millis(500), secs(3)][self.random.usize(..4)];
            // A rate's permits are busy for a window, so fewer calls fill it.
            let mean = if self.has_rates() { 3 * mean } else { mean };
            let load = Load {
                erlangs: [0.3, 2.0, 5.0, 10.0][self.random.usize(..4)] * self.scale.load(),
                length: CallLength::Uniform(mean.max(self.scale.shortest_call())),
                wait: [Wait::Try, Wait::Borrow, Wait::Borrow, queue][self.random.usize(..4)],
            };
            let names =
                if self.has_classes_and_keys { NAMES[self.random.usize(..NAMES.len())] } else { Names::NONE };
            self.set_load(pod, limit, None);
            self.add_load(pod, limit, load, names);
        }
    }
}
