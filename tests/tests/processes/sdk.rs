//! The SDK against a real node.

use std::{future::pending, time::Duration};

use fleetcap_proto::v1::{DeleteLimitRequest, SetLimitRequest};
use fleetcap_sdk::{Abort, Client, Permit, Reason, RunError};
use fleetcap_tests::real::*;
use tokio::{task::JoinSet, time::timeout};

use crate::{FLEETCAP, take, until_refused};

const BRIEF: Duration = Duration::from_millis(5);

fn gauge(client: &Client, name: &str) -> f64 {
    metric(&client.metrics(), &format!("fleetcap_{name}{{limit=\"vendor\"}}")).unwrap()
}

#[test]
fn handles_can_cross_threads_and_bad_settings_are_named() {
    fn is_shareable<T: Send + Sync + 'static>() {}
    is_shareable::<(Client, fleetcap_sdk::Bulkhead, Permit, RunError)>();
    assert!(Client::new("no port").unwrap_err().to_string().contains("use HOST:PORT"));
    let long_name = Client::builder().servers(free_address().as_str()).name("x".repeat(129)).build();
    assert!(long_name.unwrap_err().to_string().contains("at most 128"));
}

#[tokio::test]
async fn a_processs_first_call_waits_for_its_first_lease() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(1).await;
    let bulkhead = Client::new(fleet.cluster.servers()).unwrap().bulkhead(LIMIT).with_borrow_wait(TIMEOUT);
    assert_eq!(bulkhead.run(|| async { Err::<(), _>("its own error") }).await, Ok(Err("its own error")));
}

#[tokio::test]
async fn all_handles_on_a_limit_share_one_pool() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(3).await;
    let (client, first) = fleet.embed("pod").await;
    let handles =
        [first.clone().without_timeout(), client.bulkhead(LIMIT), client.clone().bulkhead(LIMIT), first];
    let mut workers = JoinSet::new();
    for bulkhead in handles.into_iter().cycle().take(12) {
        let mut caller = Caller::new(fleet.vendor.address(), "pod");
        workers.spawn(async move { bulkhead.with_queue(12, TIMEOUT).run(|| caller.call(BRIEF * 40)).await });
    }
    assert!(workers.join_all().await.iter().all(|outcome| matches!(outcome, Ok(Ok(())))));
    assert_eq!((fleet.vendor.counts().peak, fleet.limit().await.pods()), (3, 1));
    assert_eq!((gauge(&client, "admitted_total"), gauge(&client, "in_flight")), (12.0, 0.0));
    assert!(gauge(&client, "hold_seconds_sum") >= 0.2 && gauge(&client, "wait_seconds_count") >= 1.0);
}

#[tokio::test]
async fn an_unknown_limit_is_named_and_admits_nothing_until_it_is_created() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let client = Client::new(fleet.cluster.servers()).unwrap();
    let bulkhead = client.bulkhead(LIMIT);
    let refusal = bulkhead.wait_for_lease().await.unwrap_err();
    assert!(
        refusal.reason() == Reason::UnknownLimit && refusal.to_string().contains("\"vendor\""),
        "{refusal}"
    );
    assert!(matches!(bulkhead.run(|| async { panic!("it ran") }).await, Err(RunError::Refused(_))));
    assert_eq!(client.bulkhead("Not A Name").acquire().await.unwrap_err().reason(), Reason::UnknownLimit);

    for _ in 0..2 {
        fleet.set_cap(1).await;
        let call = take(&bulkhead, 1).await;
        fleet
            .limits()
            .await
            .delete_limit(DeleteLimitRequest { name: LIMIT.into(), if_version: None })
            .await
            .unwrap();
        until_refused(&bulkhead, Reason::UnknownLimit).await;
        assert!(!call[0].is_lost());
    }
    wait_for("the lease to be closed", async || {
        (fleet.cli(&["lease", "list", "--output=json"]).await.stdout == b"{}\n").then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_permit_comes_back_exactly_once_however_its_call_ends() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(1).await;
    let (client, bulkhead) = fleet.embed("pod").await;
    let patient = bulkhead.clone().with_queue(1, TIMEOUT);

    let timed_out = patient.clone().with_timeout(BRIEF).run(pending::<()>).await;
    assert_eq!(timed_out, Err(RunError::Aborted(Abort::TimedOut)));
    let (started, has_started) = tokio::sync::oneshot::channel();
    tokio::select! {
        _ = patient.run(|| { started.send(()).unwrap(); pending::<()>() }) => unreachable!(),
        _ = has_started => {}
    }
    let panicking = patient.clone();
    assert!(
        tokio::spawn(async move { panicking.run(|| async { panic!("on purpose") }).await }).await.is_err()
    );

    let held = patient.acquire().await.unwrap();
    assert!(timeout(BRIEF, patient.acquire()).await.is_err(), "it gives up while waiting");
    assert_eq!((gauge(&client, "in_flight"), gauge(&client, "queued")), (1.0, 0.0));
    drop(held);
    let _only = take(&bulkhead, 1).await;
    assert_eq!(bulkhead.try_acquire().unwrap_err().reason(), Reason::Full);
}

#[tokio::test]
async fn a_cancelled_call_keeps_its_permit_for_the_linger() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(1).await;
    let client = Client::builder().servers(fleet.cluster.servers()).cancel_linger(TIMEOUT).build().unwrap();
    let bulkhead = client.bulkhead(LIMIT).with_timeout(BRIEF);
    drop(take(&bulkhead, 1).await);
    assert_eq!(bulkhead.run(pending::<()>).await, Err(RunError::Aborted(Abort::TimedOut)));
    assert_eq!(bulkhead.acquire().await.unwrap_err().reason(), Reason::Full);
}

