//! The times for which the vendor has asked one limit's calls to wait.

use std::{collections::BTreeMap, sync::Arc, sync::atomic::Ordering::*, time::Duration};

use fleetcap_proto::{Moment, bounds::MAX_SLOTS_PER_AGENT};

use crate::sync::{AtomicU64, Mutex};

/// A key, or `None` for the whole limit.
pub type PauseScope = Option<Arc<str>>;

pub struct Pauses {
    /// How often one has begun or grown. A pool that has seen this number, and was not paused, need not look again.
    changes: AtomicU64,
    table: Mutex<Table>,
}

/// A pool's note of when it was last found not to be paused.
#[derive(Default)]
pub struct PauseCheck(AtomicU64);

#[derive(Default)]
struct Table {
    /// Zero if the limit takes no pauses.
    longest: Duration,
    by_key: bool,
    running: BTreeMap<PauseScope, Pause>,
    /// What has happened to each since the protocol last looked, and whether this pod heard it from the vendor.
    news: BTreeMap<PauseScope, bool>,
}

#[derive(Clone, Copy)]
pub struct Pause {
    pub heard_at: Moment,
    pub until: Moment,
}

impl Pauses {
    pub(super) fn new() -> Self {
        Self { changes: AtomicU64::new(0), table: Mutex::new(Table::default()) }
    }

    /// Running pauses are cut down to `longest`.
    pub fn configure(&self, now: Moment, longest: Duration, by_key: bool) {
        let mut table = self.table.lock();
        if longest < table.longest {
            self.shorten(&mut table, now + longest);
        }
        (table.longest, table.by_key) = (longest, by_key);
    }

    /// For one that the leader passes on.
    pub fn begin(&self, now: Moment, scope: PauseScope, wait: Duration) {
        self.extend(&mut self.table.lock(), now, scope, wait, false);
    }

    pub fn end_all(&self) {
        self.shorten(&mut self.table.lock(), Moment::ZERO);
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Acquire)
    }

    /// Drops those that are over. It gives each scope that has changed, with whether the leader must hear of that,
    /// and when the next one ends.
    pub fn take_news(&self, now: Moment) -> (Vec<(PauseScope, bool)>, Moment) {
        let Table { running, news, .. } = &mut *self.table.lock();
        news.extend(running.extract_if(.., |_, pause| now >= pause.until).map(|(scope, _)| (scope, false)));
        let next_end = running.values().map(|pause| pause.until).fold(Moment::NEVER, Moment::min);
        (std::mem::take(news).into_iter().collect(), next_end)
    }

    pub fn scopes(&self) -> Vec<PauseScope> {
        self.table.lock().running.keys().cloned().collect()
    }

    pub fn get(&self, scope: &PauseScope) -> Option<Pause> {
        self.table.lock().running.get(scope).copied()
    }

    /// For a call of this key that the vendor told to wait. Says whether the limit takes pauses.
    pub(super) fn obey(&self, now: Moment, key: &Arc<str>, wait: Duration) -> bool {
        let mut table = self.table.lock();
        let scope = table.by_key.then(|| key.clone());
        self.extend(&mut table, now, scope, wait, true);
        !table.longest.is_zero()
    }

    #[inline]
    pub(super) fn may_apply(&self, check: &PauseCheck) -> bool {
        self.changes.load(Acquire) != check.0.load(Relaxed)
    }

    /// When calls for a key may begin again, if they may not now.
    #[cold]
    pub(super) fn until(&self, now: Moment, key: &Arc<str>, check: &PauseCheck) -> Option<Moment> {
        let table = self.table.lock();
        let ends = [None, Some(key.clone())].map(|scope| table.running.get(&scope).map(|pause| pause.until));
        let until = ends.into_iter().flatten().max().filter(|until| now < *until);
        if until.is_none() {
            check.0.store(self.changes.load(Relaxed), Relaxed);
        }
        until
    }

    fn extend(&self, table: &mut Table, now: Moment, scope: PauseScope, wait: Duration, is_own: bool) {
        let (until, old) = (now + wait.min(table.longest), table.running.get(&scope));
        let has_room = old.is_some() || scope.is_none() || table.running.len() < MAX_SLOTS_PER_AGENT;
        if has_room && until > old.map_or(now, |old| old.until) {
            table.running.insert(scope.clone(), Pause { heard_at: now, until });
            *table.news.entry(scope).or_default() |= is_own;
            self.changes.fetch_add(1, Release);
        }
    }

    fn shorten(&self, Table { running, news, .. }: &mut Table, latest: Moment) {
        for (scope, pause) in running.iter_mut().filter(|(_, pause)| pause.until > latest) {
            pause.until = latest;
            news.entry(scope.clone()).or_default();
            self.changes.fetch_add(1, Release);
        }
    }
}
