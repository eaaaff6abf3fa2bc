//! Changes and reads limits, and checks that nothing acknowledged is lost or read stale.

use std::collections::BTreeMap;

use fleetcap_control_plane::{
    fault::Fault,
    replica::{Goal, Query, Reply, Request, RequestId},
    state::{Author, Change, Patch, SetLimit},
};
use fleetcap_proto::{
    Capabilities, LeaseId,
    v1::{Lease, Limit},
};

use super::{World, millis, secs, trace};

#[derive(Default)]
pub struct Operator {
    /// Each read's limit, and the latest version that had been acknowledged when it was sent.
    reads: BTreeMap<RequestId, (usize, u64)>,
    /// By limit.
    acknowledged: BTreeMap<String, u64>,
    last_success: Option<RequestId>,
    last_failure: Option<(RequestId, Fault)>,
    /// Nodes to switch off once their removal is acknowledged.
    pub removals: BTreeMap<RequestId, usize>,
    /// Nodes that were switched off for being no members.
    pub given_up: Vec<usize>,
}

impl World {
    /// Sends a change to a node, and does not wait.
    pub fn send_change(&mut self, node: usize, change: Change) -> RequestId {
        let id = RequestId(self.new_id());
        trace!(self, "operator -> node {node}: {change:?}");
        self.send_request(
            node,
            id,
            Request::Change(change, Author { caller: "operator".into(), unix_ms: self.unix_ms() }),
        );
        id
    }

    pub fn send_goal(&mut self, node: usize, goal: Goal) -> RequestId {
        let id = RequestId(self.new_id());
        trace!(self, "operator -> node {node}: {goal:?}");
        self.send_request(node, id, Request::Members(goal));
        id
    }

    /// Asks a node to end a limit's pauses, and does not wait.
    pub fn send_resume(&mut self, node: usize, limit: usize) {
        let (id, name) = (RequestId(self.new_id()), self.limits[limit].clone());
        trace!(self, "operator -> node {node}: resume {name}");
        self.send_request(node, id, Request::Resume(name));
    }

    /// Asks each new leader in turn, as a node does, until one has an answer.
    pub fn pursue(&mut self, goal: &Goal) -> Result<(), Fault> {
        for _ in 0..50 {
            self.expect("an election", secs(60), |world| world.leader().is_some());
            let id = self.send_goal(self.leader().unwrap(), goal.clone());
            let failure =
                |world: &Self| world.operator.last_failure.clone().filter(|(failed, _)| *failed == id);
            self.run_until(secs(5), |world| {
                world.operator.last_success == Some(id) || failure(world).is_some()
            });
            match failure(self) {
                None if self.operator.last_success == Some(id) => return Ok(()),
                None | Some((_, Fault::NotLeader | Fault::OutcomeUnknown)) => self.run_for(millis(100)),
                Some((_, fault)) => return Err(fault),
            }
        }
        panic!("{goal:?} was never answered");
    }

    pub(super) fn unix_ms(&self) -> u64 {
        (self.now.0 / 1_000_000).saturating_add_signed(self.wall_clock_error_ms)
    }

    /// Sends a change to the leader once, and gives why it was refused.
    pub fn refusal_of(&mut self, change: Change) -> Option<Fault> {
        let id = self.send_change(self.leader().unwrap(), change);
        self.run_for(secs(1));
        self.operator.last_failure.take().filter(|(failed, _)| *failed == id).map(|(_, fault)| fault)
    }

    /// Repeats a change until it is acknowledged.
    pub fn change(&mut self, change: &Change) {
        for _ in 0..20 {
            self.expect("an election", secs(60), |world| world.leader().is_some());
            let id = self.send_change(self.leader().unwrap(), change.clone());
            if self.run_until(millis(500), |world| world.operator.last_success == Some(id)).is_some() {
                return;
            }
        }
        panic!("{change:?} was never acknowledged");
    }

    pub fn set(&mut self, limit: usize, patch: Patch) {
        self.change(&Change::SetLimit(SetLimit::new(self.limits[limit].clone(), patch)));
    }

