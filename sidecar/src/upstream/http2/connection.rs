//! One HTTP/2 connection, from dialling to closing.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::SetOnce,
    time::sleep,
};

use super::{
    Pool,
    liveness::{Activity, Health, Liveness},
};
use crate::{
    http1::MAX_HEAD_BYTES,
    socket::Socket,
    upstream::{
        dial::{Dialed, Offer},
        directory::Listing,
    },
};

const STREAM_WINDOW_BYTES: u32 = 256 * 1024;
/// Room for very many stalled streams, so that they cannot starve the others on their connection.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
/// h2 counts 32 bytes more for each header.
const MAX_HEADER_LIST_BYTES: u32 = 2 * MAX_HEAD_BYTES as u32;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Connection {
    pub opened: SetOnce<Opened>,
    /// Those under way, and those waiting for it to open.
    pub calls: AtomicUsize,
    /// Uploaded for calls that have no answer yet.
    pub unanswered_bytes: AtomicUsize,
    /// It takes no more calls, and closes after its last.
    retired: AtomicBool,
    /// It takes no calls until it is heard from.
    silent: AtomicBool,
    /// Since the last check.
    called: AtomicBool,
    heard: AtomicBool,
}

pub enum Opened {
    Http2(SendRequest<Bytes>),
    Http1,
    Failed { cause: anyhow::Error, stalled: bool },
}

type Driver = h2::client::Connection<Watched>;

/// A new connection beside a silent one. If that is silent too, the server has stalled, and its calls may yet finish.
struct Comparison {
    fresh: Arc<Connection>,
    opened_at: Option<Instant>,
    ends_at: Instant,
}

/// Notes when the upstream says anything.
struct Watched(Socket, Arc<Connection>);

impl Connection {
    pub fn start(pool: Arc<Pool>, offer: Offer) -> Arc<Self> {
        let connection = Arc::<Self>::default();
        tokio::spawn(connection.clone().run(pool, offer));
        connection
    }

    pub fn has_room(&self, expected_streams: usize) -> bool {
        let most = match self.opened.get() {
            Some(Opened::Http2(sender)) => sender.current_max_send_streams(),
            _ => expected_streams,
        };
        self.calls.load(Relaxed) < most && !self.is_silent()
    }

    pub fn note_call(&self) {
        self.called.store(true, Relaxed);
    }

    pub fn retire(&self) {
        self.retired.store(true, Relaxed);
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }

    pub fn is_silent(&self) -> bool {
        self.silent.load(Relaxed)
    }

    async fn run(self: Arc<Self>, pool: Arc<Pool>, offer: Offer) {
        let began = Instant::now();
        match pool.dialer.dial_and_start(offer, |dialed| self.open(&pool, dialed)).await {
            Ok(Some((sender, driver, listing))) => {
                pool.expected_streams.store(driver.max_concurrent_send_streams(), Relaxed);
                let _ = self.opened.set(Opened::Http2(sender));
                self.drive(driver, listing, &pool, offer).await;
            }
            Ok(None) => _ = self.opened.set(Opened::Http1),
            Err(cause) => {
                _ = self.opened.set(Opened::Failed { cause, stalled: began.elapsed() >= pool.dialer.timeout })
            }
        }
        self.retire();
    }

    /// It is open once the upstream has said how many streams it allows. Until then no call can have been sent.
    async fn open(
        self: &Arc<Self>,
        pool: &Pool,
        dialed: Dialed,
    ) -> anyhow::Result<Option<(SendRequest<Bytes>, Driver, Listing)>> {
        if !dialed.is_http2 {
            pool.http1.adopt(dialed).give_back();
            return Ok(None);
        }
        let mut builder = Builder::new();
        builder
            .initial_max_send_streams(0)
            .enable_push(false)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_header_list_size(MAX_HEADER_LIST_BYTES)
            .max_send_buffer_size(STREAM_WINDOW_BYTES as usize)
            // h2 counts data that was on its way to a cancelled call as an error, over the connection's whole life.
            .max_local_error_reset_streams(None);
        let (sender, mut driver) = builder.handshake(Watched(dialed.socket, self.clone())).await?;
        let settings = poll_fn(|cx| match Pin::new(&mut driver).poll(cx)? {
            Poll::Ready(()) => {
                Poll::Ready(Err(
                    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection").into()
                ))
            }
            Poll::Pending if driver.max_concurrent_send_streams() > 0 => Poll::Ready(anyhow::Ok(())),
            Poll::Pending => Poll::Pending,
        });
        settings.await?;
        Ok(Some((sender, driver, dialed.listing)))
    }

    async fn drive(&self, mut driver: Driver, listing: Listing, pool: &Arc<Pool>, offer: Offer) {
        let (mut liveness, mut comparison) = (Liveness::new(Instant::now()), None);
        loop {
            tokio::select! {
                biased;
                _ = &mut driver => return,
                () = sleep(CHECK_INTERVAL) => {}
            }
            let (now, busy) = (Instant::now(), self.calls.load(Relaxed) > 0);
            let activity = Activity {
                busy,
                called: self.called.swap(false, Relaxed),
                heard: self.heard.swap(false, Relaxed),
                unanswered_bytes: self.unanswered_bytes.load(Relaxed),
            };
            let health = liveness.check(now, activity);
            self.silent.store(matches!(health, Health::Silent | Health::Overdue), Relaxed);
            comparison.take_if(|_| health != Health::Overdue);
            match health {
                Health::Idle => return,
                _ if self.is_retired() && !busy => return,
                // Settings must be acknowledged, as a ping must. But gRPC servers hang up on a client that pings often.
                // It fails only while earlier settings are unacknowledged, and those serve as well.
                Health::Doubtful => _ = driver.set_initial_window_size(STREAM_WINDOW_BYTES),
                Health::Overdue if pool.may_fail_silent_calls => {
                    if comparison
                        .get_or_insert_with(|| Comparison::start(pool, offer, now))
                        .is_conclusive(now)
                    {
                        return;
                    }
                    comparison.take_if(|comparison| now >= comparison.ends_at);
                }
                Health::Good | Health::Silent | Health::Overdue => {}
            }
            if !listing.is_current(now) {
                self.retire();
            }
        }
    }
}

impl Comparison {
    fn start(pool: &Arc<Pool>, offer: Offer, now: Instant) -> Self {
        let fresh = Connection::start(pool.clone(), offer);
        pool.connections.lock().push(fresh.clone());
        Self { fresh, opened_at: None, ends_at: now + pool.dialer.timeout }
    }

    /// Not at once, since a server that has just woken may answer the new connection first.
    fn is_conclusive(&mut self, now: Instant) -> bool {
        let is_open = matches!(self.fresh.opened.get(), Some(Opened::Http2(_) | Opened::Http1));
        is_open && now > *self.opened_at.get_or_insert(now)
    }
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.0).poll_read(cx, buffer);
        self.1.heard.fetch_or(outcome.is_ready(), Relaxed);
        outcome
    }
}

/// A failed write is left for the reading side to find. h2 would stop at once, with the GOAWAY that came before the
/// close unread, and with it the proof that some calls were never begun.
impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes).map(|outcome| outcome.or(Ok(bytes.len())))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx).map(|_| Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
