//! How each kind of call comes to have its outcome.

use std::{
    convert::Infallible,
    future::pending,
    time::{Duration, SystemTime},
};

use axum::body::Body;
use fleetcap_sdk::{
    Outcome::{self, *},
    layer::{BulkheadLayer, HttpLayer},
    testing::FakeLimit,
};
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};

const BRIEF: Duration = Duration::from_millis(1);

fn headers(all: &[(&'static str, &str)]) -> HeaderMap {
    all.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

fn wait(millis: u64) -> Outcome {
    PushedBack(Some(Duration::from_millis(millis)))
}

/// Ok, pushed back, failed and timed out, once every permit is back.
async fn counts(limit: &FakeLimit) -> [u32; 4] {
    while limit.in_flight() > 0 {
        tokio::task::yield_now().await;
    }
    let metrics = limit.client().metrics();
    ["ok", "pushed_back", "failed", "timed_out"].map(|outcome| {
        let series = format!("fleetcap_outcomes_total{{limit=\"vendor\",outcome=\"{outcome}\"}} ");
        metrics.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap()
    })
}

#[test]
fn a_wait_is_read_in_each_form_and_a_senseless_one_is_ignored() {
    let date = ("date", "Sun, 06 Nov 1994 08:49:00 GMT");
    let read = |given: &[_]| Outcome::of_response(StatusCode::TOO_MANY_REQUESTS, &headers(given));
    for (given, outcome) in [
        (&[("retry-after", " 30 ")][..], wait(30_000)),
        (&[("retry-after", "1.5")], wait(1_500)),
        (&[("retry-after", "2"), ("retry-after-ms", "1250")], wait(1_250)),
        (&[("retry-after", "2"), ("retry-after-ms", "soon")], wait(2_000)),
        (&[("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), date], wait(37_000)),
        (&[("retry-after", "Sunday, 06-Nov-94 08:49:37 GMT"), date], wait(37_000)),
        (&[("retry-after", "Sun Nov  6 08:49:37 1994"), date], wait(37_000)),
        (&[("retry-after", "Sun, 06 Nov 1994 08:49:37 UTC"), date], wait(37_000)),
        (&[("retry-after", "Sun, 06 Nov 1994 08:49:37 -0000"), date], wait(37_000)),
        (&[("retry-after", "1e999")], PushedBack(Some(Duration::MAX))),
    ] {
        assert_eq!(read(given), outcome, "{given:?}");
    }
    for senseless in ["", "0", "-5", "NaN", "inf", "5 minutes", "0x10", "Sun, 06 Nov 1994 08:49:37 GMT"] {
        assert_eq!(read(&[("retry-after", senseless)]), PushedBack(None), "{senseless:?}");
    }
    let in_an_hour = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3_600));
    assert!(
        matches!(read(&[("retry-after", &in_an_hour)]), PushedBack(Some(wait)) if wait.as_secs() > 3_000)
    );
}

#[test]
fn a_status_gives_the_outcome_and_another_fleetcaps_wait_counts_only_for_a_pause() {
    let marked = |reason| [("fleetcap-rejected", reason), ("retry-after", "1")];
    for (status, given, outcome) in [
        (200, &[("retry-after", "1")][..], Ok),
        (404, &[], Ok),
        (503, &[], PushedBack(None)),
        (500, &[("retry-after", "1")], Failed),
        (200, &[("grpc-status", "8"), ("grpc-retry-pushback-ms", "70")], wait(70)),
        (200, &[("grpc-status", "14")], Failed),
        (200, &[("grpc-status", "5")], Ok),
        (429, &marked("queue_full"), PushedBack(None)),
        (429, &marked("paused"), wait(1_000)),
        (503, &marked("no_lease"), Failed),
        (503, &[("fleetcap-aborted", "lease_lost")], Failed),
    ] {
        assert_eq!(
            Outcome::of_response(status.try_into().unwrap(), &headers(given)),
            outcome,
            "{status} {given:?}"
        );
    }
}

#[tokio::test]
async fn each_call_counts_once() {
    let limit = FakeLimit::new("vendor", 9);
    let bulkhead = limit.bulkhead();
    let permit = bulkhead.try_acquire().unwrap();
    [PushedBack(None), Failed].into_iter().for_each(|outcome| permit.record(outcome));
    drop((permit, bulkhead.try_acquire()));
    assert_eq!(counts(&limit).await, [1, 1, 0, 0]);

    bulkhead.run(|| async {}).await.unwrap();
    bulkhead.run_classified(|| async { 7 }, |answer| if *answer == 7 { Failed } else { Ok }).await.unwrap();
    bulkhead.clone().with_timeout(BRIEF).run(pending::<()>).await.unwrap_err();
    tokio::time::timeout(BRIEF, bulkhead.run(pending::<()>)).await.unwrap_err();
    assert_eq!(counts(&limit).await, [2, 1, 1, 2]);

    let threads = bulkhead.thread_pool(1).unwrap();
    tokio::spawn(async move { threads.run(|_| -> u8 { panic!("on purpose") }).await }).await.unwrap_err();
    assert_eq!(counts(&limit).await, [2, 1, 2, 2]);
}

#[tokio::test]
async fn the_generic_layer_counts_errors_as_failures_unless_it_is_told_otherwise() {
    let limit = FakeLimit::new("vendor", 9);
    let (layer, service) =
        (BulkheadLayer::new(limit.bulkhead()), service_fn(async |it: Result<u8, String>| it));
    let classified = layer
        .clone()
        .classify(|result: &Result<u8, String>| if *result == Result::Ok(0) { PushedBack(None) } else { Ok });
    for result in [Result::Ok(0), Err("no".into())] {
        let _ = layer.layer(service).oneshot(result.clone()).await;
        let _ = classified.layer(service).oneshot(result).await;
    }
    assert_eq!(counts(&limit).await, [2, 1, 1, 0]);
}

#[tokio::test]
async fn the_http_layer_reads_a_classifier_then_the_status_then_grpcs_trailers() {
    let limit = FakeLimit::new("vendor", 9);
    let layer = HttpLayer::new(limit.bulkhead())
        .classify(|head| head.headers.contains_key("x-throttled").then_some(PushedBack(None)))
        .pushback_statuses([StatusCode::FORBIDDEN]);
    let mut expected = [0; 4];
    for (status, given, trailers, outcome) in [
        (200, &[("x-throttled", "1")][..], &[][..], 1),
        (403, &[], &[], 1),
        (429, &[], &[], 0),
        (503, &[], &[], 2),
        (200, &[], &[("grpc-status", "8")], 1),
        (200, &[], &[("grpc-status", "0")], 0),
        (200, &[], &[("grpc-status", "13")], 2),
    ] {
        let answer = service_fn(move |_| async move {
            let body = Body::new(
                Body::from_stream(tokio_stream::once(Result::<_, Infallible>::Ok("data")))
                    .with_trailers(async move { Some(Result::Ok(headers(trailers))) }),
            );
            let mut response = Response::builder().status(status).body(body).unwrap();
            *response.headers_mut() = headers(given);
            Result::<_, Infallible>::Ok(response)
        });
        let request = Request::builder().header("content-type", "application/grpc").body(()).unwrap();
        layer.layer(answer).oneshot(request).await.unwrap().collect().await.unwrap();
        expected[outcome] += 1;
        assert_eq!(counts(&limit).await, expected, "{status} {given:?} {trailers:?}");
    }
}
