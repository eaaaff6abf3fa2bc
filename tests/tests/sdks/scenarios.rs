//! One list of scenarios, for every SDK.

use fleetcap_proto::v1::{Class, SetLimitRequest};
use fleetcap_tests::real::{secured::Secured, *};
use serde_json::{Value, json};

use crate::{
    FLEETCAP, leases,
    pod::{ScriptedPod, Sdk},
};

macro_rules! for_every_sdk {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[tokio::test]
            async fn rust() {
                super::$scenario(super::Sdk::Rust).await;
            }

            #[tokio::test]
            #[ignore = "needs Python, maturin and .NET"]
            async fn python() {
                super::$scenario(super::Sdk::Python).await;
            }

            #[tokio::test]
            #[ignore = "needs Python, maturin and .NET"]
            async fn dotnet() {
                super::$scenario(super::Sdk::Dotnet).await;
            }
        }
    )*};
}

for_every_sdk!(
    the_cap_holds_and_a_refusal_says_why,
    the_queue_is_bounded_and_served_in_order,
    a_cancelled_waiter_a_cancelled_call_and_a_leak_each_give_one_permit_back,
    classes_and_keys_have_their_own_caps,
    a_cost_is_taken_from_a_linked_rate_and_settled,
    pushback_pauses_the_fleet,
    a_lost_lease_cancels_calls_and_an_outage_cap_admits_some,
    a_secured_cluster_admits_only_the_right_token,
    an_exit_closes_the_lease,
    an_exit_keeps_only_the_permit_of_a_running_call,
    an_exit_ends_with_the_control_plane_down,
);

/// Longer than any test.
const LONG_MS: u64 = 600_000;

/// It waits for room, so that it is admitted however slow the machine is.
fn lasting() -> Value {
    json!({ "ms": LONG_MS, "max_wait": 60 })
}

fn with(mut order: Value, more: Value) -> Value {
    order.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    order
}

fn brief(more: Value) -> Value {
    with(json!({ "ms": 1 }), more)
}

/// The pod has a lease that does not expire during the test.
async fn start(sdk: Sdk, limit: SetLimitRequest) -> (Fleet, ScriptedPod) {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set(SetLimitRequest { lease_ttl: limit.lease_ttl.or(seconds(120)), ..limit }).await;
    let mut pod = sdk.pod(&fleet);
    until(&mut pod, brief(json!({})), "ok").await;
    (fleet, pod)
}

fn cap(calls: u32) -> SetLimitRequest {
    SetLimitRequest { max_concurrent: Some(calls), ..Default::default() }
}

/// Repeats a call until it ends in some way.
async fn until(pod: &mut ScriptedPod, order: Value, ended: &str) -> Value {
    wait_for(ended, async || Some(pod.ask(order.clone()).await).filter(|it| it["ended"] == ended)).await
}

async fn the_cap_holds_and_a_refusal_says_why(sdk: Sdk) {
    let (fleet, mut pod) = start(sdk, cap(2)).await;
    pod.begin(lasting()).await;
    pod.begin(lasting()).await;
    fleet.vendor_sees(&[("pod", 2)]).await;
    let refusal = until(&mut pod, brief(json!({})), "full").await;
    assert_eq!(
        [&refusal["limit"], &refusal["cap"], &refusal["retry_after"]],
        [&json!(LIMIT), &json!("limit"), &json!(null)]
    );
    assert_eq!(
        until(&mut pod, brief(json!({ "limit": "vnedor" })), "unknown_limit").await["limit"],
        "vnedor"
    );
    assert_eq!(fleet.vendor.counts().peak, 2);
}

async fn the_queue_is_bounded_and_served_in_order(sdk: Sdk) {
    let (fleet, mut pod) = start(sdk, cap(1)).await;
    let mut running = pod.begin(lasting()).await;
    fleet.vendor_sees(&[("pod", 1)]).await;
    assert_eq!(pod.call(brief(json!({ "max_wait": 0.05 }))).await, "wait_timeout");
    let mut waiting = Vec::new();
    for queued in 1..=3 {
        waiting.push(pod.begin(with(lasting(), json!({ "queue_limit": 3 }))).await);
        pod.until_metric("queued", queued).await;
    }
    until(&mut pod, brief(json!({ "queue_limit": 3, "max_wait": 60 })), "queue_full").await;
    // Cancelling any but the call that is running would admit no other.
    for (next, admitted) in waiting.into_iter().zip(3..) {
        pod.cancel(std::mem::replace(&mut running, next)).await;
        pod.until_metric("admitted_total", admitted).await;
        fleet.vendor_sees(&[("pod", 1)]).await;
    }
    assert_eq!(fleet.vendor.counts().peak, 1);
}

async fn a_cancelled_waiter_a_cancelled_call_and_a_leak_each_give_one_permit_back(sdk: Sdk) {
    let (fleet, mut pod) = start(sdk, cap(1)).await;
    let running = pod.begin(lasting()).await;
    fleet.vendor_sees(&[("pod", 1)]).await;
    let waiting = pod.begin(lasting()).await;
    pod.until_metric("queued", 1).await;
    pod.cancel(waiting).await;
    pod.until_metric("queued", 0).await;
    pod.cancel(running).await;
    assert_eq!(pod.call(json!({ "leak": true, "max_wait": 60 })).await, "ok");

    pod.begin(lasting()).await;
    pod.until_metric("admitted_total", 4).await;
    fleet.vendor_sees(&[("pod", 1)]).await;
    assert_eq!(pod.call(brief(json!({ "max_wait": 0.3 }))).await, "wait_timeout");
    assert_eq!(fleet.vendor.counts().peak, 1);
}

