//! What must hold after every event: the promise, and that replicas agree.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_control_plane::{
    consensus::command_in,
    state::{Applied, Change, State},
};
use fleetcap_proto::{
    LeaseId, LimitName, Moment, Version,
    internal::Cluster,
    v1::LeaseTerms,
    words::{Mode, OnOutage},
};
use raft::prelude::{Entry, EntryType};

use super::{
    Pod, Scope, World,
    asked::{Asked, Fields},
    links::{LinkPromise, Use},
    millis,
    pod::CANCEL_LINGER,
    promise::Promise,
    trace,
    windows::{Start, Windows},
    workload::Call,
};

const MAX_RECORDS_TO_KEEP: usize = 1_000;
const LARGE_STATE_INTERVAL: Duration = millis(250);

pub struct Checker {
    pub limits: Vec<Promise>,
    pub windows: Vec<Windows>,
    pub links: Vec<LinkPromise>,
    /// The latest term in which any node has served as leader.
    pub latest_term: u64,
    /// The committed log, from index 1, each entry with the state after it if that is small.
    log: Vec<(Entry, Option<State>)>,
    asked: Asked,
    /// Only for comparing replicas, and for tests to read. No bound comes from it.
    state: State,
    /// The last change of members: its index, and how many voters there were before it.
    pub members_changed: (u64, usize),
    /// Leases whose agents were last told `hold`, or `observe`.
    holding: BTreeSet<LeaseId>,
    /// When the others that once were told so heard otherwise.
    held_until: BTreeMap<LeaseId, Moment>,
    forced_out: BTreeSet<LeaseId>,
}

impl Checker {
    pub fn new(limits: usize, cluster: &Cluster) -> Self {
        let (state, (log, holding, held_until, forced_out)) =
            (State::default().or_founded_by(cluster), Default::default());
        let (windows, links) = (vec![Windows::default(); limits], vec![LinkPromise::default(); limits]);
        let (limits, members_changed) = (vec![Promise::default(); limits], (0, cluster.founders.len()));
        Self {
            limits,
            windows,
            links,
            latest_term: 0,
            log,
            asked: Asked::default(),
            state,
            members_changed,
            holding,
            held_until,
            forced_out,
        }
    }

    /// A new cluster goes on from the last entry, with this state. The promise still covers the old one's calls.
    pub fn follow_restore(&mut self, state: State) {
        let index = self.log.len();
        self.log[index - 1].1 = copy_if_small(&state);
        self.asked.follow_restore(state.version > Version::FIRST);
        (self.state, self.latest_term, self.members_changed) = (state, 0, (index as u64, 1));
    }

    pub fn note_terms(&mut self, now: Moment, told: &[LeaseTerms]) {
        for terms in told {
            let lease = LeaseId(terms.lease_id);
            if terms.hold || terms.observe {
                self.holding.insert(lease);
            } else if self.holding.remove(&lease) {
                self.held_until.insert(lease, now);
            }
        }
    }

    /// Whether `hold` or `observe` lets a call outlast its lease. A pod that hears otherwise too late cancels the
    /// call, which takes a moment to reach the vendor.
    fn is_held(&self, call: &Call, lease: LeaseId, now: Moment) -> bool {
        let is_being_cancelled = |heard: &Moment| call.began <= *heard && now < *heard + CANCEL_LINGER;
        self.is_holding(lease) || self.held_until.get(&lease).is_some_and(is_being_cancelled)
    }

    pub fn is_holding(&self, lease: LeaseId) -> bool {
        self.holding.contains(&lease)
    }

    pub fn is_forced_out(&self, lease: LeaseId) -> bool {
        self.forced_out.contains(&lease)
    }

    /// Not even a tombstone is left.
    pub fn is_forgotten(&self, limit: &LimitName) -> bool {
        self.state.limits.get(limit).is_none()
    }

    /// A pod that has never had a lease cannot know that the limit is a rate, and runs calls on its outage cap.
    fn counts_toward_rate(&self, lease: LeaseId) -> bool {
        let observes_past_expiry = self.holding.contains(&lease) && self.state.leases.get(lease).is_none();
        lease != LeaseId(0) && !observes_past_expiry && !self.forced_out.contains(&lease)
    }

