//! Servers, forward proxies and clients that we did not write, on either side of the sidecar.

use std::{fs, time::Duration};

use axum::{Router, body::Bytes, extract::DefaultBodyLimit, routing::post};
use fleetcap_tests::real::{pki::Authority, servers::Server, turnover, web::*, *};
use tokio::{task::JoinSet, time::sleep};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{FLEETCAP, PROGRAMS, Rig, fleet_with_cap, text, verdict};

const CLIENTS: [&str; 6] = [
    "bash post.sh",
    "python3 post.py urllib",
    "python3 post.py httpx",
    "python3 post.py httpx-h2",
    "node post.mjs",
    "java Post.java",
];

/// Runs a line whose second word is one of the test programs, and gives all that it prints.
async fn run_program(line: &str) -> String {
    let (words, dir): (Vec<_>, _) = (line.split(' ').collect(), tempfile::tempdir().unwrap());
    let mut command = Process::command(words[0].as_ref());
    let output =
        within(command.arg(format!("{PROGRAMS}/{}", words[1])).args(&words[2..]).current_dir(&dir).output())
            .await
            .unwrap();
    text(&output.stdout) + &text(&output.stderr)
}

/// Answers with the length of the body.
async fn application() -> WebServer {
    let length = post(async |body: Bytes| body.len().to_string());
    WebServer::start(Router::new().route("/", length).layer(DefaultBodyLimit::disable())).await
}

async fn nginx(authority: &Authority, listen: &str, application: &WebServer) -> Server {
    let ([cert, key], url) = (authority.issue(&["localhost"]), application.url(""));
    let tls = format!("ssl_certificate {cert}; ssl_certificate_key {key};");
    Server::nginx(&format!("server {{ listen ADDRESS {listen}; {tls} location / {{ proxy_pass {url}; }} }}"))
        .await
}

async fn uvicorn(authority: &Authority) -> Server {
    let [cert, key] = authority.issue(&["localhost"]);
    let app =
        format!("python3 -B -m uvicorn vendor:app --app-dir {PROGRAMS} --lifespan off --log-level warning");
    Server::start(&format!("{app} --host HOST --port PORT --ssl-certfile {cert} --ssl-keyfile {key} --timeout-graceful-shutdown 0"), "").await
}

fn https_route(server: &Server, authority: &Authority) -> String {
    format!(
        "--upstream https://localhost:{} --ca-file {} --max-wait 60s",
        server.port(),
        authority.path("ca.pem")
    )
}

#[tokio::test]
#[ignore = "needs nginx, HAProxy, curl, Node, a JDK, and Python with programs/requirements.txt"]
async fn each_client_reaches_each_server() {
    let (fleet, application) = (fleet_with_cap(50).await, application().await);
    for (name, flags) in [
        ("nginx", ""),
        ("nginx http2", ""),
        ("nginx http2", "--http-version 1.1"),
        ("haproxy", ""),
        ("uvicorn", ""),
    ] {
        let authority = Authority::default();
        let server = match name {
            "haproxy" => {
                let (both, files) = (authority.path("both.pem"), authority.issue(&["localhost"]));
                fs::write(&both, files.map(|file| fs::read(file).unwrap()).concat()).unwrap();
                Server::haproxy(&format!(
                    "bind ADDRESS ssl crt {both} alpn h2,http/1.1\n server it {}",
                    application.address
                ))
                .await
            }
            "uvicorn" => uvicorn(&authority).await,
            _ => nginx(&authority, &name.replace("nginx", "ssl"), &application).await,
        };
        let sidecar =
            fleet.sidecar(&format!("{} {flags} --drain 0s", https_route(&server, &authority))).await;
        for client in CLIENTS {
            let printed = run_program(&format!("{client} {} 200000 3", sidecar.url("/"))).await;
            assert_eq!(printed, "200 200000\n".repeat(3), "{client} to {name} {flags}: {}", sidecar.log());
        }
        sidecar.stop().await;
    }
}

#[tokio::test]
#[ignore = "needs curl, Node, a JDK, and Python with programs/requirements.txt"]
async fn each_client_sees_the_refusal_of_a_large_post() {
    let rig = Rig::start(0, "").await;
    for client in CLIENTS {
        for (bytes, times) in [(200_000, 30), (5_000_000, 10), (32 << 20, 2)] {
            let printed = run_program(&format!("{client} {} {bytes} {times}", rig.sidecar.url("/"))).await;
            assert_eq!(printed, "429 full\n".repeat(times), "{client} with {bytes} bytes");
        }
    }
}

#[tokio::test]
#[ignore = "needs Python with programs/requirements.txt"]
async fn boto3_keeps_its_signature_when_the_sidecar_is_its_proxy() {
    let (fleet, authority) = (fleet_with_cap(1).await, Authority::default());
    let vendor = uvicorn(&authority).await;
    let sidecar = fleet.sidecar(&https_route(&vendor, &authority)).await;
    let (proxy, port) = (sidecar.url(""), vendor.port());
    assert_eq!(
        run_program(&format!("python3 s3.py {proxy}")).await,
        "403 None\n",
        "as a base URL it changes Host"
    );
    for endpoint in ["http://localhost".into(), format!("http://localhost:{port}")] {
        assert_eq!(run_program(&format!("python3 s3.py {endpoint} {proxy}")).await, "200 300000\n");
    }
    sidecar.until_metric("admitted_total", 3).await;
}

