//! What a caller is told when it gets no permit, and what a holder is told when another wants one.

use std::time::Duration;

use fleetcap_proto::v1::{Class, SetLimitRequest};
use fleetcap_sdk::{Bulkhead, Cap, Client, Reason};
use fleetcap_tests::real::{
    proxy::{Mode, Proxy},
    *,
};
use tokio::task::JoinSet;

use crate::{FLEETCAP, take, text};

async fn refusal(bulkhead: Bulkhead) -> (Reason, Option<Cap>) {
    let refusal = bulkhead.acquire().await.unwrap_err();
    (refusal.reason(), refusal.cap())
}

#[tokio::test]
async fn a_refusal_names_the_cap_that_it_met() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let classes = vec![Class { name: "few".into(), max: Some(1), ..Default::default() }];
    fleet
        .set(SetLimitRequest { max_concurrent: Some(4), per_key_max: Some(1), classes, ..Default::default() })
        .await;
    let (_holder, holder) = fleet.embed("holder").await;
    let client = Client::builder().servers(fleet.cluster.servers()).local_cap(LIMIT, 1).build().unwrap();
    let other = client.bulkhead(LIMIT).with_borrow_wait(TIMEOUT);

    let _of_key = take(&holder.clone().with_key("k"), 1).await;
    assert_eq!(refusal(other.clone().with_key("k")).await, (Reason::Full, Some(Cap::Key)));
    let _of_class = take(&holder.clone().with_class("few"), 1).await;
    assert_eq!(refusal(other.clone().with_class("few")).await, (Reason::Full, Some(Cap::Class)));
    let own = take(&other, 1).await;
    assert_eq!(refusal(other.clone()).await, (Reason::Full, Some(Cap::Pod)));
    drop(own);
    let _the_rest = take(&holder, 2).await;
    assert_eq!(refusal(other.clone()).await, (Reason::Full, Some(Cap::Limit)));
    let queued = other.clone().with_queue(1, Duration::from_millis(10));
    assert_eq!(refusal(queued).await, (Reason::WaitTimeout, Some(Cap::Limit)));
    assert_eq!(other.try_acquire().unwrap_err().cap(), Some(Cap::Pod));
    assert_eq!(refusal(other.with_class("other")).await, (Reason::UnknownClass, None));
}

#[tokio::test]
async fn a_borrow_that_gets_no_answer_says_so() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet
        .set(SetLimitRequest { max_concurrent: Some(50), lease_ttl: seconds(600), ..Default::default() })
        .await;
    let link = Proxy::start(fleet.cluster.addresses()).await;
    let (client, bulkhead) = embed_at(link.address.as_str(), "pod").await;
    let _first = take(&bulkhead, 1).await;
    link.set(Mode::Blackhole);
    assert_eq!(refusal(bulkhead.clone()).await, (Reason::NoAnswer, None));
    assert_eq!(refusal(bulkhead.with_borrow_wait(Duration::from_millis(1))).await, (Reason::NoAnswer, None));
    let series = "fleetcap_rejected_total{limit=\"vendor\",reason=\"no_answer\"}";
    assert_eq!(metric(&client.metrics(), series), Some(2.0));
}

#[tokio::test]
async fn two_pods_with_idle_connections_give_up_as_many_as_a_third_needs() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(6).await;
    let mut idle_connections = JoinSet::new();
    for name in ["first", "second"] {
        let (_, bulkhead) = fleet.embed(name).await;
        for permit in take(&bulkhead, 3).await {
            let bulkhead = bulkhead.clone();
            idle_connections.spawn(async move {
                permit.wanted().await;
                bulkhead
            });
        }
    }
    let (_client, third) = fleet.embed("third").await;
    let third = third.with_queue(2, TIMEOUT);
    let (one, two) = tokio::join!(third.acquire(), third.acquire());
    assert!(one.is_ok() && two.is_ok());
    let closed: Vec<_> = std::iter::from_fn(|| idle_connections.try_join_next()).collect();
    assert_eq!((closed.len(), idle_connections.len()), (2, 4));
}

#[tokio::test]
async fn fairness_is_set_shown_exported_and_cleared() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let cli = async |line: &str| text(&fleet.cli(&line.split(' ').collect::<Vec<_>>()).await.stdout);
    let set = async || cli("limit set vendor --max-concurrent 8 --fairness Callers").await;
    wait_for("the cluster version to rise", async || set().await.contains("fairness: callers").then_some(()))
        .await;
    assert_eq!(fleet.limit().await.fairness, "callers");
    assert!(cli("limit list --output yaml").await.contains("fairness: callers"));
    assert!(cli("limit history").await.contains("callers"));
    assert!(!cli("limit set vendor --clear fairness").await.contains("fairness"));
    assert_eq!(fleet.limit().await.fairness, "pods");
}
