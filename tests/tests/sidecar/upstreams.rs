//! The life of a connection to the upstream: made, full, turned away, silent and closed.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::body::{Body, Bytes};
use fleetcap_tests::real::{
    pki::Authority,
    proxy::{Mode, Proxy},
    raw::{CLOSE, RawVendor},
    web::*,
    *,
};
use http::{HeaderMap, Request, Response};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::sleep,
};

use crate::{
    ask, fleet_with_cap,
    transparency::{https_server, mirror},
    verdict,
};

/// Refuses so many streams, each after reading so many bytes of it. It answers the rest with their body's checksum.
#[derive(Clone, Default)]
struct Refusing {
    refusals: Arc<Mutex<(u32, usize)>>,
    processed: Arc<AtomicU32>,
    connections: Arc<AtomicU32>,
}

impl Refusing {
    async fn serve(self, listener: TcpListener) {
        loop {
            let (socket, vendor) = (listener.accept().await.unwrap().0, self.clone());
            self.connections.fetch_add(1, SeqCst);
            tokio::spawn(async move {
                let mut connection = h2::server::handshake(socket).await.unwrap();
                while let Some(Ok((request, respond))) = connection.accept().await {
                    tokio::spawn(vendor.clone().answer(request.into_body(), respond));
                }
            });
        }
    }

    async fn answer(self, mut body: h2::RecvStream, mut respond: h2::server::SendResponse<Bytes>) {
        let (refusals, after_bytes) = *self.refusals.lock().unwrap();
        let mut read = Vec::new();
        while (refusals == 0 || read.len() < after_bytes)
            && let Some(data) = body.data().await
        {
            let data = data.unwrap();
            body.flow_control().release_capacity(data.len()).unwrap();
            read.extend(data);
        }
        if refusals > 0 {
            self.refusals.lock().unwrap().0 -= 1;
            return respond.send_reset(h2::Reason::REFUSED_STREAM);
        }
        self.processed.fetch_add(1, SeqCst);
        let sum = format!("{:010}", crc32fast::hash(&read));
        let mut stream = respond
            .send_response(Response::builder().header("content-length", 10).body(()).unwrap(), false)
            .unwrap();
        stream.send_data(sum.into(), false).unwrap();
        stream.send_trailers(HeaderMap::from_iter([("sum".parse().unwrap(), 1.into())])).unwrap();
    }
}

#[tokio::test]
async fn what_the_upstream_never_began_is_sent_again_under_one_permit_or_said_not_to_be_sent() {
    let (fleet, vendor) = (fleet_with_cap(1).await, Refusing::default());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let flags =
        format!("--upstream http://{} --http-version 2 --max-wait 60s", listener.local_addr().unwrap());
    let (_serving, sidecar) =
        (JoinSet::from_iter([vendor.clone().serve(listener)]), fleet.sidecar(&flags).await);
    let cases = [
        (0, 3, 0),
        (100, 3, 100),
        (1 << 20, 2, 1 << 20),
        (8 << 20, 2, 100_000),
        (8 << 20, 1, 2 << 20),
        (100, u32::MAX, 0),
    ];
    for (number, (bytes, refusals, after_bytes)) in (1..).zip(cases) {
        *vendor.refusals.lock().unwrap() = (refusals, after_bytes);
        let body: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(bytes).collect();
        let sum = format!("{:010}", crc32fast::hash(&body));
        let response =
            within(web_client().request(Request::post(sidecar.url("/")).body(Body::from(body)).unwrap()))
                .await
                .unwrap();
        if number <= 4 {
            assert_eq!(read_body(response).await, Some(sum));
        } else {
            assert_eq!(
                (verdict(&response).as_str(), header(&response, "x-should-retry")),
                ("502 upstream_unreachable", None)
            );
        }
        assert_eq!(vendor.processed.load(SeqCst), number.min(4));
        sidecar.until_metric("admitted_total", number).await;
    }
    assert!(vendor.connections.load(SeqCst) <= 3, "refusals bring no storm of connections");
    *vendor.refusals.lock().unwrap() = (0, 0);
    for lengths in [
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n",
        "Content-Length: 3, 3\r\n\r\nabc",
    ] {
        let answer = ask(&sidecar, format!("POST / HTTP/1.1\r\nConnection: close\r\n{lengths}")).await;
        assert!(answer.ends_with(&crc32fast::hash(b"abc").to_string()), "{answer}");
    }
    let with_trailers = ask(&sidecar, "GET / HTTP/1.1\r\nTE: trailers\r\nConnection: close\r\n\r\n").await;
    assert!(with_trailers.ends_with("\r\n0\r\nsum: 1\r\n\r\n"), "{with_trailers}");
}

