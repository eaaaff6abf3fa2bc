//! What must hold after every event: the promise, and that replicas agree.

use std::{cmp::Ordering, collections::BTreeSet, sync::Arc};

use fleetcap_control_plane::{
    consensus::command_in,
    state::{Applied, State},
};
use fleetcap_proto::{
    LeaseId,
    internal::{Change, Cluster},
    v1::LeaseTerms,
};
use raft::prelude::Entry;

use super::{
    Part, World,
    promise::{Promise, parts_of},
    trace,
};

pub struct Checker {
    pub limits: Vec<Promise>,
    /// The latest term in which any node has served as leader.
    pub latest_term: u64,
    /// The committed log, from index 1, each entry with a digest of the state after it.
    log: Vec<(Entry, u32)>,
    state: State,
    /// The last change of members: its index, and how many voters there were before it.
    pub members_changed: (u64, usize),
    /// Leases whose agents were last told `hold`, or `observe`.
    holding: BTreeSet<LeaseId>,
    forced_out: BTreeSet<LeaseId>,
}

impl Checker {
    pub fn new(limits: usize, cluster: &Cluster) -> Self {
        let (state, (log, holding, forced_out)) =
            (State::default().or_founded_by(cluster), Default::default());
        let (limits, members_changed) = (vec![Promise::default(); limits], (0, cluster.founders.len()));
        Self { limits, latest_term: 0, log, state, members_changed, holding, forced_out }
    }

    /// A new cluster goes on from the last entry, with this state. The promise still covers the old one's calls.
    pub fn follow_restore(&mut self, state: State) {
        let index = self.log.len();
        self.log[index - 1].1 = digest(&state, index as u64);
        (self.state, self.latest_term, self.members_changed) = (state, 0, (index as u64, 1));
    }

    pub fn note_terms(&mut self, told: &[LeaseTerms]) {
        for terms in told {
            let lease = LeaseId(terms.lease_id);
            if terms.hold || terms.observe {
                self.holding.insert(lease)
            } else {
                self.holding.remove(&lease)
            };
        }
    }

    pub fn committed(&self, index: u64) -> &Entry {
        &self.log[index as usize - 1].0
    }
}

/// A large state is compared in full only now and then, or a run with many keys would take quadratic time.
fn digest(state: &State, index: u64) -> u32 {
    match state.record_count() {
        records if records > 1_000 && !index.is_multiple_of(10_000) => records as u32,
        _ => crc32fast::hash(&state.encode()),
    }
}

impl World {
    /// The state that the committed log gives.
    pub fn committed_state(&self) -> &State {
        &self.checker.state
    }

    pub fn committed_index(&self) -> u64 {
        self.checker.log.len() as u64
    }

    /// A sum can pass its cap only when a call begins or the cap falls. One that is over it is watched until it is not.
    pub(super) fn check_promise(&mut self) {
        for limit in 0..self.limits.len() {
            let mut parts = std::mem::take(&mut self.checker.limits[limit].unchecked);
            let promise = &self.checker.limits[limit];
            parts.retain(|part| promise.by_part.get(part).is_some_and(|calls| *calls > promise.bound(part)));
            parts.sort();
            parts.dedup();
            for part in &parts {
                let (covered, bound) = (self.calls_under_the_promise(limit, part), promise.bound(part));
                assert!(
                    covered <= bound,
                    "the vendor sees {covered} calls of {part:?} under a cap of {bound}"
                );
            }
            self.checker.limits[limit].unchecked = parts;
        }
    }

    /// Leaves out only what the guarantee says that it does not cover.
    fn calls_under_the_promise(&self, limit: usize, part: &Part<Arc<str>>) -> u32 {
        let checker = &self.checker;
        let calls = self.pods.iter().flat_map(|pod| pod.calls.values().map(move |call| (pod, call)));
        let calls = calls.filter(|(_, call)| parts_of(call.pool.name()).any(|its| its == *part));
        let covered =
            calls.filter(|(_, call)| call.limit == limit && call.at_vendor).filter(|(pod, call)| {
                let held_past_expiry =
                    checker.holding.contains(&call.lease) && checker.state.lease(call.lease).is_none();
                let frozen_past_grace =
                    call.frozen && call.pool.is_lost(&call.ticket, &pod.clock.read(self.now));
                !held_past_expiry && !frozen_past_grace && !checker.forced_out.contains(&call.lease)
            });
        covered.count() as u32
    }

    pub(super) fn check_node(&mut self, index: usize) {
        let node = &self.nodes[index];
        let Some(applied) = node.replica.as_ref().map(|replica| replica.applied_index()) else { return };
        if let Some(term) = node.leading_term().filter(|term| *term > self.checker.latest_term) {
            self.checker.latest_term = term;
            trace!(self, "node {index} leads term {term}");
            self.note("election");
        }
        while self.committed_index() < applied {
            let entry = self.nodes[index]
                .disk
                .entry(self.committed_index() + 1)
                .expect("applied entries are on disk");
            self.commit(entry.clone());
        }

        let node = &mut self.nodes[index];
        let checked = std::mem::replace(&mut node.checked_index, applied);
        for entry in (checked + 1..=applied).filter_map(|index| node.disk.entry(index)) {
            assert_eq!(entry, self.checker.committed(entry.index), "node {index} applied another entry");
        }
        if applied != checked && applied > 0 {
            let state = digest(node.replica.as_ref().unwrap().state(), applied);
            assert_eq!(
                state,
                self.checker.log[applied as usize - 1].1,
                "node {index} has another state at {applied}"
            );
        }
    }

    fn commit(&mut self, entry: Entry) {
        let command = command_in(&entry).unwrap();
        trace!(self, "committed {} in term {}: {:?}", entry.index, entry.term, command.change);
        let (checker, is_revert) =
            (&mut self.checker, matches!(command.change, Some(Change::RevertLimit(_))));
        let voters = checker.state.voters().count();
        let outcome = checker.state.apply(entry.index, entry.term, command);
        if outcome == Ok(Applied::MemberChanged) {
            checker.members_changed = (entry.index, voters);
        }
        for (name, promise) in self.limits.iter().zip(&mut checker.limits) {
            promise.follow(checker.state.limit(name.as_str()));
            if checker.state.live_limit(name).is_err() {
                promise.absent_at = entry.index;
            }
        }
        let state = digest(&checker.state, entry.index);
        checker.log.push((entry, state));

        match outcome {
            Ok(Applied::MemberChanged) => match checker.state.voters().count().cmp(&voters) {
                Ordering::Greater => self.note("learner promoted"),
                Ordering::Less => self.note("voter removed"),
                Ordering::Equal => {}
            },
            Ok(Applied::RestoreWaitEnded) => self.note("restore waited out"),
            Ok(Applied::LimitsApplied(_)) => self.note("file applied"),
            Ok(Applied::LimitSet(_)) if is_revert => self.note("temporary change reverted"),
            Ok(Applied::LeaseEnded { lease, forced: true }) => drop(checker.forced_out.insert(lease)),
            Ok(Applied::Enforced(name)) => {
                let limit = checker.state.limit(name.as_str()).unwrap();
                let still_holding = limit.leases.iter().any(|lease| checker.holding.contains(lease));
                assert!(
                    limit.record.hold || limit.record.observe || !still_holding,
                    "`stop` is reported enforced while a pod would hold"
                );
                self.note("lowering enforced");
            }
            _ => {}
        }
    }
}
