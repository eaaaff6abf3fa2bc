//! Joins consensus, state and leader: the one entry point for the runtime and the simulator.
//!
//! Feed it with the `handle_*` methods, then call [`Replica::poll`] until that returns `None`.

mod apply_times;
mod handover;
mod leading;
mod members;
mod queries;
mod requests;
mod status;
pub mod upgrade;

use std::{collections::VecDeque, sync::Arc};

use fleetcap_proto::{
    LimitName, Moment, Version,
    internal::Cluster,
    v1::{GetStatusResponse, Member, ToLeader},
    words::MemberRole,
};
use raft::prelude::{Entry, Message, Snapshot};

use apply_times::ApplyTimes;
use leading::Leading;
pub use members::Goal;
pub use queries::Query;
pub use requests::{Reply, Request, RequestId};

use crate::{
    consensus::{Batch, Consensus, Event, PeerInput, Stored, command_in},
    fault::Fault,
    insight::{Insight, View, WallClock},
    leader::{Access, Input, Leader, StreamId, StreamOutput},
    state::{Applied, State, Unreadable},
};

pub const SNAPSHOT_EVERY: u64 = 10_000;

pub struct Config {
    pub raft_id: u64,
    pub cluster: Cluster,
    /// [`Version::NEWEST`], unless a simulation needs an older node.
    pub newest_version: Version,
    pub seed: u64,
    /// The fewest log entries between snapshots.
    pub snapshot_every: u64,
    pub logger: slog::Logger,
}

pub struct Replica {
    cluster_id: u64,
    snapshot_every: u64,
    consensus: Consensus,
    state: State,
    applied: u64,
    apply_times: ApplyTimes,
    is_encoding: bool,
    wall_clock: WallClock,
    leading: Option<Leading>,
    outputs: VecDeque<Output>,
}

#[derive(Debug)]
pub enum Output {
    Peer(Message),
    /// Answer with [`Replica::handle_written`] once it is durable.
    Write(Batch),
    /// Answer with [`Replica::handle_encoded`]. It takes as long as the state is large, so do it on another task.
    Encode {
        state: Box<State>,
        index: u64,
        term: u64,
    },
    Stream(StreamOutput),
    Reply(RequestId, Result<Reply, Fault>),
}

/// Who a node takes to be the leader.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KnownLeader {
    None,
    /// The node itself, which serves once an entry of its term is applied.
    Elected,
    This {
        term: u64,
    },
    Other {
        id: u64,
        term: u64,
    },
}

impl Replica {
    pub fn new(now: Moment, config: Config, stored: Stored) -> Result<Self, Unreadable> {
        let state = State::decode(&stored.snapshot.data)?.or_founded_by(&config.cluster);
        Ok(Self {
            cluster_id: config.cluster.id,
            snapshot_every: config.snapshot_every,
            applied: stored.snapshot.get_metadata().index,
            apply_times: ApplyTimes::new(now),
            consensus: Consensus::new(
                now,
                config.raft_id,
                config.newest_version,
                state.members.conf_state(),
                stored,
                config.seed,
                &config.logger,
            ),
            state,
            is_encoding: false,
            wall_clock: WallClock::default(),
            leading: None,
            outputs: VecDeque::new(),
        })
    }

    pub fn handle_peer(&mut self, now: Moment, input: PeerInput) {
        // Such a node cannot keep the log, so it must not vote or be counted as having it.
        if matches!(input, PeerInput::Message(_, version) if version < self.state.version) {
            return;
        }
        self.consensus.handle_peer(now, input);
        self.notice_lost_leadership();
    }

    pub fn handle_written(&mut self) {
        self.consensus.handle_written();
    }

    pub fn handle_encoded(&mut self, snapshot: Snapshot) {
        self.is_encoding = false;
        self.compact(snapshot);
    }

    pub fn handle_stream_opened(&mut self, now: Moment, stream: StreamId, access: Arc<Access>) {
        if self.leading.is_none() {
            self.outputs.push_back(Output::Stream(StreamOutput::Close(stream, Fault::NotLeader)));
        }
        self.tell_leader(now, Input::StreamOpened(stream, access));
    }

    pub fn handle_stream_message(&mut self, now: Moment, from: StreamId, message: ToLeader) {
        self.tell_leader(now, Input::Message { from, message, next_round: self.consensus.next_round() });
    }

    pub fn handle_stream_closed(&mut self, now: Moment, stream: StreamId) {
        self.tell_leader(now, Input::StreamClosed(stream));
    }

