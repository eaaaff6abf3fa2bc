//! Joins consensus, state and leader: the one entry point for the runtime and the simulator.
//!
//! Feed it with the `handle_*` methods, then call [`Replica::poll`] until that returns `None`.

mod members;
mod requests;
mod status;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use fleetcap_proto::{
    LimitName, Moment,
    internal::{Change, Cluster},
    v1::{self, ToLeader},
};
use raft::prelude::{Entry, Message};

pub use members::Goal;
pub use requests::{Query, Reply, Request, RequestId};

use crate::{
    consensus::{Batch, Consensus, Event, PeerInput, Stored, command_in},
    fault::Fault,
    leader::{Access, Leader, StreamId, StreamOutput, WallClock},
    state::{Applied, BadImage, State},
};

pub const SNAPSHOT_EVERY: u64 = 10_000;

pub struct Config {
    pub raft_id: u64,
    pub cluster: Cluster,
    pub seed: u64,
    /// The fewest log entries between snapshots.
    pub snapshot_every: u64,
    pub logger: slog::Logger,
}

pub struct Replica {
    raft_id: u64,
    cluster: Cluster,
    snapshot_every: u64,
    consensus: Consensus,
    state: State,
    applied: u64,
    wall_clock: WallClock,
    leader: Option<Leader>,
    /// Operators' changes, by the request id in their log entry.
    changes: BTreeMap<u64, RequestId>,
    /// Operators' queries, with the quorum round that each waits for.
    queries: VecDeque<(u64, RequestId, Query)>,
    errands: members::Errands,
    /// Whether a majority has on disk that the last change of members is committed.
    members_settled: bool,
    outputs: VecDeque<Output>,
}

#[derive(Debug)]
pub enum Output {
    Peer(Message),
    /// Answer with [`Replica::handle_written`] once it is durable.
    Write(Batch),
    Stream(StreamOutput),
    Reply(RequestId, Result<Reply, Fault>),
}

impl Replica {
    pub fn new(now: Moment, config: Config, stored: Stored) -> Result<Self, BadImage> {
        let state = State::decode(&stored.snapshot.data)?.or_founded_by(&config.cluster);
        Ok(Self {
            raft_id: config.raft_id,
            cluster: config.cluster,
            snapshot_every: config.snapshot_every,
            applied: stored.snapshot.get_metadata().index,
            consensus: Consensus::new(
                now,
                config.raft_id,
                state.conf_state(),
                stored,
                config.seed,
                &config.logger,
            ),
            state,
            errands: members::Errands::default(),
            members_settled: true,
            wall_clock: WallClock::default(),
            leader: None,
            changes: BTreeMap::new(),
            queries: VecDeque::new(),
            outputs: VecDeque::new(),
        })
    }

    pub fn handle_peer(&mut self, now: Moment, input: PeerInput) {
        self.consensus.handle_peer(now, input);
        self.notice_lost_leadership();
    }

    pub fn handle_written(&mut self, now: Moment) {
        self.consensus.handle_written(now);
        self.notice_lost_leadership();
    }

    pub fn handle_stream_opened(&mut self, now: Moment, stream: StreamId, access: Arc<Access>) {
        match &mut self.leader {
            Some(leader) => leader.handle_stream_opened(now, stream, access),
            None => self.outputs.push_back(Output::Stream(StreamOutput::Close(stream, Fault::NotLeader))),
        }
    }

    pub fn handle_stream_message(&mut self, now: Moment, stream: StreamId, message: ToLeader) {
        if let Some(leader) = &mut self.leader {
            leader.handle_message(now, stream, message, self.consensus.next_round(), &self.state);
        }
    }

    pub fn handle_stream_closed(&mut self, now: Moment, stream: StreamId) {
        if let Some(leader) = &mut self.leader {
            leader.handle_stream_closed(now, stream, &self.state);
        }
    }

    pub fn handle_timeout(&mut self, now: Moment) {
        self.consensus.handle_timeout(now);
        self.notice_lost_leadership();
        if let Some(leader) = &mut self.leader {
            leader.handle_timeout(now, &self.state);
        }
        self.tend_members(now);
    }

    /// Call it several times a second. Temporary changes end by it, and it labels what operators see.
    pub fn handle_wall_clock(&mut self, now: Moment, unix_ms: u64) {
        self.wall_clock = WallClock { at: now, unix_ms };
        if let Some(leader) = &mut self.leader {
            leader.revert_what_is_due(unix_ms, &self.state);
        }
    }

    pub fn hand_over(&mut self, now: Moment) {
        self.consensus.hand_over(now);
    }

    pub fn next_timeout(&self) -> Moment {
        let leader = self.leader.as_ref().map_or(Moment::NEVER, Leader::next_timeout);
        self.consensus.next_timeout().min(leader).min(self.round_due_at())
    }

