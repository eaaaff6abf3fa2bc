//! Acquire and release, with metrics on and a real lease, beside tokio's semaphore and governor's rate limiter.

use std::{
    hint::black_box,
    num::NonZero,
    sync::{Arc, Barrier},
    time::{Duration, Instant},
};

use criterion::{Criterion, criterion_group, criterion_main};
use fleetcap_tests::real::{Fleet, rates::Contract};
use governor::{Quota, RateLimiter};
use tokio::sync::Semaphore;

const PERMITS: u32 = 50;

/// The mean time that each thread takes to do `pair` so many times, while the others do the same.
fn time_on(threads: u32, iterations: u64, pair: impl Fn() + Sync) -> Duration {
    let start = Barrier::new(threads as usize);
    let work = || {
        start.wait();
        let began = Instant::now();
        (0..iterations).for_each(|_| pair());
        began.elapsed()
    };
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).sum::<Duration>() / threads
    })
}

fn acquire_and_release(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (_fleet, (_client, bulkhead)) = runtime.block_on(async {
        let fleet = Fleet::start(env!("CARGO_BIN_EXE_fleetcap-under-test"), 1).await;
        fleet.set_cap(PERMITS).await;
        let agent = fleet.embed("bench").await;
        // One for each thread, which the pod then keeps.
        drop([agent.1.acquire().await.unwrap(), agent.1.acquire().await.unwrap()]);
        (fleet, agent)
    });
    let semaphore = Arc::new(Semaphore::new(PERMITS as usize));

    for threads in [1, 2] {
        let mut group = criterion.benchmark_group(format!("{threads} thread"));
        group.bench_function("fleetcap try_acquire", |bencher| {
            bencher.iter_custom(|n| time_on(threads, n, || drop(black_box(bulkhead.try_acquire().unwrap()))));
        });
        group.bench_function("tokio try_acquire_owned", |bencher| {
            bencher.iter_custom(|n| {
                time_on(threads, n, || drop(black_box(semaphore.clone().try_acquire_owned().unwrap())))
            });
        });
        group.bench_function("tokio try_acquire", |bencher| {
            bencher
                .iter_custom(|n| time_on(threads, n, || drop(black_box(semaphore.try_acquire().unwrap()))));
        });
    }
}

/// The rate is more than a thread can use, but the pod has to borrow now and then, and those tries count too.
fn spend(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (_fleet, (_client, bulkhead)) = runtime.block_on(async {
        let fleet = Fleet::start(env!("CARGO_BIN_EXE_fleetcap-under-test"), 1).await;
        fleet.set_rate("100000000/1s").await;
        let agent = fleet.embed("bench").await;
        (fleet, agent)
    });
    let limiter = RateLimiter::direct(Quota::per_second(NonZero::new(1_000_000_000).unwrap()));
    let mut group = criterion.benchmark_group("a rate");
    group.bench_function("fleetcap try_acquire", |bencher| {
        bencher.iter(|| while black_box(bulkhead.try_acquire()).is_err() {});
    });
    group.bench_function("governor check", |bencher| bencher.iter(|| black_box(limiter.check()).unwrap()));
}

/// A cap, a rate and a rate that counts cost, none of which a thread can use up.
fn take_a_contract(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (_fleet, (_client, bulkhead)) = runtime.block_on(async {
        let (fleet, rate) = (
            Fleet::start(env!("CARGO_BIN_EXE_fleetcap-under-test"), 1).await,
            "100000000/1s".parse().unwrap(),
        );
        Contract { cap: PERMITS, requests: rate, tokens: rate, margin: None }.set_in(&fleet).await;
        let agent = fleet.embed("bench").await;
        (fleet, agent)
    });
    let bulkhead = bulkhead.with_cost(5);
    criterion.benchmark_group("three linked limits").bench_function("fleetcap try_acquire", |bencher| {
        bencher.iter(|| while black_box(bulkhead.try_acquire()).is_err() {});
    });
}

criterion_group!(benches, acquire_and_release, spend, take_a_contract);
criterion_main!(benches);
