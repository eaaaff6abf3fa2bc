//! Callers that use a pool as the SDK's `run` does, and the vendor that counts their calls.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fleetcap_agent::{
    admission::{Admission, Refused, Source, Step, Tickets},
    pool::{Mishap, Refusal, Waits},
};
use fleetcap_proto::{LeaseId, Moment, SlotName};

use super::{
    Event, PodEvent, Scope, World, links::Use, millis, pod::CANCEL_LINGER, promise::scopes_of,
    settling::EndedCall, trace,
};
use crate::arrivals::{CallLength, exponential};

/// Poisson arrivals that go on until they are replaced.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub erlangs: f64,
    pub length: CallLength,
    pub wait: Wait,
}

/// Each call of a load names one of these classes and one of these keys, at random.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    pub classes: &'static [&'static str],
    pub keys: &'static [&'static str],
}

impl Names {
    pub const NONE: Self = Self { classes: &[""], keys: &[""] };
}

/// Each call's cost is drawn evenly from these.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    pub least: u32,
    pub most: u32,
    /// If this is set, a call is settled while it runs, at up to so many times its cost.
    pub settled_at_most: Option<f64>,
    /// It may also be settled after its end.
    pub settles_late: bool,
}

impl Costs {
    pub const ONE: Self = Self::between(1, 1);

