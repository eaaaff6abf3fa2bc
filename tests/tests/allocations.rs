//! The local path allocates nothing. The allocator counts for the whole process, so this test has one to itself.

use std::{
    alloc::System,
    hint::black_box,
    pin::pin,
    task::{Context, Waker},
};

use fleetcap_tests::real::Fleet;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[tokio::test]
async fn acquiring_running_and_releasing_locally_allocate_nothing() {
    let fleet = Fleet::start(env!("CARGO_BIN_EXE_fleetcap-under-test"), 1).await;
    fleet.set_cap(10).await;
    let (_client, bulkhead) = fleet.embed("pod").await;
    fleet.limit_when("permits", |limit| limit.granted() == 10).await;

    let mut context = Context::from_waker(Waker::noop());
    let mut allocations_in_a_batch = || {
        let region = Region::new(ALLOCATOR);
        for _ in 0..100_000 {
            drop(black_box(bulkhead.try_acquire().unwrap()));
            assert!(pin!(bulkhead.acquire()).poll(&mut context).map(Result::unwrap).is_ready());
            assert!(pin!(bulkhead.run(|| async {})).poll(&mut context).map(Result::unwrap).is_ready());
        }
        region.change().allocations + region.change().reallocations
    };
    // The link's thread allocates when it renews or reports, so only some batches can be clean.
    assert!((0..50).any(|_| allocations_in_a_batch() == 0));
}
