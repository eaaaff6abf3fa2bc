//! The dashboard, in a real browser, over real pods.

use axum::body::Body;
use fleetcap_proto::v1::{Lease, WatchLimitsRequest};
use fleetcap_tests::real::{browser::Browser, secured::*, web::*, *};
use serde_json::json;

use crate::{FLEETCAP, assert_says, cli};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>";
const PERMITS_ADD_UP: &str = "all('#permits b:first-of-type').length == 4 && all('#permits b:first-of-type').reduce((sum, count) => sum + Number(count), 0) == 50";
const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";

async fn until_shares(browser: &Browser, pods: usize) {
    browser
        .until(&format!("all('#pods td:nth-child(2)').join() == Array({pods}).fill(50 / {pods}).join()"))
        .await;
    assert_eq!(browser.evaluate(PERMITS_ADD_UP).await, true);
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn a_rate_is_shown_with_its_window_and_its_spent_permits() {
    let (fleet, browser) = (Fleet::start(FLEETCAP, 1).await, Browser::start().await);
    fleet.set_rate("50/1h").await;
    let _pod = fleet.pod("pod", 30);
    let page = format!("http://{}/", fleet.cluster.nodes[0].http);
    browser.open(&page).await;
    browser.until("all('#limits td').includes('50 of 50/1h')").await;
    browser.open(&format!("{page}#{LIMIT}")).await;
    browser.until(&format!("all('#permits li')[0] == '50 spent' && {PERMITS_ADD_UP}")).await;
    browser
        .until("['cap 50', 'spent 50', '= the rate of 50/1h'].every((text) => all('li').includes(text))")
        .await;
    assert_eq!(browser.evaluate("/undefined|NaN|in flight/i.test(document.body.innerText)").await, false);
    assert_eq!(browser.errors().await, Vec::<String>::new());
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn links_are_shown_both_ways_and_the_one_that_refuses_is_named() {
    let (fleet, browser) = (Fleet::start(FLEETCAP, 1).await, Browser::start().await);
    let (requests, tokens) = ("50/1h".parse().unwrap(), "9000/1h".parse().unwrap());
    rates::Contract { cap: 50, requests, tokens, margin: None }.set_in(&fleet).await;
    let _pod = fleet.pod("pod", 30);
    let page = format!("http://{}/", fleet.cluster.nodes[0].http);
    browser.open(&page).await;
    browser.until("all('#limits td').includes('vendor also requests, tokens')").await;
    browser.open(&format!("{page}#{LIMIT}")).await;
    browser.until("all('#summary')[0]?.startsWith('Held back by a link: \"requests\"')").await;
    assert_eq!(browser.evaluate("all('#links a')").await, json!(["requests", "tokens"]));
    browser.evaluate("document.querySelector('#links a:last-child').click()").await;
    browser
        .until("all('#links')[0] == 'Linked from vendor' && all('.note')[0].includes('counts cost')")
        .await;
    assert_eq!(browser.errors().await, Vec::<String>::new());
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn the_page_follows_a_scale_out_a_dead_pod_and_a_leader_kill_and_shows_names_as_text() {
    let (mut fleet, browser) = (Fleet::start(FLEETCAP, 3).await, Browser::start().await);
    let leader = fleet.cluster.leader().await.unwrap();
    let serving = (leader + 1) % 3;
    browser.open(&format!("http://{}/", fleet.cluster.nodes[serving].http)).await;
    browser
        .until("all('pre').join().startsWith('fleetcap limit set') && all('#members tbody tr').length == 3")
        .await;

    cli(&fleet, "limit set a-calm-one --max-concurrent 5").await.unwrap();
    fleet.set_cap(50).await;
    let mut pods = vec![fleet.pod(MARKUP, 30), fleet.pod("pod-2", 30)];
    browser.until("all('#limits a').join() == 'vendor,a-calm-one' && all('#limits .trouble').join().startsWith('Saturated')").await;
    for key in [TAB, TAB, ENTER] {
        browser.press(key).await;
    }
    until_shares(&browser, 2).await;
    assert!(browser.evaluate("all('#pods .name')").await.as_array().unwrap().contains(&json!(MARKUP)));
    assert_eq!(browser.evaluate("all('img').length").await, 0);

    pods.extend((3..=10).map(|pod| fleet.pod(format!("pod-{pod}"), 30)));
    until_shares(&browser, 10).await;
    browser
        .until("all('.chart .band').length == 11 && all('#summary')[0].startsWith('Saturated: demand is')")
        .await;

    pods[9].process.kill().await;
    // It may have died with a permit on its way to or from another pod.
    let is_dead = |lease: &Lease| lease.pod == "pod-10" && lease.state == "silent";
    let limit = fleet.limit_when("the pod to be missed", |limit| limit.leases.iter().any(is_dead)).await;
    let held = limit.leases.iter().find(|lease| is_dead(lease)).unwrap().permits();
    assert!(held > 0);
    browser.until(&format!("all('#permits li')[2].startsWith('{held} held for a silent pod, reclaimed within') && {PERMITS_ADD_UP}")).await;
    browser.until("all('#events td').includes('pod-10 expired') && all('.glyph').includes('✕')").await;

    browser.evaluate("new MutationObserver(() => { window.wasStale ||= all('#freshness')[0].startsWith('Stale') }).observe(document.body, { childList: true, subtree: true })").await;
    fleet.cluster.nodes[leader].kill().await;
    browser.until("window.wasStale && all('#freshness')[0] == 'Live'").await;
    pods[5..9].iter_mut().for_each(Pod::dismiss);
    until_shares(&browser, 5).await;
    browser.until("all('.glyph').includes('★') && all('.glyph').includes('▲')").await;

    fleet.cluster.nodes[serving].kill().await;
    browser.until("all('#freshness')[0].startsWith('Stale: this node')").await;
    fleet.cluster.start().await.unwrap();
    browser.until("all('#freshness')[0] == 'Live'").await;
    browser.emulate([360, 700], "dark").await;
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= 360").await, true);
    assert_eq!(browser.errors().await, Vec::<String>::new());
}

#[tokio::test]
#[ignore = "needs Chromium, chromedriver and libfaketime"]
async fn the_page_follows_a_correction_of_the_leaders_clock() {
    let (mut fleet, browser) = (Fleet::start(FLEETCAP, 1).await, Browser::start().await);
    fleet.set_cap(50).await;
    let node = &mut fleet.cluster.nodes[0];
    let error = node.log_file.with_file_name("clock");
    std::fs::write(&error, "+0").unwrap();
    node.kill().await;
    let mut command = node.command();
    command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1").env("FAKETIME_TIMESTAMP_FILE", &error);
    command.env("FAKETIME_CACHE_DURATION", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    node.process = Some(Process::spawn(command.stderr(std::process::Stdio::null())).unwrap());
    fleet.cluster.leader().await.unwrap();
    let _pod = fleet.pod("pod-1", 30);
    fleet.limit_when("the pod", |limit| limit.pods() == 1).await;
    browser.open(&format!("http://{}/#vendor", fleet.cluster.nodes[0].http)).await;

    let joined = fleet.limit().await.events.iter().find(|event| event.kind == "join").unwrap().time.unwrap();
    for hours in [0, 3, -2] {
        std::fs::write(error.with_extension("new"), format!("{hours:+}h")).unwrap();
        std::fs::rename(error.with_extension("new"), &error).unwrap();
        let shown =
            "[...document.querySelectorAll('#events tr')].filter((row) => row.textContent.includes('join'))";
        let near = format!(
            "[-1, 0, 1].map((slip) => new Date(1000 * ({} + slip)).toLocaleTimeString(undefined, {{ timeZoneName: 'short' }}))",
            joined.seconds + 3_600 * hours
        );
        browser
            .until(&format!("{shown}.length == 1 && {near}.includes({shown}[0].cells[0].textContent)"))
            .await;
        browser.until("all('#freshness')[0] == 'Live' && all('.glyph').includes('▲')").await;
    }
    assert_eq!(browser.errors().await, Vec::<String>::new());
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn a_viewer_sees_the_page_through_a_follower_of_a_secured_cluster() {
    let (secured, browser) = (Secured::start(FLEETCAP, 3).await, Browser::start().await);
    secured.fleet.set_cap(50).await;
    let keyed = secured.client("agent").build().unwrap().bulkhead(LIMIT).with_key(MARKUP);
    let _permit = wait_for("a permit", async || keyed.acquire().await.ok()).await;
    let follower = &secured.fleet.cluster.nodes[(secured.fleet.cluster.leader().await.unwrap() + 1) % 3];
    browser.open(&format!("https://any:{}@{}/#vendor", token_of("viewer"), follower.http)).await;
    browser.until(&format!("all('#keys .name')[0] == {} && {PERMITS_ADD_UP}", json!(MARKUP))).await;
}

#[tokio::test]
async fn with_no_authentication_the_page_is_served_only_under_the_nodes_own_names() {
    let mut cluster = Cluster::plan(FLEETCAP.as_ref(), 1).unwrap();
    cluster.nodes[0].flags = vec!["--http-host=limits.example".into()];
    let fleet = Fleet::around(FLEETCAP, cluster).await;
    let get = async |host: &str, path: &str| {
        let request =
            http::Request::get(format!("http://{}{path}", fleet.cluster.nodes[0].http)).header("host", host);
        web_client().request(request.body(Body::empty()).unwrap()).await.unwrap()
    };
    for path in ["/", "/dashboard/events", "/metrics"] {
        for (host, status) in [
            ("localhost:1", 200),
            ("[::1]:1", 200),
            ("Limits.Example", 200),
            ("other.example", 421),
            ("127.0.0.1.example:1", 421),
        ] {
            assert_eq!(get(host, path).await.status(), status, "{host}{path}");
        }
    }
    assert_eq!(get("other.example", "/healthz").await.status(), 200);
    assert_says(
        header(&get("localhost", "/").await, "content-security-policy").unwrap(),
        &["default-src 'none'"],
    );
}

#[tokio::test]
async fn a_new_watcher_gets_the_recent_past_and_only_as_many_leases_as_it_asks_for() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(10).await;
    let _pods = [fleet.pod("idle", 0), fleet.pod("busy", 20)];
    fleet.limit_when("both pods", |limit| limit.pods() == 2 && limit.in_flight() == 10).await;
    fleet.set_cap(8).await;
    let request = WatchLimitsRequest { name: LIMIT.into(), max_leases: Some(1), timeline: true };
    let first = async || {
        fleet.limits().await.watch_limits(request.clone()).await.ok()?.into_inner().message().await.ok()?
    };
    let shows_eight = |batch: &fleetcap_proto::v1::WatchLimitsResponse| {
        batch
            .timeline
            .as_ref()
            .unwrap()
            .samples
            .iter()
            .any(|it| it.granted == 8 && it.leases[0].pod == "busy")
    };
    let batch = wait_for("a sample", async || first().await.filter(shows_eight)).await;
    assert!(batch.limits[0].leases.iter().map(|lease| &lease.pod).eq(["busy"]));
    assert_eq!(batch.timeline.unwrap().events.last().unwrap().text, "the cap went from 10 to 8");
}
