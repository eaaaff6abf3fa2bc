//! Memory, as ten thousand keys use up a rate of ten million.

use std::time::Instant;

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::*;
use tokio::task::JoinSet;

use crate::usage::{megabytes, pid};

const KEYS: u32 = 10_000;

pub async fn run() {
    let fleet = Fleet::start(crate::program(), 3).await;
    let (max_rate, per_key_max) = (Some("10000000/1h".into()), Some(1_000));
    fleet.set(SetLimitRequest { max_rate, per_key_max, ..Default::default() }).await;
    let bulkhead = fleet.embed("pod").await.1.with_queue(1, 10 * TIMEOUT);
    let leader = &fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()];
    println!("| Calls | Time | Leader memory | Pod memory |\n|---|---|---|---|");
    let (began, mut made) = (Instant::now(), 0);
    for each in [1, 10, 100, 1_000] {
        let mut callers = JoinSet::new();
        for handle in (0..KEYS).map(|key| bulkhead.clone().with_key(key.to_string())) {
            callers.spawn(async move {
                for _ in made..each {
                    drop(handle.acquire().await.unwrap());
                }
            });
        }
        callers.join_all().await;
        made = each;
        let [on_leader, in_pod] = [pid(leader), std::process::id()].map(|pid| megabytes(pid, "VmRSS"));
        println!("| {} | {:.0?} | {on_leader:.0} MB | {in_pod:.0} MB |", made * KEYS, began.elapsed());
    }
}
