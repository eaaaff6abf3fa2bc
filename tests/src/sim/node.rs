//! Runs a replica, as the real runtime does.

use std::time::Duration;

use fleetcap_control_plane::{
    consensus::{Batch, PeerInput, Store},
    leader::{Counters, StreamOutput},
    replica::{Config, KnownLeader, Output, Replica},
};
use fleetcap_proto::{
    Moment, Version,
    v1::{self, ToAgent},
};
use raft::prelude::{Message, MessageType};

use super::{Event, NodeEvent, World, clock::DriftingClock, disk::SimulatedDisk, millis, trace};

pub struct Node {
    pub name: String,
    /// It has been switched off for good, or has lost its disk.
    pub retired: bool,
    /// `None` while it is down.
    pub replica: Option<Replica>,
    pub disk: SimulatedDisk,
    /// What its binary supports. Change it only through [`World::install`].
    pub newest_version: Version,
    /// What its disk may hold.
    pub(super) format: Version,
    pub(super) clock: DriftingClock,
    pub(super) frozen_until: Moment,
    pub(super) disk_stalled_until: Moment,
    /// What each write takes beyond the usual, and until when.
    pub(super) disk_slowed: (Duration, Moment),
    pub(super) unsynced: Option<Batch>,
    /// Tells this process from the ones that ran on the node before.
    pub(super) life: u64,
    pub(super) checked_index: u64,
    /// Where and when its state was last compared whole.
    pub(super) compared: (u64, Moment),
    wake_at: Moment,
    known_leader: KnownLeader,
    counters: Counters,
}

impl Node {
    pub(super) fn new(name: String, newest_version: Version, random: &mut fastrand::Rng) -> Self {
        Self {
            name,
            retired: false,
            replica: None,
            disk: SimulatedDisk::default(),
            newest_version,
            format: Version::FIRST,
            clock: DriftingClock::new(random),
            frozen_until: Moment::ZERO,
            disk_stalled_until: Moment::ZERO,
            disk_slowed: Default::default(),
            unsynced: None,
            life: 0,
            checked_index: 0,
            compared: (0, Moment::ZERO),
            wake_at: Moment::NEVER,
            known_leader: KnownLeader::None,
            counters: Counters::default(),
        }
    }

    /// The term in which it believes that it leads.
    pub fn leading_term(&self) -> Option<u64> {
        Some(self.replica.as_ref()?.leader()?.term())
    }

    /// `own` is its own place.
    pub(super) fn known_leader(&self, own: usize) -> Option<usize> {
        match self.replica.as_ref()?.known_leader() {
            KnownLeader::None | KnownLeader::Elected => None,
            KnownLeader::This { .. } => Some(own),
            KnownLeader::Other { id, .. } => Some(id as usize - 1),
        }
    }
}

impl World {
    /// The node that leads the latest term, if it is up and has not stepped down.
    pub fn leader(&self) -> Option<usize> {
        self.nodes.iter().position(|node| node.leading_term() == Some(self.checker.latest_term))
    }

    /// A limit as a node that leads would report it.
    pub fn view_on(&self, node: usize, limit: usize) -> Option<v1::Limit> {
        let node = &self.nodes[node];
        node.replica.as_ref()?.view(node.clock.read(self.now))?.picture(&self.limits[limit]).ok()
    }

    pub fn view(&self, limit: usize) -> Option<v1::Limit> {
        self.view_on(self.leader()?, limit)
    }

    /// Far quicker to read than [`Self::view`]: the soft target, and whether that or a pause is in force.
    pub fn reactions(&self, limit: usize) -> Option<(Option<u32>, bool)> {
        let leader = self.nodes[self.leader()?].replica.as_ref()?.leader()?;
        let reactions = leader.limits().get(&self.limits[limit]).map(|limit| limit.reactions());
        Some(reactions.map(|it| (it.soft_target(), it.is_in_force())).unwrap_or_default())
    }

    pub fn advice(&self, limit: usize) -> v1::AdviseLimitResponse {
        let (node, name) = (&self.nodes[self.leader().unwrap()], &self.limits[limit]);
        node.replica.as_ref().unwrap().view(node.clock.read(self.now)).unwrap().advice(name).unwrap()
    }

    pub(super) fn start_node(&mut self, index: usize) {
        if self.nodes[index].retired {
            return;
        }
        let config = Config {
            raft_id: index as u64 + 1,
            cluster: self.cluster.clone(),
            newest_version: self.nodes[index].newest_version,
            seed: self.random.u64(..),
            snapshot_every: self.snapshot_every,
            logger: slog::Logger::root(slog::Discard, slog::o!()),
        };
        trace!(self, "node {index} starts");
        let node = &mut self.nodes[index];
        node.replica =
            Some(Replica::new(node.clock.read(self.now), config, node.disk.load().unwrap()).unwrap());
        node.wake_at = Moment::NEVER;
        self.drive_node(index, |_, _| ());
    }

    pub(super) fn handle_node_event(&mut self, index: usize, event: NodeEvent) {
        let node = &mut self.nodes[index];
        match event {
            NodeEvent::Wake if self.now >= node.wake_at => {
                node.wake_at = Moment::NEVER;
                let unix_ms = self.unix_ms();
                self.drive_node(index, |replica, now| replica.handle_wall_clock(now, unix_ms));
            }
            NodeEvent::Written { life } if life == node.life => {
                self.drive_node(index, |replica, _| replica.handle_written())
            }
            NodeEvent::Encoded { life, snapshot } if life == node.life => {
                self.drive_node(index, |replica, _| replica.handle_encoded(*snapshot))
            }
            NodeEvent::Peer(input) => self.drive_node(index, |replica, now| replica.handle_peer(now, input)),
            NodeEvent::Wake | NodeEvent::Written { .. } | NodeEvent::Encoded { .. } => {}
        }
    }

