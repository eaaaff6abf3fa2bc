//! A fleet of real processes on loopback.

pub mod browser;
pub mod chaos;
pub mod forks;
pub mod incidents;
pub mod moody;
pub mod pki;
pub mod pod;
mod processes;
pub mod proxy;
pub mod rates;
pub mod raw;
pub mod scripted;
pub mod secured;
pub mod servers;
pub mod sidecar;
pub mod slow_link;
pub mod turnover;
mod vendor;
pub mod web;
mod web_load;

use std::{
    path::{Path, PathBuf},
    process::Output,
    time::{Duration, Instant},
};

pub use fleetcap::free_address;
use fleetcap_proto::v1::{GetLimitRequest, Limit, SetLimitRequest, limit_service_client::LimitServiceClient};
use fleetcap_sdk::{Bulkhead, Client};
use fleetcap_transport::Address;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tonic::transport::Channel;

pub use processes::{Cluster, Node, Pod, Process};
pub use vendor::{Caller, Vendor};

pub const LIMIT: &str = "vendor";
/// Far longer than anything should take, so that it fails only what would never have happened.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// A running cluster, and a vendor that counts for itself.
pub struct Fleet {
    pub cluster: Cluster,
    pub vendor: Vendor,
    pub program: PathBuf,
}

impl Fleet {
    pub async fn start(program: impl AsRef<Path>, nodes: usize) -> Self {
        Self::around(&program, Cluster::plan(program.as_ref(), nodes).unwrap()).await
    }

    pub async fn around(program: impl AsRef<Path>, mut cluster: Cluster) -> Self {
        cluster.start().await.unwrap();
        Self { cluster, vendor: Vendor::start().await.unwrap(), program: program.as_ref().into() }
    }

    pub async fn limits(&self) -> LimitServiceClient<fleetcap_transport::Channel> {
        LimitServiceClient::new(self.cluster.connect().await.unwrap())
    }

    /// Repeats the request through elections. With no name, it is for the usual limit.
    pub async fn set(&self, request: SetLimitRequest) -> Limit {
        let request = SetLimitRequest {
            name: if request.name.is_empty() { LIMIT.into() } else { request.name },
            ..request
        };
        let set = async || self.limits().await.set_limit(request.clone()).await.ok()?.into_inner().limit;
        wait_for("the limit to be set", set).await
    }

    pub async fn set_cap(&self, cap: u32) -> Limit {
        self.set(SetLimitRequest { max_concurrent: Some(cap), ..Default::default() }).await
    }

    pub async fn set_rate(&self, rate: &str) -> Limit {
        self.set(SetLimitRequest { max_rate: Some(rate.into()), ..Default::default() }).await
    }

    /// With leases that end within seconds.
    pub async fn set_brief(&self, cap: u32) -> Limit {
        let (lease_ttl, grace) = (seconds(3), seconds(1));
        self.set(SetLimitRequest { max_concurrent: Some(cap), lease_ttl, grace, ..Default::default() }).await
    }

    pub async fn limit(&self) -> Limit {
        let request = || GetLimitRequest { name: LIMIT.into() };
        wait_for("the limit", async || {
            self.limits().await.get_limit(request()).await.ok()?.into_inner().limit
        })
        .await
    }

    pub async fn limit_when(&self, what: &str, condition: impl Fn(&Limit) -> bool) -> Limit {
        wait_for(what, async || Some(self.limit().await).filter(&condition)).await
    }

    /// A pod process whose workers make 200 ms calls.
    pub fn pod(&self, name: impl ToString, workers: usize) -> Pod {
        self.pod_at(&self.cluster.servers(), name, workers, 200)
    }

    pub fn pod_at(&self, servers: &str, name: impl ToString, workers: usize, call_ms: u64) -> Pod {
        self.pod_with_costs(servers, name, workers, call_ms, None)
    }

    pub fn pod_with_costs(
        &self,
        servers: &str,
        name: impl ToString,
        workers: usize,
        call_ms: u64,
        max_cost: Option<u32>,
    ) -> Pod {
        let (name, server, vendor) = (name.to_string(), servers.into(), self.vendor.address());
        let args = pod::Args { name, server, limit: LIMIT.into(), vendor, workers, call_ms, max_cost };
        Pod::start(&self.program, pod::SUBCOMMAND, args).unwrap()
    }

    /// An agent inside this process, with its lease.
    pub async fn embed(&self, name: &str) -> (Client, Bulkhead) {
        embed_at(&self.cluster.servers(), name).await
    }

    /// Waits until the vendor counts this many calls from each pod, at one instant.
    pub async fn vendor_sees(&self, calls: &[(&str, u32)]) {
        let all_match = || calls.iter().all(|(pod, calls)| self.vendor.counts().of(pod) == *calls);
        eventually(&format!("the vendor to see {calls:?}"), all_match).await;
    }

    /// Waits until this many more calls have been completed, so that a state is held under load for a while.
    pub async fn serve_calls(&self, calls: u64) {
        let goal = self.vendor.counts().completed + calls;
        eventually("calls to be completed", || self.vendor.counts().completed >= goal).await;
    }

    /// Runs a client command.
    pub async fn cli(&self, arguments: &[&str]) -> Output {
        let mut command = Process::command(&self.program);
        within(command.args(arguments).args(["--server", &self.cluster.servers()]).output()).await.unwrap()
    }
}

pub async fn embed_at(servers: &str, name: &str) -> (Client, Bulkhead) {
    let client = Client::builder().servers(servers).name(name).build().unwrap();
    let bulkhead = client.bulkhead(LIMIT);
    bulkhead.wait_for_lease().await.unwrap();
    (client, bulkhead)
}

pub fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}

pub fn channel(address: &Address) -> Channel {
    address.endpoint().connect_lazy()
}

pub async fn within<T>(future: impl Future<Output = T>) -> T {
    timeout(TIMEOUT, future).await.expect("it never happened")
}

pub async fn wait_for<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(began.elapsed() < TIMEOUT, "gave up waiting for {what}");
        sleep(Duration::from_millis(5)).await;
    }
}

pub async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, async || condition().then_some(())).await;
}

/// The status and the body.
pub async fn http_get(address: &Address, path: &str) -> Option<(u16, String)> {
    let mut socket = TcpStream::connect(address.as_str()).await.ok()?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.ok()?;
    let mut response = String::new();
    socket.read_to_string(&mut response).await.ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}

/// One series from Prometheus text.
pub fn metric(text: &str, series: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

pub async fn node_metric(node: &Node, series: &str) -> Option<f64> {
    metric(&http_get(&node.http, "/metrics").await?.1, series)
}
