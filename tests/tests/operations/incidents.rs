//! Each incident has one diagnosis, which the command line, the metrics and a real browser all give.

use std::process::Stdio;

use fleetcap_tests::real::{
    browser::Browser,
    incidents::{DIAGNOSES, Incidents},
    *,
};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{FLEETCAP, assert_says, cli};

const PHONE: [u32; 2] = [360, 800];

async fn until_cli(fleet: &Fleet, line: &str, says: impl Fn(&str) -> bool) -> String {
    wait_for(line, async || {
        Some(cli(fleet, line).await.unwrap_or_else(|error| error)).filter(|text| says(text))
    })
    .await
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn six_incidents_are_told_apart_everywhere() {
    let (mut fleet, browser) = (Fleet::start(FLEETCAP, 3).await, Browser::start().await);
    let incidents = Incidents::stage(&fleet).await;
    let leader = fleet.cluster.leader().await.unwrap();
    let page = format!("http://{}/", fleet.cluster.nodes[leader].http);

    let tells = |list: &str, (name, condition, words): (&str, &str, &str)| {
        let has =
            |start: String, part| list.lines().any(|line| line.starts_with(&start) && line.contains(part));
        has(format!("{name} "), condition) && (condition == "healthy" || has(format!("{name}: "), words))
    };
    until_cli(&fleet, "limit list", |list| DIAGNOSES.into_iter().all(|diagnosis| tells(list, diagnosis)))
        .await;
    eventually("the vendor that works on to be over the cap", || incidents.vendors[5].mood().peak > 20).await;
    for (name, condition, words) in DIAGNOSES {
        let series = format!("fleetcap_limit_condition{{condition=\"{condition}\",limit=\"{name}\"}}");
        wait_for(&series, async || node_metric(&fleet.cluster.nodes[leader], &series).await).await;
        until_cli(&fleet, &format!("limit get {name}"), |text| {
            text.contains(words) && text.contains("calls/s")
        })
        .await;
        browser.open(&format!("{page}#{name}")).await;
        let is_red = format!("all('#summary.trouble').length == {}", u8::from(condition != "healthy"));
        browser.until(&format!("all('#summary').join().includes('{words}') && {is_red} && all('#activity dt').includes('Wait')")).await;
        let drawn = |kind| format!("document.querySelector('.chart {kind}').getBBox().width > 0");
        for (kind, limit) in [(".target", "pushing"), (".paused", "pausing")] {
            browser.until(&format!("{} == {}", drawn(kind), name == limit)).await;
        }
    }

    for line in ["paused, as the vendor asked", "the vendor takes less than the cap"] {
        eventually(line, || fleet.cluster.nodes[leader].log().contains(line)).await;
    }

    browser.open(&page).await;
    browser.emulate(PHONE, "light").await;
    browser.until("all('#limits tbody tr').length == 7").await;
    let is_on_screen =
        format!("(cell) => cell.offsetWidth > 0 && cell.getBoundingClientRect().right <= {}", PHONE[0]);
    browser
        .until(&format!(
            "[...document.querySelectorAll('#limits td:nth-child(n + 5)')].every({is_on_screen})"
        ))
        .await;

    let mut watch = Process::command(FLEETCAP.as_ref());
    let mut watch =
        watch.args(["watch", "--server", &fleet.cluster.servers()]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut until_watch = async |words: &str| {
        within(async {
            while let Some(line) = lines.next_line().await.unwrap().filter(|line| !line.contains(words)) {
                assert!(!line.contains("pipe") && !line.contains("connection failed"), "{line}");
            }
        })
        .await
    };
    until_watch("Slow vendor").await;

    let others = [1, 2].map(|step| (leader + step) % 3);
    fleet.cluster.nodes[others[0]].kill().await;
    let warning = format!(
        "Control plane in trouble: the leader cannot reach node {}",
        fleet.cluster.nodes[others[0]].id
    );
    until_cli(&fleet, "limit list", |list| list.contains(&warning)).await;
    until_watch(&warning).await;
    browser.until(&format!("all('#notice')[0] == '{warning}'")).await;

    fleet.cluster.nodes[leader].kill().await;
    let survivor = &fleet.cluster.nodes[others[1]].http;
    browser
        .until(&format!(
            "[...document.querySelectorAll('#notice a')].some((link) => link.host == '{survivor}')"
        ))
        .await;
    assert_says(&cli(&fleet, "limit list").await.unwrap_err(), &["no leader"]);
    until_watch("no leader").await;
    assert_eq!(browser.errors().await, Vec::<String>::new());
}
