//! Bodies that nobody reads: they must hide neither an answer nor a hang-up.

use std::io::ErrorKind;

use axum::{Router, body::Bytes, routing::any};
use fleetcap_sdk::{layer::HttpLayer, testing::FakeLimit};
use fleetcap_tests::real::{raw::CLOSE, web::*, *};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::{Rig, read_until, send_raw, wire::raw_rig};

const LARGE: usize = 33 << 20;

fn post(path: &str, headers: &str, bytes: usize) -> Vec<u8> {
    [
        format!("POST {path} HTTP/1.1\r\n{headers}Content-Length: {bytes}\r\n\r\n").into_bytes(),
        vec![b'x'; bytes],
    ]
    .concat()
}

/// As urllib and Java do: it reads nothing until it has sent everything.
async fn send_then_read(address: &str, request: &[u8]) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    within(socket.write_all(request)).await.unwrap();
    read_until(&mut socket, "\r\n\r\n").await
}

#[tokio::test]
async fn every_early_answer_reaches_a_caller_that_sends_its_whole_body_first() {
    let (fleet, vendor, sidecar) = raw_rig("--prefix /v").await;
    let down = fleet.sidecar(&format!("--upstream http://{} --max-wait 60s", free_address())).await;
    let too_large = "HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n";
    for headers in ["", "Connection: close\r\n"] {
        for (to, path, answer, status) in [
            (&sidecar, "/elsewhere", "", "404"),
            (&sidecar, "/v", too_large, "413"),
            (&sidecar, "/v", &format!("{too_large}{CLOSE}"), "413"),
            (&sidecar, "/v", CLOSE, "502"),
            (&down, "/", "", "502"),
        ] {
            vendor.expect("\r\n\r\n", answer);
            let heard = send_then_read(to.address.as_str(), &post(path, headers, LARGE)).await;
            assert!(heard.starts_with(&format!("HTTP/1.1 {status}")), "{answer:?} {heard}");
        }
    }
}

#[tokio::test]
async fn a_refusal_reaches_such_a_caller_from_the_sidecar_and_from_the_layer_and_reading_is_bounded() {
    let (rig, limit) = (Rig::start(0, "").await, FakeLimit::new(LIMIT, 0));
    let layered = WebServer::start(
        Router::new().route("/", any(async || "ok")).layer(HttpLayer::new(limit.bulkhead())),
    )
    .await;
    for address in [rig.sidecar.address.to_string(), layered.address.to_string()] {
        for headers in ["", "Connection: close\r\n", "Expect: 100-continue\r\n"] {
            for bytes in [200_000, LARGE] {
                let heard = send_then_read(&address, &post("/", headers, bytes)).await;
                assert!(heard.starts_with("HTTP/1.1 429"), "{heard}");
            }
        }
        let (mut endless, mut sent) = (TcpStream::connect(&address).await.unwrap(), 0);
        endless.write_all(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n").await.unwrap();
        let megabyte = format!("100000\r\n{}\r\n", "x".repeat(1 << 20));
        while within(endless.write_all(megabyte.as_bytes())).await.is_ok() {
            sent += 1;
            assert!(sent < 200, "{address} reads for ever");
        }
        let mut stalled = TcpStream::connect(&address).await.unwrap();
        stalled.write_all(&post("/", "", 100)[..80]).await.unwrap();
        assert!(read_until(&mut stalled, "\0").await.starts_with("HTTP/1.1 429"));
    }
    assert_eq!(rig.vendor.counts().peak, 0);
}

#[tokio::test]
async fn the_permit_is_free_while_the_rest_of_an_answered_body_is_read() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    vendor.expect("\r\n\r\n", "HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n");
    let request = post("/", "", 100_000);
    let mut slow = send_raw(&sidecar, &request[..80]).await;
    assert!(read_until(&mut slow, "\r\n\r\n").await.starts_with("HTTP/1.1 413"));
    assert_eq!(sidecar.get("/").await.status(), 413, "the only permit was to be had");
    let still_open = slow.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    assert!(still_open, "the body was still being waited for");
}

#[tokio::test]
async fn queued_callers_that_hang_up_behind_their_bodies_leave_the_queue_and_the_vendor_hears_nothing() {
    let rig = Rig::start(1, "--queue-limit 4 --max-wait 60s").await;
    let holding = rig.sidecar.get("/stream").await;
    for (bytes, unsent) in [(9_000, 0), (100_000, 0), (100_000, 1), (5_000_000, 0), (5_000_000, 1_000_000)] {
        let (request, mut callers) = (post("/ms/0", "", bytes), Vec::new());
        for _ in 0..4 {
            callers.push(within(send_raw(&rig.sidecar, &request[..request.len() - unsent])).await);
        }
        rig.sidecar.until_metric("queued", 4).await;
        drop(callers);
        rig.sidecar.until_metric("queued", 0).await;
    }
    let mut live = send_raw(&rig.sidecar, post("/held", "", 5_000_000)).await;
    rig.vendor.set_open(true);
    assert_eq!(read_body(holding).await.unwrap(), "first last");
    assert!(read_until(&mut live, "done").await.starts_with("HTTP/1.1 200"));
    assert_eq!(rig.vendor.counts(), WebCounts { in_flight: 0, peak: 1, completed: 2, cancelled: 0 });
}

async fn http2_caller(rig: &Rig) -> h2::client::SendRequest<Bytes> {
    let socket = TcpStream::connect(rig.sidecar.address.as_str()).await.unwrap();
    let (sender, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    sender
}

#[tokio::test]
async fn an_http2_caller_may_finish_sending_a_refused_body_and_its_large_head_is_marked() {
    let rig = Rig::start(0, "").await;
    let (mut caller, request) = (http2_caller(&rig).await, || http::Request::post(rig.sidecar.url("/")));
    let (response, mut upload) = caller.send_request(request().body(()).unwrap(), false).unwrap();
    assert_eq!(crate::verdict(&within(response).await.unwrap()), "429 full");
    for _ in 0..100 {
        upload.reserve_capacity(10_000);
        while upload.capacity() < 10_000 {
            within(std::future::poll_fn(|cx| upload.poll_capacity(cx))).await.expect("it was reset").unwrap();
        }
        upload.send_data(vec![0; 10_000].into(), false).unwrap();
    }
    let large = (0..7).fold(request(), |request, _| request.header("x", "x".repeat(10_000)));
    let (response, _) = caller.send_request(large.body(()).unwrap(), true).unwrap();
    assert_eq!(crate::verdict(&within(response).await.unwrap()), "431 head_too_large");
}

#[tokio::test]
async fn an_http2_caller_that_cancels_many_calls_at_once_keeps_its_others() {
    let rig = Rig::start(2, "").await;
    // HPACK by hand, so that each cancel arrives together with its call: GET, http, and then a literal path.
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags][..], &stream.to_be_bytes(), payload].concat()
    };
    let call = |stream| frame(1, 5, stream, b"\x82\x86\x04\x05/held\x01\x01x");
    let mut caller = send_raw(
        &rig.sidecar,
        [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, b""), &call(1)].concat(),
    )
    .await;
    rig.vendor.sees(1).await;
    let cancelled =
        (1..=500).flat_map(|number| [call(2 * number + 1), frame(3, 0, 2 * number + 1, &[0, 0, 0, 8])]);
    caller
        .write_all(&cancelled.chain([frame(6, 0, 0, b"all read")]).flatten().collect::<Vec<_>>())
        .await
        .unwrap();
    assert!(read_until(&mut caller, "all read").await.contains("all read"));
    rig.vendor.set_open(true);
    assert!(read_until(&mut caller, "done").await.contains("done"));
}
