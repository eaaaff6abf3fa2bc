//! raft-rs and its Ready loop, with the disk and the network left outside.
//!
//! raft-rs is stepped while a batch is being written. Votes and acknowledgements of entries wait for the disk, and so
//! does applying an entry. Heartbeats, and with them quorum rounds, do not.

mod early_election;
mod entry;
mod log;
mod members;
mod rounds;
mod slow_disk;
mod store;
mod vet;
mod writes;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fleetcap_proto::{Moment, Version};
use raft::{
    Config, RawNode, SnapshotStatus, StateRole,
    prelude::{ConfState, Entry, Message, MessageType, Snapshot},
};

use early_election::EarlyElection;
pub use entry::command_in;
use log::Log;
use members::Heard;
use rounds::Rounds;
use slow_disk::SlowDisk;
use writes::{Waiting, Writes};

use crate::state::Command;
pub use store::{Batch, Store, Stored};

const TICK: Duration = Duration::from_millis(50);
const HEARTBEAT_TICKS: usize = 2;
/// An election starts after between one and two times this.
const ELECTION_TICKS: usize = 20;
const MESSAGE_BYTES: usize = 256 * 1024;

pub struct Consensus {
    node: RawNode<Log>,
    writes: Writes,
    events: VecDeque<Event>,
    slow_disk: SlowDisk,
    early_election: Option<EarlyElection>,
    rounds: Rounds,
    newest_version: Version,
    heard: BTreeMap<u64, Heard>,
    unconfirmed_member_change: bool,
    tick_at: Moment,
    election_ticks: usize,
    random: fastrand::Rng,
}

#[derive(Debug)]
pub enum PeerInput {
    /// With the newest version that its sender supports.
    Message(Box<Message>, Version),
    Unreachable(u64),
    /// The connection to that peer was reset, and could not be made again.
    Gone(u64),
    /// Must follow every snapshot that is sent, or raft-rs leaves that follower paused.
    SnapshotSent {
        to: u64,
        delivered: bool,
    },
}

pub enum Event {
    Send(Message),
    Restore(Snapshot),
    Apply(Entry),
    /// A quorum has confirmed this leader, so no later one had been elected when the round began.
    ///
    /// Committed entries may still be waiting for this node's disk. Nobody has been told of those.
    Confirmed {
        round: u64,
    },
}