    pub fn poll(&mut self, now: Moment) -> Option<Output> {
        loop {
            let for_agents = || self.leader.as_mut()?.poll_output().map(Output::Stream);
            if let Some(output) = self.outputs.pop_front().or_else(for_agents) {
                return Some(output);
            }
            if let Some(leader) = &mut self.leader {
                leader.offer_proposals(|command| self.consensus.propose(command));
            }
            if now >= self.round_due_at() {
                self.consensus.begin_round(now);
            }
            match self.consensus.poll_event()? {
                Event::Send(message) => return Some(Output::Peer(message)),
                Event::Write(batch) => return Some(Output::Write(batch)),
                Event::Restore(snapshot) => {
                    self.state = State::decode(&snapshot.data).expect("snapshots are checked on arrival");
                    self.applied = snapshot.get_metadata().index;
                }
                Event::Apply(entry) => self.apply(now, &entry),
                Event::Confirmed { round } => self.confirm(now, round),
            }
        }
    }

    /// `None` unless this node leads and is ready to serve.
    pub fn leader(&self) -> Option<&Leader> {
        self.leader.as_ref()
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn applied_index(&self) -> u64 {
        self.applied
    }

    /// The limits that have changed since this was last called. Only a leader knows of any.
    pub fn take_changed(&mut self) -> impl Iterator<Item = LimitName> + use<> {
        self.leader.as_mut().map(Leader::take_changed).into_iter().flatten()
    }

    pub fn take_sample(&mut self, now: Moment, name: &LimitName) {
        if let Some(leader) = &mut self.leader {
            leader.take_sample(now, name, &self.state);
        }
    }

    /// A limit with its leases, as this node sees it now. `None` if it does not exist, or this node does not lead.
    pub fn view(&self, now: Moment, name: &LimitName) -> Option<v1::Limit> {
        Some(self.leader()?.view_limit_with_leases(now, name, self.state.live_limit(name).ok()?, &self.state))
    }

    fn round_due_at(&self) -> Moment {
        let awaited = self.leader.as_ref().is_some_and(Leader::awaits_round) || !self.queries.is_empty();
        if awaited { self.consensus.round_due_at() } else { Moment::NEVER }
    }

    fn apply(&mut self, now: Moment, entry: &Entry) {
        self.applied = entry.index;
        let command = command_in(entry).expect("entries are checked on arrival");
        let ours = self.leader.as_ref().is_some_and(|leader| leader.term() == command.decided_term);
        let request_id = ours.then_some(command.request_id);
        self.members_settled |= matches!(command.change, Some(Change::Noop(_)));
        let outcome = self.state.apply(entry.index, entry.term, command);
        let members_changed = outcome == Ok(Applied::MemberChanged);

        if let Some(leader) = &mut self.leader {
            leader.handle_applied(now, request_id, &outcome, &self.state);
            if let Some(request) = request_id.and_then(|id| self.changes.remove(&id)) {
                self.answer_change(request, outcome);
            }
        } else if self.consensus.leading_term() == Some(entry.term) {
            // R1: only now is every entry of earlier terms, and so every ceiling, known.
            tracing::info!(term = entry.term, "became the leader");
            self.leader = Some(Leader::new(now, self.wall_clock, self.cluster.id, entry.term, &self.state));
        }

        // A snapshot costs as much as the state is large, so a larger state waits for more entries.
        let interval = self.snapshot_every.max(self.state.record_count() as u64 / 4);
        // raft-rs makes a new member throw away a snapshot that does not list it.
        if members_changed || self.consensus.entries_since_snapshot(self.applied) >= interval {
            self.consensus.compact(
                entry,
                self.state.encode(),
                self.state.conf_state(),
                self.snapshot_every / 10,
            );
        }
        if members_changed {
            self.notice_lost_leadership();
        }
        self.note_applied_to_members(now, request_id, members_changed);
    }

    fn confirm(&mut self, now: Moment, round: u64) {
        let Some(leader) = &mut self.leader else { return };
        leader.handle_confirmed(round, &self.state);
        while let Some((_, id, query)) = self.queries.pop_front_if(|(awaited, ..)| *awaited <= round) {
            let reply = self.answer_query(now, query);
            self.outputs.push_back(Output::Reply(id, reply));
        }
    }

    /// R4: counts and streams end with the term.
    fn notice_lost_leadership(&mut self) {
        let Some(leader) = self.leader.take_if(|leader| self.consensus.leading_term() != Some(leader.term()))
        else {
            return;
        };
        tracing::info!(term = leader.term(), "no longer the leader");
        self.outputs.extend(leader.step_down().map(Output::Stream));
        let changes = std::mem::take(&mut self.changes)
            .into_values()
            .chain(std::mem::take(&mut self.errands).abandon());
        self.outputs.extend(changes.map(|id| Output::Reply(id, Err(Fault::OutcomeUnknown))));
        self.outputs
            .extend(self.queries.drain(..).map(|(_, id, _)| Output::Reply(id, Err(Fault::NotLeader))));
    }
}
