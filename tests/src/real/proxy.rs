//! A TCP proxy on loopback that can cut or stall what passes through it.

use std::io;

use fleetcap_transport::Address;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::watch,
    task::JoinSet,
};

pub struct Proxy {
    pub address: Address,
    state: watch::Sender<State>,
    _accepting: JoinSet<()>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Open,
    /// Closes every connection, new ones too.
    Cut,
    /// Passes nothing on, not even a close.
    Blackhole,
    /// Passes requests on, but no replies.
    NoReplies,
}

struct State {
    mode: Mode,
    /// Connections older than this stay dead, as when a middlebox has forgotten them.
    generation: u64,
    targets: Vec<Address>,
}

impl Proxy {
    /// New connections go to each target in turn, as with a load balancer.
    pub async fn start(targets: Vec<Address>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string().parse().unwrap();
        let (state, shared) = watch::channel(State { mode: Mode::Open, generation: 0, targets });
        let mut accepting = JoinSet::new();
        accepting.spawn(async move {
            for turn in 0.. {
                let (client, _) = listener.accept().await.unwrap();
                tokio::spawn(carry(client, turn, shared.clone()));
            }
        });
        Self { address, state, _accepting: accepting }
    }

    pub fn set(&self, mode: Mode) {
        self.state.send_modify(|state| state.mode = mode);
    }

    /// Silences the present connections for good, and lets new ones through.
    pub fn forget_connections(&self) {
        self.state.send_modify(|state| (state.mode, state.generation) = (Mode::Open, state.generation + 1));
    }

    pub fn retarget(&self, targets: Vec<Address>) {
        self.state.send_modify(|state| state.targets = targets);
    }
}

async fn carry(client: TcpStream, turn: usize, mut state: watch::Receiver<State>) -> io::Result<()> {
    let (target, born) = {
        let state = state.borrow();
        (state.targets[turn % state.targets.len()].clone(), state.generation)
    };
    let server = TcpStream::connect(target.as_str()).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    let requests =
        |state: &State| state.generation == born && matches!(state.mode, Mode::Open | Mode::NoReplies);
    let replies = |state: &State| state.generation == born && state.mode == Mode::Open;
    tokio::select! {
        outcome = pump(from_client, to_server, state.clone(), requests) => outcome,
        outcome = pump(from_server, to_client, state.clone(), replies) => outcome,
        _ = state.wait_for(|state| state.mode == Mode::Cut) => Ok(()),
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut state: watch::Receiver<State>,
    passes: impl Fn(&State) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 * 1024];
    loop {
        let read = from.read(&mut buffer).await;
        state.wait_for(&passes).await.map_err(io::Error::other)?;
        match read? {
            0 => return Ok(()),
            bytes => to.write_all(&buffer[..bytes]).await?,
        }
    }
}

/// The way from one node to another.
pub struct PeerLink {
    pub from: usize,
    pub to: usize,
    pub proxy: Proxy,
}

impl PeerLink {
    pub fn touches(&self, node: usize) -> bool {
        self.from == node || self.to == node
    }
}

/// Makes the nodes of a planned cluster reach each other through proxies. Clients still reach them directly.
pub async fn between_peers(cluster: &mut super::Cluster) -> Vec<PeerLink> {
    let mut links = Vec::new();
    for (from, node) in cluster.nodes.iter_mut().enumerate() {
        for (to, (_, address)) in node.peers.iter_mut().enumerate().filter(|(to, _)| *to != from) {
            let proxy = Proxy::start(vec![address.clone()]).await;
            *address = proxy.address.clone();
            links.push(PeerLink { from, to, proxy });
        }
    }
    links
}
