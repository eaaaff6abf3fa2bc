//! Costs and links, through the SDK and the command line.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_sdk::{Cap, Reason};
use fleetcap_tests::real::{Fleet, TIMEOUT, eventually, metric, node_metric, rates::Contract, within};

use crate::{FLEETCAP, say};

const FILE: &str = "limits:
  - {name: llm, max_concurrent: 8, also: [llm-requests, llm-tokens]}
  - {name: llm-requests, max_rate: 120/1m}
  - {name: llm-tokens, max_rate: 90000/1m, counts: cost}
";

fn contract(cap: u32, requests: &str, tokens: &str) -> Contract {
    // The margin is wide, since other tests hold these processes up.
    let margin = Some(Duration::from_secs(1));
    Contract { cap, requests: requests.parse().unwrap(), tokens: tokens.parse().unwrap(), margin }
}

#[tokio::test]
async fn the_vendor_sees_no_part_of_its_contract_broken_through_scale_out_exits_and_kills() {
    let contract = contract(3, "14/1s", "9000/1s");
    let counts = contract.overload_through_faults(FLEETCAP.as_ref(), 14).await;
    assert_eq!(contract.excess(&counts), (0, [0, 0], [0, 0]));
}

#[tokio::test]
async fn a_refusal_names_its_link_and_a_refund_makes_room() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    contract(2, "3/1h", "100/1h").set_in(&fleet).await;
    let (client, llm) = fleet.embed("pod").await;
    let costing = async |cost| llm.clone().with_borrow_wait(TIMEOUT).with_cost(cost).acquire().await;
    let first = costing(70).await.unwrap();

    let refusal = costing(31).await.unwrap_err();
    assert_eq!(
        (refusal.reason(), refusal.limit(), refusal.cap()),
        (Reason::RateExceeded, "tokens", Some(Cap::Limit))
    );
    assert!(refusal.retry_after().unwrap() > Duration::from_secs(3_500), "{refusal:?}");
    assert_eq!(
        llm.clone().with_cost(101).try_acquire().unwrap_err().to_string(),
        "limit \"tokens\" refused the call (cost_too_high): the call's cost is over 100, so it can never fit"
    );
    first.settle(10);
    let second = llm.clone().with_queue(1, TIMEOUT).with_cost(80).acquire().await.unwrap();
    assert_eq!(costing(10).await.unwrap_err().limit(), "vendor");
    drop((first, second));
    drop(costing(10).await.unwrap());
    assert_eq!(costing(1).await.unwrap_err().limit(), "requests");

    let read = |series| metric(&client.metrics(), series);
    assert_eq!(read("fleetcap_admitted_total{limit=\"tokens\"}"), Some(3.0));
    assert_eq!(read("fleetcap_rejected_total{limit=\"vendor\",reason=\"rate_exceeded\"}"), Some(2.0));
    fleet.set(SetLimitRequest { clear: vec!["also".into()], ..Default::default() }).await;
    eventually("the links' series to go", || !client.metrics().contains("tokens")).await;
    assert!(costing(1_000).await.is_ok());
    within(client.shutdown()).await;
}

#[tokio::test]
async fn a_call_is_lost_with_its_lease_on_a_linked_cap() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    say(&fleet, "limit|set|shared|--max-concurrent|5").await;
    say(&fleet, "limit|set|vendor|--max-rate|5/h|--also|shared").await;
    let (_client, bulkhead) = fleet.embed("pod").await;
    let permit = bulkhead.with_borrow_wait(TIMEOUT).acquire().await.unwrap();
    let leases: serde_json::Value =
        serde_json::from_str(&say(&fleet, "lease|list|shared|--output|json").await).unwrap();
    let evict = format!("lease|evict|{}|--force", leases["leases"][0]["id"].as_str().unwrap());
    within(async { tokio::join!(permit.lost(), say(&fleet, &evict)) }).await;
    assert!(permit.is_lost());
}

