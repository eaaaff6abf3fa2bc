//! The tower layers around real axum, hyper and tonic clients and servers.

use std::{convert::Infallible, time::Duration};

use axum::body::Body;
use fleetcap_sdk::{
    Bulkhead, Reason, Refusal,
    layer::{BulkheadLayer, GrpcLayer, HttpLayer},
    testing::FakeLimit,
};
use fleetcap_tests::real::{web::*, *};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tokio::task::JoinSet;
use tonic::{Code, transport::server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::FLEETCAP;

const BRIEF: Duration = Duration::from_millis(200);

async fn inbound(layer: HttpLayer) -> (WebVendor, WebServer) {
    let vendor = WebVendor::default();
    (vendor.clone(), WebServer::start(vendor.routes().layer(layer)).await)
}

async fn outbound() -> (WebVendor, WebServer) {
    let vendor = WebVendor::default();
    (vendor.clone(), WebServer::start(vendor.routes()).await)
}

async fn until_held(limit: &FakeLimit, permits: u32) {
    eventually(&format!("{permits} permits to be held"), || limit.in_flight() == permits).await;
}

#[tokio::test]
async fn a_server_holds_the_permit_until_the_body_ends_or_is_dropped() {
    let limit = FakeLimit::new(LIMIT, 1);
    let (vendor, server) = inbound(HttpLayer::new(limit.bulkhead())).await;
    let streaming = web_client().request(get(&server.url("/stream"))).await.unwrap();
    let refused = web_client().request(get(&server.url("/ms/0"))).await.unwrap();
    assert_eq!((refused.status().as_u16(), header(&refused, "fleetcap-rejected")), (429, Some("full")));
    drop(streaming);
    until_held(&limit, 0).await;

    let streaming = web_client().request(get(&server.url("/stream"))).await.unwrap();
    vendor.set_open(true);
    assert_eq!((read_body(streaming).await.unwrap().as_str(), limit.in_flight()), ("first last", 0));
    assert_eq!(vendor.counts(), WebCounts { in_flight: 0, peak: 1, completed: 1, cancelled: 1 });
}

#[tokio::test]
async fn each_reason_has_its_status_and_says_whether_a_retry_can_help() {
    use Reason::*;
    let limit = FakeLimit::new(LIMIT, 1);
    let (vendor, server) = inbound(HttpLayer::new(limit.bulkhead())).await;
    for (reasons, status, retry) in [
        (&[Full, QueueFull, WaitTimeout][..], 429, true),
        (&[Deadline], 504, false),
        (&[NoLease, ShuttingDown], 503, true),
        (&[InvalidKey], 400, false),
        (&[UnknownLimit, UnknownClass, Unauthorized], 500, false),
    ] {
        for reason in reasons {
            limit.refuse_with(*reason);
            let response = web_client().request(get(&server.url("/ms/0"))).await.unwrap();
            assert_eq!(
                (response.status().as_u16(), header(&response, "retry-after").is_some()),
                (status, retry)
            );
            assert_eq!(header(&response, "x-should-retry"), (!retry).then_some("false"));
            assert_eq!(header(&response, "fleetcap-rejected"), Some(reason.as_str()));
            assert_eq!(header(&response, "content-type"), Some("application/problem+json"));
            let problem: serde_json::Value =
                serde_json::from_str(&read_body(response).await.unwrap()).unwrap();
            assert!(problem["reason"] == reason.as_str() && problem["status"] == status);
        }
    }
    assert_eq!(vendor.counts().peak, 0);
}

#[tokio::test]
async fn a_client_that_leaves_ends_the_upstream_call_before_the_permit_is_reused() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(1).await;
    let builder = fleetcap_sdk::Client::builder().servers(fleet.cluster.servers());
    let bulkhead = builder.cancel_linger(Duration::from_secs(1)).build().unwrap().bulkhead(LIMIT);
    let client = HttpLayer::new(bulkhead.with_queue(1, TIMEOUT)).layer(web_client());
    let (vendor, server) = outbound().await;
    for path in ["/held", "/stream", "/held"] {
        let call = async { read_body(client.clone().oneshot(get(&server.url(path))).await.unwrap()).await };
        let cancelled = vendor.counts().cancelled;
        tokio::select! {
            _ = call => unreachable!(),
            () = vendor.sees(1) => {}
        }
        let next = client.clone().oneshot(get(&server.url("/ms/0"))).await.unwrap();
        assert_eq!(
            (read_body(next).await.unwrap().as_str(), vendor.counts().cancelled),
            ("done", cancelled + 1)
        );
    }
    assert_eq!(vendor.counts().peak, 1);
}

