//! Pauses and the soft target on real nodes, against a mock vendor and against nginx's `limit_conn`.

use std::time::Duration;

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_sdk::Bulkhead;
use fleetcap_tests::{
    real::{
        Fleet, embed_at,
        moody::{MoodyVendor, Traffic},
        servers::Server,
    },
    sim::{millis, secs},
    trials::pushback::{FLAKINESS, REAL_CAPS},
};
use tokio::time::{Instant, sleep};

use crate::stage::behind;

const CAP: u32 = REAL_CAPS[0];
const READINGS: u32 = 500;

#[derive(clap::Args)]
pub struct Args {
    /// Follow a real cap that moves, with calls of this mean length. Without it, measure a trickle of errors and a pause
    #[arg(long, value_parser = humantime::parse_duration)]
    call: Option<Duration>,
    /// How long each real cap lasts
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    phase: Duration,
    /// Have nginx keep the real cap
    #[arg(long)]
    nginx: bool,
}

pub async fn run(Args { call, phase, nginx }: Args) {
    let Some(call) = call else {
        trickle().await;
        for round_trip in [Duration::ZERO, millis(40)] {
            pause(round_trip).await;
        }
        return;
    };
    let (fleet, vendor) = (adapting_fleet().await, MoodyVendor::start().await);
    let nginx = if nginx { Some(limit_conn(&vendor).await) } else { None };
    let traffic = Traffic::start(pods(&fleet, 10).await, vendor.server.url(""), 2.0 * f64::from(CAP), call);
    let mut used = Vec::new();
    let mut recovery = None;
    for real_cap in REAL_CAPS {
        match &nginx {
            Some(nginx) => traffic.plan().url = format!("http://{}/{real_cap}", nginx.address),
            None => vendor.mood().real_cap = Some(real_cap),
        }
        let (began, mut sum) = (Instant::now(), 0);
        recovery = None;
        for _ in 0..READINGS {
            sleep(phase / READINGS).await;
            let at_work = vendor.mood().at_work;
            sum += at_work.min(real_cap);
            recovery = recovery.or((at_work == CAP).then(|| began.elapsed()));
        }
        used.push(100.0 * f64::from(sum) / f64::from(READINGS * real_cap));
    }
    let plan = traffic.plan();
    let (calls, mean) = (plan.turned_away + plan.answered, used.iter().sum::<f64>() / used.len() as f64);
    let turned_away = 100.0 * plan.turned_away as f64 / calls as f64;
    println!(
        "{turned_away:.2}% of {calls} calls got 429, with {mean:.1}% of the real cap used: {used:.0?} by phase"
    );
    println!("back at the full cap after {recovery:.1?}");
}

async fn trickle() {
    let (fleet, vendor) = (adapting_fleet().await, MoodyVendor::start().await);
    vendor.mood().flakiness = FLAKINESS;
    let _traffic =
        Traffic::start(pods(&fleet, 10).await, vendor.server.url(""), 2.0 * f64::from(CAP), millis(200));
    let mut lowest = CAP;
    for _ in 0..600 {
        sleep(millis(100)).await;
        lowest = lowest.min(fleet.limit().await.soft_target.unwrap_or(CAP));
    }
    let mood = vendor.mood();
    println!(
        "{} of {} calls got 503, and the lowest target was {lowest}",
        mood.turned_away,
        mood.arrivals.len()
    );
}

async fn pause(round_trip: Duration) {
    const WAIT: Duration = secs(2);
    let (fleet, vendor) = (adapting_fleet().await, MoodyVendor::start().await);
    let (leader, mut links, mut pods) = (fleet.cluster.leader().await.unwrap(), Vec::new(), Vec::new());
    for pod in 0..50 {
        let address = behind(&fleet.cluster.nodes[leader].grpc, round_trip, &mut links).await;
        pods.push(embed_at(address.as_str(), &pod.to_string()).await.1.with_queue(1, 2 * WAIT));
    }
    let _traffic = Traffic::start(pods, vendor.server.url(""), 0.8 * f64::from(CAP), millis(50));
    let (mut latest, mut earliest) = (Duration::ZERO, Duration::MAX);
    for _ in 0..10 {
        sleep(2 * WAIT).await;
        vendor.mood().retry_after = Some(WAIT.as_secs().to_string());
        sleep(WAIT + secs(1)).await;
        let mood = vendor.mood();
        let starts =
            mood.arrivals.iter().map(|at| at.saturating_duration_since(mood.asked_to_wait_at.unwrap()));
        let (before, after): (Vec<_>, Vec<_>) = starts.partition(|start| *start < WAIT / 2);
        latest = before.into_iter().fold(latest, Duration::max);
        earliest = after.into_iter().fold(earliest, Duration::min);
    }
    println!(
        "round trip {round_trip:?}: in ten pauses of {WAIT:?}, no call came between {latest:.1?} and {earliest:.3?}"
    );
}

async fn adapting_fleet() -> Fleet {
    let fleet = Fleet::start(crate::program(), 3).await;
    fleet
        .set(SetLimitRequest {
            max_concurrent: Some(CAP),
            on_pushback: Some("adapt".into()),
            ..Default::default()
        })
        .await;
    fleet
}

async fn pods(fleet: &Fleet, count: usize) -> Vec<Bulkhead> {
    let mut pods = Vec::new();
    for pod in 0..count {
        pods.push(fleet.embed(&pod.to_string()).await.1.without_timeout());
    }
    pods
}

/// All its locations count in one zone, and each has the cap that its path names.
async fn limit_conn(vendor: &MoodyVendor) -> Server {
    let location = |cap| format!("location /{cap}/ {{ limit_conn all {cap}; proxy_pass http://vendor/; }}");
    Server::nginx(&format!(
        "limit_conn_zone $server_port zone=all:1m; limit_conn_status 429; limit_conn_log_level info;
         upstream vendor {{ server {}; keepalive 100; }}
         server {{ listen ADDRESS; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_read_timeout 1h; {} }}",
        vendor.server.address,
        REAL_CAPS[..4].iter().map(location).collect::<String>()
    ))
    .await
}
