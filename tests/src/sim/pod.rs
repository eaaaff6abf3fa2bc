//! Runs an agent, as the real link does.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use fleetcap_agent::{
    pool::{Gate, Pool},
    protocol::{Action, Agent, Config},
};
use fleetcap_control_plane::leader::Access;
use fleetcap_proto::{LeaseId, Moment, SlotName, v1::ToAgent};

use super::{
    Event, PodEvent, World,
    clock::DriftingClock,
    millis, trace,
    workload::{Call, Load, Names, Outcomes, Waiter},
};

pub const CANCEL_LINGER: Duration = millis(100);
/// How long the link's thread takes to wake.
const BELL_DELAY: Duration = Duration::from_micros(50);

pub struct Pod {
    /// `None` once the process has ended.
    agent: Option<Agent>,
    /// By limit.
    pub bulkheads: Vec<Bulkhead>,
    /// It knows only a load balancer's address, so it cannot go straight to the leader.
    pub relayed: bool,
    pub dials: u64,
    /// What its next stream is allowed.
    pub access: Arc<Access>,
    pub(super) leaving: bool,
    pub(super) clock: DriftingClock,
    pub(super) stream: Option<u64>,
    pub(super) calls: BTreeMap<u64, Call>,
    pub(super) waiters: BTreeMap<u64, Waiter>,
    pub(super) frozen_until: Moment,
    /// By node.
    pub(super) cuts: BTreeMap<usize, Moment>,
    pub(super) wake_at: Moment,
    rung: Arc<Mutex<Vec<Arc<Pool>>>>,
    next_node: usize,
}

pub struct Bulkhead {
    /// For calls with no class and no key.
    pub pool: Arc<Pool>,
    pub outcomes: Outcomes,
    /// As the vendor counts them.
    pub in_flight: u32,
    /// The last that the leader said that it had opened.
    pub lease: LeaseId,
    /// Each steady load, by its id.
    pub(super) loads: BTreeMap<u64, (Load, Names)>,
}

impl Pod {
    pub fn is_alive(&self) -> bool {
        self.agent.is_some()
    }

    pub(super) fn cut_until(&self, node: usize) -> Moment {
        self.cuts.get(&node).copied().unwrap_or_default()
    }
}

impl World {
    /// Starts a pod that uses every limit.
    pub fn add_pod(&mut self) -> usize {
        let index = self.pods.len();
        trace!(self, "pod {index} starts");
        let clock = DriftingClock::new(&mut self.random);
        let config =
            Config { pod: index.to_string(), cancel_linger: CANCEL_LINGER, seed: self.random.u64(..) };
        let mut agent = Agent::new(clock.read(self.now), config);
        let rung = Arc::new(Mutex::new(Vec::new()));
        let bulkhead = |name: &fleetcap_proto::LimitName| {
            let rung = Arc::downgrade(&rung);
            let gate = Gate::new(name.as_str(), move |pool| {
                rung.upgrade().map(|rung| rung.lock().unwrap().push(pool)).is_some()
            });
            agent.add_limit(clock.read(self.now), name.clone(), gate.clone());
            let (pool, (outcomes, loads)) = (gate.pool(&SlotName::default()), Default::default());
            Bulkhead { pool, outcomes, in_flight: 0, lease: LeaseId(0), loads }
        };
        self.pods.push(Pod {
            bulkheads: self.limits.iter().map(bulkhead).collect(),
            agent: Some(agent),
            relayed: false,
            dials: 0,
            access: Arc::default(),
            leaving: false,
            clock,
            stream: None,
            calls: BTreeMap::new(),
            waiters: BTreeMap::new(),
            frozen_until: Moment::ZERO,
            cuts: BTreeMap::new(),
            wake_at: Moment::NEVER,
            rung,
            next_node: self.random.usize(..self.nodes.len()),
        });
        self.wake_pod_by(index, self.now);
        index
    }

    pub fn shut_down_pod(&mut self, pod: usize) {
        trace!(self, "pod {pod} shuts down");
        self.note("pod shut down");
        self.pods[pod].leaving = true;
        self.drive_agent(pod, Agent::shut_down);
    }

    pub fn kill_pod(&mut self, pod: usize) {
        self.note("pod killed");
        self.end_pod(pod);
    }

