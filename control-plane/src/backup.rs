//! The backup file, and the first state of a cluster that is founded from one.
//!
//! A file is one line that names its format, a CRC-32 of the rest, and a `Backup` message.

use std::time::Duration;

use fleetcap_proto::{
    Version,
    internal::{Backup, Cluster},
    timing::with_clock_margin,
};
use prost::Message;
use raft::prelude::HardState;

use crate::{
    checksum::{sealed, unsealed},
    consensus::Batch,
    state::{State, stored::millis},
};

const FORMAT_PREFIX: &str = "fleetcap backup format ";
/// A format is numbered for the cluster version that its limits need, so that older releases read it if they can.
const NEWEST_FORMAT: u32 = Version::LINKS.0;
/// Well above a backup with the most limits that there can be.
pub const MAX_BYTES: usize = 384 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadBackup {
    #[error("it is not a fleetcap backup")]
    Foreign,
    #[error("it has format {0}, and this fleetcap reads only up to {NEWEST_FORMAT}; use a newer one")]
    Newer(u32),
    #[error("it is damaged or cut short: it fails its checksum")]
    Damaged,
}

/// A backup that has been checked.
pub struct Contents {
    index: u64,
    longest_lifetime: Duration,
    state: State,
}

pub fn write(state: &State, index: u64) -> Vec<u8> {
    let of_limits = state
        .limits
        .after("")
        .map(|(_, limit)| limit.settings().lease_lifetime().max(limit.definition.lasting().lease_lifetime()));
    let of_leases = state.leases.all().map(|(_, lease)| lease.longest_lifetime);
    // The leases of the cluster before this one may not have ended yet either.
    let longest = of_limits.chain(of_leases).chain(state.restore_wait()).max().unwrap_or_default();
    let backup = Backup { index, longest_term_ms: millis(longest), state: state.encode_for_backup() };
    let format = state.version_of_limits();
    [format!("{FORMAT_PREFIX}{format}\n").into_bytes(), sealed(&backup.encode_to_vec())].concat()
}

pub fn read(file: &[u8]) -> Result<Contents, BadBackup> {
    let mut parts = file
        .strip_prefix(FORMAT_PREFIX.as_bytes())
        .ok_or(BadBackup::Foreign)?
        .splitn(2, |byte| *byte == b'\n');
    match parts.next().and_then(|version| str::from_utf8(version).ok()?.parse().ok()) {
        Some(1..=NEWEST_FORMAT) => {}
        Some(newer) if newer > NEWEST_FORMAT => return Err(BadBackup::Newer(newer)),
        _ => return Err(BadBackup::Damaged),
    }
    let backup = parts.next().and_then(unsealed).and_then(|payload| Backup::decode(payload).ok());
    let Backup { index, longest_term_ms, state } =
        backup.filter(|it| it.index > 0).ok_or(BadBackup::Damaged)?;
    let state = State::decode(&state).map_err(|_| BadBackup::Damaged)?;
    Ok(Contents { index, longest_lifetime: Duration::from_millis(longest_term_ms.into()), state })
}

impl Contents {
    /// The cluster version that its limits need.
    pub fn version(&self) -> Version {
        self.state.version
    }

    pub fn limit_count(&self) -> usize {
        self.state.limits.live_after("").count()
    }

    pub fn has_rates(&self) -> bool {
        self.state.limits.live_after("").any(|(_, limit)| limit.window().is_some())
    }

    /// As long as the old cluster would have waited for a silent pod.
    pub fn safe_wait(&self) -> Duration {
        with_clock_margin(self.longest_lifetime)
    }

    /// What the founder's empty disk must take. Indexes go on from the backup's, so versions do too.
    pub fn first_batch(self, cluster: &Cluster, wait: Duration) -> Batch {
        let state = self.state.with_restore_wait(wait).or_founded_by(cluster);
        let hard_state = HardState { term: 1, commit: self.index, ..Default::default() };
        Batch {
            hard_state,
            snapshot: Some(state.snapshot(self.index, 1)),
            discard_log: true,
            entries: Vec::new(),
            version: state.version,
        }
    }
}
