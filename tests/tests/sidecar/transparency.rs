//! What goes in comes out, in every protocol, and only at the configured upstream.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::Request,
    response::{AppendHeaders, IntoResponse},
    routing::any,
};
use fleetcap_tests::real::{pki::Authority, web::*, *};
use http::{StatusCode, Version};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{io::AsyncWriteExt, net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{FLEETCAP, Rig, read_until, send_raw, text};

/// Answers any path with the request as it saw it.
pub fn mirror() -> Router {
    Router::new().fallback(async |request: Request| {
        let (head, body) = request.into_parts();
        let mut lines =
            vec![format!("{} {} {:?}", head.method, head.uri.path_and_query().unwrap(), head.version)];
        lines.extend(head.headers.iter().map(|(name, value)| format!("{name}: {}", text(value.as_bytes()))));
        lines[1..].sort_by_key(|line| line.split(':').next().map(String::from));
        lines.push(read_body(body).await.unwrap());
        let headers =
            [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("keep-alive", "timeout=5"), ("retry-after", "7")];
        (StatusCode::IM_A_TEAPOT, AppendHeaders(headers), lines.join("\n"))
    })
}

#[tokio::test]
async fn everything_passes_unchanged_but_hop_by_hop_headers_and_the_host() {
    let rig = Rig::with_routes(1, "", mirror()).await;
    let request = "GET /a%2Fb//../c?x=1&x=%20 HTTP/1.1\r\nHost: elsewhere.invalid\r\nX-Twice: 1\r\n\
                   Connection: close, x-secret\r\nX-Secret: 1\r\nProxy-Authorization: p\r\nKeep-Alive: 5\r\nX-Twice: é\r\n\
                   Authorization: Bearer t\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n";
    let response = read_until(&mut send_raw(&rig.sidecar, request).await, "\0").await;
    let (head, seen) = response.split_once("\r\n\r\n").unwrap();
    let expected = format!(
        "GET /a%2Fb//../c?x=1&x=%20 HTTP/1.1\nauthorization: Bearer t\nhost: {}\ntransfer-encoding: chunked\nx-twice: 1\nx-twice: é\nbody",
        rig.server.address
    );
    assert_eq!(seen, expected);
    assert!(
        head.starts_with("HTTP/1.1 418") && head.contains("set-cookie: a=1\r\nset-cookie: b=2"),
        "{head}"
    );
    assert!(
        head.contains("retry-after: 7") && !head.contains("keep-alive") && !head.contains("fleetcap"),
        "{head}"
    );

    let head_only = rig.sidecar.send("HEAD", "/ms/0", &[]).await;
    assert_eq!(header(&head_only, "content-length"), Some("4"));
    let tunnel =
        read_until(&mut send_raw(&rig.sidecar, "CONNECT elsewhere.invalid:80 HTTP/1.1\r\n\r\n").await, "}")
            .await;
    assert!(tunnel.starts_with("HTTP/1.1 405"), "{tunnel}");
}

#[tokio::test]
async fn http2_reaches_an_upstream_of_either_version() {
    for (flags, seen) in [("", "HTTP/1.1"), ("--http2", "HTTP/2.0")] {
        let rig = Rig::with_routes(1, flags, mirror()).await;
        let request =
            http::Request::put(rig.sidecar.url("/x")).header("cookie", "a=1").header("cookie", "b=2");
        let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
        let response = client.request(request.body(Body::from("body")).unwrap()).await.unwrap();
        assert_eq!(response.version(), Version::HTTP_2);
        let body = read_body(response).await.unwrap();
        assert!(
            body.starts_with(&format!("PUT /x {seen}"))
                && body.contains("cookie: a=1; b=2")
                && body.ends_with("\nbody"),
            "{body}"
        );
    }
}

#[tokio::test]
async fn grpc_passes_with_its_trailers_and_is_refused_with_a_status() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(1).await;
    // A node is a gRPC server like any other.
    let sidecar = fleet.sidecar(&format!("--upstream http://{}", fleet.cluster.nodes[0].grpc)).await;
    let mut client = HealthClient::new(channel(&sidecar.address));
    assert_eq!(
        client.check(HealthCheckRequest::default()).await.unwrap().metadata().get("grpc-status").unwrap(),
        "0"
    );
    assert_eq!(
        client.check(HealthCheckRequest { service: "?".into() }).await.unwrap_err().code(),
        Code::NotFound
    );

    let mut stream = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    stream.message().await.unwrap();
    let refusal = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert!(
        refusal.code() == Code::ResourceExhausted && refusal.metadata().get("fleetcap-rejected").is_some()
    );

    drop(stream);
    let down = fleet.sidecar(&format!("--upstream http://{} --max-wait 60s", free_address())).await;
    let failure =
        HealthClient::new(channel(&down.address)).check(HealthCheckRequest::default()).await.unwrap_err();
    assert!(failure.code() == Code::Unavailable && failure.metadata().get("fleetcap-rejected").is_none());
}