async fn classes_and_keys_have_their_own_caps(sdk: Sdk) {
    let classes = vec![Class { name: "batch".into(), max: Some(1), ..Default::default() }];
    let (fleet, mut pod) = start(sdk, SetLimitRequest { classes, per_key_max: Some(1), ..cap(10) }).await;
    for name in [json!({ "key": "größe" }), json!({ "key": "b" }), json!({ "class": "batch" })] {
        pod.begin(with(lasting(), name)).await;
    }
    fleet.vendor_sees(&[("pod", 3), ("größe", 1), ("b", 1)]).await;
    assert_eq!(until(&mut pod, brief(json!({ "key": "größe" })), "full").await["cap"], "key");
    assert_eq!(until(&mut pod, brief(json!({ "class": "batch" })), "full").await["cap"], "class");
    until(&mut pod, brief(json!({ "class": "bacth" })), "unknown_class").await;
    assert_eq!(pod.call(brief(json!({ "key": "k".repeat(257) }))).await, "invalid_key");
    assert_eq!(fleet.vendor.counts().peak, 3);
}

async fn a_cost_is_taken_from_a_linked_rate_and_settled(sdk: Sdk) {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let (max_rate, counts) = (Some("1000/1h".into()), Some("cost".into()));
    fleet.set(SetLimitRequest { name: "tokens".into(), max_rate, counts, ..Default::default() }).await;
    fleet.set(SetLimitRequest { also: vec!["tokens".into()], ..cap(5) }).await;
    let mut pod = sdk.pod(&fleet);
    until(&mut pod, brief(json!({ "cost": 900, "settle": 300 })), "ok").await;
    assert_eq!(pod.call(brief(json!({ "cost": 700, "max_wait": 60 }))).await, "ok");
    let refusal = until(&mut pod, brief(json!({})), "rate_exceeded").await;
    assert!(refusal["limit"] == "tokens" && refusal["retry_after"].as_f64() > Some(3_000.0), "{refusal}");
    assert_eq!(pod.call(brief(json!({ "cost": 1_001 }))).await, "cost_too_high");
    assert_eq!(fleet.vendor.counts().completed, 2);
}

async fn pushback_pauses_the_fleet(sdk: Sdk) {
    let (fleet, mut pod) = start(sdk, SetLimitRequest { on_pushback: Some("pause".into()), ..cap(5) }).await;
    let mut other = Sdk::Rust.pod(&fleet);
    until(&mut pod, brief(json!({ "pushed_back": 200 })), "ok").await;
    for pod in [&mut pod, &mut other] {
        let wait = until(pod, brief(json!({})), "paused").await["retry_after"].as_f64().unwrap();
        assert!((100.0..=205.0).contains(&wait), "{wait}");
    }
}

async fn a_lost_lease_cancels_calls_and_an_outage_cap_admits_some(sdk: Sdk) {
    let (mut fleet, mut pod) =
        start(sdk, SetLimitRequest { lease_ttl: seconds(3), grace: seconds(1), ..cap(5) }).await;
    let running = pod.begin(lasting()).await;
    fleet.vendor_sees(&[("pod", 1)]).await;
    fleet.cluster.kill().await;
    let mut spared = sdk.pod_with(&fleet, json!({ "name": "spared", "outage_cap": 1 }));
    spared.begin(lasting()).await;
    assert_eq!(pod.answer(running).await["ended"], "lease_lost");
    assert_eq!(pod.call(brief(json!({}))).await, "no_lease");
    fleet.vendor_sees(&[("pod", 0), ("spared", 1)]).await;
    assert_ne!(spared.call(brief(json!({}))).await, "ok");
}

async fn a_secured_cluster_admits_only_the_right_token(sdk: Sdk) {
    let Secured { fleet, authority } = Secured::start(FLEETCAP, 1).await;
    fleet.set_cap(1).await;
    for (caller, server, ended) in [
        ("agent", "node.example", "ok"),
        ("wrong", "node.example", "unauthorized"),
        ("agent", "other.example", "no_lease"),
    ] {
        let [token_file, tls_ca] = [&format!("{caller}.token"), "ca.pem"].map(|name| authority.path(name));
        let options =
            json!({ "name": caller, "token_file": token_file, "tls_ca": tls_ca, "tls_server_name": server });
        until(&mut sdk.pod_with(&fleet, options), brief(json!({})), ended).await;
    }
    assert_eq!(fleet.vendor.counts().peak_of("wrong"), 0);
}

async fn an_exit_closes_the_lease(sdk: Sdk) {
    let (fleet, pod) = start(sdk, cap(5)).await;
    pod.exit().await;
    wait_for("the lease to be closed", async || (leases(&fleet).await == 0).then_some(())).await;
}

async fn an_exit_keeps_only_the_permit_of_a_running_call(sdk: Sdk) {
    let (fleet, mut pod) = start(sdk, SetLimitRequest { per_key_max: Some(1), ..cap(50) }).await;
    for _ in 0..3 {
        pod.begin(with(lasting(), json!({ "key": "a" }))).await;
    }
    pod.until_metric("queued", 2).await;
    fleet.vendor_sees(&[("a", 1)]).await;
    pod.exit().await;
    let limit = fleet.limit_when("idle permits to return", |limit| limit.granted() <= 1).await;
    assert_eq!((limit.granted(), leases(&fleet).await, fleet.vendor.counts().peak), (1, 1, 1));
}

async fn an_exit_ends_with_the_control_plane_down(sdk: Sdk) {
    let (mut fleet, mut pod) = start(sdk, cap(1)).await;
    pod.begin(lasting()).await;
    pod.begin(lasting()).await;
    fleet.vendor_sees(&[("pod", 1)]).await;
    pod.until_metric("queued", 1).await;
    fleet.cluster.kill().await;
    pod.exit().await;
}
