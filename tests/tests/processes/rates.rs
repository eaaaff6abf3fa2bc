//! Rates, through the SDK and the command line.

use std::time::Duration;

use fleetcap_sdk::{Cap, Reason};
use fleetcap_tests::real::{Fleet, LIMIT, node_metric, rates::overload_through_faults};

use crate::{FLEETCAP, say, take};

#[tokio::test]
async fn no_window_has_too_many_calls_through_scale_out_exits_and_kills() {
    // The margin is wide, since other tests hold these processes up.
    let (rate, margin) = ("40/2s".parse().unwrap(), Some(Duration::from_secs(1)));
    assert_eq!(overload_through_faults(FLEETCAP.as_ref(), rate, margin, 1).await.over(rate), [0, 0]);
}

#[tokio::test]
async fn calls_stay_spent_after_their_pod_and_their_leader_have_gone() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_rate("5/1h").await;
    let (client, bulkhead) = fleet.embed("first").await;
    drop(take(&bulkhead, 3).await);
    client.shutdown().await;
    fleet.limit_when("its lease's end", |limit| limit.leases.is_empty() && limit.in_flight() == 3).await;
    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;

    let (client, bulkhead) = fleet.embed("second").await;
    drop(take(&bulkhead, 2).await);
    let refusal = bulkhead.with_borrow_wait(Duration::from_secs(30)).acquire().await.unwrap_err();
    assert_eq!(
        (refusal.reason(), refusal.cap(), refusal.limit()),
        (Reason::RateExceeded, Some(Cap::Limit), LIMIT)
    );
    assert!((3_500..=3_673).contains(&refusal.retry_after().unwrap().as_secs()), "{refusal:?}");
    assert!(client.metrics().contains("fleetcap_in_flight{limit=\"vendor\"} 0"));
}

#[tokio::test]
async fn a_rate_is_set_shown_exported_and_recorded_in_one_spelling_and_mistakes_are_named() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    assert!(
        say(&fleet, "limit|set|vendor|--max-rate|120 / 1 minute|--rate-margin|2s").await.contains("120/1m")
    );
    let exported = say(&fleet, "limit|list|--output|yaml").await;
    assert!(exported.contains("max_rate: 120/1m") && !exported.contains("max_concurrent"), "{exported}");
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, answer) in [
        (exported.clone(), "1 unchanged"),
        (exported.replace("120/1m", "120/min"), "1 unchanged"),
        (exported.replace("120/1m", "120"), "use CALLS/WINDOW"),
        (exported.replace("120/1m", "5000/day"), "daily or monthly quota"),
        (exported.replace("rate_margin: 2s", "max_concurrent: 5"), "not both"),
    ] {
        std::fs::write(file.path(), text).unwrap();
        let said = say(&fleet, &format!("apply|-f|{}", file.path().display())).await;
        assert!(said.contains(answer), "{said}");
    }
    for (line, answer) in [
        ("limit|set|vendor|--max-rate|120/M", "minutes or months"),
        ("limit|set|vendor|--max-concurrent|0", "the limit has max_rate"),
        ("limit|set|vendor|--on-outage|hold", "cannot be kept under hold"),
        ("limit|set|vendor|--max-rate|60/m|--for|1h", "reverts at"),
        ("limit|history", "max_rate"),
        ("limit|get|vendor", "rate_margin: 2s"),
    ] {
        let said = say(&fleet, line).await;
        assert!(said.contains(answer), "{said}");
    }
    let read = async |name| {
        node_metric(&fleet.cluster.nodes[0], &format!("fleetcap_limit_{name}{{limit=\"vendor\"}}")).await
    };
    let metrics = [read("max_rate").await, read("window_seconds").await, read("max_concurrent").await];
    assert_eq!(metrics, [Some(60.0), Some(60.0), None]);
}