#[tokio::test]
async fn another_connection_opens_when_the_upstream_allows_too_few_streams() {
    for (cap, streams) in [(200, 100), (30, 1), (250, 128)] {
        let (fleet, vendor) = (fleet_with_cap(cap).await, WebVendor::default());
        let (listener, routes) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), vendor.routes());
        let flags = format!(
            "--upstream http://{} --http2 --queue-limit 999 --max-wait 60s",
            listener.local_addr().unwrap()
        );
        let _serving = JoinSet::from_iter([async move {
            loop {
                let (socket, service) = (
                    TokioIo::new(listener.accept().await.unwrap().0),
                    TowerToHyperService::new(routes.clone()),
                );
                let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                tokio::spawn(builder.max_concurrent_streams(streams).serve_connection(socket, service));
            }
        }]);
        let sidecar = fleet.sidecar(&flags).await;
        let calls: JoinSet<_> = (0..cap).map(|_| web_client().request(get(&sidecar.url("/held")))).collect();
        vendor.sees(cap).await;
        vendor.set_open(true);
        assert!(calls.join_all().await.iter().all(|response| response.as_ref().unwrap().status() == 200));
    }
}

#[tokio::test]
async fn a_silent_http2_connection_is_replaced_and_its_calls_fail_long_before_their_timeout() {
    let (fleet, vendor) = (fleet_with_cap(100).await, WebVendor::default());
    let server = WebServer::start(vendor.routes()).await;
    let balancer = Proxy::start(vec![server.address.to_string().parse().unwrap()]).await;
    let sidecar = fleet
        .sidecar(&format!("--upstream http://{} --http2 --timeout 1h --max-wait 60s", balancer.address))
        .await;
    let streaming = sidecar.get("/stream").await;
    balancer.forget_connections();
    let mut calls = JoinSet::new();
    let answered = async || {
        calls.spawn(web_client().request(get(&sidecar.url("/ms/0"))));
        sleep(Duration::from_millis(250)).await;
        (vendor.counts().completed > 0).then_some(())
    };
    wait_for("a new connection", answered).await;
    let verdicts: Vec<_> =
        within(calls.join_all()).await.iter().map(|response| verdict(response.as_ref().unwrap())).collect();
    assert!(
        verdicts.contains(&"502 upstream_failed".into()) && verdicts.contains(&"200 -".into()),
        "{verdicts:?}"
    );
    assert_eq!(within(read_body(streaming)).await, None);
    sidecar.until_metric("in_flight", 0).await;
    assert!(sidecar.log().contains("went silent"), "{}", sidecar.log());
}

