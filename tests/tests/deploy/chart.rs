//! What the Helm chart renders. `tests/kubernetes/run` installs it on a real node.

use serde_json::{Value, json};

use crate::{read, run};

fn render(flags: &str) -> Result<Vec<Value>, String> {
    let text = run(&format!("helm template fleetcap deploy/helm/fleetcap --namespace fleetcap {flags}"))?;
    Ok(serde_saphyr::from_multiple(&text).unwrap())
}

fn only(kind: &str, flags: &str) -> Value {
    render(flags).unwrap().into_iter().find(|it| it["kind"] == kind).expect(kind)
}

#[test]
#[ignore = "needs Helm"]
fn a_mistake_in_the_values_is_named() {
    run("helm lint --strict deploy/helm/fleetcap").unwrap();
    for (values, words) in [
        ("replicas=2", "use 1, 3 or 5"),
        ("replicaCount=5", "replicaCount"),
        ("image.pullPolicy=Sometimes", "pullPolicy"),
        ("storage.class=fast", "'class'"),
        ("callers[0].name=admin,callers[0].role=admin", "choose another name"),
        ("callersSecret=", "allowUnauthenticated"),
        ("callers[0].name=a,callers[0].role=agent,callers[0].service_accounts={claims}", "service_accounts"),
    ] {
        let error = render(&format!("--set {values}")).unwrap_err();
        assert!(error.contains(words), "{values}: {error}");
    }
}

#[test]
#[ignore = "needs Helm"]
fn the_pods_are_kept_apart_unless_the_values_say_otherwise_and_do_not_depend_on_replicas() {
    let pod = |flags| only("StatefulSet", flags)["spec"]["template"].take();
    let required =
        "/spec/affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution/0/topologyKey";
    assert_eq!(pod("--set affinity.nodeAffinity.x=1").pointer(required).unwrap(), "kubernetes.io/hostname");
    assert_eq!(pod("--set spreadAcrossMachines=ScheduleAnyway").pointer(required), None);
    assert_eq!(
        pod("--set affinity.podAntiAffinity.x=1")["spec"]["affinity"],
        json!({ "podAntiAffinity": { "x": 1 } })
    );
    assert_eq!(pod("--set replicas=1"), pod("--set replicas=5"));
}

#[test]
#[ignore = "needs Helm"]
fn every_right_is_for_named_objects_and_nothing_renders_a_secret() {
    let all =
        render("--set callers[0].name=a,callers[0].role=agent,callers[0].serviceAccounts={shop/a}").unwrap();
    let roles: Vec<_> = all.iter().filter(|it| it["kind"] == "Role").collect();
    assert!(roles.iter().any(|role| role["metadata"]["namespace"] == "shop"));
    assert!(
        roles
            .iter()
            .flat_map(|role| role["rules"].as_array().unwrap())
            .all(|rule| rule["resourceNames"][0].is_string())
    );
    assert!(all.iter().all(|it| it["kind"] != "Secret" && it["kind"] != "ClusterRole"));
}

#[test]
#[ignore = "needs Helm"]
fn the_operators_objects_have_the_alerts_and_what_a_scrape_needs() {
    let flags = "--set monitoring.podMonitors=true,monitoring.rules=true,monitoring.labels.release=ours";
    let (rules, monitor) = (only("PrometheusRule", flags), only("PodMonitor", flags));
    assert_eq!(
        rules["spec"],
        serde_saphyr::from_str::<Value>(&read("deploy/prometheus/alerts.yaml")).unwrap()
    );
    let endpoint = json!({
        "port": "http",
        "scheme": "https",
        "tlsConfig": { "serverName": "fleetcap.fleetcap.svc", "ca": { "secret": { "name": "fleetcap-tls", "key": "ca.crt" } } },
        "authorization": { "credentials": { "name": "fleetcap-callers", "key": "viewer.token" } },
    });
    assert_eq!(
        (&monitor["spec"]["podMetricsEndpoints"][0], &monitor["metadata"]["labels"]["release"]),
        (&endpoint, &json!("ours"))
    );
}
