//! When the proxy and the permit API take a permit, and when they give it back.

use std::time::Duration;

use axum::{Router, routing::any};
use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::{
    proxy::{Mode, Proxy},
    sidecar::Sidecar,
    web::*,
    *,
};
use http::StatusCode;
use rustix::process::Signal;
use tokio::{task::JoinSet, time::sleep};

use crate::{FLEETCAP, Rig, read_until, send_raw, verdict};

fn request(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n")
}

#[tokio::test]
async fn the_permit_is_taken_before_the_body_is_read_and_held_until_the_response_has_ended() {
    let rig = Rig::start(1, "").await;
    let mut streaming = send_raw(&rig.sidecar, &request("/stream")).await;
    read_until(&mut streaming, "first").await;
    let upload = "POST /ms/0 HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 999999\r\n\r\n";
    let refusal = read_until(&mut send_raw(&rig.sidecar, upload).await, "}").await;
    assert!(refusal.starts_with("HTTP/1.1 429") && refusal.contains("fleetcap-rejected: full"), "{refusal}");

    rig.vendor.set_open(true);
    assert!(read_until(&mut streaming, "0\r\n\r\n").await.contains("last"));
    assert_eq!((rig.sidecar.get("/ms/0").await.status().as_u16(), rig.vendor.counts().peak), (200, 1));
}

#[tokio::test]
async fn a_caller_that_gives_up_at_any_point_ends_the_upstream_call_and_returns_the_permit_once() {
    let rig = Rig::start(1, "--max-wait 60s --cancel-linger 500ms").await;
    let half_an_upload = "POST /held HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf".to_owned();
    for (round, call) in
        (1..).zip([request("/held"), request("/stream"), request("/endless"), half_an_upload])
    {
        let running = send_raw(&rig.sidecar, &call).await;
        rig.vendor.sees(1).await;
        let waiting = send_raw(&rig.sidecar, &request("/held")).await;
        rig.sidecar.until_metric("queued", 1).await;
        drop(waiting);
        rig.sidecar.until_metric("queued", 0).await;
        drop(running);
        assert_eq!(read_body(rig.sidecar.get("/ms/0").await).await.unwrap(), "done");
        assert_eq!(
            rig.vendor.counts(),
            WebCounts { in_flight: 0, peak: 1, completed: round, cancelled: round }
        );
    }
    rig.sidecar.until_metric("in_flight", 0).await;
}

#[tokio::test]
async fn by_option_the_call_of_a_caller_that_left_runs_on_and_keeps_its_permit() {
    let rig = Rig::start(2, "--finish-abandoned 60s --cancel-linger 0s").await;
    let callers =
        [send_raw(&rig.sidecar, &request("/held")).await, send_raw(&rig.sidecar, &request("/stream")).await];
    rig.vendor.sees(2).await;
    drop(callers);
    sleep(Duration::from_millis(300)).await;
    assert_eq!(rig.sidecar.get("/ms/0").await.status(), 429);
    rig.vendor.set_open(true);
    rig.sidecar.until_metric("in_flight", 0).await;
    assert_eq!((rig.vendor.counts().completed, rig.vendor.counts().cancelled), (2, 0));
}

#[tokio::test]
async fn a_caller_that_stops_reading_loses_its_permit_to_the_timeout() {
    let rig = Rig::start(1, "--timeout 1s").await;
    let mut deaf = send_raw(&rig.sidecar, &request("/endless")).await;
    read_until(&mut deaf, "200 OK").await;
    rig.vendor.sees(0).await;
    rig.sidecar.until_metric("in_flight", 0).await;
}

#[tokio::test]
async fn a_long_call_is_kept_by_a_healthy_sidecar_and_ended_by_a_cut_off_one_before_another_starts() {
    let (fleet, vendor) = (Fleet::start(FLEETCAP, 1).await, WebVendor::default());
    fleet
        .set(SetLimitRequest {
            max_concurrent: Some(1),
            lease_ttl: seconds(2),
            grace: seconds(1),
            ..Default::default()
        })
        .await;
    let (server, link) =
        (WebServer::start(vendor.routes()).await, Proxy::start(fleet.cluster.addresses()).await);
    let flags = format!("--upstream {} --max-wait 60s --cancel-linger 500ms", server.url(""));
    let doomed = Sidecar::start(&fleet.program, link.address.as_str(), &flags);
    doomed.until_probe("/readyz", 200).await;
    assert_eq!(read_body(doomed.get("/ms/8000").await).await.unwrap(), "done");

    let successor = fleet.sidecar(&flags).await;
    let take_over = async {
        vendor.sees(1).await;
        link.set(Mode::Blackhole);
        successor.get("/ms/0").await
    };
    let (ended, next) = tokio::join!(doomed.get("/held"), take_over);
    assert_eq!((ended.status().as_u16(), header(&ended, "fleetcap-aborted")), (503, Some("lease_lost")));
    assert_eq!((next.status().as_u16(), vendor.counts().peak), (200, 1));
}

