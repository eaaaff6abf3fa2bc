//! Pods of every kind under one cap.

use std::time::Duration;

use axum::{Router, routing::get};
use fleetcap_tests::real::{web::WebServer, *};
use serde_json::json;
use tokio::task::JoinSet;

use crate::{FLEETCAP, pod::Sdk};

const CAP: u32 = 10;
const CALL_MS: u64 = 40;
const NAMES: [&str; 4] = ["Rust", "Python", "Dotnet", "sidecar"];

/// Waits until every kind of pod has had calls at the vendor, and many have ended.
async fn all_are_served(fleet: &Fleet) {
    for name in NAMES {
        eventually(name, || fleet.vendor.counts().of(name) > 0).await;
    }
    fleet.serve_calls(300).await;
}

#[tokio::test]
#[ignore = "needs Python, maturin and .NET"]
async fn the_vendor_never_sees_more_than_the_cap_through_scale_out_and_a_leader_kill() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(CAP).await;
    let vendor = fleet.vendor.address();
    let pass_on =
        async move || Caller::new(vendor, "sidecar").call(Duration::from_millis(CALL_MS)).await.unwrap();
    let front = WebServer::start(Router::new().route("/", get(pass_on))).await;

    let (mut pods, mut sidecars, mut callers) = (Vec::new(), Vec::new(), JoinSet::new());
    for _ in 0..2 {
        for sdk in [Sdk::Rust, Sdk::Python, Sdk::Dotnet] {
            let pod = pods.push_mut(sdk.pod_with(&fleet, json!({ "name": format!("{sdk:?}") })));
            for _ in 0..CAP {
                pod.begin(json!({ "ms": CALL_MS, "max_wait": 1, "repeat": true })).await;
            }
        }
        let sidecar =
            sidecars.push_mut(fleet.sidecar(&format!("--upstream {} --max-wait 1s", front.url(""))).await);
        for address in std::iter::repeat_n(sidecar.address.clone(), CAP as usize) {
            callers.spawn(async move { while http_get(&address, "/").await.is_some() {} });
        }
        all_are_served(&fleet).await;
    }
    fleet.limit_when("every pod to have a lease", |limit| limit.pods() == 8).await;

    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;
    fleet.limit().await;
    all_are_served(&fleet).await;
    assert_eq!(fleet.vendor.counts().peak, CAP);
}
