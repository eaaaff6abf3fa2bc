//! Callers that use a pool as the SDK's `run` does, and the vendor that counts their calls.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fleetcap_agent::{
    admission::{Admission, Source, Step, Tickets},
    pool::{Mishap, Refusal, Waits},
};
use fleetcap_proto::{LeaseId, Moment, SlotName};

use super::{Event, PodEvent, Scope, World, millis, pod::CANCEL_LINGER, promise::scopes_of, trace};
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
    pub refused: BTreeMap<Refusal, u64>,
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
    pub lease: LeaseId,
    pub began: Moment,
    pub name: SlotName,
    source: Source,
    tickets: Tickets,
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
struct Offer {
    at: Moment,
    limit: usize,
    name: SlotName,
    duration: Duration,
    wait: Wait,
}

impl Call {
    pub fn is_lost(&self, now: Moment) -> bool {
        self.source.is_lost(self.tickets.call_id(), &now)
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
        self.at(at, Event::Pod(pod, PodEvent::Offer { limit, name: SlotName::default(), duration, wait }));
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
        self.offer_on(pod, 0, name, duration, wait);
    }

    pub(super) fn offer_on(
        &mut self,
        pod: usize,
        limit: usize,
        name: SlotName,
        duration: Duration,
        wait: Wait,
    ) {
        self.at(self.now, Event::Pod(pod, PodEvent::Offer { limit, name, duration, wait }));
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
            self.call(pod, limit, &SlotName::unchecked(class, key), duration, load.wait);
            self.schedule_arrival(pod, limit, id, load);
        }
    }

    pub(super) fn call(
        &mut self,
        index: usize,
        limit: usize,
        name: &SlotName,
        duration: Duration,
        wait: Wait,
    ) {
        let pod = &mut self.pods[index];
        let (now, bulkhead) = (pod.clock.read(self.now), &mut pod.bulkheads[limit]);
        let source =
            Source::Leased { pool: bulkhead.pool.group.pool(name), local_cap: bulkhead.local_cap.clone() };
        let offer = Offer { at: self.now, limit, name: name.clone(), duration, wait };
        if let Some(tickets) = source.take_idle(&now) {
            bulkhead.outcomes.local += 1;
            return self.begin_call(index, offer, source, tickets);
        }
        let waits = match wait {
            Wait::Try => {
                let outcome = source.try_acquire(now);
                return self.conclude(index, offer, source, outcome);
            }
            Wait::Borrow => Waits::default(),
            Wait::Queue { limit, max_wait } => Waits { borrow_wait: None, queue_limit: limit, max_wait },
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
            self.conclude(index, offer, admission.source().clone(), outcome);
        }
    }

    pub(super) fn cancel_lost_calls(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let now = pod.clock.read(self.now);
        // If any call on a limit is lost, its oldest is, unless an outage cap spares that.
        let oldest = |limit| pod.calls.values().find(|call| call.limit == limit && !call.cancelled);
        if pod.outage_cap == 0 && !(0..pod.bulkheads.len()).filter_map(oldest).any(|call| call.is_lost(now)) {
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
        self.vendor.at_work -= u32::from(call.mishap.is_none());
        let limit = call.limit;
        self.checker.limits[limit].note_end(&call.name);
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
                call.source.record(now, call.tickets.began(), mishap);
                if matches!(mishap, Mishap::PushedBack(wait) if !wait.is_zero()) {
                    self.vendor.wait_heard_at = Some(self.now);
                }
            }
            call.source.release(call.tickets, &now);
        }
    }

    fn schedule_arrival(&mut self, pod: usize, limit: usize, id: u64, load: Load) {
        let gap = exponential(&mut self.random, load.length.mean().div_f64(load.erlangs));
        self.after(gap, Event::Pod(pod, PodEvent::Arrival { limit, load: id }));
    }

    fn begin_call(&mut self, pod: usize, offer: Offer, source: Source, tickets: Tickets) {
        self.note_fate(pod, &offer, true);
        let Offer { limit, name, duration, .. } = offer;
        let mishap = self.vendor.answer(self.now, pod, &name.key, &mut self.random);
        let duration = mishap.map_or(duration, |_| self.vendor.answer_time);
        let observed = source.pool().unwrap().group.observing.running_calls() > 0;
        self.note_many("call let through by observe", observed.into());
        let is_unleased = source.check(self.pods[pod].clock.read(self.now)).is_err();
        self.note_many("call on an outage cap", is_unleased.into());
        self.checker.limits[limit].note_start(&name);
        self.check_start(pod, limit, &name);
        for scope in scopes_of(&name).skip(1) {
            let promise = &self.checker.limits[limit];
            let what = if matches!(scope, Scope::Key(_)) { "key at its cap" } else { "class at its cap" };
            self.note_many(what, (promise.by_scope[&scope] == promise.bound(&scope)).into());
        }
        let id = self.new_id();
        let bulkhead = &mut self.pods[pod].bulkheads[limit];
        bulkhead.in_flight += 1;
        let local_cap = bulkhead.local_cap.as_ref().map_or(u32::MAX, |cap| cap.semaphore.allowed());
        assert!(bulkhead.in_flight <= local_cap, "pod {pod} is over its local cap");
        let is_at_local_cap = bulkhead.in_flight == local_cap;
        bulkhead.outcomes.admitted += 1;
        bulkhead.outcomes.work += duration;
        let call = Call {
            limit,
            lease: bulkhead.lease,
            began: self.now,
            name: name.clone(),
            source,
            tickets,
            mishap,
            at_vendor: true,
            frozen: false,
            cancelled: false,
        };
        self.pods[pod].calls.insert(id, call);
        trace!(
            self,
            "pod {pod} begins call {id} on limit {limit} as {name:?}, one of {}",
            self.checker.limits[limit].in_flight
        );
        self.note("call admitted");
        self.note_many("pod at its local cap", is_at_local_cap.into());
        self.after(duration, Event::VendorDone { pod, call: id });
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

    fn conclude(&mut self, pod: usize, offer: Offer, source: Source, outcome: Result<Tickets, Refusal>) {
        let refusal = match outcome {
            Ok(tickets) => return self.begin_call(pod, offer, source, tickets),
            Err(refusal) => refusal,
        };
        self.note_fate(pod, &offer, false);
        self.note_many("call refused for a pause", (refusal == Refusal::Paused).into());
        self.note_many("call refused for a rate", (refusal == Refusal::RateExceeded).into());
        trace!(self, "pod {pod} refuses a call on limit {} as {:?}: {refusal:?}", offer.limit, offer.name);
        let outcomes = &mut self.pods[pod].bulkheads[offer.limit].outcomes;
        *outcomes.refused.entry(refusal).or_default() += 1;
        outcomes.refused_with_permit += u64::from(source.pool().unwrap().semaphore.idle() > 0);
    }
}
