//! Runs an agent, as the real link does.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use fleetcap_agent::{
    pool::{Groups, LocalCap, PodCaps, Pool},
    protocol::{Action, Agent, Config},
};
use fleetcap_control_plane::leader::Access;
use fleetcap_proto::{
    Capabilities, LeaseId, Moment, SlotName,
    v1::{LeaseTerms, ToAgent, ToLeader},
};

use super::{
    Event, PodEvent, World,
    clock::DriftingClock,
    cover::Cover,
    millis,
    settling::EndedCall,
    trace,
    woken::Woken,
    workload::{Call, Costs, Load, Names, Outcomes, Waiter},
};

pub const CANCEL_LINGER: Duration = millis(100);
/// How long the link's thread takes to wake.
pub const NOTIFY_DELAY: Duration = Duration::from_micros(50);

pub struct Pod {
    pub name: String,
    /// On each limit.
    pub(super) outage_cap: u32,
    /// When it last sent a renewal, and each limit's last `Open`.
    asked_at: (Moment, BTreeMap<String, Moment>),
    /// `None` once the process has ended.
    agent: Option<Agent>,
    groups: Arc<Groups>,
    /// By limit.
    pub bulkheads: Vec<Bulkhead>,
    /// It knows only a load balancer's address, so it cannot go straight to the leader.
    pub relayed: bool,
    /// To any node.
    pub round_trip: Duration,
    pub dials: u64,
    /// What its next stream is allowed.
    pub access: Arc<Access>,
    /// What its agent says that it can obey. `None` is an agent of the first release, which says nothing.
    pub capabilities: Option<Capabilities>,
    pub(super) leaving: bool,
    pub(super) clock: DriftingClock,
    pub(super) stream: Option<u64>,
    pub(super) calls: BTreeMap<u64, Call>,
    pub(super) ended_calls: BTreeMap<u64, EndedCall>,
    pub(super) waiters: BTreeMap<u64, Waiter>,
    pub(super) woken: Woken,
    pub(super) frozen_until: Moment,
    /// By node.
    pub(super) cuts: BTreeMap<usize, Moment>,
    pub(super) wake_at: Moment,
    notified: Arc<Mutex<Vec<Arc<Pool>>>>,
    next_node: usize,
}

pub struct Bulkhead {
    /// For calls with no class and no key.
    pub pool: Arc<Pool>,
    pub local_cap: Option<Arc<LocalCap>>,
    pub outcomes: Outcomes,
    /// What its calls cost, unless a test says.
    pub costs: Costs,
    /// Its own calls, as the vendor counts them.
    pub in_flight: u32,
    /// The last that the leader said that it had opened.
    pub lease: LeaseId,
    pub(super) cover: Cover,
    /// As its last terms had them: each limit that a call takes with its classes, and `hold`.
    pub(super) links: BTreeMap<usize, Vec<String>>,
    pub(super) holds: bool,
    /// The application makes no calls on it, but a link may lead to it.
    pub(super) is_released: bool,
    /// Each steady load, by its id.
    pub(super) loads: BTreeMap<u64, (Load, Names)>,
}

impl Pod {
    pub fn is_alive(&self) -> bool {
        self.agent.is_some()
    }

    pub(super) fn has_calls(&self) -> bool {
        self.is_alive() && !(self.calls.is_empty() && self.waiters.is_empty())
    }

    pub(super) fn cut_until(&self, node: usize) -> Moment {
        self.cuts.get(&node).copied().unwrap_or_default()
    }
}

impl World {
    /// Starts a pod that uses every limit.
    pub fn add_pod(&mut self) -> usize {
        self.add_pod_as(self.pods.len().to_string(), 0)
    }

    pub fn add_pod_with_outage_cap(&mut self, calls: u32) -> usize {
        self.add_pod_as(self.pods.len().to_string(), calls)
    }

    /// Kills a pod, and starts another process with its name and its loads.
    pub fn restart_pod(&mut self, old: usize) -> usize {
        self.kill_pod(old);
        self.note("pod restarted");
        let new = self.add_pod_as(self.pods[old].name.clone(), self.pods[old].outage_cap);
        self.pods[new].capabilities = self.pods[old].capabilities;
        for limit in 0..self.limits.len() {
            self.pods[new].bulkheads[limit].costs = self.pods[old].bulkheads[limit].costs;
            for (load, names) in self.pods[old].bulkheads[limit].loads.clone().into_values() {
                self.add_load(new, limit, load, names);
            }
        }
        new
    }

