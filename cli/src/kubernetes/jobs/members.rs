//! Refuses a change to the StatefulSet that could take the quorum, and removes the members that it would stop.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{bail, ensure};
use fleetcap_proto::v1::{RemoveMemberRequest, cluster_service_client::ClusterServiceClient};
use tokio::time::{Instant, sleep};

use super::{POLL_INTERVAL, wait_for};
use crate::{
    connection::{ServerArgs, explain},
    kubernetes::{
        Release,
        release::{Pod, StatefulSet},
    },
    output::say,
};

/// For pods that are only starting, as just after an install or in an earlier rollout.
const READY_TIMEOUT: Duration = Duration::from_secs(45);
const LEADER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[group(id = "members")]
pub struct Args {
    #[arg(long)]
    replicas: usize,
    /// The pods are to have a machine each
    #[arg(long)]
    apart: bool,
    /// A pod that may be down
    #[arg(long)]
    ignore_down: Vec<String>,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn prepare(release: &Release, args: &Args, set: StatefulSet) -> anyhow::Result<()> {
    let pods = pods(release, &set).await?;
    if args.apart {
        check_apart(release, &pods[..args.replicas.min(pods.len())])?;
    }
    // New pods are started first, and the rollout waits for them, but the old nodes would not add them.
    let all_follow = pods.iter().flatten().all(Pod::follows_replicas);
    ensure!(
        all_follow || set.replicas() == args.replicas,
        "some pods are from chart 0.1.0; finish an upgrade with replicas at {}, and then change it",
        set.replicas()
    );
    until_none_is_down(release, args).await?;
    release.record_replicas(args.replicas, &set).await?;
    if args.replicas < set.replicas()
        && release.record().await?.cluster_id.is_some()
        && let Err(problem) = shrink(release, args).await
    {
        // Any that were removed then come back.
        release.record_replicas(set.replicas(), &set).await?;
        return Err(problem.context("cannot shrink the cluster, so the StatefulSet is unchanged"));
    }
    Ok(())
}

/// By ordinal.
async fn pods(release: &Release, set: &StatefulSet) -> anyhow::Result<Vec<Option<Pod>>> {
    let mut pods = Vec::new();
    for ordinal in 0..set.replicas() {
        pods.push(release.pod(ordinal).await?);
    }
    Ok(pods)
}

/// A pod whose volume is on the machine that it shares could never start again.
fn check_apart(release: &Release, pods: &[Option<Pod>]) -> anyhow::Result<()> {
    let mut by_machine = BTreeMap::new();
    for (ordinal, pod) in pods.iter().enumerate() {
        if let Some(machine) = pod.as_ref().and_then(|pod| pod.0["spec"]["nodeName"].as_str())
            && let Some(other) = by_machine.insert(machine, ordinal)
        {
            let [first, second] = [other, ordinal].map(|ordinal| release.pod_name(ordinal));
            bail!(
                "{first} and {second} are both on {machine}; set spreadAcrossMachines to ScheduleAnyway, or move one first"
            );
        }
    }
    Ok(())
}

async fn until_none_is_down(release: &Release, args: &Args) -> anyhow::Result<()> {
    let began = Instant::now();
    loop {
        let Some(set) = release.stateful_set().await? else { return Ok(()) };
        // An upgrade that failed may have removed some already.
        let staying = set.members(&release.record().await?).min(args.replicas);
        let down = down(&set, &pods(release, &set).await?, staying).into_iter();
        let down: Vec<_> = down
            .map(|ordinal| release.pod_name(ordinal))
            .filter(|name| !args.ignore_down.contains(name))
            .collect();
        if down.is_empty() {
            return Ok(());
        }
        ensure!(
            began.elapsed() < READY_TIMEOUT,
            "not ready: {}. A rollout now could leave no quorum, so nothing was changed. Bring it back, or go on \
             with --set 'ignoreDownMembers={{{}}}', or with --no-hooks for a rollback. Each pod that the quorum \
             needs then waits ten minutes for it, and stops regardless",
            down.join(", "),
            down.join(",")
        );
        sleep(POLL_INTERVAL).await;
    }
}

/// The pods that stand in the way of a change to `replicas` pods.
fn down(set: &StatefulSet, pods: &[Option<Pod>], replicas: usize) -> Vec<usize> {
    let is_ready = |ordinal: &usize| pods[*ordinal].as_ref().is_some_and(Pod::is_ready);
    // With no quorum there is none to keep, and the change may be the cure.
    if !(0..pods.len()).any(|ordinal| is_ready(&ordinal)) {
        return Vec::new();
    }
    // A rollout begins with the last pod. If that one has failed, the next rollout replaces it before any other.
    let (current, update) = (&set.0["status"]["currentRevision"], &set.0["status"]["updateRevision"]);
    let is_updated = |pod: &Pod| pod.0["metadata"]["labels"]["controller-revision-hash"] == *update;
    let is_stuck = current != update && pods.last().and_then(Option::as_ref).is_some_and(is_updated);
    let checked = (pods.len() - usize::from(is_stuck)).min(replicas);
    (0..checked).filter(|ordinal| !is_ready(ordinal)).collect()
}

/// Those that are down go first, since the rest can always spare them.
async fn shrink(release: &Release, args: &Args) -> anyhow::Result<()> {
    loop {
        let members = wait_for(&args.server, LEADER_TIMEOUT, |_| Ok(())).await?.members.into_iter();
        let leaving = members.filter(|member| release.ordinal_of(&member.node_id) >= Some(args.replicas));
        let Some(member) = leaving.rev().min_by_key(|member| member.reachable()) else { return Ok(()) };
        let request = RemoveMemberRequest { node_id: member.node_id.clone() };
        ClusterServiceClient::new(args.server.connect().await?)
            .remove_member(request)
            .await
            .map_err(explain)?;
        say(&format!("removed {}", member.node_id))?;
    }
}

#[test]
fn a_pod_that_is_down_stands_in_the_way_unless_the_change_is_its_cure() {
    use serde_json::json;
    // A capital is a pod that is ready, and n is one of the new revision.
    let down = |pods: &str, update: &str, replicas| {
        let pod = |letter: char| {
            let labels = json!({ "controller-revision-hash": letter.to_ascii_lowercase() });
            let conditions =
                json!([{ "type": "Ready", "status": if letter.is_uppercase() { "True" } else { "False" } }]);
            (letter != '-').then(|| {
                Pod(json!({ "metadata": { "labels": labels }, "status": { "conditions": conditions } }))
            })
        };
        let set = StatefulSet(json!({ "status": { "currentRevision": "o", "updateRevision": update } }));
        down(&set, &pods.chars().map(pod).collect::<Vec<_>>(), replicas)
    };
    assert_eq!([down("oOO", "o", 3), down("O-O", "o", 5), down("OOo", "o", 3)], [[0], [1], [2]]);
    assert_eq!([down("oOn", "n", 3), down("OnN", "n", 3), down("OOo", "n", 3)], [[0], [1], [2]]);
    for (pods, update, replicas) in
        [("OOO", "o", 3), ("OOn", "n", 3), ("ooo", "o", 3), ("OOOo-", "o", 3), ("", "o", 3)]
    {
        assert_eq!(down(pods, update, replicas), [0; 0], "{pods}");
    }
}
