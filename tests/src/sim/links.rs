//! Works out which limits a call counts against, and checks that a link which is called enforced is kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{Capabilities, LeaseId, Moment, SlotName};

use super::{World, asked::Fields, windows::span};

/// What one call takes of one limit.
#[derive(Clone, Debug)]
pub struct Use {
    pub limit: usize,
    pub lease: LeaseId,
    pub name: SlotName,
    pub permits: u32,
}

/// One limit's links, by their places among the limits.
#[derive(Clone, Default)]
pub struct LinkPromise {
    /// Those that have been asked for and are not enforced yet, each with how long a call counts against it.
    pending: BTreeMap<usize, Duration>,
    enforced: BTreeSet<usize>,
    /// The calls that each has missed: when the last began, and under which lease.
    missed: BTreeMap<(usize, LeaseId), Moment>,
}

impl World {
    /// The first is of the limit that it was made on. The rest are the links that its pod has been told of.
    pub(super) fn uses_of(&self, pod: usize, limit: usize, name: &SlotName, cost: u32) -> Vec<Use> {
        let bulkheads = &self.pods[pod].bulkheads;
        let told = &bulkheads[limit].links;
        let has_class = |limit: &usize| {
            told.get(limit).is_some_and(|classes| classes.iter().any(|it| *it == *name.class))
        };
        let is_some_links_class = told.keys().any(has_class);
        // `hold` and outage caps let a call skip a link that has no lease.
        let is_unleased = |limit: usize| !bulkheads[limit].cover.is_valid(self.now);
        let may_skip = is_unleased(limit) && (self.pods[pod].outage_cap > 0 || bulkheads[limit].holds);
        let links = told.keys().copied().filter(|link| *link != limit && !(may_skip && is_unleased(*link)));
        let use_of = |its: usize| {
            let keeps_class = has_class(&its) || (its == limit && !is_some_links_class);
            let name = SlotName {
                class: if keeps_class { name.class.clone() } else { Arc::default() },
                ..name.clone()
            };
            let permits = if self.checker.limits[its].counts_cost { cost.max(1) } else { 1 };
            Use { limit: its, lease: bulkheads[its].lease, name, permits }
        };
        [limit].into_iter().chain(links).map(use_of).collect()
    }

    /// For a call that begins now.
    pub(super) fn check_links_are_taken(&mut self, pod: usize, limit: usize) {
        let bulkhead = &self.pods[pod].bulkheads[limit];
        if !self.is_bound_by_links(pod, bulkhead.lease) {
            return;
        }
        let promise = &mut self.checker.links[limit];
        for link in (0..self.limits.len()).filter(|link| !bulkhead.links.contains_key(link)) {
            assert!(
                !promise.enforced.contains(&link),
                "pod {pod} passes over link {link}, which is enforced"
            );
            promise.missed.insert((link, bulkhead.lease), self.now);
        }
    }

    /// After each entry. `is_enforced` is what the log says of the limit.
    pub(super) fn follow_links(&mut self, limit: usize, is_enforced: bool) {
        let settings_of = |limit: usize| self.checker.limits[limit].asked();
        let is_asked = |link: &usize| {
            settings_of(limit).is_some_and(|it| it.links().contains(self.limits[*link].as_str()))
        };
        let time_of = |link: usize| settings_of(link).filter(|it| it.is_rate()).map_or(Duration::ZERO, span);
        let asked: BTreeMap<_, _> =
            (0..self.limits.len()).filter(is_asked).map(|it| (it, time_of(it))).collect();
        let exists = settings_of(limit).is_some();
        let is_enforced = is_enforced && settings_of(limit).is_some_and(Fields::enforces);

        let promise = &mut self.checker.links[limit];
        promise.enforced.retain(|link| asked.contains_key(link));
        promise.pending.retain(|link, _| asked.contains_key(link));
        for (link, time) in asked.into_iter().filter(|(link, _)| !promise.enforced.contains(link)) {
            promise.pending.entry(link).or_insert(time);
        }
        // Another limit of its name answers only for its own calls.
        if !exists && self.checker.is_forgotten(&self.limits[limit]) {
            self.checker.links[limit].missed.clear();
        }
        if is_enforced {
            for (link, time) in std::mem::take(&mut self.checker.links[limit].pending) {
                self.check_nothing_is_missed(limit, link, time);
                self.checker.links[limit].enforced.insert(link);
                self.note("link enforced");
            }
        }
    }

    fn check_nothing_is_missed(&self, limit: usize, link: usize, time: Duration) {
        for ((_, lease), at) in self.checker.links[limit].missed.iter().filter(|((its, _), _)| *its == link) {
            assert!(
                self.now.since(*at) >= time || self.checker.is_forced_out(*lease),
                "link {link} is called enforced while a call that it missed is in its window"
            );
        }
        for (index, pod) in self.pods.iter().enumerate().filter(|_| time.is_zero()) {
            let running = pod.calls.values().filter(|call| call.at_vendor && call.limit == limit);
            // A call whose lease has ended is beyond the leader's knowledge.
            let is_leased = |lease| self.committed_state().leases.get(lease).is_some();
            let mut bound =
                running.filter(|it| is_leased(it.lease()) && self.is_bound_by_links(index, it.lease()));
            assert!(
                bound.all(|call| call.knows_links.contains(&link)),
                "link {link} is called enforced while a call of pod {index} runs without it"
            );
        }
    }

    /// Leaves out old agents, and pods that call with no lease.
    fn is_bound_by_links(&self, pod: usize, lease: LeaseId) -> bool {
        let is_able = self.pods[pod].capabilities.is_some_and(|it| it.includes(Capabilities::LINKS));
        let may_call_unleased = self.pods[pod].outage_cap > 0 || self.checker.is_holding(lease);
        let has_ended = self.committed_state().leases.get(lease).is_none();
        is_able && !self.checker.is_forced_out(lease) && !(may_call_unleased && has_ended)
    }
}
