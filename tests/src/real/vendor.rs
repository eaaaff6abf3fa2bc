//! A mock vendor that counts concurrent calls for itself, and knows nothing of fleetcap.
//!
//! A call is one line, `MILLISECONDS CALLER`. It lasts that long, or until the caller hangs up. A caller can
//! give several names with spaces between them, and is then counted under each. `MILLISECONDS*COST` gives its cost.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use fleetcap_proto::Rate;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::sleep,
};

pub struct Vendor {
    address: SocketAddr,
    counts: Arc<Mutex<Counts>>,
    _serving: JoinSet<()>,
}

#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub in_flight: u32,
    pub peak: u32,
    pub completed: u64,
    /// Calls now, and the most that there have been.
    by_caller: BTreeMap<String, (u32, u32)>,
    /// When each call came, with its cost, if that is wanted.
    arrivals: Option<Vec<(Instant, u32)>>,
}

impl Counts {
    pub fn of(&self, caller: &str) -> u32 {
        self.by_caller.get(caller).map_or(0, |(calls, _)| *calls)
    }

    pub fn arrivals(&self) -> &[(Instant, u32)] {
        self.arrivals.as_deref().unwrap_or_default()
    }

    /// How many calls came when the rate was used up: under a sliding window, and under fixed ones from the first call on.
    pub fn over(&self, rate: Rate) -> [usize; 2] {
        self.over_by(rate, |_| 1)
    }

    /// Likewise, for a rate that counts cost.
    pub fn over_in_cost(&self, rate: Rate) -> [usize; 2] {
        self.over_by(rate, u64::from)
    }

    fn over_by(&self, rate: Rate, weight: fn(u32) -> u64) -> [usize; 2] {
        let all = self.arrivals();
        let window_of = |at: Instant| (at - all[0].0).as_nanos() / rate.window.as_nanos();
        let count = |share_a_window: &dyn Fn(Instant, Instant) -> bool| {
            let sum_up_to = |last: usize| -> u64 {
                let earlier =
                    all[..=last].iter().rev().take_while(|(at, _)| share_a_window(*at, all[last].0));
                earlier.map(|(_, cost)| weight(*cost)).sum()
            };
            (0..all.len()).filter(|last| sum_up_to(*last) > rate.calls.into()).count()
        };
        [
            count(&|first, last| last - first < rate.window),
            count(&|first, last| window_of(first) == window_of(last)),
        ]
    }

    pub fn peak_of(&self, caller: &str) -> u32 {
        self.by_caller.get(caller).map_or(0, |(_, peak)| *peak)
    }
}

impl Vendor {
    pub async fn start() -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let mut vendor =
            Self { address: listener.local_addr()?, counts: Arc::default(), _serving: JoinSet::new() };
        let counts = vendor.counts.clone();
        vendor._serving.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, counts.clone()));
            }
        });
        Ok(vendor)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn counts(&self) -> Counts {
        self.counts.lock().clone()
    }

    /// From now on.
    pub fn keep_arrivals(&self) {
        self.counts.lock().arrivals = Some(Vec::new());
    }

    pub fn reset_peak(&self) {
        let mut counts = self.counts.lock();
        counts.peak = counts.in_flight;
        counts.by_caller.values_mut().for_each(|(calls, peak)| *peak = *calls);
    }
}

async fn serve(socket: TcpStream, counts: Arc<Mutex<Counts>>) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let mut socket = BufReader::new(socket);
    loop {
        let mut line = String::new();
        (&mut socket).take(256).read_line(&mut line).await.ok()?;
        let (millis, caller) = line.trim_end().split_once(' ')?;
        let (millis, cost) = millis.split_once('*').unwrap_or((millis, "1"));
        let (duration, cost) = (Duration::from_millis(millis.parse().ok()?), cost.parse().ok()?);
        {
            let mut counts = counts.lock();
            counts.arrivals.iter_mut().for_each(|arrivals| arrivals.push((Instant::now(), cost)));
            counts.in_flight += 1;
            counts.peak = counts.peak.max(counts.in_flight);
            for name in caller.split(' ') {
                let (calls, peak) = counts.by_caller.entry(name.into()).or_default();
                *calls += 1;
                *peak = (*peak).max(*calls);
            }
        }
        let completed = tokio::select! {
            () = sleep(duration) => true,
            _ = socket.fill_buf() => false,
        };
        {
            let mut counts = counts.lock();
            counts.in_flight -= 1;
            counts.completed += u64::from(completed);
            caller.split(' ').for_each(|name| counts.by_caller.entry(name.into()).or_default().0 -= 1);
        }
        completed.then_some(())?;
        socket.write_all(b"\n").await.ok()?;
    }
}

/// One worker's connection to the vendor.
pub struct Caller {
    vendor: SocketAddr,
    name: String,
    idle: Option<TcpStream>,
}

impl Caller {
    pub fn new(vendor: SocketAddr, name: &str) -> Self {
        Self { vendor, name: name.into(), idle: None }
    }

    /// Cancelling it hangs up.
    pub async fn call(&mut self, duration: Duration) -> io::Result<()> {
        self.call_costing(duration, 1).await
    }

    pub async fn call_costing(&mut self, duration: Duration, cost: u32) -> io::Result<()> {
        let mut socket = match self.idle.take() {
            Some(socket) => socket,
            None => TcpStream::connect(self.vendor).await?,
        };
        socket.write_all(format!("{}*{cost} {}\n", duration.as_millis(), self.name).as_bytes()).await?;
        socket.read_u8().await?;
        self.idle = Some(socket);
        Ok(())
    }
}