    pub(super) fn handle_pod_event(&mut self, index: usize, event: PodEvent) {
        let pod = &mut self.pods[index];
        match event {
            _ if !pod.is_alive() => return,
            PodEvent::Wake if self.now >= pod.wake_at => {
                pod.wake_at = Moment::NEVER;
                return self.drive_agent(index, |_, _| ());
            }
            PodEvent::Wake => return,
            PodEvent::Arrival { limit, load } => self.arrive(index, limit, load),
            PodEvent::Offer { limit, name, duration, patience } => {
                self.call(index, limit, &name, duration, patience)
            }
            PodEvent::GiveUp { waiter } => self.give_up(index, waiter),
            PodEvent::Release { call, cancelled } => self.release(index, call, cancelled),
        }
        self.run_callers(index);
    }

    /// `None` is the end of the stream.
    pub(super) fn deliver_to_pod(&mut self, pod: usize, message: Option<ToAgent>) {
        let Some(message) = message else {
            return self.drive_agent(pod, |agent, now| agent.handle_disconnected(now, "closed"));
        };
        match &message {
            ToAgent::Opened(opened) => {
                let limit = self.limits.iter().position(|name| name.as_str() == opened.limit).unwrap();
                self.pods[pod].bulkheads[limit].lease = LeaseId(opened.terms.unwrap().lease_id);
                self.checker.note_terms(opened.terms.as_slice());
            }
            ToAgent::Renewed(renewed) => self.checker.note_terms(&renewed.leases),
            ToAgent::Expired(_) if !self.pods[pod].leaving => {
                self.note("live pod told that its lease is over")
            }
            _ => {}
        }
        self.drive_agent(pod, |agent, now| agent.handle_message(now, message));
    }

    pub(super) fn wake_pod_by(&mut self, pod: usize, at: Moment) {
        if at < self.pods[pod].wake_at {
            self.pods[pod].wake_at = at;
            self.at(at, Event::Pod(pod, PodEvent::Wake));
        }
    }

    /// The application's threads get their turn, and may ring for the link.
    fn run_callers(&mut self, pod: usize) {
        self.cancel_lost_calls(pod);
        self.poll_waiters(pod);
        if !self.pods[pod].rung.lock().unwrap().is_empty() {
            self.wake_pod_by(pod, self.now + BELL_DELAY);
        }
    }

    fn drive_agent(&mut self, index: usize, input: impl FnOnce(&mut Agent, Moment)) {
        let pod = &mut self.pods[index];
        let Some(agent) = &mut pod.agent else { return };
        let now = pod.clock.read(self.now);
        input(agent, now);
        let rung = std::mem::take(&mut *pod.rung.lock().unwrap());
        rung.into_iter().for_each(|pool| agent.handle_rung(now, pool));
        agent.act(now);
        let actions: Vec<_> = std::iter::from_fn(|| agent.poll_action()).collect();
        let (has_left, timeout) = (agent.has_left(now), agent.next_timeout());
        for action in actions {
            let pod = &mut self.pods[index];
            match action {
                Action::Dial => {
                    pod.dials += 1;
                    let mut after =
                        (1..=self.nodes.len()).map(|step| (pod.next_node + step) % self.nodes.len());
                    pod.next_node = after.find(|node| !self.nodes[*node].retired).unwrap_or(0);
                    let node = pod.next_node;
                    self.pods[index].stream = Some(self.dial(index, node));
                }
                Action::Send(message) => self.push_up(self.pods[index].stream.unwrap(), Some(message)),
                Action::HangUp => self.hang_up(index),
            }
        }
        if has_left {
            return self.end_pod(index);
        }
        self.wake_pod_by(index, self.pods[index].clock.when(timeout).max(self.now + BELL_DELAY));
        self.run_callers(index);
    }

    fn hang_up(&mut self, pod: usize) {
        if let Some(stream) = self.pods[pod].stream.take() {
            trace!(self, "pod {pod} hangs up");
            self.push_up(stream, None);
        }
    }

    fn end_pod(&mut self, pod: usize) {
        trace!(self, "pod {pod} ends");
        self.hang_up(pod);
        self.pods[pod].agent = None;
        for call in self.pods[pod].calls.keys().copied().collect::<Vec<_>>() {
            self.end_at_vendor(pod, call);
        }
    }
}
