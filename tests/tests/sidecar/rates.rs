//! Rates, through the sidecar and `fleetcap run`.

use std::time::{Duration, Instant};

use fleetcap_tests::real::{
    Fleet, LIMIT, Process, sidecar::Sidecar, slow_link::SlowLink, wait_for, web::*, within,
};

use crate::{FLEETCAP, text, verdict};

const ROUND_TRIP: Duration = Duration::from_secs(2);

/// Its first call is sent only once HTTP/2's settings have come, a round trip after it got its permit.
async fn far_from_its_vendor(rate: &str) -> (Sidecar, WebVendor, impl Sized) {
    let (fleet, vendor) = (Fleet::start(FLEETCAP, 1).await, WebVendor::default());
    fleet.set_rate(rate).await;
    let server = WebServer::start(vendor.routes()).await;
    let link = SlowLink::start(&server.address.to_string().parse().unwrap(), ROUND_TRIP).await;
    let sidecar =
        fleet.sidecar(&format!("--upstream http://127.0.0.1:{} --http2 --borrow-wait 30s", link.port)).await;
    (sidecar, vendor, (fleet, server, link))
}

#[tokio::test]
async fn a_permit_cools_from_when_its_call_is_sent_and_a_refusal_says_when_to_retry() {
    // The round trip must be over a quarter of the margin, or the margin is left to cover it.
    let ((sidecar, _, _running), began) = (far_from_its_vendor("1/2m").await, Instant::now());
    assert_eq!(verdict(&sidecar.get("/ms/0").await), "200 -");
    let cooled_by = async || {
        let refused = sidecar.get("/ms/0").await;
        assert_eq!(
            (verdict(&refused).as_str(), header(&refused, "fleetcap-cap")),
            ("429 rate_exceeded", Some("limit"))
        );
        let wait = Duration::from_millis(header(&refused, "retry-after-ms").unwrap().parse().unwrap());
        let cooling = Duration::from_millis(122_400);
        assert!(wait < cooling);
        (began.elapsed() + wait > cooling + ROUND_TRIP).then_some(())
    };
    wait_for("a wait that counts from the send", cooled_by).await;
}

#[tokio::test]
async fn a_call_whose_connection_outlasts_the_window_is_not_sent() {
    let (sidecar, vendor, _running) = far_from_its_vendor("5/1s").await;
    let late = sidecar.get("/ms/0").await;
    assert_eq!(verdict(&late), "502 upstream_unreachable");
    assert!(read_body(late).await.unwrap().contains("outlasted the rate's window"));
    assert_eq!((verdict(&sidecar.get("/ms/0").await).as_str(), vendor.counts().completed), ("200 -", 1));
}

#[tokio::test]
async fn each_job_spends_one_call_and_leaves_without_waiting_for_it_to_cool() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_rate("3/1h").await;
    for status in [0, 0, 0, 75] {
        let mut job = Process::command(FLEETCAP.as_ref());
        let job = job.args([
            "run",
            "--server",
            &fleet.cluster.servers(),
            "--limit",
            LIMIT,
            "--max-wait",
            "0s",
            "true",
        ]);
        let job = within(job.output()).await.unwrap();
        assert_eq!(
            (job.status.code(), text(&job.stderr).contains("rate_exceeded")),
            (Some(status), status > 0),
            "{job:?}"
        );
    }
    fleet.limit_when("every lease's end", |limit| limit.leases.is_empty() && limit.in_flight() == 3).await;
}
