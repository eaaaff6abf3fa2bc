//! Each limit's recent past, so that a chart is not empty when it opens. It ends with the term.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{LeaseId, LimitName, Moment, v1};

use crate::{leader::LeaseEvent, state::public::timestamp};

const MAX_PER_LIMIT: usize = 300;
/// Of samples, and of events, over all limits. With many limits each gets a shorter past.
const MAX_IN_ALL: usize = 100_000;
const EVENTS_PER_PICTURE: usize = 10;
const MERGE_WITHIN: Duration = Duration::from_secs(1);
/// Smaller differences are left alone, so that an event keeps its time from one picture to the next.
const CLOCK_TOLERANCE_MS: u64 = 1_000;

/// What the wall clock read at some moment. It only labels what operators see.
#[derive(Clone, Copy, Default)]
pub struct WallClock {
    pub at: Moment,
    pub unix_ms: u64,
}

pub struct Timelines {
    clock: WallClock,
    elected_at: Moment,
    by_limit: BTreeMap<LimitName, Timeline>,
}

#[derive(Default)]
struct Timeline {
    samples: VecDeque<(Moment, Sample)>,
    events: VecDeque<Event>,
}

#[derive(PartialEq)]
pub struct Sample {
    pub max_concurrent: u32,
    pub granted: u32,
    pub in_flight: u32,
    pub demand: u32,
    pub soft_target: Option<u32>,
    pub paused: bool,
    /// The leases that have most permits, with their pods.
    pub largest: Vec<(LeaseId, Arc<str>, u32)>,
}

struct Event {
    at: Moment,
    kind: Kind,
    /// The first pod's name, the cap's change, or the first pause.
    subject: Arc<str>,
    others: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Lease(LeaseEvent),
    Cap,
    Pause,
    Resume,
}

impl WallClock {
    fn unix_ms_at(self, moment: Moment) -> u64 {
        let [later, earlier] = [moment.since(self.at), self.at.since(moment)].map(|it| it.as_millis() as u64);
        (self.unix_ms + later).saturating_sub(earlier)
    }
}

impl Timelines {
    pub fn new(now: Moment, clock: WallClock) -> Self {
        Self { clock, elected_at: now, by_limit: BTreeMap::new() }
    }

    pub fn note(&mut self, now: Moment, limit: &LimitName, kind: Kind, subject: Arc<str>) {
        let (room, events) = (self.room(), &mut self.by_limit.entry(limit.clone()).or_default().events);
        let mut recent = events.iter_mut().rev().take_while(|event| now < event.at + MERGE_WITHIN);
        match recent.find(|event| event.kind == kind && kind != Kind::Cap) {
            Some(event) => event.others += 1,
            None => push_bounded(events, Event { at: now, kind, subject, others: 0 }, room),
        }
    }

    pub fn add_sample(&mut self, now: Moment, limit: &LimitName, sample: Sample) {
        let (room, samples) = (self.room(), &mut self.by_limit.entry(limit.clone()).or_default().samples);
        log_reactions(limit, samples.back().map(|(_, last)| last), &sample);
        if samples.back().is_none_or(|(_, last)| *last != sample) {
            push_bounded(samples, (now, sample), room);
        }
    }

    pub fn forget(&mut self, limit: &LimitName) {
        self.by_limit.remove(limit);
    }

    pub fn view(&self, limit: &LimitName) -> v1::Timeline {
        let lease = |(id, pod, permits): &(LeaseId, Arc<str>, u32)| v1::Lease {
            id: id.0,
            pod: pod.to_string(),
            permits: Some(*permits),
            ..Default::default()
        };
        let samples = self.by_limit.get(limit).into_iter().flat_map(|timeline| &timeline.samples);
        let samples = samples.map(
            |&(
                at,
                Sample { max_concurrent, granted, in_flight, demand, soft_target, paused, ref largest },
            )| {
                let leases = largest.iter().map(lease).collect();
                v1::Sample {
                    time: self.time(at),
                    max_concurrent,
                    granted,
                    in_flight,
                    demand,
                    leases,
                    soft_target,
                    paused,
                }
            },
        );
        v1::Timeline { samples: samples.collect(), events: self.events(limit, usize::MAX) }
    }

    pub fn time(&self, moment: Moment) -> Option<prost_types::Timestamp> {
        timestamp(self.clock.unix_ms_at(moment))
    }

    /// Says whether the wall clock has been set since it was last read. All times then move with it.
    pub fn correct_clock(&mut self, clock: WallClock) -> bool {
        let is_off = self.clock.unix_ms_at(clock.at).abs_diff(clock.unix_ms) > CLOCK_TOLERANCE_MS;
        if is_off {
            self.clock = clock;
        }
        is_off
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
            Kind::Lease(LeaseEvent::Join) => ("join", format!("{who} joined")),
            Kind::Lease(LeaseEvent::Exit) => ("exit", format!("{who} left")),
            Kind::Lease(LeaseEvent::Expiry) => ("expiry", format!("{who} expired")),
            Kind::Lease(LeaseEvent::Eviction) => ("eviction", format!("evicted {who}")),
            Kind::Cap => ("cap", format!("the cap went from {subject}")),
            Kind::Pause if *others == 0 => ("pause", format!("the vendor asked for a pause of {subject}")),
            Kind::Pause => {
                ("pause", format!("the vendor asked for {} pauses, the first of {subject}", others + 1))
            }
            Kind::Resume => ("resume", "an operator ended the pauses".into()),
        };
        v1::Event { time: self.time(*at), kind: kind.into(), text }
    }

    fn room(&self) -> usize {
        (MAX_IN_ALL / self.by_limit.len().max(1)).clamp(1, MAX_PER_LIMIT)
    }
}

/// Samples are a second apart, which bounds the number of lines.
fn log_reactions(limit: &LimitName, last: Option<&Sample>, sample: &Sample) {
    match (last.is_some_and(|last| last.paused), sample.paused) {
        (false, true) => tracing::warn!(%limit, "paused, as the vendor asked"),
        (true, false) => tracing::info!(%limit, "the pause is over"),
        _ => {}
    }
    match (last.and_then(|last| last.soft_target), sample.soft_target) {
        (None, Some(soft_target)) => {
            tracing::warn!(%limit, soft_target, "the vendor takes less than the cap")
        }
        (Some(_), None) => tracing::info!(%limit, "the soft target is lifted"),
        _ => {}
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, room: usize) {
    queue.drain(..(queue.len() + 1).saturating_sub(room));
    queue.push_back(item);
    queue.shrink_to(2 * room);
}
