//! What a user is told when the two ends of TLS do not fit, and which credentials the nodes have taken up.

use std::{fs, path::Path, time::Duration};

use fleetcap_tests::real::{pki::Authority, secured::*, sidecar::Sidecar, slow_link::SlowLink, *};
use fleetcap_transport::{Address, CredentialSources, describe};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{FLEETCAP, assert_says, cli, outcome};

#[tokio::test]
async fn each_mismatch_is_named_and_keeps_a_new_sidecar_unready() {
    let (secured, plain, other) =
        (Secured::start(FLEETCAP, 1).await, Fleet::start(FLEETCAP, 1).await, Authority::default());
    let (fleet, admin) = (&secured.fleet, secured.flags("admin"));
    let [cert, key] = other.issue(&["pod.example"]);
    for (fleet, flags, words) in [
        (fleet, String::new(), "the node uses TLS, and this call is in plain text"),
        (&plain, admin.clone(), "it does not use TLS"),
        (fleet, format!("--tls-ca={}", other.path("ca.pem")), "not from a CA that is trusted here"),
        (fleet, format!("{admin} --tls-server-name=other.example"), "node.example"),
        (fleet, format!("{admin} --tls-cert={cert} --tls-key={key}"), "refused this client's certificate"),
    ] {
        let error = cli(fleet, &format!("cluster status {flags}")).await.unwrap_err();
        assert!(error.contains(words) && !error.contains("fleetcap serve"), "{error}");
        let sidecar =
            Sidecar::start(FLEETCAP.as_ref(), &fleet.cluster.servers(), &format!("--permits {flags}"));
        let is_refused = |(status, body): &(u16, String)| *status == 503 && body.contains(words);
        wait_for(words, async || http_get(&sidecar.admin, "/readyz").await.filter(is_refused)).await;
    }

    cli(fleet, &format!("cluster status {admin} --tls-server-name=node.example")).await.unwrap();
    for (flags, words) in [
        (format!("{admin} --tls-server-name=a:7400"), "no port"),
        ("--tls-server-name=a".into(), "needs tls_ca"),
    ] {
        assert_says(&cli(fleet, &format!("cluster status {flags}")).await.unwrap_err(), &[words]);
    }
    assert_eq!(
        http_get(&fleet.cluster.nodes[0].http, "/").await.unwrap(),
        (400, "this port uses TLS; use https://\n".into())
    );
}

#[tokio::test]
async fn a_distant_node_is_known_to_refuse_a_certificate_that_has_replaced_a_good_one() {
    let secured = Secured::start(FLEETCAP, 1).await;
    let link = SlowLink::start(&secured.fleet.cluster.nodes[0].grpc, Duration::from_millis(300)).await;
    let address: Address = format!("127.0.0.1:{}", link.port).parse().unwrap();
    let [tls_cert, tls_key] = secured.authority.issue(&["pod.example"]).map(|file| Some(file.into()));
    let tls_ca = Some(secured.authority.ca_file());
    let credentials = CredentialSources { tls_ca, tls_cert, tls_key, ..Default::default() }.load().unwrap();
    let call = async || {
        let mut client = HealthClient::new(credentials.channel(address.endpoint(), &address));
        client.check(HealthCheckRequest::default()).await.map_err(|status| describe(&status))
    };
    call().await.unwrap();

    secured.authority.issue_until(&["pod.example"], 2_000);
    let is_named = |error: &String| error.contains("refused this client's certificate (CertificateExpired)");
    wait_for("the reason", async || call().await.err().filter(is_named)).await;
}

async fn shell(dir: &Path, script: &str) {
    outcome(Process::command("sh".as_ref()).args(["-ec", script]).current_dir(dir).output().await.unwrap())
        .unwrap();
}

#[tokio::test]
#[ignore = "needs openssl"]
async fn what_openssl_makes_by_default_is_refused_with_a_remedy_that_works() {
    const NEW: &str = "openssl req -noenc -newkey ec -pkeyopt ec_paramgen_curve";
    const NAMES: &str = "-addext subjectAltName=IP:127.0.0.1";
    const NO_CA: &str = "-addext basicConstraints=CA:FALSE";
    let own =
        |curve, more| format!("{NEW}:{curve} -x509 -subj /CN=node -keyout key -out cert {more}; cp cert ca");
    let signed = |curve, more| {
        format!(
            "{NEW}:{curve} -x509 -subj /CN=ca -keyout ca.key -out ca; {NEW}:P-256 -subj /CN=node {NAMES} -keyout key -out csr
             openssl x509 -req -in csr -CA ca -CAkey ca.key -out cert {more}"
        )
    };
    for (script, words) in [
        (own("P-256", NAMES.to_owned()), &["marked as a CA's", "basicConstraints=CA:FALSE"][..]),
        (own("P-256", NO_CA.into()), &["no subjectAltName"]),
        (own("P-521", format!("{NAMES} {NO_CA}")), &["P-521", "use P-256"]),
        (own("P-256", format!("{NAMES} {NO_CA}")), &[]),
        // From 3.2 on, OpenSSL makes it of version 3, but still drops its names.
        (signed("P-256", ""), &["subjectAltName", "fleetcap init"]),
        (signed("P-521", "-copy_extensions copy"), &["P-521", "use P-256"]),
        (signed("P-256", "-copy_extensions copy"), &[]),
    ] {
        let (dir, mut cluster) = (tempfile::tempdir().unwrap(), Cluster::plan(FLEETCAP.as_ref(), 1).unwrap());
        shell(dir.path(), &script).await;
        let ([cert, key, ca], node) =
            (["cert", "key", "ca"].map(|name| dir.path().join(name)), &mut cluster.nodes[0]);
        node.flags = vec![format!("--tls-cert={}", cert.display()), format!("--tls-key={}", key.display())];
        node.start().unwrap();
        let said = wait_for("an answer", async || {
            let mut status = Process::command(FLEETCAP.as_ref());
            status.args(["cluster", "status", "--server", node.grpc.as_str(), "--tls-ca"]).arg(&ca);
            match outcome(status.output().await.unwrap()) {
                _ if node.log().contains("error:") => Some(node.log()),
                Err(error) if error.contains("Connection refused") || error.contains("no answer") => None,
                answer => Some(answer.err().unwrap_or_default()),
            }
        })
        .await;
        assert!(
            said.is_empty() == words.is_empty() && words.iter().all(|it| said.contains(it)),
            "{script}: {said}"
        );
    }
}

#[tokio::test]
async fn a_command_shows_when_every_node_has_a_new_token_and_a_new_certificate() {
    let secured = Secured::start(FLEETCAP, 3).await;
    let line = format!("cluster credentials {}", secured.flags("viewer"));
    let until_all_have = async |words: &str| {
        let all_have = |table: &String| {
            table.split_whitespace().collect::<Vec<_>>().join(" ").matches(words).count() == 3
        };
        wait_for(words, async || cli(&secured.fleet, &line).await.ok().filter(all_have)).await;
    };
    until_all_have("Z 6 5 1 4000-01-01").await;
    fs::write(secured.authority.path("agent.token"), [token_of("agent"), token_of("next")].join("\n"))
        .unwrap();
    until_all_have("Z 6 6 1 4000-01-01").await;
    secured.authority.issue_until(&NODE_NAMES, 2100);
    until_all_have("Z 6 6 1 2100-01-01").await;
}
