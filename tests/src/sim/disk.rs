//! A disk in memory. One contract test holds it and the real one to the same behaviour.

use std::io;

use fleetcap_control_plane::consensus::{Batch, Store, Stored};

#[derive(Default)]
pub struct SimulatedDisk(pub Stored);

impl Store for SimulatedDisk {
    fn write(&mut self, batch: &Batch) -> io::Result<()> {
        let stored = &mut self.0;
        stored.hard_state = batch.hard_state.clone();
        if let Some(snapshot) = &batch.snapshot {
            stored.entries.retain(|entry| !batch.discard_log && entry.index > snapshot.get_metadata().index);
            stored.snapshot = snapshot.clone();
        }
        if let Some(first) = batch.entries.first() {
            stored.entries.truncate(stored.entries.partition_point(|entry| entry.index < first.index));
        }
        stored.entries.extend_from_slice(&batch.entries);
        Ok(())
    }

    fn load(&self) -> io::Result<Stored> {
        Ok(self.0.clone())
    }
}

impl SimulatedDisk {
    pub fn entry(&self, index: u64) -> Option<&raft::prelude::Entry> {
        self.0.entries.get(index.checked_sub(self.0.entries.first()?.index)? as usize)
    }
}
