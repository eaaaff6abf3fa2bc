//! Classes, keys, observe mode and local caps, against real nodes and a vendor that counts each for itself.

use std::time::Duration;

use fleetcap_proto::v1::{Class, SetLimitRequest};
use fleetcap_sdk::{Bulkhead, Client, Reason};
use fleetcap_tests::real::*;
use tokio::{task::JoinSet, time::sleep};

use crate::{FLEETCAP, take, text, until_refused};

const CALL: Duration = Duration::from_millis(100);

async fn succeeds(fleet: &Fleet, command: &str) -> String {
    let output = fleet.cli(&command.split(' ').collect::<Vec<_>>()).await;
    assert!(output.status.success(), "{}", text(&output.stderr));
    text(&output.stdout)
}

fn keep_calling(workers: &mut JoinSet<()>, fleet: &Fleet, bulkhead: Bulkhead, names: &str) {
    let mut caller = Caller::new(fleet.vendor.address(), names);
    workers.spawn(async move {
        loop {
            if bulkhead.run(|| caller.call(CALL)).await.is_err() {
                sleep(CALL / 5).await;
            }
        }
    });
}

#[tokio::test]
async fn no_cap_of_a_class_or_a_key_is_broken_through_a_leader_kill() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    let classes = "--classes web:reserved=8,lendable=4 --class jobs:max=6";
    succeeds(
        &fleet,
        &format!("limit set vendor --max-concurrent 16 {classes} --per-key-max 5 --key-overrides big=7"),
    )
    .await;
    let mut workers = JoinSet::new();
    for pod in 0..4 {
        let bulkhead = fleet.embed(&pod.to_string()).await.1.with_queue(5, TIMEOUT);
        for (class, key) in
            ["web", "jobs"].into_iter().flat_map(|class| ["big", "a", "b"].map(|key| (class, key)))
        {
            let handle = bulkhead.clone().with_class(class).with_key(key);
            (0..3)
                .for_each(|_| keep_calling(&mut workers, &fleet, handle.clone(), &format!("{class} {key}")));
        }
    }
    fleet.serve_calls(400).await;
    let shown = succeeds(&fleet, "limit get vendor").await;
    assert!(
        ["CLASS", "jobs ", "(none)", "KEY (3 in use)", "big "].iter().all(|word| shown.contains(word)),
        "{shown}"
    );
    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;
    fleet.serve_calls(800).await;

    let counts = fleet.vendor.counts();
    assert_eq!(counts.peak, 16);
    for (name, cap) in [("jobs", 6), ("big", 7), ("a", 5), ("b", 5)] {
        assert!((cap - 2..=cap).contains(&counts.peak_of(name)), "{name}: {}", counts.peak_of(name));
    }
    let leader = &fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()];
    assert!(node_metric(leader, "fleetcap_class_granted{class=\"web\",limit=\"vendor\"}").await.is_some());
}

#[tokio::test]
async fn a_reservation_is_there_at_once_and_the_lent_part_when_the_borrowers_calls_end() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let web = Class { name: "web".into(), reserved: Some(6), lendable: Some(4), ..Default::default() };
    fleet.set(SetLimitRequest { max_concurrent: Some(8), classes: vec![web], ..Default::default() }).await;
    let ((_, one), (_, other), (client, web)) =
        (fleet.embed("1").await, fleet.embed("2").await, fleet.embed("3").await);
    let borrowed = [take(&one, 3).await, take(&other, 3).await];
    assert!(one.acquire().await.is_err());

    let web = web.with_class("web").with_queue(6, TIMEOUT);
    let _unlent = [web.acquire().await.unwrap(), web.acquire().await.unwrap()];
    let queued = || metric(&client.metrics(), "fleetcap_queued{class=\"web\",limit=\"vendor\"}");
    let end_calls = async {
        eventually("a waiter", || queued() == Some(1.0)).await;
        assert!(
            metric(&client.metrics(), "fleetcap_oldest_wait_seconds{class=\"web\",limit=\"vendor\"}")
                > Some(0.0)
        );
        assert!(borrowed.iter().flatten().all(|call| !call.is_lost()));
        drop(borrowed);
    };
    let (_lent, ()) = tokio::join!(take(&web, 4), end_calls);
    let _unreserved = take(&one, 2).await;
    assert_eq!(other.with_borrow_wait(TIMEOUT).acquire().await.unwrap_err().reason(), Reason::Full);
    let granted = fleet.limit().await.class_usage.iter().map(|class| class.granted()).collect::<Vec<_>>();
    assert_eq!(granted, [2, 6]);
}

