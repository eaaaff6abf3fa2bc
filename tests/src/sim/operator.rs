//! Changes and reads limits, and checks that nothing acknowledged is lost or read stale.

use std::collections::BTreeMap;

use fleetcap_control_plane::{
    fault::Fault,
    replica::{Query, Reply, Request, RequestId},
};
use fleetcap_proto::internal::{Change, SetLimit};

use super::{World, millis, secs, trace};

#[derive(Default)]
pub struct Operator {
    /// Each read's limit, and the latest version that had been acknowledged when it was sent.
    reads: BTreeMap<RequestId, (usize, u64)>,
    /// By limit.
    acknowledged: BTreeMap<String, u64>,
    last_success: Option<RequestId>,
}

impl World {
    /// Sends a change to a node, and does not wait.
    pub fn send_change(&mut self, node: usize, change: Change) -> RequestId {
        let id = RequestId(self.new_id());
        trace!(self, "operator -> node {node}: {change:?}");
        self.send_request(node, id, Request::Change(change));
        id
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

    pub fn set(&mut self, limit: usize, settings: SetLimit) {
        self.change(&Change::SetLimit(SetLimit { name: self.limits[limit].to_string(), ..settings }));
    }

    pub fn set_cap(&mut self, limit: usize, cap: u32) {
        self.set(limit, SetLimit { max_concurrent: Some(cap), ..Default::default() });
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
                assert!(reply.limits[0].version >= acknowledged, "node {node} gave a stale read");
                self.note("read checked");
            }
            (Some((limit, acknowledged)), Err(Fault::UnknownLimit(_))) => {
                assert!(self.checker.limits[limit].absent_at >= acknowledged, "node {node} lost a limit");
            }
            (None, Ok(reply)) => {
                self.operator.last_success = Some(id);
                for limit in reply.limits {
                    self.check_durable(limit.version);
                    let latest = self.operator.acknowledged.entry(limit.name).or_default();
                    *latest = limit.version.max(*latest);
                }
            }
            (_, Err(_)) => {}
        }
    }

    /// Then it would survive a power cut on every node.
    fn check_durable(&self, index: u64) {
        let copies = self.nodes.iter().filter(|node| {
            node.disk.entry(index) == Some(self.checker.committed(index))
                || node.disk.0.snapshot.get_metadata().index >= index
        });
        assert!(
            copies.count() > self.nodes.len() / 2,
            "entry {index} was acknowledged before it was on most disks"
        );
    }

    fn send_request(&mut self, node: usize, id: RequestId, request: Request) {
        if self.now >= self.nodes[node].frozen_until {
            self.drive_node(node, |replica, _| replica.handle_request(id, request));
        }
    }
}