    /// Always answered by one [`Output::Reply`].
    pub fn handle_request(&mut self, now: Moment, id: RequestId, request: Request) {
        let leading = self.leading.as_mut().ok_or(Fault::NotLeader);
        if let Err(fault) =
            leading.and_then(|it| it.add_request(now, id, request, &self.state, &self.consensus))
        {
            self.outputs.push_back(Output::Reply(id, Err(fault)));
        }
        self.change_members(now);
    }

    pub fn handle_timeout(&mut self, now: Moment) {
        self.consensus.handle_timeout(now);
        self.notice_lost_leadership();
        self.tell_leader(now, Input::Timeout);
        if self.consensus.take_slow_disk(now) {
            tracing::warn!("this node's disk is much slower than the others'; handing the leadership over");
            self.hand_over(now);
        }
        self.change_members(now);
    }

    /// Call it several times a second. Temporary changes end by it, and it labels what operators see.
    pub fn handle_wall_clock(&mut self, now: Moment, unix_ms: u64) {
        self.wall_clock = WallClock { at: now, unix_ms };
        self.tell_leader(now, Input::WallClock { unix_ms });
        if let Some(leading) = &mut self.leading {
            let members = status::members(now, &self.state, &self.consensus, true, |_| Member::default());
            let unreachable = members.into_iter().filter(|it| !it.reachable()).map(|it| it.node_id).collect();
            leading.insight.follow_cluster(self.wall_clock, unreachable, &self.state);
        }
    }

    pub fn hand_over(&mut self, now: Moment) {
        match &mut self.leading {
            Some(Leading { leader, handover, .. }) => {
                handover.begin(now, None, leader, &self.state, &self.consensus)
            }
            // It may have been elected, and still be waiting for its disk.
            None => _ = self.consensus.leading_term().is_some() && self.consensus.hand_over(now, None),
        }
    }

    pub fn next_timeout(&self) -> Moment {
        let leader = self.leader().map_or(Moment::NEVER, Leader::next_timeout);
        self.consensus.next_timeout().min(leader).min(self.round_due_at())
    }

    pub fn poll(&mut self, now: Moment) -> Option<Output> {
        loop {
            let for_agents = || self.leading.as_mut()?.leader.poll_output().map(Output::Stream);
            if let Some(output) = self.outputs.pop_front().or_else(for_agents) {
                return Some(output);
            }
            // Proposals come after all that could add to them, and before the write, so that they share both.
            let event = self.consensus.poll_event(now).or_else(|| {
                self.propose(now);
                self.consensus.poll_event(now)
            });
            let Some(event) = event else { return self.consensus.poll_write().map(Output::Write) };
            match event {
                Event::Send(message) => return Some(Output::Peer(message)),
                Event::Restore(snapshot) => {
                    self.state = State::decode(&snapshot.data).expect("snapshots are checked on arrival");
                    self.applied = snapshot.get_metadata().index;
                    self.apply_times.note_snapshot(now);
                }
                Event::Apply(entry) => self.apply(now, &entry),
                Event::Confirmed { round } => self.confirm(now, round),
            }
        }
    }

    /// `None` unless this node leads and is ready to serve.
    pub fn leader(&self) -> Option<&Leader> {
        self.leading.as_ref().map(|leading| &leading.leader)
    }

    /// Likewise.
    pub fn view(&self, now: Moment) -> Option<View<'_>> {
        self.leading.as_ref().map(|leading| leading.view(now, &self.state))
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn applied_index(&self) -> u64 {
        self.applied
    }

    pub fn term(&self) -> u64 {
        self.consensus.term()
    }

    pub fn known_leader(&self) -> KnownLeader {
        match self.consensus.leader_id() {
            None => KnownLeader::None,
            Some(id) if id != self.consensus.id() => KnownLeader::Other { id, term: self.term() },
            Some(_) if self.leading.is_some() => KnownLeader::This { term: self.term() },
            Some(_) => KnownLeader::Elected,
        }
    }

    /// `describe` gives what Raft does not know of a member.
    pub fn status(&self, now: Moment, describe: impl Fn(u64) -> Member) -> GetStatusResponse {
        let members = status::members(now, &self.state, &self.consensus, self.leading.is_some(), describe);
        let leader = members.iter().find(|member| member.is(MemberRole::Leader));
        GetStatusResponse {
            cluster_id: format!("{:016x}", self.cluster_id),
            leader: leader.map(|member| member.node_id.clone()).unwrap_or_default(),
            term: self.term(),
            commit_index: self.consensus.commit_index(),
            members,
            cluster_version: Some(self.state.version.0),
            restore_wait: self.leader().and_then(|leader| leader.restore_wait_left(now)?.try_into().ok()),
        }
    }

    /// The limits that have changed since this was last called. Only a leader knows of any.
    pub fn take_changed(&mut self) -> impl Iterator<Item = LimitName> + use<> {
        self.leading.as_mut().map(|leading| leading.insight.take_changed()).into_iter().flatten()
    }

