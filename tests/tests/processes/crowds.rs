//! Very many agents or watchers on one node.

use std::collections::BTreeSet;

use fleetcap_proto::v1::{
    lease_service_client::LeaseServiceClient, limit_service_client::LimitServiceClient, *,
};
use fleetcap_tests::real::*;
use rustix::process::Signal;
use tokio::{sync::mpsc, task::JoinSet};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;

use crate::FLEETCAP;

#[tokio::test]
async fn thousands_of_agents_on_one_relays_connection_outlast_a_pause_of_the_leader() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let node = &fleet.cluster.nodes[0];
    let (mut relay, mut agents) = (LeaseServiceClient::new(channel(&node.grpc)), Vec::new());
    for agent_id in 0..5_000 {
        let (requests, unsent) = mpsc::channel(1);
        let mut responses = relay.hold(ReceiverStream::new(unsent)).await.unwrap().into_inner();
        let Some(ToAgent::Hello(hello)) = responses.message().await.unwrap().unwrap().message else {
            panic!()
        };
        agents.push((
            requests,
            responses,
            Attach { agent_id, term: hello.term, epoch: 1, ..Default::default() },
        ));
    }
    let process = node.process.as_ref().unwrap();
    process.signal(Signal::STOP);
    for round in 0..2 {
        for (requests, _, attach) in &agents {
            let message =
                if round == 0 { ToLeader::Attach(attach.clone()) } else { ToLeader::Renew(Renew::default()) };
            within(requests.send(HoldRequest { message: Some(message) })).await.unwrap();
        }
    }
    tokio::time::sleep(std::time::Duration::from_millis(800)).await;
    process.signal(Signal::CONT);
    for (_, responses, _) in &mut agents {
        let answer = within(responses.message()).await.unwrap().unwrap().message;
        assert!(matches!(answer, Some(ToAgent::Renewed(_))), "{answer:?}");
    }
}

async fn apply_limits(fleet: &Fleet, count: usize, cap: u32) {
    let limit =
        |n: usize| SetLimitRequest { name: n.to_string(), max_concurrent: Some(cap), ..Default::default() };
    let request = ApplyLimitsRequest { limits: (0..count).map(limit).collect(), ..Default::default() };
    fleet.limits().await.apply_limits(request).await.unwrap();
}

#[tokio::test]
async fn each_of_many_watchers_gets_every_limit_and_every_change_on_any_node() {
    const LIMITS: usize = 1_000;
    let fleet = Fleet::start(FLEETCAP, 3).await;
    apply_limits(&fleet, LIMITS, 1).await;
    let mut watchers = JoinSet::new();
    for node in fleet.cluster.nodes.iter().cycle().take(60) {
        let mut service = LimitServiceClient::new(channel(&node.grpc));
        let mut watch = service.watch_limits(WatchLimitsRequest::default()).await.unwrap().into_inner();
        watchers.spawn(async move {
            let mut raised = BTreeSet::new();
            while raised.len() < LIMITS {
                let limits = watch.message().await.unwrap().unwrap().limits.into_iter();
                raised.extend(limits.filter(|limit| limit.max_concurrent() == 2).map(|limit| limit.name));
            }
        });
    }
    apply_limits(&fleet, LIMITS, 2).await;
    within(watchers.join_all()).await;
}

#[tokio::test]
async fn a_watcher_that_stops_reading_is_dropped() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    apply_limits(&fleet, 20_000, 1).await;
    let node = &fleet.cluster.nodes[0];
    let mut service =
        LimitServiceClient::new(node.grpc.endpoint().initial_stream_window_size(65_535).connect_lazy());
    let mut watch = service.watch_limits(WatchLimitsRequest::default()).await.unwrap().into_inner();
    eventually("it to be dropped", || node.log().contains("dropped a watcher")).await;
    let end = loop {
        if let Err(status) = within(watch.message()).await {
            break status;
        }
    };
    assert_eq!((end.code(), end.message().contains("too far behind")), (Code::ResourceExhausted, true));
}
