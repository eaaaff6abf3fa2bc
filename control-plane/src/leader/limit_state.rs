//! One limit on the leader. It keeps the ledger, the allocator and the open slots in step.

use std::{collections::BTreeMap, time::Duration};

use fleetcap_proto::{
    Dialect, LeaseId, Moment, SlotId, SlotName, SlotRef,
    bounds::MAX_BATCHES_PER_REPORT,
    v1::{Borrow, Calls, Cap, Grant, Paused, Pushback, Report, Return, SpentPermits, ToAgent},
    whole_millis,
};

use super::{
    attach::Holdings,
    enforcement::Enforcement,
    forecast::{Forecast, Holder},
    pod_names::PodNames,
    spent::{ClosedLeases, Closing},
};
use crate::{
    allocator::{Allocator, LedgerAccess, Order},
    ledger::{Ledger, Overdrawn},
    pushback::{Fleet, Reactions},
    state::{Lease, Limit},
};

#[derive(Default)]
pub struct LimitState {
    ledger: Ledger,
    allocator: Allocator,
    reactions: Reactions,
    /// What each open slot last reported. The ledger's other slots are unheard, or being closed.
    open_slots: BTreeMap<SlotRef, Reading>,
    enforcement: Enforcement,
    pods: PodNames,
    closed: ClosedLeases,
    forecast: Forecast,
    orders: Vec<Order>,
}

#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub in_flight: u32,
    pub waiting: u32,
    pub demand: f32,
    /// Of its first caller, or of its last that had to wait.
    pub wait: Duration,
    pub reported_at: Moment,
}

impl LimitState {
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn allocator(&self) -> &Allocator {
        &self.allocator
    }

    pub fn reactions(&self) -> &Reactions {
        &self.reactions
    }

    pub fn closed_leases(&self) -> &ClosedLeases {
        &self.closed
    }

    /// When a rate's change can be enforced, if every pod has acknowledged it.
    pub fn window_passes_at(&self) -> Option<Moment> {
        self.enforcement.wait_ends()
    }

    /// `None` unless the slot is open.
    pub fn reading(&self, slot: SlotRef) -> Option<Reading> {
        self.open_slots.get(&slot).copied()
    }

    /// How many leases have a stream.
    pub fn pod_count(&self) -> usize {
        self.pods.live_runs()
    }

    pub(super) fn open_slots_of(&self, lease: LeaseId) -> impl Iterator<Item = SlotRef> {
        self.open_slots.range(lease.slots()).map(|(slot, _)| *slot)
    }

    pub(super) fn awaits_acknowledgement(&self, lease: LeaseId, version: u64) -> bool {
        self.enforcement.awaits(lease, version)
    }

    pub(super) fn acknowledge(&mut self, lease: LeaseId) {
        self.enforcement.stop_awaiting(lease);
    }

    /// R1: it counts at its ceilings until it is attached.
    pub(super) fn add_lease(&mut self, now: Moment, id: LeaseId, lease: &Lease, limit: &Limit) {
        self.follow(now, limit);
        for (&slot, ceiling) in &lease.ceilings {
            self.ledger.inherit(SlotRef { lease: id, slot }, ceiling.name.clone(), ceiling.permits);
        }
        if !lease.ceilings.contains_key(&SlotId::DEFAULT) {
            self.ledger.inherit(id.default_slot(), SlotName::default(), 0);
        }
        self.enforcement.add_lease(id);
        self.pods.add(now, id, lease.pod.clone(), self.ledger.held_by(id));
    }

    /// `lease` is the one that the entry closed, if that has yet to be removed.
    pub(super) fn add_spent(&mut self, closing: Closing, lease: Option<LeaseId>, limit: &Limit) {
        self.closed.add(closing, lease, limit, &mut self.ledger, &mut self.forecast);
    }

    pub(super) fn take_cooled(&mut self) -> Vec<u64> {
        self.closed.take_cooled()
    }

