//! Memory under ten thousand active keys, while a million others pass through.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::*;
use tokio::{task::JoinSet, time::sleep};

use crate::usage::{megabytes, pid};

const ACTIVE: u32 = 10_000;
const PASSING: u32 = 1_000_000;
const STEP: u32 = 200_000;
const WORKERS: usize = 100;

pub async fn run() {
    let fleet = Fleet::start(crate::program(), 3).await;
    fleet
        .set(SetLimitRequest { max_concurrent: Some(2 * ACTIVE), per_key_max: Some(1), ..Default::default() })
        .await;
    let bulkhead = fleet.embed("pod").await.1.with_queue(1, TIMEOUT);
    let leader = &fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()];
    let mut taking = JoinSet::new();
    for handle in (0..ACTIVE).map(|key| bulkhead.clone().with_key(format!("active-{key}"))) {
        taking.spawn(async move { handle.acquire().await.unwrap() });
    }
    let active = taking.join_all().await;

    println!(
        "| Keys passed | Time | Keys open | Refused | Leader memory | Pod memory |\n|{}",
        "---|".repeat(6)
    );
    let (began, refused) = (Instant::now(), Arc::new(AtomicU32::new(0)));
    for passed in (0..=PASSING).step_by(STEP as usize) {
        let (next, mut workers) = (Arc::new(AtomicU32::new(passed.saturating_sub(STEP))), JoinSet::new());
        for (next, bulkhead, refused) in
            std::iter::repeat_n((next, bulkhead.clone(), refused.clone()), WORKERS)
        {
            workers.spawn(async move {
                for key in
                    std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|key| *key < passed)
                {
                    let call = bulkhead.clone().with_key(key.to_string()).run(|| async {}).await;
                    refused.fetch_add(call.is_err().into(), Relaxed);
                }
            });
        }
        workers.join_all().await;
        let [on_leader, in_pod] = [pid(leader), std::process::id()].map(|pid| megabytes(pid, "VmRSS"));
        let (time, open, refused) = (began.elapsed(), fleet.limit().await.keys(), refused.load(Relaxed));
        println!("| {passed} | {time:.0?} | {open} | {refused} | {on_leader:.0} MB | {in_pod:.0} MB |");
    }
    assert!(active.iter().all(|permit| !permit.is_lost()));

    let idle = Instant::now();
    drop(active);
    while fleet.limit().await.keys() > 0 {
        sleep(Duration::from_millis(100)).await;
    }
    println!("The last key was gone {:.1?} after the last call.", idle.elapsed());
}
