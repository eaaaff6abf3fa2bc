//! Three real nodes, and pods whose calls always fit the cap, so that every refusal is the failure's doing.

use std::time::Duration;

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_sdk::{Bulkhead, Client};
use fleetcap_tests::{
    arrivals::{Call, Workload},
    pooling::EVEN,
    real::{proxy::Proxy, *},
};
use tokio::time::sleep;

use crate::{limiters::Limiter, replay::replay};

pub const SMALL: Workload = Workload { name: "cap 5, 30 pods", cap: 5, pods: 30, erlangs: 2.0, ..EVEN };
pub const LARGE: Workload = Workload { name: "cap 50, 10 pods", erlangs: 25.0, ..EVEN };
/// How long the calls have run when the failure comes.
pub const LEAD: Duration = Duration::from_secs(4);

pub struct Rig {
    pub workload: Workload,
    pub fleet: Fleet,
    /// The doomed pods reach the cluster through it. To the cluster, one that is cut off for good is dead.
    pub plug: Proxy,
    pub pods: Vec<Bulkhead>,
    /// The most calls that are offered at once.
    pub most_calls: u32,
}

impl Rig {
    pub async fn start(workload: Workload, settings: SetLimitRequest, doomed: fn(usize) -> bool) -> Self {
        Self::around(Fleet::start(crate::program(), 3).await, workload, settings, doomed).await
    }

    pub async fn around(
        fleet: Fleet,
        workload: Workload,
        settings: SetLimitRequest,
        doomed: fn(usize) -> bool,
    ) -> Self {
        fleet.set(SetLimitRequest { max_concurrent: Some(workload.cap), ..settings }).await;
        let (plug, mut pods) = (Proxy::start(fleet.cluster.addresses()).await, Vec::new());
        for pod in 0..workload.pods {
            let servers = if doomed(pod) { plug.address.to_string() } else { fleet.cluster.servers() };
            pods.push(embed_at(&servers, &pod.to_string()).await.1);
        }
        Self { workload, fleet, plug, pods, most_calls: workload.cap * 3 / 5 }
    }

    /// Poisson arrivals, less those beyond `most_calls`.
    pub fn calls(&self, after_the_failure: Duration) -> Vec<Call> {
        let (mut calls, mut ends) = (self.workload.calls(1, LEAD + after_the_failure), Vec::new());
        calls.retain(|call| {
            ends.retain(|end| *end > call.at);
            let fits = ends.len() < self.most_calls as usize;
            ends.extend(fits.then_some(call.at + call.length));
            fits
        });
        calls
    }

    /// Makes the calls, each through what `handle` gives, and says what became of those after the failure.
    pub async fn observe<L: Limiter>(
        &mut self,
        calls: &[Call],
        handle: impl Fn(&Call) -> L,
        failure: impl AsyncFnOnce(&mut Cluster, &Proxy),
    ) -> String {
        let (Fleet { cluster, vendor, .. }, plug) = (&mut self.fleet, &self.plug);
        let fail = async {
            sleep(LEAD).await;
            failure(cluster, plug).await;
        };
        let offers = calls.iter().map(|call| (call.at, call.length, handle(call)));
        let (outcomes, ()) = tokio::join!(replay(offers, vendor), fail);
        let after: Vec<_> = calls.iter().zip(outcomes).filter(|(call, _)| call.at >= LEAD).collect();
        let refused: Vec<_> =
            after.iter().filter(|(_, outcome)| outcome.is_none()).map(|(call, _)| call.at - LEAD).collect();
        let peak = vendor.counts().peak;
        let (Some(first), Some(last)) = (refused.first(), refused.last()) else {
            return format!("none of {} refused; peak {peak}", after.len());
        };
        let meanwhile = after.iter().filter(|(call, _)| (*first..=*last).contains(&(call.at - LEAD))).count();
        format!(
            "{} refused, {:.0}% of those from {:.1} to {:.1} s; peak {peak}",
            refused.len(),
            100.0 * refused.len() as f64 / meanwhile as f64,
            first.as_secs_f64(),
            last.as_secs_f64()
        )
    }

    /// Likewise, with each call made by its own pod.
    pub async fn observe_pods(
        &mut self,
        calls: &[Call],
        failure: impl AsyncFnOnce(&mut Cluster, &Proxy),
    ) -> String {
        let pods = self.pods.clone();
        self.observe(calls, |call| pods[call.pod].clone(), failure).await
    }

    pub fn client(&self) -> Client {
        Client::new(self.fleet.cluster.servers()).unwrap()
    }
}