    pub(super) fn remove_lease(&mut self, id: LeaseId) {
        for slot in self.slots_of(id) {
            self.withdraw(slot);
            self.ledger.remove(slot);
            self.open_slots.remove(&slot);
        }
        self.enforcement.stop_awaiting(id);
        self.pods.remove(id);
    }

    /// Takes the agent's word, which has been checked, for all that it holds. Slots that it leaves out are closed.
    pub(super) fn attach(&mut self, id: LeaseId, holdings: &Holdings) {
        self.pods.set_live(id);
        for slot in self.slots_of(id) {
            match holdings.get(&slot.slot).copied().or((slot.slot == SlotId::DEFAULT).then_some(0)) {
                Some(permits) => {
                    self.ledger.attach(slot, permits).expect("the report was checked");
                    self.open_slots.entry(slot).or_default();
                }
                None => self.close_slot(slot),
            }
        }
    }

    /// Lets the allocator give to the lease and ask of it. What it holds in classes that it may not use is recalled.
    pub(super) fn start_serving(
        &mut self,
        now: Moment,
        id: LeaseId,
        dialect: Dialect,
        may_use: impl Fn(&str) -> bool,
    ) {
        for slot in self.open_slots_of(id).collect::<Vec<_>>() {
            let name = self.ledger.name(slot).expect("an open slot is in the ledger");
            if may_use(&name.class) {
                self.allocator.join(now, slot, name.clone(), self.ledger.count(slot), dialect);
            } else {
                self.recall_all(slot);
            }
        }
    }

    /// Its counts stay as they are (R2).
    pub(super) fn stop_serving(&mut self, id: LeaseId) {
        self.slots_of(id).into_iter().for_each(|slot| self.withdraw(slot));
    }

    /// The lease has lost its stream, so what it last reported says nothing of now.
    pub(super) fn fall_silent(&mut self, now: Moment, id: LeaseId) {
        self.stop_serving(id);
        self.open_slots.range_mut(id.slots()).for_each(|(_, reading)| *reading = Reading::default());
        self.pods.set_silent(now, id, self.ledger.held_by(id));
    }

    pub(super) fn lower_ceilings_of(&mut self, id: LeaseId) {
        self.slots_of(id).into_iter().for_each(|slot| self.lower_ceiling(slot));
    }

    /// Gives the proposals for that.
    pub(super) fn lower_all_ceilings(&mut self) -> Vec<Order> {
        self.open_slots.keys().copied().collect::<Vec<_>>().into_iter().for_each(|it| self.lower_ceiling(it));
        std::mem::take(&mut self.orders)
    }

    /// An evicted lease only waits to expire, but a pod that is alive can give its permits back sooner.
    pub(super) fn evict(&mut self, id: LeaseId) {
        self.stop_serving(id);
        self.slots_of(id).into_iter().for_each(|slot| self.recall_all(slot));
    }

    pub(super) fn open_slot(&mut self, now: Moment, slot: SlotRef, name: SlotName, dialect: Dialect) {
        self.ledger.inherit(slot, name.clone(), 0);
        self.ledger.attach(slot, 0).expect("anyone may hold nothing");
        self.open_slots.insert(slot, Reading::default());
        self.allocator.join(now, slot, name, 0, dialect);
    }

    /// The agent holds nothing in it, and drops any grant that is on its way. The ledger keeps the slot until the
    /// log, too, has forgotten it.
    pub(super) fn close_slot(&mut self, slot: SlotRef) {
        self.open_slots.remove(&slot);
        self.withdraw(slot);
        self.ledger.attach(slot, 0).expect("anyone may hold nothing");
        self.lower_ceiling(slot);
        self.forget_if_closed(slot);
    }