impl Consensus {
    pub fn new(
        now: Moment,
        id: u64,
        newest_version: Version,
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
            max_size_per_msg: MESSAGE_BYTES as u64,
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
            writes: Writes::default(),
            events: VecDeque::new(),
            slow_disk: SlowDisk::default(),
            early_election: None,
            rounds: Rounds::default(),
            newest_version,
            heard: BTreeMap::new(),
            unconfirmed_member_change: false,
            tick_at: now + TICK,
            election_ticks: ELECTION_TICKS,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn handle_peer(&mut self, now: Moment, input: PeerInput) {
        match input {
            // Raft sends again whatever is dropped.
            PeerInput::Message(..) if self.writes.are_backed_up() => {}
            PeerInput::Message(message, version) => {
                match vet::vet(&message, &self.node.raft, self.newest_version) {
                    Ok(()) => {
                        if self.node.raft.prs().get(message.from).is_some() {
                            self.heard.insert(message.from, Heard { at: now, version });
                        }
                        if let Some(election) = &mut self.early_election {
                            election.give_way(now, &message, &mut self.node.raft);
                        }
                        // An error only means that Raft had no use for the message.
                        let _ = self.node.step(*message);
                        self.early_election.take_if(|election| election.is_over(now, &self.node.raft));
                    }
                    Err(problem) => {
                        tracing::debug!(kind = ?message.msg_type, "dropped a Raft message: {problem}")
                    }
                }
            }
            PeerInput::Unreachable(peer) => self.node.report_unreachable(peer),
            PeerInput::Gone(peer) => {
                if let Some(election) = EarlyElection::begin(now, peer, &mut self.node.raft) {
                    tracing::info!("the leader is gone; asking for votes");
                    self.early_election = Some(election);
                    self.campaign_early(now);
                }
            }
            PeerInput::SnapshotSent { to, delivered } => {
                self.node.report_snapshot(
                    to,
                    if delivered { SnapshotStatus::Finish } else { SnapshotStatus::Failure },
                );
            }
        }
    }

    pub fn handle_written(&mut self) {
        let waiting = self.writes.end();
        self.release(waiting);
    }

    /// One tick, however late: a node that was frozen should hear from its peers before it suspects them.
    pub fn handle_timeout(&mut self, now: Moment) {
        if now < self.tick_at {
            return;
        }
        self.tick_at = now + TICK;
        // raft-rs panics if a node campaigns with a snapshot, or wins with entries, that its disk lacks.
        if self.writes.are_backed_up() || (self.leading_term().is_none() && !self.writes.are_done()) {
            return;
        }
        // raft-rs draws this from `thread_rng`, which would make runs impossible to replay.
        if self.node.raft.election_elapsed == 0 {
            self.election_ticks = self.random.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
        }
        self.node.raft.set_randomized_election_timeout(self.election_ticks);
        self.node.tick();
        self.campaign_early(now);
    }

    pub fn next_timeout(&self) -> Moment {
        self.tick_at
    }

    pub fn poll_event(&mut self, now: Moment) -> Option<Event> {
        while self.events.is_empty() && self.node.has_ready() {
            self.take_ready();
        }
        let log = &self.node.raft.raft_log;
        match self.leading_term() {
            Some(_) => self.slow_disk.follow(now, log.last_index(), log.committed, log.persisted),
            None => self.slow_disk = SlowDisk::default(),
        }
        self.events.pop_front()
    }

    /// Call it once there are no more events, and answer with [`Self::handle_written`].
    pub fn poll_write(&mut self) -> Option<Batch> {
        self.writes.begin(|| self.node.raft.hard_state())
    }

    /// Whether this node leads, and has just been found to have a disk that is much slower than a majority's.
    pub fn take_slow_disk(&mut self, now: Moment) -> bool {
        self.slow_disk.take_verdict(now)
    }

    /// Says how many of the first commands it took. That promises nothing: only applying their entries does.
    pub fn propose(&mut self, commands: &[Command]) -> usize {
        let Some(first) = commands.first().filter(|_| self.leading_term().is_some()) else {
            return 0;
        };
        let taken = match entry::conf_change_for(first) {
            // raft-rs would take a second one, and put an empty entry in its place.
            Some(_) if self.node.raft.has_pending_conf() => return 0,
            Some(change) => self.node.propose_conf_change(first.clone().encode(), change).map(|()| 1),
            None => {
                let proposal = entry::proposal(self.id(), commands, MESSAGE_BYTES);
                let count = proposal.entries.len();
                self.node.step(proposal).map(|()| count)
            }
        };
        taken.unwrap_or(0)
    }

    pub fn next_round(&self) -> u64 {
        self.rounds.next()
    }

    /// `interval` is the least time between two rounds.
    pub fn round_due_at(&self, interval: Duration) -> Moment {
        if self.writes.are_backed_up() { Moment::NEVER } else { self.rounds.due_at(interval) }
    }

    /// Call it on the leader only, once that has applied an entry of its own term.
    pub fn begin_round(&mut self, now: Moment) {
        let context = self.rounds.begin(now, self.node.raft.term);
        self.node.read_index(context);
    }

    pub fn entries_since_snapshot(&self, applied: u64) -> u64 {
        applied.saturating_sub(self.node.store().snapshot_index())
    }

    pub fn compact(&mut self, snapshot: Snapshot, trailing: u64) {
        // A later one came from the leader, or with a change of members, while this one was being encoded.
        if snapshot.get_metadata().index <= self.node.store().snapshot_index() {
            return;
        }
        self.node.mut_store().compact(snapshot.clone(), trailing);
        self.writes.compact(snapshot);
    }

    pub fn id(&self) -> u64 {
        self.node.raft.id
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

    fn campaign_early(&mut self, now: Moment) {
        self.early_election.take_if(|election| election.is_over(now, &self.node.raft));
        let is_due = self.early_election.as_ref().is_some_and(|election| election.is_time_to_campaign(now));
        if is_due && self.writes.are_done() && self.node.raft.promotable() {
            let _ = self.node.campaign();
        }
    }

    fn take_ready(&mut self) {
        let mut ready = self.node.ready();
        // A commit index that is lost in a crash is learnt again from the leader.
        if ready.must_sync() {
            self.writes.add(&ready);
        }
        if !ready.snapshot().is_empty() {
            self.node.mut_store().restore(ready.snapshot().clone());
        }
        self.node.mut_store().append(ready.entries());

        // Such an answer says only that this node has seen no later term, which is true whatever its disk has.
        let is_heartbeat = |message: &Message| message.msg_type == MessageType::MsgHeartbeatResponse;
        let (heartbeats, held): (Vec<_>, _) =
            ready.take_persisted_messages().into_iter().partition(is_heartbeat);
        self.events.extend(ready.take_messages().into_iter().chain(heartbeats).map(Event::Send));
        let (number, committed, reads) =
            (ready.number(), ready.take_committed_entries(), ready.take_read_states());
        self.node.advance_append_async(ready);
        if let Some(waiting) = self.writes.hold(number, held) {
            self.release(waiting);
        }

        committed.iter().for_each(|entry| self.follow_members(entry));
        // raft-rs reads unapplied entries when it campaigns, and panics if they have been compacted.
        committed.last().into_iter().for_each(|last| self.node.advance_apply_to(last.index));
        self.events.extend(committed.into_iter().map(Event::Apply));
        let rounds =
            reads.iter().filter_map(|read| self.rounds.confirm(&read.request_ctx, self.node.raft.term));
        self.events.extend(rounds.map(|round| Event::Confirmed { round }));
    }

    fn release(&mut self, Waiting { ready, snapshot, messages, .. }: Waiting) {
        self.node.on_persist_ready(ready);
        if let Some(snapshot) = snapshot {
            self.node.advance_apply_to(snapshot.get_metadata().index);
            self.events.push_back(Event::Restore(snapshot));
        }
        self.events.extend(messages.into_iter().map(Event::Send));
    }
}
