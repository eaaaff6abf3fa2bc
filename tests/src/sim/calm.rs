//! What must work once a campaign's faults have healed.

use std::time::Duration;

use fleetcap_control_plane::state::Settings;
use fleetcap_proto::{Capabilities, LeaseId, LimitName, Rate, SlotName, Version, words::Counts};

use super::{
    Costs, Scope, Wait, World,
    campaign::LONGEST_FAULT,
    links::Use,
    millis,
    pod::Bulkhead,
    promise::scopes_of,
    secs,
    settings::{Kind, MAX_COOLING, MAX_TTL},
    trace,
};

/// For an election, a restore's wait, and then the expiry of a lease that was last renewed just before.
const SETTLING: Duration = secs(12);
/// The calls all overlap, so that none is refused for a permit that is on its way back.
const CALL: Duration = secs(8);
const MAX_CALLS: usize = 40;

impl World {
    /// Every call that fits the caps must be admitted, on whatever settings the campaign had drawn.
    pub(super) fn demand_availability(&mut self) {
        self.stop_loads();
        for pod in self.staying_pods() {
            let released: Vec<_> =
                (0..self.limits.len()).filter(|it| self.pods[pod].bulkheads[*it].is_released).collect();
            released.into_iter().for_each(|limit| self.resume_limit(pod, limit));
            for Bulkhead { costs, .. } in &mut self.pods[pod].bulkheads {
                (costs.settled_at_most, costs.settles_late) = (None, false);
            }
            self.pods[pod].ended_calls.clear();
        }
        self.run_for(SETTLING);
        self.expect("the end of every call", secs(30), |world| world.pods.iter().all(|it| !it.has_calls()));
        self.run_for(secs(1));
        self.wait_out_windows();
        trace!(self, "CALM: every call that fits must be admitted");
        let (limit, ends) = (self.random.usize(..self.limits.len()), self.now + CALL - secs(2));
        // An agent of the first release gives up before a search is over, and another may not know `observe`.
        let mut pods = self.staying_pods();
        pods.retain(|pod| self.pods[*pod].capabilities == Some(Capabilities::OURS));
        for _ in 0..MAX_CALLS {
            let Some(&pod) = self.random.choice(&pods).filter(|_| self.now < ends) else { break };
            let [class, key] = [["", "web", "jobs"], ["", "k", "l"]]
                .map(|names| if self.has_classes_and_keys { names[self.random.usize(..3)] } else { "" });
            let name = SlotName::unchecked(class, key);
            let has_costs = self.kinds.iter().any(|kind| kind.counts_cost);
            let cost = if has_costs { self.random.u32(1..=3 * self.scale.cost_unit) } else { 1 };
            let cap = self.pods[pod].bulkheads[limit]
                .local_cap
                .as_ref()
                .map_or(u32::MAX, |it| it.semaphore.allowed());
            let has_local_room = self.pods[pod].bulkheads[limit].in_flight < cap;
            if has_local_room && self.uses_of(pod, limit, &name, cost).iter().all(|its| self.fits(its)) {
                let before = self.in_flight(limit);
                self.offer_on(pod, limit, name, cost, CALL, Wait::Borrow);
                self.expect("a call that fits", millis(1_010), |world| world.in_flight(limit) > before);
                self.note("call that fits admitted");
            }
        }
    }

    pub(super) fn heal(&mut self) {
        trace!(self, "CALM");
        self.run_for(LONGEST_FAULT);
        self.upgrade_every_node();
        self.demand_whole_cluster();
        self.expect("the newest version", secs(10), |world| {
            world.committed_state().version == Version::NEWEST
        });
        if self.has_pushback {
            (self.vendor.real_cap, self.vendor.flakiness, self.vendor.waits.0) = (None, 0.0, 0);
            // Calls that it has already turned away may have yet to be answered, and reported.
            self.run_for(secs(3));
            let is_over =
                |world: &Self| (0..world.limits.len()).all(|it| world.reactions(it) == Some((None, false)));
            // A soft target rises on calls that end well, or while none are offered. A link may let none through.
            if self.has_links && self.run_until(secs(120), is_over).is_none() {
                self.stop_loads();
            }
            self.expect("the end of every pause and soft target", secs(600), is_over);
        }
    }

    fn stop_loads(&mut self) {
        self.pods.iter_mut().flat_map(|pod| &mut pod.bulkheads).for_each(|bulkhead| bulkhead.loads.clear());
    }

