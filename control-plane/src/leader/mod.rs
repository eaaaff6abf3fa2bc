//! What a leader does for agents: attach, renewal, expiry, and moving permits.
//!
//! A `Leader` is made once its node has applied an entry of its own term (R1), and dropped when the term ends,
//! with all its counts and streams (R4). Whatever must outlive it goes through the log.

mod access;
mod attach;
mod book;
mod expiry;
mod permits;
mod renewal;
mod slots;
mod streams;
mod summary;
mod timed;
mod timeline;
mod traffic;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use fleetcap_proto::{
    AgentId, LeaseId, LimitName, Moment,
    internal::{Author, Change, Command, LeaseRecord},
    v1::{RenewNow, ToAgent, ToLeader},
};

pub use access::Access;
use book::Book;
use streams::{Agent, Stream};
pub use streams::{StreamId, StreamOutput};
pub use timeline::WallClock;
use timeline::{Kind, Timelines};
pub use view::{timestamp, view_settings};

use crate::{
    fault::Fault,
    state::{Applied, State},
};

pub struct Leader {
    cluster_id: u64,
    term: u64,
    /// Only for limits that have leases.
    books: BTreeMap<LimitName, Book>,
    /// Only for limits that have had calls in this term.
    traffic: BTreeMap<LimitName, traffic::Log>,
    leases: BTreeMap<LeaseId, Tenure>,
    agents: BTreeMap<AgentId, Agent>,
    streams: BTreeMap<StreamId, Stream>,
    /// By caller.
    usage: BTreeMap<Arc<str>, access::Usage>,

    /// When to look at each lease again. Renewals leave it alone, so an entry may be early.
    expiry_checks: BTreeSet<(Moment, LeaseId)>,
    book_wakeups: BTreeSet<(Moment, LimitName)>,
    sweep_at: Moment,
    restore_wait_ends: Moment,
    /// The versions whose revert has been proposed.
    reverting: BTreeSet<(LimitName, u64)>,

    /// In the order of the quorum rounds that they wait for.
    renewals: VecDeque<renewal::Waiting>,
    /// By request id.
    opens: BTreeMap<u64, (StreamId, LimitName, Arc<str>)>,
    /// Kept, in order, until Raft takes them.
    proposals: VecDeque<Command>,
    last_request_id: u64,

    outputs: VecDeque<StreamOutput>,
    changed: BTreeSet<LimitName>,
    timelines: Timelines,
    counters: Counters,
}

/// What the leader remembers of a lease, beside its counts.
struct Tenure {
    limit: LimitName,
    agent: AgentId,
    pod: Arc<str>,
    caller: Arc<str>,
    stream: Option<StreamId>,
    /// When the last renewal arrived, or when this leader first knew the lease.
    renewed_at: Moment,
    check_at: Moment,
    /// Its end has been proposed, so it is never renewed again (R6).
    ending: bool,
    evicted: bool,
    /// Its agent is shutting down.
    leaving: bool,
    /// How many are open, besides slot 0.
    slots: usize,
}

impl Tenure {
    fn takes_permits(&self) -> bool {
        !self.ending && !self.evicted && !self.leaving
    }
}

/// What has happened in this term.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub grants: u64,
    pub grants_from_spare: u64,
    pub expiries: u64,
}

