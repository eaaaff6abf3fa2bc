//! Tests with real processes, real sled and a vendor that counts for itself.
//!
//! They wait for conditions and assert no timings: the simulator does that, in simulated time.

mod api;
mod bad_input;
mod classes_and_keys;
mod cli;
mod cluster;
mod contracts;
mod crowds;
mod layers;
mod outages;
mod rates;
mod refusals;
mod scaling;
mod sdk;
mod storage;

use fleetcap_sdk::{Bulkhead, Permit, Reason};
use fleetcap_tests::real::{Fleet, eventually, wait_for};

const FLEETCAP: &str = env!("CARGO_BIN_EXE_fleetcap-under-test");

/// Keeps trying until it has them all.
async fn take(bulkhead: &Bulkhead, count: usize) -> Vec<Permit> {
    let mut permits = Vec::new();
    while permits.len() < count {
        permits.push(wait_for("a permit", async || bulkhead.acquire().await.ok()).await);
    }
    permits
}

async fn until_refused(bulkhead: &Bulkhead, reason: Reason) {
    eventually(reason.as_str(), || bulkhead.try_acquire().is_err_and(|refusal| refusal.reason() == reason))
        .await;
}

/// What a command printed, on either stream. Its arguments have `|` between them.
async fn say(fleet: &Fleet, line: &str) -> String {
    let output = fleet.cli(&line.split('|').collect::<Vec<_>>()).await;
    text(&[output.stdout, output.stderr].concat())
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