    pub fn set_cap(&mut self, limit: usize, cap: u32) {
        self.set(limit, Patch { max_concurrent: Some(cap), ..Default::default() });
    }

    pub(super) fn send_read(&mut self, node: usize, limit: usize) {
        let (id, name) = (RequestId(self.new_id()), self.limits[limit].clone());
        let acknowledged = self.operator.acknowledged.get(name.as_str()).copied().unwrap_or(0);
        self.operator.reads.insert(id, (limit, acknowledged));
        self.send_request(node, id, Request::Query(Query::Limit(name)));
    }

    pub(super) fn handle_reply(&mut self, node: usize, id: RequestId, reply: Result<Reply, Fault>) {
        match (self.operator.reads.remove(&id), reply) {
            (Some((_, acknowledged)), Ok(reply)) => {
                let Reply::Limit(limit) = reply else { panic!("a read got {reply:?}") };
                assert!(limit.version >= acknowledged, "node {node} gave a stale read");
                self.check_outdated_pods(&limit);
                self.note("read checked");
            }
            (Some((limit, acknowledged)), Err(Fault::UnknownLimit(_))) => {
                assert!(self.checker.limits[limit].absent_at >= acknowledged, "node {node} lost a limit");
            }
            (None, Ok(reply)) => {
                self.operator.last_success = Some(id);
                if let Some(removed) = self.operator.removals.remove(&id) {
                    self.retire(removed);
                }
                if let Reply::Limit(limit) = reply {
                    self.check_durable(limit.version);
                    let latest = self.operator.acknowledged.entry(limit.name).or_default();
                    *latest = limit.version.max(*latest);
                }
            }
            (_, Err(fault)) => self.operator.last_failure = Some((id, fault)),
        }
    }

    /// A pod that is attached has stated what it can obey. The record of one that is not may say too.
    fn check_outdated_pods(&mut self, limit: &Limit) {
        for lease in &limit.leases {
            let stated = self.pods[lease.pod.parse::<usize>().unwrap()].capabilities.map_or(3, |it| it.0);
            let lacks = (limit.on_outage == "hold" && stated & 1 == 0)
                || (limit.mode == "observe" && stated & 2 == 0)
                || (limit.on_pushback != "ignore" && stated & 4 == 0)
                || (!limit.also.is_empty() && stated & 32 == 0);
            let is_named = limit.outdated_pods.contains(&lease.pod);
            // A pod that restarted has two leases under one name.
            let mut namesakes = limit.leases.iter().filter(|other| other.pod == lease.pod);
            let is_unknown = (limit.on_pushback != "ignore" || !limit.also.is_empty())
                && namesakes.any(|it| self.is_unheard(it));
            assert!(lacks || is_unknown || !is_named, "pod {} is wrongly called outdated", lease.pod);
            if lacks && lease.state == "active" {
                assert!(!limit.enforced() && (is_named || limit.outdated_pods.len() == 10), "{limit:?}");
                self.note("outdated pod named");
            }
        }
    }

    /// A lease from before the cluster's version rose has no record of capabilities until its pod is heard.
    fn is_unheard(&self, lease: &Lease) -> bool {
        let recorded = self.committed_state().leases.get(LeaseId(lease.id)).map(|it| it.capabilities);
        lease.state != "active" && recorded == Some(Capabilities::UNSTATED)
    }

    /// Then it would survive a power cut on every node.
    fn check_durable(&self, index: u64) {
        let copies = self.nodes.iter().filter(|node| {
            node.disk.entry(index) == Some(self.checker.committed(index))
                || node.disk.0.snapshot.get_metadata().index >= index
        });
        let voters = self.committed_state().members.voters().count().min(self.checker.members_changed.1);
        assert!(copies.count() > voters / 2, "entry {index} was acknowledged before it was on most disks");
    }

    fn send_request(&mut self, node: usize, id: RequestId, request: Request) {
        if self.now >= self.nodes[node].frozen_until {
            self.drive_node(node, |replica, now| replica.handle_request(now, id, request));
        }
    }
}