    pub(super) fn finish_write(&mut self, index: usize, life: u64) {
        let node = &mut self.nodes[index];
        if life != node.life {
            return;
        }
        if self.now < node.disk_stalled_until {
            let until = node.disk_stalled_until;
            return self.at(until, Event::DiskDone { node: index, life });
        }
        let batch = node.unsynced.take().expect("a write was under way");
        node.disk.write(&batch).unwrap();
        if batch.snapshot.is_some() {
            self.note(if batch.discard_log { "snapshot installed from the leader" } else { "log compacted" });
        }
        self.at(self.now, Event::Node(index, NodeEvent::Written { life }));
    }

    /// Gives a replica one input, and carries out all that follows from it.
    pub(super) fn drive_node(&mut self, index: usize, input: impl FnOnce(&mut Replica, Moment)) {
        let node = &mut self.nodes[index];
        let Some(replica) = &mut node.replica else { return };
        let now = node.clock.read(self.now);
        input(replica, now);
        if now >= replica.next_timeout() {
            replica.handle_timeout(now);
        }
        let outputs: Vec<_> = std::iter::from_fn(|| replica.poll(now)).collect();
        assert!(replica.next_timeout() > now, "node {index} would spin");
        let wake_at = node.clock.when(replica.next_timeout());
        let leader_changed =
            std::mem::replace(&mut node.known_leader, replica.known_leader()) != node.known_leader;
        if wake_at < node.wake_at {
            node.wake_at = wake_at;
            self.at(wake_at, Event::Node(index, NodeEvent::Wake));
        }

        self.check_node(index);
        self.tally_leader(index);
        if leader_changed {
            self.close_relays_through(index);
        }
        outputs.into_iter().for_each(|output| self.carry_out(index, output));
        if leader_changed {
            self.wake_held_streams();
        }
    }

    fn tally_leader(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let counters = node
            .replica
            .as_ref()
            .and_then(Replica::leader)
            .map(|leader| leader.counters())
            .unwrap_or_default();
        let before = std::mem::replace(&mut node.counters, counters);
        self.note_many(
            "grant from spare",
            counters.grants_from_spare.saturating_sub(before.grants_from_spare),
        );
        self.note_many("expiry", counters.expiries.saturating_sub(before.expiries));
    }

    fn carry_out(&mut self, index: usize, output: Output) {
        match output {
            Output::Peer(message) => self.send_to_peer(index, message),
            Output::Write(batch) => {
                let node = &mut self.nodes[index];
                assert!(batch.version <= node.newest_version, "node {index} wrote what it cannot read");
                node.format = node.format.max(batch.version);
                assert!(self.nodes[index].unsynced.replace(batch).is_none(), "one write at a time");
                let (slower, until) = self.nodes[index].disk_slowed;
                let delay = self.between(self.disk_write / 2, self.disk_write * 3 / 2)
                    + if self.now < until { slower } else { Duration::ZERO };
                self.after(delay, Event::DiskDone { node: index, life: self.nodes[index].life });
            }
            Output::Encode { state, index: applied, term } => {
                let longest = millis(if self.random.u32(0..8) == 0 { 3_000 } else { 20 });
                let delay = self.between(Duration::ZERO, longest);
                let (life, snapshot) = (self.nodes[index].life, state.snapshot(applied, term).into());
                self.after(delay, Event::Node(index, NodeEvent::Encoded { life, snapshot }));
            }
            Output::Reply(id, reply) => self.handle_reply(index, id, reply),
            Output::Stream(StreamOutput::Send(stream, message)) => {
                if matches!(message, ToAgent::Grant(_)) && self.leader() != Some(index) {
                    self.note("grant by a deposed leader");
                }
                self.note(if message.moves_permits() { "permit message" } else { "upkeep message" });
                self.send_to_agent(stream.0, message);
            }
            Output::Stream(StreamOutput::Close(stream, fault)) => self.close_from_node(stream.0, fault),
        }
    }

    fn send_to_peer(&mut self, from: usize, message: Message) {
        self.note_many("heartbeat", (message.msg_type == MessageType::MsgHeartbeat).into());
        let to = message.to as usize - 1;
        let flaky = self.now < self.network.flaky_until;
        let copies = match self.random.u32(0..10) {
            _ if self.now < self.network.cut_until(from, to) || self.nodes[to].replica.is_none() => 0,
            0 | 1 if flaky => 0,
            2 if flaky => 2,
            _ => 1,
        };
        for _ in 0..copies {
            let delay = if flaky { self.between(millis(0), millis(300)) } else { self.one_way() };
            self.after(
                delay,
                Event::Node(
                    to,
                    NodeEvent::Peer(PeerInput::Message(
                        Box::new(message.clone()),
                        self.nodes[from].newest_version,
                    )),
                ),
            );
        }
        let report = match message.msg_type {
            MessageType::MsgSnapshot => PeerInput::SnapshotSent { to: message.to, delivered: copies > 0 },
            _ if copies == 0 && self.random.bool() => PeerInput::Unreachable(message.to),
            _ => return,
        };
        self.after(millis(10), Event::Node(from, NodeEvent::Peer(report)));
    }
}
