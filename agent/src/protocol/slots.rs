//! All of one limit's slots: opened when a pool asks, tended when due, and closed when a key falls idle.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{
    Dialect, LeaseId, Moment, SlotId, SlotName, SlotRef,
    bounds::{MAX_BATCHES_PER_CLOSE, MAX_CLASS_NAMES, MAX_CLASSES},
    v1::{Calls, CloseSlot, Holding, SpentPermits, ToLeader},
};

use super::{
    Outbox,
    slot::{News, Slot},
    timetable::Timetable,
};
use crate::pool::{PauseScope, Pool, Refusal};

/// How many slots each new one may look at to find an idle one, when there is no room. Unused tries are saved, so
/// that a search can pass a long run of busy slots while a flood of new keys still costs little.
const EVICTION_TRIES: usize = 16;
const FEW_CALLS: u32 = 4;

pub struct Slots {
    /// The present lease, or the last.
    lease: LeaseId,
    pub dialect: Dialect,
    /// As the leader said when the lease was opened.
    pub permits_are_scarce: bool,
    slots: BTreeMap<SlotId, Slot>,
    ids: BTreeMap<SlotName, SlotId>,
    last_id: u64,
    /// When each has something to say, and when its spent permits need attention. That needs no stream.
    due: Timetable,
    cooling_due: Timetable,
    /// Slots that may need a report: now, and when the agent next speaks.
    unreported: BTreeSet<SlotId>,
    with_minor_news: BTreeSet<SlotId>,
    last_reported: SlotId,
    last_evicted: SlotId,
    eviction_tries: usize,
    /// Slots that the present stream has yet to be told are closed.
    closed: Vec<SlotId>,
    /// By class, since it was last taken.
    pub calls: BTreeMap<String, Calls>,
}

impl Slots {
    pub fn new(now: Moment, default: Arc<Pool>, dialect: Dialect) -> Self {
        let lease = LeaseId(0);
        Self {
            lease,
            dialect,
            permits_are_scarce: false,
            ids: [(default.name.clone(), SlotId::DEFAULT)].into(),
            slots: [(SlotId::DEFAULT, Slot::new(now, lease.default_slot(), default, dialect))].into(),
            last_id: 0,
            due: Timetable::default(),
            cooling_due: Timetable::default(),
            unreported: BTreeSet::new(),
            with_minor_news: BTreeSet::new(),
            last_reported: SlotId::DEFAULT,
            last_evicted: SlotId::DEFAULT,
            eviction_tries: 0,
            closed: Vec::new(),
            calls: BTreeMap::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slots.values()
    }

    pub fn default_slot(&mut self) -> &mut Slot {
        self.slots.get_mut(&SlotId::DEFAULT).expect("the default slot is never closed")
    }

    /// Changes a slot, which is then tended at the next chance.
    pub fn edit(&mut self, id: SlotId, change: impl FnOnce(&mut Slot)) -> Option<()> {
        change(self.slots.get_mut(&id)?);
        self.tend_soon(id);
        Some(())
    }

    pub fn edit_all(&mut self, change: impl Fn(&mut Slot)) {
        self.slots.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| _ = self.edit(id, &change));
    }

    pub fn handle_notified(&mut self, now: Moment, pool: Arc<Pool>, has_room: bool) {
        if let Some(&id) = self.ids.get(&pool.name) {
            self.edit(id, |slot| slot.notified = true);
            return;
        }
        self.eviction_tries = (self.eviction_tries + EVICTION_TRIES).min(self.slots.len());
        if has_room || self.evict(now) {
            let slot_ref = self.new_slot_ref();
            self.ids.insert(pool.name.clone(), slot_ref.slot);
            self.slots.insert(slot_ref.slot, Slot::new(now, slot_ref, pool, self.dialect));
            self.tend_soon(slot_ref.slot);
        } else {
            // Nobody would ever serve those that are queued.
            pool.semaphore.refuse_all(Refusal::Full);
        }
    }

    /// Starts on a new stream or a new lease, and says what is held.
    ///
    /// The leader closes every slot that is not listed, so those get new numbers.
    pub fn restart(&mut self, lease: LeaseId, admitting: bool) -> Vec<Holding> {
        self.lease = lease;
        (self.due, self.cooling_due, self.unreported, self.with_minor_news, self.closed) = Default::default();
        let mut holdings = Vec::new();
        for (id, mut slot) in std::mem::take(&mut self.slots) {
            let listed = id == SlotId::DEFAULT || slot.balance.permits > 0;
            let slot_ref = if listed { SlotRef { lease, slot: id } } else { self.new_slot_ref() };
            holdings.extend(listed.then_some(Holding {
                lease_id: lease.0,
                slot: id.0,
                permits: slot.balance.permits,
            }));
            slot.balance.slot_ref = slot_ref;
            slot.restart(self.dialect, admitting);
            self.ids.insert(slot.pool.name.clone(), slot_ref.slot);
            self.slots.insert(slot_ref.slot, slot);
            self.unreported.insert(slot_ref.slot);
            self.tend_soon(slot_ref.slot);
        }
        holdings
    }

