//! Finds a node to talk to.

use std::{error::Error, io, path::PathBuf, time::Duration};

use anyhow::anyhow;
use fleetcap_sdk::{Client, ClientBuilder};
use fleetcap_transport::{
    Address, Channel, CredentialSources, Credentials, causes, describe, tls_faults::is_mismatch,
};
use tokio::{task::JoinSet, time::timeout};
use tonic::Status;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::output::Format;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than a node waits for anything, so that its own explanation arrives first.
const CALL_TIMEOUT: Duration = Duration::from_secs(70);

/// The flags that every client command takes.
#[derive(Clone, clap::Args)]
pub struct ClientArgs {
    #[command(flatten)]
    pub server: ServerArgs,
    /// json gives what grpcurl prints
    #[arg(long, global = true, value_name = "FORMAT", default_value = "table")]
    pub output: Format,
}

/// How to reach the control plane.
#[derive(Clone, Default, clap::Args)]
pub struct ServerArgs {
    /// Any node, or several with commas between them
    #[arg(long, global = true, env = "FLEETCAP_SERVER", value_name = "HOST:PORT", value_delimiter = ',')]
    #[arg(default_value = "127.0.0.1:7400")]
    server: Vec<Address>,
    /// A file with a bearer token. Or put the token itself in FLEETCAP_TOKEN
    #[arg(long, global = true, env = "FLEETCAP_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust these roots
    #[arg(long, global = true, env = "FLEETCAP_TLS_CA", value_name = "PEM")]
    tls_ca: Option<PathBuf>,
    /// A client certificate
    #[arg(long, global = true, env = "FLEETCAP_TLS_CERT", value_name = "PEM", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, global = true, env = "FLEETCAP_TLS_KEY", value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The name to expect in the nodes' certificates, as through a port-forward [default: the host in --server]
    #[arg(long, global = true, env = "FLEETCAP_TLS_SERVER_NAME", value_name = "NAME")]
    tls_server_name: Option<String>,
    /// For the demo, which must not show a real cluster's credentials.
    #[arg(skip)]
    ignores_environment: bool,
}

impl ServerArgs {
    pub fn at(server: Vec<Address>) -> Self {
        Self { server, ignores_environment: true, ..Self::default() }
    }

    pub async fn connect(&self) -> anyhow::Result<Channel> {
        let Self { token_file, tls_ca, tls_cert, tls_key, tls_server_name, .. } = self.clone();
        let sources =
            CredentialSources { token: None, token_file, tls_ca, tls_cert, tls_key, tls_server_name };
        let sources = if self.ignores_environment { sources } else { sources.or_from_env() };
        connect(&self.server, &sources.load().map_err(anyhow::Error::msg)?).await
    }

    /// With commas between them.
    pub fn list(&self) -> String {
        self.server.iter().map(Address::as_str).collect::<Vec<_>>().join(",")
    }

    pub fn sdk(&self, pod: Option<String>) -> ClientBuilder {
        let builder = Client::builder().servers(self.list());
        let builder = self.token_file.iter().fold(builder, ClientBuilder::token_file);
        let builder = self.tls_ca.iter().fold(builder, ClientBuilder::tls_ca);
        let builder = self.tls_server_name.iter().fold(builder, ClientBuilder::tls_server_name);
        let builder = self
            .tls_cert
            .iter()
            .zip(&self.tls_key)
            .fold(builder, |builder, (cert, key)| builder.tls_identity(cert, key));
        pod.into_iter().fold(builder, ClientBuilder::name)
    }
}

/// The first node to say that it is ready or, if none does, any that answers.
pub async fn connect(servers: &[Address], credentials: &Credentials) -> anyhow::Result<Channel> {
    let mut attempts = JoinSet::new();
    for server in servers {
        let (server, credentials) = (server.clone(), credentials.clone());
        attempts.spawn(async move {
            let outcome = timeout(CONNECT_TIMEOUT, probe(&server, &credentials)).await;
            outcome
                .unwrap_or_else(|_| Err(Status::unavailable("no answer")))
                .map_err(|status| (server, status))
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
        let remedy = remedy(servers, failures.iter().map(|(_, status)| status), credentials);
        let failures: Vec<_> =
            failures.iter().map(|(server, status)| format!("{server} ({})", describe(status))).collect();
        anyhow!("cannot reach {}{remedy}", failures.join(" or "))
    })
}

fn remedy<'a>(
    servers: &[Address],
    mut failures: impl Iterator<Item = &'a Status> + Clone,
    credentials: &Credentials,
) -> &'static str {
    let is_refused = |status: &Status| {
        causes(status).any(|it| {
            it.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::ConnectionRefused)
        })
    };
    match (failures.clone().all(is_refused), servers.iter().all(|server| server.loopback().is_some())) {
        // The cause has its own remedy.
        _ if failures.any(|status| is_mismatch(status)) => "",
        (true, true) => "; start `fleetcap serve`, or pass --server",
        (true, false) => {
            "; check --server. A load balancer has no node to offer while none is ready, so try a node's own address"
        }
        (false, _) if credentials.uses_tls() => "; check --server",
        (false, _) => "; check --server, and pass --tls-ca if it uses TLS",
    }
}

async fn probe(server: &Address, credentials: &Credentials) -> Result<(Channel, bool), Status> {
    // Keepalives are how a watch notices that its node has frozen.
    let endpoint =
        server.endpoint().http2_keep_alive_interval(CONNECT_TIMEOUT).keep_alive_timeout(CONNECT_TIMEOUT);
    let channel = credentials.channel(endpoint.timeout(CALL_TIMEOUT), server);
    let health = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await?;
    Ok((channel, health.get_ref().status() == ServingStatus::Serving))
}

/// A node's message already names the field and the remedy.
pub fn explain(status: Status) -> anyhow::Error {
    match status.source() {
        Some(_) => anyhow!("the connection failed: {}", describe(&status)),
        None => anyhow!("{}", status.message()),
    }
}