#[tokio::test]
async fn by_option_an_abandoned_call_runs_on_and_keeps_its_permit() {
    let limit = FakeLimit::new(LIMIT, 3);
    let layer = |bulkhead| HttpLayer::new(bulkhead).finish_abandoned(TIMEOUT).layer(web_client());
    let (vendor, server) = outbound().await;
    tokio::select! {
        _ = layer(limit.bulkhead()).oneshot(get(&server.url("/held"))) => unreachable!(),
        () = vendor.sees(1) => {}
    }
    drop(layer(limit.bulkhead()).oneshot(get(&server.url("/stream"))).await.unwrap());
    let timed_out =
        layer(limit.bulkhead().with_timeout(BRIEF)).oneshot(get(&server.url("/held"))).await.unwrap();
    assert_eq!(
        (timed_out.status().as_u16(), header(&timed_out, "fleetcap-aborted")),
        (504, Some("timed_out"))
    );
    vendor.sees(3).await;
    assert_eq!(limit.in_flight(), 3);

    vendor.set_open(true);
    until_held(&limit, 0).await;
    assert_eq!((vendor.counts().completed, vendor.counts().cancelled), (3, 0));
}

#[tokio::test]
async fn a_body_that_nobody_reads_is_ended_by_a_lost_lease_or_by_the_timeout() {
    let limit = FakeLimit::new(LIMIT, 1);
    let (vendor, server) = outbound().await;
    for (bulkhead, lose) in [(limit.bulkhead().with_timeout(BRIEF * 5), false), (limit.bulkhead(), true)] {
        let unread =
            HttpLayer::new(bulkhead).layer(web_client()).oneshot(get(&server.url("/endless"))).await.unwrap();
        if lose {
            limit.lose_lease();
        }
        vendor.sees(0).await;
        until_held(&limit, 0).await;
        let error = unread.into_body().collect().await.unwrap_err();
        assert_eq!(
            error.downcast_ref::<fleetcap_sdk::Abort>().unwrap().as_str(),
            if lose { "lease_lost" } else { "timed_out" }
        );
    }
}

#[tokio::test]
async fn layers_clones_and_handles_share_one_pool_and_being_ready_takes_nothing_from_it() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(3).await;
    let (sdk, bulkhead) = fleet.embed("pod").await;
    let ((vendor, server), patient) = (outbound().await, || sdk.bulkhead(LIMIT).with_queue(99, TIMEOUT));
    let (http, generic) =
        (HttpLayer::new(patient()).layer(web_client()), BulkheadLayer::new(patient()).layer(web_client()));
    let mut idle = vec![(http.clone(), generic.clone()); 100];
    for (http, generic) in &mut idle {
        ServiceExt::<Request<Body>>::ready(http).await.unwrap();
        generic.ready().await.unwrap();
    }
    drop(crate::take(&bulkhead, 3).await);

    let mut calls = JoinSet::new();
    for (mut http, mut generic) in idle.into_iter().take(6) {
        let (request, bulkhead) = (|| get(&server.url("/ms/100")), patient());
        let (first, second, third) =
            (http.call(request()), generic.call(request()), web_client().request(request()));
        calls.spawn(async { first.await.unwrap().status() });
        calls.spawn(async { second.await.unwrap().status() });
        calls.spawn(async move { bulkhead.run(|| third).await.unwrap().unwrap().status() });
    }
    assert_eq!((calls.join_all().await, vendor.counts().peak), (vec![StatusCode::OK; 18], 3));
}

#[tokio::test]
async fn a_class_or_a_key_comes_only_from_the_authors_function() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet
        .set(fleetcap_proto::v1::SetLimitRequest {
            max_concurrent: Some(9),
            per_key_max: Some(1),
            ..Default::default()
        })
        .await;
    let bulkhead = fleet.embed("pod").await.1.with_borrow_wait(TIMEOUT);
    let by_query =
        |head: &http::request::Parts, bulkhead: Bulkhead| bulkhead.with_key(head.uri.query().unwrap_or(""));
    let (_vendor, server) = inbound(HttpLayer::new(bulkhead).select(by_query)).await;
    let mut open = Vec::new();
    for (query, status) in [("?a", 200), ("?a", 429), ("?b", 200), ("", 200), ("", 200)] {
        let request = Request::get(server.url(&format!("/stream{query}")))
            .header("fleetcap-key", "a")
            .header("fleetcap-class", "x");
        open.push(web_client().request(request.body(Body::empty()).unwrap()).await.unwrap());
        assert_eq!(open.last().unwrap().status(), status, "{query}");
    }
}

