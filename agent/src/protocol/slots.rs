//! All of one limit's slots: opened when a pool rings, tended when due, and closed when a key falls idle.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{
    Account, LeaseId, Moment, SlotId, SlotName,
    v1::{Calls, CloseSlot, Holding, ToLeader},
};

use super::{Outbox, slot::Slot};
use crate::pool::Pool;

/// How many slots are looked at to find an idle one, when there is no room for another.
const EVICTION_TRIES: usize = 16;

pub struct Slots {
    /// The present lease, or the last.
    lease: LeaseId,
    slots: BTreeMap<SlotId, Slot>,
    ids: BTreeMap<SlotName, SlotId>,
    last_id: u64,
    due: BTreeSet<(Moment, SlotId)>,
    /// Slots that may need a report, or to be closed.
    chores: BTreeSet<SlotId>,
    last_chore: SlotId,
    last_evicted: SlotId,
    /// Slots that the present stream has yet to be told are closed.
    closed: Vec<SlotId>,
    /// By class, since it was last taken.
    pub calls: BTreeMap<String, Calls>,
}

impl Slots {
    pub fn new(now: Moment, default: Arc<Pool>) -> Self {
        let lease = LeaseId(0);
        Self {
            lease,
            ids: [(default.name().clone(), SlotId::DEFAULT)].into(),
            slots: [(SlotId::DEFAULT, Slot::new(now, lease.default_account(), default))].into(),
            last_id: 0,
            due: BTreeSet::new(),
            chores: BTreeSet::new(),
            last_chore: SlotId::DEFAULT,
            last_evicted: SlotId::DEFAULT,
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
        self.schedule(id, Moment::ZERO);
        Some(())
    }

    pub fn handle_rung(&mut self, now: Moment, pool: Arc<Pool>, has_room: bool) {
        if let Some(&id) = self.ids.get(pool.name()) {
            self.edit(id, |slot| slot.rung = true);
        } else if has_room || self.evict(now) {
            let account = self.new_account();
            self.ids.insert(pool.name().clone(), account.slot);
            self.slots.insert(account.slot, Slot::new(now, account, pool));
            self.schedule(account.slot, Moment::ZERO);
        } else {
            // Nobody would ever serve those that are queued.
            pool.refuse_all_waiters();
        }
    }

    /// Starts on a new stream or a new lease, and says what is held.
    ///
    /// The leader closes every slot that is not listed, so those get new numbers.
    pub fn restart(&mut self, lease: LeaseId, admitting: bool) -> Vec<Holding> {
        self.lease = lease;
        (self.due, self.chores, self.closed) = Default::default();
        let mut holdings = Vec::new();
        for (id, mut slot) in std::mem::take(&mut self.slots) {
            let listed = id == SlotId::DEFAULT || slot.trade.permits > 0;
            let account = if listed { Account { lease, slot: id } } else { self.new_account() };
            holdings.extend(listed.then_some(Holding {
                lease_id: lease.0,
                slot: id.0,
                permits: slot.trade.permits,
            }));
            (slot.trade.account, slot.due, slot.rung) = (account, Moment::NEVER, true);
            slot.restart(admitting);
            self.ids.insert(slot.pool.name().clone(), account.slot);
            self.slots.insert(account.slot, slot);
            self.chores.insert(account.slot);
            self.schedule(account.slot, Moment::ZERO);
        }
        holdings
    }

    pub fn drop_permits(&mut self) {
        self.slots.values_mut().for_each(Slot::drop_permits);
    }

    pub fn stop_admitting(&mut self) {
        for id in self.slots.keys().copied().collect::<Vec<_>>() {
            self.edit(id, |slot| slot.pool.allow(0));
        }
    }

    /// Estimates demand, and closes the slots of keys that have been idle for `patience`.
    pub fn sample(&mut self, now: Moment, elapsed: Duration, patience: Duration) {
        let (mut behind, mut idle) = (Vec::new(), Vec::new());
        for (&id, slot) in &mut self.slots {
            slot.sample(now, elapsed, calls_of(&mut self.calls, &slot.pool));
            slot.pool.expire_shadows(now);
            if slot.pool.name().has_key() && now >= slot.used_at + patience {
                idle.push(id);
            }
            behind.extend(slot.trade.is_behind(&slot.pool).then_some(id));
            self.chores.extend(slot.needs_report().then_some(id));
        }
        behind.into_iter().for_each(|id| _ = self.edit(id, |slot| slot.rung = true));
        idle.into_iter().for_each(|id| _ = self.close_if_idle(now, id));
    }

    /// Says whatever needs saying on an attached stream, as far as the agent's allowance goes.
    pub fn act(&mut self, now: Moment, leaving: bool, out: &mut Outbox) {
        // Closes come first, or the leader would see more slots than an agent may have.
        while let Some(id) = self.closed.pop_if(|_| now >= out.may_trade_at()) {
            out.send(ToLeader::CloseSlot(CloseSlot { lease_id: self.lease.0, slot: id.0 }));
        }
        if !self.closed.is_empty() {
            return;
        }
        while let Some(&(_, id)) = self.due.first().filter(|(at, _)| now >= out.may_trade_at().max(*at)) {
            let slot = self.slots.get_mut(&id).expect("a closed slot is never due");
            let shadows_due = slot.pool.expire_shadows(now);
            slot.trade.act(now, std::mem::take(&mut slot.rung), &slot.pool, out);
            let next = slot.trade.next_timeout().min(shadows_due).max(now + Duration::from_nanos(1));
            self.schedule(id, next);
        }
        while now >= out.may_do_chores_at() {
            // In turn, so that the slots with the lowest numbers cannot keep the rest from being reported.
            let next = self.chores.range(self.last_chore..).chain(&self.chores).next().copied();
            let Some(id) = next.and_then(|id| self.chores.take(&id)) else { return };
            self.last_chore = id;
            if let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.needs_report()) {
                slot.report(leaving, out);
            }
        }
    }

