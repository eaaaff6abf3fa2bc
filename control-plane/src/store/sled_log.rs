//! The Raft log in sled, with the snapshot in a file beside it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use fleetcap_proto::internal::LogHead;
use protobuf::Message as _;
use raft::prelude::{Entry, HardState, Snapshot};

use super::{
    files::{self, damaged},
    format,
};
use crate::{
    checksum::sealed,
    consensus::{Batch, Store, Stored},
};

pub const LOG_DIR: &str = "log";
/// Holds the sequence number of a batch that is known to be on disk. sled takes damage for the torn end of its
/// log, and quietly opens at an earlier state; this is how that is noticed.
const WATERMARK: &str = "watermark";
const SNAPSHOT_PREFIX: &str = "snapshot-";
/// Sorts after every entry's key, which is its index.
const HEAD_KEY: &[u8] = b"head";

pub struct SledLog {
    dir: PathBuf,
    /// One tree, because a batch is atomic only within one.
    tree: sled::Db,
    /// sled's own `flush` uses `sync_file_range`, which does not survive a loss of power.
    db_file: File,
    watermark: File,
    head: LogHead,
}

impl SledLog {
    pub fn create(dir: &Path) -> io::Result<Self> {
        files::replace(dir, WATERMARK, &sealed(&0u64.to_be_bytes()))?;
        Self::open(dir, LOG_DIR)
    }

    /// sled writes to `log_dir` even if this fails.
    pub fn open(dir: &Path, log_dir: &str) -> io::Result<Self> {
        let path = dir.join(log_dir);
        // Whatever is over a quarter of a segment goes to files that sled never syncs, whole leaves too.
        let config = sled::Config::new().path(&path).segment_size(4 << 20).cache_capacity(16 << 20);
        let tree = config.flush_every_ms(None).open().map_err(from_sled)?;
        tree.flush()?;
        // What was recovered after a crash may be only in the page cache, and is about to be relied on.
        let db_file = File::open(path.join("db"))?;
        db_file.sync_all()?;
        files::sync(&path.join("conf"))?;
        files::sync(&path)?;

        let head = tree.get(HEAD_KEY).map_err(from_sled)?.unwrap_or_default();
        let head: LogHead = prost::Message::decode(&*head).map_err(damaged)?;
        let known = files::read_sealed(&dir.join(WATERMARK))?.try_into().map_or(u64::MAX, u64::from_be_bytes);
        if head.sequence < known {
            return Err(damaged(format!("the log ends at write {}, but {known} were made", head.sequence)));
        }
        let watermark = File::options().write(true).open(dir.join(WATERMARK))?;
        Ok(Self { dir: dir.to_owned(), tree, db_file, watermark, head })
    }

    fn remove_old_snapshots(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name.starts_with(SNAPSHOT_PREFIX) && name != snapshot_name(&self.head) {
                fs::remove_file(self.dir.join(name))?;
            }
        }
        Ok(())
    }
}

impl Store for SledLog {
    fn write(&mut self, batch: &Batch) -> io::Result<()> {
        format::raise(&self.dir, batch.version)?;
        let HardState { term, vote, commit, .. } = batch.hard_state;
        let mut head = LogHead { sequence: self.head.sequence + 1, term, vote, commit, ..self.head };
        let mut changes = sled::Batch::default();
        let mut remove =
            |first: u64, last: u64| (first..=last).for_each(|index| changes.remove(&index.to_be_bytes()));

        if let Some(snapshot) = &batch.snapshot {
            let index = snapshot.get_metadata().index;
            let last_to_go = if batch.discard_log { head.last_index } else { index.min(head.last_index) };
            remove(head.snapshot_index + 1, last_to_go);
            head.last_index = if batch.discard_log { index } else { index.max(head.last_index) };
            (head.snapshot_sequence, head.snapshot_index) = (head.sequence, index);
            files::replace(&self.dir, &snapshot_name(&head), &sealed(&snapshot.write_to_bytes()?))?;
        }
        if let Some(last) = batch.entries.last() {
            remove(last.index + 1, head.last_index);
            head.last_index = last.index;
        }
        for entry in &batch.entries {
            changes.insert(&entry.index.to_be_bytes(), entry.write_to_bytes()?);
        }
        changes.insert(HEAD_KEY, prost::Message::encode_to_vec(&head));

        self.tree.apply_batch(changes)?;
        self.tree.flush()?;
        self.db_file.sync_data()?;
        self.head = head;
        // It needs no sync of its own: an old value is still true.
        self.watermark.write_all_at(&sealed(&head.sequence.to_be_bytes()), 0)?;
        if batch.snapshot.is_some() { self.remove_old_snapshots() } else { Ok(()) }
    }

    fn load(&self) -> io::Result<Stored> {
        let LogHead { term, vote, commit, snapshot_index, last_index, .. } = self.head;
        let snapshot = match self.head.snapshot_sequence {
            0 => Snapshot::default(),
            _ => Snapshot::parse_from_bytes(&files::read_sealed(&self.dir.join(snapshot_name(&self.head)))?)
                .map_err(damaged)?,
        };
        let parse = |value: sled::Result<sled::IVec>| {
            Entry::parse_from_bytes(&value.map_err(from_sled)?).map_err(damaged)
        };
        let entries = self.tree.range(..HEAD_KEY).values().map(parse).collect::<io::Result<Vec<_>>>()?;
        let whole = entries.iter().map(|entry| entry.index).eq(snapshot_index + 1..=last_index);
        if !whole || snapshot.get_metadata().index != snapshot_index {
            return Err(damaged(format!(
                "the log lacks some of entries {} to {last_index}",
                snapshot_index + 1
            )));
        }
        Ok(Stored { hard_state: HardState { term, vote, commit, ..Default::default() }, snapshot, entries })
    }
}

fn snapshot_name(head: &LogHead) -> String {
    format!("{SNAPSHOT_PREFIX}{}", head.snapshot_sequence)
}

fn from_sled(error: sled::Error) -> io::Error {
    match error {
        sled::Error::Io(error) => error,
        other => damaged(other),
    }
}
