//! The incidents that an operator must tell apart, each on a limit of its own in one cluster.

use std::time::Duration;

use fleetcap_proto::v1::{GetLimitRequest, SetLimitRequest};
use fleetcap_sdk::Client;

use super::{
    Fleet, LIMIT,
    moody::{MoodyVendor, Traffic},
    seconds, wait_for,
};

const CAP: u32 = 20;
const CALL: Duration = Duration::from_millis(200);

/// Each limit with the condition that it comes to have, and words of its summary.
pub const DIAGNOSES: [(&str, &str, &str); 7] = [
    ("calm", "healthy", "in use"),
    ("busier", "saturated", "more traffic"),
    ("slower", "slow_vendor", "calls take"),
    ("pushing", "pushback", "the soft target is"),
    ("pausing", "vendor_paused", "calls resume in"),
    ("timing-out", "timing_out", "the vendor may be working on more than 20"),
    (LIMIT, "silent", "held for silent pods"),
];

pub struct Incidents {
    /// In the order of the diagnoses.
    pub vendors: Vec<MoodyVendor>,
    _traffic: Vec<Traffic>,
}

impl Incidents {
    /// Runs each limit calmly until the leader knows what is usual for it, and then begins them all.
    pub async fn stage(fleet: &Fleet) -> Self {
        let client =
            |pod| Client::builder().servers(fleet.cluster.servers()).name(format!("claims-{pod}")).build();
        let (clients, mut vendors, mut traffic) =
            ([1, 2, 3].map(|pod| client(pod).unwrap()), Vec::new(), Vec::new());
        for (name, ..) in DIAGNOSES {
            let on_pushback = matches!(name, "pushing" | "pausing").then(|| "adapt".into());
            let settings = SetLimitRequest {
                name: name.into(),
                max_concurrent: Some(CAP),
                grace: seconds(600),
                on_pushback,
                ..Default::default()
            };
            fleet.limits().await.set_limit(settings).await.unwrap();
            let timeout = if name == "timing-out" { 10 * CALL } else { 1_000 * CALL };
            let pods = clients.iter().map(|client| client.bulkhead(name).with_timeout(timeout)).collect();
            let vendor = vendors.push_mut(MoodyVendor::start().await);
            traffic.push(Traffic::start(pods, vendor.server.url(""), f64::from(CAP) * 0.4, CALL));
        }
        let mut doomed = fleet.pod_at(&fleet.cluster.servers(), "claims-4", 4, 600_000);
        for (name, ..) in DIAGNOSES {
            let read =
                async || fleet.limits().await.get_limit(GetLimitRequest { name: name.into() }).await.ok();
            wait_for("what is usual", async || read().await?.into_inner().limit?.activity?.usual_call_time)
                .await;
        }

        traffic[1].plan().erlangs *= 6.0;
        vendors[2].mood().slowdown = Some(10);
        vendors[3].mood().real_cap = Some(5);
        vendors[4].mood().retry_after = Some("300".into());
        vendors[5].mood().slowdown = Some(40);
        doomed.process.kill().await;
        Self { vendors, _traffic: traffic }
    }
}
