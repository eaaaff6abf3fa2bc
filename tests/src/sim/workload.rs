//! Callers that use a pool as the SDK's `run` does, and the vendor that counts their calls.

use std::{
    collections::BTreeMap,
    task::{Poll, Waker},
    time::Duration,
};

use fleetcap_agent::pool::{Place, Refusal, Ticket};
use fleetcap_proto::{LeaseId, Moment};

use super::{Event, PodEvent, World, millis, pod::CANCEL_LINGER, trace};
use crate::arrivals::{CallLength, exponential};

const BORROW_WAIT: Duration = millis(50);

/// Poisson arrivals that go on until they are replaced.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub erlangs: f64,
    pub length: CallLength,
    pub patience: Patience,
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
    pub ticket: Ticket,
    pub at_vendor: bool,
    /// Its pod was frozen during it, and so may not have cancelled it in time.
    pub frozen: bool,
    cancelled: bool,
}

pub struct Waiter {
    limit: usize,
    place: Place,
    duration: Duration,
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
    pub fn set_load(&mut self, pod: usize, limit: usize, load: impl Into<Option<Load>>) {
        let (id, load) = (self.new_id(), load.into());
        trace!(self, "pod {pod} has a load of {load:?} on limit {limit}");
        self.pods[pod].bulkheads[limit].load = load.map(|load| (id, load));
        self.schedule_arrival(pod, limit);
    }

    pub fn offer_at(&mut self, at: Moment, pod: usize, limit: usize, duration: Duration, patience: Patience) {
        self.at(at, Event::Pod(pod, PodEvent::Offer { limit, duration, patience }));
    }

    /// Makes some calls at once.
    pub fn offer(&mut self, pod: usize, limit: usize, calls: u32, duration: Duration, patience: Patience) {
        (0..calls).for_each(|_| self.offer_at(self.now, pod, limit, duration, patience));
    }

    /// As the vendor counts them.
    pub fn in_flight(&self, limit: usize) -> u32 {
        self.checker.limits[limit].in_flight
    }

    pub fn reset_outcomes(&mut self) {
        let bulkheads = self.pods.iter_mut().flat_map(|pod| &mut pod.bulkheads);
        bulkheads.for_each(|bulkhead| bulkhead.outcomes = Outcomes::default());
    }

    pub(super) fn arrive(&mut self, pod: usize, limit: usize, load: u64) {
        if let Some((_, load)) = self.pods[pod].bulkheads[limit].load.filter(|(id, _)| *id == load) {
            let duration = load.length.draw(&mut self.random);
            self.call(pod, limit, duration, load.patience);
            self.schedule_arrival(pod, limit);
        }
    }

    pub(super) fn call(&mut self, index: usize, limit: usize, duration: Duration, patience: Patience) {
        let pod = &mut self.pods[index];
        let (now, bulkhead) = (pod.clock.read(self.now), &mut pod.bulkheads[limit]);
        let (queue_limit, max_wait) = match (bulkhead.pool.try_acquire(&now), patience) {
            (Ok(ticket), _) => {
                bulkhead.outcomes.local += 1;
                return self.begin_call(index, limit, ticket, duration);
            }
            (Err(Refusal::Full), Patience::Borrow) => (0, BORROW_WAIT),
            (Err(Refusal::Full), Patience::Queue { limit, max_wait }) => (limit, max_wait),
            (Err(refusal), _) => {
                if refusal == Refusal::Full {
                    bulkhead.pool.note_miss(now);
                }
                return self.refuse(index, limit, refusal);
            }
        };
        match bulkhead.pool.wait(now, queue_limit) {
            Ok(place) => {
                let (waiter, wait) = (self.new_id(), if place.is_queued() { max_wait } else { BORROW_WAIT });
                self.pods[index].waiters.insert(waiter, Waiter { limit, place, duration });
                self.after(wait, Event::Pod(index, PodEvent::GiveUp { waiter }));
            }
            Err(refusal) => self.refuse(index, limit, refusal),
        }
    }

    pub(super) fn poll_waiters(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let now = pod.clock.read(self.now);
        let poll = |(id, waiter): (&u64, &Waiter)| match pod.bulkheads[waiter.limit].pool.poll_place(
            &waiter.place,
            now,
            Waker::noop(),
        ) {
            Poll::Ready(outcome) => Some((*id, outcome)),
            Poll::Pending => None,
        };
        for (id, outcome) in pod.waiters.iter().filter_map(poll).collect::<Vec<_>>() {
            let Waiter { limit, duration, .. } = self.pods[index].waiters.remove(&id).unwrap();
            match outcome {
                Ok(ticket) => self.begin_call(index, limit, ticket, duration),
                Err(refusal) => self.refuse(index, limit, refusal),
            }
        }
    }

    pub(super) fn give_up(&mut self, pod: usize, waiter: u64) {
        if let Some(Waiter { limit, place, .. }) = self.pods[pod].waiters.remove(&waiter) {
            self.pods[pod].bulkheads[limit].pool.leave(&place);
            self.refuse(pod, limit, Refusal::Full);
        }
    }

    pub(super) fn cancel_lost_calls(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let now = pod.clock.read(self.now);
        let mut lost = Vec::new();
        for (id, call) in pod.calls.iter_mut().filter(|(_, call)| !call.cancelled) {
            if pod.bulkheads[call.limit].pool.is_lost(&call.ticket, &now) {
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
        self.pods[pod].bulkheads[limit].in_flight -= 1;
        self.checker.limits[limit].in_flight -= 1;
        trace!(self, "pod {pod} ends call {id} on limit {limit}");
        self.at(self.now, Event::Pod(pod, PodEvent::Release { call: id, cancelled: false }));
    }

    pub(super) fn release(&mut self, pod: usize, id: u64, cancelled: bool) {
        let pod = &mut self.pods[pod];
        if pod.calls.get(&id).is_some_and(|call| call.cancelled == cancelled) {
            let call = pod.calls.remove(&id).unwrap();
            pod.bulkheads[call.limit].pool.release(&call.ticket, &pod.clock.read(self.now));
        }
    }

    fn schedule_arrival(&mut self, pod: usize, limit: usize) {
        if let Some((id, load)) = self.pods[pod].bulkheads[limit].load {
            let gap = exponential(&mut self.random, load.length.mean().div_f64(load.erlangs));
            self.after(gap, Event::Pod(pod, PodEvent::Arrival { limit, load: id }));
        }
    }

    fn begin_call(&mut self, pod: usize, limit: usize, ticket: Ticket, duration: Duration) {
        let id = self.new_id();
        let bulkhead = &mut self.pods[pod].bulkheads[limit];
        bulkhead.in_flight += 1;
        bulkhead.outcomes.admitted += 1;
        bulkhead.outcomes.work += duration;
        let call =
            Call { limit, lease: bulkhead.lease, ticket, at_vendor: true, frozen: false, cancelled: false };
        self.pods[pod].calls.insert(id, call);
        self.checker.limits[limit].in_flight += 1;
        trace!(
            self,
            "pod {pod} begins call {id} on limit {limit}, one of {}", self.checker.limits[limit].in_flight
        );
        self.note("call admitted");
        self.after(duration, Event::VendorDone { pod, call: id });
    }

    fn refuse(&mut self, pod: usize, limit: usize, refusal: Refusal) {
        let bulkhead = &mut self.pods[pod].bulkheads[limit];
        *bulkhead.outcomes.refused.entry(refusal).or_default() += 1;
        bulkhead.outcomes.refused_with_permit += u64::from(bulkhead.pool.idle() > 0);
    }
}
