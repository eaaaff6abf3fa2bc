//! All of one limit's pools in a pod, and what they share. A pool that nobody holds leaves only its counts behind.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use fleetcap_proto::{Moment, SlotName, Window, call_lengths, timing::DEFAULT_BORROW_WAIT};

use super::{
    CostTerms, LeaseGuard, LeaseStatus, Links, LocalCap, ObserveSwitch, OutageCap, Pauses, Pool, Refusal,
    Signals, Totals, ticket::MIN_ANSWER_WAIT,
};
use crate::lock::Mutex;

const MAX_RETIRED_CLASSES: usize = 256;

pub struct PoolGroup {
    pub limit: Arc<str>,
    pub guard: LeaseGuard,
    pub observing: ObserveSwitch,
    pub outage: OutageCap,
    pub pauses: Pauses,
    pub signals: Signals,
    pub costs: CostTerms,
    links: ArcSwapOption<Links>,
    /// On the calls that the pod makes at once.
    local_cap: OnceLock<Arc<LocalCap>>,
    answer_wait_ms: AtomicU32,
    /// How many calls were timed, by bucket.
    call_lengths: Box<[AtomicU32]>,
    /// No pool may be dropped while this is locked.
    registry: Mutex<Registry>,
    pub(super) notify: Box<dyn Fn(Arc<Pool>) -> bool + Send + Sync>,
}

#[derive(Default)]
struct Registry {
    pools: BTreeMap<SlotName, Weak<Pool>>,
    /// What the pools that are gone had counted, by class.
    retired: BTreeMap<Arc<str>, Totals>,
}

