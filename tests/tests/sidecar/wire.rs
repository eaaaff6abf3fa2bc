//! HTTP/1.1 byte for byte: what common servers accept passes, and what is refused is marked as ours.

use fleetcap_tests::real::{
    raw::{CLOSE, RawVendor},
    sidecar::Sidecar,
    *,
};
use tokio::io::AsyncWriteExt;

use crate::{ask, fleet_with_cap, read_until, send_raw, text};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const BLANK_LINE: &str = "\r\n\r\n";

pub async fn raw_rig(flags: &str) -> (Fleet, RawVendor, Sidecar) {
    let (fleet, vendor) = (fleet_with_cap(1).await, RawVendor::start().await);
    let sidecar =
        fleet.sidecar(&format!("--upstream http://{} --max-wait 60s {flags}", vendor.address)).await;
    (fleet, vendor, sidecar)
}

#[tokio::test]
async fn targets_and_the_case_of_names_pass_as_they_are() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    let answer = "HTTP/1.1 200 Posted\r\nLedgerID: 7\r\nETag: \"a\"\r\nCONTENT-LENGTH: 2\r\n\r\nok";
    for target in
        [&br#"/q?f={"a":1}"#[..], b"/<a>`|^\\[]?<b>`%zz", "/é?ü".as_bytes(), b"/\xe9?\xfc", b"//a/../b?"]
    {
        vendor.expect(BLANK_LINE, answer);
        let request = |host: &str| {
            [
                b"GET ",
                target,
                b" HTTP/1.1\r\nHOST: ",
                host.as_bytes(),
                b"\r\nLedgerAction: a\r\nledgerACTION: b\r\n\r\n",
            ]
            .concat()
        };
        assert_eq!(read_until(&mut send_raw(&sidecar, request("x")).await, "ok").await, answer);
        assert_eq!(vendor.heard(), request(&vendor.address.to_string()));
    }
    assert_eq!(vendor.connections(), 1);
}

#[tokio::test]
async fn only_its_size_limits_a_head_in_either_direction() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    let many: String = (0..3_000).map(|number| format!("X-{number}: v\r\n")).collect();
    vendor.expect(BLANK_LINE, format!("HTTP/1.1 204 No Content\r\n{many}\r\n"));
    let answer = ask(&sidecar, format!("GET / HTTP/1.0\r\n{many}\r\n")).await;
    assert!(answer.contains(&many) && text(&vendor.heard()).contains(&many));

    let padded =
        |start: &str, bytes: usize| format!("{start}\r\nX: {}\r\n\r\n", "x".repeat(bytes - start.len() - 9));
    for (request, response, expected) in [
        (65_536, 65_536, "HTTP/1.0 204"),
        (65_537, 100, "fleetcap-error: head_too_large"),
        (5_000_000, 100, "fleetcap-error: head_too_large"),
        (100, 65_537, "fleetcap-error: upstream_failed"),
    ] {
        vendor.expect(BLANK_LINE, padded("HTTP/1.1 204 No Content", response));
        let answer = ask(&sidecar, padded("GET / HTTP/1.0", request)).await;
        assert!(answer.contains(expected), "{request} {response} {answer:.200}");
    }
}

#[tokio::test]
async fn a_request_that_cannot_be_understood_is_refused_with_our_mark_and_nothing_after_it_is_served() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    vendor.expect("/smuggled", OK);
    let chunked = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    for request in [
        "GET /a b HTTP/1.1\r\n\r\n",
        "GET /\r\n\r\n",
        "GET /a\rb HTTP/1.1\r\n\r\n",
        "GET / HTTP/3.0\r\n\r\n",
        "\x16\x03\x01",
        "GET / HTTP/1.1\r\nNo colon\r\n\r\n",
        "GET / HTTP/1.1\r\nA: b\r\n folded\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length : 0\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: +0\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 0\r\nContent-Length: 26\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 99999999999999999999\r\n\r\n",
        "POST / HTTP/1.1\r\nTransfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        &format!("{chunked}\r\n\r\n"),
        &format!("{chunked}1;a\nb\r\nc\r\n0\r\n\r\n"),
        &format!("{chunked}1\r\nab\r\n0\r\n\r\n"),
    ] {
        let answer = ask(&sidecar, format!("{request}GET /smuggled HTTP/1.1\r\n\r\n")).await;
        assert!(
            answer.starts_with("HTTP/1.1 400") && answer.contains("fleetcap-error: bad_request"),
            "{request:?} {answer}"
        );
        assert_eq!(answer.matches("\r\n\r\n").count(), 1, "{answer}");
    }
    assert!(!text(&vendor.heard()).contains("smuggled"));
}

