//! What a bulkhead does within one pod, with no control plane.

use std::{
    future::pending,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
        mpsc,
    },
    time::{Duration, Instant},
};

use fleetcap_sdk::{Abort, Client, Reason, Refusal, RunError, layer::BulkheadLayer, testing::FakeLimit};
use tokio::{sync::oneshot, task::JoinSet, time::sleep};
use tower::{BoxError, ServiceBuilder, ServiceExt};

const BRIEF: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(60);

async fn eventually(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < TIMEOUT, "it never happened");
        sleep(Duration::from_millis(1)).await;
    }
}

fn has(client: &Client, line: &str) -> bool {
    client.metrics().lines().any(|it| it == line)
}

#[tokio::test]
async fn the_queue_is_first_come_first_served_and_a_cancelled_waiter_is_skipped() {
    let limit = FakeLimit::new("v", 0);
    let (served, mut waiters) = (Arc::new(Mutex::new(Vec::new())), JoinSet::new());
    let mut handles = Vec::new();
    for number in 0..5 {
        let (bulkhead, served) = (limit.bulkhead().with_queue(5, TIMEOUT), served.clone());
        handles.push(
            waiters
                .spawn(async move { bulkhead.run(|| async { served.lock().unwrap().push(number) }).await }),
        );
        eventually(|| has(&limit.client(), &format!("fleetcap_queued{{limit=\"v\"}} {}", number + 1))).await;
    }
    handles[2].abort();
    limit.set_max_concurrent(1);
    while waiters.join_next().await.is_some() {}
    assert_eq!(*served.lock().unwrap(), [0, 1, 3, 4]);
}

#[tokio::test]
async fn one_call_can_wait_for_less_than_its_handle_does_or_not_at_all() {
    let web = FakeLimit::new("v", 0).bulkhead().with_queue(1, TIMEOUT);
    let reason = async |wait| web.clone().with_max_wait(wait).acquire().await.unwrap_err().reason();
    assert_eq!([reason(BRIEF).await, reason(Duration::ZERO).await], [Reason::WaitTimeout, Reason::Full]);
}

#[tokio::test]
async fn a_deadline_refuses_before_a_permit_is_taken_and_ends_the_wait_and_the_call() {
    let limit = FakeLimit::new("v", 1);
    let within = |time| limit.bulkhead().with_queue(1, TIMEOUT).with_deadline(Instant::now() + time);
    let hurried = within(TIMEOUT).with_min_time_left(TIMEOUT);
    assert_eq!(
        [hurried.try_acquire(), hurried.acquire().await].map(|it| it.unwrap_err().reason()),
        [Reason::Deadline; 2]
    );
    assert!(has(&limit.client(), "fleetcap_admitted_total{limit=\"v\"} 0"));

    let held = within(TIMEOUT).try_acquire().unwrap();
    assert_eq!(within(BRIEF).acquire().await.unwrap_err().reason(), Reason::Deadline);
    drop(held);
    // On a slow machine the deadline can pass before the call starts.
    let abort = loop {
        match within(BRIEF).run(pending::<()>).await.unwrap_err() {
            RunError::Refused(refusal) => assert_eq!(refusal.reason(), Reason::Deadline),
            RunError::Aborted(abort) => break abort,
        }
    };
    assert_eq!(abort, Abort::TimedOut);
}

#[tokio::test]
async fn every_way_for_a_call_to_end_is_counted() {
    let limit = FakeLimit::new("v", 9);
    let bulkhead = limit.bulkhead();
    bulkhead.run(|| async {}).await.unwrap();
    bulkhead.clone().with_timeout(BRIEF).run(pending::<()>).await.unwrap_err();
    tokio::time::timeout(BRIEF, bulkhead.run(pending::<()>)).await.unwrap_err();
    let losing = || {
        limit.lose_lease();
        pending::<()>()
    };
    assert_eq!(bulkhead.run(losing).await, Err(Abort::LeaseLost.into()));
    for outcome in ["completed", "timed_out", "cancelled", "lease_lost"] {
        assert!(
            has(&limit.client(), &format!("fleetcap_calls_total{{limit=\"v\",outcome=\"{outcome}\"}} 1")),
            "{outcome}"
        );
    }
    limit.recover();
    assert!(bulkhead.try_acquire().is_ok());
    eventually(|| limit.in_flight() == 0).await;
}

#[tokio::test]
async fn a_detached_call_runs_on_until_it_ends_or_its_time_or_its_lease_does() {
    let limit = FakeLimit::new("v", 1);
    let bulkhead = limit.bulkhead().with_timeout(BRIEF);
    for ending in ["returns", "time", "lease"] {
        let (mut finish, finished) = oneshot::channel::<()>();
        let at_most = if ending == "time" { BRIEF } else { TIMEOUT * 2 };
        assert_eq!(bulkhead.run_detached(at_most, || finished).await, Err(Abort::TimedOut.into()));
        assert!(ending == "time" || (limit.in_flight() == 1 && !finish.is_closed()));
        if ending == "returns" {
            finish.send(()).unwrap();
        } else {
            (ending == "lease").then(|| limit.lose_lease());
            finish.closed().await;
        }
        eventually(|| limit.in_flight() == 0).await;
    }
}