impl PoolGroup {
    /// `notify` passes the protocol a pool that needs attention, from any thread, and says whether it could.
    pub fn new(limit: &str, notify: impl Fn(Arc<Pool>) -> bool + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            limit: limit.into(),
            guard: LeaseGuard::new(),
            observing: ObserveSwitch::default(),
            outage: OutageCap::new(),
            pauses: Pauses::new(),
            signals: Signals::new(),
            costs: CostTerms::new(),
            links: ArcSwapOption::empty(),
            local_cap: OnceLock::new(),
            answer_wait_ms: AtomicU32::new(0),
            call_lengths: (0..call_lengths::BUCKETS).map(|_| AtomicU32::new(0)).collect(),
            registry: Mutex::default(),
            notify: Box::new(notify),
        })
    }

    /// Everyone who asks for one name gets the same pool, for as long as any of them keeps it.
    pub fn pool(self: &Arc<Self>, name: &SlotName) -> Arc<Pool> {
        let mut registry = self.registry.lock();
        registry.pools.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let pool = Pool::new(self.clone(), name.clone());
            pool.semaphore.set_wide(self.links.load().is_some());
            registry.pools.insert(name.clone(), Arc::downgrade(&pool));
            pool
        })
    }

    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.registry.lock().pools.values().filter_map(Weak::upgrade).collect()
    }

    /// `admit_until` is `ZERO` when nothing may be admitted, and the status then gives the reason.
    pub fn set_status(&self, status: LeaseStatus, admit_until: Moment) {
        self.guard.set_status(status, admit_until);
        if let Err(refusal) = self.guard.check(Moment::ZERO)
            && !self.is_in_outage(Moment::ZERO)
        {
            self.refuse_waiters(refusal);
        }
    }

    pub fn set_observing(&self, observing: bool) {
        if !self.observing.set(observing) && observing {
            // Each of them then tries again, and is let through.
            self.refuse_waiters(Refusal::Full);
        }
    }

    /// `None` unless the limit is a rate.
    pub fn set_window(&self, window: Option<Window>) {
        self.guard.set_window(window);
        self.outage.set_void(window.is_some());
    }

    /// `None` unless the limit counts cost or has links.
    pub fn links(&self) -> Option<Arc<Links>> {
        self.links.load_full()
    }

    pub fn linked_groups(&self) -> Vec<Arc<Self>> {
        self.links.load().iter().flat_map(|links| links.groups()).cloned().collect()
    }

    pub fn has_links(&self, links: Option<&Arc<Links>>) -> bool {
        self.links.load().as_ref().map(Arc::as_ptr) == links.map(Arc::as_ptr)
    }

    /// Callers that wait start again. With any, the hot path admits no more calls.
    pub fn set_links(&self, links: Option<Arc<Links>>) {
        let is_wide = links.is_some();
        let before = self.links.swap(links);
        for pool in self.pools() {
            pool.semaphore.set_wide(is_wide);
            pool.chain.store(None);
        }
        before.iter().flat_map(|links| links.groups()).for_each(|group| group.wake_callers());
        self.wake_callers();
    }

    /// For each new version of the limit's settings.
    pub fn set_max_cost(&self, max_cost: Option<u32>) {
        self.costs.set(max_cost);
    }

    /// The most permits that the pod can use. A cap on its calls at once says nothing of that on a rate, or of costs.
    pub fn most_usable(&self) -> Option<u32> {
        let counts_running_calls = !self.guard.is_rate() && !self.costs.are_counted();
        self.local_cap.get().filter(|_| counts_running_calls).map(|cap| cap.semaphore.allowed())
    }

    pub fn local_cap(&self) -> Option<&Arc<LocalCap>> {
        self.local_cap.get()
    }

    /// Only the first call has an effect.
    pub fn set_local_cap(&self, calls: u32) {
        self.local_cap.get_or_init(|| Arc::new(LocalCap::new(calls)));
    }

    /// How long the leader usually takes to answer, with a margin. Zero if no claim would be answered.
    pub fn answer_wait(&self) -> Duration {
        Duration::from_millis(self.answer_wait_ms.load(Relaxed).into())
    }

    pub fn set_round_trip(&self, round_trip: Option<Duration>) {
        let wait = round_trip.map(|round_trip| (3 * round_trip).clamp(MIN_ANSWER_WAIT, DEFAULT_BORROW_WAIT));
        self.answer_wait_ms.store(wait.unwrap_or_default().as_millis() as u32, Relaxed);
    }

    /// The calls timed since this was last called, by bucket.
    pub fn take_call_lengths(&self) -> BTreeMap<u32, u32> {
        let used = (0..).zip(&self.call_lengths).filter(|(_, calls)| calls.load(Relaxed) > 0);
        used.map(|(bucket, calls)| (bucket, calls.swap(0, Relaxed))).collect()
    }

    /// By class, where those that are not `listed` count as none. A pool that is just being dropped is missed, but
    /// none is counted twice.
    pub fn totals(&self, listed: impl Fn(&str) -> bool) -> BTreeMap<Arc<str>, Totals> {
        let registry = self.registry.lock();
        let pools: Vec<_> = registry.pools.values().filter_map(Weak::upgrade).collect();
        let (retired, mut by_class) = (registry.retired.clone(), BTreeMap::<_, Totals>::new());
        drop(registry);
        let label = |class: &Arc<str>| if listed(class) { class.clone() } else { Arc::default() };
        for (class, counts) in retired {
            let totals = by_class.entry(label(&class)).or_default();
            totals.admitted += counts.admitted;
            totals.would_refuse += counts.would_refuse;
        }
        for pool in pools {
            let totals = by_class.entry(label(&pool.name.class)).or_default();
            totals.permits += u64::from(pool.permits());
            totals.running += u64::from(pool.running());
            totals.add_waiters(pool.semaphore.waiting());
            add_counts(totals, &pool);
        }
        by_class
    }

    /// The running calls that no valid lease has a permit for.
    pub fn unleased_calls(&self, now: Moment) -> u64 {
        let is_valid = now < self.guard.valid_until();
        let of_pool = |pool: &Arc<Pool>| {
            let in_flight = pool.semaphore.in_flight().saturating_sub(pool.spending.uncounted());
            let beyond = in_flight.saturating_sub(if is_valid { pool.permits() } else { 0 });
            u64::from(beyond.div_ceil(pool.costs.usual()).min(pool.semaphore.calls()))
        };
        self.pools().iter().map(of_pool).sum()
    }

    pub(super) fn note_length(&self, length: Duration) {
        self.call_lengths[call_lengths::bucket_of(length)].fetch_add(1, Relaxed);
    }

    /// For a pool that is being dropped.
    pub(super) fn retire(&self, pool: &Pool) {
        let mut registry = self.registry.lock();
        // A new pool may already have taken the name.
        if registry.pools.get(&pool.name).is_some_and(|entry| std::ptr::eq(entry.as_ptr(), pool)) {
            registry.pools.remove(&pool.name);
        }
        if pool.admitted() > 0 {
            // Under `observe`, calls are admitted whatever class they name.
            let has_room = registry.retired.contains_key(&pool.name.class)
                || registry.retired.len() < MAX_RETIRED_CLASSES;
            let class = if has_room { pool.name.class.clone() } else { Arc::default() };
            add_counts(registry.retired.entry(class).or_default(), pool);
        }
    }

    fn wake_callers(&self) {
        self.guard.wake();
        self.pools().iter().for_each(|pool| pool.semaphore.wake_all());
        self.local_cap().inspect(|cap| cap.semaphore.wake_all());
    }

    fn refuse_waiters(&self, refusal: Refusal) {
        self.pools().iter().for_each(|pool| pool.semaphore.refuse_all(refusal));
    }
}

fn add_counts(totals: &mut Totals, pool: &Pool) {
    totals.admitted += pool.admitted();
    totals.would_refuse += pool.would_refuse();
}