    pub fn take_sample(&mut self, now: Moment, name: &LimitName) {
        if let Some(Leading { leader, insight, .. }) = &mut self.leading {
            insight.take_sample(now, name, leader, &self.state);
        }
    }

    fn tell_leader(&mut self, now: Moment, input: Input) {
        if let Some(leading) = &mut self.leading {
            leading.handle(now, input, &self.state);
        }
    }

    fn propose(&mut self, now: Moment) {
        if let Some(Leading { leader, handover, .. }) = &mut self.leading {
            let logged = leader.proposals().offer(|commands| {
                let taken = self.consensus.propose(&commands[..commands.len().min(handover.room())]);
                for change in commands[..taken].iter().flat_map(|command| &command.change) {
                    assert!(change.is_allowed_at(self.state.version), "replicas would diverge on {change:?}");
                }
                taken
            });
            handover.advance(now, logged, &mut self.consensus);
        }
        if now >= self.round_due_at() {
            self.consensus.begin_round(now);
        }
    }

    fn change_members(&mut self, now: Moment) {
        let next = || self.leading.as_mut()?.change_members(now, &self.state, &self.consensus);
        self.outputs.extend(std::iter::from_fn(next));
    }

    fn round_due_at(&self) -> Moment {
        let interval = self.leading.as_ref().and_then(Leading::round_interval);
        interval.map_or(Moment::NEVER, |interval| self.consensus.round_due_at(interval))
    }

    fn apply(&mut self, now: Moment, entry: &Entry) {
        self.applied = entry.index;
        let command = command_in(entry).expect("entries are checked on arrival");
        let ours = self.leader().is_some_and(|leader| leader.term() == command.decided_term);
        let request_id = ours.then_some(command.request_id);
        command.change.iter().for_each(|change| self.consensus.note_applied(change));
        let outcome = self.state.apply(entry.index, entry.term, command);
        let members_changed = outcome == Ok(Applied::MemberChanged);
        if matches!(outcome, Ok(Applied::LeaseClosed { .. } | Applied::RestoreWaitEnded)) {
            self.apply_times.note(now, entry.index);
        }

        if let Some(leading) = &mut self.leading {
            leading.handle(now, Input::Applied { request_id, outcome: &outcome }, &self.state);
            request_id.into_iter().for_each(|id| leading.members.note_applied(id));
            if let Some(id) = request_id.and_then(|id| leading.requests.take_change(id)) {
                let reply =
                    outcome.and_then(|applied| Reply::to_change(applied, &leading.view(now, &self.state)));
                self.outputs.push_back(Output::Reply(id, reply));
            }
        } else if self.consensus.leading_term() == Some(entry.term) {
            // R1: only now is every entry of earlier terms, and so every ceiling, known.
            self.start_leading(now, entry.term);
        }

        // A snapshot costs as much as the state is large, so a larger state waits for more entries.
        let interval = self.snapshot_every.max(self.state.record_count() as u64 / 4);
        let (index, term) = (entry.index, entry.term);
        if members_changed {
            // raft-rs makes a new member throw away a snapshot that does not list it.
            self.compact(self.state.snapshot(index, term));
            self.notice_lost_leadership();
        } else if !self.is_encoding && self.consensus.entries_since_snapshot(index) >= interval {
            self.is_encoding = true;
            self.outputs.push_back(Output::Encode { state: self.state.clone().into(), index, term });
        }
        self.change_members(now);
    }

    fn compact(&mut self, snapshot: Snapshot) {
        self.consensus.compact(snapshot, self.snapshot_every / 10);
    }

    fn confirm(&mut self, now: Moment, round: u64) {
        let Some(leading) = &mut self.leading else { return };
        leading.handle(now, Input::Confirmed { round }, &self.state);
        while let Some((id, query)) = leading.requests.pop_confirmed(round) {
            self.outputs
                .push_back(Output::Reply(id, query.answer(&leading.view(now, &self.state), self.applied)));
        }
    }

    fn start_leading(&mut self, now: Moment, term: u64) {
        tracing::info!(term, "became the leader");
        let leader = Leader::new(now, self.cluster_id, term, &self.state, |index| self.apply_times.of(index));
        self.leading = Some(Leading::new(leader, Insight::new(now, self.wall_clock, &self.state)));
    }

    fn notice_lost_leadership(&mut self) {
        if let Some(leading) =
            self.leading.take_if(|it| self.consensus.leading_term() != Some(it.leader.term()))
        {
            tracing::info!(term = leading.leader.term(), "no longer the leader");
            self.outputs.extend(leading.step_down());
        }
    }
}
