//! What can be made to go wrong. Each fault says how long it lasts, and heals by itself.

use std::{collections::BTreeMap, time::Duration};

use fleetcap_control_plane::{
    consensus::{PeerInput, Store},
    replica::Replica,
};
use fleetcap_proto::Moment;

use super::{Event, NodeEvent, World, secs, trace};

#[derive(Default)]
pub struct Network {
    /// From one node to another.
    cuts: BTreeMap<(usize, usize), Moment>,
    /// Messages between peers are delayed, lost, duplicated and reordered until then.
    pub flaky_until: Moment,
}

impl Network {
    pub fn cut_until(&self, from: usize, to: usize) -> Moment {
        self.cuts.get(&(from, to)).copied().unwrap_or_default()
    }

    pub fn cut_either_way_until(&self, one: usize, other: usize) -> Moment {
        self.cut_until(one, other).max(self.cut_until(other, one))
    }
}

fn extend(until: &mut Moment, to: Moment) {
    *until = to.max(*until);
}

impl World {
    pub fn cut_one_way(&mut self, from: usize, to: usize, duration: Duration) {
        self.announce("one-way partition", format_args!("node {from} to {to}"), duration);
        if from != to {
            extend(self.network.cuts.entry((from, to)).or_default(), self.now + duration);
        }
    }

    /// Cuts a node off from its peers, but not from agents.
    pub fn isolate(&mut self, node: usize, duration: Duration) {
        self.announce("two-way partition", format_args!("node {node}"), duration);
        for link in
            (0..self.nodes.len()).filter(|peer| *peer != node).flat_map(|peer| [(node, peer), (peer, node)])
        {
            extend(self.network.cuts.entry(link).or_default(), self.now + duration);
        }
    }

    pub fn make_network_flaky(&mut self, duration: Duration) {
        self.announce("delay, loss, duplication and reordering", format_args!("peers"), duration);
        extend(&mut self.network.flaky_until, self.now + duration);
    }

    pub fn cut_pod_from(&mut self, pod: usize, nodes: impl IntoIterator<Item = usize>, duration: Duration) {
        self.announce("pod cut off", format_args!("pod {pod}"), duration);
        nodes
            .into_iter()
            .for_each(|node| extend(self.pods[pod].cuts.entry(node).or_default(), self.now + duration));
    }

    pub fn cut_pod(&mut self, pod: usize, duration: Duration) {
        self.cut_pod_from(pod, 0..self.nodes.len(), duration);
    }

    pub fn heal_pod(&mut self, pod: usize) {
        self.pods[pod].cuts.clear();
    }

    /// Holds up what is sent toward the leader, toward the agent, or both.
    pub fn stall_stream(&mut self, pod: usize, directions: [bool; 2], duration: Duration) {
        let fault = if duration == Duration::MAX { "half-open stream" } else { "stalled stream" };
        self.announce(fault, format_args!("pod {pod} {directions:?}"), duration);
        if let Some(stream) = self.pods[pod].stream.and_then(|id| self.streams.get_mut(&id)) {
            let stalled = stream.stalled_until.iter_mut().zip(directions).filter(|(_, stalled)| *stalled);
            stalled.for_each(|(until, _)| extend(until, self.now + duration));
        }
    }

    /// Both ends hear of it, and the agent never gets what was on its way.
    pub fn reset_stream(&mut self, pod: usize) {
        self.announce("stream reset", format_args!("pod {pod}"), Duration::ZERO);
        if self.pods[pod].stream.is_some() && self.now >= self.pods[pod].frozen_until {
            self.deliver_to_pod(pod, None);
        }
    }

    /// The process dies and its machine lives, so its followers see their connections reset.
    pub fn kill_node(&mut self, index: usize, downtime: Duration) {
        self.crash(index, downtime);
        (0..self.nodes.len()).for_each(|peer| self.reset_connection(peer, index));
    }

