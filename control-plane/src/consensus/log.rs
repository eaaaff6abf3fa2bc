//! The Raft log as raft-rs reads it: all in memory, with what the disk has yet to take.

use std::collections::VecDeque;

use raft::{
    Error, GetEntriesContext, RaftState, Storage, StorageError,
    prelude::{ConfState, Entry, HardState, Snapshot},
};

use super::store::Stored;

pub struct Log {
    /// Read only at start-up.
    initial_hard_state: HardState,
    initial_members: ConfState,
    snapshot: Snapshot,
    /// The index and term of the entry just before `entries`, whose term raft-rs still asks for.
    before: (u64, u64),
    entries: VecDeque<Entry>,
}

impl Log {
    pub fn new(stored: Stored, initial_members: ConfState) -> Self {
        let before = position(&stored.snapshot);
        let Stored { hard_state: initial_hard_state, snapshot, entries } = stored;
        Self { initial_hard_state, initial_members, snapshot, before, entries: entries.into() }
    }

    pub fn snapshot_index(&self) -> u64 {
        position(&self.snapshot).0
    }

    pub fn append(&mut self, entries: &[Entry]) {
        if let Some(first) = entries.first() {
            self.entries.truncate((first.index - self.before.0 - 1) as usize);
            self.entries.extend(entries.iter().cloned());
        }
    }

    pub fn restore(&mut self, snapshot: Snapshot) {
        self.before = position(&snapshot);
        self.entries.clear();
        self.snapshot = snapshot;
    }

    /// Keeps `trailing` entries before the snapshot, so that a follower that is a little behind needs none.
    pub fn compact(&mut self, snapshot: Snapshot, trailing: u64) {
        self.snapshot = snapshot;
        let last_to_drop = self.snapshot_index().saturating_sub(trailing);
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.index <= last_to_drop) {
            self.before = (entry.index, entry.term);
        }
    }
}

fn position(snapshot: &Snapshot) -> (u64, u64) {
    (snapshot.get_metadata().index, snapshot.get_metadata().term)
}

impl Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.initial_hard_state.clone(), self.initial_members.clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let first = self.before.0 + 1;
        if low < first {
            return Err(Error::Store(StorageError::Compacted));
        }
        let max_size = max_size.into().unwrap_or(u64::MAX);
        let mut size = 0;
        // At least one entry must be returned, however large.
        let fits = |entry: &&Entry| {
            size += u64::from(protobuf::Message::compute_size(*entry));
            size <= max_size || entry.index == low
        };
        Ok(self
            .entries
            .range((low - first) as usize..(high - first) as usize)
            .take_while(fits)
            .cloned()
            .collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.before.0) {
            None => Err(Error::Store(StorageError::Compacted)),
            Some(0) => Ok(self.before.1),
            Some(offset) => match self.entries.get(offset as usize - 1) {
                Some(entry) => Ok(entry.term),
                None => Err(Error::Store(StorageError::Unavailable)),
            },
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + self.entries.len() as u64)
    }

    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        if self.snapshot.is_empty() {
            return Err(Error::Store(StorageError::SnapshotTemporarilyUnavailable));
        }
        Ok(self.snapshot.clone())
    }
}
