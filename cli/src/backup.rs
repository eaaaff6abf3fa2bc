//! `fleetcap backup` and `fleetcap restore`.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use fleetcap_control_plane::{backup, server::DEFAULT_NODE_ID, store::DataDir};
use fleetcap_proto::v1::{BackupRequest, cluster_service_client::ClusterServiceClient};

use crate::{
    connection::{ServerArgs, explain},
    input,
    output::say,
    serve::parse_node_id,
    values::Time,
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  fleetcap backup limits-$(date +%F).backup")]
pub struct BackupArgs {
    /// It must not exist yet
    pub file: PathBuf,
    #[command(flatten)]
    pub server: ServerArgs,
}

#[derive(clap::Args)]
#[command(after_help = "Example, once every node of the old cluster has been stopped for good:
  fleetcap restore limits.backup --data-dir data-1
  fleetcap serve --data-dir data-1")]
pub struct RestoreArgs {
    /// What `fleetcap backup` wrote, or - for standard input
    file: PathBuf,
    /// The new node's directory. It must be missing or empty
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// The new node's name
    #[arg(long, value_name = "NAME", default_value = DEFAULT_NODE_ID, value_parser = parse_node_id)]
    node_id: String,
    /// How long it grants nothing, so that old leases end [default: the backup's longest (lease_ttl + grace) × 1.02]
    #[arg(long, value_name = "DURATION")]
    wait: Option<Time>,
}

pub async fn back_up(BackupArgs { file, server }: BackupArgs) -> anyhow::Result<()> {
    ensure!(file.symlink_metadata().is_err(), "{file:?} exists; choose another name");
    let mut service = ClusterServiceClient::new(server.connect().await?);
    let (mut pieces, mut bytes) =
        (service.backup(BackupRequest {}).await.map_err(explain)?.into_inner(), Vec::new());
    while let Some(next) = pieces.message().await.map_err(explain)? {
        bytes.extend(next.piece);
    }
    let limits = backup::read(&bytes).context("cannot use what the node sent")?.limit_count();
    write_new(&file, &bytes).with_context(|| format!("cannot write {file:?}"))?;
    say(&format!("backed up {limits} limits to {}", file.display()))
}

pub fn restore(RestoreArgs { file, data_dir, node_id, wait }: RestoreArgs) -> anyhow::Result<()> {
    let contents = backup::read(&input::read(&file, backup::MAX_BYTES)?)
        .with_context(|| format!("cannot restore {file:?}"))?;
    let (limits, safe) = (contents.limit_count(), contents.safe_wait());
    let wait = wait.map_or(safe, |wait| wait.0);
    let for_rates = match (contents.has_rates(), wait.is_zero()) {
        (false, _) => "",
        (true, false) => "; each rate then waits one window more",
        (true, true) => "; a rate holds only if the old cluster has been down for its window too",
    };
    DataDir::restore(&data_dir, &node_id, contents, wait)
        .with_context(|| format!("cannot restore into {data_dir:?}"))?;
    if wait < safe {
        eprintln!(
            "warning: old leases can last {safe:?}; the cap holds only if the old cluster has been down for the difference"
        );
    }
    say(&format!(
        "restored {limits} limits as node {node_id}, which grants nothing until it has led for {wait:?}{for_rates}"
    ))?;
    say(&format!("stop the old cluster for good, and then: fleetcap serve --data-dir {}", data_dir.display()))
}

/// The file appears whole or not at all, and takes no other's place.
fn write_new(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = Path::new(".").join(path.parent().unwrap_or(path));
    let mut file = tempfile::NamedTempFile::new_in(&dir)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    File::open(dir)?.sync_all()
}