    /// `node` cannot connect to `peer` again in time, although that may be alive.
    pub fn reset_connection(&mut self, node: usize, peer: usize) {
        if self.now >= self.network.cut_either_way_until(node, peer) {
            self.announce("peer connection reset", format_args!("node {node} to {peer}"), Duration::ZERO);
            let delay = self.one_way() * 3;
            self.after(delay, Event::Node(node, NodeEvent::Peer(PeerInput::Gone(peer as u64 + 1))));
        }
    }

    /// As with SIGTERM: it hands over, and ends once it knows its successor.
    pub fn stop_node(&mut self, index: usize, downtime: Duration) {
        self.hand_over(index);
        self.run_until(secs(2), |world| world.nodes[index].known_leader(index).is_some_and(|it| it != index));
        self.kill_node(index, downtime);
    }

    /// Its peers hear nothing of it.
    pub fn crash(&mut self, index: usize, downtime: Duration) {
        let node = &mut self.nodes[index];
        if node.replica.take().is_none() {
            return;
        }
        node.life += 1;
        node.frozen_until = node.frozen_until.min(self.now + downtime);
        // A clock that was left behind by a suspend is replaced with the process.
        node.clock = super::clock::DriftingClock::new(&mut self.random);
        match node.unsynced.take() {
            Some(batch) if self.random.bool() => node.disk.write(&batch).unwrap(),
            Some(_) => self.note("unsynced write lost"),
            None => {}
        }
        self.announce("node crash", format_args!("node {index}"), downtime);
        for id in self.streams_where(|stream| stream.dialled == index || stream.leader == Some(index)) {
            self.close_both_ends(id);
        }
        self.after(downtime, Event::Restart(index));
    }

    pub fn stall_disk(&mut self, node: usize, duration: Duration) {
        self.announce("disk stall", format_args!("node {node}"), duration);
        extend(&mut self.nodes[node].disk_stalled_until, self.now + duration);
    }

    pub fn slow_disk(&mut self, node: usize, by: Duration, duration: Duration) {
        self.announce("slow disk", format_args!("node {node}, by {by:?}"), duration);
        self.nodes[node].disk_slowed = (by, self.now + duration);
    }

    pub fn freeze_node(&mut self, node: usize, duration: Duration) {
        self.announce("node frozen", format_args!("node {node}"), duration);
        extend(&mut self.nodes[node].frozen_until, self.now + duration);
    }

    /// A node's clock stands still meanwhile.
    pub fn suspend_node(&mut self, index: usize, duration: Duration) {
        if self.now >= self.nodes[index].frozen_until && self.nodes[index].replica.is_some() {
            self.announce("node suspended", format_args!("node {index}"), duration);
            self.nodes[index].frozen_until = self.now + duration;
            self.nodes[index].clock.skip(duration);
        }
    }

    pub fn freeze_pod(&mut self, pod: usize, duration: Duration) {
        self.announce("pod frozen", format_args!("pod {pod}"), duration);
        self.stop_pod_for(pod, duration);
    }

    /// A pod's clock counts the time, but its timers do not, so its link wakes late.
    pub fn suspend_pod(&mut self, pod: usize, duration: Duration) {
        self.announce("pod suspended", format_args!("pod {pod}"), duration);
        self.stop_pod_for(pod, duration);
        let wake_at = std::mem::replace(&mut self.pods[pod].wake_at, Moment::NEVER);
        self.wake_pod_by(pod, wake_at.min(self.now + secs(2)) + duration);
    }

    pub fn hand_over(&mut self, node: usize) {
        if self.now >= self.nodes[node].frozen_until {
            self.announce("leadership handed over", format_args!("node {node}"), Duration::ZERO);
            self.drive_node(node, Replica::hand_over);
        }
    }

    fn stop_pod_for(&mut self, pod: usize, duration: Duration) {
        extend(&mut self.pods[pod].frozen_until, self.now + duration);
        self.pods[pod].calls.values_mut().for_each(|call| call.frozen = true);
    }

    fn announce(&mut self, fault: &'static str, whom: std::fmt::Arguments, duration: Duration) {
        trace!(self, "FAULT {fault}: {whom}, for {duration:.3?}");
        self.note(fault);
    }
}
