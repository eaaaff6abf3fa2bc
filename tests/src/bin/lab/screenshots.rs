//! Screenshots of the dashboard over a real fleet, to look at, and for the README.

use std::{path::Path, time::Duration};

use fleetcap_tests::real::{
    browser::Browser,
    incidents::{DIAGNOSES, Incidents},
    *,
};
use tokio::time::sleep;

use crate::program;

pub async fn take(dir: &Path) {
    let (fleet, browser) = (Fleet::start(program(), 3).await, Browser::start().await);
    let page = format!("http://{}/", fleet.cluster.nodes[0].http);
    let pause = |seconds| sleep(Duration::from_secs(seconds));
    let shoot = async |name: &str, size: [u32; 2]| {
        for scheme in ["light", "dark"] {
            browser.emulate(size, scheme).await;
            browser.screenshot(&dir.join(format!("{name}-{scheme}.png"))).await;
        }
    };
    browser.open(&page).await;
    pause(2).await;
    shoot("empty", [1100, 420]).await;

    fleet.set_cap(50).await;
    browser.open(&format!("{page}#{LIMIT}")).await;
    let mut pods = vec![fleet.pod("claims-1", 22), fleet.pod("claims-2", 14)];
    pause(8).await;
    shoot("steady", [1100, 900]).await;
    for number in 3..=10 {
        pods.push(fleet.pod(format!("claims-{number}"), 12));
        sleep(Duration::from_millis(2_200)).await;
    }
    pause(4).await;
    shoot("scale-out", [1100, 605]).await;
    pods[3].process.kill().await;
    pause(4).await;
    shoot("dead-pod", [1100, 1250]).await;
    shoot("phone", [375, 1100]).await;

    for (name, cap) in [("inventory-db", 30), ("documents", 0)] {
        let request = fleetcap_proto::v1::SetLimitRequest {
            name: name.into(),
            max_concurrent: Some(cap),
            ..Default::default()
        };
        fleet.limits().await.set_limit(request).await.unwrap();
    }
    browser.open(&page).await;
    pause(2).await;
    shoot("overview", [1100, 420]).await;

    fleet.set_cap(2_000).await;
    browser.open(&format!("{page}#{LIMIT}")).await;
    let mut crowd = Vec::new();
    for number in 0..491 {
        let (client, bulkhead) = fleet.embed(&format!("reports-7d9f8b6c5-{number}")).await;
        let bulkhead = bulkhead.with_queue(1, TIMEOUT);
        for _ in 0..=number % 4 {
            crowd.push((client.clone(), bulkhead.acquire().await));
        }
    }
    pause(5).await;
    shoot("500-pods", [1100, 1500]).await;
}

pub async fn take_incidents(dir: &Path) {
    let (mut fleet, browser) = (Fleet::start(program(), 3).await, Browser::start().await);
    let leader = fleet.cluster.leader().await.unwrap();
    let page = format!("http://{}/", fleet.cluster.nodes[leader].http);
    let shoot = async |name: &str| {
        sleep(Duration::from_secs(2)).await;
        for (screen, size, scheme) in [("desktop", [1100, 820], "light"), ("phone", [375, 1000], "dark")] {
            browser.emulate(size, scheme).await;
            browser.screenshot(&dir.join(format!("{name}-{screen}.png"))).await;
        }
    };
    let _incidents = Incidents::stage(&fleet).await;
    sleep(Duration::from_secs(12)).await;
    for (name, ..) in DIAGNOSES {
        browser.open(&format!("{page}#{name}")).await;
        shoot(name).await;
    }
    fleet.cluster.nodes[(leader + 1) % 3].kill().await;
    browser.open(&page).await;
    sleep(Duration::from_secs(4)).await;
    shoot("overview").await;
    for command in [&["limit", "list"][..], &["limit", "get", "pushing"], &["limit", "advise", "slower"]] {
        print!("{}", String::from_utf8_lossy(&fleet.cli(command).await.stdout));
    }
    fleet.cluster.nodes[leader].kill().await;
    shoot("lost").await;
}
