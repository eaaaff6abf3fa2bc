//! What Raft needs from a disk.

use std::io;

use fleetcap_proto::Version;
use raft::prelude::{Entry, HardState, Snapshot};

/// A disk that takes each batch whole or not at all.
pub trait Store {
    /// Returns only when the batch would survive a loss of power.
    fn write(&mut self, batch: &Batch) -> io::Result<()>;

    fn load(&self) -> io::Result<Stored>;
}

#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub hard_state: HardState,
    /// Replaces the stored snapshot, and every entry up to its index.
    pub snapshot: Option<Snapshot>,
    /// The snapshot came from the leader, so the entries after it go too.
    pub discard_log: bool,
    /// Replace whatever is stored from the first of their indexes on.
    pub entries: Vec<Entry>,
    /// A release that is older than this could not read the batch.
    pub version: Version,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored {
    pub hard_state: HardState,
    /// Empty, with index 0, until the first compaction.
    pub snapshot: Snapshot,
    /// They follow the snapshot without a gap.
    pub entries: Vec<Entry>,
}
