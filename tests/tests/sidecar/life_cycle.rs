//! Starting, stopping, probes, and the bounds on callers' connections.

use std::time::{Duration, Instant};

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::{secured::*, sidecar::Sidecar, web::*, *};
use rustix::process::Signal;

use crate::{FLEETCAP, Rig, read_until, send_raw};

#[tokio::test]
async fn it_serves_through_its_drain_window_finishes_running_calls_and_returns_its_lease() {
    let mut rig = Rig::start(2, "--drain 2s --max-wait 60s").await;
    let running = rig.sidecar.get("/stream").await;
    let signalled = Instant::now();
    rig.sidecar.process.signal(Signal::TERM);
    rig.sidecar.until_probe("/readyz", 503).await;
    let refused = async || Some(rig.sidecar.get("/ms/0").await).filter(|response| response.status() != 200);
    let refusal = wait_for("the end of the window", refused).await;
    // A slow machine can only make it later.
    assert!(signalled.elapsed() >= Duration::from_secs(2));
    assert_eq!(header(&refusal, "fleetcap-rejected"), Some("shutting_down"));
    rig.vendor.set_open(true);
    assert_eq!(read_body(running).await.unwrap(), "first last");
    assert!(within(rig.sidecar.process.wait()).await.unwrap().success());
    let expired = node_metric(&rig.fleet.cluster.nodes[0], "fleetcap_leases_expired_total").await;
    assert_eq!((rig.fleet.limit().await.pods(), expired), (0, Some(0.0)));
}

#[tokio::test]
async fn it_gets_ready_with_no_control_plane_or_no_permits_and_lets_nothing_through_unmetered() {
    let (mut fleet, vendor) = (Fleet::start(FLEETCAP, 1).await, WebVendor::default());
    fleet.set_cap(0).await;
    let server = WebServer::start(vendor.routes()).await;
    let flags = format!("--upstream {}", server.url(""));
    let paused = fleet.sidecar(&flags).await;
    assert!(paused.get("/ms/0").await.status() == 429 && !paused.log().contains("without a lease"));

    fleet.cluster.kill().await;
    let started = Instant::now();
    let early = Sidecar::start(&fleet.program, &fleet.cluster.servers(), &flags);
    early.until_probe("/healthz", 200).await;
    assert_eq!(header(&early.get("/ms/0").await, "fleetcap-rejected"), Some("no_lease"));
    early.until_probe("/readyz", 200).await;
    assert!(started.elapsed() >= Duration::from_secs(5), "it first waits for a lease");
    assert_eq!(vendor.counts().peak, 0);

    fleet.cluster.start().await.unwrap();
    fleet.set_cap(5).await;
    wait_for("a call", async || (early.get("/ms/0").await.status() == 200).then_some(())).await;
}

#[tokio::test]
async fn it_is_not_ready_while_the_control_plane_says_no_and_once_ready_it_stays_so() {
    let secured = Secured::start(FLEETCAP, 1).await;
    let (servers, server) =
        (secured.fleet.cluster.servers(), WebServer::start(WebVendor::default().routes()).await);
    let [misspelt, stranger] = ["agent", "wrong"].map(|caller| {
        Sidecar::start(
            FLEETCAP.as_ref(),
            &servers,
            &format!("--upstream {} {}", server.url(""), secured.flags(caller)),
        )
    });
    // One that has no answer gets ready by its own time limit, which has then passed for the others too.
    stranger.until_probe("/healthz", 200).await;
    misspelt.until_probe("/healthz", 200).await;
    Sidecar::start(FLEETCAP.as_ref(), free_address().as_str(), "--permits").until_probe("/readyz", 200).await;
    for (sidecar, words) in [(&misspelt, "unknown_limit"), (&stranger, "the token is not known")] {
        let (status, body) = http_get(&sidecar.admin, "/readyz").await.unwrap();
        assert!(status == 503 && body.contains(words), "{status} {body}");
    }

    secured.fleet.set_brief(5).await;
    misspelt.until_probe("/readyz", 200).await;
    std::fs::write(secured.authority.path("wrong.token"), token_of("agent")).unwrap();
    stranger.until_probe("/readyz", 200).await;
    std::fs::write(secured.authority.path("agent.token"), token_of("next")).unwrap();
    let is_refused =
        async || header(&stranger.get("/ms/0").await, "fleetcap-rejected") == Some("unauthorized");
    wait_for("a refusal", async || is_refused().await.then_some(())).await;
    assert_eq!(http_get(&stranger.admin, "/readyz").await.unwrap().0, 200);
}