    pub fn add_pod_as(&mut self, name: String, outage_cap: u32) -> usize {
        let index = self.pods.len();
        trace!(self, "pod {index} starts");
        let clock = DriftingClock::new(&mut self.random);
        let notified = Arc::new(Mutex::new(Vec::new()));
        let outage = self.limits.iter().map(|name| (name.to_string(), outage_cap)).collect();
        let groups = Groups::new(PodCaps { outage, local: BTreeMap::new() }, {
            let notified = Arc::downgrade(&notified);
            move |pool| notified.upgrade().map(|notified| notified.lock().unwrap().push(pool)).is_some()
        });
        let config = Config {
            groups: groups.clone(),
            pod: name.clone(),
            program: String::new(),
            cancel_linger: CANCEL_LINGER,
            seed: self.random.u64(..),
        };
        let mut agent = Agent::new(clock.read(self.now), config);
        let bulkhead = |name: &fleetcap_proto::LimitName| {
            let group = groups.name(name);
            agent.add_limit(clock.read(self.now), name);
            let (pool, (outcomes, loads)) = (group.pool(&SlotName::default()), Default::default());
            Bulkhead {
                pool,
                local_cap: None,
                outcomes,
                in_flight: 0,
                lease: LeaseId(0),
                cover: Cover::default(),
                costs: Costs::ONE,
                links: BTreeMap::new(),
                holds: false,
                is_released: false,
                loads,
            }
        };
        self.pods.push(Pod {
            name,
            outage_cap,
            asked_at: Default::default(),
            bulkheads: self.limits.iter().map(bulkhead).collect(),
            agent: Some(agent),
            groups,
            relayed: false,
            round_trip: self.round_trip,
            dials: 0,
            access: Arc::default(),
            capabilities: Some(Capabilities::OURS),
            leaving: false,
            clock,
            stream: None,
            calls: BTreeMap::new(),
            ended_calls: BTreeMap::new(),
            waiters: BTreeMap::new(),
            woken: Woken::default(),
            frozen_until: Moment::ZERO,
            cuts: BTreeMap::new(),
            wake_at: Moment::NEVER,
            notified,
            next_node: self.random.usize(..self.nodes.len()),
        });
        self.wake_pod_by(index, self.now);
        index
    }

    pub fn clock_of(&self, pod: usize) -> Moment {
        self.pods[pod].clock.read(self.now)
    }

    /// As the SDK does once the limit has long been unused.
    pub fn release_limit(&mut self, pod: usize, limit: usize) {
        let name = self.limits[limit].clone();
        self.pods[pod].groups.release(&name);
        self.pods[pod].bulkheads[limit].is_released = true;
        self.set_load(pod, limit, None);
        self.drive_agent(pod, |agent, now| agent.remove_limit(now, name));
    }

