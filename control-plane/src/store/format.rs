//! The file that says which releases can read a data directory. Format N may hold data of cluster version N.

use std::{fs, io, path::Path};

use fleetcap_proto::Version;

use super::files;

pub const FILE: &str = "FORMAT";
const PREFIX: &str = "fleetcap data format ";

pub fn text(format: Version) -> String {
    format!("{PREFIX}{format}\n")
}

pub fn read(dir: &Path) -> io::Result<Version> {
    let text = fs::read_to_string(dir.join(FILE))?;
    let format = text.trim().strip_prefix(PREFIX).and_then(|number| number.parse().ok()).map(Version);
    format
        .filter(|format| *format >= Version::FIRST)
        .ok_or_else(|| files::damaged(format!("{FILE} names no format")))
}

/// Call it before such data is written, so that an older release refuses the directory and never misreads it.
pub fn raise(dir: &Path, format: Version) -> io::Result<()> {
    if format > Version::FIRST && format > read(dir)? {
        files::replace(dir, FILE, text(format).as_bytes())?;
    }
    Ok(())
}