#[tokio::test]
async fn a_silent_connection_keeps_its_calls_if_new_ones_do_no_better_or_if_calls_must_finish() {
    let outlast = async |flags: &str, new_ones_work: bool| {
        let (fleet, vendor) = (fleet_with_cap(1).await, WebVendor::default());
        let server = WebServer::start(vendor.routes()).await;
        let balancer = Proxy::start(vec![server.address.to_string().parse().unwrap()]).await;
        let sidecar = fleet
            .sidecar(&format!(
                "--upstream http://{} --http2 --timeout 1h --max-wait 60s {flags}",
                balancer.address
            ))
            .await;
        assert_eq!(sidecar.get("/ms/0").await.status(), 200);
        if new_ones_work {
            balancer.forget_connections()
        } else {
            balancer.set(Mode::Blackhole)
        }
        let mut call = std::pin::pin!(sidecar.get("/ms/0"));
        assert!(tokio::time::timeout(Duration::from_secs(13), &mut call).await.is_err(), "{flags}");
        sidecar.until_metric("in_flight", 1).await;
        if !new_ones_work {
            balancer.set(Mode::Open);
            assert_eq!(call.await.status(), 200);
        }
    };
    tokio::join!(outlast("", false), outlast("--finish-abandoned 1h", true));
}

#[tokio::test]
async fn a_connection_that_stalls_or_fails_at_any_stage_leaves_its_call_unsent() {
    let (fleet, mute, authority) = (fleet_with_cap(50).await, RawVendor::start().await, Authority::default());
    let (refusing, ca) = (RawVendor::start().await, authority.path("ca.pem"));
    refusing.expect("\r\n\r\n", format!("HTTP/1.1 403 Forbidden\r\n\r\n{CLOSE}"));
    let (mute, refusing) = (mute.address, refusing.address);
    for (flags, logged) in [
        (format!("--upstream https://{mute} --ca-file {ca}"), "TLS handshake"),
        (format!("--upstream https://{mute} --ca-file {ca} --http-version 1.1"), "TLS handshake"),
        (format!("--upstream http://{mute} --http2"), "starting HTTP/2"),
        (format!("--upstream http://{refusing} --http2"), "starting HTTP/2"),
        (format!("--upstream https://{refusing} --ca-file {ca} --proxy {mute}"), "through the proxy"),
        (format!("--upstream https://{mute} --ca-file {ca} --proxy pod:hunter2@{refusing}"), "answered 403"),
    ] {
        let sidecar = fleet.sidecar(&format!("{flags} --timeout 3s --max-wait 60s --drain 0s")).await;
        let (first, second) = tokio::join!(sidecar.get("/"), sidecar.get("/"));
        assert_eq!([&first, &second].map(verdict), ["502 upstream_unreachable"; 2], "{flags}");
        assert!(sidecar.log().contains(logged) && !sidecar.log().contains("hunter2"), "{}", sidecar.log());
        sidecar.stop().await;
    }
}

#[tokio::test]
async fn a_connection_that_is_closed_during_its_handshake_is_made_again_twice() {
    const SETTINGS_THEN_GOAWAY: &[u8] = b"\0\0\0\x04\0\0\0\0\0\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";
    let (fleet, authority) = (fleet_with_cap(9).await, Authority::default());
    let secure = https_server(&authority, &["h2", "http/1.1"], mirror()).await;
    let plain = WebServer::start(mirror()).await;
    for (scheme, version, last_words) in [
        ("https", "2", &b""[..]),
        ("https", "1.1", b""),
        ("http", "2", b""),
        ("http", "2", SETTINGS_THEN_GOAWAY),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (target, upstream) = match scheme {
            "https" => (
                format!("127.0.0.1:{}", secure.port),
                secure.flags.replace(&format!(":{}", secure.port), &format!(":{port}")),
            ),
            _ => (
                plain.url("").replace("http://", ""),
                format!("--upstream http://127.0.0.1:{port} --max-wait 60s"),
            ),
        };
        let _closing_five = JoinSet::from_iter([async move {
            for _ in 0..5 {
                let mut socket = listener.accept().await.unwrap().0;
                socket.readable().await.unwrap();
                socket.write_all(last_words).await.unwrap();
            }
            let (mut near, mut far) =
                (listener.accept().await.unwrap().0, TcpStream::connect(target).await.unwrap());
            let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
        }]);
        let flags = format!("{upstream} --http-version {version} --drain 0s");
        let sidecar = fleet.sidecar(&flags).await;
        assert_eq!(verdict(&sidecar.get("/").await), "502 upstream_unreachable", "{flags}");
        assert_eq!(sidecar.get("/").await.status(), 418, "{flags}: {}", sidecar.log());
        sidecar.stop().await;
    }
}

