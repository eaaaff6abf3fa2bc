//! What is on its way to the disk, and the messages that must wait for it.
//!
//! One batch is written at a time. Whatever comes meanwhile is merged into the next.

use raft::{
    Ready,
    prelude::{HardState, Message, Snapshot},
};

use super::{Batch, command_in};
use crate::state::stored::version_of;

/// With this much waiting, a node takes in nothing more until its disk has caught up.
const MAX_WAITING_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Writes {
    writing: Option<Waiting>,
    next: Option<(Batch, Waiting)>,
    /// It goes to disk with the next batch.
    compaction: Option<Snapshot>,
}

/// What follows from one batch's being on disk.
#[derive(Default)]
pub struct Waiting {
    /// The last Ready that the batch covers.
    pub ready: u64,
    /// From the leader.
    pub snapshot: Option<Snapshot>,
    pub messages: Vec<Message>,
    bytes: usize,
}

impl Writes {
    pub fn are_done(&self) -> bool {
        self.writing.is_none() && self.next.is_none()
    }

    pub fn are_backed_up(&self) -> bool {
        let all = self.writing.iter().chain(self.next.as_ref().map(|(_, waiting)| waiting));
        all.map(|waiting| waiting.bytes).sum::<usize>() > MAX_WAITING_BYTES
    }

    /// Adds what a Ready must have on disk to the next batch.
    pub fn add(&mut self, ready: &Ready) {
        let (batch, waiting) = self.next.get_or_insert_default();
        if !ready.snapshot().is_empty() {
            batch.version = batch.version.max(version_of(&ready.snapshot().data));
            batch.discard_log = true;
            batch.entries.clear();
            batch.snapshot = Some(ready.snapshot().clone());
            waiting.snapshot = Some(ready.snapshot().clone());
        }
        if let Some(first) = ready.entries().first() {
            batch.entries.truncate(batch.entries.partition_point(|entry| entry.index < first.index));
        }
        for entry in ready.entries() {
            let version = command_in(entry).and_then(|command| command.change).map(|it| it.version());
            batch.version = batch.version.max(version.unwrap_or_default());
            waiting.bytes += size_of_val(entry) + entry.data.len();
            batch.entries.push(entry.clone());
        }
    }

    /// Keeps a Ready's messages until all before them is on disk. If it already is, this gives them back.
    pub fn hold(&mut self, ready: u64, messages: Vec<Message>) -> Option<Waiting> {
        let Some(last) = self.next.as_mut().map(|(_, waiting)| waiting).or(self.writing.as_mut()) else {
            return Some(Waiting { ready, messages, ..Waiting::default() });
        };
        last.ready = ready;
        // raft-rs keeps a small record of each Ready too.
        last.bytes += size_of::<Message>() * (1 + messages.len());
        last.messages.extend(messages);
        None
    }

    pub fn compact(&mut self, snapshot: Snapshot) {
        self.compaction = Some(snapshot);
    }

    /// `hard_state` is the present one, whose commit index covers any compaction.
    pub fn begin(&mut self, hard_state: impl FnOnce() -> HardState) -> Option<Batch> {
        let (mut batch, waiting) = self.next.take_if(|_| self.writing.is_none())?;
        self.writing = Some(waiting);
        batch.hard_state = hard_state();
        batch.snapshot = batch.snapshot.or(self.compaction.take());
        Some(batch)
    }

    pub fn end(&mut self) -> Waiting {
        self.writing.take().expect("a batch was being written")
    }
}
