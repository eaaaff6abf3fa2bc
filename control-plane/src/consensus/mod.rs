//! raft-rs and its Ready loop, with the disk and the network left outside.
//!
//! One batch is written at a time. Until it is on disk raft-rs is not stepped or ticked, so whatever arrives
//! meanwhile shares the next batch, and a leader whose disk stalls stops sending heartbeats and is replaced.

mod entry;
mod log;
mod members;
mod rounds;
mod store;
mod vet;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fleetcap_proto::{Moment, internal::Command};
use prost::Message as _;
use raft::{
    Config, RawNode, Ready, SnapshotStatus, StateRole,
    prelude::{ConfState, Entry, Message, Snapshot},
};

pub use entry::command_in;
use log::Log;
use rounds::Rounds;
pub use store::{Batch, Store, Stored};

const TICK: Duration = Duration::from_millis(50);
const HEARTBEAT_TICKS: usize = 2;
/// An election starts after between one and two times this.
const ELECTION_TICKS: usize = 20;
/// Raft sends again whatever is dropped.
const MAX_HELD_INPUTS: usize = 4_096;

pub struct Consensus {
    node: RawNode<Log>,
    /// The Ready whose batch is with the disk.
    writing: Option<Ready>,
    held_inputs: VecDeque<PeerInput>,
    /// A compaction that goes to disk with the next batch.
    unsaved_snapshot: Option<Snapshot>,
    events: VecDeque<Event>,
    rounds: Rounds,
    heard_at: BTreeMap<u64, Moment>,
    tick_at: Moment,
    election_ticks: usize,
    random: fastrand::Rng,
}

#[derive(Debug)]
pub enum PeerInput {
    Message(Box<Message>),
    Unreachable(u64),
    /// Must follow every snapshot that is sent, or raft-rs leaves that follower paused.
    SnapshotSent {
        to: u64,
        delivered: bool,
    },
}

pub enum Event {
    Send(Message),
    /// Answer with [`Consensus::handle_written`].
    Write(Batch),
    Restore(Snapshot),
    Apply(Entry),
    /// A quorum has confirmed this leader, and all that was committed before the round began has been applied.
    Confirmed {
        round: u64,
    },
}