#[tokio::test]
async fn http_version_chooses_the_protocol_and_http2_gets_no_host_header() {
    let (fleet, authority) = (fleet_with_cap(9).await, Authority::default());
    let server = https_server(&authority, &["h2", "http/1.1"], mirror()).await;
    for (version, seen) in
        [("auto", "%22a%22 HTTP/2.0"), ("2", "%22a%22 HTTP/2.0"), ("1.1", "%22a%22 HTTP/1.1")]
    {
        let sidecar = fleet.sidecar(&format!("{} --http-version {version} --drain 0s", server.flags)).await;
        // hyper, as the vendor, refuses quotes that are not encoded.
        let query = if version == "1.1" { "%22a%22" } else { "\"a\"" };
        let answer = ask(&sidecar, format!("GET /?{query} HTTP/1.0\r\nHost: x\r\n\r\n")).await;
        assert!(answer.contains(seen) && answer.contains("\nhost: ") == (version == "1.1"), "{answer}");
        sidecar.stop().await;
    }
}

#[tokio::test]
async fn an_https_body_may_end_by_closing_without_close_notify_unless_it_promised_more() {
    let (fleet, authority) = (fleet_with_cap(9).await, Authority::default());
    let (listener, acceptor, flags) = crate::transparency::https_listener(&authority, &[]).await;
    let sidecar = fleet.sidecar(&flags).await;
    for (headers, body) in [("", Some("all of it".into())), ("Content-Length: 99\r\n", None)] {
        let serve = async {
            let mut stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            tokio::io::AsyncReadExt::read_buf(&mut stream, &mut Vec::with_capacity(1_000)).await.unwrap();
            stream.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\nall of it").as_bytes()).await.unwrap();
            stream.into_inner().0.shutdown().await.unwrap();
        };
        assert_eq!(read_body(tokio::join!(sidecar.get("/"), serve).0).await, body);
    }
}

#[tokio::test]
#[ignore = "needs root, for a hosts file of its own"]
async fn a_busy_route_follows_a_change_in_dns() {
    for version in ["1.1", "2"] {
        let (fleet, hosts, [old, new]) = (
            fleet_with_cap(9).await,
            tempfile::NamedTempFile::new().unwrap(),
            [(); 2].map(|()| WebVendor::default()),
        );
        let first = WebServer::start_at("127.0.0.2:0", old.routes()).await;
        let _second = WebServer::start_at(&format!("127.0.0.3:{}", first.address.port()), new.routes()).await;
        std::fs::write(&hosts, "127.0.0.2 vendor.test\n").unwrap();
        let mut command = Process::command("unshare".as_ref());
        command
            .args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#])
            .arg(hosts.path())
            .arg(&fleet.program);
        let flags = format!(
            "--upstream http://vendor.test:{} --http-version {version} --max-wait 60s",
            first.address.port()
        );
        let sidecar = fleet.sidecar_from(command, &flags).await;
        let running = sidecar.get("/stream").await;
        assert_eq!(sidecar.get("/ms/0").await.status(), 200);

        // In place and of the same length, so that no look-up finds the file empty.
        std::os::unix::fs::FileExt::write_at(hosts.as_file(), b"127.0.0.3", 0).unwrap();
        for calls in 0.. {
            assert!(
                calls < 300 && sidecar.get("/ms/100").await.status() == 200,
                "it took as long as old age would"
            );
            if new.counts().completed > 0 {
                break;
            }
        }
        old.set_open(true);
        assert_eq!(read_body(running).await.unwrap(), "first last");
    }
}
