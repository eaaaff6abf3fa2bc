//! A program written against the first release, which names all of its API. It must compile for ever, so add to it
//! and never change it.

use std::{
    collections::HashSet,
    convert::Infallible,
    error::Error,
    fmt::{Debug, Display},
    path::PathBuf,
    time::{Duration, Instant},
};

use axum::body::Body;
use fleetcap_sdk::{
    Abort, Bulkhead, Client, ClientBuilder, ConfigError, Permit, Reason, Refusal, RunError, ThreadPool,
    layer::{BulkheadLayer, BulkheadService, GrpcLayer, HttpBody, HttpLayer, HttpService},
    testing::FakeLimit,
};
use http::{Request, Response, StatusCode, request::Parts};
use tower::{BoxError, Layer, ServiceExt, service_fn};

const LONG: Duration = Duration::from_secs(60);

fn handle<T: Clone + Debug + Send + Sync + Unpin + 'static>(value: T) -> T {
    value
}

fn error<T: Error + Send + Sync + 'static>(value: T) -> T {
    value
}

fn word<T: Copy + Debug + Display + Eq + std::hash::Hash + Send + Sync>(value: T) -> T {
    value
}

fn sendable<T: Send>(value: T) -> T {
    value
}

#[test]
fn clients_are_built_as_they_were() {
    let builder: ClientBuilder = handle(Client::builder())
        .servers(String::from("127.0.0.1:1"))
        .name("pod")
        .cancel_linger(LONG)
        .long_hold(LONG)
        .local_cap("vendor", 1_u32)
        .token("0123456789abcdef")
        .token_file(PathBuf::from("missing"))
        .tls_ca("missing")
        .tls_identity("missing", "missing");
    let refused: ConfigError = error(builder.clone().build().unwrap_err());
    assert!(refused.to_string().contains("credentials"));
    let client: Client = handle(builder.build_local().unwrap());
    assert!(client.is_ready() && String::is_empty(&client.metrics()));
    pollster::block_on(sendable(client.shutdown()));

    let _: fn() -> Result<Client, ConfigError> = Client::from_env;
    assert!(Client::new("no address").is_err() && ClientBuilder::default().build_local().is_ok());
}

#[tokio::test]
async fn calls_are_made_as_they_were() -> Result<(), RunError> {
    let fake = handle(FakeLimit::new("vendor", 9_u32));
    let bulkhead: Bulkhead = handle(fake.client().bulkhead(String::from("vendor")))
        .with_class("web")
        .with_key(String::from("tenant"))
        .with_borrow_wait(LONG)
        .with_queue(1_usize, LONG)
        .with_max_wait(LONG)
        .without_timeout()
        .with_timeout(LONG)
        .with_deadline(Instant::now() + LONG)
        .with_min_time_left(Duration::ZERO);
    sendable(bulkhead.wait_for_lease()).await?;
    let permits: [Permit; 3] =
        [bulkhead.try_acquire()?, sendable(bulkhead.acquire()).await?, bulkhead.acquire_blocking()?];
    assert_eq!(fake.in_flight(), 3_u32);
    assert_eq!(
        sendable(bulkhead.run(|| async { 1 })).await?
            + sendable(bulkhead.run_detached(LONG, || async { 2 })).await?,
        3
    );
    let threads: ThreadPool = handle(bulkhead.thread_pool(1_u32).unwrap()).with_bulkhead(fake.bulkhead());
    assert!(
        !sendable(threads.run(|permit: &Permit| permit.is_lost())).await?
            && !threads.run_blocking(Permit::is_lost)?
    );

    fake.lose_lease();
    sendable(sendable(&permits[0]).lost()).await;
    assert!(format!("{:?}", permits[0]).contains("vendor"));
    fake.recover();
    fake.set_max_concurrent(0_u32);
    assert!(fake.bulkhead().try_acquire().is_err());
    Ok(())
}

#[test]
fn errors_say_what_they_did() {
    let fake = FakeLimit::new("vendor", 1);
    for (reason, name) in [
        (Reason::Full, "full"),
        (Reason::QueueFull, "queue_full"),
        (Reason::WaitTimeout, "wait_timeout"),
        (Reason::Deadline, "deadline"),
        (Reason::NoLease, "no_lease"),
        (Reason::UnknownLimit, "unknown_limit"),
        (Reason::UnknownClass, "unknown_class"),
        (Reason::InvalidKey, "invalid_key"),
        (Reason::Unauthorized, "unauthorized"),
        (Reason::ShuttingDown, "shutting_down"),
    ] {
        fake.refuse_with(word(reason));
        let refusal: Refusal = error(handle(fake.bulkhead().try_acquire().unwrap_err()));
        assert_eq!((refusal.reason(), refusal.limit(), reason.as_str()), (reason, "vendor", name));
        // With no wildcard, as programs were free to write it.
        match error(handle(RunError::from(refusal.clone()))) {
            RunError::Refused(inner) => assert_eq!(inner, refusal),
            RunError::Aborted(_) => panic!("it was refused"),
        }
    }
    let aborts = [Abort::TimedOut, Abort::LeaseLost].map(|abort| word(error(abort)).as_str());
    assert_eq!(HashSet::from(aborts), ["timed_out", "lease_lost"].into());
    assert_eq!(RunError::from(Abort::TimedOut), RunError::Aborted(Abort::TimedOut));
}

#[tokio::test]
async fn layers_stack_as_they_did() {
    let bulkhead = FakeLimit::new("vendor", 0).bulkhead();
    let layer =
        BulkheadLayer::<u8>::new(bulkhead.clone()).select(|_: &u8, it: Bulkhead| it).finish_abandoned(LONG);
    let service: BulkheadService<_, u8> = handle(layer).layer(service_fn(async |_| Ok::<_, Infallible>(())));
    let refused: BoxError = sendable(handle(service).oneshot(0)).await.unwrap_err();
    assert!(refused.is::<Refusal>());

    let layer: HttpLayer =
        GrpcLayer::new(bulkhead).select(|_: &Parts, it: Bulkhead| it).finish_abandoned(LONG);
    let answer = async |_: Request<String>| Ok::<_, Infallible>(Response::new(Body::empty()));
    let service: HttpService<_> =
        handle(layer).full_status(StatusCode::IM_A_TEAPOT).layer(service_fn(answer));
    let response: Response<HttpBody<Body>> =
        sendable(handle(service).oneshot(Request::default())).await.unwrap();
    assert_eq!(response.status(), 418);
    assert!(http_body::Body::is_end_stream(&sendable(HttpBody::<Body>::default())));
}
