//! Real nodes and pods on loopback, as child processes that end when they are dropped.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::Context;
use fleetcap::{connect, free_address};
use fleetcap_proto::v1::{GetStatusRequest, cluster_service_client::ClusterServiceClient};
use fleetcap_transport::{Address, Channel, Credentials};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::{sleep, timeout},
};

use super::pod;

const ELECTION_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Process(Child);

impl Process {
    /// Runs `program` without the caller's `FLEETCAP_` variables, which could point it at a real cluster.
    pub fn command(program: &Path) -> Command {
        let mut command = Command::new(program);
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FLEETCAP_"))
        {
            command.env_remove(name);
        }
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        command.spawn().map(Self)
    }

    /// `None` once it has been waited for.
    pub fn id(&self) -> Option<u32> {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.id().and_then(|id| Pid::from_raw(id as i32)) {
            // It fails only if the process has already ended.
            let _ = kill_process(pid, signal);
        }
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.0.wait().await
    }

    pub async fn kill(&mut self) {
        let _ = self.0.kill().await;
    }
}

pub struct Cluster {
    /// Before the directory, so that they are dropped first.
    pub nodes: Vec<Node>,
    /// What it is asked with.
    pub credentials: Credentials,
    dir: TempDir,
}

pub struct Node {
    pub id: String,
    pub grpc: Address,
    pub http: Address,
    pub data_dir: PathBuf,
    pub log_file: PathBuf,
    /// By node id.
    pub peers: Vec<(String, Address)>,
    pub flags: Vec<String>,
    pub process: Option<Process>,
    pub program: PathBuf,
}

impl Cluster {
    /// Starts nothing yet.
    pub fn plan(program: &Path, size: usize) -> io::Result<Self> {
        let dir = tempfile::Builder::new().prefix("fleetcap-").tempdir()?;
        let peers: Vec<_> = (1..=size).map(|id| (id.to_string(), free_address())).collect();
        let mut cluster = Self { nodes: Vec::new(), credentials: Credentials::default(), dir };
        for (id, grpc) in peers.clone() {
            cluster.plan_node(program, id, grpc).peers = if size > 1 { peers.clone() } else { Vec::new() };
        }
        Ok(cluster)
    }

    pub fn plan_node(&mut self, program: &Path, id: String, grpc: Address) -> &mut Node {
        let (data_dir, log_file) = (self.dir.path().join(&id), self.dir.path().join(format!("{id}.log")));
        let (peers, flags, process) = Default::default();
        self.nodes.push_mut(Node {
            id,
            grpc,
            http: free_address(),
            data_dir,
            log_file,
            peers,
            flags,
            process,
            program: program.into(),
        })
    }

    pub async fn connect(&self) -> anyhow::Result<Channel> {
        connect(&self.addresses(), &self.credentials).await
    }

    /// Starts whichever nodes are not running, and waits for a leader.
    pub async fn start(&mut self) -> anyhow::Result<usize> {
        self.nodes.iter_mut().filter(|node| node.process.is_none()).try_for_each(Node::start)?;
        self.leader().await
    }

    pub async fn kill(&mut self) {
        self.nodes
            .iter()
            .filter_map(|node| node.process.as_ref())
            .for_each(|process| process.signal(Signal::KILL));
        for node in &mut self.nodes {
            node.kill().await;
        }
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.nodes.iter().map(|node| node.grpc.clone()).collect()
    }

    pub fn servers(&self) -> String {
        self.nodes.iter().map(|node| node.grpc.as_str()).collect::<Vec<_>>().join(",")
    }

    /// Waits for a leader, and gives its place in `nodes`.
    pub async fn leader(&self) -> anyhow::Result<usize> {
        let ask = async || {
            let mut service = ClusterServiceClient::new(self.connect().await.ok()?);
            let leader = service.get_status(GetStatusRequest {}).await.ok()?.into_inner().leader;
            self.nodes.iter().position(|node| node.id == leader)
        };
        let keep_asking = async {
            loop {
                match ask().await {
                    Some(leader) => return leader,
                    None => sleep(Duration::from_millis(50)).await,
                }
            }
        };
        let logs = || self.nodes.iter().map(Node::log).collect::<String>();
        timeout(ELECTION_TIMEOUT, keep_asking)
            .await
            .with_context(|| format!("no leader was elected: {}", logs()))
    }
}

impl Node {
    pub fn command(&self) -> Command {
        let mut command = Process::command(&self.program);
        command.args(["serve", "--node-id", &self.id, "--listen", self.grpc.as_str()]);
        command.args(["--http-listen", self.http.as_str(), "--data-dir"]).arg(&self.data_dir);
        command
            .args(self.peers.iter().map(|(id, address)| format!("--peer={id}={address}")))
            .args(&self.flags);
        command
    }

    pub fn start(&mut self) -> io::Result<()> {
        let log = File::options().create(true).append(true).open(&self.log_file)?;
        self.process = Some(Process::spawn(self.command().stderr(log))?);
        Ok(())
    }

    /// As `kill -9` does.
    pub async fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().await;
        }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log_file).unwrap_or_default()
    }
}

pub struct Pod {
    pub name: String,
    pub process: Process,
    commands: Option<ChildStdin>,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Pod {
    /// `subcommand` is [`pod::SUBCOMMAND`], or the first release's name for it.
    pub fn start(program: &Path, subcommand: &str, args: pod::Args) -> anyhow::Result<Self> {
        let pod::Args { name, server, limit, vendor, workers, call_ms, max_cost } = args;
        let mut command = Process::command(program);
        command.args([subcommand, "--name", &name, "--server", &server, "--limit", &limit]);
        command.args([
            format!("--vendor={vendor}"),
            format!("--workers={workers}"),
            format!("--call-ms={call_ms}"),
        ]);
        command.args(max_cost.map(|cost| format!("--max-cost={cost}")));
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let answers = BufReader::new(process.0.stdout.take().context("the pod has no output")?).lines();
        Ok(Self { name, commands: process.0.stdin.take(), answers, process })
    }

    /// How many calls have had each outcome: `ok`, or why not.
    pub async fn outcomes(&mut self) -> anyhow::Result<BTreeMap<String, u64>> {
        self.tell("").await
    }

    pub async fn set_workers(&mut self, workers: usize) -> anyhow::Result<()> {
        self.tell(&workers.to_string()).await.map(drop)
    }

    /// Starts a clean shutdown.
    pub fn dismiss(&mut self) {
        self.commands = None;
    }

    async fn tell(&mut self, line: &str) -> anyhow::Result<BTreeMap<String, u64>> {
        self.commands
            .as_mut()
            .context("the pod was dismissed")?
            .write_all(format!("{line}\n").as_bytes())
            .await?;
        Ok(serde_json::from_str(&self.answers.next_line().await?.context("the pod has exited")?)?)
    }
}
