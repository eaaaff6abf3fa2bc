//! Callers that correct their estimates, during a call or after it.

use std::time::Duration;

use fleetcap_agent::pool::Receipt;

use super::{Costs, Event, PodEvent, World, links::Use, secs, trace};

/// After a call's end. It is often long after the call's permits have cooled.
const LATEST_SETTLING: Duration = secs(8);

/// One that has yet to be settled.
pub struct EndedCall {
    pub receipt: Receipt,
    pub uses: Vec<Use>,
}

impl World {
    pub(super) fn plan_settling(&mut self, pod: usize, id: u64, costs: Costs, duration: Duration) {
        let Some(most) = costs.settled_at_most else { return };
        let latest = if costs.settles_late { duration + LATEST_SETTLING } else { duration };
        let delay = self.between(Duration::ZERO, latest);
        let actual = most * self.random.f64() * f64::from(self.pods[pod].calls[&id].cost);
        self.after(delay, Event::Pod(pod, PodEvent::Settle { call: id, actual: actual as u32 }));
    }

    /// Settles the pod's newest call.
    pub fn settle_last_call(&mut self, pod: usize, actual: u32) {
        self.settle_call(pod, *self.pods[pod].calls.keys().next_back().unwrap(), actual);
    }

    /// Settles the first call that has ended unsettled, in a bulkhead that settles late.
    pub fn settle_ended_call(&mut self, pod: usize, actual: u32) {
        self.settle_call(pod, *self.pods[pod].ended_calls.keys().next().unwrap(), actual);
    }

    fn settle_call(&mut self, pod: usize, call: u64, actual: u32) {
        self.at(self.now, Event::Pod(pod, PodEvent::Settle { call, actual }));
    }

    pub(super) fn settle(&mut self, index: usize, id: u64, actual: u32) {
        let pod = &mut self.pods[index];
        if let Some(call) = pod.ended_calls.remove(&id) {
            return self.settle_ended(index, id, call, actual);
        }
        let Some(call) = pod.calls.get_mut(&id).filter(|call| call.at_vendor) else { return };
        call.tickets.settle(pod.clock.read(self.now), actual);
        let outcomes = &mut pod.bulkheads[call.limit].outcomes;
        outcomes.cost = (outcomes.cost + u64::from(actual)).saturating_sub(call.cost.into());
        let is_refund = actual < call.cost;
        for its in call.uses.iter_mut().filter(|its| actual < its.permits) {
            if self.checker.limits[its.limit].counts_cost {
                self.checker.limits[its.limit].note_end(&its.name, its.permits - actual);
                self.checker.windows[its.limit].note_refund(id, actual);
                its.permits = actual;
            }
        }
        trace!(self, "pod {index} settles call {id} at {actual}");
        self.note(if is_refund { "estimate refunded" } else { "estimate exceeded" });
    }

    fn settle_ended(&mut self, pod: usize, id: u64, call: EndedCall, actual: u32) {
        call.receipt.settle(self.pods[pod].clock.read(self.now), actual);
        for its in call.uses.iter().filter(|its| actual < its.permits) {
            if self.checker.limits[its.limit].counts_cost {
                self.checker.windows[its.limit].note_refund(id, actual);
            }
        }
        trace!(self, "pod {pod} settles call {id} at {actual}, after its end");
        self.note("call settled after its end");
    }
}
