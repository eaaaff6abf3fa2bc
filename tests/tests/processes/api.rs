//! The gRPC API, on the leader and through followers.

use fleetcap_proto::v1::{
    lease_service_client::LeaseServiceClient, limit_service_client::LimitServiceClient, *,
};
use fleetcap_sdk::Reason;
use fleetcap_tests::real::*;
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};
use tonic::{Code, Streaming};

use crate::{FLEETCAP, take, text, until_refused};

fn set(name: &str, cap: u32) -> SetLimitRequest {
    SetLimitRequest { name: name.into(), max_concurrent: Some(cap), ..Default::default() }
}

async fn until_seen(
    watch: &mut Streaming<WatchLimitsResponse>,
    wanted: impl Fn(&WatchLimitsResponse) -> bool,
) -> usize {
    let mut batches = 1;
    while !wanted(&within(watch.message()).await.unwrap().unwrap()) {
        batches += 1;
    }
    batches
}

#[tokio::test]
async fn every_node_reads_at_once_what_any_other_wrote() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    let mut nodes: Vec<_> =
        fleet.cluster.nodes.iter().map(|node| LimitServiceClient::new(channel(&node.grpc))).collect();
    for cap in 0..30 {
        nodes[cap % 3].set_limit(set(LIMIT, cap as u32)).await.unwrap();
        let read = nodes[(cap + 1) % 3].get_limit(GetLimitRequest { name: LIMIT.into() }).await.unwrap();
        assert_eq!(read.into_inner().limit.unwrap().max_concurrent(), cap as u32);
    }
}

#[tokio::test]
async fn a_leader_without_its_followers_answers_no_read() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(1).await;
    let leader = fleet.cluster.leader().await.unwrap();
    for follower in [1, 2] {
        fleet.cluster.nodes[(leader + follower) % 3].process.as_ref().unwrap().signal(Signal::STOP);
    }
    let mut service = LimitServiceClient::new(channel(&fleet.cluster.nodes[leader].grpc));
    let status = service.get_limit(GetLimitRequest { name: LIMIT.into() }).await.unwrap_err();
    assert!(status.code() == Code::Unavailable && status.message().contains("no leader"), "{status}");
    assert!(text(&fleet.cli(&["cluster", "status"]).await.stdout).contains("no leader"));
}

#[tokio::test]
async fn set_changes_only_what_it_is_given_and_list_pages() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let mut service = fleet.limits().await;
    let first = fleet
        .set(SetLimitRequest { grace: seconds(9), on_outage: Some("hold".into()), ..set(LIMIT, 5) })
        .await;
    assert_eq!((first.lease_ttl, first.enforced()), (seconds(10), true));
    let second = fleet.set(SetLimitRequest { clear: vec!["on_outage".into()], ..Default::default() }).await;
    assert_eq!((second.max_concurrent(), second.grace, second.on_outage.as_str()), (5, seconds(9), "stop"));

    let stale = service.set_limit(SetLimitRequest { if_version: Some(first.version), ..set(LIMIT, 6) }).await;
    assert_eq!(stale.unwrap_err().code(), Code::Aborted);
    service.set_limit(SetLimitRequest { if_version: Some(second.version), ..set(LIMIT, 6) }).await.unwrap();

    for name in ["c", "a", "b", "gone"] {
        service.set_limit(set(name, 1)).await.unwrap();
    }
    let delete = DeleteLimitRequest { name: "gone".into(), if_version: None };
    service.delete_limit(delete.clone()).await.unwrap();
    assert_eq!(service.delete_limit(delete).await.unwrap_err().code(), Code::NotFound);
    let mut page_token = String::new();
    for expected in [["a", "b"], ["c", LIMIT]] {
        let page =
            service.list_limits(ListLimitsRequest { page_size: 2, page_token }).await.unwrap().into_inner();
        assert_eq!(page.limits.iter().map(|limit| &limit.name).collect::<Vec<_>>(), expected);
        page_token = page.next_page_token;
    }
    assert_eq!(page_token, "");
}

