//! Keeps the last few backups in a directory.

use std::{fs, num::NonZero, path::PathBuf, time::SystemTime};

use anyhow::Context;

use crate::{
    backup::{BackupArgs, back_up},
    connection::ServerArgs,
    output::say,
};

const SUFFIX: &str = ".backup";

#[derive(clap::Args)]
pub struct Args {
    dir: PathBuf,
    /// Each file's name starts with it
    #[arg(long)]
    release: String,
    #[arg(long)]
    keep: NonZero<usize>,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn run(Args { dir, release, keep, server }: Args) -> anyhow::Result<()> {
    // Some file systems take no colon.
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "_");
    back_up(BackupArgs { file: dir.join(format!("{release}-{now}{SUFFIX}")), server }).await?;

    let time_of = |name: &str| {
        let time = name.strip_prefix(&release)?.strip_prefix('-')?.strip_suffix(SUFFIX)?;
        humantime::parse_rfc3339(&time.replace('_', ":")).ok()
    };
    let names = fs::read_dir(&dir)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut own: Vec<_> = names.filter_map(|name| Some((time_of(&name)?, name))).collect();
    own.sort();
    for (_, name) in own.iter().rev().skip(keep.get()) {
        fs::remove_file(dir.join(name)).with_context(|| format!("cannot delete {name}"))?;
        say(&format!("deleted {name}"))?;
    }
    Ok(())
}
