//! A mock vendor that counts concurrent calls for itself, and knows nothing of fleetcap.
//!
//! A call is a connection that sends one line, `MILLISECONDS CALLER`. It lasts that long, or until the caller hangs up.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::timeout,
};

#[derive(Clone)]
pub struct Vendor {
    pub address: SocketAddr,
    pub counts: Arc<Mutex<Counts>>,
}

#[derive(Default)]
pub struct Counts {
    pub peak: u32,
    pub completed: u64,
    by_caller: BTreeMap<String, u32>,
}

impl Counts {
    pub fn in_flight(&self) -> u32 {
        self.by_caller.values().sum()
    }
}

/// Prints its counts once a second, until it is told to stop.
pub async fn run(address: SocketAddr) -> anyhow::Result<()> {
    let vendor = Vendor::start(address).await?;
    let mut stop = std::pin::pin!(crate::signals::stop_requested()?);
    while timeout(Duration::from_secs(1), &mut stop).await.is_err() {
        let counts @ Counts { peak, completed, by_caller } = &*vendor.counts.lock();
        let callers = by_caller.values().filter(|calls| **calls > 0).count();
        println!("in_flight={} callers={callers} peak={peak} completed={completed}", counts.in_flight());
    }
    Ok(())
}

pub async fn call(vendor: SocketAddr, caller: &str, millis: u64) -> io::Result<()> {
    let mut socket = TcpStream::connect(vendor).await?;
    socket.write_all(format!("{millis} {caller}\n").as_bytes()).await?;
    socket.read_to_end(&mut Vec::new()).await.map(drop)
}

impl Vendor {
    pub async fn start(address: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        let vendor = Self { address: listener.local_addr()?, counts: Arc::default() };
        let serving = vendor.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serving.clone().serve(socket));
            }
        });
        Ok(vendor)
    }

    async fn serve(self, socket: TcpStream) -> Option<()> {
        let (mut socket, mut line) = (BufReader::new(socket.take(256)), String::new());
        socket.read_line(&mut line).await.ok()?;
        let (millis, caller) = line.split_once(' ')?;
        let length = Duration::from_millis(millis.parse().ok()?);
        {
            let mut counts = self.counts.lock();
            *counts.by_caller.entry(caller.into()).or_default() += 1;
            counts.peak = counts.peak.max(counts.in_flight());
        }
        let hung_up = timeout(length, socket.read_u8()).await.is_ok();
        let mut counts = self.counts.lock();
        *counts.by_caller.get_mut(caller)? -= 1;
        counts.completed += u64::from(!hung_up);
        Some(())
    }
}
