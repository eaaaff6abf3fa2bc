//! Takes real nodes to each size limit and past it, while a pod makes calls.

mod counts;
mod lengths;

use std::time::Instant;

use fleetcap_tests::real::*;

use crate::{
    scale::term,
    usage::{megabytes, pid},
};

/// Runs those whose name has these words.
pub async fn run(only: &str) {
    println!(
        "| Size | Reached | Time | Elections | Most memory on a node | The pod's calls |\n|{}",
        "---|".repeat(6)
    );
    row("request", only, lengths::request).await;
    row("agent's message", only, lengths::agents_message).await;
    row("limits file", only, lengths::limits_file).await;
    row("ApplyLimits", only, lengths::apply_request).await;
    row("temporary change", only, lengths::temporary_change).await;
    row("callers", only, lengths::callers).await;
    row("one limit's overrides", only, lengths::overrides).await;
    row("nodes", only, counts::nodes).await;
    row("watches", only, counts::watches).await;
    row("waiting requests", only, counts::waiting_requests).await;
    row("all overrides", only, counts::all_overrides).await;
    row("limits in a cluster", only, counts::limits).await;
    row("agents", only, counts::agents).await;
    row("leases on one limit", only, async |fleet| counts::leases(fleet, 15_100, 1).await).await;
    row("leases in a cluster", only, async |fleet| counts::leases(fleet, 201, 1_000).await).await;
    row("keys on one limit", only, async |fleet| counts::keys(fleet, 1).await).await;
    row("keys in a cluster", only, async |fleet| counts::keys(fleet, 3).await).await;
}

async fn row(name: &str, only: &str, reach: impl AsyncFnOnce(&mut Fleet) -> String) {
    if !name.contains(only) {
        return;
    }
    let mut fleet = Fleet::start(crate::program(), 3).await;
    fleet.set_cap(50).await;
    let mut pod = fleet.pod("pod", 10);
    fleet.serve_calls(20).await;
    let (began, first_term) = (Instant::now(), term(&fleet).await);
    let (reached, took) = (reach(&mut fleet).await, began.elapsed());
    let running = fleet.cluster.nodes.iter().filter(|node| node.process.is_some());
    let memory = running.map(|node| megabytes(pid(node), "VmHWM")).fold(0.0, f64::max);
    let (elections, calls) = (term(&fleet).await - first_term, pod.outcomes().await.unwrap());
    println!("| {name} | {reached} | {took:.0?} | {elections} | {memory:.0} MB | {calls:?} |");
}
