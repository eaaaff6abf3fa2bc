//! What the vendor tells one sidecar reaches the fleet.

use std::time::Duration;

use axum::{Router, extract::Path, routing::any};
use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::{
    Fleet, LIMIT, Process, eventually, moody::MoodyVendor, node_metric, servers::Server, sidecar::Sidecar,
    wait_for, web::*, within,
};
use http::StatusCode;
use tokio::task::JoinSet;

use crate::{FLEETCAP, text, verdict};

async fn fleet_that(reaction: &str, scope: &str) -> Fleet {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let (on_pushback, pushback_scope) = (Some(reaction.into()), Some(scope.into()));
    fleet
        .set(SetLimitRequest { max_concurrent: Some(20), on_pushback, pushback_scope, ..Default::default() })
        .await;
    fleet
}

async fn until_outcomes(fleet: &Fleet, outcome: &str, calls: u32) {
    let series = format!("fleetcap_limit_outcomes_total{{limit=\"{LIMIT}\",outcome=\"{outcome}\"}}");
    let read =
        async || node_metric(&fleet.cluster.nodes[0], &series).await.filter(|it| *it == f64::from(calls));
    wait_for(&format!("{calls} of {series}"), read).await;
}

#[tokio::test]
async fn one_retry_after_pauses_every_pod_until_an_operator_ends_it() {
    let (fleet, vendor) = (fleet_that("pause", "limit").await, MoodyVendor::start().await);
    let upstream = format!("--upstream {}", vendor.server.url(""));
    let (told, other) = (fleet.sidecar(&upstream).await, fleet.sidecar(&upstream).await);
    let patient = fleet.sidecar(&format!("{upstream} --max-wait 1h")).await;
    vendor.mood().retry_after = Some("99999999999999999999999".into());
    assert_eq!(verdict(&told.get("/ms/0").await), "429 -");
    assert_eq!(verdict(&told.get("/ms/0").await), "429 paused");

    fleet.limit_when("the pause", |limit| limit.condition == "vendor_paused" && limit.granted() == 0).await;
    let refused = other.get("/ms/0").await;
    let [seconds, millis] =
        ["retry-after", "retry-after-ms"].map(|it| header(&refused, it).unwrap().parse::<u32>().unwrap());
    assert!(
        verdict(&refused) == "429 paused"
            && (200..=301).contains(&seconds)
            && millis.div_ceil(1_000) == seconds
    );
    let mut job = Process::command(FLEETCAP.as_ref());
    job.args(["run", "--server", &fleet.cluster.servers(), "--limit", LIMIT, "--max-wait", "10s", "true"]);
    let job = within(job.output()).await.unwrap();
    assert!(job.status.code() == Some(75) && text(&job.stderr).contains("paused"), "{job:?}");

    let resume = async {
        fleet.limit_when("the queued call", |limit| limit.waiting() == 1).await;
        assert_eq!(vendor.mood().arrivals.len(), 1);
        assert!(fleet.cli(&["limit", "resume", LIMIT]).await.status.success());
    };
    assert_eq!(tokio::join!(patient.get("/ms/0"), resume).0.status(), 200);
    wait_for("the first pod's calls", async || told.get("/ms/0").await.status().is_success().then_some(()))
        .await;
    assert!(text(&fleet.cli(&["limit", "resume", "missing"]).await.stderr).contains("missing"));
}

#[tokio::test]
async fn a_holder_of_a_permit_says_how_its_call_ended_and_pauses_only_its_key() {
    let fleet = fleet_that("pause", "key").await;
    let sidecar = fleet.sidecar("--permits --key-header tenant").await;
    let ask = async |key| sidecar.send("POST", "/", &[("tenant", key)]).await;
    let ends =
        [("failed", "9"), ("TIMED-OUT", ""), ("", ""), ("pushed_back", "soon"), ("pushed_back", "200")];
    for (outcome, wait) in ends {
        let permit = ask("a").await;
        let release = async |outcome| {
            let headers = [("fleetcap-outcome", outcome), ("retry-after", wait)];
            sidecar.send("DELETE", header(&permit, "location").unwrap(), &headers).await.status().as_u16()
        };
        assert_eq!([release("throttled").await, release(outcome).await], [400, 204]);
    }
    assert_eq!([verdict(&ask("a").await), verdict(&ask("b").await)], ["429 paused", "200 -"]);
    for (outcome, calls) in [("ok", 2), ("pushed_back", 2), ("failed", 1), ("timed_out", 1)] {
        until_outcomes(&fleet, outcome, calls).await;
    }
    assert!(text(&fleet.cli(&["limit", "get", LIMIT]).await.stdout).contains("Key \"a\" is paused for"));
}

