//! The waits that a vendor has asked of the fleet, and the gradual return after each.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{Moment, bounds::MAX_PAUSED_KEYS, v1, whole_millis};

/// Calls return over as long as the pause lasted, up to this, in so many equal steps.
const LONGEST_RETURN: Duration = Duration::from_secs(2);
const RETURN_STEPS: u32 = 10;
/// Pods hear that a pause has grown once that adds one part in so many to what they think is left.
const NOTICEABLE_PART: u32 = 10;
const LEAST_GROWTH: Duration = Duration::from_millis(10);
/// Keeps telling the fleet to a small part of the leader's time. Meanwhile permits are recalled as usual.
const NEWS_INTERVAL_PER_LEASE: Duration = Duration::from_micros(20);
const LONGEST_NEWS_INTERVAL: Duration = Duration::from_secs(1);

/// A key, or `None` for the whole limit.
type Scope = Option<Arc<str>>;

#[derive(Default)]
pub struct Pauses {
    longest: Duration,
    /// Also those that are over, until calls have returned in full.
    by_scope: BTreeMap<Scope, Pause>,
    timers: BTreeSet<(Moment, Scope)>,
    untold: BTreeSet<Scope>,
    must_tell_resume: bool,
    may_tell_at: Moment,
    resumed_at: Option<Moment>,
}

#[derive(Clone, Copy)]
struct Pause {
    began: Moment,
    until: Moment,
    told_until: Moment,
    due: Moment,
}

impl Pauses {
    pub(super) fn set_longest(&mut self, now: Moment, longest: Duration) {
        if longest < std::mem::replace(&mut self.longest, longest) {
            self.end_by(now, now + longest);
        }
    }

    pub(super) fn hear(&mut self, now: Moment, heard: &v1::Pause) {
        let millis = |millis: u32| Duration::from_millis(millis.into());
        // The pod had no stream when an operator ended it, or the two crossed.
        if Some(now - millis(heard.age_ms)) < self.resumed_at {
            return self.tell_all_again();
        }
        let (scope, until) =
            (heard.key.as_deref().map(Arc::from), now + millis(heard.left_ms).min(self.longest));
        let old = self.by_scope.get(&scope).copied();
        let has_room = old.is_some() || scope.is_none() || self.by_scope.len() < MAX_PAUSED_KEYS;
        let fresh = Pause { began: now, until: now, told_until: now, due: now };
        let pause = old.filter(|old| now < old.until).unwrap_or(fresh);
        if has_room && until > pause.until {
            self.put(scope, Pause { until, due: now, ..pause });
        }
    }

    pub(super) fn resume(&mut self, now: Moment) {
        self.resumed_at = Some(now);
        self.end_by(now, now);
        self.tell_all_again();
    }

    /// Gives the keys whose pause may allow another number of calls now.
    pub(super) fn act(&mut self, now: Moment) -> Vec<Arc<str>> {
        let mut keys = Vec::new();
        while let Some((_, scope)) = self.timers.first().filter(|(due, _)| now >= *due).cloned() {
            let mut pause = self.take(&scope).expect("every timer has its pause");
            keys.extend(scope.clone());
            if now >= pause.tell_at() {
                pause.told_until = pause.until;
                self.untold.insert(scope.clone());
            }
            if let Some(step) = pause.step(now) {
                let due = (pause.until + pause.step_time() * step).min(pause.tell_at());
                self.put(scope, Pause { due, ..pause });
            }
        }
        keys
    }

    /// How many calls of the usual `most` may run. `None` if no pause holds any back.
    pub(super) fn allows(&self, now: Moment, key: Option<&Arc<str>>, most: u32) -> Option<u32> {
        let step = self.by_scope.get(&key.cloned())?.step(now)?;
        Some((most * step).div_ceil(RETURN_STEPS))
    }

    pub(super) fn take_news(&mut self, now: Moment, leases: usize) -> Option<v1::Paused> {
        if now < self.tell_at() {
            return None;
        }
        let untold = std::mem::take(&mut self.untold);
        let pauses: Vec<_> =
            untold.iter().filter_map(|scope| self.by_scope.get(scope)?.show(now, scope)).collect();
        let interval = NEWS_INTERVAL_PER_LEASE * (leases * pauses.len().max(1)) as u32;
        self.may_tell_at = now + interval.min(LONGEST_NEWS_INTERVAL);
        Some(v1::Paused { lease_id: 0, pauses, resume: std::mem::take(&mut self.must_tell_resume) })
    }

    pub(super) fn next_timeout(&self) -> Moment {
        self.timers.first().map_or(Moment::NEVER, |(due, _)| *due).min(self.tell_at())
    }

    pub(super) fn keys(&self) -> Vec<Arc<str>> {
        self.by_scope.keys().flatten().cloned().collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_scope.is_empty()
    }

    /// The whole limit's comes first.
    pub fn running(&self, now: Moment) -> impl Iterator<Item = v1::Pause> {
        self.by_scope.iter().filter_map(move |(scope, pause)| pause.show(now, scope))
    }

    fn tell_at(&self) -> Moment {
        if self.must_tell_resume || !self.untold.is_empty() { self.may_tell_at } else { Moment::NEVER }
    }

    fn tell_all_again(&mut self) {
        self.must_tell_resume = true;
        self.untold.extend(self.by_scope.keys().cloned());
    }

    fn end_by(&mut self, now: Moment, latest: Moment) {
        for (scope, pause) in self.by_scope.clone().into_iter().filter(|(_, pause)| pause.until > latest) {
            self.put(
                scope,
                Pause { until: latest, told_until: pause.told_until.min(latest), due: now, ..pause },
            );
        }
    }

    fn put(&mut self, scope: Scope, pause: Pause) {
        self.take(&scope);
        self.timers.insert((pause.due, scope.clone()));
        self.by_scope.insert(scope, pause);
    }

    fn take(&mut self, scope: &Scope) -> Option<Pause> {
        self.by_scope.remove(scope).inspect(|pause| _ = self.timers.remove(&(pause.due, scope.clone())))
    }
}

impl Pause {
    /// 0 while it runs, and `None` once all calls may return.
    fn step(&self, now: Moment) -> Option<u32> {
        (0..RETURN_STEPS).find(|step| now < self.until + self.step_time() * *step)
    }

    fn step_time(&self) -> Duration {
        self.until.since(self.began).min(LONGEST_RETURN) / RETURN_STEPS
    }

    /// Each call that was in flight may come back with a slightly later end, and few are worth a message to every pod.
    fn tell_at(&self) -> Moment {
        match self.until.since(self.told_until) {
            growth if growth < LEAST_GROWTH && (growth.is_zero() || self.told_until > self.began) => {
                Moment::NEVER
            }
            growth => self.told_until - growth * NOTICEABLE_PART,
        }
    }

    fn show(&self, now: Moment, scope: &Scope) -> Option<v1::Pause> {
        let (key, left_ms) = (scope.as_deref().map(Into::into), whole_millis(self.until.since(now)));
        (left_ms > 0).then_some(v1::Pause { key, left_ms, age_ms: 0 })
    }
}