    pub(super) fn report(&mut self, now: Moment, slot: SlotRef, report: &Report) {
        if let Some(reading) = self.open_slots.get_mut(&slot) {
            *reading = Reading {
                in_flight: report.in_flight,
                waiting: report.waiting,
                demand: report.demand,
                wait: Duration::from_millis(report.wait_ms.into()),
                reported_at: now,
            };
            self.allocator.handle_report(now, slot, report);
            self.update_allowance(slot);
            self.allocator.review_cost(slot, &mut LedgerAccess::new(&mut self.ledger, &mut self.orders));
            self.expect_cooled(now, slot, report.cools_in_ms, &report.spent);
        }
    }

    pub(super) fn count_calls(&mut self, now: Moment, calls: &Calls) {
        if calls.admitted > 0 {
            self.allocator.handle_calls_admitted(now);
        }
        self.reactions.handle_report(now, calls, self.ledger.sums().total().attached());
    }

    pub(super) fn push_back(&mut self, now: Moment, pushback: &Pushback) {
        self.reactions.handle(now, pushback, self.ledger.sums().total().attached());
    }

    pub(super) fn resume(&mut self, now: Moment) {
        self.reactions.resume(now);
    }

    pub(super) fn borrow(&mut self, now: Moment, slot: SlotRef, borrow: &Borrow) {
        self.update_allowance(slot);
        self.allocator.handle_borrow(
            now,
            slot,
            borrow,
            &mut LedgerAccess::new(&mut self.ledger, &mut self.orders),
        );
    }

    pub(super) fn drop_claim(&mut self, slot: SlotRef) {
        self.allocator.drop_claim(slot);
    }

    pub(super) fn take_back(
        &mut self,
        now: Moment,
        slot: SlotRef,
        returned: &Return,
    ) -> Result<(), Overdrawn> {
        self.ledger.take_back(slot, returned.permits)?;
        self.ledger
            .name(slot)
            .into_iter()
            .for_each(|name| self.allocator.handle_return(now, slot, name, returned));
        self.open_slots.entry(slot).and_modify(|reading| reading.in_flight = returned.in_flight);
        self.expect_cooled(now, slot, returned.cools_in_ms, &returned.spent);
        Ok(())
    }

    pub(super) fn apply_ceiling(&mut self, now: Moment, slot: SlotRef, ceiling: u32) {
        self.ledger.apply_ceiling(slot, ceiling);
        self.allocator.handle_ceiling_applied(now, slot);
        self.forget_if_closed(slot);
    }

    /// Whether it has yet to take up the limit's record.
    pub(super) fn is_behind(&self, limit: &Limit) -> bool {
        !self.enforcement.is_about(limit)
    }

    /// Lets the allocator act on whatever has changed, and gives all that must be done, and told to every pod.
    pub(super) fn act(&mut self, now: Moment, limit: &Limit) -> (Vec<Order>, Option<Paused>) {
        self.follow(now, limit);
        let cooled = self.closed.free(now, &mut self.ledger, &mut self.forecast);
        self.allocator.handle_keys_changed(cooled.into_iter().map(|name| name.key).collect());
        let fleet = Fleet { demand: self.allocator.demand(), leases: limit.leases.len() };
        self.allocator.handle_keys_changed(self.reactions.act(now, fleet, &mut self.ledger));
        self.allocator.act(now, &mut LedgerAccess::new(&mut self.ledger, &mut self.orders));
        // A permit that may not lie idle is in use until it comes back, and the agent does not report that.
        for order in &self.orders {
            if let Order::Grant(grant @ Grant { keep_idle: Some(0), .. }, _) = order
                && let slot = SlotRef::new(grant.lease_id, grant.slot)
                && let Some(reading) = self.open_slots.get_mut(&slot)
                && self.allocator.dialect(slot) == Some(Dialect::Claims)
            {
                reading.in_flight = reading.in_flight.saturating_add(grant.permits);
            }
        }
        if limit.window().is_some() {
            self.say_when_there_is_room(now, limit.cooling());
        }
        (std::mem::take(&mut self.orders), self.reactions.take_news(now, fleet))
    }

