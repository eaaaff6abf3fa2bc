//! Costs and links, through the proxy, the permit API and `fleetcap run`.

use axum::{Router, extract::Path, routing::any};
use fleetcap_tests::real::{Fleet, LIMIT, Process, rates::Contract, wait_for, web::*, within};

use crate::{FLEETCAP, text, verdict};

/// The usual limit links to `tokens`, which has 100 for an hour.
async fn fleet_with_tokens() -> Fleet {
    let (fleet, rate) = (Fleet::start(FLEETCAP, 1).await, "100/1h".parse().unwrap());
    Contract { cap: 10, requests: rate, tokens: rate, margin: None }.set_in(&fleet).await;
    fleet
}

async fn until_spent(fleet: &Fleet, tokens: u32) {
    let spent = async || {
        let limit: serde_json::Value =
            serde_json::from_slice(&fleet.cli(&["limit", "get", "tokens", "--output=json"]).await.stdout)
                .ok()?;
        (limit["limit"]["inFlight"] == tokens).then_some(())
    };
    wait_for(&format!("{tokens} tokens to be spent"), spent).await;
}

#[tokio::test]
async fn the_proxy_takes_a_cost_from_the_request_and_settles_it_from_the_response() {
    let fleet = fleet_with_tokens().await;
    let used = async |Path(tokens): Path<String>| [("x-used", tokens)];
    let server = WebServer::start(Router::new().route("/used/{tokens}", any(used))).await;
    let flags = "--cost-header X-Estimate --settle-header X-Used --borrow-wait 30s";
    let sidecar = fleet.sidecar(&format!("--upstream {} {flags}", server.url(""))).await;
    let call = async |used: &str, estimates: &[&str]| {
        let headers: Vec<_> = estimates.iter().map(|cost| ("x-estimate", *cost)).collect();
        sidecar.send("GET", &format!("/used/{used}"), &headers).await
    };
    for estimates in [&["ten"][..], &["-1"], &["1.5"], &["1,000"], &["1e3"], &["1", "1"]] {
        assert_eq!(verdict(&call("1", estimates).await), "400 invalid_cost", "{estimates:?}");
    }
    for estimate in ["101", "99999999999999999999"] {
        let refused = call("1", &[estimate]).await;
        let headers = ["fleetcap-limit", "x-should-retry"].map(|name| header(&refused, name).unwrap());
        assert_eq!((&*verdict(&refused), headers), ("400 cost_too_high", ["tokens", "false"]));
    }
    // A response with no number leaves the estimate, and a request with none costs 1.
    for (used, estimates, total) in
        [("20", &["100"][..], 20), ("none", &[" 30.0"], 50), ("none", &[], 51), ("19", &["0"], 70)]
    {
        assert_eq!(verdict(&call(used, estimates).await), "200 -");
        until_spent(&fleet, total).await;
    }
    let refused = call("31", &["31"]).await;
    assert_eq!(
        (&*verdict(&refused), header(&refused, "fleetcap-limit")),
        ("429 rate_exceeded", Some("tokens"))
    );
    assert!(header(&refused, "retry-after").unwrap().parse::<u32>().unwrap() > 3_500);
    assert!(read_body(refused).await.unwrap().contains("\"limit\":\"tokens\""));
}

#[tokio::test]
async fn a_holder_of_a_permit_gives_its_cost_and_settles_it_as_it_releases() {
    let fleet = fleet_with_tokens().await;
    let sidecar = fleet.sidecar("--permits --borrow-wait 30s").await;
    let permit = sidecar.send("POST", "/", &[("fleetcap-cost", "90")]).await;
    assert_eq!(verdict(&sidecar.send("POST", "/", &[("fleetcap-cost", "11")]).await), "429 rate_exceeded");
    let location = header(&permit, "location").unwrap().to_owned();
    for (cost, answer) in [("some", "400 invalid_cost"), ("25", "204 -")] {
        assert_eq!(verdict(&sidecar.send("DELETE", &location, &[("fleetcap-cost", cost)]).await), answer);
    }
    assert!(read_body(permit).await.unwrap().ends_with("released\n"));
    until_spent(&fleet, 25).await;
    assert_eq!(verdict(&sidecar.send("POST", "/", &[("fleetcap-cost", "75")]).await), "200 -");
}

#[tokio::test]
async fn a_job_spends_its_cost_and_one_that_can_never_fit_does_not_wait() {
    let fleet = fleet_with_tokens().await;
    for (cost, wait, status, words) in [
        ("60", "1h", 0, ""),
        ("41", "0s", 75, "\"tokens\" refused"),
        ("101", "1h", 75, "cost_too_high"),
        ("40", "0s", 0, ""),
        ("-1", "0s", 2, "--cost"),
    ] {
        let mut job = Process::command(FLEETCAP.as_ref());
        job.args([
            "run",
            "--server",
            &fleet.cluster.servers(),
            "--limit",
            LIMIT,
            "--cost",
            cost,
            "--max-wait",
            wait,
            "true",
        ]);
        let job = within(job.output()).await.unwrap();
        assert!(job.status.code() == Some(status) && text(&job.stderr).contains(words), "{job:?}");
    }
}
