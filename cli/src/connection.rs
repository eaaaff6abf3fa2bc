//! Finds a node to talk to.

use std::{error::Error, time::Duration};

use anyhow::{anyhow, bail};
use fleetcap_proto::Address;
use fleetcap_sdk::{Client, ClientBuilder};
use tokio::{task::JoinSet, time::timeout};
use tonic::{Status, transport::Channel};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::output::Format;

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// Longer than a node waits for an election, so that its own explanation arrives first.
const CALL_PATIENCE: Duration = Duration::from_secs(10);

/// The flags that every client command takes.
#[derive(clap::Args)]
pub struct ClientArgs {
    #[command(flatten)]
    pub server: ServerArgs,
    /// json gives what grpcurl prints
    #[arg(long, global = true, value_name = "FORMAT", default_value = "table")]
    pub output: Format,
}

/// How to reach the control plane.
#[derive(Clone, clap::Args)]
pub struct ServerArgs {
    /// Any node, or several with commas between them
    #[arg(long, global = true, env = "FLEETCAP_SERVER", value_name = "HOST:PORT", value_delimiter = ',')]
    #[arg(default_value = "127.0.0.1:7400")]
    server: Vec<Address>,
}

impl ServerArgs {
    pub fn at(server: Vec<Address>) -> Self {
        Self { server }
    }

    pub async fn connect(&self) -> anyhow::Result<Channel> {
        connect(&self.server).await
    }

    pub fn sdk(&self, pod: Option<String>) -> ClientBuilder {
        let builder =
            Client::builder().servers(self.server.iter().map(Address::as_str).collect::<Vec<_>>().join(","));
        pod.into_iter().fold(builder, ClientBuilder::name)
    }
}

/// The first node to say that it is ready or, if none does, any that answers.
pub async fn connect(servers: &[Address]) -> anyhow::Result<Channel> {
    let mut attempts = JoinSet::new();
    for server in servers {
        let server = server.clone();
        attempts.spawn(async move {
            let outcome = timeout(CONNECT_PATIENCE, probe(&server)).await;
            outcome
                .unwrap_or_else(|_| bail!("no answer"))
                .map_err(|error| format!("{server} ({})", error.root_cause()))
        });
    }
    let (mut unready, mut failures) = (None, Vec::new());
    while let Some(attempt) = attempts.join_next().await {
        match attempt? {
            Ok((channel, true)) => return Ok(channel),
            Ok((channel, false)) => unready = Some(channel),
            Err(failure) => failures.push(failure),
        }
    }
    unready.ok_or_else(|| {
        anyhow!("cannot reach {}; start `fleetcap serve`, or pass --server", failures.join(" or "))
    })
}

async fn probe(server: &Address) -> anyhow::Result<(Channel, bool)> {
    // Keepalives are how a watch notices that its node has frozen.
    let endpoint =
        server.endpoint().http2_keep_alive_interval(CONNECT_PATIENCE).keep_alive_timeout(CONNECT_PATIENCE);
    let channel = endpoint.timeout(CALL_PATIENCE).connect().await?;
    let health =
        HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.map_err(explain)?;
    Ok((channel, health.get_ref().status() == ServingStatus::Serving))
}

/// A node's message already names the field and the remedy.
pub fn explain(status: Status) -> anyhow::Error {
    match std::iter::successors(status.source(), |cause| (*cause).source()).last() {
        Some(cause) => anyhow!("the connection failed: {cause}"),
        None => anyhow!("{}", status.message()),
    }
}
