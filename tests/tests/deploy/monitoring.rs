//! The alerts and the Grafana dashboard.

use fleetcap_tests::real::{secured::Secured, web::*, *};
use serde_json::{Value, json};

use crate::{FLEETCAP, read, run};

const ALERTS: &str = "deploy/prometheus/alerts.yaml";
const DASHBOARD: &str = "deploy/grafana/dashboard.json";

#[test]
#[ignore = "needs promtool"]
fn promtool_passes_the_alerts_and_parses_the_dashboards_queries() {
    run("promtool test rules deploy/prometheus/alerts.test.yaml").unwrap();
    let dashboard: Value = serde_json::from_str(&read(DASHBOARD)).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> = targets
        .enumerate()
        .map(|(n, target)| json!({ "record": format!("query{n}"), "expr": target["expr"] }))
        .collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string())
        .unwrap();
    assert!(
        run(&format!("promtool check rules {}", file.path().display()))
            .unwrap()
            .contains(&format!("{} rules found", rules.len()))
    );
}

#[test]
fn every_alert_has_a_test_and_a_runbook_entry() {
    let (alerts, tests, guide) =
        (read(ALERTS), read("deploy/prometheus/alerts.test.yaml"), read("docs/operations.md"));
    let names: Vec<_> = alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!names.is_empty());
    for name in names {
        let linked = alerts.contains(&format!("docs/operations.md#{}\n", name.to_lowercase()));
        assert!(linked && tests.contains(name) && guide.contains(&format!("### {name}\n")), "{name}");
    }
}

#[tokio::test]
async fn every_query_names_metrics_that_a_running_system_exports() {
    let (fleet, server) =
        (Fleet::start(FLEETCAP, 1).await, WebServer::start(WebVendor::default().routes()).await);
    assert!(
        fleet.cli(&["limit", "set", LIMIT, "--max-concurrent=5", "--classes=web"]).await.status.success()
    );
    assert!(fleet.cli(&["limit", "set", "rate", "--max-rate=5/s", "--also", LIMIT]).await.status.success());
    let sidecar = fleet.sidecar(&format!("--upstream {} --max-wait 60s", server.url(""))).await;
    sidecar.get("/ms/0").await;
    let exported = http_get(&fleet.cluster.nodes[0].http, "/metrics").await.unwrap().1
        + &http_get(&sidecar.admin, "/metrics").await.unwrap().1
        + &Secured::start(FLEETCAP, 1).await.metrics().await;
    for file in [ALERTS, DASHBOARD].map(read) {
        let names: Vec<_> = file
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("fleetcap_"))
            .collect();
        assert!(!names.is_empty());
        for name in names {
            assert!(exported.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
        }
    }
}
