//! `outage_cap`: the calls that a pod runs with no permit, while it can get none.
//!
//! Such a call counts in its pool's semaphore, beyond what that allows. So it keeps a later permit from being used twice.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, Weak, atomic::Ordering::*},
    time::Duration,
};

use fleetcap_proto::{Moment, SlotName};

use super::{Generation, LeaseStatus, Pool, PoolGroup, Refusal, Ticket};
use crate::sync::{AtomicBool, Mutex};

/// How often all pools are looked through for those that are in use.
const SURVEY_INTERVAL: Duration = Duration::from_millis(100);

pub struct OutageCap {
    calls: OnceLock<u32>,
    /// The limit is a rate, which a number of calls at once cannot stand in for.
    is_void: AtomicBool,
    /// The lease admits calls, and yet the outage is not over for this pod.
    outlasts_lease: AtomicBool,
    /// Locked from counting the pod's calls until one more is counted.
    in_use: Mutex<PoolsInUse>,
}

/// Spares each call a look at thousands of idle keys. A pool that it misses has only calls that have permits.
#[derive(Default)]
struct PoolsInUse {
    pools: BTreeMap<SlotName, Weak<Pool>>,
    survey_at: Moment,
}

impl OutageCap {
    pub(super) fn new() -> Self {
        Self {
            calls: OnceLock::new(),
            is_void: AtomicBool::new(false),
            outlasts_lease: AtomicBool::new(false),
            in_use: Mutex::new(PoolsInUse::default()),
        }
    }

    /// 0 if there is none.
    pub fn calls(&self) -> u32 {
        self.calls.get().copied().filter(|_| !self.is_void.load(Acquire)).unwrap_or(0)
    }

    /// Only the first call has an effect. It must come before the protocol is given the group.
    pub fn set_calls(&self, calls: u32) {
        self.calls.get_or_init(|| calls);
    }

    pub(super) fn set_void(&self, is_void: bool) {
        self.is_void.store(is_void, Release);
    }

    pub fn set_outlasts_lease(&self, outlasts: bool) {
        self.outlasts_lease.store(outlasts, Release);
    }
}

impl PoolGroup {
    /// Whether calls may run on the outage cap now.
    pub fn is_in_outage(&self, now: Moment) -> bool {
        self.outage.calls() > 0
            && match self.guard.check(now) {
                Ok(()) => self.outage.outlasts_lease.load(Acquire),
                Err(Refusal::NoLease) => self.guard.status() != LeaseStatus::Starting,
                Err(_) => false,
            }
    }

    /// Gives the outage cap's room to those who have waited longest. With no lease, only the queued wait on.
    pub fn serve_in_outage(&self, now: Moment) {
        if !self.is_in_outage(now) {
            return;
        }
        let pools = self.outage.in_use.lock().all(now, self);
        let first_in_line = || {
            let usable = pools.iter().filter(|pool| pool.may_use_outage_cap(now));
            usable.filter_map(|pool| Some((pool.semaphore.waiting().first?, pool))).min_by_key(|it| it.0)
        };
        while let Some((_, pool)) = first_in_line()
            && let Some(waker) =
                self.with_outage_room(now, pool, 1, || pool.semaphore.serve_first_regardless())
        {
            waker.into_iter().for_each(|waker| waker.wake());
            pool.semaphore.serve_waiters();
        }
        if self.guard.check(now).is_err() {
            for pool in &pools {
                pool.semaphore.refuse(Refusal::NoLease, |queue| queue.borrowers());
            }
        }
    }

    /// Tells the running calls that their lease is lost, except as many as the outage cap.
    pub fn lose_calls_beyond_outage_cap(&self) {
        let _counting = self.outage.in_use.lock();
        let all_fit = calls_in(&self.pools()) <= self.outage.calls().into();
        if self.outage.calls() == 0 || !all_fit || self.observing.running_calls() > 0 {
            self.guard.loss.lose_all_but(self.outage.calls());
        }
    }

    /// Does that once, for whoever first finds that it is time: after a pause, callers may run before any timer does.
    #[cold]
    pub fn lose_calls_beyond_outage_cap_if_due(&self, now: Moment) {
        if self.guard.loss.take_if_due(now) {
            self.lose_calls_beyond_outage_cap();
        }
    }

    /// Runs `admit` if the pod's calls, and so many more in `pool`, fit the outage cap.
    fn with_outage_room<T>(
        &self,
        now: Moment,
        pool: &Pool,
        more: u64,
        admit: impl FnOnce() -> T,
    ) -> Option<T> {
        let mut in_use = self.outage.in_use.lock();
        in_use.survey_if_due(now, self);
        in_use.pools.insert(pool.name.clone(), pool.this.clone());
        (calls_in(&in_use.all(now, self)) + more <= self.outage.calls().into()).then(admit)
    }
}

impl Pool {
    pub(super) fn admit_in_outage(&self, now: Moment, permits: u32) -> Option<Ticket> {
        let admit = || Some((self.group.guard.loss.generation(), self.semaphore.take_regardless(permits)?));
        let (generation, taken) = self.in_outage(now, 1, admit)??;
        // A shutdown waits only for the pools that the protocol knows of.
        self.notify();
        Some(Ticket { basis: taken.into(), generation, start: self.stats.start_slowly(now) })
    }

    /// With an outage cap, callers stay queued while a lease is lost. This says that they all have the present one's
    /// permits, and gives its generation.
    pub(super) fn covered_since_outage(&self, now: Moment) -> Option<Generation> {
        let (guard, generation) = (&self.group.guard, self.group.guard.loss.generation());
        let is_covered = guard.check(now).is_ok() && self.every_call_has_a_permit();
        (self.group.outage.calls() > 0 && is_covered).then_some(generation)
    }

    pub(super) fn every_call_has_a_permit(&self) -> bool {
        self.semaphore.in_flight() <= self.permits()
    }

    /// Runs `admit` if the outage cap is in use, and has room for so many more calls.
    pub(super) fn in_outage<T>(&self, now: Moment, more: u64, admit: impl FnOnce() -> T) -> Option<T> {
        let is_usable = self.group.is_in_outage(now) && self.may_use_outage_cap(now);
        is_usable.then(|| self.group.with_outage_room(now, self, more, admit))?
    }

    fn may_use_outage_cap(&self, now: Moment) -> bool {
        self.hints.shortage() == Refusal::Full && self.paused_until(now).is_none()
    }
}

impl PoolsInUse {
    fn all(&mut self, now: Moment, group: &PoolGroup) -> Vec<Arc<Pool>> {
        self.survey_if_due(now, group);
        self.pools.values().filter_map(Weak::upgrade).collect()
    }

    fn survey_if_due(&mut self, now: Moment, group: &PoolGroup) {
        if now >= self.survey_at {
            self.survey_at = now + SURVEY_INTERVAL;
            let is_used = |pool: &Arc<Pool>| pool.semaphore.spoken_for() + pool.semaphore.waiting().all() > 0;
            let used = group.pools().into_iter().filter(is_used);
            self.pools = used.map(|pool| (pool.name.clone(), pool.this.clone())).collect();
        }
    }
}

fn calls_in(pools: &[Arc<Pool>]) -> u64 {
    pools.iter().map(|pool| u64::from(pool.semaphore.calls())).sum()
}