impl Leader {
    pub fn new(now: Moment, clock: WallClock, cluster_id: u64, term: u64, state: &State) -> Self {
        let mut leader = Self {
            cluster_id,
            term,
            books: BTreeMap::new(),
            traffic: BTreeMap::new(),
            leases: BTreeMap::new(),
            agents: BTreeMap::new(),
            streams: BTreeMap::new(),
            usage: BTreeMap::new(),
            restore_wait_ends: timed::restore_wait_end(now, state),
            reverting: BTreeSet::new(),
            expiry_checks: BTreeSet::new(),
            book_wakeups: BTreeSet::new(),
            sweep_at: now + streams::SWEEP_INTERVAL,
            renewals: VecDeque::new(),
            opens: BTreeMap::new(),
            proposals: VecDeque::new(),
            last_request_id: 0,
            outputs: VecDeque::new(),
            changed: BTreeSet::new(),
            timelines: Timelines::new(now, clock, state),
            counters: Counters::default(),
        };
        for (id, record) in state.leases_after(LeaseId(0)) {
            leader.adopt(now, id, record, state);
        }
        leader
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    /// `next_round` is the first quorum round that has yet to begin.
    pub fn handle_message(
        &mut self,
        now: Moment,
        from: StreamId,
        message: ToLeader,
        next_round: u64,
        state: &State,
    ) {
        let Some(stream) = self.streams.get_mut(&from) else { return };
        let outcome = stream.admit(now, &message).and_then(|()| match message {
            ToLeader::Attach(attach) => self.attach(now, from, attach, state),
            ToLeader::Open(open) => self.open(from, &open, state),
            ToLeader::Renew(renew) => self.renew(now, from, &renew, next_round, state),
            ToLeader::Report(report) => self.report(now, from, report, state),
            ToLeader::Borrow(borrow) => self.borrow(now, from, &borrow, state),
            ToLeader::Return(returned) => self.take_back(now, from, &returned, state),
            ToLeader::Close(close) => self.close(now, from, LeaseId(close.lease_id)),
            ToLeader::CloseSlot(close) => self.close_slot(now, from, &close, state),
            ToLeader::Traffic(traffic) => self.note_traffic(now, from, &traffic, state),
        });
        if let Err(fault) = outcome {
            self.close_stream(now, from, fault, state);
        }
    }

    /// `request_id` is set if this leader proposed the entry.
    pub fn handle_applied(
        &mut self,
        now: Moment,
        request_id: Option<u64>,
        outcome: &Result<Applied, Fault>,
        state: &State,
    ) {
        self.timelines.follow_history(now, state);
        match outcome {
            Ok(Applied::LimitSet(name) | Applied::LimitDeleted(name)) => self.announce(now, name, state),
            Ok(Applied::LimitsApplied(revisions)) => {
                let names = revisions.iter().filter_map(|revision| revision.limit.parse().ok());
                names.for_each(|name| self.announce(now, &name, state));
            }
            Ok(Applied::RestoreWaitEnded) => {
                self.changed.extend(state.limits_after("").map(|(name, _)| name.clone()))
            }
            Ok(Applied::Enforced(name)) => self.settle(now, name, state),
            Ok(Applied::LeaseOpened(id)) => {
                self.adopt(now, *id, state.lease(*id).expect("the lease was just opened"), state);
                self.mark(now, *id, Kind::Join);
            }
            Ok(Applied::CeilingSet(account, ceiling)) => self.apply_ceiling(now, *account, *ceiling, state),
            Ok(Applied::LeaseEvicted(id)) => {
                self.mark(now, *id, Kind::Eviction);
                self.evict(now, *id, state);
            }
            Ok(Applied::LeaseEnded { lease, forced }) => {
                if *forced {
                    self.mark(now, *lease, Kind::Eviction);
                }
                self.forget(now, *lease, *forced, state);
            }
            Ok(Applied::Nothing | Applied::MemberChanged) | Err(_) => {}
        }
        if let Some((stream, limit, caller)) = request_id.and_then(|id| self.opens.remove(&id)) {
            self.usage(&caller).leases -= 1;
            self.answer_open(now, stream, limit, outcome, state);
        }
    }

    pub fn handle_timeout(&mut self, now: Moment, state: &State) {
        self.expire_overdue(now, state);
        self.close_silent_streams(now, state);
        self.end_restore_wait_if_due(now);
        while let Some((_, name)) = self.book_wakeups.first().filter(|(at, _)| *at <= now).cloned() {
            self.settle(now, &name, state);
        }
    }

    pub fn next_timeout(&self) -> Moment {
        let expiry = self.expiry_checks.first().map_or(Moment::NEVER, |(at, _)| *at);
        let wakeup = self.book_wakeups.first().map_or(Moment::NEVER, |(at, _)| *at);
        expiry.min(wakeup).min(self.sweep_at).min(self.restore_wait_ends)
    }

    pub fn poll_output(&mut self) -> Option<StreamOutput> {
        self.outputs.pop_front()
    }

    /// Queues a change, and returns its request id.
    pub fn propose(&mut self, change: Change) -> u64 {
        self.propose_as(None, change)
    }

    pub fn propose_as(&mut self, author: Option<Author>, change: Change) -> u64 {
        self.last_request_id += 1;
        let request_id = self.last_request_id;
        self.proposals.push_back(Command {
            decided_term: self.term,
            request_id,
            change: Some(change),
            author,
        });
        request_id
    }

    /// Offers queued changes in order, and keeps whatever `accept` turns down for a later try.
    pub fn offer_proposals(&mut self, mut accept: impl FnMut(&Command) -> bool) {
        while self.proposals.pop_front_if(|command| accept(command)).is_some() {}
    }

    /// The limits whose picture has changed since this was last called.
    pub fn take_changed(&mut self) -> BTreeSet<LimitName> {
        std::mem::take(&mut self.changed)
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Starts counting and timing a lease.
    fn adopt(&mut self, now: Moment, id: LeaseId, record: &LeaseRecord, state: &State) {
        let limit: LimitName = record.limit.parse().expect("the state holds only checked names");
        let book = self.books.entry(limit.clone()).or_default();
        book.follow(state.limit(&record.limit).expect("every lease has its limit"));
        book.add_lease(id, record);
        let check_at = expiry::due(now, record);
        self.expiry_checks.insert((check_at, id));
        self.changed.insert(limit.clone());
        let (agent, caller) = (AgentId(record.agent_id), Arc::from(record.caller.as_str()));
        self.usage(&caller).leases += 1;
        self.leases.insert(
            id,
            Tenure {
                limit,
                agent,
                pod: record.pod.as_str().into(),
                caller,
                stream: None,
                renewed_at: now,
                check_at,
                ending: false,
                evicted: record.evicted,
                leaving: false,
                slots: 0,
            },
        );
        self.count_slots(id, |_| record.slots.range(1..).count());
    }

    /// Acts on new settings, and has the limit's agents fetch them.
    fn announce(&mut self, now: Moment, name: &LimitName, state: &State) {
        if state.live_limit(name).is_err() {
            self.traffic.remove(name);
        }
        if let (Some(book), Some(limit)) = (self.books.get_mut(name), state.limit(name.as_str()))
            && book.follow(limit)
        {
            let streams = limit.leases.iter().filter_map(|id| self.leases.get(id)?.stream);
            self.outputs.extend(streams.map(|to| StreamOutput::Send(to, ToAgent::RenewNow(RenewNow {}))));
        }
        self.settle(now, name, state);
    }

    fn mark(&mut self, now: Moment, lease: LeaseId, kind: Kind) {
        if let Some(tenure) = self.leases.get(&lease) {
            self.timelines.note(now, &tenure.limit, kind, tenure.pod.clone());
        }
    }

    fn send(&mut self, to: StreamId, message: ToAgent) {
        self.outputs.push_back(StreamOutput::Send(to, message));
    }
}
