//! The Helm chart and the example workload: judged by a real API server, and run as they are rendered.

use std::{fs, process::Stdio};

use fleetcap_tests::real::{pki::Authority, secured::token_of, *};
use serde_json::{Value, json};

use crate::{Finally, IMAGE, feed, read, run};

const RENDER: &str = "helm template fleetcap deploy/helm/fleetcap --namespace fleetcap";
const UNSECURED: &str = "--set replicas=1,tlsSecret=,callersSecret=,allowUnauthenticated=true";

fn start(line: &str) -> Process {
    let mut words = line.split_whitespace();
    Process::spawn(Process::command(words.next().unwrap().as_ref()).args(words).stderr(Stdio::null()))
        .unwrap()
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

#[tokio::test]
#[ignore = "needs Helm, etcd, kube-apiserver and kubectl"]
async fn a_real_api_server_takes_everything_under_the_restricted_policy() {
    run("helm lint --strict deploy/helm/fleetcap").unwrap();
    assert!(run(&format!("{RENDER} --set replicas=2")).unwrap_err().contains("use 1, 3 or 5"));
    assert!(run(&format!("{RENDER} --set callersSecret=")).unwrap_err().contains("allowUnauthenticated"));

    let (authority, [etcd, etcd_peers, api]) = (Authority::default(), [(); 3].map(|()| free_address()));
    let ([cert, key], dir, token) = (authority.issue(&["127.0.0.1"]), authority.path(""), token_of("admin"));
    fs::write(authority.path("tokens"), format!("{token},admin,1,system:masters\n")).unwrap();
    fs::write(authority.path("config"), "").unwrap();
    let _etcd = start(&format!(
        "etcd --data-dir {dir}etcd --listen-client-urls http://{etcd} --advertise-client-urls http://{etcd} --listen-peer-urls http://{etcd_peers}"
    ));
    let _api = start(&format!(
        "kube-apiserver --etcd-servers http://{etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {} \
         --tls-cert-file {cert} --tls-private-key-file {key} --token-auth-file {dir}tokens --service-account-issuer test \
         --service-account-key-file {cert} --service-account-signing-key-file {key} --endpoint-reconciler-type none \
         --service-cluster-ip-range 10.0.0.0/24",
        api.as_str().replace("127.0.0.1:", "")
    ));
    let kubectl = format!(
        "kubectl --kubeconfig {dir}config --cache-dir {dir}cache --server https://{api} --certificate-authority {dir}ca.pem --token {token}"
    );
    let labels = json!({ "pod-security.kubernetes.io/warn": "restricted" });
    let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "fleetcap", "labels": labels } });
    eventually("the API server", || run(&format!("{kubectl} get --raw /readyz")).is_ok()).await;
    feed(&format!("{kubectl} apply --filename -"), &namespace.to_string()).unwrap();

    let dry_run = |manifests: &str| {
        feed(
            &format!(
                "{kubectl} apply --namespace fleetcap --dry-run=server --warnings-as-errors --filename -"
            ),
            manifests,
        )
    };
    let chart = run(RENDER).unwrap();
    assert!(
        dry_run(&chart.replace("runAsNonRoot: true", "runAsNonRoot: false"))
            .unwrap_err()
            .contains("PodSecurity")
    );
    for manifests in
        [chart, run(&format!("{RENDER} {UNSECURED}")).unwrap(), read("deploy/example-workload.yaml")]
    {
        dry_run(&manifests).unwrap();
    }
}

/// Containers stand in for pods, and network aliases for the Services. The arguments and mount paths are unchanged.
#[tokio::test]
#[ignore = "needs Helm, Docker, debootstrap and root"]
async fn the_rendered_command_lines_start_a_secured_cluster_and_a_sidecar() {
    let manifests: Vec<Value> = serde_saphyr::from_multiple(&run(RENDER).unwrap()).unwrap();
    let set = &manifests.iter().find(|it| it["kind"] == "StatefulSet").unwrap()["spec"];
    let headless = manifests.iter().find(|it| it["spec"]["publishNotReadyAddresses"] == true).unwrap();
    let (node, peers) =
        (&set["template"]["spec"]["containers"][0], headless["metadata"]["name"].as_str().unwrap());
    assert_eq!(set["serviceName"], peers);
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        assert!(
            each(&node["ports"])
                .any(|port| port["name"] == node[probe]["httpGet"]["port"] && port["containerPort"] == 7401)
        );
    }

    let (authority, wildcard) = (Authority::default(), format!("*.{peers}.fleetcap.svc"));
    let ([cert, key], secrets) =
        (authority.issue(&["fleetcap.fleetcap.svc", &wildcard]), authority.path("secrets"));
    let callers = format!(
        "callers: [{{name: nodes, role: peer, certificate_names: ['{wildcard}']}}, {{name: admin, role: admin, token_file: token}}]"
    );
    let [cert, key, ca] = [cert, key, authority.path("ca.pem")].map(|file| fs::read_to_string(file).unwrap());
    fs::create_dir(&secrets).unwrap();
    for (name, contents) in [
        ("tls.crt", cert),
        ("tls.key", key),
        ("ca.crt", ca),
        ("callers.yaml", callers),
        ("token", token_of("admin")),
    ] {
        fs::write(format!("{secrets}/{name}"), contents).unwrap();
    }

    let (image, network) = (*IMAGE, format!("fleetcap-chart-{}", std::process::id()));
    run(&format!("docker network create --internal {network}")).unwrap();
    let (_network, mut containers) = (Finally(format!("docker network rm {network}")), Vec::new());
    let mut launch = |container: &Value, pod: &str, aliases: &str| {
        let mount = |mount: &Value| match mount["name"].as_str().unwrap() {
            "data" => format!(" --volume {}", mount["mountPath"].as_str().unwrap()),
            _ => format!(" --volume {secrets}:{}:ro", mount["mountPath"].as_str().unwrap()),
        };
        let mounts: String = each(&container["volumeMounts"]).map(mount).collect();
        let arguments: Vec<_> =
            each(&container["args"]).map(|it| it.as_str().unwrap().replace("$(POD_NAME)", pod)).collect();
        let options = format!(
            "--detach --read-only --cap-drop ALL --network {network} --hostname {pod} {aliases} {mounts}"
        );
        let id = run(&format!("docker run {options} {image} {}", arguments.join(" "))).unwrap();
        containers.push(Finally(format!("docker rm --force --volumes {id}")));
        id
    };
    for pod in (0..set["replicas"].as_u64().unwrap()).map(|ordinal| format!("fleetcap-{ordinal}")) {
        launch(
            node,
            &pod,
            &format!("--network-alias {pod}.{peers}.fleetcap.svc --network-alias fleetcap.fleetcap.svc"),
        );
    }
    let workload: Value = serde_saphyr::from_str(&read("deploy/example-workload.yaml")).unwrap();
    let sidecar = launch(&workload["spec"]["template"]["spec"]["initContainers"][0], "claims-7", "");

    let flags = "--server fleetcap.fleetcap.svc:7400 --tls-ca /secrets/fleetcap/ca.crt --token-file /secrets/fleetcap/token";
    let cli =
        |command: &str| run(&format!("docker exec {sidecar} fleetcap {command} {flags}")).unwrap_or_default();
    eventually("three nodes", || cli("cluster status").matches(" yes ").count() == 3).await;
    eventually("the sidecar's lease", || {
        cli("limit set fraud-vendor --max-concurrent 50").contains("50")
            && cli("lease list").contains("claims-7")
    })
    .await;
}
