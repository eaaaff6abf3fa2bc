//! The baseline: one semaphore on a server, which each call asks for a permit and tells when it ends.
//!
//! It obeys a limit's documented settings, and shares no code with the allocator. A queued call's time runs out on the
//! server, so no permit is ever sent to a caller that has gone.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
    sync::Arc,
    time::Duration,
};

use fleetcap_control_plane::state::Settings;
use fleetcap_proto::words::Fairness;

use super::{Call, Config, Run};
use crate::sim::{Fate, NOTIFY_DELAY, Wait};

/// What happens to a call, each at the time that it takes effect.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Released,
    Offered,
    Requested,
    TimedOut,
}

/// A class, a key in it, or a pod in that.
#[derive(Default)]
struct Party {
    holding: u32,
    served_at: Duration,
}

/// A class and a key.
type Lane = (Arc<str>, Arc<str>);

struct Semaphore<'a> {
    config: &'a Config,
    settings: &'a Settings,
    calls: &'a [Call],
    now: Duration,
    events: BinaryHeap<Reverse<(Duration, Event, usize)>>,
    line: BTreeMap<Lane, BTreeMap<usize, VecDeque<usize>>>,
    in_use: u32,
    classes: BTreeMap<Arc<str>, u32>,
    keys: BTreeMap<Arc<str>, u32>,
    lanes: BTreeMap<Lane, Party>,
    pods: BTreeMap<(Lane, usize), Party>,
    fates: Vec<Fate>,
}

pub fn run(config: &Config, settings: &Settings, calls: &[Call]) -> Run {
    let mut semaphore = Semaphore {
        config,
        settings,
        calls,
        now: Duration::ZERO,
        events: calls.first().map(|call| Reverse((call.at, Event::Offered, 0))).into_iter().collect(),
        line: BTreeMap::new(),
        in_use: 0,
        classes: BTreeMap::new(),
        keys: BTreeMap::new(),
        lanes: BTreeMap::new(),
        pods: BTreeMap::new(),
        fates: Vec::with_capacity(calls.len()),
    };
    while let Some(Reverse((at, event, call))) = semaphore.events.pop() {
        semaphore.now = at;
        semaphore.handle(event, call);
    }
    let admitted = semaphore.fates.iter().filter(|fate| fate.admitted).count();
    Run { fates: semaphore.fates, messages: [(2 * calls.len() + admitted) as u64, 0], commits: 0 }
}

fn lane_of(call: &Call) -> Lane {
    (call.name.class.clone(), call.name.key.clone())
}

impl Semaphore<'_> {
    fn handle(&mut self, event: Event, id: usize) {
        let call = &self.calls[id];
        match event {
            Event::Offered => {
                self.after(NOTIFY_DELAY + self.one_way(id), Event::Requested, id);
                self.events
                    .extend(self.calls.get(id + 1).map(|next| Reverse((next.at, Event::Offered, id + 1))));
            }
            Event::Requested if self.has_room_for(&lane_of(call)) => self.grant(id),
            Event::Requested => match call.wait {
                Wait::Queue { limit, max_wait } if self.queue_length(call) < limit => {
                    self.line.entry(lane_of(call)).or_default().entry(call.pod).or_default().push_back(id);
                    self.after(max_wait, Event::TimedOut, id);
                }
                _ => self.answer(id, false),
            },
            Event::TimedOut => {
                if self.leave_line(id) {
                    self.answer(id, false);
                }
            }
            Event::Released => {
                self.count(id, -1);
                while let Some(next) = self.next_in_line() {
                    self.leave_line(next);
                    self.grant(next);
                }
            }
        }
    }

    fn queue_length(&self, call: &Call) -> usize {
        self.line.get(&lane_of(call)).and_then(|pods| pods.get(&call.pod)).map_or(0, VecDeque::len)
    }

    fn has_room_for(&self, (class, key): &Lane) -> bool {
        let of_class = |class: &str| self.classes.get(class).copied().unwrap_or(0);
        let others = self.settings.classes.iter().filter(|(name, _)| ***name != **class);
        let withheld: u32 =
            others.map(|(name, it)| (it.reserved - it.lendable).saturating_sub(of_class(name))).sum();
        self.in_use + withheld < self.settings.max_concurrent
            && of_class(class) < self.settings.class_cap(class)
            && (key.is_empty() || self.keys.get(key).copied().unwrap_or(0) < self.settings.key_cap(key))
    }

    /// The class that is furthest under its reservation and share, then the key that has least, then by `fairness`.
    fn next_in_line(&self) -> Option<usize> {
        let first_of = |lane: &Lane, pods: &BTreeMap<usize, VecDeque<usize>>| {
            let ranked = pods.iter().map(|(pod, calls)| {
                let (first, party) = (calls[0], self.pods.get(&(lane.clone(), *pod)));
                match party.filter(|_| self.settings.fairness == Fairness::Pods) {
                    Some(party) => (party.holding, self.calls[first].at.max(party.served_at), first),
                    None => (0, self.calls[first].at, first),
                }
            });
            ranked.min()
        };
        let ranked =
            self.line.iter().filter(|(lane, _)| self.has_room_for(lane)).filter_map(|(lane, pods)| {
                let terms = self.settings.classes.get(&*lane.0).copied().unwrap_or_default();
                let beyond = i64::from(self.classes.get(&lane.0).copied().unwrap_or(0)) + 1
                    - i64::from(terms.reserved);
                let (_, since, first) = first_of(lane, pods)?;
                let Party { holding, served_at } = *self.lanes.get(lane).unwrap_or(&Party::default());
                Some((beyond * 1_000_000 / i64::from(terms.share), holding, since.max(served_at), first))
            });
        ranked.min().map(|(.., first)| first)
    }

    /// Says whether it was in line.
    fn leave_line(&mut self, id: usize) -> bool {
        let (lane, pod) = (lane_of(&self.calls[id]), self.calls[id].pod);
        let Some(pods) = self.line.get_mut(&lane) else { return false };
        let was_first =
            pods.get_mut(&pod).and_then(|calls| calls.pop_front_if(|first| *first == id)).is_some();
        if pods.get(&pod).is_some_and(VecDeque::is_empty) {
            pods.remove(&pod);
        }
        if pods.is_empty() {
            self.line.remove(&lane);
        }
        was_first
    }

    fn grant(&mut self, id: usize) {
        self.count(id, 1);
        self.answer(id, true);
        self.after(2 * self.one_way(id) + self.calls[id].length + NOTIFY_DELAY, Event::Released, id);
    }

    fn answer(&mut self, id: usize, admitted: bool) {
        let call = &self.calls[id];
        self.fates.push(call.fate(self.now + self.one_way(id) - call.at, admitted));
    }

    fn count(&mut self, id: usize, change: i32) {
        let call = &self.calls[id];
        let parties = [
            self.lanes.entry(lane_of(call)).or_default(),
            self.pods.entry((lane_of(call), call.pod)).or_default(),
        ];
        let of_parties = parties.map(|party| {
            party.served_at = if change > 0 { self.now } else { party.served_at };
            &mut party.holding
        });
        let class = self.classes.entry(call.name.class.clone()).or_default();
        let key = self.keys.entry(call.name.key.clone()).or_default();
        for count in [&mut self.in_use, class, key].into_iter().chain(of_parties) {
            *count = count.strict_add_signed(change);
        }
    }

    fn one_way(&self, id: usize) -> Duration {
        self.config.round_trips[self.calls[id].pod] / 2
    }

    fn after(&mut self, delay: Duration, event: Event, id: usize) {
        self.events.push(Reverse((self.now + delay, event, id)));
    }
}
