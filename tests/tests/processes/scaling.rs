//! Pods come, go and change their load.

use std::collections::VecDeque;

use fleetcap_tests::real::{proxy::Proxy, *};

use crate::FLEETCAP;

async fn until_split_evenly(fleet: &Fleet, pods: &[Pod]) {
    let share = 50 / pods.len() as u32;
    fleet.vendor_sees(&pods.iter().map(|pod| (pod.name.as_str(), share)).collect::<Vec<_>>()).await;
}

async fn dismiss(mut pod: Pod) {
    pod.dismiss();
    assert!(within(pod.process.wait()).await.unwrap().success());
}

#[tokio::test]
async fn two_to_ten_to_two_pods_behind_one_address_fill_the_cap_and_never_pass_it() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    let balancer = Proxy::start(fleet.cluster.addresses()).await;
    fleet.set_cap(50).await;
    let mut pods = Vec::new();
    for size in [2, 10, 2] {
        pods.extend((pods.len()..size).map(|name| fleet.pod_at(balancer.address.as_str(), name, 40, 200)));
        for pod in pods.split_off(size) {
            dismiss(pod).await;
        }
        until_split_evenly(&fleet, &pods).await;
        assert!(fleet.vendor.counts().peak <= 50);
        fleet.vendor.reset_peak();
        fleet.serve_calls(250).await;
        assert!((48..=50).contains(&fleet.vendor.counts().peak), "{:?}", fleet.vendor.counts());
    }
    assert_eq!(fleet.limit().await.pods(), 2, "a pod that exits cleanly leaves no lease behind");
}

#[tokio::test]
async fn three_pods_scale_to_thirty_and_are_rolled_under_load() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(50).await;
    let mut pods: VecDeque<_> = (0..3).map(|name| fleet.pod(name, 20)).collect();
    eventually("the cap to fill", || fleet.vendor.counts().in_flight == 50).await;
    pods.extend((3..30).map(|name| fleet.pod(name, 8)));
    for name in 30..60 {
        pods.push_back(fleet.pod(name, 8));
        dismiss(pods.pop_front().unwrap()).await;
    }
    eventually("every pod to be served", || pods.iter().all(|pod| fleet.vendor.counts().of(&pod.name) > 0))
        .await;
    assert_eq!(fleet.vendor.counts().peak, 50);
}

#[tokio::test]
async fn a_killed_pods_permits_go_to_the_others_with_no_operator() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_brief(50).await;
    let (mut doomed, _survivor) = (fleet.pod("doomed", 20), fleet.pod("survivor", 60));
    fleet.vendor_sees(&[("doomed", 20), ("survivor", 30)]).await;
    doomed.process.kill().await;
    fleet
        .limit_when("the pod to be missed", |limit| limit.leases.iter().any(|lease| lease.state == "silent"))
        .await;
    fleet.vendor_sees(&[("survivor", 50)]).await;
    assert_eq!(fleet.vendor.counts().peak, 50);
}

#[tokio::test]
async fn five_permits_follow_the_one_busy_pod_of_forty() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(5).await;
    let mut pods: Vec<_> = (0..40).map(|name| fleet.pod(name, 0)).collect();
    fleet.limit_when("all pods", |limit| limit.pods() == 40).await;
    for busy in [7, 31, 2] {
        pods[busy].set_workers(10).await.unwrap();
        fleet.vendor_sees(&[(&busy.to_string(), 5)]).await;
        pods[busy].set_workers(0).await.unwrap();
    }
    assert_eq!(fleet.vendor.counts().peak, 5);
}

#[tokio::test]
async fn with_more_busy_pods_than_permits_each_gets_a_turn() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(3).await;
    let pods: Vec<_> = (0..10).map(|name| fleet.pod(name, 5)).collect();
    for pod in &pods {
        eventually("a turn", || fleet.vendor.counts().of(&pod.name) > 0).await;
    }
    assert_eq!(fleet.vendor.counts().peak, 3);
}

#[tokio::test]
async fn a_newcomer_gets_what_it_wants_as_the_incumbents_calls_end() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(50).await;
    let mut incumbent = fleet.pod("a", 80);
    fleet.vendor_sees(&[("a", 50)]).await;
    let _newcomer = fleet.pod("b", 10);
    fleet.vendor_sees(&[("a", 40), ("b", 10)]).await;
    assert_eq!(fleet.vendor.counts().peak, 50);
    assert_eq!(
        incumbent.outcomes().await.unwrap().keys().collect::<Vec<_>>(),
        ["full", "ok"],
        "none was cancelled"
    );
}
