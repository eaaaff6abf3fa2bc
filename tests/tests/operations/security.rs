//! A secured cluster in use: its clients, rotation, revocation, and bounds on each caller.

use std::{fs, sync::Arc};

use fleetcap_proto::v1::{limit_service_client::LimitServiceClient, *};
use fleetcap_sdk::{Client, Reason};
use fleetcap_tests::real::{pki::Authority, secured::*, sidecar::Sidecar, web::*, *};
use fleetcap_transport::tls;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::Code;

use crate::{FLEETCAP, SteadyLoad, assert_says, cli, outcome};

#[tokio::test]
async fn the_sdk_the_sidecar_and_the_commands_work_through_a_follower_under_their_own_names() {
    let secured = Secured::start(FLEETCAP, 3).await;
    let (fleet, [admin, viewer, agent]) =
        (&secured.fleet, ["admin", "viewer", "agent"].map(|caller| secured.flags(caller)));
    let follower = &fleet.cluster.nodes[(fleet.cluster.leader().await.unwrap() + 1) % 3];
    let mut set = Process::command(FLEETCAP.as_ref());
    set.args([
        "limit",
        "set",
        LIMIT,
        "--max-concurrent=9",
        "--classes=jobs",
        "--classes=web",
        "--server",
        follower.grpc.as_str(),
    ]);
    outcome(
        set.env("FLEETCAP_TOKEN", token_of("admin"))
            .env("FLEETCAP_TLS_CA", secured.authority.ca_file())
            .output()
            .await
            .unwrap(),
    )
    .unwrap();
    assert_says(
        &cli(fleet, &format!("limit history {viewer}")).await.unwrap(),
        &["admin", "created", "max_concurrent: 9"],
    );
    assert_says(
        &cli(fleet, &format!("limit delete vendor {viewer}")).await.unwrap_err(),
        &["role viewer", "needs admin"],
    );
    assert_says(&cli(fleet, "limit list").await.unwrap_err(), &["--tls-ca"]);
    assert_says(
        &cli(fleet, &format!("cluster status {admin}")).await.unwrap(),
        &["follower", env!("CARGO_PKG_VERSION")],
    );

    let [cert, key] = secured.authority.issue(&["pod.example"]);
    let by_certificate = Client::builder().tls_ca(secured.authority.ca_file()).tls_identity(cert, key);
    for (builder, limit, class, expected) in [
        (by_certificate, LIMIT, "", None),
        (secured.client("batch"), LIMIT, "jobs", None),
        (secured.client("batch"), LIMIT, "web", Some(Reason::Unauthorized)),
        (secured.client("batch"), LIMIT, "", Some(Reason::Unauthorized)),
        (secured.client("batch"), "other", "jobs", Some(Reason::Unauthorized)),
        (secured.client("viewer"), LIMIT, "", Some(Reason::Unauthorized)),
        (secured.client("agent").token(token_of("wrong")), LIMIT, "", Some(Reason::Unauthorized)),
    ] {
        assert!(!format!("{builder:?}").contains("hunter2"));
        let client = builder.servers(follower.grpc.as_str()).build().unwrap();
        let bulkhead = client.bulkhead(limit).with_class(class);
        wait_for(&format!("{class}: {expected:?}"), async || {
            (bulkhead.acquire().await.err().map(|it| it.reason()) == expected).then_some(())
        })
        .await;
        client.shutdown().await;
    }

    let server = WebServer::start(WebVendor::default().routes()).await;
    let sidecar = fleet
        .sidecar(&format!("--upstream {} --max-wait 60s --log-level trace {agent}", server.url("")))
        .await;
    assert!(sidecar.get("/ms/0").await.status() == 200 && !sidecar.log().contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn grpcurl_works_with_a_token() {
    let secured = Secured::start(FLEETCAP, 1).await;
    let mut grpcurl = Process::command("grpcurl".as_ref());
    grpcurl.args([
        "-cacert",
        &secured.authority.path("ca.pem"),
        "-H",
        &format!("authorization: Bearer {}", token_of("admin")),
    ]);
    grpcurl.args([
        "-d",
        r#"{"name":"vendor","max_concurrent":50}"#,
        &secured.fleet.cluster.servers(),
        "fleetcap.v1.LimitService/SetLimit",
    ]);
    assert_says(&outcome(grpcurl.output().await.unwrap()).unwrap(), &["\"maxConcurrent\": 50"]);
}

#[tokio::test]
async fn the_authority_the_certificates_and_a_token_are_all_replaced_under_load() {
    let mut secured = Secured::start(FLEETCAP, 3).await;
    secured.fleet.set_cap(50).await;
    let load =
        SteadyLoad::start(&secured.fleet, secured.client("agent").build().unwrap().bulkhead(LIMIT)).await;
    let (old, new) = (&secured.authority, Authority::default());
    let [old_root, new_root] = [old, &new].map(|authority| fs::read_to_string(authority.ca_file()).unwrap());
    let until_all_nodes = async |what, roots: &str, works: bool| {
        fs::write(new.path("probe.pem"), roots).unwrap();
        let sources = fleetcap_transport::CredentialSources {
            tls_ca: Some(new.path("probe.pem").into()),
            ..Default::default()
        };
        for address in secured.fleet.cluster.addresses() {
            let probe = async || {
                let mut client = LimitServiceClient::new(
                    sources.clone().load().unwrap().channel(address.endpoint(), &address),
                );
                let code = client.list_limits(ListLimitsRequest::default()).await.unwrap_err().code();
                ((code == Code::Unauthenticated) == works).then_some(())
            };
            wait_for(what, probe).await;
        }
    };

    fs::write(old.ca_file(), format!("{old_root}{new_root}")).unwrap();
    let [cert, key] = new.issue(&NODE_NAMES);
    // Until its key follows, the new certificate cannot be used.
    fs::copy(cert, old.path("node.example.pem")).unwrap();
    for node in &secured.fleet.cluster.nodes {
        wait_for("a warning", async || {
            (secured.https_head("admin", &node.http, "/healthz", "").await.is_some()
                && node.log().contains("cannot reload"))
            .then_some(())
        })
        .await;
    }
    fs::copy(key, old.path("node.example.key")).unwrap();
    until_all_nodes("the new certificate", &new_root, true).await;
    until_all_nodes("the end of the old one", &old_root, false).await;
    fs::write(old.ca_file(), new_root).unwrap();
    fs::write(old.path("agent.token"), token_of("rotated")).unwrap();
    eventually("the new token", || {
        secured.fleet.cluster.nodes.iter().all(|node| node.log().contains("reloaded the callers"))
    })
    .await;
    load.assert_undisturbed(&secured.fleet).await;

    // Every connection to it is made anew.
    let leader = secured.fleet.cluster.leader().await.unwrap();
    secured.fleet.cluster.nodes[leader].kill().await;
    secured.fleet.cluster.start().await.unwrap();
    load.assert_undisturbed(&secured.fleet).await;
}

#[tokio::test]
async fn taking_a_caller_out_of_the_file_ends_its_streams_and_a_broken_file_changes_nothing() {
    let secured = Secured::start(FLEETCAP, 1).await;
    secured.fleet.set_brief(5).await;
    let (node, file) = (&secured.fleet.cluster.nodes[0], secured.authority.path("callers.yaml"));
    let bulkhead = secured.client("agent").build().unwrap().bulkhead(LIMIT);
    bulkhead.wait_for_lease().await.unwrap();
    let mut viewer = LimitServiceClient::new(secured.channel("viewer", &node.grpc));
    let mut watch = viewer.watch_limits(WatchLimitsRequest::default()).await.unwrap().into_inner();

    fs::write(&file, "callers: [").unwrap();
    eventually("a warning", || node.log().contains("cannot reload")).await;
    viewer.list_limits(ListLimitsRequest::default()).await.unwrap();

    fs::write(&file, CALLERS.lines().take(2).collect::<Vec<_>>().join("\n")).unwrap();
    while within(watch.message()).await.is_ok() {}
    assert_eq!(
        viewer.list_limits(ListLimitsRequest::default()).await.unwrap_err().code(),
        Code::Unauthenticated
    );
    eventually("the refusal", || {
        bulkhead.try_acquire().is_err_and(|refusal| refusal.reason() == Reason::Unauthorized)
    })
    .await;
}

#[tokio::test]
async fn a_callers_streams_and_connections_are_bounded_and_a_stranger_keeps_no_connection() {
    let secured = Secured::start(FLEETCAP, 1).await;
    let node = &secured.fleet.cluster.nodes[0];
    let mut stranger = tokio::net::TcpStream::connect(node.grpc.as_str()).await.unwrap();
    let mut clients = ["meagre", "meagre", "meagre", "viewer"]
        .map(|who| LimitServiceClient::new(secured.channel(who, &node.grpc)));
    let mut watch = async |client: usize| clients[client].watch_limits(WatchLimitsRequest::default()).await;
    let open = [watch(0).await.unwrap(), watch(1).await.unwrap()];
    assert_says(watch(0).await.unwrap_err().message(), &["max_streams"]);
    assert_says(watch(2).await.unwrap_err().message(), &["max_connections"]);
    watch(3).await.unwrap();
    drop(open);
    wait_for("room for a stream", async || watch(0).await.ok()).await;

    assert!(within(tokio::io::AsyncReadExt::read_u8(&mut stranger)).await.is_err());
    let browser = format!("Authorization: Basic {}\r\n", "YW55Omh1bnRlcjItdmlld2VyLTAxMjM0NTY3ODk=");
    assert_says(&secured.https_head("nobody", &node.http, "/metrics", &browser).await.unwrap(), &["200 OK"]);
}

#[tokio::test]
async fn a_mistake_in_the_callers_names_its_line_and_never_a_token() {
    let (dir, cluster) = (tempfile::tempdir().unwrap(), Cluster::plan(FLEETCAP.as_ref(), 3).unwrap());
    fs::write(dir.path().join("good"), format!("\u{feff}{} \r\n\r\n", token_of("a"))).unwrap();
    fs::write(dir.path().join("short"), "hunter2").unwrap();
    let first = "callers:\n  - {name: a, role: admin, token_file: good}\n";
    for (second, words) in [
        ("{name: b, role: root, token_file: good}", [":3: callers[1].role", "use admin, viewer"]),
        ("{name: b, role: agent, token_file: good}", [":3: callers[1]", "the same token"]),
        ("{name: a, role: agent, certificate_names: [x]}", [":3: callers[1]", "the same name"]),
        ("{name: b, role: agent, token_file: short}", [":3: callers[1]: token_file", "16 to"]),
        ("{name: b, role: agent, token_env: hunter2}", [":3: callers[1]", "token_env: no variable"]),
        ("{name: b, role: agent, token: hunter2}", [":3:", "token"]),
        ("{name: b, role: agent, service_accounts: [claims]}", [":3: callers[1]", "use NAMESPACE/NAME"]),
        ("{name: b, role: agent, service_accounts: [shop/*]}", ["service_accounts", "--token-audience"]),
        ("{name: b, role: agent}", [":3: callers[1]", "give token_file"]),
        ("{name: b, role: viewer, certificate_names: [x], limits: [v]}", [":3: callers[1]", "only an agent"]),
        ("{name: b, role: agent, certificate_names: [x]}", ["--auth-file", "role peer"]),
    ] {
        fs::write(dir.path().join("callers.yaml"), format!("{first}  - {second}\n")).unwrap();
        let mut serve = cluster.nodes[0].command();
        let error = outcome(
            within(serve.arg("--auth-file").arg(dir.path().join("callers.yaml")).output()).await.unwrap(),
        )
        .unwrap_err();
        assert_says(&error, &words);
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_sidecar_can_serve_tls_and_ask_its_callers_for_certificates() {
    let secured = Secured::start(FLEETCAP, 1).await;
    secured.fleet.set_cap(5).await;
    let (server, [cert, key]) = (
        WebServer::start(WebVendor::default().routes()).await,
        secured.authority.issue(&["sidecar", "127.0.0.1"]),
    );
    let tls = format!(
        "--listen-cert-file {cert} --listen-key-file {key} --listen-ca-file {}",
        secured.authority.path("ca.pem")
    );
    let flags = format!("--upstream {} --max-wait 60s {tls} {}", server.url(""), secured.flags("agent"));
    let sidecar = Sidecar::start(FLEETCAP.as_ref(), &secured.fleet.cluster.servers(), &flags);
    wait_for("the probe", async || {
        secured
            .https_head("nobody", &sidecar.admin, "/readyz", "")
            .await
            .filter(|head| head.contains("200 OK"))
    })
    .await;
    assert_says(&secured.https_head("sidecar", &sidecar.address, "/ms/0", "").await.unwrap(), &["200 OK"]);
    assert_eq!(secured.https_head("nobody", &sidecar.address, "/ms/0", "").await, None);
}

#[tokio::test]
async fn the_expiry_of_the_certificate_in_use_is_a_metric_that_follows_a_renewal() {
    let secured = Secured::start(FLEETCAP, 1).await;
    let expiry = async |kind| {
        metric(
            &secured.metrics().await,
            &format!("fleetcap_certificate_expiry_timestamp_seconds{{kind=\"{kind}\"}}"),
        )
    };
    let year_2100 = Some(4_102_444_800.0);
    assert!(expiry("node").await > year_2100 && expiry("roots").await > year_2100);
    secured.authority.issue_until(&NODE_NAMES, 2100);
    wait_for("the new time", async || (expiry("node").await == year_2100).then_some(())).await;
}

#[tokio::test]
#[allow(deprecated, reason = "ring has no post-quantum algorithms, but builds with only a C compiler")]
async fn a_node_takes_a_quick_key_exchange_from_any_client_that_has_one() {
    use rustls::{ClientConfig, HandshakeKind, NamedGroup, crypto::*};

    let secured = Secured::start(FLEETCAP, 1).await;
    let roots = || tls::roots_in(&secured.authority.ca_file()).unwrap();
    let offering = |kx_groups| {
        let provider = CryptoProvider { kx_groups, ..ring::default_provider() };
        let builder = ClientConfig::builder_with_provider(provider.into());
        builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots())
            .with_no_client_auth()
    };
    let agreed = async |config: ClientConfig| {
        let socket = TcpStream::connect(secured.fleet.cluster.nodes[0].grpc.as_str()).await.unwrap();
        let stream =
            TlsConnector::from(Arc::new(config)).connect("127.0.0.1".try_into().unwrap(), socket).await;
        let (_, session) = stream.unwrap().into_inner();
        (session.negotiated_key_exchange_group().unwrap().name(), session.handshake_kind().unwrap())
    };

    let ours = tls::client_config(roots(), None).unwrap();
    assert_eq!(agreed(ours).await, (NamedGroup::X25519, HandshakeKind::Full));
    let (p256, p384) = (ring::kx_group::SECP256R1, ring::kx_group::SECP384R1);
    assert_eq!(agreed(offering(vec![p384, p256])).await.0, NamedGroup::secp256r1);
    assert_eq!(agreed(offering(vec![p384])).await.0, NamedGroup::secp384r1);
}