    pub const fn between(least: u32, most: u32) -> Self {
        Self { least, most, settled_at_most: None, settles_late: false }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Wait {
    Try,
    Borrow,
    Queue { limit: usize, max_wait: Duration },
}

#[derive(Clone, Debug, Default)]
pub struct Outcomes {
    pub admitted: u64,
    /// Of those, how many waited for nothing.
    pub local: u64,
    /// The sum of their costs as settled, and the longest that one waited.
    pub cost: u64,
    pub longest_wait: Duration,
    pub refused: BTreeMap<Refusal, u64>,
    /// The limit that refused the last, and how soon that was to have room.
    pub last_refusal: Option<(Arc<str>, Option<Duration>)>,
    /// Refusals of calls that had an idle permit in their own pod.
    pub refused_with_permit: u64,
    pub cancelled: u64,
    /// The sum of the lengths of the admitted calls.
    pub work: Duration,
}

/// What became of one call.
pub struct Fate {
    pub pod: usize,
    pub offered_at: Moment,
    pub class: Arc<str>,
    pub length: Duration,
    pub waited: Duration,
    pub admitted: bool,
    pub may_queue: bool,
}

pub struct Call {
    pub limit: usize,
    /// Of that limit, and then of its links.
    pub uses: Vec<Use>,
    /// With those that it may have skipped.
    pub knows_links: Vec<usize>,
    pub began: Moment,
    pub cost: u32,
    source: Source,
    pub tickets: Tickets,
    /// Set if the vendor turned it away.
    mishap: Option<Mishap>,
    pub at_vendor: bool,
    /// Its pod was frozen during it, and so may not have cancelled it in time.
    pub frozen: bool,
    cancelled: bool,
}

pub struct Waiter {
    offer: Offer,
    admission: Admission<Source>,
    /// By its pod's clock.
    wake_at: Moment,
}

/// A call that has yet to be admitted.
pub struct Offer {
    at: Moment,
    limit: usize,
    name: SlotName,
    cost: u32,
    duration: Duration,
    wait: Wait,
}

impl Call {
    pub fn is_lost(&self, now: Moment) -> bool {
        self.tickets.is_lost(&self.source, &now)
    }

    pub fn lease(&self) -> LeaseId {
        self.uses[0].lease
    }
}

impl Load {
    /// Calls of 200 ms that borrow on a miss.
    pub fn steady(erlangs: f64) -> Self {
        Self { erlangs, length: CallLength::Fixed(millis(200)), wait: Wait::Borrow }
    }
}

impl Outcomes {
    pub fn refusals(&self) -> u64 {
        self.refused.values().sum()
    }

    pub fn refusals_for(&self, reason: Refusal) -> u64 {
        self.refused.get(&reason).copied().unwrap_or(0)
    }
}

impl World {
    /// Replaces all of a pod's loads on a limit.
    pub fn set_load(&mut self, pod: usize, limit: usize, load: impl Into<Option<Load>>) {
        trace!(self, "pod {pod} has no load on limit {limit}");
        self.pods[pod].bulkheads[limit].loads.clear();
        load.into().into_iter().for_each(|load| self.add_load(pod, limit, load, Names::NONE));
    }

    pub fn add_load(&mut self, pod: usize, limit: usize, load: Load, names: Names) {
        trace!(self, "pod {pod} has a load of {load:?} as {names:?} on limit {limit}");
        let id = self.new_id();
        self.pods[pod].bulkheads[limit].loads.insert(id, (load, names));
        self.schedule_arrival(pod, limit, id, load);
    }

    pub fn offer_at(&mut self, at: Moment, pod: usize, limit: usize, duration: Duration, wait: Wait) {
        let offer =
            Offer { at, limit, name: SlotName::default(), cost: self.draw_cost(pod, limit), duration, wait };
        self.at(at, Event::Pod(pod, PodEvent::Offer(offer.into())));
    }

    /// Makes some calls at once on the first limit, in a class and for a key.
    pub fn offer_as(
        &mut self,
        pod: usize,
        (class, key): (&str, &str),
        calls: u32,
        duration: Duration,
        wait: Wait,
    ) {
        for name in std::iter::repeat_n(SlotName::unchecked(class, key), calls as usize) {
            self.offer_named(pod, name, duration, wait);
        }
    }

    /// Makes a call now, on the first limit.
    pub fn offer_named(&mut self, pod: usize, name: SlotName, duration: Duration, wait: Wait) {
        let cost = self.draw_cost(pod, 0);
        self.offer_on(pod, 0, name, cost, duration, wait);
    }

    pub fn offer_on(
        &mut self,
        pod: usize,
        limit: usize,
        name: SlotName,
        cost: u32,
        duration: Duration,
        wait: Wait,
    ) {
        let offer = Offer { at: self.now, limit, name, cost, duration, wait };
        self.at(self.now, Event::Pod(pod, PodEvent::Offer(offer.into())));
    }

    /// Makes some calls at once.
    pub fn offer(&mut self, pod: usize, limit: usize, calls: u32, duration: Duration, wait: Wait) {
        (0..calls).for_each(|_| self.offer_at(self.now, pod, limit, duration, wait));
    }

    /// As the vendor counts them.
    pub fn in_flight(&self, limit: usize) -> u32 {
        self.checker.limits[limit].in_flight
    }

    /// Likewise, on the first limit.
    pub fn in_flight_of(&self, scope: Scope<&str>) -> u32 {
        self.checker.limits[0].by_scope.get(&scope.map(Arc::from)).copied().unwrap_or(0)
    }

    pub fn reset_outcomes(&mut self) {
        let bulkheads = self.pods.iter_mut().flat_map(|pod| &mut pod.bulkheads);
        bulkheads.for_each(|bulkhead| bulkhead.outcomes = Outcomes::default());
    }

    pub(super) fn arrive(&mut self, pod: usize, limit: usize, id: u64) {
        if let Some(&(load, names)) = self.pods[pod].bulkheads[limit].loads.get(&id) {
            let duration = load.length.draw(&mut self.random);
            let [class, key] = [names.classes, names.keys]
                .map(|names| if let [only] = names { only } else { names[self.random.usize(..names.len())] });
            let (name, cost) = (SlotName::unchecked(class, key), self.draw_cost(pod, limit));
            self.call(pod, Offer { at: self.now, limit, name, cost, duration, wait: load.wait });
            self.schedule_arrival(pod, limit, id, load);
        }
    }

    pub(super) fn call(&mut self, index: usize, offer: Offer) {
        let (pod, offer) = (&mut self.pods[index], Offer { at: self.now, ..offer });
        let Offer { limit, ref name, cost, wait, .. } = offer;
        let (now, bulkhead) = (pod.clock.read(self.now), &mut pod.bulkheads[limit]);
        let source =
            Source::Leased { pool: bulkhead.pool.group.pool(name), local_cap: bulkhead.local_cap.clone() };
        if let Some(tickets) = source.take_idle(&now) {
            bulkhead.outcomes.local += 1;
            return self.begin_call(index, offer, source, tickets);
        }
        let waits = match wait {
            Wait::Try => {
                let outcome = source.try_acquire(cost, now);
                return self.conclude(index, offer, source, outcome);
            }
            Wait::Borrow => Waits { cost, ..Waits::default() },
            Wait::Queue { limit, max_wait } => {
                Waits { borrow_wait: None, queue_limit: limit, max_wait, cost }
            }
        };
        let (id, admission) = (self.new_id(), Admission::new(source, waits, Moment::NEVER));
        self.pods[index].waiters.insert(id, Waiter { offer, admission, wake_at: Moment::NEVER });
        self.pods[index].woken.add(id);
    }

    pub(super) fn poll_waiters(&mut self, index: usize) {
        while let Some(id) = self.pods[index].woken.pop() {
            let pod = &mut self.pods[index];
            let Some(waiter) = pod.waiters.get_mut(&id) else { continue };
            let outcome = match waiter.admission.poll(pod.clock.read(self.now), &pod.woken.waker(id)) {
                Step::Admitted(tickets) => Ok(tickets),
                Step::Refused(refusal) => Err(refusal),
                Step::WaitUntil(until) => {
                    if std::mem::replace(&mut waiter.wake_at, until) != until && until != Moment::NEVER {
                        let at = pod.clock.when(until);
                        self.at(at, Event::Pod(index, PodEvent::CallerTimer(id)));
                    }
                    continue;
                }
            };
            let Waiter { offer, admission, .. } = pod.waiters.remove(&id).unwrap();
            // A call with a cost or links never takes the hot path, and may still have waited for nothing.
            let is_local = outcome.is_ok()
                && offer.at == self.now
                && admission.source().pool().unwrap().group.links().is_some();
            pod.bulkheads[offer.limit].outcomes.local += u64::from(is_local);
            self.conclude(index, offer, admission.source().clone(), outcome);
        }
    }

    pub(super) fn cancel_lost_calls(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let now = pod.clock.read(self.now);
        // If any call on a limit is lost, its oldest is, unless an outage cap spares that, or they differ in links.
        let oldest = |limit| pod.calls.values().find(|call| call.limit == limit && !call.cancelled);
        let is_simple = pod.outage_cap == 0 && !self.has_links;
        if is_simple && !(0..pod.bulkheads.len()).filter_map(oldest).any(|call| call.is_lost(now)) {
            return;
        }
        let mut lost = Vec::new();
        for (id, call) in pod.calls.iter_mut().filter(|(_, call)| !call.cancelled) {
            if call.is_lost(now) {
                call.cancelled = true;
                pod.bulkheads[call.limit].outcomes.cancelled += 1;
                lost.push(*id);
            }
        }
        for call in lost {
            trace!(self, "pod {index} cancels call {call}");
            self.note("call cancelled for a lost lease");
            let noticed = self.between(Duration::ZERO, CANCEL_LINGER.mul_f64(0.98));
            self.after(noticed, Event::VendorDone { pod: index, call });
            self.after(CANCEL_LINGER, Event::Pod(index, PodEvent::Release { call, cancelled: true }));
        }
    }

    pub(super) fn end_at_vendor(&mut self, pod: usize, id: u64) {
        let Some(call) = self.pods[pod].calls.get_mut(&id).filter(|call| call.at_vendor) else { return };
        call.at_vendor = false;
        self.vendor.at_work -= call.mishap.map_or(self.vendor.weight(call.cost), |_| 0);
        let limit = call.limit;
        call.uses.iter().for_each(|its| self.checker.limits[its.limit].note_end(&its.name, its.permits));
        self.pods[pod].bulkheads[limit].in_flight -= 1;
        trace!(self, "pod {pod} ends call {id} on limit {limit}");
        self.at(self.now, Event::Pod(pod, PodEvent::Release { call: id, cancelled: false }));
    }

    pub(super) fn release(&mut self, pod: usize, id: u64, cancelled: bool) {
        let pod = &mut self.pods[pod];
        if pod.calls.get(&id).is_some_and(|call| call.cancelled == cancelled) {
            let call = pod.calls.remove(&id).unwrap();
            let now = pod.clock.read(self.now);
            if let Some(mishap) = call.mishap {
                call.tickets.record(&call.source, now, mishap);
                if matches!(mishap, Mishap::PushedBack(wait) if !wait.is_zero()) {
                    self.vendor.wait_heard_at = Some(self.now);
                }
            }
            let settles_late = pod.bulkheads[call.limit].costs.settles_late;
            if let Some(receipt) = settles_late.then(|| call.tickets.take_receipt()).flatten() {
                pod.ended_calls.insert(id, EndedCall { receipt, uses: call.uses });
            }
            call.source.release(call.tickets, &now);
        }
    }

    fn draw_cost(&mut self, pod: usize, limit: usize) -> u32 {
        let Costs { least, most, .. } = self.pods[pod].bulkheads[limit].costs;
        if least < most { self.random.u32(least..=most) } else { least }
    }

    fn schedule_arrival(&mut self, pod: usize, limit: usize, id: u64, load: Load) {
        let gap = exponential(&mut self.random, load.length.mean().div_f64(load.erlangs));
        self.after(gap, Event::Pod(pod, PodEvent::Arrival { limit, load: id }));
    }

    fn begin_call(&mut self, pod: usize, offer: Offer, source: Source, tickets: Tickets) {
        self.note_fate(pod, &offer, true);
        let Offer { at, limit, name, cost, duration, .. } = offer;
        let mishap = self.vendor.answer(self.now, pod, &name.key, cost, &mut self.random);
        let duration = mishap.map_or(duration, |_| self.vendor.answer_time);
        let observed = source.pool().unwrap().group.observing.running_calls() > 0;
        self.note_many("call let through by observe", observed.into());
        let is_unleased = source.check(self.pods[pod].clock.read(self.now)).is_err();
        self.note_many("call on an outage cap", is_unleased.into());
        let (id, uses) = (self.new_id(), self.uses_of(pod, limit, &name, cost));
        trace!(self, "pod {pod} begins call {id} as {uses:?}");
        uses.iter().for_each(|its| self.check_start(id, its.clone()));
        self.check_links_are_taken(pod, limit);
        self.note_many("call on several limits", (uses.len() > 1).into());
        self.note_many("link skipped", (uses.len() < self.pods[pod].bulkheads[limit].links.len()).into());
        for scope in scopes_of(&uses[0].name).skip(1) {
            let promise = &self.checker.limits[limit];
            let what = if matches!(scope, Scope::Key(_)) { "key at its cap" } else { "class at its cap" };
            self.note_many(what, (promise.by_scope.get(&scope) == Some(&promise.bound(&scope))).into());
        }
        let bulkhead = &mut self.pods[pod].bulkheads[limit];
        bulkhead.in_flight += 1;
        let local_cap = bulkhead.local_cap.as_ref().map_or(u32::MAX, |cap| cap.semaphore.allowed());
        assert!(bulkhead.in_flight <= local_cap, "pod {pod} is over its local cap");
        let is_at_local_cap = bulkhead.in_flight == local_cap;
        bulkhead.outcomes.admitted += 1;
        bulkhead.outcomes.work += duration;
        bulkhead.outcomes.cost += u64::from(cost);
        bulkhead.outcomes.longest_wait = bulkhead.outcomes.longest_wait.max(self.now.since(at));
        let costs = bulkhead.costs;
        let call = Call {
            limit,
            uses,
            knows_links: bulkhead.links.keys().copied().collect(),
            began: self.now,
            cost,
            source,
            tickets,
            mishap,
            at_vendor: true,
            frozen: false,
            cancelled: false,
        };
        self.pods[pod].calls.insert(id, call);
        self.note("call admitted");
        self.note_many("pod at its local cap", is_at_local_cap.into());
        self.after(duration, Event::VendorDone { pod, call: id });
        self.plan_settling(pod, id, costs, duration);
    }

    fn note_fate(&mut self, pod: usize, offer: &Offer, admitted: bool) {
        if let Some(fates) = &mut self.fates {
            let (offered_at, waited) = (offer.at, self.now.since(offer.at));
            fates.push(Fate {
                pod,
                offered_at,
                class: offer.name.class.clone(),
                length: offer.duration,
                waited,
                admitted,
                may_queue: matches!(offer.wait, Wait::Queue { .. }),
            });
        }
    }

    fn conclude(&mut self, pod: usize, offer: Offer, source: Source, outcome: Result<Tickets, Refused>) {
        let Refused { refusal, by, .. } = match outcome {
            Ok(tickets) => return self.begin_call(pod, offer, source, tickets),
            Err(refusal) => refusal,
        };
        self.note_fate(pod, &offer, false);
        self.note_many("call refused for a pause", (refusal == Refusal::Paused).into());
        self.note_many("call refused for a rate", (refusal == Refusal::RateExceeded).into());
        let (refuser, now) = (by.pool().unwrap().group.limit.clone(), self.clock_of(pod));
        self.note_many("cost too high", (refusal == Refusal::CostTooHigh).into());
        self.note_many("call refused by a link", (*refuser != *self.limits[offer.limit].as_str()).into());
        trace!(
            self,
            "pod {pod} refuses a call of cost {} on limit {} as {:?}: {refusal:?} by {refuser}",
            offer.cost,
            offer.limit,
            offer.name
        );
        let outcomes = &mut self.pods[pod].bulkheads[offer.limit].outcomes;
        *outcomes.refused.entry(refusal).or_default() += 1;
        outcomes.last_refusal = Some((refuser, by.room_at(now).map(|at| at.since(now))));
        outcomes.refused_with_permit += u64::from(source.pool().unwrap().semaphore.idle() > 0);
    }
}
