//! A deterministic simulator. It runs the shipped replica (raft-rs, ledger, allocator) and the shipped agent
//! (protocol, pool), and replaces only clocks, network, disk and workload.
//!
//! Everything happens in one thread, in the order of one queue of events, and all chance comes from one seed. A
//! broken promise is a panic.

mod asked;
mod calm;
pub mod campaign;
mod checker;
mod clock;
mod cover;
pub mod disk;
mod faults;
mod links;
mod membership;
mod node;
mod operator;
mod pod;
mod promise;
mod scale;
mod settings;
mod settling;
mod streams;
mod upgrades;
mod vendor;
mod windows;
mod woken;
mod workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fleetcap_control_plane::consensus::PeerInput;
use fleetcap_proto::{
    LimitName, Moment, Version,
    internal::{Cluster, Founder},
};

use checker::Checker;
pub use node::Node;
pub use pod::{NOTIFY_DELAY, Pod};
pub use promise::Scope;
use streams::{Direction, Stream};
pub use vendor::Vendor;
pub use workload::{Costs, Fate, Load, Names, Outcomes, Wait};

/// Notes what happened, if a trace is wanted.
macro_rules! trace {
    ($world:expr, $($text:tt)*) => {
        if let Some(trace) = &mut $world.trace {
            trace(format!("{:>11.6} {}", $world.now.0 as f64 / 1e9, format_args!($($text)*)));
        }
    };
}
use trace;

pub struct Setup {
    pub seed: u64,
    pub nodes: usize,
    /// What the nodes support at first.
    pub newest_version: Version,
    pub limits: Vec<LimitName>,
    /// Between any two processes. Each message takes half of it, give or take a quarter.
    pub round_trip: Duration,
    pub disk_write: Duration,
    pub snapshot_every: u64,
    pub trace: Option<Box<dyn FnMut(String)>>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            seed: 1,
            nodes: 3,
            newest_version: Version::NEWEST,
            limits: vec!["vendor".parse().unwrap()],
            round_trip: Duration::from_micros(600),
            disk_write: millis(2),
            snapshot_every: 10_000,
            trace: None,
        }
    }
}

/// Nodes, pods and limits are known by their places in these lists.
pub struct World {
    /// True time, which no process can read.
    pub now: Moment,
    /// How far ahead of it every node's wall clock is.
    pub wall_clock_error_ms: i64,
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub limits: Vec<LimitName>,
    pub random: fastrand::Rng,
    /// One for all the limits.
    pub vendor: Vendor,
    /// How often each fault and each rare path was reached.
    pub tally: BTreeMap<&'static str, u64>,
    /// What has become of each call, if that is wanted.
    pub fates: Option<Vec<Fate>>,
    /// Whether a campaign uses classes, keys and observe mode.
    has_classes_and_keys: bool,
    /// Whether it applies whole files, and makes temporary changes.
    has_operations: bool,
    has_outage_caps: bool,
    has_pushback: bool,
    /// What each of its limits is, for life.
    kinds: Vec<settings::Kind>,
    /// Whether it links them.
    has_links: bool,
    scale: scale::Scale,
    cluster: Cluster,
    checker: Checker,
    streams: BTreeMap<u64, Stream>,
    /// Those that wait for their node to learn of a leader.
    held_streams: BTreeSet<u64>,
    network: faults::Network,
    operator: operator::Operator,
    events: BTreeMap<(Moment, u64), Event>,
    ids_used: u64,
    round_trip: Duration,
    disk_write: Duration,
    snapshot_every: u64,
    trace: Option<Box<dyn FnMut(String)>>,
}

enum Event {
    Node(usize, NodeEvent),
    Pod(usize, PodEvent),
    DiskDone {
        node: usize,
        life: u64,
    },
    Restart(usize),
    Connect(u64),
    Pump(u64, Direction),
    /// The vendor is done with a call, or has noticed that it was cancelled.
    VendorDone {
        pod: usize,
        call: u64,
    },
}

enum NodeEvent {
    Wake,
    Peer(PeerInput),
    Written { life: u64 },
    Encoded { life: u64, snapshot: Box<raft::prelude::Snapshot> },
}

