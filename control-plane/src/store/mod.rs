//! A node's data directory. One that is newer or damaged is refused, and left as it was.

mod files;
mod format;
mod sled_log;

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use fleetcap_proto::{
    Version,
    internal::{Cluster, Founder, Identity},
};
use prost::Message;

use format::FILE as FORMAT;
use sled_log::LOG_DIR;
pub use sled_log::SledLog;

use crate::{
    backup,
    checksum::sealed,
    consensus::{Batch, Store},
};

/// Becomes `FORMAT` as the last step of making a directory, so that one left half made is known for what it is.
const FORMAT_PENDING: &str = "FORMAT.pending";
const IDENTITY: &str = "identity";
const TRIAL_DIR: &str = "trial";

pub struct DataDir {
    path: PathBuf,
    pub identity: Identity,
    _lock: File,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another fleetcap process is using it")]
    InUse,
    #[error("it is not empty; restore into a new directory. Nothing was changed")]
    Occupied,
    #[error(
        "it is not empty and has no {FORMAT} file, so it is not fleetcap's, or is damaged; nothing was changed"
    )]
    Foreign,
    #[error(
        "it has format {0}, and this fleetcap reads only up to {newest}; use a newer one. Nothing was changed", newest = Version::NEWEST
    )]
    Newer(Version),
    #[error("it is damaged ({0}); nothing was changed")]
    Damaged(io::Error),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidData | ErrorKind::NotFound | ErrorKind::UnexpectedEof => Self::Damaged(error),
            _ => Self::Io(error),
        }
    }
}

impl DataDir {
    /// Opens a directory, or makes one for a node called `node_id`.
    pub fn open(path: &Path, node_id: &str) -> Result<Self, OpenError> {
        let lock = lock(path)?;
        if !path.join(FORMAT).try_exists()? {
            create(path, node_id, Version::FIRST, |_, _| Ok(()))?;
        }
        let format = format::read(path)?;
        if format > Version::NEWEST {
            return Err(OpenError::Newer(format));
        }
        let identity =
            Identity::decode(&*files::read_sealed(&path.join(IDENTITY))?).map_err(files::damaged)?;
        Ok(Self { path: path.to_owned(), identity, _lock: lock })
    }

    /// Makes the directory of a new cluster's only node, which opens no lease until it has led for `wait`.
    pub fn restore(
        path: &Path,
        node_id: &str,
        backup: backup::Contents,
        wait: Duration,
    ) -> Result<(), OpenError> {
        let _lock = lock(path)?;
        let format = backup.version();
        let fill = |identity: &mut Identity, log: &mut SledLog| {
            let founder =
                Founder { node_id: node_id.into(), raft_id: identity.raft_id, address: String::new() };
            let cluster = identity.cluster.insert(Cluster { id: identity.raft_id, founders: vec![founder] });
            // The directory is made with its format, so there is none to raise.
            log.write(&Batch { version: Version::FIRST, ..backup.first_batch(cluster, wait) })
        };
        create(path, node_id, format, fill)
            .map_err(|error| if matches!(error, OpenError::Foreign) { OpenError::Occupied } else { error })
    }

    /// sled repairs what it opens by cutting off whatever it cannot read, so it is first tried on a copy.
    pub fn open_log(&self) -> Result<SledLog, OpenError> {
        let trial = self.path.join(TRIAL_DIR);
        files::remove_dir_if_present(&trial)?;
        let outcome = files::copy_dir(&self.path.join(LOG_DIR), &trial).and_then(|()| {
            let load = || SledLog::open(&self.path, TRIAL_DIR)?.load().map(drop);
            std::panic::catch_unwind(load).unwrap_or_else(|_| Err(files::damaged("sled cannot read the log")))
        });
        files::remove_dir_if_present(&trial)?;
        outcome?;
        Ok(SledLog::open(&self.path, LOG_DIR)?)
    }

    /// Has the next start make the directory anew. Call it only for a member that the leader says was removed.
    pub fn give_up(path: &Path) -> io::Result<()> {
        fs::rename(path.join(FORMAT), path.join(FORMAT_PENDING))?;
        files::sync(path)
    }

    pub fn save_identity(&self) -> io::Result<()> {
        save_identity(&self.path, &self.identity)
    }
}

fn lock(path: &Path) -> Result<File, OpenError> {
    fs::create_dir_all(path).map_err(OpenError::Io)?;
    let lock = File::open(path)?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => OpenError::InUse,
        TryLockError::Error(error) => OpenError::Io(error),
    })?;
    Ok(lock)
}

fn create(
    path: &Path,
    node_id: &str,
    format: Version,
    fill: impl FnOnce(&mut Identity, &mut SledLog) -> io::Result<()>,
) -> Result<(), OpenError> {
    let half_made = path.join(FORMAT_PENDING).try_exists()?;
    // A freshly formatted volume is not quite empty.
    let mut names = fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.file_name()));
    if !half_made && names.any(|name| !name.is_ok_and(|name| name == "lost+found")) {
        return Err(OpenError::Foreign);
    }
    fs::write(path.join(FORMAT_PENDING), format::text(format))?;
    files::sync(&path.join(FORMAT_PENDING))?;
    files::remove_dir_if_present(&path.join(LOG_DIR))?;
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    let mut identity =
        Identity { node_id: node_id.into(), raft_id: (high ^ low).max(1), ..Default::default() };
    fill(&mut identity, &mut SledLog::create(path)?)?;
    save_identity(path, &identity)?;
    fs::rename(path.join(FORMAT_PENDING), path.join(FORMAT))?;
    files::sync(path)?;
    Ok(files::sync(&path.join(".."))?)
}

fn save_identity(path: &Path, identity: &Identity) -> io::Result<()> {
    files::replace(path, IDENTITY, &sealed(&identity.encode_to_vec()))
}
