//! The local path allocates nothing. The allocator counts for the whole process, so this test has one to itself.

use std::{
    alloc::System,
    hint::black_box,
    pin::pin,
    task::{Context, Poll, Waker},
};

use fleetcap_proto::v1::{Class, SetLimitRequest};
use fleetcap_tests::real::{Fleet, eventually};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[tokio::test]
async fn acquiring_running_and_releasing_locally_allocate_nothing() {
    let fleet = Fleet::start(env!("CARGO_BIN_EXE_fleetcap-under-test"), 1).await;
    fleet.set_cap(10).await;
    let web = Class { name: "web".into(), ..Default::default() };
    fleet.set(SetLimitRequest { classes: vec![web], ..Default::default() }).await;
    let (_client, bulkhead) = fleet.embed("pod").await;

    for bulkhead in [bulkhead.clone(), bulkhead.clone().with_class("web"), bulkhead.with_key("tenant")] {
        let mut context = Context::from_waker(Waker::noop());
        let mut is_local = || {
            black_box(bulkhead.try_acquire()).is_ok()
                && matches!(pin!(bulkhead.acquire()).poll(&mut context), Poll::Ready(Ok(_)))
                && matches!(pin!(bulkhead.run(|| async {})).poll(&mut context), Poll::Ready(Ok(())))
        };
        // The link's thread allocates when it renews or reports, so only some batches can be clean.
        let batch_is_clean = || {
            let region = Region::new(ALLOCATOR);
            (0..100_000).all(|_| is_local())
                && region.change().allocations + region.change().reallocations == 0
        };
        eventually("a batch of local calls that allocates nothing", batch_is_clean).await;
    }
}
