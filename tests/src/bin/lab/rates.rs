//! Rates on real nodes: through faults, and beside a sliding window in Redis.

use std::time::Duration;

use fleetcap_proto::{Rate, Window};
use fleetcap_tests::{
    quantiles,
    real::{Vendor, embed_at, rates::overload_through_faults},
    sim::{Wait, millis, secs},
    trials::{Call, Callers, Config, draw_calls},
};

use crate::{
    limiters::{Limiter, RedisServer},
    replay::replay,
    stage::Stage,
};

const CALL: Duration = millis(20);
const QUEUE: Wait = Wait::Queue { limit: 20, max_wait: secs(2) };

pub async fn run(span: Duration) {
    for rate in ["100/1s", "200/5s"].map(|text| text.parse::<Rate>().unwrap()) {
        let counts = overload_through_faults(&crate::program(), rate, None, 3).await;
        let ([sliding, fixed], calls) = (counts.over(rate), counts.arrivals().len());
        println!(
            "{rate} through faults: of {calls} calls, {sliding} over a sliding window and {fixed} over fixed ones"
        );
    }
    println!(
        "\n| Rate | Pods | Load | Limiter | Refused | Rate used | Local | Median wait | Over the rate |"
    );
    println!("|{}", "---|".repeat(9));
    for (calls, pods, load, wait) in [
        (100, 10, 2.0, QUEUE),
        (10, 30, 2.0, QUEUE),
        (50, 10, 0.7, Wait::Borrow),
        (500, 10, 0.7, Wait::Borrow),
    ] {
        let plain = Config::plain(calls, pods, load, CALL, Duration::ZERO);
        let config = Config { callers: Callers::All(wait), ..plain }.as_rate(secs(1));
        let (rate, calls) = (config.max_rate().unwrap(), draw_calls(&config, span));
        let (stage, redis) = (Stage::start(&crate::program(), &config).await, RedisServer::start().await);
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for (pod, server) in stage.servers.iter().enumerate() {
            let (_, bulkhead) = embed_at(server.as_str(), &pod.to_string()).await;
            ours.push(if let Wait::Queue { limit, max_wait } = wait {
                bulkhead.with_queue(limit, max_wait)
            } else {
                bulkhead
            });
            // Redis needs the margin as much, since its calls also take unequal times to arrive.
            theirs.push(
                redis
                    .pod(&redis.address, rate.calls, wait)
                    .await
                    .with_window(Window::new(rate.window, None).cooling()),
            );
        }
        let (ours, theirs) =
            tokio::join!(measure(&calls, &ours, rate, span), measure(&calls, &theirs, rate, span));
        for (name, figures) in [("fleetcap", ours), ("Redis", theirs)] {
            println!("| {rate} | {pods} | {:.0}% | {name} | {figures} |", 100.0 * load);
        }
    }
}

/// As the cells of a table. Use leaves out the first two windows, in which the rate fills, and ends with the offers.
async fn measure(calls: &[Call], pods: &[impl Limiter], rate: Rate, span: Duration) -> String {
    let (vendor, began) = (Vendor::start().await.unwrap(), std::time::Instant::now());
    vendor.keep_arrivals();
    let outcomes = replay(calls.iter().map(|call| (call.at, CALL, pods[call.pod].clone())), &vendor).await;
    let (admitted, counts): (Vec<_>, _) = (outcomes.into_iter().flatten().collect(), vendor.counts());
    let percent = |part: usize, whole: f64| 100.0 * part as f64 / whole;
    let scored = began + 2 * rate.window..began + span;
    let allowed = f64::from(rate.calls) * (scored.end - scored.start).div_duration_f64(rate.window);
    format!(
        "{:.2}% | {:.1}% | {:.1}% | {:.1?} | {}",
        percent(calls.len() - admitted.len(), calls.len() as f64),
        percent(counts.arrivals().iter().filter(|(at, _)| scored.contains(at)).count(), allowed),
        percent(admitted.iter().filter(|call| call.local).count(), admitted.len() as f64),
        quantiles(admitted.iter().map(|call| call.waited).collect(), [0.5])[0],
        counts.over(rate)[0]
    )
}