#[tokio::test]
async fn a_watch_through_a_follower_gives_the_present_state_and_then_changes() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(5).await;
    let leader = fleet.cluster.leader().await.unwrap();
    let mut service = LimitServiceClient::new(channel(&fleet.cluster.nodes[(leader + 1) % 3].grpc));
    let mut watch = service.watch_limits(WatchLimitsRequest::default()).await.unwrap().into_inner();
    assert_eq!(until_seen(&mut watch, |batch| batch.limits[0].max_concurrent() == 5).await, 1);

    let _pod = fleet.pod("busy", 20);
    let is_busy = |lease: &Lease| (lease.permits(), lease.in_flight()) == (5, 5) && lease.demand() > 5;
    until_seen(&mut watch, |batch| batch.limits[0].leases.iter().any(is_busy)).await;
    service.delete_limit(DeleteLimitRequest { name: LIMIT.into(), if_version: None }).await.unwrap();
    until_seen(&mut watch, |batch| batch.deleted == [LIMIT]).await;

    fleet.cluster.nodes[leader].kill().await;
    assert_eq!(within(watch.message()).await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_watcher_that_does_not_read_holds_nothing_up_and_skips_to_the_latest_state() {
    const ROUNDS: u32 = 12;
    let fleet = Fleet::start(FLEETCAP, 1).await;
    // A tiny window, so that the node feels the slow reader at once.
    let slow = fleet.cluster.nodes[0].grpc.endpoint().initial_stream_window_size(64).connect().await.unwrap();
    let mut watch =
        LimitServiceClient::new(slow).watch_limits(WatchLimitsRequest::default()).await.unwrap().into_inner();
    let mut quick =
        fleet.limits().await.watch_limits(WatchLimitsRequest::default()).await.unwrap().into_inner();
    let has = |cap| {
        move |batch: &WatchLimitsResponse| batch.limits.iter().any(|limit| limit.max_concurrent() == cap)
    };
    for cap in 1..=ROUNDS {
        fleet.set_cap(cap).await;
        until_seen(&mut quick, has(cap)).await;
    }
    assert!(until_seen(&mut watch, has(ROUNDS)).await < ROUNDS as usize);
}

#[tokio::test]
async fn lowering_lets_running_calls_finish_and_raising_wakes_waiters() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(50).await;
    let (_client, bulkhead) = fleet.embed("pod").await;
    let mut running = take(&bulkhead, 40).await;

    assert!(!fleet.set_cap(10).await.enforced());
    let draining = fleet
        .limit_when("idle permits to go", |limit| (limit.granted(), limit.in_flight()) == (40, 40))
        .await;
    assert_eq!((draining.promised(), draining.enforced()), (50, false));
    assert!(text(&fleet.cli(&["limit", "get", LIMIT]).await.stdout).contains("draining from 50"));
    assert!(running.iter().all(|permit| !permit.is_lost()));
    running.truncate(20);
    assert_eq!(bulkhead.acquire().await.unwrap_err().reason(), Reason::Full);
    running.truncate(10);
    fleet.limit_when("10 to be enforced", |limit| limit.enforced() && limit.promised() == 10).await;

    fleet.set_cap(0).await;
    running.clear();
    fleet.limit_when("0 to be enforced", |limit| limit.enforced() && limit.granted() == 0).await;
    let patient = bulkhead.with_queue(50, TIMEOUT);
    let waiters: tokio::task::JoinSet<_> =
        std::iter::repeat_n(patient, 50).map(|bulkhead| async move { bulkhead.acquire().await }).collect();
    fleet.limit_when("the waiters", |limit| limit.waiting() == 50).await;
    fleet.set_cap(50).await;
    assert!(waiters.join_all().await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn an_evicted_lease_is_not_renewed_and_a_forced_eviction_frees_its_permits_at_once() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_brief(2).await;
    let (_client, bulkhead) = fleet.embed("pod").await;
    let call = take(&bulkhead, 1).await.remove(0);
    let first = fleet.limit().await.leases[0].id;
    assert!(fleet.cli(&["lease", "evict", &first.to_string()]).await.status.success());
    assert_eq!(fleet.limit().await.leases[0].state, "evicted");
    until_refused(&bulkhead, Reason::NoLease).await;
    within(call.lost()).await;
    drop(call);

    fleet.set(SetLimitRequest { lease_ttl: seconds(3_600), ..Default::default() }).await;
    let mut service = LeaseServiceClient::new(channel(&fleet.cluster.nodes[0].grpc));
    // The longer term may have reached the evicted lease too, which would then never expire in this test.
    let _ = service.evict_lease(EvictLeaseRequest { id: first, force: true }).await;
    let calls = take(&bulkhead, 2).await;
    let second = fleet.limit().await.leases[0].id;
    service.evict_lease(EvictLeaseRequest { id: second, force: true }).await.unwrap();
    within(calls[0].lost()).await;
    let again = service.evict_lease(EvictLeaseRequest { id: second, force: false }).await;
    assert_eq!(again.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn a_node_exports_its_metrics_and_health() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(5).await;
    let (_client, bulkhead) = fleet.embed("pod").await;
    let mut calls = take(&bulkhead, 5).await;
    calls.truncate(3);
    fleet.limit_when("a report", |limit| (limit.in_flight(), limit.granted()) == (3, 5)).await;
    let node = &fleet.cluster.nodes[0];
    assert_eq!(node_metric(node, "fleetcap_raft_is_leader").await, Some(1.0));
    for (name, value) in [("max_concurrent", 5.0), ("granted", 5.0), ("in_flight", 3.0)] {
        assert_eq!(
            node_metric(node, &format!("fleetcap_limit_{name}{{limit=\"vendor\"}}")).await,
            Some(value)
        );
    }
}

#[tokio::test]
async fn reflection_answers_in_its_older_version_too() {
    use tonic_reflection::pb::v1alpha::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let list = Some(MessageRequest::ListServices(String::new()));
    let requests = tokio_stream::once(ServerReflectionRequest { host: String::new(), message_request: list });
    let mut client = ServerReflectionClient::new(channel(&fleet.cluster.nodes[0].grpc));
    let answer = client.server_reflection_info(requests).await.unwrap().into_inner().message().await.unwrap();
    assert!(format!("{answer:?}").contains("fleetcap.v1.LimitService"));
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn grpcurl_lists_sets_reads_and_watches_through_a_follower() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    let follower = &fleet.cluster.nodes[(fleet.cluster.leader().await.unwrap() + 1) % 3].grpc;
    let command = |data: &str, target: &str| {
        let mut command = Process::command("grpcurl".as_ref());
        command
            .arg("-plaintext")
            .args(["-d", data].iter().filter(|_| !data.is_empty()))
            .args([follower.as_str(), target]);
        command
    };
    let grpcurl = async |data, target| {
        let output = within(command(data, target).output()).await.unwrap();
        text(&output.stdout) + &text(&output.stderr)
    };
    let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();

    let services = grpcurl("", "list").await;
    for service in ["v1.LimitService", "v1.LeaseService", "v1.ClusterService", "grpc.health.v1.Health"] {
        assert!(services.contains(service), "{services}");
    }
    assert!(grpcurl("", "fleetcap.v1.ClusterService/GetStatus").await.contains("\"follower\""));
    assert!(grpcurl("", "grpc.health.v1.Health/Check").await.contains("\"SERVING\""));
    let set_limit = "fleetcap.v1.LimitService/SetLimit";
    assert!(grpcurl(r#"{"name":"vendor"}"#, set_limit).await.contains("max_concurrent: it is required"));
    grpcurl(r#"{"name":"vendor","max_concurrent":50,"lease_ttl":"1.5s"}"#, set_limit).await;
    let read = json(&grpcurl(r#"{"name":"vendor"}"#, "fleetcap.v1.LimitService/GetLimit").await);
    assert_eq!((&read["limit"]["maxConcurrent"], &read["limit"]["leaseTtl"]), (&50.into(), &"1.500s".into()));
    assert_eq!(json(&text(&fleet.cli(&["limit", "get", LIMIT, "--output", "json"]).await.stdout)), read);

    let mut watch = command("", "fleetcap.v1.LimitService/WatchLimits")
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    while !within(lines.next_line()).await.unwrap().unwrap().contains("\"maxConcurrent\": 50") {}
    let _pod = fleet.pod("watched", 1);
    while !within(lines.next_line()).await.unwrap().unwrap().contains("\"pod\": \"watched\"") {}
}
