//! Costs and links on real nodes: through faults, and beside a sliding window in Redis.

use std::time::{Duration, Instant};

use fleetcap_proto::{Rate, Window, v1::SetLimitRequest};
use fleetcap_tests::{
    quantiles,
    real::{Fleet, Vendor, rates::Contract},
    sim::{Wait, millis, secs},
    trials::{Call, Callers, Config, draw_calls},
};

use crate::{
    limiters::{Costing, Limiter, RedisServer},
    replay::replay,
};

const CALL: Duration = millis(20);
const PODS: usize = 10;
const RATE: Rate = Rate { calls: 90_000, window: secs(1) };
const QUEUE: (usize, Duration) = (20, secs(2));

pub async fn run(span: Duration) {
    for (cap, requests, tokens) in [(2, "40/1s", "90000/1s"), (4, "15/2s", "1000000/1s")] {
        let contract = Contract {
            cap,
            requests: requests.parse().unwrap(),
            tokens: tokens.parse().unwrap(),
            margin: None,
        };
        let counts = contract.overload_through_faults(&crate::program(), 100).await;
        let (calls, excess) = (counts.arrivals().len(), contract.excess(&counts));
        println!("{cap} at once, {requests} and {tokens} through faults: of {calls} calls, {excess:?} over");
    }
    println!(
        "\n| Costs | Load | Limiter | Refused | Of the heaviest fifth | Rate used | Local | Median wait | Over the rate |"
    );
    println!("|{}", "---|".repeat(9));
    for (most, load, queue) in [
        (RATE.calls / 5, 2.0, Some(QUEUE)),
        (RATE.calls / 50, 2.0, Some(QUEUE)),
        (RATE.calls / 250, 0.7, None),
    ] {
        let wait = queue.map_or(Wait::Borrow, |(limit, max_wait)| Wait::Queue { limit, max_wait });
        let plain = Config::plain(2 * RATE.calls / most, PODS, load, CALL, Duration::ZERO);
        let (config, mut random) =
            (Config { callers: Callers::All(wait), ..plain }, fastrand::Rng::with_seed(1));
        let calls = draw_calls(&config.as_rate(RATE.window), span).into_iter();
        let calls: Vec<_> = calls.map(|call| (call, random.u32(1..=most))).collect();

        let (fleet, redis) = (Fleet::start(crate::program(), 3).await, RedisServer::start().await);
        fleet
            .set(SetLimitRequest {
                max_rate: Some(RATE.to_string()),
                counts: Some("cost".into()),
                ..Default::default()
            })
            .await;
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for pod in 0..PODS {
            let (limit, max_wait) = queue.unwrap_or_default();
            ours.push(fleet.embed(&pod.to_string()).await.1.with_queue(limit, max_wait));
            let cooling = Window::new(RATE.window, None).cooling();
            theirs.push(redis.pod(&redis.address, RATE.calls, wait).await.with_window(cooling));
        }
        let (ours, theirs) = tokio::join!(
            measure(&calls, |pod, cost| ours[pod].clone().with_cost(cost), most, span),
            measure(&calls, |pod, cost| theirs[pod].clone().with_cost(cost), most, span)
        );
        for (name, figures) in [("fleetcap", ours), ("Redis", theirs)] {
            println!("| 1 to {most} | {:.0}% | {name} | {figures} |", 100.0 * load);
        }
    }
}

/// As the cells of a table. Use leaves out the first two windows, in which the rate fills, and ends with the offers.
async fn measure<L: Limiter>(
    calls: &[(Call, u32)],
    limiter: impl Fn(usize, u32) -> L,
    most: u32,
    span: Duration,
) -> String {
    let (vendor, began) = (Vendor::start().await.unwrap(), Instant::now());
    vendor.keep_arrivals();
    let offers = calls.iter().map(|(call, cost)| (call.at, CALL, Costing(limiter(call.pod, *cost), *cost)));
    let (outcomes, counts) = (replay(offers, &vendor).await, vendor.counts());
    let refused_from = |least: u32| {
        let heavy = || calls.iter().zip(&outcomes).filter(move |((_, cost), _)| *cost >= least);
        100.0 * heavy().filter(|(_, outcome)| outcome.is_none()).count() as f64 / heavy().count() as f64
    };
    let (admitted, scored): (Vec<_>, _) =
        (outcomes.iter().flatten().collect(), began + 2 * RATE.window..began + span);
    let used: f64 = counts
        .arrivals()
        .iter()
        .filter(|(at, _)| scored.contains(at))
        .map(|(_, cost)| f64::from(*cost))
        .sum();
    format!(
        "{:.2}% | {:.2}% | {:.1}% | {:.1}% | {:.1?} | {}",
        refused_from(0),
        refused_from(most - most / 5),
        100.0 * used / f64::from(RATE.calls) / (scored.end - scored.start).div_duration_f64(RATE.window),
        100.0 * admitted.iter().filter(|call| call.local).count() as f64 / admitted.len() as f64,
        quantiles(admitted.iter().map(|call| call.waited).collect(), [0.5])[0],
        counts.over_in_cost(RATE)[0]
    )
}
