//! Overloads a rate or a whole contract on real processes, while the fleet grows and loses pods and its leader.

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
    let fleet = Fleet::start(program, 3).await;
    fleet.set(request_for(rate, margin)).await;
    overload(fleet, rate.calls * windows, None).await
}

/// A cap that links to a rate of calls and a rate of cost.
#[derive(Clone, Copy, Debug)]
pub struct Contract {
    pub cap: u32,
    pub requests: Rate,
    pub tokens: Rate,
    pub margin: Option<Duration>,
}

impl Contract {
    /// The cap is the usual limit.
    pub async fn set_in(self, fleet: &Fleet) {
        let links = [("requests", self.requests, "calls"), ("tokens", self.tokens, "cost")];
        for (name, rate, counts) in links {
            fleet
                .set(SetLimitRequest {
                    name: name.into(),
                    counts: Some(counts.into()),
                    ..request_for(rate, self.margin)
                })
                .await;
        }
        let (max_concurrent, also) = (Some(self.cap), links.map(|(name, ..)| name.into()).into());
        fleet
            .set(SetLimitRequest {
                max_concurrent,
                also,
                lease_ttl: seconds(3),
                grace: seconds(1),
                ..Default::default()
            })
            .await;
    }

    /// Costs go up to a fifth of the rate, and each stage lasts for so many calls.
    pub async fn overload_through_faults(self, program: &Path, calls: u32) -> Counts {
        let fleet = Fleet::start(program, 3).await;
        self.set_in(&fleet).await;
        overload(fleet, calls, Some(self.tokens.calls / 5)).await
    }

    /// How far the calls at once were over the cap, and how many calls were over each rate's sliding and fixed windows.
    pub fn excess(self, counts: &Counts) -> (u32, [usize; 2], [usize; 2]) {
        (counts.peak.saturating_sub(self.cap), counts.over(self.requests), counts.over_in_cost(self.tokens))
    }
}

fn request_for(rate: Rate, margin: Option<Duration>) -> SetLimitRequest {
    let (max_rate, rate_margin) = (Some(rate.to_string()), margin.map(|margin| margin.try_into().unwrap()));
    SetLimitRequest { max_rate, rate_margin, lease_ttl: seconds(3), ..Default::default() }
}

async fn overload(mut fleet: Fleet, calls: u32, max_cost: Option<u32>) -> Counts {
    fleet.vendor.keep_arrivals();
    let (servers, calls, mut pods) = (fleet.cluster.servers(), u64::from(calls), Vec::new());
    for size in [2, 8] {
        pods.extend(
            (pods.len()..size).map(|name| fleet.pod_with_costs(&servers, name, WORKERS, CALL_MS, max_cost)),
        );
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