#[tokio::test]
async fn full_no_lease_and_a_vendor_that_fails_is_slow_or_is_down_can_all_be_told_apart() {
    let busy =
        Router::new().route("/busy", any(async || (StatusCode::TOO_MANY_REQUESTS, "the vendor's own words")));
    let mut rig = Rig::with_routes(1, "--full-status 503 --timeout 2s --log-level trace", busy).await;
    let marks = |response: http::Response<_>| {
        let marks = response
            .headers()
            .iter()
            .filter(|(name, _)| name.as_str().starts_with("fleetcap-") || *name == "retry-after");
        let mut marks: Vec<_> =
            marks.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
        marks.sort();
        format!("{} {}", response.status().as_u16(), marks.join(", "))
    };
    assert_eq!(marks(rig.sidecar.get("/busy").await), "429 ");
    let (slow, full) = tokio::join!(rig.sidecar.get("/held"), async {
        (rig.vendor.sees(1).await, rig.sidecar.get("/busy").await).1
    });
    assert_eq!(
        [slow, full].map(marks),
        [
            "504 fleetcap-aborted: timed_out",
            "503 fleetcap-cap: limit, fleetcap-limit: vendor, fleetcap-rejected: full, retry-after: 1"
        ]
    );

    let down = rig
        .fleet
        .sidecar(&format!("--upstream http://{} --max-wait 60s --log-level trace", free_address()))
        .await;
    let unreachable = down.send("GET", "/x?token=hunter2", &[("authorization", "Bearer hunter2")]).await;
    assert_eq!(marks(unreachable), "502 fleetcap-error: upstream_unreachable");
    assert!(down.log().contains("refused") && !down.log().contains("hunter2"), "{}", down.log());

    rig.fleet.cluster.kill().await;
    let no_lease = async || {
        (marks(rig.sidecar.get("/busy").await)
            == "503 fleetcap-limit: vendor, fleetcap-rejected: no_lease, retry-after: 1")
            .then_some(())
    };
    wait_for("the lease to lapse", no_lease).await;
}

#[tokio::test]
async fn the_permit_api_holds_while_the_request_is_open_and_tells_of_a_lost_lease() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_brief(1).await;
    let sidecar = fleet.sidecar("--permits --queue-limit 1 --max-wait 60s").await;
    assert_eq!(sidecar.get("/").await.status(), 405);
    let ask = "POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}";
    let mut crashing = send_raw(&sidecar, ask).await;
    assert!(read_until(&mut crashing, "held\n").await.contains("granted\n"));
    let mut next = send_raw(&sidecar, ask).await;
    sidecar.until_metric("queued", 1).await;
    assert_eq!(header(&sidecar.send("POST", "/", &[]).await, "fleetcap-rejected"), Some("queue_full"));

    drop(crashing);
    assert!(read_until(&mut next, "granted\n").await.contains("granted\n"));
    fleet.cluster.kill().await;
    assert!(read_until(&mut next, "0\r\n\r\n").await.ends_with("lease_lost\n\r\n0\r\n\r\n"));
}

#[tokio::test]
async fn only_a_holder_that_asked_is_told_that_its_permit_is_wanted() {
    let fleet = crate::fleet_with_cap(2).await;
    let (pool, other) = (fleet.sidecar("--permits").await, fleet.sidecar("--permits --max-wait 60s").await);
    let ask = |more| format!("POST / HTTP/1.1\r\nHost: x\r\n{more}\r\n");
    let mut unaware = send_raw(&pool, ask("")).await;
    let mut heard = read_until(&mut unaware, "granted\n").await;
    let mut idle = send_raw(&pool, ask("Fleetcap-Notify: wanted\r\n")).await;
    assert!(!read_until(&mut idle, "held\n").await.contains("wanted"));
    assert_eq!(header(&pool.send("POST", "/", &[]).await, "fleetcap-cap"), Some("limit"));
    assert_eq!(verdict(&pool.send("POST", "/", &[("fleetcap-notify", "all")]).await), "400 bad_request");

    let mut waiting = send_raw(&other, ask("")).await;
    assert!(read_until(&mut idle, "wanted\n").await.contains("wanted\n"));
    drop(idle);
    assert!(read_until(&mut waiting, "granted\n").await.contains("granted\n"));
    heard += &read_until(&mut unaware, "held\n").await;
    assert!(heard.contains("held\n") && !heard.contains("wanted"), "{heard}");
}

