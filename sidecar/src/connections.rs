//! Accepts connections, and bounds how many there are and how slow they may be.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use fleetcap_proto::tls::Acceptor;
use http::Request;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{conn::auto::Builder, graceful::GracefulShutdown},
};
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::sleep,
};

use crate::route::Reply;

const BACKLOG: u32 = 4_096;
/// Bounds a request's head, and how much of a body is held at a time.
const BUFFER_BYTES: usize = 64 * 1024;
const MAX_STREAMS_PER_CONNECTION: u32 = 1_000;
const STREAM_WINDOW_BYTES: u32 = 64 * 1024;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// A caller that takes no data for so long loses its connection. Its permit went with the route's timeout.
#[cfg(target_os = "linux")]
const UNREAD_PATIENCE_MS: u32 = 600_000;

/// A connection's place among the most that there may be.
pub type Seat = Arc<OwnedSemaphorePermit>;

pub struct Connections {
    builder: Arc<Builder<TokioExecutor>>,
    seats: Arc<Semaphore>,
    head_timeout: Duration,
    pub graceful: GracefulShutdown,
}

pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

impl Connections {
    pub fn new(most: usize, head_timeout: Duration) -> Self {
        let mut builder = Builder::new(TokioExecutor::new());
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(head_timeout)
            .max_buf_size(BUFFER_BYTES)
            .auto_date_header(false);
        let mut http2 = builder.http2();
        // A caller that stops halfway through a head can answer no ping either.
        http2
            .timer(TokioTimer::new())
            .keep_alive_interval(head_timeout)
            .keep_alive_timeout(head_timeout)
            .auto_date_header(false);
        http2
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .max_header_list_size(BUFFER_BYTES as u32)
            .max_send_buf_size(BUFFER_BYTES);
        // Queued calls' bodies are not read, and must not use up the window of those that have permits.
        http2
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS_PER_CONNECTION);
        Self {
            builder: Arc::new(builder),
            seats: Arc::new(Semaphore::new(most)),
            head_timeout,
            graceful: GracefulShutdown::new(),
        }
    }

    /// Serves until it is dropped. Connections that are open by then go on.
    pub async fn accept<F: Future<Output = Reply> + Send + 'static>(
        &self,
        listener: TcpListener,
        tls: Option<Acceptor>,
        answer: impl Fn(Request<Incoming>, Seat) -> F + Clone + Send + Sync + 'static,
    ) -> Infallible {
        let mut said_full = false;
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            let Ok(seat) = self.seats.clone().try_acquire_owned().map(Arc::new) else {
                if !std::mem::replace(&mut said_full, true) {
                    tracing::warn!("too many connections; new ones are closed while that lasts");
                }
                continue;
            };
            let _ = socket.set_nodelay(true);
            #[cfg(target_os = "linux")]
            let _ = rustix::net::sockopt::set_tcp_user_timeout(&socket, UNREAD_PATIENCE_MS);

            let (answer, spoken) = (answer.clone(), Arc::new(AtomicBool::new(false)));
            let has_spoken = spoken.clone();
            let service = service_fn(move |request| {
                spoken.store(true, Relaxed);
                let reply = answer(request, seat.clone());
                // Boxed, so that a connection that is streaming does not keep room for it.
                Box::pin(async { Ok::<_, Infallible>(reply.await) })
            });
            let (builder, watcher, tls, head_timeout) =
                (self.builder.clone(), self.graceful.watcher(), tls.clone(), self.head_timeout);
            // Made outside the task, where the compiler cannot tell that the connection may be sent.
            let serve = move |socket| -> Pin<Box<dyn Future<Output = _> + Send>> {
                Box::pin(watcher.watch(
                    builder.serve_connection_with_upgrades(TokioIo::new(socket), service).into_owned(),
                ))
            };
            tokio::spawn(async move {
                let mut connection = serve(match tls {
                    Some(tls) => match tokio::time::timeout(head_timeout, Box::pin(tls.accept(socket))).await
                    {
                        Ok(Ok((socket, _))) => socket,
                        _ => return,
                    },
                    None => Box::new(socket),
                });
                // hyper's own timeout starts only once it has seen which protocol this is.
                if tokio::time::timeout(head_timeout, &mut connection).await.is_err()
                    && has_spoken.load(Relaxed)
                {
                    let _ = connection.await;
                }
            });
        }
    }
}