    fn check_windows(&self, now: Moment, limit: usize, scopes: &[Scope<Arc<str>>]) {
        for scope in scopes {
            if let Some((calls, cap)) =
                self.windows[limit].excess(now, scope, |it| self.counts_toward_rate(it))
            {
                panic!("the vendor sees {calls} calls of {scope:?} in a window, under a rate of {cap}");
            }
        }
    }

    pub fn committed(&self, index: u64) -> &Entry {
        &self.log[index as usize - 1].0
    }
}

/// Comparing a large state at every entry would take quadratic time.
fn copy_if_small(state: &State) -> Option<State> {
    (state.record_count() <= MAX_RECORDS_TO_KEEP).then(|| state.clone())
}

impl World {
    /// The state that the committed log gives.
    pub fn committed_state(&self) -> &State {
        &self.checker.state
    }

    pub fn committed_index(&self) -> u64 {
        self.checker.log.len() as u64
    }

    /// A sum can pass its cap only when a call begins, the cap falls, or a call's excuse ends.
    pub(super) fn check_promise(&mut self) {
        for limit in 0..self.limits.len() {
            let mut scopes = std::mem::take(&mut self.checker.limits[limit].unchecked);
            if self.checker.windows[limit].is_rate {
                continue;
            }
            let promise = &self.checker.limits[limit];
            scopes.retain(|scope| {
                promise.by_scope.get(scope).is_some_and(|calls| *calls > promise.bound(scope))
            });
            scopes.sort();
            scopes.dedup();
            scopes.retain(|scope| {
                let ((covered, may_rise), bound) =
                    (self.calls_under_the_promise(limit, scope), promise.bound(scope));
                assert!(
                    covered <= bound.into(),
                    "the vendor sees {covered} calls of {scope:?} under a cap of {bound}"
                );
                may_rise
            });
            self.checker.limits[limit].unchecked = scopes;
        }
    }

    /// A rate can be broken only as a call begins, or as a change is called enforced.
    pub(super) fn check_start(&mut self, call: u64, Use { limit, lease, name, permits }: Use) {
        self.checker.limits[limit].note_start(&name, permits);
        if self.checker.windows[limit].is_rate && self.checker.counts_toward_rate(lease) {
            let scopes =
                self.checker.windows[limit].note_start(Start { at: self.now, name, lease, call, permits });
            self.checker.check_windows(self.now, limit, &scopes);
        }
    }

    /// Leaves out only what the guarantee says that it does not cover. Also says whether any call's excuse could end.
    fn calls_under_the_promise(&self, limit: usize, scope: &Scope<Arc<str>>) -> (u64, bool) {
        let (checker, mut may_rise) = (&self.checker, false);
        let of_pod = |pod: &Pod| {
            let calls = pod.calls.values().filter(|call| call.at_vendor);
            let uses = calls.flat_map(|call| call.uses.iter().map(move |its| (call, its)));
            let uses = uses.filter(|(_, its)| its.limit == limit && scope.includes(&its.name));
            let (mut strict, mut in_outage) = (Vec::new(), Vec::new());
            for (call, &Use { lease, permits, .. }) in uses {
                let has_ended = checker.state.leases.get(lease).is_none();
                let held_past_expiry = has_ended && checker.is_held(call, lease, self.now);
                let is_overdue = || match pod.outage_cap {
                    0 => call.is_lost(pod.clock.read(self.now)),
                    _ => has_ended,
                };
                match () {
                    () if checker.is_forced_out(lease) => {}
                    () if held_past_expiry || call.frozen && is_overdue() => may_rise = true,
                    () if pod.bulkheads[limit].cover.spans(call.began, self.now) => strict.push(permits),
                    () => in_outage.push(permits),
                }
            }
            // An outage cap is of calls, whatever they cost.
            in_outage.sort_unstable();
            strict
                .into_iter()
                .chain(in_outage.into_iter().rev().skip(pod.outage_cap as usize))
                .map(u64::from)
                .sum::<u64>()
        };
        (self.pods.iter().filter(|pod| !pod.calls.is_empty()).map(of_pod).sum(), may_rise)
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
        let state = node.replica.as_ref().unwrap().state();
        match self.checker.log.get((applied as usize).wrapping_sub(1)) {
            Some((_, Some(expected))) if applied != checked => {
                assert!(state == expected, "node {index} has another state at {applied}");
            }
            // A large one is compared whole, a few times a second, whenever the node has caught up.
            Some((_, None)) if applied == self.checker.log.len() as u64 => {
                let (compared_index, compared_at) = node.compared;
                if compared_index != applied && self.now >= compared_at + LARGE_STATE_INTERVAL {
                    assert!(*state == self.checker.state, "node {index} has another state at {applied}");
                    node.compared = (applied, self.now);
                    self.note("large state compared");
                }
            }
            _ => {}
        }
    }

