//! The changes that the leader has decided on, until Raft takes them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use fleetcap_proto::LimitName;

use super::StreamId;
use crate::state::{Author, Change, Command, OpenLease};

pub struct Proposals {
    term: u64,
    queue: VecDeque<Command>,
    last_request_id: u64,
    /// By request id, until they are applied.
    opens: BTreeMap<u64, PendingOpen>,
}

pub struct PendingOpen {
    pub stream: StreamId,
    pub limit: LimitName,
    pub caller: Arc<str>,
}

impl Proposals {
    pub(super) fn new(term: u64) -> Self {
        Self { term, queue: VecDeque::new(), last_request_id: 0, opens: BTreeMap::new() }
    }

    pub(super) fn term(&self) -> u64 {
        self.term
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Returns its request id.
    pub fn push(&mut self, change: Change) -> u64 {
        self.push_as(None, change)
    }

    pub fn push_as(&mut self, author: Option<Author>, change: Change) -> u64 {
        self.last_request_id += 1;
        let request_id = self.last_request_id;
        self.queue.push_back(Command { decided_term: self.term, request_id, change: Some(change), author });
        request_id
    }

    /// `take` says how many of the first it took. The rest are kept for a later try.
    pub fn offer(&mut self, take: impl FnOnce(&[Command]) -> usize) -> usize {
        let taken = take(self.queue.make_contiguous());
        self.queue.drain(..taken);
        taken
    }

    pub(super) fn push_open(&mut self, stream: StreamId, open: OpenLease) {
        let pending = PendingOpen { stream, limit: open.limit.clone(), caller: open.caller.clone() };
        let request_id = self.push(Change::OpenLease(open));
        self.opens.insert(request_id, pending);
    }

    pub(super) fn take_open(&mut self, request_id: u64) -> Option<PendingOpen> {
        self.opens.remove(&request_id)
    }
}
