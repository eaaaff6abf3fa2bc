//! A pod that makes the calls which a test asks for. Python and .NET each have one that behaves the same.
//!
//! Its argument is a JSON object: `servers`, `name`, `vendor`, and perhaps `token_file`, `tls_ca`, `tls_server_name`
//! and `outage_cap`. Each line of its input is another, with an `id`, and each is answered by a line with that `id`.
//!
//! | It has | The pod |
//! |---|---|
//! | `metrics` | Answers with its `metrics` |
//! | `cancel` | Cancels the call with that id, which answers for it |
//! | `leak` | Takes a permit, and forgets it |
//! | None of those | Calls the vendor for `ms`, and says how that `ended`. A refusal also has `limit`, `cap` and `retry_after` |
//!
//! A call may have `limit`, `class`, `key`, `cost`, `queue_limit` and `max_wait`. It reports `settle` and `pushed_back` if
//! it has them. With `repeat` it is made again and again, and never answers. Times but `ms` are in seconds.
//!
//! At the end of its input the pod exits, whatever its calls are doing.

use std::{collections::BTreeMap, time::Duration};

use fleetcap_sdk::{Client, Outcome, Permit, RunError};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{Caller, LIMIT};

pub const SUBCOMMAND: &str = "test-scripted-pod";

pub async fn run(options: &str) {
    let options: Value = serde_json::from_str(options).unwrap();
    let text = |name: &str| options[name].as_str();
    let mut builder = Client::builder().servers(text("servers").unwrap()).name(text("name").unwrap());
    builder = text("token_file").into_iter().fold(builder, |builder, path| builder.token_file(path));
    builder = text("tls_ca").into_iter().fold(builder, |builder, path| builder.tls_ca(path));
    builder =
        text("tls_server_name").into_iter().fold(builder, |builder, name| builder.tls_server_name(name));
    let outage_cap = number(&options["outage_cap"]);
    let client = outage_cap.into_iter().fold(builder, |it, cap| it.outage_cap(LIMIT, cap)).build().unwrap();

    let (mut lines, mut cancellers) = (BufReader::new(stdin()).lines(), BTreeMap::new());
    while let Some(line) = lines.next_line().await.unwrap() {
        let order: Value = serde_json::from_str(&line).unwrap();
        let id = order["id"].as_u64().unwrap();
        if order["cancel"] == true {
            cancellers.remove(&id);
            continue;
        }
        let ((canceller, cancelled), client, options) =
            (oneshot::channel::<()>(), client.clone(), options.clone());
        cancellers.insert(id, canceller);
        tokio::spawn(async move {
            let mut answer = tokio::select! {
                answer = obey(&client, &options, &order) => answer,
                _ = cancelled => json!({ "ended": "cancelled" }),
            };
            answer["id"] = id.into();
            println!("{answer}");
        });
    }
    // A Rust program must ask for what the other SDKs do by themselves.
    let _ = timeout(Duration::from_secs(2), client.shutdown()).await;
    std::process::exit(0);
}

async fn obey(client: &Client, options: &Value, order: &Value) -> Value {
    if order["metrics"] == true {
        return json!({ "metrics": client.metrics() });
    }
    loop {
        let ended = call(client, options, order).await;
        if order["repeat"] != true {
            return ended;
        } else if ended["ended"] != "ok" {
            sleep(Duration::from_millis(50)).await;
        }
    }
}

async fn call(client: &Client, options: &Value, order: &Value) -> Value {
    let (text, seconds) =
        (|name| order[name].as_str(), |name| order[name].as_f64().map(Duration::from_secs_f64));
    let (key, cost) = (text("key").unwrap_or(""), number(&order["cost"]).unwrap_or(1));
    let queue_limit = number(&order["queue_limit"]).unwrap_or(100) as usize;
    let bulkhead = client
        .bulkhead(text("limit").unwrap_or(LIMIT))
        .with_class(text("class").unwrap_or(""))
        .with_key(key)
        .with_cost(cost)
        .with_queue(queue_limit, seconds("max_wait").unwrap_or_default())
        .without_timeout();
    if order["leak"] == true {
        let _forgotten = bulkhead.acquire().await.unwrap();
        return json!({ "ended": "ok" });
    }
    let name = format!("{} {key}", options["name"].as_str().unwrap());
    let mut caller = Caller::new(options["vendor"].as_str().unwrap().parse().unwrap(), name.trim());
    let length = Duration::from_millis(order["ms"].as_u64().unwrap());
    let report = |_: &_, permit: &Permit| {
        number(&order["settle"]).into_iter().for_each(|actual| permit.settle(actual));
        seconds("pushed_back").into_iter().for_each(|wait| permit.record(Outcome::PushedBack(Some(wait))));
    };
    match bulkhead.run_reporting(|| caller.call_costing(length, cost), report).await {
        Ok(result) => json!({ "ended": result.map_or("vendor_failed", |()| "ok") }),
        Err(RunError::Aborted(abort)) => json!({ "ended": abort.as_str() }),
        Err(RunError::Refused(refusal)) => json!({
            "ended": refusal.reason().as_str(),
            "limit": refusal.limit(),
            "cap": refusal.cap().map(|cap| cap.as_str()),
            "retry_after": refusal.retry_after().map(|wait| wait.as_secs_f64()),
        }),
    }
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64().map(|number| number as u32)
}
