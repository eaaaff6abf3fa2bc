//! Each limit's recent past, so that a chart is not empty when it opens. It ends with the term.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{LeaseId, LimitName, Moment, v1};

use super::{Leader, timestamp};
use crate::state::State;

const MAX_PER_LIMIT: usize = 300;
/// Of samples, and of events, over all limits. With many limits each gets a shorter past.
const MAX_IN_ALL: usize = 100_000;
const PODS_PER_SAMPLE: usize = 10;
const EVENTS_PER_PICTURE: usize = 10;
const MERGE_WITHIN: Duration = Duration::from_secs(1);

/// What the wall clock read at some moment. It only labels what operators see.
#[derive(Clone, Copy, Default)]
pub struct WallClock {
    pub at: Moment,
    pub unix_ms: u64,
}

pub struct Timelines {
    clock: WallClock,
    elected_at: Moment,
    /// The last record of the history that has been looked at.
    sequence: u64,
    by_limit: BTreeMap<LimitName, Timeline>,
}

#[derive(Default)]
struct Timeline {
    samples: VecDeque<(Moment, Sample)>,
    events: VecDeque<Event>,
}

#[derive(PartialEq)]
struct Sample {
    /// The cap, the permits granted, the calls in flight, and the demand.
    totals: [u32; 4],
    largest: Vec<(LeaseId, Arc<str>, u32)>,
}

struct Event {
    at: Moment,
    kind: Kind,
    /// The first pod's name, or the cap's change.
    subject: Arc<str>,
    others: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Join,
    Exit,
    Expiry,
    Eviction,
    Cap,
}

impl Timelines {
    pub fn new(now: Moment, clock: WallClock, state: &State) -> Self {
        let sequence = state.history().back().map_or(0, |last| last.sequence);
        Self { clock, elected_at: now, sequence, by_limit: BTreeMap::new() }
    }

    pub fn note(&mut self, now: Moment, limit: &LimitName, kind: Kind, subject: Arc<str>) {
        let (room, events) = (self.room(), &mut self.by_limit.entry(limit.clone()).or_default().events);
        let mut recent = events.iter_mut().rev().take_while(|event| now < event.at + MERGE_WITHIN);
        match recent.find(|event| event.kind == kind && kind != Kind::Cap) {
            Some(event) => event.others += 1,
            None => push_bounded(events, Event { at: now, kind, subject, others: 0 }, room),
        }
    }

    /// Marks the changes of caps that have come on record since it was last called.
    pub fn follow_history(&mut self, now: Moment, state: &State) {
        let (history, seen) = (state.history(), self.sequence);
        let unseen = history.iter().rev().take_while(|record| record.sequence > seen).count();
        for record in history.range(history.len() - unseen..) {
            self.sequence = record.sequence;
            let Some((revision, Ok(limit))) = record.revision.as_ref().map(|it| (it, it.limit.parse()))
            else {
                continue;
            };
            match revision.differences.iter().find(|difference| difference.field == "max_concurrent") {
                _ if state.live_limit(&limit).is_err() => drop(self.by_limit.remove(&limit)),
                Some(cap) if !cap.before.is_empty() => {
                    self.note(now, &limit, Kind::Cap, format!("{} to {}", cap.before, cap.after).into())
                }
                _ => {}
            }
        }
    }

    pub fn time(&self, moment: Moment) -> Option<prost_types::Timestamp> {
        timestamp(self.clock.unix_ms + moment.since(self.clock.at).as_millis() as u64)
    }

    pub fn recent_events(&self, limit: &LimitName) -> Vec<v1::Event> {
        self.events(limit, EVENTS_PER_PICTURE)
    }

    fn events(&self, limit: &LimitName, most: usize) -> Vec<v1::Event> {
        let events = self.by_limit.get(limit).into_iter().flat_map(|timeline| timeline.events.iter().rev());
        let election = v1::Event {
            time: self.time(self.elected_at),
            kind: "election".into(),
            text: "a leader was elected".into(),
        };
        let mut events: Vec<_> =
            events.map(|event| self.view_event(event)).chain([election]).take(most).collect();
        events.reverse();
        events
    }

    fn view_event(&self, Event { at, kind, subject, others }: &Event) -> v1::Event {
        let who = if *others == 0 { subject.to_string() } else { format!("{subject} and {others} more") };
        let (kind, text) = match kind {
            Kind::Join => ("join", format!("{who} joined")),
            Kind::Exit => ("exit", format!("{who} left")),
            Kind::Expiry => ("expiry", format!("{who} expired")),
            Kind::Eviction => ("eviction", format!("evicted {who}")),
            Kind::Cap => ("cap", format!("the cap went from {subject}")),
        };
        v1::Event { time: self.time(*at), kind: kind.into(), text }
    }

    fn room(&self) -> usize {
        (MAX_IN_ALL / self.by_limit.len().max(1)).clamp(1, MAX_PER_LIMIT)
    }
}

impl Leader {
    /// Call it about once a second for each limit that has changed.
    pub fn take_sample(&mut self, now: Moment, name: &LimitName, state: &State) {
        let Ok(limit) = state.live_limit(name) else { return drop(self.timelines.by_limit.remove(name)) };
        let (all, mut largest) = (self.total_use(name), Vec::new());
        if let Some(book) = self.books.get(name) {
            let permits = |id: LeaseId| {
                book.ledger
                    .accounts_of(id)
                    .map(|account| book.ledger.count(account))
                    .fold(0, u32::saturating_add)
            };
            let mut holders: Vec<_> = limit
                .leases
                .iter()
                .map(|id| (*id, permits(*id)))
                .filter(|(_, permits)| *permits > 0)
                .collect();
            holders.sort_by_key(|(_, permits)| std::cmp::Reverse(*permits));
            holders.truncate(PODS_PER_SAMPLE);
            largest = holders
                .into_iter()
                .map(|(id, permits)| (id, self.leases[&id].pod.clone(), permits))
                .collect();
        }
        let sample = Sample {
            totals: [limit.record.max_concurrent, all.granted(), all.in_flight(), all.demand()],
            largest,
        };
        let (room, samples) =
            (self.timelines.room(), &mut self.timelines.by_limit.entry(name.clone()).or_default().samples);
        if samples.back().is_none_or(|(_, last)| *last != sample) {
            push_bounded(samples, (now, sample), room);
        }
    }

    pub fn view_timeline(&self, name: &LimitName) -> v1::Timeline {
        let view = |(at, Sample { totals: [max_concurrent, granted, in_flight, demand], largest }): &(
            Moment,
            Sample,
        )| {
            let lease = |(id, pod, permits): &(LeaseId, Arc<str>, u32)| v1::Lease {
                id: id.0,
                pod: pod.to_string(),
                permits: Some(*permits),
                ..Default::default()
            };
            let (time, leases) = (self.timelines.time(*at), largest.iter().map(lease).collect());
            v1::Sample {
                time,
                max_concurrent: *max_concurrent,
                granted: *granted,
                in_flight: *in_flight,
                demand: *demand,
                leases,
            }
        };
        let samples = self.timelines.by_limit.get(name).into_iter().flat_map(|timeline| &timeline.samples);
        v1::Timeline { samples: samples.map(view).collect(), events: self.timelines.events(name, usize::MAX) }
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, room: usize) {
    queue.drain(..(queue.len() + 1).saturating_sub(room));
    queue.push_back(item);
    queue.shrink_to(2 * room);
}