    /// Takes a released limit up again.
    pub fn resume_limit(&mut self, pod: usize, limit: usize) {
        let name = self.limits[limit].clone();
        let pool = self.pods[pod].groups.name(&name).pool(&SlotName::default());
        let bulkhead = &mut self.pods[pod].bulkheads[limit];
        (bulkhead.pool, bulkhead.is_released) = (pool, false);
        self.drive_agent(pod, |agent, now| agent.add_limit(now, &name));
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
            PodEvent::Offer(offer) => self.call(index, *offer),
            PodEvent::Settle { call, actual } => self.settle(index, call, actual),
            PodEvent::CallerTimer(waiter) => pod.woken.add(waiter),
            PodEvent::Release { call, cancelled } => self.release(index, call, cancelled),
        }
        self.run_callers(index);
    }

    /// `None` is the end of the stream.
    pub(super) fn deliver_to_pod(&mut self, pod: usize, message: Option<ToAgent>) {
        let Some(mut message) = message else {
            return self.drive_agent(pod, |agent, now| agent.handle_disconnected(now, "closed"));
        };
        // An agent ignores the terms that it does not know, and still acknowledges their version.
        let known = self.pods[pod].capabilities.unwrap_or(Capabilities::UNSTATED);
        let all_terms = match &mut message {
            ToAgent::Opened(opened) => opened.terms.as_mut_slice(),
            ToAgent::Renewed(renewed) => &mut renewed.leases,
            _ => &mut [],
        };
        for terms in all_terms {
            terms.hold &= known.includes(Capabilities::HOLD);
            terms.observe &= known.includes(Capabilities::OBSERVE);
            terms.links.retain(|_| known.includes(Capabilities::LINKS));
            if !known.includes(Capabilities::PUSHBACK) {
                (terms.max_pause_ms, terms.adapt, terms.soft_target) = (0, false, None);
            }
        }
        match &mut message {
            ToAgent::Hello(hello) => hello.takes_claims &= self.pods[pod].capabilities.is_some(),
            ToAgent::Opened(opened) => {
                let limit = self.limits.iter().position(|name| name.as_str() == opened.limit).unwrap();
                self.pods[pod].bulkheads[limit].lease = LeaseId(opened.terms.as_ref().unwrap().lease_id);
                self.note_terms(pod, self.pods[pod].asked_at.1[&opened.limit], opened.terms.as_slice());
            }
            ToAgent::Renewed(renewed) => self.note_terms(pod, self.pods[pod].asked_at.0, &renewed.leases),
            ToAgent::Expired(expired) => {
                let ended = self.pods[pod].bulkheads.iter_mut().filter(|it| it.lease.0 == expired.lease_id);
                ended.for_each(|bulkhead| bulkhead.cover = Cover::default());
                self.note_many("live pod told that its lease is over", (!self.pods[pod].leaving).into());
            }
            _ => {}
        }
        self.drive_agent(pod, |agent, now| agent.handle_message(now, message));
    }

    fn note_terms(&mut self, pod: usize, asked_at: Moment, all: &[LeaseTerms]) {
        self.checker.note_terms(self.now, all);
        for bulkhead in &mut self.pods[pod].bulkheads {
            if let Some(terms) = all.iter().find(|terms| terms.lease_id == bulkhead.lease.0) {
                let place = |name: &str| self.limits.iter().position(|it| it.as_str() == name).unwrap();
                bulkhead.links =
                    terms.links.iter().map(|it| (place(&it.limit), it.classes.clone())).collect();
                bulkhead.holds = terms.hold;
                bulkhead.cover.renew(self.now, asked_at, terms);
            }
        }
    }

    pub(super) fn wake_pod_by(&mut self, pod: usize, at: Moment) {
        if at < self.pods[pod].wake_at {
            self.pods[pod].wake_at = at;
            self.at(at, Event::Pod(pod, PodEvent::Wake));
        }
    }

    /// The application's threads get their turn, and may notify the link.
    fn run_callers(&mut self, pod: usize) {
        self.cancel_lost_calls(pod);
        self.poll_waiters(pod);
        if !self.pods[pod].notified.lock().unwrap().is_empty() {
            self.wake_pod_by(pod, self.now + NOTIFY_DELAY);
        }
    }

    fn drive_agent(&mut self, index: usize, input: impl FnOnce(&mut Agent, Moment)) {
        let pod = &mut self.pods[index];
        let Some(agent) = &mut pod.agent else { return };
        let now = pod.clock.read(self.now);
        input(agent, now);
        let notified = std::mem::take(&mut *pod.notified.lock().unwrap());
        notified.into_iter().for_each(|pool| agent.handle_notified(now, pool));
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
                Action::Send(mut message) => {
                    match &mut message {
                        ToLeader::Attach(attach) => {
                            attach.capabilities = pod.capabilities.map(|stated| stated.0);
                            // It has started over, in another cluster.
                            if attach.epoch == 1 {
                                pod.bulkheads.iter_mut().for_each(|it| it.cover = Cover::default());
                            }
                        }
                        ToLeader::Renew(renew) => {
                            pod.asked_at.0 = self.now;
                            if pod.capabilities.is_none() {
                                renew.leases.iter_mut().for_each(|lease| lease.settled_version = 0);
                            }
                        }
                        ToLeader::Pushback(pushback) if pushback.soft_target.is_some() => {
                            self.note("soft target repeated")
                        }
                        ToLeader::Traffic(traffic) if pod.capabilities.is_none() => {
                            traffic.calls.values_mut().for_each(|calls| calls.ok = 0)
                        }
                        ToLeader::Open(open) => _ = pod.asked_at.1.insert(open.limit.clone(), self.now),
                        _ => {}
                    }
                    self.push_up(self.pods[index].stream.unwrap(), Some(message));
                }
                Action::HangUp => self.hang_up(index),
            }
        }
        if has_left {
            return self.end_pod(index);
        }
        self.wake_pod_by(index, self.pods[index].clock.when(timeout).max(self.now + NOTIFY_DELAY));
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
