//! Draws the limits that are watched, and samples their timelines.
//!
//! Only the task that runs Raft can read the leader. So each change is drawn once, whatever the number of watchers,
//! and in slices that leave that task most of its time.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use fleetcap_proto::{LimitName, Moment, words::Condition};
use tokio::sync::{oneshot, watch};

use super::board::{Board, Picture};
use crate::replica::Replica;

const PUBLISH_INTERVAL: Duration = Duration::from_millis(200);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps sampling to a small part of the leader's time, however large the fleet.
const SAMPLE_INTERVAL_PER_RECORD: Duration = Duration::from_micros(20);
/// Countdowns, and the figures of the last ten seconds, change although nothing happens.
const REDRAW_INTERVAL: Duration = Duration::from_secs(1);
const SLICE: Duration = Duration::from_millis(2);
/// After a slice, the task is left alone for so many times as long.
const REST: u32 = 4;

pub enum Subscription {
    /// `None` while the limit does not exist.
    One(watch::Receiver<Option<Arc<Picture>>>),
    All(watch::Receiver<Board>),
}

#[derive(Default)]
pub struct Watchers {
    of_one: BTreeMap<LimitName, watch::Sender<Option<Arc<Picture>>>>,
    of_all: Option<watch::Sender<Board>>,
    undrawn: Backlog,
    /// Each is answered once so many limits have been taken from `undrawn`.
    newcomers: VecDeque<(u64, Subscription, oneshot::Sender<Subscription>)>,
    /// Changed since their last sample for the timeline, and due for one.
    unsampled: BTreeSet<LimitName>,
    sampling: Backlog,
    /// Limits whose last picture grows stale by itself.
    ageing: BTreeSet<LimitName>,
    publish_at: Moment,
    sample_at: Moment,
    redraw_at: Moment,
    rest_until: Moment,
}

/// Limits in the order in which they came, each at most once.
#[derive(Default)]
struct Backlog {
    order: VecDeque<LimitName>,
    names: BTreeSet<LimitName>,
    taken: u64,
}

impl Watchers {
    /// The answer comes once the pictures show all that has happened so far.
    pub fn add(
        &mut self,
        only: Option<LimitName>,
        reply: oneshot::Sender<Subscription>,
        replica: &mut Replica,
    ) {
        self.collect_changes(replica);
        let subscription = match only {
            Some(name) => {
                self.undrawn.extend([name.clone()]);
                Subscription::One(self.of_one.entry(name).or_default().subscribe())
            }
            None => {
                if self.of_all.is_none() {
                    self.undrawn.extend(replica.state().limits.live_after("").map(|(name, _)| name.clone()));
                }
                Subscription::All(self.of_all.get_or_insert_default().subscribe())
            }
        };
        self.newcomers.push_back((self.undrawn.taken + self.undrawn.order.len() as u64, subscription, reply));
    }

    pub fn work(&mut self, replica: &mut Replica, now: Moment) {
        if now < self.next_timeout() {
            return;
        }
        let began = Instant::now();
        if now >= self.publish_at {
            self.plan(replica, now);
        }
        // Watchers must not keep the timelines from their turn, nor the other way round.
        let mut drawn = Vec::new();
        while self.has_backlog() && (drawn.is_empty() || began.elapsed() < SLICE) {
            self.sampling.pop().inspect(|name| replica.take_sample(now, name));
            drawn.push(self.undrawn.pop().map(|name| (self.draw(replica, now, &name), name)));
        }
        self.post(drawn.into_iter().flatten());
        self.rest_until = now + (REST + 1) * began.elapsed();
    }

    pub fn next_timeout(&self) -> Moment {
        let has_work = self.has_backlog() || !self.newcomers.is_empty();
        if has_work { self.rest_until } else { self.publish_at }
    }

    fn has_backlog(&self) -> bool {
        !self.undrawn.order.is_empty() || !self.sampling.order.is_empty()
    }

    fn plan(&mut self, replica: &mut Replica, now: Moment) {
        self.publish_at = now + PUBLISH_INTERVAL;
        self.of_one.retain(|_, sender| sender.receiver_count() > 0);
        self.of_all.take_if(|sender| sender.receiver_count() == 0);
        self.collect_changes(replica);
        if now >= self.sample_at {
            self.sample_at =
                now + SAMPLE_INTERVAL.max(SAMPLE_INTERVAL_PER_RECORD * replica.state().record_count() as u32);
            self.sampling.extend(std::mem::take(&mut self.unsampled));
        }
        if now >= self.redraw_at {
            self.redraw_at = now + REDRAW_INTERVAL;
            let ageing = std::mem::take(&mut self.ageing);
            self.draw_if_watched(ageing);
        }
    }

    fn collect_changes(&mut self, replica: &mut Replica) {
        let changed: Vec<_> = replica.take_changed().collect();
        self.unsampled.extend(changed.iter().cloned());
        self.draw_if_watched(changed);
    }

    fn draw_if_watched(&mut self, names: impl IntoIterator<Item = LimitName>) {
        self.undrawn
            .extend(names.into_iter().filter(|it| self.of_all.is_some() || self.of_one.contains_key(it)));
    }

    fn draw(&mut self, replica: &Replica, now: Moment, name: &LimitName) -> Option<Arc<Picture>> {
        let mut view = replica.view(now)?.picture(name).ok()?;
        let counts_down =
            view.is(Condition::Restored) || view.permit_states.is_some_and(|states| states.silent() > 0);
        if counts_down || view.activity.is_some() || view.paused_for.is_some() || view.paused_keys() > 0 {
            self.ageing.insert(name.clone());
        }
        Some(Arc::new(Picture { leases: std::mem::take(&mut view.leases), limit: view }))
    }

    fn post(&mut self, drawn: impl Iterator<Item = (Option<Arc<Picture>>, LimitName)>) {
        let drawn: Vec<_> = drawn.collect();
        for (picture, name) in &drawn {
            self.of_one.get(name).map(|sender| sender.send_replace(picture.clone()));
        }
        if let Some(sender) = self.of_all.as_ref().filter(|_| !drawn.is_empty()) {
            sender
                .send_modify(|board| drawn.into_iter().for_each(|(picture, name)| board.post(name, picture)));
        }
        while let Some((_, subscription, reply)) =
            self.newcomers.pop_front_if(|it| it.0 <= self.undrawn.taken)
        {
            drop(reply.send(subscription));
        }
    }
}

impl Backlog {
    fn extend(&mut self, names: impl IntoIterator<Item = LimitName>) {
        self.order.extend(names.into_iter().filter(|name| self.names.insert(name.clone())));
    }

    fn pop(&mut self) -> Option<LimitName> {
        let name = self.order.pop_front()?;
        self.names.remove(&name);
        self.taken += 1;
        Some(name)
    }
}
