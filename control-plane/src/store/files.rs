//! Ordinary files that are synced and carry a checksum.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use crate::checksum::unsealed;

pub fn read_sealed(path: &Path) -> io::Result<Vec<u8>> {
    let name = path.file_name().unwrap_or_default().display();
    let bytes = fs::read(path).map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))?;
    unsealed(&bytes).map(Vec::from).ok_or_else(|| damaged(format!("{name} fails its checksum")))
}

/// After a loss of power the file is as it was or as given, and once this returns it is as given.
pub fn replace(dir: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    // The identity is saved by another thread than snapshots are.
    let temporary = dir.join(if name == super::IDENTITY { "identity.incoming" } else { "incoming" });
    let mut file = File::create(&temporary)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(temporary, dir.join(name))?;
    sync(dir)
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn remove_dir_if_present(path: &Path) -> io::Result<()> {
    if path.try_exists()? { fs::remove_dir_all(path) } else { Ok(()) }
}

pub fn copy_dir(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_dir(&entry.path(), &target)
        } else {
            fs::copy(entry.path(), target).map(drop)
        }
    })
}

pub fn damaged(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.to_string())
}
