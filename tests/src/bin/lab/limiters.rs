//! The two real limiters, as one pod uses each.

use std::{
    future::poll_fn,
    pin::pin,
    process::Stdio,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use fleetcap_sdk::Bulkhead;
use fleetcap_tests::{
    real::{Process, free_address, wait_for},
    sim::Wait,
};
use fleetcap_transport::Address;
use redis::{IntoConnectionInfo, Script, aio::MultiplexedConnection};
use tokio::{
    net::TcpStream,
    sync::{Mutex, Semaphore},
    time::{Instant, sleep},
};

pub trait Limiter: Clone + Send + Sync + 'static {
    type Permit: Send;

    /// With the permit, whether it came without waiting on any message.
    fn acquire(&self) -> impl Future<Output = Option<(Self::Permit, bool)>> + Send;

    fn release(&self, permit: Self::Permit) -> impl Future<Output = ()> + Send;

    /// What the vendor is told that the call costs.
    fn cost(&self) -> u32 {
        1
    }
}

/// A limiter that has been told this cost.
#[derive(Clone)]
pub struct Costing<L>(pub L, pub u32);

impl<L: Limiter> Limiter for Costing<L> {
    type Permit = L::Permit;

    async fn acquire(&self) -> Option<(Self::Permit, bool)> {
        self.0.acquire().await
    }

    async fn release(&self, permit: Self::Permit) {
        self.0.release(permit).await;
    }

    fn cost(&self) -> u32 {
        self.1
    }
}

impl Limiter for Bulkhead {
    type Permit = fleetcap_sdk::Permit;

    async fn acquire(&self) -> Option<(Self::Permit, bool)> {
        let mut acquiring = pin!(Bulkhead::acquire(self));
        match poll_fn(|context| Poll::Ready(acquiring.as_mut().poll(context))).await {
            Poll::Ready(outcome) => Some((outcome.ok()?, true)),
            Poll::Pending => Some((acquiring.await.ok()?, false)),
        }
    }

    async fn release(&self, _: Self::Permit) {}
}

/// One round trip. Holders are scored by when they expire on Redis's own clock, so a dead pod leaks nothing.
static ACQUIRE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local now = tonumber(redis.call('TIME')[1])
        redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
        if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
        return redis.call('ZADD', KEYS[1], now + 60, ARGV[2])",
    )
});
/// A sliding window: a log of the calls begun, in microseconds by Redis's own clock.
static SPEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time = redis.call('TIME')
        local now = time[1] * 1000000 + time[2]
        redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[3])
        if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
        return redis.call('ZADD', KEYS[1], now, ARGV[2])",
    )
});
/// The same with costs. Each entry's name ends with its own, and a second key has their sum.
static SPEND_COST: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time = redis.call('TIME')
        local now = time[1] * 1000000 + time[2]
        for _, old in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[3])) do
            redis.call('DECRBY', KEYS[2], string.match(old, '%d+$'))
        end
        redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[3])
        if (redis.call('GET', KEYS[2]) or 0) + ARGV[4] > tonumber(ARGV[1]) then return 0 end
        redis.call('INCRBY', KEYS[2], ARGV[4])
        return redis.call('ZADD', KEYS[1], now, ARGV[2] .. ':' .. ARGV[4])",
    )
});
/// Only the head of each pod's queue polls.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// One node with no persistence and no replica, which is its fastest set-up.
pub struct RedisServer {
    pub process: Process,
    pub address: Address,
    round_trips: Arc<AtomicU64>,
}

#[derive(Clone)]
pub struct RedisSemaphore {
    connection: MultiplexedConnection,
    cap: u32,
    /// With one, a permit comes back so long after it was taken, and is not released.
    window: Option<Duration>,
    cost: Option<u32>,
    queue: Option<Arc<Queue>>,
    round_trips: Arc<AtomicU64>,
}

struct Queue {
    places: Semaphore,
    /// The right to poll.
    head: Mutex<()>,
    max_wait: Duration,
}

impl RedisServer {
    pub async fn start() -> Self {
        let address = free_address();
        let (host, port) = address.as_str().split_once(':').unwrap();
        let mut command = Process::command("redis-server".as_ref());
        command
            .args(["--bind", host, "--port", port, "--save", "", "--appendonly", "no"])
            .stdout(Stdio::null());
        let process = Process::spawn(&mut command).expect("redis-server must be on the PATH");
        wait_for("Redis", async || TcpStream::connect(address.as_str()).await.ok()).await;
        Self { process, address, round_trips: Arc::default() }
    }

    pub fn round_trips(&self) -> u64 {
        self.round_trips.load(Relaxed)
    }

    /// Each pod keeps one connection open, and pipelines on it. `address` is the server's, or a relay's.
    pub async fn pod(&self, address: &Address, cap: u32, wait: Wait) -> RedisSemaphore {
        let settings = redis::io::tcp::TcpSettings::default().set_nodelay(true);
        let server = format!("redis://{address}").into_connection_info().unwrap().set_tcp_settings(settings);
        let connection =
            redis::Client::open(server).unwrap().get_multiplexed_async_connection().await.unwrap();
        let queue = match wait {
            Wait::Queue { limit, max_wait } => {
                Some(Queue { places: Semaphore::new(limit), head: Mutex::new(()), max_wait })
            }
            Wait::Try | Wait::Borrow => None,
        };
        RedisSemaphore {
            connection,
            cap,
            window: None,
            cost: None,
            queue: queue.map(Arc::new),
            round_trips: self.round_trips.clone(),
        }
    }
}

impl RedisSemaphore {
    pub fn with_window(self, window: Duration) -> Self {
        Self { window: Some(window), ..self }
    }

    /// It must have a window.
    pub fn with_cost(self, cost: u32) -> Self {
        Self { cost: Some(cost), ..self }
    }

    async fn try_acquire(&self) -> Option<(u64, bool)> {
        let holder = self.round_trips.fetch_add(1, Relaxed);
        let mut connection = self.connection.clone();
        let script = match (self.cost, self.window) {
            (Some(_), _) => &SPEND_COST,
            (None, Some(_)) => &SPEND,
            (None, None) => &ACQUIRE,
        };
        let mut script = script.key("holders");
        script.key(self.cost.map(|_| "sum"));
        script
            .arg(self.cap)
            .arg(holder)
            .arg(self.window.map(|window| window.as_micros() as u64))
            .arg(self.cost);
        let taken: bool = script.invoke_async(&mut connection).await.unwrap();
        taken.then_some((holder, false))
    }
}

impl Limiter for RedisSemaphore {
    type Permit = u64;

    async fn acquire(&self) -> Option<(u64, bool)> {
        let Some(Queue { places, head, max_wait }) = self.queue.as_deref() else {
            return self.try_acquire().await;
        };
        let deadline = Instant::now() + *max_wait;
        // With nobody ahead of it, a call need not wait for another's round trip.
        if head.try_lock().is_ok()
            && let Some(permit) = self.try_acquire().await
        {
            return Some(permit);
        }
        let _place = places.try_acquire().ok()?;
        let _head = head.lock().await;
        while Instant::now() < deadline {
            if let Some(permit) = self.try_acquire().await {
                return Some(permit);
            }
            sleep(POLL_INTERVAL).await;
        }
        None
    }

    async fn release(&self, holder: u64) {
        if self.window.is_some() {
            return;
        }
        self.round_trips.fetch_add(1, Relaxed);
        redis::cmd("ZREM").arg("holders").arg(holder).exec_async(&mut self.connection.clone()).await.unwrap();
    }
}
