//! Running it in production, with real processes: security, membership, backups, limits as code, and the dashboard.

mod applying;
mod backups;
mod certificates;
mod dashboard;
mod incidents;
mod init;
mod membership;
mod roles;
mod security;
mod stopping;
mod tutorial;
mod upgrades;

use std::{
    process::Output,
    sync::{Arc, Mutex},
    time::Duration,
};

use fleetcap_sdk::Bulkhead;
use fleetcap_tests::real::*;
use tokio::task::JoinSet;

const FLEETCAP: &str = env!("CARGO_BIN_EXE_fleetcap-under-test");

/// What a command printed, or its error.
async fn cli(fleet: &Fleet, line: &str) -> Result<String, String> {
    outcome(fleet.cli(&line.split_whitespace().collect::<Vec<_>>()).await)
}

fn outcome(output: Output) -> Result<String, String> {
    let [printed, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(printed) } else { Err(error) }
}

async fn until_readyz(node: &Node, words: &str) {
    wait_for(words, async || http_get(&node.http, "/readyz").await.filter(|(_, body)| body.contains(words)))
        .await;
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} in {text}");
}

/// Calls that always fit their pod's permits.
struct SteadyLoad {
    failures: Arc<Mutex<Vec<String>>>,
    leases: Vec<u64>,
    _workers: JoinSet<()>,
}

impl SteadyLoad {
    async fn start(fleet: &Fleet, bulkhead: Bulkhead) -> Self {
        let (failures, mut workers) = (Arc::<Mutex<Vec<_>>>::default(), JoinSet::new());
        for _ in 0..3 {
            let (bulkhead, failures, mut caller) =
                (bulkhead.clone(), failures.clone(), Caller::new(fleet.vendor.address(), "steady"));
            workers.spawn(async move {
                loop {
                    if let Err(error) = bulkhead.run(|| caller.call(Duration::from_millis(20))).await {
                        failures.lock().unwrap().push(error.to_string());
                        tokio::time::sleep(Duration::from_millis(20)).await;
                    }
                }
            });
        }
        let limit =
            fleet.limit_when("its permits", |limit| limit.granted() >= 3 && limit.in_flight() == 3).await;
        failures.lock().unwrap().clear();
        Self { failures, leases: limit.leases.iter().map(|lease| lease.id).collect(), _workers: workers }
    }

    async fn assert_undisturbed(&self, fleet: &Fleet) {
        fleet.serve_calls(50).await;
        let limit = fleet
            .limit_when("the pod", |limit| limit.leases.iter().all(|lease| lease.state == "active"))
            .await;
        assert!(limit.leases.iter().map(|lease| &lease.id).eq(&self.leases));
        assert_eq!(*self.failures.lock().unwrap(), Vec::<String>::new());
    }
}
