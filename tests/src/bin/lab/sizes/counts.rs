//! Adds one thing after another until the cluster refuses.

use std::time::Duration;

use fleetcap_proto::v1::{
    cluster_service_client::ClusterServiceClient, lease_service_client::LeaseServiceClient,
    limit_service_client::LimitServiceClient, *,
};
use fleetcap_sdk::Client;
use fleetcap_tests::{real::*, sim::secs};
use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::{agents::Agents, scale::create_limits};

/// Under what one agent may have.
const KEYS_PER_POD: usize = 26_000;

/// Gives how many were added, and why the next was not.
async fn fill(mut add: impl AsyncFnMut(usize) -> Result<(), Status>) -> String {
    for count in 0.. {
        if let Err(status) = add(count).await {
            return format!("{count}, and then {:?}", status.message());
        }
    }
    unreachable!()
}

pub async fn nodes(fleet: &mut Fleet) -> String {
    let mut service = ClusterServiceClient::new(fleet.cluster.connect().await.unwrap());
    fill(async |count| {
        if count < fleet.cluster.nodes.len() {
            return Ok(());
        }
        let join = format!("--join={}", fleet.cluster.nodes[0].grpc);
        let node = fleet.cluster.plan_node(&crate::program(), (count + 1).to_string(), free_address());
        node.flags = vec![join];
        node.start().unwrap();
        wait_for("the node", async || http_get(&node.http, "/healthz").await).await;
        let request = AddMemberRequest { node_id: node.id.clone(), address: node.grpc.to_string() };
        service.add_member(request).await.map(drop)
    })
    .await
}

pub async fn watches(fleet: &mut Fleet) -> String {
    let (mut service, mut open) = (fleet.limits().await, Vec::new());
    fill(async |_| service.watch_limits(WatchLimitsRequest::default()).await.map(|watch| open.push(watch)))
        .await
}

/// On a node of its own, whose syncs take 3 s.
pub async fn waiting_requests(_: &mut Fleet) -> String {
    let scripts = tempfile::tempdir().unwrap();
    let slow =
        Fleet::start(crate::slow_disk::program(&crate::program(), scripts.path(), "fdatasync", secs(3)), 1)
            .await;
    let (service, mut requests) =
        (LimitServiceClient::new(channel(&slow.cluster.nodes[0].grpc)), JoinSet::new());
    for mut service in std::iter::repeat_n(service, 11_000) {
        let request = SetLimitRequest { name: LIMIT.into(), max_concurrent: Some(1), ..Default::default() };
        requests.spawn(async move { service.set_limit(request).await.err().map(|status| status.code()) });
    }
    let outcomes = requests.join_all().await;
    format!("{} of 11000 taken", outcomes.iter().filter(|it| **it != Some(Code::ResourceExhausted)).count())
}

pub async fn all_overrides(fleet: &mut Fleet) -> String {
    let mut service = fleet.limits().await;
    let key_overrides = (0..90).map(|key| (format!("{key:0256}"), 1)).collect();
    let request = SetLimitRequest { max_concurrent: Some(1), key_overrides, ..Default::default() };
    let set = async |n: usize| {
        service.set_limit(SetLimitRequest { name: n.to_string(), ..request.clone() }).await.map(drop)
    };
    format!("limits with 23 KiB each: {}", fill(set).await)
}

pub async fn limits(fleet: &mut Fleet) -> String {
    create_limits(fleet, 99_990).await;
    let mut service = fleet.limits().await;
    fill(async |count: usize| {
        let request =
            SetLimitRequest { name: format!("x{count}"), max_concurrent: Some(1), ..Default::default() };
        // The pod's limit is one too.
        if count <= 99_990 { Ok(()) } else { service.set_limit(request).await.map(drop) }
    })
    .await
}

/// Bare streams on one connection, which renew nothing: `lab scale` has whole agents.
pub async fn agents(fleet: &mut Fleet) -> String {
    let node = &fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()];
    let (mut service, mut open) = (LeaseServiceClient::new(channel(&node.grpc)), Vec::new());
    let reached = fill(async |_| {
        let (requests, unsent) = mpsc::channel::<HoldRequest>(1);
        let mut responses = service.hold(ReceiverStream::new(unsent)).await?.into_inner();
        responses.message().await?;
        open.push((requests, responses));
        Ok(())
    });
    format!("streams beside the pod's: {}", reached.await)
}

pub async fn leases(fleet: &mut Fleet, agents: usize, limits: usize) -> String {
    create_limits(fleet, limits).await;
    let (mut agents, mut last) = (Agents::start(&fleet.cluster, agents, limits, limits, None), [0; 2]);
    loop {
        sleep(secs(15)).await;
        let [leased, lapsed] = agents.count().await;
        if std::mem::replace(&mut last, [leased, lapsed])[0] == leased {
            return format!("{leased} beside the pod's, of which {lapsed} lapsed");
        }
    }
}

/// Each key keeps one call running.
pub async fn keys(fleet: &mut Fleet, limits: usize) -> String {
    for name in (0..limits).map(|limit| limit.to_string()) {
        let request = SetLimitRequest { name, max_concurrent: Some(1_000_000), ..Default::default() };
        fleet.limits().await.set_limit(request).await.unwrap();
    }
    let mut permits = Vec::new();
    for pod in 0.. {
        let bulkhead = Client::new(fleet.cluster.servers()).unwrap().bulkhead((pod % limits).to_string());
        let bulkhead = bulkhead.with_borrow_wait(Duration::from_secs(10));
        for keys in (0..KEYS_PER_POD).collect::<Vec<_>>().chunks(1_000) {
            let handles = keys.iter().map(|key| bulkhead.clone().with_key(format!("{pod}-{key}")));
            let calls: JoinSet<_> = handles.map(|it| async move { (it.acquire().await, it) }).collect();
            let (admitted, refused): (Vec<_>, Vec<_>) =
                calls.join_all().await.into_iter().partition(|it| it.0.is_ok());
            permits.extend(admitted);
            if let Some((Err(refusal), _)) = refused.first() {
                let lost = permits.iter().filter(|(permit, _)| permit.as_ref().is_ok_and(|it| it.is_lost()));
                return format!(
                    "{}, and then {}; {} lost",
                    permits.len(),
                    refusal.reason().as_str(),
                    lost.count()
                );
            }
        }
    }
    unreachable!()
}