#[tokio::test]
async fn each_handle_sets_its_own_wait_and_the_queue_is_bounded() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(1).await;
    let (client, jobs) = fleet.embed("pod").await;
    let held = take(&jobs, 1).await;
    assert_eq!(jobs.clone().with_queue(1, BRIEF).acquire().await.unwrap_err().reason(), Reason::WaitTimeout);

    let web = jobs.clone().with_queue(1, TIMEOUT);
    let others = async {
        eventually("a waiter", || gauge(&client, "queued") == 1.0).await;
        assert_eq!(web.acquire().await.unwrap_err().reason(), Reason::QueueFull);
        assert_eq!(jobs.acquire().await.unwrap_err().reason(), Reason::Full);
        drop(held);
    };
    assert!(tokio::join!(web.acquire(), others).0.is_ok());
    assert_eq!(
        metric(&client.metrics(), "fleetcap_rejected_total{limit=\"vendor\",reason=\"queue_full\"}"),
        Some(1.0)
    );
}

#[tokio::test]
async fn shutdown_refuses_new_calls_returns_permits_as_calls_end_and_closes_the_lease() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(5).await;
    let (client, bulkhead) = fleet.embed("pod").await;
    let mut calls = take(&bulkhead, 2).await;
    let drain = async {
        until_refused(&bulkhead, Reason::ShuttingDown).await;
        while !calls.is_empty() {
            fleet.limit_when("idle permits to return", |limit| limit.granted() as usize == calls.len()).await;
            assert!(!calls.pop().unwrap().is_lost());
        }
    };
    within(async { tokio::join!(client.shutdown(), drain) }).await;
    assert_eq!(fleet.limit().await.pods(), 0);
    assert_eq!(client.bulkhead("later").acquire().await.unwrap_err().reason(), Reason::ShuttingDown);

    drop(fleet.embed("dropped without a shutdown").await);
    let expired = async || node_metric(&fleet.cluster.nodes[0], "fleetcap_leases_expired_total").await;
    fleet.limit_when("it to leave", |limit| limit.pods() == 0).await;
    assert_eq!(expired().await, Some(0.0));
}

#[tokio::test]
async fn shutdown_ends_even_when_the_control_plane_is_gone() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(5).await;
    let (client, _bulkhead) = fleet.embed("pod").await;
    fleet.cluster.kill().await;
    within(client.shutdown()).await;
    assert!(!client.is_ready());
}

#[tokio::test]
async fn a_blocked_application_runtime_costs_no_lease() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let (lease_ttl, grace) = (seconds(2), seconds(0));
    fleet.set(SetLimitRequest { max_concurrent: Some(1), lease_ttl, grace, ..Default::default() }).await;
    let (_client, bulkhead) = fleet.embed("pod").await;
    let call = take(&bulkhead, 1).await;
    std::thread::sleep(Duration::from_secs(4));
    assert!(!call[0].is_lost());
}