    pub fn drop_permits(&mut self) {
        self.slots.values_mut().for_each(Slot::drop_permits);
    }

    pub fn reuse_all(&mut self) {
        self.slots.values_mut().for_each(|slot| slot.balance.reuse_all(&slot.pool));
    }

    pub fn stop_admitting(&mut self) {
        self.edit_all(|slot| slot.balance.stop_admitting(&slot.pool));
    }

    /// A pause has begun, changed or ended.
    pub fn follow_pause(&mut self, scope: &PauseScope) {
        let ids =
            scope.as_ref().map_or_else(|| self.slots.keys().copied().collect(), |key| self.ids_of_key(key));
        for id in ids {
            self.edit(id, |slot| {
                if slot.pool.is_paused() {
                    slot.balance.stop_admitting(&slot.pool);
                    slot.pool.semaphore.wake_all();
                }
            });
        }
    }

    /// Counts spent permits, and frees those that have cooled.
    pub fn cool(&mut self, now: Moment) {
        while let Some(id) = self.cooling_due.due(now) {
            let Slot { pool, balance, .. } = self.slots.get_mut(&id).expect("a closed slot is never due");
            if balance.cooling.keep_time(now, pool) {
                self.due.set(id, Moment::ZERO);
            }
            self.cooling_due.set(id, balance.cooling.next_timeout(pool).max(now + Duration::from_nanos(1)));
        }
    }

    pub fn next_cooling(&self) -> Moment {
        self.cooling_due.next_timeout()
    }

    /// Whether all the permits that it has are spent. It must have no calls, and begin no more.
    pub fn is_drained(&mut self, now: Moment) -> bool {
        self.count_spent(now);
        self.iter().all(|slot| slot.balance.permits <= slot.balance.cooling.permits())
    }

