//! Offers prepared calls to the SDK, in a process of its own. It reads a [`Script`] as JSON, and prints each call's wait,
//! or `null` if it was refused.
//!
//! `tests/build-release --optimised` compiles this same file against the first release, so it uses only that API.

use std::{io::stdin, time::Duration};

use fleetcap_sdk::{Bulkhead, Client};
use tokio::time::{Instant, sleep, sleep_until};

/// The limit, whether callers only try, the pods and the calls.
pub type Script = (String, bool, Vec<Pod>, Vec<Call>);
/// Its server, and its queue's length and wait.
type Pod = (String, Option<(usize, Duration)>);
/// When to make it, its pod, class, key and length.
type Call = (Duration, usize, String, String, Duration);

pub fn main() {
    let script = serde_json::from_reader(stdin().lock()).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    println!("{}", serde_json::to_string(&runtime.block_on(replay(script))).unwrap());
}

async fn replay((limit, only_try, pods, calls): Script) -> Vec<Option<Duration>> {
    let (mut clients, mut bulkheads) = (Vec::new(), Vec::new());
    for (name, (server, queue)) in pods.into_iter().enumerate() {
        let client = Client::builder().servers(server).name(name.to_string()).build().unwrap();
        let bulkhead = client.bulkhead(limit.clone());
        bulkheads.push(match queue {
            Some((length, max_wait)) => bulkhead.with_queue(length, max_wait),
            None => bulkhead,
        });
        clients.push(client);
    }
    for bulkhead in &bulkheads {
        bulkhead.wait_for_lease().await.unwrap();
    }
    sleep(Duration::from_secs(1)).await;

    let (began, mut running, mut waits) = (Instant::now(), Vec::new(), Vec::new());
    for (at, pod, class, key, length) in calls {
        if began.elapsed() < at {
            sleep_until(began + at).await;
        }
        let bulkhead = bulkheads[pod].clone().with_class(class).with_key(key);
        running.push(tokio::spawn(call(bulkhead, only_try, length)));
    }
    for call in running {
        waits.push(call.await.unwrap());
    }
    waits
}

async fn call(bulkhead: Bulkhead, only_try: bool, length: Duration) -> Option<Duration> {
    let asked = Instant::now();
    let _permit = if only_try { bulkhead.try_acquire() } else { bulkhead.acquire().await }.ok()?;
    let waited = asked.elapsed();
    sleep(length).await;
    Some(waited)
}
