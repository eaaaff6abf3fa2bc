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
    arrivals::Workload,
    pooling::{MAX_WAIT, QUEUE_LIMIT},
    real::{Process, free_address, wait_for},
};
use redis::{Script, aio::MultiplexedConnection};
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, sleep},
};

pub trait Limiter: Clone + Send + Sync + 'static {
    type Permit: Send;

    /// With the permit, whether it came without waiting on any message.
    fn acquire(&self) -> impl Future<Output = Option<(Self::Permit, bool)>> + Send;

    fn release(&self, permit: Self::Permit) -> impl Future<Output = ()> + Send;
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
/// Only the head of each pod's queue polls.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// One node with no persistence and no replica, which is its fastest set-up.
pub struct RedisServer {
    pub process: Process,
    pub round_trips: Arc<AtomicU64>,
    client: redis::Client,
}

#[derive(Clone)]
pub struct RedisSemaphore {
    connection: MultiplexedConnection,
    cap: u32,
    /// Its places, and the right to poll.
    queue: Option<Arc<(Semaphore, Mutex<()>)>>,
    round_trips: Arc<AtomicU64>,
}

impl RedisServer {
    pub fn start() -> Self {
        let address = free_address();
        let (host, port) = address.as_str().split_once(':').unwrap();
        let mut command = Process::command("redis-server".as_ref());
        command
            .args(["--bind", host, "--port", port, "--save", "", "--appendonly", "no"])
            .stdout(Stdio::null());
        let process = Process::spawn(&mut command).expect("redis-server must be on the PATH");
        Self {
            process,
            round_trips: Arc::default(),
            client: redis::Client::open(format!("redis://{address}")).unwrap(),
        }
    }

    /// Each pod keeps one connection open, and pipelines on it.
    pub async fn pod(&self, workload: &Workload) -> RedisSemaphore {
        let settings = redis::io::tcp::TcpSettings::default().set_nodelay(true);
        let client =
            redis::Client::open(self.client.get_connection_info().clone().set_tcp_settings(settings))
                .unwrap();
        let connection =
            wait_for("Redis", async || client.get_multiplexed_async_connection().await.ok()).await;
        let queue = workload.queued.then(|| Arc::new((Semaphore::new(QUEUE_LIMIT), Mutex::new(()))));
        RedisSemaphore { connection, cap: workload.cap, queue, round_trips: self.round_trips.clone() }
    }
}

impl RedisSemaphore {
    async fn try_acquire(&self) -> Option<(u64, bool)> {
        let holder = self.round_trips.fetch_add(1, Relaxed);
        let mut connection = self.connection.clone();
        let taken: bool =
            ACQUIRE.key("holders").arg(self.cap).arg(holder).invoke_async(&mut connection).await.unwrap();
        taken.then_some((holder, false))
    }
}

impl Limiter for RedisSemaphore {
    type Permit = u64;

    async fn acquire(&self) -> Option<(u64, bool)> {
        let Some((places, head)) = self.queue.as_deref() else { return self.try_acquire().await };
        let (_place, deadline) = (places.try_acquire().ok()?, Instant::now() + MAX_WAIT);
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
        self.round_trips.fetch_add(1, Relaxed);
        redis::cmd("ZREM").arg("holders").arg(holder).exec_async(&mut self.connection.clone()).await.unwrap();
    }
}
