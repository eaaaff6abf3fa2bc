//! How fast permits move, timed at the vendor with real pods and 200 ms calls.

use std::time::{Duration, Instant};

use fleetcap_tests::{quantiles, real::*};
use tokio::{task::JoinSet, time::sleep};

use crate::usage::{cpu_time, percent};

const TRIALS: usize = 10;

pub async fn run() {
    let fleet = Fleet::start(crate::program(), 3).await;
    fleet.set_cap(50).await;
    join_and_leave(&fleet).await;
    sudden_burst(&fleet).await;

    let (idle, span) = (fleet.pod("idle", 0), Duration::from_secs(15));
    sleep(Duration::from_secs(2)).await;
    let before = cpu_time(idle.process.id().unwrap());
    sleep(span).await;
    println!("an idle agent: {:.3}% of a core", percent(cpu_time(idle.process.id().unwrap()) - before, span));
}

fn report(what: &str, times: Vec<Duration>) {
    let [median, longest] = quantiles(times, [0.5, 1.0]);
    println!("{what}: median {median:.1?}, longest of {TRIALS} {longest:.1?}");
}

async fn join_and_leave(fleet: &Fleet) {
    let mut incumbent = fleet.pod("incumbent", 100);
    let (mut joins, mut exits) = (Vec::new(), Vec::new());
    fleet.vendor_sees(&[("incumbent", 50)]).await;
    for _ in 0..TRIALS {
        let (started, mut newcomer) = (Instant::now(), fleet.pod("newcomer", 100));
        fleet.vendor_sees(&[("newcomer", 25)]).await;
        joins.push(started.elapsed());

        sleep(Duration::from_millis(500)).await;
        newcomer.dismiss();
        fleet.vendor_sees(&[("newcomer", 0)]).await;
        let last_call_ended = Instant::now();
        fleet.vendor_sees(&[("incumbent", 50)]).await;
        exits.push(last_call_ended.elapsed());
        newcomer.process.wait().await.unwrap();
    }
    report("from starting a pod's process on a saturated limit to its fair share", joins);
    report("from a leaving pod's last call to another using all its permits", exits);
    incumbent.dismiss();
    incumbent.process.wait().await.unwrap();
}

async fn sudden_burst(fleet: &Fleet) {
    let mut pods = Vec::new();
    for pod in 0..TRIALS {
        pods.push(fleet.embed(&pod.to_string()).await);
    }
    let mut times = Vec::new();
    for (_, bulkhead) in &pods {
        // So that every permit lies idle in a pod, and must be recalled.
        let mut spread = JoinSet::new();
        for (_, bulkhead) in pods.iter().cycle().take(50) {
            let bulkhead = bulkhead.clone();
            spread.spawn(async move { bulkhead.acquire().await.unwrap() });
        }
        drop(spread.join_all().await);
        sleep(Duration::from_secs(3)).await;
        let began = Instant::now();
        let callers =
            std::iter::repeat_n(bulkhead.clone(), 50).map(|bulkhead| async move { bulkhead.acquire().await });
        let permits = callers.collect::<JoinSet<_>>().join_all().await;
        times.push(began.elapsed());
        assert!(permits.iter().all(Result::is_ok), "some were refused after {:?}", began.elapsed());
    }
    report("from one idle pod of ten asking for all 50 to having them", times);
    for (client, _) in pods {
        client.shutdown().await;
    }
}