#[tokio::test]
async fn threads_never_hold_more_than_a_cap_in_costs_while_its_links_come_and_go() {
    const CAP: u32 = 100;
    let fleet = Fleet::start(FLEETCAP, 1).await;
    say(&fleet, &format!("limit|set|vendor|--max-concurrent|{CAP}|--counts|cost")).await;
    say(&fleet, "limit|set|other|--max-concurrent|3").await;
    let (in_use, peak, calls) = (&AtomicU32::new(0), &AtomicU32::new(0), &AtomicU32::new(0));
    let pods = [fleet.embed("first").await, fleet.embed("second").await];
    let bulkheads = pods.each_ref().map(|(_, bulkhead)| bulkhead.clone().with_queue(10, TIMEOUT));
    let servers = fleet.cluster.servers();
    std::thread::scope(|scope| {
        let changing = scope.spawn(|| {
            for flag in ["--also=other", "--clear=also"].repeat(5) {
                let mut set = std::process::Command::new(FLEETCAP);
                assert!(
                    set.args(["limit", "set", "vendor", flag, "--server", &servers])
                        .output()
                        .unwrap()
                        .status
                        .success()
                );
            }
        });
        let changing = std::sync::Arc::new(changing);
        for bulkhead in bulkheads.iter().cycle().take(6) {
            let changing = changing.clone();
            scope.spawn(move || {
                while calls.fetch_add(1, SeqCst) < 2_000 || !changing.is_finished() {
                    let (estimate, actual) = (fastrand::u32(10..=60), fastrand::u32(1..=10));
                    let permit = bulkhead.clone().with_cost(estimate).acquire_blocking().unwrap();
                    peak.fetch_max(in_use.fetch_add(estimate, SeqCst) + estimate, SeqCst);
                    std::thread::yield_now();
                    in_use.fetch_sub(estimate - actual, SeqCst);
                    permit.settle(actual);
                    in_use.fetch_sub(actual, SeqCst);
                }
            });
        }
    });
    assert!(peak.load(SeqCst) <= CAP);
    drop(bulkheads[0].clone().with_cost(CAP).acquire().await.expect("no permit has leaked"));
}

#[tokio::test]
async fn a_contract_is_applied_shown_and_exported_and_mistakes_in_it_are_named() {
    let (fleet, file) = (Fleet::start(FLEETCAP, 1).await, tempfile::NamedTempFile::new().unwrap());
    let apply = async |text: &str| {
        std::fs::write(file.path(), text).unwrap();
        say(&fleet, &format!("apply|--prune|-f|{}", file.path().display())).await
    };
    assert!(apply(FILE).await.contains("3 created"));
    let exported = say(&fleet, "limit|list|--output|yaml").await;
    for (text, answer) in [
        (exported.clone(), "3 unchanged"),
        (
            FILE.replace("llm-requests, llm-tokens", "llm-tokens, llm-requests").replace("cost}", "Cost}"),
            "3 unchanged",
        ),
        (
            FILE.replace("llm-tokens]", "llm-token]"),
            ":2: limits[0].also: there is no limit called \"llm-token\"",
        ),
        (FILE.replace("120/1m}", "120/1m, also: [llm]}"), "would be a loop"),
        (FILE.replace("llm-tokens]", "llm-requests]"), "appears twice"),
        (
            FILE.replace("[llm-requests, llm-tokens]", "llm-tokens"),
            "also: it must be a list; put it in [brackets]",
        ),
        (FILE.replace("llm-tokens]", "a, b, c, d]"), "there are 5; use at most 4"),
        (FILE.replace(", counts: cost", ""), "the limit counts cost, and that cannot change"),
        (FILE.replace("counts: cost", "counts: tokens"), "use calls or cost"),
        (
            FILE.replace("  - {name: llm-requests, max_rate: 120/1m}\n", ""),
            "cannot be deleted, since \"llm\" links to it",
        ),
    ] {
        let said = apply(&text).await;
        assert!(said.contains(answer), "{said}");
    }
    assert_eq!(say(&fleet, "limit|list|--output|yaml").await, exported);
    for (line, answer) in [
        ("limit|delete|llm-tokens", "take it out of the also of \"llm\" first"),
        ("limit|get|llm", "also: llm-requests, llm-tokens"),
        ("limit|get|llm-tokens", "counts: cost; linked from: llm"),
        ("limit|set|llm-tokens|--max-rate|9000000/m|--per-key-max|2000000", "2000000"),
        ("limit|set|llm|--per-key-max|2000000", "too large"),
        ("limit|set|llm|--also|llm-tokens", "also: llm-tokens"),
        ("limit|history|llm", "llm-requests,llm-tokens"),
    ] {
        let said = say(&fleet, line).await;
        assert!(said.contains(answer), "{said}");
    }
    for series in [
        "fleetcap_limit_link{limit=\"llm\",link=\"llm-tokens\"}",
        "fleetcap_limit_counts_cost{limit=\"llm-tokens\"}",
    ] {
        assert_eq!(node_metric(&fleet.cluster.nodes[0], series).await, Some(1.0), "{series}");
    }
}