    pub fn next_timeout(&self, out: &Outbox) -> Moment {
        if !self.closed.is_empty() {
            return out.may_trade_at();
        }
        let trade_at = self.due.first().map_or(Moment::NEVER, |(at, _)| out.may_trade_at().max(*at));
        if self.chores.is_empty() { trade_at } else { trade_at.min(out.may_do_chores_at()) }
    }

    /// With no stream or no lease, there is nobody to tell.
    pub fn forget_closed(&mut self) {
        self.closed.clear();
    }

    fn new_account(&mut self) -> Account {
        self.last_id += 1;
        Account::new(self.lease.0, self.last_id)
    }

    fn schedule(&mut self, id: SlotId, at: Moment) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        self.due.remove(&(std::mem::replace(&mut slot.due, at), id));
        if at != Moment::NEVER {
            self.due.insert((at, id));
        }
    }

    fn evict(&mut self, now: Moment) -> bool {
        // Each eviction is a message, and a flood of new keys must not queue them without end.
        if self.closed.len() >= self.slots.len() {
            return false;
        }
        let later = self.slots.range((Bound::Excluded(self.last_evicted), Bound::Unbounded));
        let candidates: Vec<_> = later.chain(&self.slots).map(|(id, _)| *id).take(EVICTION_TRIES).collect();
        candidates.into_iter().any(|id| {
            self.last_evicted = id;
            self.close_if_idle(now, id)
        })
    }

    fn close_if_idle(&mut self, now: Moment, id: SlotId) -> bool {
        let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.pool.name().has_key()) else {
            return false;
        };
        if !slot.try_to_vacate() {
            return false;
        }
        slot.sample(now, Duration::MAX, calls_of(&mut self.calls, &slot.pool));
        self.ids.remove(slot.pool.name());
        self.due.remove(&(slot.due, id));
        self.chores.remove(&id);
        self.slots.remove(&id);
        self.closed.push(id);
        true
    }
}

fn calls_of<'a>(by_class: &'a mut BTreeMap<String, Calls>, pool: &Pool) -> &'a mut Calls {
    by_class.entry(pool.name().class.to_string()).or_default()
}