#[tokio::test]
async fn by_default_pushback_is_only_counted_and_a_route_can_name_its_own_statuses() {
    let fleet = fleet_that("ignore", "limit").await;
    let answer = async |Path(status)| (StatusCode::from_u16(status).unwrap(), [("retry-after", "60")]);
    let server = WebServer::start(Router::new().route("/{status}", any(answer))).await;
    let sidecar = fleet.sidecar(&format!("--upstream {} --pushback-statuses 403,420", server.url(""))).await;
    for status in [403, 420, 403, 429, 404, 503] {
        assert_eq!(verdict(&sidecar.get(&format!("/{status}")).await), format!("{status} -"));
    }
    for (outcome, calls) in [("pushed_back", 3), ("ok", 2), ("failed", 1)] {
        until_outcomes(&fleet, outcome, calls).await;
    }
}

#[tokio::test]
async fn another_fleetcaps_refusal_is_passed_on_and_pauses_nobody() {
    let (near, far) = (fleet_that("pause", "limit").await, crate::fleet_with_cap(0).await);
    let vendor = MoodyVendor::start().await;
    let full = far.sidecar(&format!("--upstream {}", vendor.server.url(""))).await;
    let sidecar = near.sidecar(&format!("--upstream {}", full.url(""))).await;
    for _ in 0..3 {
        assert_eq!(verdict(&sidecar.get("/ms/0").await), "429 full");
    }
    until_outcomes(&near, "pushed_back", 3).await;
}

#[tokio::test]
async fn a_jobs_lease_shows_its_program_without_its_arguments() {
    let fleet = crate::fleet_with_cap(0).await;
    let mut job = Process::command(FLEETCAP.as_ref());
    job.args(["run", "--server", &fleet.cluster.servers(), "--limit", LIMIT, "/bin/echo", "s3cret"]);
    let _job = Process::spawn(&mut job).unwrap();
    fleet
        .limit_when("its wait", |limit| {
            limit.leases.iter().any(|it| it.waited.is_some_and(|time| time.seconds > 0))
        })
        .await;
    assert!(text(&fleet.cli(&["lease", "list"]).await.stdout).ends_with("s    echo\n"));
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn adapt_finds_the_cap_of_a_real_nginx() {
    let (fleet, vendor) = (fleet_that("adapt", "limit").await, MoodyVendor::start().await);
    let nginx = Server::nginx(&format!(
        "limit_conn_zone $server_port zone=all:1m; limit_conn_log_level info;
         server {{ listen ADDRESS; location / {{ limit_conn all 6; proxy_pass {}; }} }}",
        vendor.server.url("")
    ))
    .await;
    let flags = format!("--upstream http://{} --max-wait 1m", nginx.address);
    let (sidecars, mut workers) =
        ([fleet.sidecar(&flags).await, fleet.sidecar(&flags).await], JoinSet::new());
    for url in sidecars.iter().map(|it: &Sidecar| it.url("/ms/50")).cycle().take(30) {
        workers.spawn(async move {
            let client = web_client();
            while let Ok(response) = client.request(get(&url)).await {
                read_body(response).await;
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        });
    }
    let is_settled = |limit: &fleetcap_proto::v1::Limit| {
        limit.soft_target == Some(6)
            && limit.activity.is_some_and(|it| it.ok() > 200 && it.pushed_back() * 50 < it.ok())
    };
    fleet.limit_when("a target of 6 with under 2% pushed back", is_settled).await;
    eventually("the vendor to be busy", || vendor.mood().at_work == 6).await;
}
