//! Reads a file that a command was given.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, ensure};

/// `-` is standard input.
pub fn read(path: &Path, max_bytes: usize) -> anyhow::Result<Vec<u8>> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let source: io::Result<Box<dyn Read>> = if path == Path::new("-") {
        Ok(Box::new(io::stdin()))
    } else {
        File::open(path).map(|file| Box::new(file) as _)
    };
    source
        .and_then(|source| source.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() <= max_bytes, "{name} is larger than {} MiB", max_bytes >> 20);
    Ok(bytes)
}
