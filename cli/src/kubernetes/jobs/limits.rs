//! Applies the limits in the chart's values, once a rollout has come far enough.

use anyhow::{Context, ensure};
use fleetcap_proto::{Version, v1::GetStatusResponse};
use tokio::time::sleep;

use super::{POLL_INTERVAL, START_TIMEOUT, wait_for};
use crate::{apply, limit};

pub async fn run(args: apply::Args) -> anyhow::Result<()> {
    let limits: Vec<_> = limit::file::read(&args.file)?.into_iter().map(|(_, limit)| limit).collect();
    let can_take_them = |status: &GetStatusResponse| {
        // An old node may not know this job's token. One that is down matters only to limits that need its upgrade.
        let mut running = status.members.iter().filter(|member| member.reachable != Some(false));
        let is_rolled_out = running.all(|member| member.newest_cluster_version >= Some(Version::NEWEST.0));
        ensure!(is_rolled_out, "some nodes have yet to be upgraded");
        limit::check_fits(status, &limits)
    };
    wait_for(&args.client.server, START_TIMEOUT, can_take_them)
        .await
        .context("the limits were not applied")?;
    // A change of leader, as in a rollout, can cut a request off.
    for _ in 0..3 {
        match apply::run(args.clone()).await {
            Ok(_) => return Ok(()),
            Err(_) => sleep(2 * POLL_INTERVAL).await,
        }
    }
    apply::run(args).await.map(drop)
}
