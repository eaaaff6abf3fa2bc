//! What a call tells `tracing`.
//!
//! This test has a process to itself. If a thread with no subscriber reached a span first, `tracing` would cache that
//! nobody wants it.

use std::sync::Arc;

use fleetcap_sdk::testing::FakeLimit;
use tracing_subscriber::{fmt::format::FmtSpan, util::SubscriberInitExt};

#[test]
fn the_callers_span_crosses_to_the_thread_and_the_calls_span_has_its_outcome() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap())).with_ansi(false);
    let _default = subscriber.with_span_events(FmtSpan::CLOSE).finish().set_default();
    let limit = FakeLimit::new("v", 1);
    let pool = limit.bulkhead().thread_pool(1).unwrap();
    tracing::info_span!("claim").in_scope(|| pool.run_blocking(|_| tracing::info!("on the thread"))).unwrap();
    limit.set_max_concurrent(0);
    pool.run_blocking(|_| ()).unwrap_err();

    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(
        log.lines()
            .any(|line| line.contains("claim:fleetcap.call{limit=\"v\"") && line.ends_with("on the thread")),
        "{log}"
    );
    assert!(log.contains("outcome=\"completed\"") && log.contains("outcome=\"full\""), "{log}");
}