#[tokio::test]
async fn a_body_is_framed_anew_whatever_the_headers_claim() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    for (headers, body, sent) in [
        (
            "Content-Length: 9\r\nTransfer-Encoding: chunked",
            "1;x=y\r\n!\r\n0\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n1\r\n!\r\n0\r\n\r\n",
        ),
        ("Content-Length: 1, 1\r\nConnection: content-length", "!", "Content-Length: 1\r\n\r\n!"),
        (
            "Transfer-Encoding: gzip, chunked",
            "1\r\n!\r\n0\r\n\r\n",
            "Transfer-Encoding: gzip, chunked\r\n\r\n1\r\n!\r\n0\r\n\r\n",
        ),
        (
            "Transfer-Encoding: chunked",
            "1\r\n!\r\n0\r\nSum: 1\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n1\r\n!\r\n0\r\nsum: 1\r\n\r\n",
        ),
    ] {
        vendor.expect(sent, OK);
        read_until(
            &mut send_raw(&sidecar, format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n{body}")).await,
            "ok",
        )
        .await;
        assert_eq!(text(&vendor.heard()), format!("POST / HTTP/1.1\r\nHost: {}\r\n{sent}", vendor.address));
    }
}

#[tokio::test]
async fn each_way_of_ending_a_response_reaches_the_caller_and_so_does_a_cut() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    let chunks = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n";
    for (request, answer, end) in [
        ("GET / HTTP/1.1", format!("{chunks}0\r\nSum: 1\r\n\r\n"), "\r\n\r\n2\r\nok\r\n0\r\nsum: 1\r\n\r\n"),
        ("GET / HTTP/1.0", format!("{chunks}0\r\n\r\n"), "Connection: close\r\n\r\nok"),
        ("GET / HTTP/1.1", format!("HTTP/1.0 200 OK\r\n\r\nok{CLOSE}"), "\r\n\r\n2\r\nok\r\n0\r\n\r\n"),
        ("GET / HTTP/1.1", format!("{chunks}{CLOSE}"), "\r\n\r\n2\r\nok\r\n"),
        (
            "GET / HTTP/1.1",
            format!("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok{CLOSE}"),
            "Length: 9\r\n\r\nok",
        ),
        (
            "HEAD / HTTP/1.1",
            "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".into(),
            "Length: 9\r\nConnection: close\r\n\r\n",
        ),
        (
            "GET / HTTP/1.1",
            "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n".into(),
            "Length: 9\r\nConnection: close\r\n\r\n",
        ),
        (
            "GET / HTTP/1.1",
            format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\n\r\n{OK}"),
            "Length: 2\r\n\r\nok",
        ),
        (
            "GET / HTTP/1.1",
            "HTTP/1.1  200\nA : b\n c\nbad line\nContent-Length: 2\n\nok".into(),
            "A: b c\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok",
        ),
    ] {
        vendor.expect(BLANK_LINE, &answer);
        let heard = ask(&sidecar, format!("{request}\r\nConnection: close\r\n\r\n")).await;
        assert!(heard.ends_with(end) && !heard.contains("fleetcap"), "{answer:?} became {heard:?}");
    }
}

#[tokio::test]
async fn requests_may_be_pipelined_and_a_body_is_invited_only_once_the_call_has_its_permit() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    vendor.expect("!", OK);
    let post = "POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\n!";
    let last = "POST / HTTP/1.1\r\nConnection: close\r\nContent-Length: 1\r\n\r\n!";
    assert_eq!(ask(&sidecar, format!("{post}\r\n{post}{last}")).await.matches("200 OK").count(), 3);

    let polite = "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n";
    let mut first = send_raw(&sidecar, polite).await;
    assert_eq!(read_until(&mut first, BLANK_LINE).await, "HTTP/1.1 100 Continue\r\n\r\n");
    let mut second = send_raw(&sidecar, polite).await;
    sidecar.until_metric("queued", 1).await;
    assert!(second.try_read(&mut [0]).is_err());
    first.write_all(b"!").await.unwrap();
    assert_eq!(read_until(&mut first, "ok").await, OK);
    assert_eq!(read_until(&mut second, BLANK_LINE).await, "HTTP/1.1 100 Continue\r\n\r\n");
}

#[tokio::test]
async fn a_connection_that_the_upstream_has_closed_or_spoilt_is_not_used_again() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    let closing = OK.replace("OK\r\n", "OK\r\nConnection: close\r\n");
    let expired = OK.replace("OK\r\n", "OK\r\nKeep-Alive: timeout=0\r\n");
    for (connections, answer) in
        (1..).zip([closing, expired, format!("{OK}stray"), OK.replace("1.1", "1.0"), OK.into()])
    {
        vendor.expect(BLANK_LINE, answer);
        assert_eq!(read_until(&mut send_raw(&sidecar, "GET / HTTP/1.1\r\n\r\n").await, "ok").await, OK);
        assert_eq!(vendor.connections(), connections);
    }
    vendor.expect(BLANK_LINE, format!("{OK}{CLOSE}"));
    for connections in [5, 6] {
        assert_eq!(read_until(&mut send_raw(&sidecar, "GET / HTTP/1.1\r\n\r\n").await, "ok").await, OK);
        assert_eq!(vendor.connections(), connections);
        eventually("the close that was not announced", || vendor.closed() == connections).await;
    }
}

/// So no call meets a connection that something in between has forgotten, or that the upstream is closing.
#[tokio::test]
async fn an_idle_connection_is_closed() {
    let (_fleet, vendor, sidecar) = raw_rig("").await;
    vendor.expect(BLANK_LINE, OK);
    assert_eq!(read_until(&mut send_raw(&sidecar, "GET / HTTP/1.1\r\n\r\n").await, "ok").await, OK);
    eventually("the sidecar to close it", || vendor.closed() == 1).await;
}
