//! The demo's three nodes, as child processes on loopback.

use std::{fs::File, io, process::Stdio, sync::LazyLock, time::Duration};

use anyhow::Context;
use fleetcap_proto::v1::{GetStatusRequest, cluster_service_client::ClusterServiceClient};
use fleetcap_transport::{Address, Channel, Credentials};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{
    net::TcpSocket,
    process::{Child, Command},
    time::{sleep, timeout},
};

use crate::connection::connect;

const COUNT: usize = 3;
const ELECTION_TIMEOUT: Duration = Duration::from_secs(30);
const LOG: &str = "log";

/// A node's id is its index plus one.
pub struct Nodes {
    pub grpc: [Address; COUNT],
    pub http: [Address; COUNT],
    running: [Option<Child>; COUNT],
    dir: TempDir,
}

impl Nodes {
    pub fn plan() -> io::Result<Self> {
        let [grpc, http] = [(); 2].map(|()| [(); COUNT].map(|()| free_address()));
        let dir = tempfile::Builder::new().prefix("fleetcap-").tempdir()?;
        Ok(Self { grpc, http, running: Default::default(), dir })
    }

    /// Starts those that are not running, and gives the leader's index.
    pub async fn start(&mut self) -> anyhow::Result<usize> {
        for (index, running) in self.running.iter_mut().enumerate().filter(|(_, running)| running.is_none()) {
            let (mut command, id) = (fleetcap("serve")?, (index + 1).to_string());
            command.args(["--node-id", &id, "--data-dir"]).arg(self.dir.path().join(&id));
            command.args(["--listen", self.grpc[index].as_str(), "--http-listen", self.http[index].as_str()]);
            command.args((1..).zip(&self.grpc).map(|(id, address)| format!("--peer={id}={address}")));
            let log = File::options().create(true).append(true).open(self.dir.path().join(LOG))?;
            *running = Some(command.stdin(Stdio::null()).stderr(log).spawn()?);
        }
        self.leader().await
    }

    pub async fn connect(&self) -> anyhow::Result<Channel> {
        connect(&self.grpc, &Credentials::default()).await
    }

    pub async fn leader(&self) -> anyhow::Result<usize> {
        let elected = async {
            loop {
                if let Ok(index) = self.ask_for_leader().await {
                    return index;
                }
                sleep(Duration::from_millis(50)).await;
            }
        };
        let log = || std::fs::read_to_string(self.dir.path().join(LOG)).unwrap_or_default();
        timeout(ELECTION_TIMEOUT, elected).await.with_context(|| format!("no leader was elected: {}", log()))
    }

    pub async fn kill(&mut self, index: usize) {
        if let Some(mut node) = self.running[index].take() {
            let _ = node.kill().await;
        }
    }

    pub async fn kill_all(&mut self) {
        for index in 0..COUNT {
            self.kill(index).await;
        }
    }

    async fn ask_for_leader(&self) -> anyhow::Result<usize> {
        let status = ClusterServiceClient::new(self.connect().await?).get_status(GetStatusRequest {}).await?;
        Ok(status.get_ref().leader.parse::<usize>()? - 1)
    }
}

/// This program, without the caller's `FLEETCAP_` variables, which could point it at a real cluster.
pub fn fleetcap(subcommand: &str) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    let others = std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"FLEETCAP_"));
    command.arg(subcommand).env_clear().envs(others).kill_on_drop(true);
    Ok(command)
}

/// A loopback address that nothing listens on.
pub fn free_address() -> Address {
    // Nodes must know each other's ports before they start. These lie below the range that outgoing
    // connections draw from, so they stay free in the meantime.
    const PORTS: std::ops::Range<u16> = 10_000..32_000;
    static LAST: LazyLock<Mutex<u16>> = LazyLock::new(|| Mutex::new(fastrand::u16(PORTS)));
    let mut last = LAST.lock();
    let candidates = (*last + 1..PORTS.end).chain(PORTS);
    // It does not listen, or a copy in a child that another thread is starting would keep the port taken.
    let probe = |port: u16| {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(([127, 0, 0, 1], port).into())
    };
    *last = candidates.into_iter().find(|port| probe(*port).is_ok()).unwrap_or(*last);
    format!("127.0.0.1:{last}").parse().expect("that is an address")
}