#[tokio::test]
async fn a_released_permit_is_free_at_once_and_one_whose_holder_hung_up_lingers() {
    let fleet = crate::fleet_with_cap(1).await;
    let sidecar = fleet.sidecar("--permits --prefix /db --cancel-linger 1h").await;
    sidecar.until_metric("permits", 1).await;
    for _ in 0..20 {
        let held = sidecar.send("POST", "/db", &[]).await;
        let location = header(&held, "location").unwrap().to_owned();
        assert_eq!(verdict(&sidecar.send("DELETE", "/db/other", &[]).await), "404 no_permit");
        assert_eq!(verdict(&sidecar.send("DELETE", &location, &[]).await), "204 -");
        assert_eq!(verdict(&sidecar.send("DELETE", &location, &[]).await), "404 no_permit");
        assert!(read_body(held).await.unwrap().ends_with("\nreleased\n"));
    }
    let location = header(&sidecar.send("POST", "/db", &[]).await, "location").unwrap().to_owned();
    let hung_up = "fleetcap_calls_total{limit=\"vendor\",outcome=\"cancelled\"}";
    wait_for("the hang-up", async || {
        metric(&http_get(&sidecar.admin, "/metrics").await?.1, hung_up).filter(|it| *it == 1.0)
    })
    .await;
    assert_eq!(verdict(&sidecar.send("DELETE", &location, &[]).await), "404 no_permit");
    assert_eq!(verdict(&sidecar.send("POST", "/db", &[]).await), "429 full");
}

#[tokio::test]
async fn a_timeout_is_logged_once_with_its_remedies_and_tells_the_caller_not_to_retry() {
    for path in ["/held", "/stream"] {
        let rig = Rig::start(3, "--timeout 500ms").await;
        for response in <[_; 2]>::from(tokio::join!(rig.sidecar.get(path), rig.sidecar.get(path))) {
            assert_eq!(header(&response, "x-should-retry"), (path == "/held").then_some("false"));
            read_body(response).await;
        }
        let log = rig.sidecar.log();
        assert_eq!(
            log.lines().filter(|line| line.contains("timeout") && line.contains("finish_abandoned")).count(),
            1,
            "{log}"
        );
    }
}

#[tokio::test]
async fn ten_sidecars_and_two_sdk_pods_keep_to_one_cap_through_a_scale_out_and_a_leader_kill() {
    let (mut fleet, vendor) = (Fleet::start(FLEETCAP, 3).await, WebVendor::default());
    fleet.set_cap(50).await;
    let (server, mut workers, mut sidecars) =
        (WebServer::start(vendor.routes()).await, JoinSet::new(), Vec::new());
    let mut keep_calling = |url: String, bulkhead: Option<fleetcap_sdk::Bulkhead>| {
        for (url, bulkhead, client) in std::iter::repeat_n((url, bulkhead, web_client()), 15) {
            workers.spawn(async move {
                let call = async || read_body(client.request(get(&url)).await.ok()?).await;
                loop {
                    let answer = if let Some(bulkhead) = &bulkhead {
                        bulkhead.run(call).await.ok().flatten()
                    } else {
                        call().await
                    };
                    sleep(Duration::from_millis(if answer.as_deref() == Some("done") { 0 } else { 100 }))
                        .await;
                }
            });
        }
    };
    let serve_calls = async |calls| {
        let goal = vendor.counts().completed + calls;
        eventually("calls to be completed", || vendor.counts().completed >= goal).await;
    };
    for pod in ["sdk-1", "sdk-2"] {
        keep_calling(server.url("/ms/200"), Some(fleet.embed(pod).await.1));
    }
    for _ in 0..10 {
        sidecars.push(fleet.sidecar(&format!("--upstream {} --drain 0s", server.url(""))).await);
        keep_calling(sidecars.last().unwrap().url("/ms/200"), None);
        serve_calls(60).await;
    }
    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;
    fleet
        .limit_when("every pod's share", |limit| {
            limit.leases.iter().all(|it| it.state == "active" && it.permits() >= 3)
        })
        .await;
    sidecars[..5].iter().for_each(|sidecar| sidecar.process.signal(Signal::TERM));
    fleet.limit_when("five to leave", |limit| limit.pods() == 7).await;
    serve_calls(500).await;
    assert_eq!(vendor.counts().peak, 50);
}