    /// Every permit must become usable again, and no lease may be left without a pod, nor any trace of a key.
    pub(super) fn demand_recovery(&mut self) {
        let caps: Vec<_> = self.limits.iter().map(|_| self.random.u32(1..=self.scale.max_cap)).collect();
        let costs: Vec<_> =
            self.kinds.iter().map(|it| if it.counts_cost { self.scale.cost_unit } else { 1 }).collect();
        for (limit, calls) in caps.iter().enumerate() {
            let (Kind { is_rate, counts_cost }, cap) = (self.kinds[limit], calls * costs[limit]);
            let plain = Settings {
                max_concurrent: if is_rate { 0 } else { cap },
                max_rate: is_rate.then_some(Rate { calls: cap, window: secs(4) }),
                counts: if counts_cost { Counts::Cost } else { Counts::Calls },
                lease_ttl: MAX_TTL,
                grace: Duration::ZERO,
                ..Default::default()
            };
            self.set(limit, plain.into());
            (0..self.pods.len()).for_each(|pod| self.set_load(pod, limit, None));
        }
        let pods = self.staying_pods();
        self.expect("a return to one lease for each pod", secs(30), |world| {
            let state = world.committed_state();
            let settled = |(limit, name): (usize, &LimitName)| {
                let pods = world.pods_with_leases(limit);
                let leases = pods.iter().map(|pod| world.pods[*pod].bulkheads[limit].lease);
                let sound = |lease: &LeaseId| state.leases.get(*lease).is_some_and(|record| !record.evicted);
                let record = state.limits.live(name).unwrap();
                let whole = record.leases.len() == pods.len() && leases.filter(sound).count() == pods.len();
                let no_keys = || {
                    record
                        .leases
                        .iter()
                        .flat_map(|id| state.leases.get(*id).unwrap().ceilings.values())
                        .all(|ceiling| !ceiling.name.has_key())
                };
                whole && record.is_obeyed() && world.in_flight(limit) == 0 && no_keys()
            };
            world.limits.iter().enumerate().all(settled)
                && pods.iter().all(|pod| world.pods[*pod].waiters.is_empty())
                && world.pods.iter().all(|pod| !pod.leaving || !pod.is_alive())
        });
        self.run_for(secs(2));
        self.wait_out_windows();

        for cap in pods.iter().filter_map(|pod| self.pods[*pod].bulkheads[0].local_cap.as_ref()) {
            assert_eq!(
                (cap.semaphore.in_flight(), cap.semaphore.waiting().all()),
                (0, 0),
                "room under a local cap has leaked"
            );
        }
        let suits_all = |pod: &usize| self.kinds.iter().all(|kind| kind.suits(self.pods[*pod].capabilities));
        let able: Vec<_> = pods.into_iter().filter(suits_all).collect();
        let Some(pod) = self.random.choice(able) else { return };
        self.pods[pod].bulkheads[0].local_cap = None;
        for (limit, &cap) in caps.iter().enumerate() {
            self.pods[pod].bulkheads[limit].costs = Costs::between(costs[limit], costs[limit]);
            self.offer(pod, limit, cap + 1, secs(60), Wait::Queue { limit: usize::MAX, max_wait: secs(60) });
            self.expect("the use of every permit", secs(3), |world| {
                world.in_flight(limit) == cap * costs[limit]
            });
        }
        self.run_for(secs(1));
    }

    fn pods_with_leases(&self, limit: usize) -> Vec<usize> {
        self.staying_pods()
            .into_iter()
            .filter(|pod| self.kinds[limit].suits(self.pods[*pod].capabilities))
            .collect()
    }

    /// Every change to a rate must be enforced in the end, and the log must forget all that has cooled.
    fn wait_out_windows(&mut self) {
        if self.has_rates() {
            self.expect("the end of every change of window", secs(30), |world| {
                let mut limits = world.limits.iter().enumerate();
                limits.all(|(limit, name)| {
                    world.committed_state().limits.get(name).is_none_or(|it| {
                        let pods = world.pods_with_leases(limit).len();
                        !it.deleted && it.is_obeyed() && it.spent.is_empty() && it.leases.len() == pods
                    })
                })
            });
            self.run_for(MAX_COOLING + secs(1));
        }
    }

    fn fits(&self, Use { limit, name, permits, .. }: &Use) -> bool {
        let promise = &self.checker.limits[*limit];
        let Some(asked) = promise.asked() else { return false };
        let calls = |scope: &Scope<_>| promise.by_scope.get(scope).copied().unwrap_or(0);
        let others = asked.classes().iter().filter(|(class, _)| **class != *name.class);
        let reserved: u32 = others
            .map(|(class, it)| it.reserved.saturating_sub(calls(&Scope::Class(class.as_str().into()))))
            .sum();
        let has_room = |scope| calls(&scope) + permits <= promise.asked_bound(&scope);
        scopes_of(name).all(has_room)
            && promise.in_flight + reserved + permits <= promise.asked_bound(&Scope::All)
    }
}