enum PodEvent {
    Wake,
    /// The next call of a steady load, unless that load has since been replaced.
    Arrival {
        limit: usize,
        load: u64,
    },
    Offer(Box<workload::Offer>),
    Settle {
        call: u64,
        actual: u32,
    },
    /// A waiting caller asked to be polled now.
    CallerTimer(u64),
    Release {
        call: u64,
        cancelled: bool,
    },
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let mut random = fastrand::Rng::with_seed(setup.seed);
        let founder = |index: usize| Founder {
            node_id: index.to_string(),
            raft_id: index as u64 + 1,
            address: String::new(),
        };
        let cluster = Cluster { id: 1, founders: (0..setup.nodes).map(founder).collect() };
        let mut world = Self {
            now: Moment::ZERO,
            nodes: (0..setup.nodes)
                .map(|index| Node::new(index.to_string(), setup.newest_version, &mut random))
                .collect(),
            pods: Vec::new(),
            checker: Checker::new(setup.limits.len(), &cluster),
            cluster,
            has_operations: false,
            has_outage_caps: false,
            has_pushback: false,
            kinds: vec![settings::Kind::CAP; setup.limits.len()],
            has_links: false,
            scale: scale::Scale::SMALL,
            limits: setup.limits,
            random,
            wall_clock_error_ms: 0,
            vendor: Vendor::default(),
            tally: BTreeMap::new(),
            fates: None,
            has_classes_and_keys: false,
            streams: BTreeMap::new(),
            held_streams: BTreeSet::new(),
            network: faults::Network::default(),
            operator: operator::Operator::default(),
            events: BTreeMap::new(),
            ids_used: 0,
            round_trip: setup.round_trip,
            disk_write: setup.disk_write,
            snapshot_every: setup.snapshot_every,
            trace: setup.trace,
        };
        (0..setup.nodes).for_each(|node| world.start_node(node));
        world
    }

    /// A default cluster that has one limit.
    pub fn with_cap(cap: u32) -> Self {
        let mut world = Self::new(Setup::default());
        world.set_cap(0, cap);
        world
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// Returns how long it took for the condition to hold, if that was within `time_limit`.
    pub fn run_until(
        &mut self,
        time_limit: Duration,
        mut condition: impl FnMut(&Self) -> bool,
    ) -> Option<Duration> {
        let (began, end) = (self.now, self.now + time_limit);
        while !condition(self) {
            let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) else {
                self.now = end;
                return None;
            };
            let ((at, _), event) = next.remove_entry();
            self.now = at;
            self.handle(event);
            self.check_promise();
        }
        Some(self.now.since(began))
    }

    /// Like [`Self::run_until`], for what must happen.
    #[track_caller]
    pub fn expect(
        &mut self,
        what: &str,
        time_limit: Duration,
        condition: impl FnMut(&Self) -> bool,
    ) -> Duration {
        match self.run_until(time_limit, condition) {
            Some(took) => took,
            None => panic!("{what} took more than {time_limit:?}"),
        }
    }

    pub fn count(&self, what: &str) -> u64 {
        self.tally.get(what).copied().unwrap_or(0)
    }

    fn handle(&mut self, event: Event) {
        let frozen_until = match event {
            Event::Node(node, _) => self.nodes[node].frozen_until,
            Event::Pod(pod, _) => self.pods[pod].frozen_until,
            _ => Moment::ZERO,
        };
        if self.now < frozen_until {
            return self.after_thaw(frozen_until, event);
        }
        match event {
            Event::Node(node, event) => self.handle_node_event(node, event),
            Event::Pod(pod, event) => self.handle_pod_event(pod, event),
            Event::DiskDone { node, life } => self.finish_write(node, life),
            Event::Restart(node) => self.start_node(node),
            Event::Connect(stream) => self.connect(stream),
            Event::Pump(stream, direction) => self.pump(stream, direction),
            Event::VendorDone { pod, call } => self.end_at_vendor(pod, call),
        }
    }

    /// When a process wakes, its threads run in any order.
    fn after_thaw(&mut self, thaw: Moment, event: Event) {
        let at = thaw + self.between(Duration::ZERO, millis(1));
        self.at(at, event);
    }

    fn at(&mut self, at: Moment, event: Event) {
        let id = self.new_id();
        self.events.insert((at.max(self.now), id), event);
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.at(self.now + delay, event);
    }

    fn new_id(&mut self) -> u64 {
        self.ids_used += 1;
        self.ids_used
    }

    fn between(&mut self, least: Duration, most: Duration) -> Duration {
        least + (most - least).mul_f64(self.random.f64())
    }

    fn one_way(&mut self) -> Duration {
        self.half_of(self.round_trip)
    }

    fn half_of(&mut self, round_trip: Duration) -> Duration {
        self.between(round_trip * 3 / 8, round_trip * 5 / 8)
    }

    fn note(&mut self, what: &'static str) {
        self.note_many(what, 1);
    }

    fn note_many(&mut self, what: &'static str, times: u64) {
        if times > 0 {
            *self.tally.entry(what).or_default() += times;
        }
    }
}