    pub(super) fn next_timeout(&self) -> Moment {
        let of_rate = self.closed.next_timeout().min(self.enforcement.wait_ends().unwrap_or(Moment::NEVER));
        self.allocator.next_timeout().min(self.reactions.next_timeout()).min(of_rate)
    }

    pub(super) fn newly_obeyed(&mut self, now: Moment) -> Option<u64> {
        self.enforcement.newly_obeyed(now, || self.ledger.sums().all_fit())
    }

    fn follow(&mut self, now: Moment, limit: &Limit) {
        if self.is_behind(limit) {
            self.enforcement = self.enforcement.followed_by(limit);
            self.closed.follow_window(limit.cooling(), &mut self.forecast);
            let in_force = limit.in_force();
            self.ledger.configure(&in_force, limit.is_obeyed());
            self.allocator.configure(limit.settings().fairness, limit.settings().counts);
            self.reactions.configure(now, &in_force);
        }
    }

    /// Callers that wait are reported every second, so they soon hear of a change.
    fn update_allowance(&mut self, slot: SlotRef) {
        self.allocator.set_allowance(slot, self.pods.allowance(slot.lease, self.ledger.sums().total().cap()));
    }

    fn expect_cooled(
        &mut self,
        now: Moment,
        slot: SlotRef,
        first_in_ms: Option<u32>,
        spent: &[SpentPermits],
    ) {
        let listed = spent.iter().take(MAX_BATCHES_PER_REPORT).map(|batch| (batch.left_ms, batch.permits));
        let batches = listed.chain(first_in_ms.filter(|_| spent.is_empty()).map(|millis| (millis, 1)));
        let batches: Vec<_> =
            batches.map(|(millis, permits)| (now + Duration::from_millis(millis.into()), permits)).collect();
        self.ledger
            .name(slot)
            .into_iter()
            .for_each(|name| self.forecast.set(Holder::Slot(slot), name, &batches));
    }

    fn say_when_there_is_room(&mut self, now: Moment, cooling: Duration) {
        // Those who are queued come first.
        let turns =
            self.allocator.queued() as f64 / f64::from(self.ledger.sums().total().usable_cap().max(1));
        for order in &mut self.orders {
            if let Order::Tell(slot, ToAgent::Saturated(refusal)) = order
                && let Some(name) = self.ledger.name(*slot).filter(|_| refusal.cap() != Cap::Pod)
            {
                let lacking = self.allocator.last_cost(*slot).saturating_sub(self.ledger.free_for(*slot));
                let first = self.forecast.room_in(now, name, refusal.cap(), lacking).unwrap_or(cooling);
                let behind =
                    if refusal.cap() == Cap::Limit { cooling.mul_f64(turns) } else { Duration::ZERO };
                refusal.room_in_ms = whole_millis(first + behind);
            }
        }
    }

    fn withdraw(&mut self, slot: SlotRef) {
        self.expect_cooled(Moment::ZERO, slot, None, &[]);
        self.ledger.name(slot).into_iter().for_each(|name| self.allocator.leave(slot, name));
    }

    /// As far as R3 allows: to the count.
    fn lower_ceiling(&mut self, slot: SlotRef) {
        let count = self.ledger.count(slot);
        if self.ledger.planned_ceiling(slot) > count {
            LedgerAccess::new(&mut self.ledger, &mut self.orders).propose_ceiling(slot, count);
        }
    }

    fn recall_all(&mut self, slot: SlotRef) {
        if let permits @ 1.. = self.ledger.count(slot) {
            LedgerAccess::new(&mut self.ledger, &mut self.orders).drain(slot, permits);
        }
    }

    fn slots_of(&self, id: LeaseId) -> Vec<SlotRef> {
        self.ledger.slots_of(id).collect()
    }

    fn forget_if_closed(&mut self, slot: SlotRef) {
        if !self.open_slots.contains_key(&slot) && self.ledger.is_unlogged(slot) {
            self.ledger.remove(slot);
        }
    }
}