impl Consensus {
    pub fn new(
        now: Moment,
        id: u64,
        members: ConfState,
        stored: Stored,
        seed: u64,
        logger: &slog::Logger,
    ) -> Self {
        let config = Config {
            id,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: HEARTBEAT_TICKS,
            applied: stored.snapshot.get_metadata().index,
            pre_vote: true,
            check_quorum: true,
            max_size_per_msg: 256 * 1024,
            max_inflight_msgs: 64,
            max_uncommitted_size: 4 * 1024 * 1024,
            ..Default::default()
        };
        let alone = members.voters == [id];
        let log = Log::new(stored, members);
        let mut node = RawNode::new(&config, log, logger).expect("the Raft configuration is fixed and valid");
        if alone {
            node.campaign().expect("a lone voter can always campaign");
        }
        Self {
            node,
            writing: None,
            held_inputs: VecDeque::new(),
            unsaved_snapshot: None,
            events: VecDeque::new(),
            rounds: Rounds::default(),
            heard_at: BTreeMap::new(),
            tick_at: now + TICK,
            election_ticks: ELECTION_TICKS,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn handle_peer(&mut self, now: Moment, input: PeerInput) {
        if self.writing.is_some() {
            if self.held_inputs.len() < MAX_HELD_INPUTS || matches!(input, PeerInput::SnapshotSent { .. }) {
                self.held_inputs.push_back(input);
            }
            return;
        }
        match input {
            PeerInput::Message(message) => match vet::vet(&message, &self.node.raft) {
                Ok(()) => {
                    if self.node.raft.prs().get(message.from).is_some() {
                        self.heard_at.insert(message.from, now);
                    }
                    // An error only means that Raft had no use for the message.
                    let _ = self.node.step(*message);
                }
                Err(problem) => {
                    tracing::debug!(kind = ?message.msg_type, "dropped a Raft message: {problem}")
                }
            },
            PeerInput::Unreachable(peer) => self.node.report_unreachable(peer),
            PeerInput::SnapshotSent { to, delivered } => {
                self.node.report_snapshot(
                    to,
                    if delivered { SnapshotStatus::Finish } else { SnapshotStatus::Failure },
                );
            }
        }
    }

    pub fn handle_written(&mut self, now: Moment) {
        let ready = self.writing.take().expect("a batch was being written");
        self.finish(ready);
        while let Some(input) = self.held_inputs.pop_front() {
            self.handle_peer(now, input);
        }
    }

    /// One tick, however late: a node that was frozen should hear from its peers before it suspects them.
    pub fn handle_timeout(&mut self, now: Moment) {
        if now < self.next_timeout() {
            return;
        }
        self.tick_at = now + TICK;
        // raft-rs draws this from `thread_rng`, which would make runs impossible to replay.
        if self.node.raft.election_elapsed == 0 {
            self.election_ticks = self.random.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
        }
        self.node.raft.set_randomized_election_timeout(self.election_ticks);
        self.node.tick();
    }

    pub fn next_timeout(&self) -> Moment {
        if self.writing.is_some() { Moment::NEVER } else { self.tick_at }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        while self.events.is_empty() && self.writing.is_none() && self.node.has_ready() {
            self.begin_ready();
        }
        self.events.pop_front()
    }

    /// False means not now. True promises nothing: only applying the entry does.
    pub fn propose(&mut self, command: &Command) -> bool {
        if self.writing.is_some() || self.leading_term().is_none() {
            return false;
        }
        match entry::conf_change_for(command) {
            // raft-rs would take a second one, and put an empty entry in its place.
            Some(_) if self.node.raft.has_pending_conf() => false,
            Some(change) => self.node.propose_conf_change(command.encode_to_vec(), change).is_ok(),
            None => self.node.propose(Vec::new(), command.encode_to_vec()).is_ok(),
        }
    }

    pub fn next_round(&self) -> u64 {
        self.rounds.next()
    }

    pub fn round_due_at(&self) -> Moment {
        if self.writing.is_some() { Moment::NEVER } else { self.rounds.due_at() }
    }

    /// Call it on the leader only, once that has applied an entry of its own term.
    pub fn begin_round(&mut self, now: Moment) {
        let context = self.rounds.begin(now, self.node.raft.term);
        self.node.read_index(context);
    }

    pub fn entries_since_snapshot(&self, applied: u64) -> u64 {
        applied.saturating_sub(self.node.store().snapshot_index())
    }

    /// `image` and `members` are the state just after `entry`.
    pub fn compact(&mut self, entry: &Entry, image: Vec<u8>, members: ConfState, trailing: u64) {
        let mut snapshot = Snapshot { data: image.into(), ..Default::default() };
        let position = snapshot.mut_metadata();
        (position.index, position.term) = (entry.index, entry.term);
        position.set_conf_state(members);
        self.node.mut_store().compact(snapshot.clone(), trailing);
        self.unsaved_snapshot = Some(snapshot);
    }

    pub fn term(&self) -> u64 {
        self.node.raft.term
    }

    pub fn leading_term(&self) -> Option<u64> {
        (self.node.raft.state == StateRole::Leader).then_some(self.node.raft.term)
    }

    pub fn leader_id(&self) -> Option<u64> {
        Some(self.node.raft.leader_id).filter(|id| *id != raft::INVALID_ID)
    }

    pub fn commit_index(&self) -> u64 {
        self.node.raft.raft_log.committed
    }

    fn begin_ready(&mut self) {
        let mut ready = self.node.ready();
        self.events.extend(ready.take_messages().into_iter().map(Event::Send));
        if !ready.must_sync() {
            // A commit index that is lost in a crash is learnt again from the leader.
            return self.finish(ready);
        }
        let received = Some(ready.snapshot()).filter(|snapshot| !snapshot.is_empty()).cloned();
        self.events.push_back(Event::Write(Batch {
            hard_state: self.node.raft.hard_state(),
            discard_log: received.is_some(),
            snapshot: received.or(self.unsaved_snapshot.take()),
            entries: ready.entries().clone(),
        }));
        self.writing = Some(ready);
    }

    fn finish(&mut self, mut ready: Ready) {
        if !ready.snapshot().is_empty() {
            self.node.mut_store().restore(ready.snapshot().clone());
            self.events.push_back(Event::Restore(ready.snapshot().clone()));
        }
        self.node.mut_store().append(ready.entries());
        self.events.extend(ready.take_persisted_messages().into_iter().map(Event::Send));
        let (mut committed, reads) = (ready.take_committed_entries(), ready.take_read_states());

        let mut light = self.node.advance_append(ready);
        committed.extend(light.take_committed_entries());
        committed.iter().for_each(|entry| self.follow_members(entry));
        // raft-rs reads unapplied entries when it campaigns, and panics if they have been compacted.
        self.node.advance_apply();
        self.events.extend(light.take_messages().into_iter().map(Event::Send));
        self.events.extend(committed.into_iter().map(Event::Apply));
        // All entries are on disk by now and none is held back, so every committed one is queued before these.
        let rounds =
            reads.iter().filter_map(|read| self.rounds.confirm(&read.request_ctx, self.node.raft.term));
        self.events.extend(rounds.map(|round| Event::Confirmed { round }));
    }
}
