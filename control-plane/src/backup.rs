//! The backup file, and the first state of a cluster that is founded from one.
//!
//! A file is one line that names its format, a CRC-32 of the rest, and a `Backup` message.

use std::time::Duration;

use fleetcap_proto::{
    LeaseId,
    internal::{Backup, Cluster, StateImage},
};
use prost::Message;
use raft::prelude::{HardState, Snapshot};

use crate::{
    consensus::Batch,
    state::{State, settings},
    store::{sealed, unsealed},
};

const FORMAT_PREFIX: &str = "fleetcap backup format ";
const FORMAT_VERSION: u32 = 1;
/// Well above a backup with the most limits that there can be.
pub const MAX_BYTES: usize = 384 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadBackup {
    #[error("it is not a fleetcap backup")]
    Foreign,
    #[error("it has format {0}, and this fleetcap reads only {FORMAT_VERSION}; use a newer one")]
    Newer(u32),
    #[error("it is damaged or cut short: it fails its checksum")]
    Damaged,
}

/// A backup that has been checked.
pub struct Contents {
    backup: Backup,
    image: StateImage,
}

pub fn write(state: &State, index: u64) -> Vec<u8> {
    let of_limits = state.limits_after("").map(|(_, limit)| {
        let later = settings::reverted(&limit.record);
        limit.term_ms().max(later.lease_ttl_ms.saturating_add(later.grace_ms))
    });
    let of_leases = state.leases_after(LeaseId(0)).map(|(_, lease)| lease.longest_term_ms);
    // The leases of the cluster before this one may not have ended yet either.
    let inherited = state.restore_wait_ms().map(|wait| wait.try_into().unwrap_or(u32::MAX));
    let longest_term_ms = of_limits.chain(of_leases).chain(inherited).max().unwrap_or(0);
    let backup = Backup { index, longest_term_ms, state: state.lasting_image().encode_to_vec() };
    [format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n").into_bytes(), sealed(&backup.encode_to_vec())].concat()
}

pub fn read(file: &[u8]) -> Result<Contents, BadBackup> {
    let mut parts = file
        .strip_prefix(FORMAT_PREFIX.as_bytes())
        .ok_or(BadBackup::Foreign)?
        .splitn(2, |byte| *byte == b'\n');
    match parts.next().and_then(|version| str::from_utf8(version).ok()?.parse().ok()) {
        Some(FORMAT_VERSION) => {}
        Some(newer) if newer > FORMAT_VERSION => return Err(BadBackup::Newer(newer)),
        _ => return Err(BadBackup::Damaged),
    }
    let backup = parts.next().and_then(unsealed).and_then(|payload| Backup::decode(payload).ok());
    let backup =
        backup.filter(|it| it.index > 0 && State::decode(&it.state).is_ok()).ok_or(BadBackup::Damaged)?;
    Ok(Contents { image: StateImage::decode(&*backup.state).map_err(|_| BadBackup::Damaged)?, backup })
}

impl Contents {
    pub fn limit_count(&self) -> usize {
        self.image.limits.values().filter(|limit| !limit.deleted).count()
    }

    /// As long as the old cluster would have waited for a silent pod.
    pub fn safe_wait(&self) -> Duration {
        Duration::from_micros(u64::from(self.backup.longest_term_ms) * 1_020)
    }

    /// What the founder's empty disk must take. Indexes go on from the backup's, so versions do too.
    pub fn first_batch(self, cluster: &Cluster, wait: Duration) -> Batch {
        let image =
            StateImage { restore_wait_ms: Some(wait.as_micros().div_ceil(1_000) as u64), ..self.image };
        let state =
            State::decode(&image.encode_to_vec()).expect("the backup was checked").or_founded_by(cluster);
        let mut snapshot = Snapshot { data: state.encode().into(), ..Default::default() };
        let position = snapshot.mut_metadata();
        (position.index, position.term) = (self.backup.index, 1);
        position.set_conf_state(state.conf_state());
        let hard_state = HardState { term: 1, commit: self.backup.index, ..Default::default() };
        Batch { hard_state, snapshot: Some(snapshot), discard_log: true, entries: Vec::new() }
    }
}