#[tokio::test]
async fn a_permit_held_suspiciously_long_is_counted_once() {
    let client = Client::builder().local_cap("v", 1).long_hold(BRIEF).build_local().unwrap();
    let _leaked = client.bulkhead("v").try_acquire().unwrap();
    eventually(|| has(&client, "fleetcap_long_holds_total{limit=\"v\"} 1")).await;
    sleep(BRIEF * 5).await;
    assert!(has(&client, "fleetcap_long_holds_total{limit=\"v\"} 1"));
}

#[test]
fn a_program_with_no_runtime_can_wait_for_a_permit_and_shut_down() {
    let client = Client::builder().local_cap("v", 1).build_local().unwrap();
    let bulkhead = client.bulkhead("v").with_queue(1, TIMEOUT);
    let held = bulkhead.acquire_blocking().unwrap();
    assert_eq!(
        bulkhead.clone().with_max_wait(BRIEF).acquire_blocking().unwrap_err().reason(),
        Reason::WaitTimeout
    );
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| bulkhead.acquire_blocking().is_ok());
        while !has(&client, "fleetcap_queued{limit=\"v\"} 1") {
            assert!(!waiter.is_finished());
            std::thread::yield_now();
        }
        drop(held);
        assert!(waiter.join().unwrap());
    });
    assert_eq!(client.bulkhead("other").acquire_blocking().unwrap_err().reason(), Reason::UnknownLimit);
    pollster::block_on(client.shutdown());
    assert_eq!(bulkhead.acquire_blocking().unwrap_err().reason(), Reason::ShuttingDown);
}

#[test]
fn a_closure_keeps_its_thread_and_its_permit_after_its_caller_has_walked_away() {
    let limit = FakeLimit::new("v", 9);
    let pool = limit.bulkhead().with_timeout(BRIEF).thread_pool(1).unwrap();
    let (finish, finished) = mpsc::channel();
    assert_eq!(pool.run_blocking(move |_| finished.recv()), Err(Abort::TimedOut.into()));
    assert!(
        matches!(pool.run_blocking(|_| ()), Err(RunError::Refused(refusal)) if refusal.reason() == Reason::Full)
    );
    assert_eq!(limit.in_flight(), 1);

    finish.send(()).unwrap();
    let patient = pool.with_bulkhead(limit.bulkhead().with_queue(1, TIMEOUT));
    let panicking = std::panic::AssertUnwindSafe(|| patient.run_blocking(|_| panic!("on purpose")));
    assert_eq!(std::panic::catch_unwind(panicking).unwrap_err().downcast_ref(), Some(&"on purpose"));
    assert_eq!(
        patient.run_blocking(|_| std::thread::current().name().map(String::from)),
        Ok(Some("fleetcap-pool".into()))
    );

    let (_finish, finished) = mpsc::channel::<()>();
    let lost = patient.run_blocking(move |permit| {
        limit.lose_lease();
        permit.is_lost().then(|| finished.recv())
    });
    assert_eq!(lost, Err(Abort::LeaseLost.into()));
}

/// Tries a call twice more, whatever went wrong.
#[derive(Clone)]
struct Twice(u32);

impl tower::retry::Policy<(), (), BoxError> for Twice {
    type Future = std::future::Ready<()>;

    fn retry(&mut self, (): &mut (), result: &mut Result<(), BoxError>) -> Option<Self::Future> {
        self.0 += 1;
        (result.is_err() && self.0 <= 2).then(|| std::future::ready(()))
    }

    fn clone_request(&mut self, (): &()) -> Option<()> {
        Some(())
    }
}

#[tokio::test]
async fn under_retry_each_attempt_takes_its_own_permit_and_a_breaker_can_leave_refusals_out() {
    let (limit, failures) = (FakeLimit::new("v", 1), Arc::new(AtomicU32::new(0)));
    let counted = failures.clone();
    let stack = ServiceBuilder::new()
        .timeout(TIMEOUT)
        .retry(Twice(0))
        .map_err(move |error: BoxError| {
            counted.fetch_add((!error.is::<Refusal>()).into(), SeqCst);
            error
        })
        .layer(BulkheadLayer::new(limit.bulkhead()))
        .service_fn(async |()| Err::<(), _>(std::io::Error::other("the vendor failed")));

    assert!(stack.clone().oneshot(()).await.unwrap_err().is::<std::io::Error>());
    assert!(failures.load(SeqCst) == 3 && has(&limit.client(), "fleetcap_admitted_total{limit=\"v\"} 3"));
    limit.set_max_concurrent(0);
    assert!(stack.oneshot(()).await.unwrap_err().is::<Refusal>());
    assert!(
        failures.load(SeqCst) == 3
            && has(&limit.client(), "fleetcap_rejected_total{limit=\"v\",reason=\"full\"} 3")
    );
}