    fn count_spent(&mut self, now: Moment) {
        self.slots.values_mut().for_each(|slot| slot.balance.cooling.follow_corrections(&slot.pool));
        let uncounted = self.slots.iter().filter(|(_, slot)| slot.pool.spending.uncounted() > 0);
        for id in uncounted.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.edit(id, |slot| slot.balance.cooling.count(now, &slot.pool));
        }
    }

    /// For a `Close`, with the same conditions.
    pub fn spent(&mut self, now: Moment) -> Vec<SpentPermits> {
        self.count_spent(now);
        let spending: Vec<_> =
            self.slots.values().filter(|slot| slot.balance.cooling.permits() > 0).collect();
        let batches_each = (MAX_BATCHES_PER_CLOSE / spending.len().max(1)).max(1);
        spending.into_iter().flat_map(|slot| slot.balance.spent(now, batches_each, &slot.pool)).collect()
    }

    /// Estimates demand, and closes the passing slots that have been idle for `timeout`.
    pub fn sample(&mut self, now: Moment, elapsed: Duration, timeout: Duration) {
        let (mut behind, mut idle) = (Vec::new(), Vec::new());
        for (&id, slot) in &mut self.slots {
            slot.sample(now, elapsed, calls_of(&mut self.calls, &slot.pool));
            slot.pool.expire_shadows(now);
            if slot.is_passing() && now >= slot.used_at + timeout {
                idle.push(id);
            }
            if self.permits_are_scarce {
                slot.give_up_unused_permit(now);
            }
            behind.extend(slot.balance.is_behind(&slot.pool).then_some(id));
            match slot.news() {
                News::None => {}
                News::Minor => _ = self.with_minor_news.insert(id),
                News::Urgent => _ = self.unreported.insert(id),
            }
        }
        behind.into_iter().for_each(|id| _ = self.edit(id, |slot| slot.notified = true));
        idle.into_iter().for_each(|id| _ = self.close_if_idle(now, id));
    }

    /// Says whatever needs saying on an attached stream, as far as the agent's allowance goes.
    pub fn act(&mut self, now: Moment, leaving: bool, out: &mut Outbox) {
        // Closes come first, or the leader would see more slots than an agent may have.
        while let Some(id) = self.closed.pop_if(|_| now >= out.may_move_permits_at()) {
            out.send(ToLeader::CloseSlot(CloseSlot { lease_id: self.lease.0, slot: id.0 }));
        }
        if !self.closed.is_empty() {
            return;
        }
        while let Some(id) = self.due.due(now).filter(|_| now >= out.may_move_permits_at()) {
            let slot = self.slots.get_mut(&id).expect("a closed slot is never due");
            let next = slot.act(now, leaving, out).max(now + Duration::from_nanos(1));
            self.due.set(id, next);
        }
        if out.is_speaking() {
            self.unreported.extend(std::mem::take(&mut self.with_minor_news));
        }
        while now >= out.may_report_at() {
            // In turn, so that the slots with the lowest numbers cannot keep the rest from being reported.
            let next = self.unreported.range(self.last_reported..).chain(&self.unreported).next().copied();
            let Some(id) = next.and_then(|id| self.unreported.take(&id)) else { return };
            self.last_reported = id;
            if let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.news() != News::None) {
                slot.report(now, leaving, out);
            }
        }
    }

    pub fn next_timeout(&self, out: &Outbox) -> Moment {
        if !self.closed.is_empty() {
            return out.may_move_permits_at();
        }
        let move_at = self.due.next_timeout().max(out.may_move_permits_at());
        if self.unreported.is_empty() { move_at } else { move_at.min(out.may_report_at()) }
    }

    pub fn has_many_calls_untold(&self) -> bool {
        self.calls.values().any(|calls| calls.admitted.max(calls.refused).max(calls.ok) > FEW_CALLS)
    }

    /// With no stream or no lease, there is nobody to tell.
    pub fn forget_closed(&mut self) {
        self.closed.clear();
    }

    /// One look for each class, however many keys there are.
    fn ids_of_key(&self, key: &Arc<str>) -> Vec<SlotId> {
        let next_class = |class: &Arc<str>| {
            let just_after = SlotName { class: format!("{class}\0").into(), key: Arc::default() };
            self.ids.range(just_after..).next().map(|(name, _)| name.class.clone())
        };
        let classes = std::iter::successors(Some(Arc::default()), next_class);
        classes.filter_map(|class| self.ids.get(&SlotName { class, key: key.clone() }).copied()).collect()
    }

    fn new_slot_ref(&mut self) -> SlotRef {
        self.last_id += 1;
        SlotRef::new(self.lease.0, self.last_id)
    }

    fn tend_soon(&mut self, id: SlotId) {
        self.due.set(id, Moment::ZERO);
        let pool = &self.slots[&id].pool;
        if pool.group.guard.is_rate() || pool.spending.uncounted() + pool.spending.cooling() > 0 {
            self.cooling_due.set(id, Moment(1));
        }
    }

    fn evict(&mut self, now: Moment) -> bool {
        // Each eviction is a message, and a flood of new keys must not queue them without end.
        if self.closed.len() >= self.slots.len() {
            return false;
        }
        while self.eviction_tries > 0 {
            self.eviction_tries -= 1;
            let later = self.slots.range((Bound::Excluded(self.last_evicted), Bound::Unbounded));
            let Some((&id, _)) = later.chain(&self.slots).next() else { break };
            self.last_evicted = id;
            if self.close_if_idle(now, id) {
                return true;
            }
        }
        false
    }

    fn close_if_idle(&mut self, now: Moment, id: SlotId) -> bool {
        let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.is_passing()) else {
            return false;
        };
        if !slot.try_to_vacate() {
            return false;
        }
        slot.sample(now, Duration::MAX, calls_of(&mut self.calls, &slot.pool));
        self.ids.remove(&slot.pool.name);
        self.due.set(id, Moment::NEVER);
        self.cooling_due.set(id, Moment::NEVER);
        self.unreported.remove(&id);
        self.with_minor_news.remove(&id);
        self.slots.remove(&id);
        self.closed.push(id);
        true
    }
}

fn calls_of<'a>(by_class: &'a mut BTreeMap<String, Calls>, pool: &Pool) -> &'a mut Calls {
    // The leader takes only so many names, of which a limit defines few. The others must leave room for those.
    let class = &*pool.name.class;
    let room = if pool.permits() > 0 { MAX_CLASS_NAMES } else { MAX_CLASS_NAMES - MAX_CLASSES };
    let has_room = by_class.contains_key(class) || by_class.len() < room;
    by_class.entry(if has_room { class } else { "" }.into()).or_default()
}
