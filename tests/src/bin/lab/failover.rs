//! What callers notice when the leader is killed, on default settings.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::{
    pooling::SPARSE,
    quantiles,
    real::{
        proxy::{Mode, Proxy},
        *,
    },
};
use tokio::time::sleep;

use crate::replay::replay;

const KILLS: usize = 20;

pub async fn run() {
    leader_kills().await;
    leader_and_a_third_of_the_pods().await;
}

async fn failures(pods: &mut [Pod]) -> u64 {
    let mut total = 0;
    for pod in pods {
        total += pod
            .outcomes()
            .await
            .unwrap()
            .iter()
            .filter(|(outcome, _)| *outcome != "ok")
            .map(|(_, n)| n)
            .sum::<u64>();
    }
    total
}

async fn leader_kills() {
    let mut fleet = Fleet::start(crate::program(), 3).await;
    fleet.set_cap(50).await;
    let mut pods: Vec<_> = (0..5).map(|name| fleet.pod(name, 8)).collect();
    // Two more pods pass the one permit of another limit between them.
    let baton = SetLimitRequest { name: "baton".into(), max_concurrent: Some(1), ..Default::default() };
    fleet.limits().await.set_limit(baton).await.unwrap();
    let runner = || {
        fleetcap_sdk::Client::new(fleet.cluster.servers()).unwrap().bulkhead("baton").with_queue(1, PATIENCE)
    };
    let runners = [runner(), runner()];
    let mut baton = runners[0].acquire().await.unwrap();
    fleet.serve_calls(400).await;

    let (failed_before, completed_before) = (failures(&mut pods).await, fleet.vendor.counts().completed);
    let mut pauses = Vec::new();
    for kill in 1..=KILLS {
        let leader = fleet.cluster.leader().await.unwrap();
        let killed = Instant::now();
        fleet.cluster.nodes[leader].kill().await;
        drop(baton);
        baton = runners[kill % 2].acquire().await.unwrap();
        pauses.push(killed.elapsed());
        fleet.cluster.start().await.unwrap();
        sleep(Duration::from_secs(1)).await;
    }
    let ([median, longest], counts) = (quantiles(pauses, [0.5, 1.0]), fleet.vendor.counts());
    let (failed, completed) =
        (failures(&mut pods).await - failed_before, counts.completed - completed_before);
    println!(
        "{KILLS} leader kills: {failed} calls refused or cancelled, {completed} completed, peak {}",
        counts.peak
    );
    println!("permits moved again after: median {median:.2?}, longest {longest:.2?}");
}

async fn leader_and_a_third_of_the_pods() {
    const KILL_AT: Duration = Duration::from_secs(10);
    let mut fleet = Fleet::start(crate::program(), 3).await;
    fleet.set_cap(SPARSE.cap).await;
    // To the cluster, a pod that is cut off for good and makes no more calls is a dead one.
    let (plug, doomed) = (Proxy::start(fleet.cluster.addresses()).await, |pod: usize| pod.is_multiple_of(3));
    let mut pods = Vec::new();
    for pod in 0..SPARSE.pods {
        let servers = if doomed(pod) { plug.address.to_string() } else { fleet.cluster.servers() };
        pods.push(embed_at(&servers, &pod.to_string()).await.1);
    }
    let mut calls = SPARSE.calls(1, 3 * KILL_AT + KILL_AT / 5);
    calls.retain(|call| call.at < KILL_AT || !doomed(call.pod));

    let leader = fleet.cluster.leader().await.unwrap();
    let kill = async {
        sleep(KILL_AT).await;
        plug.set(Mode::Cut);
        fleet.cluster.nodes[leader].kill().await;
    };
    let (outcomes, ()) = tokio::join!(replay(&calls, &pods, &fleet.vendor), kill);
    let mut by_period = BTreeMap::<u64, (f64, f64)>::new();
    for outcome in outcomes.iter().filter(|outcome| outcome.call.at >= KILL_AT) {
        let (offered, refused) = by_period.entry((outcome.call.at - KILL_AT).as_secs() / 2 * 2).or_default();
        *offered += 1.0;
        *refused += f64::from(outcome.admitted.is_none());
    }
    println!(
        "the leader and 67 of 200 pods killed (cap 50, 35 erlangs); peak {}",
        fleet.vendor.counts().peak
    );
    for (second, (offered, refused)) in by_period {
        println!(
            "{second:2} to {:2} s after: {:5.1}% of the survivors' calls refused",
            second + 2,
            100.0 * refused / offered
        );
    }
}