#[tokio::test]
async fn mistakes_in_a_class_or_a_key_have_reasons_of_their_own_and_no_key_is_a_label() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(2).await;
    let (client, bulkhead) = fleet.embed("pod").await;
    let patient = bulkhead.with_queue(1, TIMEOUT);
    let reason = async |bulkhead: Bulkhead| bulkhead.acquire().await.unwrap_err().reason();
    assert_eq!(reason(patient.clone().with_class("web")).await, Reason::UnknownClass);
    assert_eq!(reason(patient.clone().with_class("Not A Name").with_key("k")).await, Reason::UnknownClass);
    assert_eq!(reason(patient.clone().with_key("k".repeat(257))).await, Reason::InvalidKey);

    succeeds(&fleet, "limit set vendor --classes web").await;
    let _call = take(&patient.with_class("web").with_key("tenant \u{1b}[2J é"), 1).await;
    assert!(succeeds(&fleet, "limit get vendor").await.contains("tenant \\u{1b}[2J é"));
    let on_the_node = http_get(&fleet.cluster.nodes[0].http, "/metrics").await.unwrap().1;
    assert!(!client.metrics().contains("tenant") && !on_the_node.contains("tenant"));
    assert!(!succeeds(&fleet, "limit set vendor --clear classes,per-key-max").await.contains("CLASS"));
}

#[tokio::test]
async fn observing_refuses_nothing_and_enforcing_needs_no_redeploy() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    succeeds(&fleet, "limit set vendor --max-concurrent 5 --mode observe").await;
    let (client, bulkhead) = fleet.embed("pod").await;
    let mut calls = JoinSet::new();
    for bulkhead in std::iter::repeat_n(bulkhead.clone(), 20) {
        let mut caller = Caller::new(fleet.vendor.address(), "pod");
        calls.spawn(async move { bulkhead.run(|| caller.call(CALL * 20)).await });
    }
    assert!(calls.join_all().await.iter().all(Result::is_ok));
    assert_eq!(fleet.vendor.counts().peak, 20);
    fleet.limit_when("the report", |limit| limit.would_refuse() == 15).await;
    assert_eq!(metric(&client.metrics(), "fleetcap_would_reject_total{limit=\"vendor\"}"), Some(15.0));
    assert!(succeeds(&fleet, "limit list").await.contains("would have refused 15"));
    let advice = wait_for("advice", async || {
        Some(succeeds(&fleet, "limit advise vendor").await).filter(|it| it.contains("suggested"))
    })
    .await;
    assert!(advice.contains("20 calls") && advice.contains("by Little's law"), "{advice}");

    succeeds(&fleet, "limit set vendor --mode enforce").await;
    fleet.limit_when("enforcement", |limit| limit.enforced()).await;
    let _all = take(&bulkhead, 5).await;
    assert_eq!(bulkhead.acquire().await.unwrap_err().reason(), Reason::Full);
}

#[tokio::test]
async fn a_local_cap_holds_over_every_handle_and_a_waiter_for_a_capped_key_does_not_take_it_up() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set(SetLimitRequest { max_concurrent: Some(50), per_key_max: Some(1), ..Default::default() }).await;
    let client = Client::builder().servers(fleet.cluster.servers()).local_cap(LIMIT, 2).build().unwrap();
    let patient = || client.bulkhead(LIMIT).with_queue(9, TIMEOUT);
    let (capped, held) = (patient().with_key("capped"), take(&patient().with_key("capped"), 1).await);
    let others = async {
        let _other = patient().with_key("other").acquire().await.unwrap();
        until_refused(&patient(), Reason::Full).await;
        drop(held);
    };
    assert!(within(async { tokio::join!(capped.acquire(), others) }).await.0.is_ok());

    let mut workers = JoinSet::new();
    (0..8).for_each(|key| keep_calling(&mut workers, &fleet, patient().with_key(key.to_string()), "pod"));
    fleet.serve_calls(20).await;
    assert_eq!(fleet.vendor.counts().peak, 2);
}

#[tokio::test]
async fn class_names_that_do_not_exist_use_up_nothing() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    succeeds(&fleet, "limit set vendor --max-concurrent 9 --classes web:reserved=2").await;
    let (client, bulkhead) = fleet.embed("pod").await;
    let in_class = |class: &str| bulkhead.clone().with_class(class).with_borrow_wait(TIMEOUT);
    let mistaken: Vec<_> = (0..500).map(|number| in_class(&format!("typo-{number}"))).collect();
    for mistaken in &mistaken {
        assert_eq!(mistaken.acquire().await.unwrap_err().reason(), Reason::UnknownClass);
    }
    let _permits = [in_class("web").acquire().await.unwrap(), in_class("web").acquire().await.unwrap()];
    let metrics = client.metrics();
    assert_eq!(metric(&metrics, r#"fleetcap_in_flight{class="web",limit="vendor"}"#), Some(2.0));
    assert_eq!(metrics.matches("\nfleetcap_in_flight{").count(), 64 + 2);
    // A report with too many names would have ended the stream.
    fleet.limit_when("every refusal to be reported", |limit| limit.refused() == 500).await;
}
