//! Overloads a rate on real processes, while the fleet grows and loses pods and its leader.

use std::{path::Path, time::Duration};

use fleetcap_proto::{Rate, v1::SetLimitRequest};

use super::{Fleet, seconds, vendor::Counts};

const WORKERS: usize = 8;
const CALL_MS: u64 = 20;

/// Each stage lasts until the vendor has answered so many windows' worth of calls. Gives what the vendor counted.
pub async fn overload_through_faults(
    program: &Path,
    rate: Rate,
    margin: Option<Duration>,
    windows: u32,
) -> Counts {
    let mut fleet = Fleet::start(program, 3).await;
    let (max_rate, rate_margin) = (Some(rate.to_string()), margin.map(|margin| margin.try_into().unwrap()));
    fleet.set(SetLimitRequest { max_rate, rate_margin, lease_ttl: seconds(3), ..Default::default() }).await;
    fleet.vendor.keep_arrivals();
    let (servers, calls, mut pods) = (fleet.cluster.servers(), u64::from(rate.calls * windows), Vec::new());
    for size in [2, 8] {
        pods.extend((pods.len()..size).map(|name| fleet.pod_at(&servers, name, WORKERS, CALL_MS)));
        fleet.serve_calls(calls).await;
    }
    pods[0].dismiss();
    pods[1].process.kill().await;
    fleet.serve_calls(calls).await;

    pods[2].dismiss();
    pods[3].process.kill().await;
    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;
    fleet.limit_when("the dead pods' expiry", |limit| limit.leases.len() == 4).await;
    fleet.serve_calls(calls).await;
    fleet.vendor.counts()
}