#[tokio::test]
async fn slow_and_oversized_heads_lose_their_connections() {
    let rig = Rig::start(1, "--head-timeout 1s").await;
    let http2_head = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x09\x01\0\0\0\0\x01";
    for unfinished in
        ["", "PRI * HT", "GET / HTTP/1.1\r\nHost:", "GET /ms/0 HTTP/1.1\r\n\r\nGET /ms/0 HT", http2_head]
    {
        read_until(&mut send_raw(&rig.sidecar, unfinished).await, "never").await;
    }
    let oversized = format!("GET /ms/0 HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(200_000));
    assert!(!read_until(&mut send_raw(&rig.sidecar, &oversized).await, "never").await.contains("200 OK"));
    assert_eq!(rig.vendor.counts().completed, 1);
    assert_eq!(
        read_body(rig.sidecar.get("/ms/1500").await).await.unwrap(),
        "done",
        "a slow answer is no slow head"
    );
}

#[tokio::test]
async fn connections_past_the_most_are_closed_and_probes_answer_all_the_same() {
    let rig = Rig::start(2, "--max-connections 3 --max-wait 60s").await;
    let (call, mut callers) = ("GET /held HTTP/1.1\r\n\r\n", Vec::new());
    for _ in 0..3 {
        callers.push(send_raw(&rig.sidecar, call).await);
    }
    rig.sidecar.until_metric("queued", 1).await;
    assert_eq!(read_until(&mut send_raw(&rig.sidecar, call).await, "never").await, "");
    for probe in ["/healthz", "/readyz"] {
        assert_eq!(http_get(&rig.sidecar.admin, probe).await.unwrap().0, 200);
    }
    drop(callers);
    rig.vendor.set_open(true);
    let served = async || {
        read_until(&mut send_raw(&rig.sidecar, call).await, "done").await.contains("done").then_some(())
    };
    wait_for("room for a connection", served).await;
}

#[tokio::test]
async fn with_an_outage_cap_it_runs_so_many_calls_with_no_control_plane_and_shows_that_it_does() {
    let (mut fleet, vendor) = (Fleet::start(FLEETCAP, 1).await, WebVendor::default());
    fleet.set_cap(5).await;
    fleet.cluster.kill().await;
    let server = WebServer::start(vendor.routes()).await;
    let flags = format!("--upstream {} --outage-cap 2", server.url(""));
    let sidecar = Sidecar::start(&fleet.program, &fleet.cluster.servers(), &flags);
    sidecar.until_probe("/healthz", 200).await;
    let _running = [sidecar.get("/stream").await, sidecar.get("/stream").await];
    assert_eq!(header(&sidecar.get("/ms/0").await, "fleetcap-rejected"), Some("no_lease"));
    assert_eq!(vendor.counts().peak, 2);
    sidecar.until_metric("unleased_calls", 2).await;
    let metrics = http_get(&sidecar.admin, "/metrics").await.unwrap().1;
    assert_eq!(metric(&metrics, r#"fleetcap_lease_state{limit="vendor",state="none"}"#), Some(1.0));

    fleet.cluster.start().await.unwrap();
    let limit = fleet.limit_when("its report", |limit| limit.unleased_calls() > 0).await;
    assert_eq!(
        (&*limit.condition, limit.worst_case, limit.leases[0].outage_cap),
        ("outage", Some(7), Some(2))
    );
    until_logged(&sidecar, &["no valid lease; calls beyond 2 at once are refused", "the lease is valid"])
        .await;
}

#[tokio::test]
async fn under_hold_it_logs_that_calls_go_on_past_the_deadline() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_brief(5).await;
    fleet.set(SetLimitRequest { on_outage: Some("hold".into()), ..Default::default() }).await;
    let sidecar = Sidecar::start(&fleet.program, &fleet.cluster.servers(), "--permits");
    until_logged(&sidecar, &["lease opened"]).await;
    fleet.cluster.kill().await;
    until_logged(&sidecar, &["calls go on under hold"]).await;
    fleet.cluster.start().await.unwrap();
    until_logged(&sidecar, &["the lease is valid"]).await;
}

async fn until_logged(sidecar: &Sidecar, lines: &[&str]) {
    eventually(&lines.join(", "), || lines.iter().all(|line| sidecar.log().contains(line))).await;
}
