//! What operators see: pictures of limits, their recent past, and advice.
//!
//! It reads the leader and is fed its events. The leader knows nothing of it, so nothing here can affect a permit.

mod advice;
mod condition;
mod members;
mod permit_states;
mod recent;
mod timeline;
mod traffic;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{LimitName, Moment, figures};

use members::Unreachable;
pub use timeline::WallClock;
use timeline::{Kind, Timelines};
pub use traffic::CallCounts;
use traffic::TrafficLog;
pub use view::{View, seconds};

use crate::{
    leader::{Event, Leader},
    state::State,
};

/// It lasts for one leader's term.
pub struct Insight {
    timelines: Timelines,
    unreachable: Unreachable,
    /// Only for limits that have had calls.
    traffic: BTreeMap<LimitName, TrafficLog>,
    changed: BTreeSet<LimitName>,
    /// The last record of the history that has been looked at.
    sequence: u64,
}

impl Insight {
    pub fn new(now: Moment, clock: WallClock, state: &State) -> Self {
        let (traffic, changed) = Default::default();
        Self {
            timelines: Timelines::new(now, clock),
            unreachable: Unreachable::default(),
            traffic,
            changed,
            sequence: state.history.last_sequence(),
        }
    }

    /// Takes in what has happened since it was last called.
    pub fn follow(&mut self, now: Moment, leader: &mut Leader, state: &State) {
        self.follow_history(now, state);
        while let Some(event) = leader.poll_event() {
            match event {
                Event::Changed(name) => {
                    if state.limits.live(&name).is_err() {
                        self.traffic.remove(&name);
                        self.timelines.forget(&name);
                    }
                    self.changed.insert(name);
                }
                Event::Lease { limit, pod, event } => {
                    self.timelines.note(now, &limit, Kind::Lease(event), pod)
                }
                Event::Paused(name, paused) => {
                    if paused.resume {
                        self.timelines.note(now, &name, Kind::Resume, Arc::default());
                    }
                    for pause in &paused.pauses {
                        let wait = figures::time(Duration::from_millis(pause.left_ms.into()));
                        let whom =
                            pause.key.as_ref().map(|key| format!(" for key {key:?}")).unwrap_or_default();
                        self.timelines.note(now, &name, Kind::Pause, format!("{wait}{whom}").into());
                    }
                }
                Event::Traffic(name, traffic) => {
                    if let Ok(limit) = state.limits.live(&name) {
                        self.traffic.entry(name.clone()).or_default().add(now, &traffic, limit);
                        self.changed.insert(name);
                    }
                }
            }
        }
    }

    /// Call it several times a second, with the members that the leader has not just heard from.
    pub fn follow_cluster(&mut self, clock: WallClock, unreachable: Vec<String>, state: &State) {
        if self.timelines.correct_clock(clock) | self.unreachable.follow(clock.at, unreachable) {
            self.changed.extend(state.limits.live_after("").map(|(name, _)| name.clone()));
        }
    }

    /// The limits whose picture has changed since this was last called.
    pub fn take_changed(&mut self) -> BTreeSet<LimitName> {
        std::mem::take(&mut self.changed)
    }

    /// Call it about once a second for each limit that has changed.
    pub fn take_sample(&mut self, now: Moment, name: &LimitName, leader: &Leader, state: &State) {
        match (View { now, state, leader, insight: self }).sample(name) {
            Some(sample) => self.timelines.add_sample(now, name, sample),
            None => self.timelines.forget(name),
        }
    }

    fn follow_history(&mut self, now: Moment, state: &State) {
        let (records, seen) =
            (state.history.records(), std::mem::replace(&mut self.sequence, state.history.last_sequence()));
        let unseen = records.iter().rev().take_while(|record| record.sequence > seen).count();
        for revision in records.range(records.len() - unseen..).map(|record| &record.revision) {
            if let Some(cap) = revision.change_of_cap() {
                let change = format!("{} to {}", cap.before, cap.after);
                self.timelines.note(now, &revision.limit, Kind::Cap, change.into());
            }
        }
    }
}