#[tokio::test]
async fn a_large_body_streams_both_ways_at_once() {
    const CHUNKS: usize = 4_096;
    let echo = Router::new().route("/echo", any(async |body: Body| body));
    let rig = Rig::with_routes(1, "", echo).await;
    let ((upload, chunks), chunk) =
        (tokio::sync::mpsc::channel::<Result<_, Infallible>>(1), Bytes::from(vec![7; 64 * 1024]));
    upload.send(Ok(chunk.clone())).await.unwrap();
    let body = Body::from_stream(tokio_stream::wrappers::ReceiverStream::new(chunks));
    let mut response = web_client()
        .request(http::Request::post(rig.sidecar.url("/echo")).body(body).unwrap())
        .await
        .unwrap();

    // Each chunk is sent only once the one before has come back, which no proxy that buffers could manage.
    let mut echoed = 0;
    for sent in 1..=CHUNKS {
        while echoed < sent * chunk.len() {
            echoed += within(response.frame()).await.unwrap().unwrap().into_data().unwrap().len();
        }
        if sent < CHUNKS {
            upload.send(Ok(chunk.clone())).await.unwrap();
        }
    }
    drop(upload);
    assert_eq!(read_body(response).await.unwrap(), "");
}

pub const UPGRADE: &str =
    "GET /socket HTTP/1.1\r\nHost: x\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\n";

/// Switches protocols, and then echoes.
pub fn socket() -> Router {
    let switch = async |mut request: Request| {
        let (protocol, upgraded) = (request.headers()["upgrade"].clone(), hyper::upgrade::on(&mut request));
        tokio::spawn(async {
            let (mut from, mut to) = tokio::io::split(TokioIo::new(upgraded.await.unwrap()));
            tokio::io::copy(&mut from, &mut to).await
        });
        (StatusCode::SWITCHING_PROTOCOLS, [("upgrade", protocol), ("connection", "upgrade".parse().unwrap())])
            .into_response()
    };
    Router::new().route("/socket", any(switch))
}

#[tokio::test]
async fn an_upgraded_connection_holds_its_permit_until_it_is_closed_or_the_lease_is_lost() {
    let mut rig = Rig::with_routes(1, "", socket()).await;
    for lose_lease in [false, true] {
        let mut socket = send_raw(&rig.sidecar, UPGRADE).await;
        let head = read_until(&mut socket, "\r\n\r\n").await;
        assert!(head.starts_with("HTTP/1.1 101") && head.contains("upgrade: websocket"), "{head}");
        socket.write_all(b"ping").await.unwrap();
        assert_eq!(read_until(&mut socket, "ping").await, "ping");
        assert_eq!(rig.sidecar.get("/ms/0").await.status(), 429);
        if lose_lease {
            rig.fleet.cluster.kill().await;
            assert_eq!(read_until(&mut socket, "\0").await, "");
        }
        drop(socket);
        rig.sidecar.until_metric("in_flight", 0).await;
    }
}

