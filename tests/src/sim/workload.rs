//! Callers that use a pool as the SDK's `run` does, and the vendor that counts their calls.

use std::{
    collections::BTreeMap,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use fleetcap_agent::pool::{self, Place, Pool, Refusal, Ticket};
use fleetcap_proto::{LeaseId, Moment, SlotName};

use super::{Event, Part, PodEvent, World, millis, pod::CANCEL_LINGER, promise::parts_of, trace};
use crate::arrivals::{CallLength, exponential};

const BORROW_WAIT: Duration = millis(50);

/// Poisson arrivals that go on until they are replaced.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub erlangs: f64,
    pub length: CallLength,
    pub patience: Patience,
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
pub enum Patience {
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

pub struct Call {
    pub limit: usize,
    pub lease: LeaseId,
    pub pool: Arc<Pool>,
    pub ticket: Ticket,
    pub at_vendor: bool,
    /// Its pod was frozen during it, and so may not have cancelled it in time.
    pub frozen: bool,
    cancelled: bool,
}

pub struct Waiter {
    limit: usize,
    pool: Arc<Pool>,
    place: Place,
    duration: Duration,
    patience: pool::Patience,
}

impl Load {
    /// Calls of 200 ms that borrow on a miss.
    pub fn steady(erlangs: f64) -> Self {
        Self { erlangs, length: CallLength::Fixed(millis(200)), patience: Patience::Borrow }
    }
}

impl Outcomes {
    pub fn refusals(&self) -> u64 {
        self.refused.values().sum()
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

    pub fn offer_at(&mut self, at: Moment, pod: usize, limit: usize, duration: Duration, patience: Patience) {
        self.at(
            at,
            Event::Pod(pod, PodEvent::Offer { limit, name: SlotName::default(), duration, patience }),
        );
    }

    /// Makes some calls at once on the first limit, in a class and for a key.
    pub fn offer_as(
        &mut self,
        pod: usize,
        (class, key): (&str, &str),
        calls: u32,
        duration: Duration,
        patience: Patience,
    ) {
        for name in std::iter::repeat_n(SlotName::unchecked(class, key), calls as usize) {
            self.at(self.now, Event::Pod(pod, PodEvent::Offer { limit: 0, name, duration, patience }));
        }
    }

    /// Makes some calls at once.
    pub fn offer(&mut self, pod: usize, limit: usize, calls: u32, duration: Duration, patience: Patience) {
        (0..calls).for_each(|_| self.offer_at(self.now, pod, limit, duration, patience));
    }

    /// As the vendor counts them.
    pub fn in_flight(&self, limit: usize) -> u32 {
        self.checker.limits[limit].in_flight
    }

    /// Likewise, on the first limit.
    pub fn in_flight_of(&self, part: Part<&str>) -> u32 {
        self.checker.limits[0].by_part.get(&part.map(Arc::from)).copied().unwrap_or(0)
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
            self.call(pod, limit, &SlotName::unchecked(class, key), duration, load.patience);
            self.schedule_arrival(pod, limit, id, load);
        }
    }

    pub(super) fn call(
        &mut self,
        index: usize,
        limit: usize,
        name: &SlotName,
        duration: Duration,
        patience: Patience,
    ) {
        let pod = &mut self.pods[index];
        let (now, bulkhead) = (pod.clock.read(self.now), &mut pod.bulkheads[limit]);
        let pool = bulkhead.pool.gate().pool(name);
        let patience = match patience {
            Patience::Try => pool::Patience::default(),
            Patience::Borrow => pool::Patience { borrow_wait: BORROW_WAIT, ..Default::default() },
            Patience::Queue { limit, max_wait } => {
                pool::Patience { borrow_wait: BORROW_WAIT, queue_limit: limit, max_wait }
            }
        };
        let refusal = match pool.try_acquire(&now) {
            Ok(ticket) => {
                bulkhead.outcomes.local += 1;
                return self.begin_call(index, limit, pool, ticket, duration);
            }
            Err(Refusal::Full) if pool.gate().is_observing() => Refusal::Full,
            Err(Refusal::Full) if patience.borrow_wait.is_zero() => pool.note_miss(now),
            Err(Refusal::Full) => match pool.wait(now, patience) {
                Ok(place) => {
                    let waiter = self.new_id();
                    self.after(place.wait, Event::Pod(index, PodEvent::GiveUp { waiter }));
                    return drop(
                        self.pods[index]
                            .waiters
                            .insert(waiter, Waiter { limit, pool, place, duration, patience }),
                    );
                }
                Err(refusal) => refusal,
            },
            Err(refusal) => refusal,
        };
        self.refuse_unless_observing(index, limit, pool, duration, patience, refusal);
    }

    pub(super) fn poll_waiters(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let now = pod.clock.read(self.now);
        let poll =
            |(id, waiter): (&u64, &Waiter)| match waiter.pool.poll_place(&waiter.place, now, Waker::noop()) {
                Poll::Ready(outcome) => Some((*id, outcome)),
                Poll::Pending => None,
            };
        for (id, outcome) in pod.waiters.iter().filter_map(poll).collect::<Vec<_>>() {
            let Waiter { limit, pool, duration, patience, .. } =
                self.pods[index].waiters.remove(&id).unwrap();
            match outcome {
                Ok(ticket) => self.begin_call(index, limit, pool, ticket, duration),
                Err(refusal) => self.refuse_unless_observing(index, limit, pool, duration, patience, refusal),
            }
        }
    }

    pub(super) fn give_up(&mut self, pod: usize, waiter: u64) {
        if let Some(Waiter { limit, pool, place, duration, patience }) =
            self.pods[pod].waiters.remove(&waiter)
        {
            pool.leave(&place);
            self.refuse_unless_observing(pod, limit, pool, duration, patience, Refusal::Full);
        }
    }

    pub(super) fn cancel_lost_calls(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let now = pod.clock.read(self.now);
        // If any call on a limit is lost, its oldest is.
        let oldest = |limit| pod.calls.values().find(|call| call.limit == limit && !call.cancelled);
        if !(0..pod.bulkheads.len()).filter_map(oldest).any(|call| call.pool.is_lost(&call.ticket, &now)) {
            return;
        }
        let mut lost = Vec::new();
        for (id, call) in pod.calls.iter_mut().filter(|(_, call)| !call.cancelled) {
            if call.pool.is_lost(&call.ticket, &now) {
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
        let limit = call.limit;
        self.checker.limits[limit].note_end(call.pool.name());
        self.pods[pod].bulkheads[limit].in_flight -= 1;
        trace!(self, "pod {pod} ends call {id} on limit {limit}");
        self.at(self.now, Event::Pod(pod, PodEvent::Release { call: id, cancelled: false }));
    }

    pub(super) fn release(&mut self, pod: usize, id: u64, cancelled: bool) {
        let pod = &mut self.pods[pod];
        if pod.calls.get(&id).is_some_and(|call| call.cancelled == cancelled) {
            let call = pod.calls.remove(&id).unwrap();
            call.pool.release(&call.ticket, &pod.clock.read(self.now));
        }
    }

    fn schedule_arrival(&mut self, pod: usize, limit: usize, id: u64, load: Load) {
        let gap = exponential(&mut self.random, load.length.mean().div_f64(load.erlangs));
        self.after(gap, Event::Pod(pod, PodEvent::Arrival { limit, load: id }));
    }

    fn begin_call(&mut self, pod: usize, limit: usize, pool: Arc<Pool>, ticket: Ticket, duration: Duration) {
        let name = pool.name().clone();
        self.checker.limits[limit].note_start(&name);
        for part in parts_of(&name).skip(1) {
            let promise = &self.checker.limits[limit];
            let what = if matches!(part, Part::Key(_)) { "key at its cap" } else { "class at its cap" };
            self.note_many(what, (promise.by_part[&part] == promise.bound(&part)).into());
        }
        let id = self.new_id();
        let bulkhead = &mut self.pods[pod].bulkheads[limit];
        bulkhead.in_flight += 1;
        bulkhead.outcomes.admitted += 1;
        bulkhead.outcomes.work += duration;
        let call = Call {
            limit,
            lease: bulkhead.lease,
            pool,
            ticket,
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
        self.after(duration, Event::VendorDone { pod, call: id });
    }

    fn refuse_unless_observing(
        &mut self,
        pod: usize,
        limit: usize,
        pool: Arc<Pool>,
        duration: Duration,
        patience: pool::Patience,
        refusal: Refusal,
    ) {
        let now = self.pods[pod].clock.read(self.now);
        if let Some(ticket) =
            pool.gate().check_lease(now).ok().and_then(|()| pool.admit_if_observing(now, patience))
        {
            self.note("call let through by observe");
            return self.begin_call(pod, limit, pool, ticket, duration);
        }
        trace!(self, "pod {pod} refuses a call on limit {limit} as {:?}: {refusal:?}", pool.name());
        let outcomes = &mut self.pods[pod].bulkheads[limit].outcomes;
        *outcomes.refused.entry(refusal).or_default() += 1;
        outcomes.refused_with_permit += u64::from(pool.idle() > 0);
    }
}
