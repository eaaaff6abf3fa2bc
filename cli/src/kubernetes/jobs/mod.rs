//! What the chart's hooks and scheduled jobs run. Each can be run again at any time.

mod backups;
mod limits;
mod members;
mod secrets;

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use fleetcap_proto::{
    v1::{GetStatusRequest, GetStatusResponse, cluster_service_client::ClusterServiceClient},
    words::MemberRole,
};
use http::StatusCode;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Release;
use crate::{
    apply, cluster,
    connection::{ServerArgs, explain},
    limit,
    serve::callers,
};

/// Less than Helm's own five minutes, so that the reason is seen.
const START_TIMEOUT: Duration = Duration::from_secs(240);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_REPLICAS: usize = 5;

#[derive(clap::Subcommand)]
pub enum Job {
    /// Before Helm changes anything: check the values and the members, make the Secrets, and shrink the cluster
    Prepare {
        release: String,
        #[arg(long)]
        limits: PathBuf,
        /// One that does not exist is skipped, since its Secret may be about to be made
        #[arg(long)]
        callers: Vec<PathBuf>,
        #[command(flatten)]
        secrets: secrets::Args,
        #[command(flatten)]
        members: members::Args,
    },
    /// Renew the certificates that are due, hand out the CA, and have the nodes' volumes brought up to date
    Refresh {
        release: String,
        #[command(flatten)]
        secrets: secrets::Args,
    },
    /// Wait for the cluster, and apply the limits
    Apply(apply::Args),
    /// Wait until every replica is a voter that the leader can reach
    Test {
        #[arg(long)]
        replicas: usize,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// Write a backup, and delete the oldest
    Backup(backups::Args),
}

pub async fn run(job: Job) -> anyhow::Result<()> {
    match job {
        Job::Prepare { release, limits, mut callers, secrets, members } => {
            limit::file::read(&limits).context("the value limits")?;
            callers.retain(|path| path.exists());
            callers::read(&callers).context("the callers")?;
            let release = Release::new(release)?;
            let set = release.stateful_set().await?;
            secrets::make(&release, &secrets, set.as_ref()).await?;
            match set {
                Some(set) => members::prepare(&release, &members, set).await,
                None => Ok(()),
            }
        }
        Job::Refresh { release, secrets } => {
            let release = Release::new(release)?;
            secrets::make(&release, &secrets, None).await?;
            touch_pods(&release).await
        }
        Job::Apply(args) => limits::run(args).await,
        Job::Test { replicas, server } => {
            let is_whole = |status: &GetStatusResponse| {
                let voters = status
                    .members
                    .iter()
                    .filter(|member| member.reachable() && !member.is(MemberRole::Learner));
                let names: Vec<_> = voters.map(|member| &member.node_id).collect();
                let (members, is_whole) = (status.members.len(), names.len() == replicas);
                ensure!(
                    is_whole && members == replicas,
                    "there are {replicas} replicas and {members} members, of which {names:?} vote"
                );
                Ok(())
            };
            print!("{}", cluster::describe(&wait_for(&server, START_TIMEOUT / 4, is_whole).await?));
            Ok(())
        }
        Job::Backup(args) => backups::run(args).await,
    }
}

/// Gives the leader's status once it passes `check`, or else the last reason why not.
async fn wait_for(
    server: &ServerArgs,
    time_limit: Duration,
    check: impl Fn(&GetStatusResponse) -> anyhow::Result<()>,
) -> anyhow::Result<GetStatusResponse> {
    let began = Instant::now();
    loop {
        let attempt = async {
            let mut service = ClusterServiceClient::new(server.connect().await?);
            let status = service.get_status(GetStatusRequest {}).await.map_err(explain)?.into_inner();
            ensure!(!status.leader.is_empty(), "the cluster has no leader");
            check(&status).map(|()| status)
        };
        match attempt.await {
            Err(_) if began.elapsed() < time_limit => sleep(POLL_INTERVAL).await,
            outcome => return outcome,
        }
    }
}

/// The kubelet takes up to 90 s to bring a changed Secret or ConfigMap to a pod, unless the pod itself changes.
async fn touch_pods(release: &Release) -> anyhow::Result<()> {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    for pod in (0..MAX_REPLICAS).map(|ordinal| release.api.path("pods", &release.pod_name(ordinal))) {
        match release
            .api
            .merge(&pod, json!({ "metadata": { "annotations": { "fleetcap/refreshed": now } } }))
            .await
        {
            Err(error) if error.status != Some(StatusCode::NOT_FOUND) => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}
