//! How far the dashboard is behind the fleet, and what open dashboards cost renewals.

use std::time::{Duration, Instant};

use fleetcap_proto::v1::{lease_service_client::LeaseServiceClient, *};
use fleetcap_tests::{
    quantiles,
    real::{browser::Browser, web::*, *},
};
use http_body_util::BodyExt;
use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use crate::program;

const DASHBOARDS: usize = 20;
const PODS: usize = 100;
const ROUNDS: usize = 4;
const RENEWALS_PER_ROUND: usize = 250;

pub async fn measure() {
    let fleet = Fleet::start(program(), 3).await;
    fleet.set_cap(50).await;
    let _pods: Vec<_> = (0..PODS).map(|pod| fleet.pod(pod, usize::from(pod < 10) * 10)).collect();
    fleet.limit_when("every pod", |limit| limit.pods() as usize == PODS).await;
    let leader = fleet.cluster.leader().await.unwrap();
    measure_lag(&fleet, &fleet.cluster.nodes[(leader + 1) % 3]).await;

    let mut times = [Vec::new(), Vec::new()];
    for (round, open) in [0, DASHBOARDS].into_iter().cycle().take(2 * ROUNDS).enumerate() {
        // They read what a page reads. Twenty browsers on this machine would measure its cores, and not the leader.
        let mut readers = JoinSet::new();
        for page in 0..open {
            let url = format!(
                "http://{}/dashboard/events?{}",
                fleet.cluster.nodes[leader].http,
                ["", LIMIT][page % 2]
            );
            let mut events = web_client().request(get(&url)).await.unwrap();
            readers.spawn(async move { while events.frame().await.is_some() {} });
        }
        times[round % 2].extend(time_renewals(&fleet.cluster.nodes[leader], round as u64).await);
        assert!(readers.try_join_next().is_none(), "a dashboard's stream ended");
    }
    let [none, open] = times.map(|times| quantiles(times, [0.5, 0.99]));
    println!("Renewals, p50 and p99: {none:.1?} with no dashboard, and {open:.1?} with {DASHBOARDS}");
    println!("The ratio at p99 is {:.2}", open[1].div_duration_f64(none[1]));
}

/// From just before a pod starts until the page, served by a follower, has drawn it.
async fn measure_lag(fleet: &Fleet, follower: &Node) {
    let (browser, mut lags, mut joined) = (Browser::start().await, Vec::new(), Vec::new());
    browser.open(&format!("http://{}/#{LIMIT}", follower.http)).await;
    for pods in PODS + 1..=PODS + 30 {
        sleep(Duration::from_millis(fastrand::u64(500..1_000))).await;
        let began = Instant::now();
        joined.push(fleet.embed("late").await);
        browser.until(&format!("all('h2').includes('Pods ({pods})')")).await;
        lags.push(began.elapsed());
    }
    println!("From a pod's start to the page, p50 and the most: {:.0?}", quantiles(lags, [0.5, 1.0]));
}

async fn time_renewals(leader: &Node, agent_id: u64) -> Vec<Duration> {
    let (requests, unsent) = mpsc::channel(1);
    let mut responses = LeaseServiceClient::new(channel(&leader.grpc))
        .hold(ReceiverStream::new(unsent))
        .await
        .unwrap()
        .into_inner();
    let mut next = async || responses.message().await.unwrap().unwrap().message.unwrap();
    let send = async |message| requests.send(HoldRequest { message: Some(message) }).await.unwrap();
    let ToAgent::Hello(Hello { term, .. }) = next().await else { panic!("no Hello") };
    send(ToLeader::Attach(Attach { agent_id, term, epoch: 1, ..Default::default() })).await;
    let mut times = Vec::new();
    for _ in 0..RENEWALS_PER_ROUND {
        sleep(Duration::from_millis(fastrand::u64(20..60))).await;
        let began = Instant::now();
        send(ToLeader::Renew(Renew::default())).await;
        assert!(matches!(next().await, ToAgent::Renewed(_)));
        times.push(began.elapsed());
    }
    times
}