    fn commit(&mut self, entry: Entry) {
        let command = command_in(&entry).unwrap();
        trace!(self, "committed {} in term {}: {:?}", entry.index, entry.term, command.change);
        let (checker, is_revert) =
            (&mut self.checker, matches!(command.change, Some(Change::RevertLimit { .. })));
        let voters = checker.state.members.voters().count();
        let outcome = checker.state.apply(entry.index, entry.term, command);
        if outcome == Ok(Applied::MemberChanged) {
            checker.members_changed = (entry.index, voters);
        }
        let bytes = if entry.entry_type == EntryType::EntryNormal { &entry.data } else { &entry.context };
        checker.asked.follow(entry.index, entry.term, bytes);
        if let Ok(Applied::LeaseEnded { lease, forced: true }) = outcome {
            checker.forced_out.insert(lease);
        }
        for (limit, name) in self.limits.iter().enumerate() {
            let (promise, windows) = (&mut checker.limits[limit], &mut checker.windows[limit]);
            let (asked, kept) = (checker.asked.settings(name.as_str()), checker.state.limits.live(name).ok());
            assert_eq!(
                kept.map(|limit| Fields::of(limit.into())).as_ref(),
                asked,
                "{name} is not as it was asked"
            );
            promise.follow(asked, checker.asked.is_binding(name.as_str()));
            let is_enforced = kept.is_some_and(|limit| limit.is_obeyed());
            let scopes = asked.map(|asked| windows.follow(self.now, asked, is_enforced)).unwrap_or_default();
            assert!(
                !is_enforced || windows.is_rate || promise.is_as_asked(),
                "{name} is called enforced too soon"
            );
            if asked.is_none() {
                promise.absent_at = entry.index;
            }
            if checker.state.limits.get(name).is_none() {
                windows.note_gone(self.now);
            }
            checker.check_windows(self.now, limit, &scopes);
        }
        let state = copy_if_small(&checker.state);
        checker.log.push((entry, state));
        for limit in 0..self.limits.len() {
            self.follow_links(
                limit,
                self.checker.state.limits.live(&self.limits[limit]).is_ok_and(|it| it.is_obeyed()),
            );
        }

        let checker = &self.checker;
        match outcome {
            Ok(Applied::MemberChanged) => match checker.state.members.voters().count().cmp(&voters) {
                Ordering::Greater => self.note("learner promoted"),
                Ordering::Less => self.note("voter removed"),
                Ordering::Equal => {}
            },
            Ok(Applied::VersionRaised) => self.note("cluster version raised"),
            Ok(Applied::LeaseShortened(_)) => self.note("wait for a lease shortened"),
            Ok(Applied::RestoreWaitEnded) => self.note("restore waited out"),
            Ok(Applied::LimitsApplied(_)) => self.note("file applied"),
            Ok(Applied::LimitSet(_)) if is_revert => self.note("temporary change reverted"),
            Ok(Applied::LeaseClosed { .. }) => self.note("lease closed with spent permits"),
            Ok(Applied::SpentForgotten(_)) => self.note("spent permits forgotten"),
            Ok(Applied::Enforced(name)) => {
                let limit = checker.state.limits.get(&name).unwrap();
                let still_holding = limit.leases.iter().any(|lease| checker.holding.contains(lease));
                assert!(
                    limit.settings().on_outage == OnOutage::Hold
                        || limit.settings().mode == Mode::Observe
                        || !still_holding,
                    "`stop` is reported enforced while a pod would hold"
                );
                self.note("lowering enforced");
            }
            _ => {}
        }
    }
}