#[tokio::test]
async fn a_call_that_may_have_been_sent_is_never_sent_again() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(9).await;
    let (listener, requests, mut serving) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicU32::new(0)), JoinSet::new());
    let sidecar =
        fleet.sidecar(&format!("--upstream http://{} --max-wait 60s", listener.local_addr().unwrap())).await;
    let counted = requests.clone();
    // It answers a connection's first request, and hangs up on the second.
    serving.spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            for answer in ["HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n", ""] {
                counted.fetch_add((!read_until(&mut socket, "\r\n\r\n").await.is_empty()).into(), SeqCst);
                socket.write_all(answer.as_bytes()).await.unwrap();
            }
        }
    });
    assert_eq!(sidecar.get("/").await.status(), 200);
    let failed = sidecar.get("/").await;
    assert_eq!(
        (failed.status().as_u16(), header(&failed, "fleetcap-error"), requests.load(SeqCst)),
        (502, Some("upstream_failed"), 2)
    );
    assert_eq!(header(&failed, "x-should-retry"), Some("false"));
}

/// It insists on a client certificate. Also gives the flags for a route to it.
#[allow(deprecated, reason = "ring has no post-quantum algorithms, but builds with only a C compiler")]
pub async fn https_listener(authority: &Authority, protocols: &[&str]) -> (TcpListener, TlsAcceptor, String) {
    let ([chain, key], mut roots) = (authority.issue(&["localhost"]), RootCertStore::empty());
    roots.add(CertificateDer::from_pem_file(authority.ca_file()).unwrap()).unwrap();
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build().unwrap(),
        );
    let (chain, key) =
        (vec![CertificateDer::from_pem_file(chain).unwrap()], PrivateKeyDer::from_pem_file(key).unwrap());
    let mut config = builder.with_single_cert(chain, key).unwrap();
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
    let (listener, [cert, key]) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), authority.issue(&["caller"]));
    let (port, ca) = (listener.local_addr().unwrap().port(), authority.path("ca.pem"));
    let flags = format!(
        "--upstream https://localhost:{port} --ca-file {ca} --cert-file {cert} --key-file {key} --max-wait 60s"
    );
    (listener, TlsAcceptor::from(Arc::new(config)), flags)
}

pub struct HttpsServer {
    pub port: u16,
    pub flags: String,
    _serving: JoinSet<()>,
}

pub async fn https_server(authority: &Authority, protocols: &[&str], routes: Router) -> HttpsServer {
    let (listener, acceptor, flags) = https_listener(authority, protocols).await;
    let (port, mut serving) = (listener.local_addr().unwrap().port(), JoinSet::new());
    serving.spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(socket) = acceptor.accept(socket).await else { continue };
            let service = TowerToHyperService::new(routes.clone());
            tokio::spawn(async {
                auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service).await
            });
        }
    });
    HttpsServer { port, flags, _serving: serving }
}

#[tokio::test]
async fn an_https_upstream_is_verified_and_shown_a_client_certificate() {
    let (fleet, authority, stranger) =
        (Fleet::start(FLEETCAP, 1).await, Authority::default(), Authority::default());
    fleet.set_cap(9).await;
    let ([cert, key], [ca, other_ca]) =
        (authority.issue(&["pod"]), [&authority, &stranger].map(|it| it.path("ca.pem")));
    let identity = format!("--cert-file {cert} --key-file {key}");
    for (protocols, host, flags, seen) in [
        (
            &["h2", "http/1.1"][..],
            "localhost",
            format!("--ca-file {ca} {identity}"),
            Some("GET /v2/x HTTP/2.0"),
        ),
        (&[], "localhost", format!("--ca-file {ca} {identity}"), Some("GET /v2/x HTTP/1.1")),
        (&[], "127.0.0.1", format!("--ca-file {ca} {identity}"), None),
        (&[], "localhost", format!("--ca-file {other_ca} {identity}"), None),
        (&[], "localhost", format!("--ca-file {ca}"), None),
    ] {
        let HttpsServer { port, _serving, .. } = https_server(&authority, protocols, mirror()).await;
        let sidecar = fleet
            .sidecar(&format!("--upstream https://{host}:{port}/v2/ --max-wait 60s --drain 0s {flags}"))
            .await;
        let response = sidecar.get("/x").await;
        assert_eq!(response.status(), if seen.is_some() { 418 } else { 502 }, "{flags}");
        assert!(read_body(response).await.unwrap().starts_with(seen.unwrap_or("{")));
        sidecar.stop().await;
    }
}