async fn grpc_server(layer: GrpcLayer) -> (tonic::transport::Channel, JoinSet<()>) {
    let (incoming, mut serving) =
        (TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap(), JoinSet::new());
    let channel = channel(&incoming.local_addr().unwrap().to_string().parse().unwrap());
    serving.spawn(async move {
        let (_reporter, health) = tonic_health::server::health_reporter();
        tonic::transport::Server::builder()
            .layer(layer)
            .add_service(health)
            .serve_with_incoming(incoming)
            .await
            .unwrap();
    });
    (channel, serving)
}

#[tokio::test]
async fn a_grpc_server_and_a_grpc_client_each_answer_with_the_fitting_status() {
    for limited_at_the_server in [true, false] {
        let (limit, unlimited) = (FakeLimit::new(LIMIT, 1), FakeLimit::new(LIMIT, 99));
        let mut layers = [&limit, &unlimited]
            .map(|it| GrpcLayer::new(it.bulkhead().with_min_time_left(Duration::from_secs(100))));
        layers.rotate_left(usize::from(limited_at_the_server));
        let [at_the_client, at_the_server] = layers;
        let (channel, _serving) = grpc_server(at_the_server).await;
        let mut client = HealthClient::new(at_the_client.layer(channel));
        client.check(HealthCheckRequest::default()).await.unwrap();
        let unknown = client.check(HealthCheckRequest { service: "?".into() }).await.unwrap_err();
        assert_eq!((unknown.code(), limit.in_flight()), (Code::NotFound, 0));

        let mut hurried = tonic::Request::new(HealthCheckRequest::default());
        hurried.set_timeout(Duration::from_secs(99));
        let refusal = client.check(hurried).await.unwrap_err();
        assert_eq!(
            (refusal.code(), refusal.metadata().get("fleetcap-rejected").unwrap().as_bytes()),
            (Code::DeadlineExceeded, &b"deadline"[..])
        );

        let mut stream = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        stream.message().await.unwrap();
        assert_eq!(
            client.check(HealthCheckRequest::default()).await.unwrap_err().code(),
            Code::ResourceExhausted
        );
        limit.lose_lease();
        let ended = stream.message().await.unwrap_err();
        assert!(ended.code() == Code::Unavailable && ended.message().contains("lease_lost"), "{ended}");
    }
}

#[tokio::test]
async fn a_grpc_timeout_bounds_the_wait_and_the_call_and_is_passed_on_less_the_wait() {
    // As async closures these two crash rustc 1.95 in incremental builds.
    async fn echo(request: Request<()>) -> Result<Response<Body>, Infallible> {
        match request.uri().path() {
            "/hang" => std::future::pending().await,
            _ => Ok(Response::new(request.headers()["grpc-timeout"].to_str().unwrap().to_owned().into())),
        }
    }
    let limit = FakeLimit::new(LIMIT, 0);
    let service = GrpcLayer::new(limit.bulkhead().with_queue(1, TIMEOUT)).layer(service_fn(echo));
    let call = |path, timeout| {
        let request = Request::post(path)
            .header("content-type", "application/grpc+proto")
            .header("grpc-timeout", timeout);
        let response = tower::Service::call(&mut service.clone(), request.body(()).unwrap());
        async { response.await.unwrap() }
    };
    assert_eq!(call("/", "20m").await.extensions().get::<Refusal>().unwrap().reason(), Reason::Deadline);

    let raise = async {
        tokio::time::sleep(BRIEF).await;
        limit.set_max_concurrent(1);
    };
    let left = read_body(tokio::join!(call("/", "60S"), raise).0).await.unwrap();
    assert!(left.strip_suffix('u').unwrap().parse::<u64>().unwrap() <= 59_800_000, "{left}");
    let timed_out = call("/hang", "200000u").await;
    assert_eq!(
        (header(&timed_out, "grpc-status"), header(&timed_out, "fleetcap-aborted")),
        (Some("4"), Some("timed_out"))
    );
}