#[tokio::test]
#[ignore = "needs Python with programs/requirements.txt"]
async fn the_openai_client_does_not_retry_a_call_that_may_still_be_running() {
    let completion = r#"{"choices": [{"message": {"role": "assistant", "content": "Hi"}}]}"#;
    let routes = Router::new()
        .route(
            "/quick/chat/completions",
            post(async move || ([("content-type", "application/json")], completion)),
        )
        .route("/slow/chat/completions", post(std::future::pending::<()>));
    let rig = Rig::with_routes(1, "--timeout 2s --max-wait 60s", routes).await;
    assert_eq!(run_program(&format!("python3 chat.py {}", rig.sidecar.url("/quick"))).await, "Hi\n");
    assert_eq!(run_program(&format!("python3 chat.py {}", rig.sidecar.url("/slow"))).await, "504\n");
    rig.sidecar.until_metric("admitted_total", 2).await;
}

#[tokio::test]
#[ignore = "needs Python with programs/requirements.txt"]
async fn a_grpc_server_that_limits_pings_keeps_slow_calls_that_are_probed() {
    let (fleet, server) =
        (fleet_with_cap(9).await, Server::start(&format!("python3 {PROGRAMS}/health.py ADDRESS"), "").await);
    let sidecar = fleet.sidecar(&format!("--upstream http://{} --max-wait 60s", server.address)).await;
    let mut calls = JoinSet::new();
    // Each call brings a probe, and the server says nothing until all have begun.
    for _ in 0..6 {
        let mut client = HealthClient::new(channel(&sidecar.address));
        calls.spawn(async move { client.check(HealthCheckRequest { service: "x".repeat(14) }).await });
        sleep(Duration::from_secs(2)).await;
    }
    within(calls.join_all()).await.into_iter().for_each(|outcome| drop(outcome.unwrap()));
}

#[tokio::test]
#[ignore = "needs nginx and tinyproxy"]
async fn egress_passes_the_sites_proxy_with_its_credentials() {
    let (fleet, authority, application) =
        (fleet_with_cap(50).await, Authority::default(), application().await);
    let secure = nginx(&authority, "ssl http2", &application).await;
    let routes = [
        (https_route(&secure, &authority), "CONNECT localhost:"),
        (https_route(&secure, &authority) + " --http-version 1.1", "CONNECT localhost:"),
        (format!("--upstream {} --max-wait 60s", application.url("")), "POST http://127.0.0.1:"),
    ];
    for (route, logged) in routes {
        // "s3cret", with a letter encoded.
        for (password, by_variable, exempt, expected) in [
            ("s%33cret", false, "", "200 -"),
            ("s3cret", true, "", "200 -"),
            ("wrong", true, "localhost,127.0.0.0/8", "200 -"),
            ("", false, "", "502 upstream_unreachable"),
        ] {
            let (proxy, mut command) = (Server::tinyproxy().await, Process::command(FLEETCAP.as_ref()));
            let url = format!("http://pod:{password}@{}", proxy.address).replace("pod:@", "");
            command.env_clear().envs([("HTTPS_PROXY", &*url), ("HTTP_PROXY", &url), ("NO_PROXY", exempt)]);
            let sidecar = fleet
                .sidecar_from(
                    command,
                    &format!("{route} --drain 0s --proxy {}", if by_variable { "env" } else { &url }),
                )
                .await;
            for _ in 0..2 {
                assert_eq!(
                    verdict(&sidecar.send("POST", "/", &[]).await),
                    expected,
                    "{route} {url}: {}",
                    sidecar.log()
                );
            }
            let log = fs::read_to_string(proxy.dir.path().join("log")).unwrap();
            assert_eq!(log.contains(logged), exempt.is_empty(), "{log}");
            sidecar.stop().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx, HAProxy and tinyproxy"]
async fn the_sites_proxy_may_itself_be_reached_over_tls() {
    let (fleet, authority, application) =
        (fleet_with_cap(50).await, Authority::default(), application().await);
    let (secure, proxy) = (nginx(&authority, "ssl http2", &application).await, Server::tinyproxy().await);
    let (both, files) = (authority.path("both.pem"), authority.issue(&["127.0.0.1"]));
    fs::write(&both, files.map(|file| fs::read(file).unwrap()).concat()).unwrap();
    let front =
        Server::haproxy(&format!("mode tcp\n bind ADDRESS ssl crt {both}\n server proxy {}", proxy.address))
            .await;
    let flags = format!("{} --proxy https://pod:s3cret@{}", https_route(&secure, &authority), front.address);
    let sidecar = fleet.sidecar(&flags).await;
    assert_eq!(verdict(&sidecar.send("POST", "/", &[]).await), "200 -", "{}", sidecar.log());
    assert!(fs::read_to_string(proxy.dir.path().join("log")).unwrap().contains("CONNECT localhost:"));
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn no_call_is_lost_or_repeated_while_a_distant_nginx_turns_its_http2_connections_over() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    for requests_each in [1_000, 50] {
        let report = turnover::run(&fleet, "2", 4_000, requests_each, 1).await;
        assert_eq!((report.answered, report.processed_twice), (4_000, 0), "{report:?}");
    }
}
