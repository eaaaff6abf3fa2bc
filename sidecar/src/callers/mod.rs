//! Accepts callers' connections, and bounds how many there are and how slow they may be.

mod body;
mod feeder;
mod http1;
mod http2;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use fleetcap_transport::tls::Acceptor;
use http::request::Parts;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

pub use body::RequestBody;

use crate::{
    http1::{Reader, Spelling},
    replies::Reply,
    socket::Socket,
    throttle::Throttle,
};

const BACKLOG: i32 = 4_096;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// A caller that takes no data for so long loses its connection. Its permit went with the route's timeout.
const SEND_TIMEOUT: Duration = Duration::from_secs(600);
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// A caller's request, in either protocol. It is passed in a box, since each future on its way would hold a copy.
pub struct Request {
    /// Its `uri` is not set, since that type refuses some targets.
    pub head: Parts,
    /// A path and query, or a whole URL from a caller that takes the sidecar for its proxy.
    pub target: Bytes,
    pub spelling: Spelling,
    pub body: RequestBody,
}

/// What a listener does with requests.
pub trait Answer: Send + Sync + 'static {
    /// `local` is the address that the caller connected to. The future is dropped if the caller hangs up.
    fn answer(&self, request: Box<Request>, local: SocketAddr) -> impl Future<Output = Reply> + Send;
}

pub struct Connections {
    room: Arc<Semaphore>,
    head_timeout: Duration,
    stopping: watch::Sender<bool>,
}

/// One caller's connection, before its protocol is known.
struct Connection<A> {
    answerer: Arc<A>,
    local: SocketAddr,
    head_timeout: Duration,
    stopping: watch::Receiver<bool>,
}

pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    fleetcap_transport::listen(address, BACKLOG).with_context(|| format!("cannot listen on {address}"))
}

impl Connections {
    pub fn new(most: usize, head_timeout: Duration) -> Self {
        Self { room: Arc::new(Semaphore::new(most)), head_timeout, stopping: watch::Sender::new(false) }
    }

    /// Serves until it is dropped. Connections that are open by then go on.
    pub async fn accept(
        &self,
        listener: TcpListener,
        tls: Option<Acceptor>,
        answerer: impl Answer,
    ) -> Infallible {
        let (answerer, warning) = (Arc::new(answerer), Throttle::default());
        loop {
            let accepted = listener.accept().await;
            let Ok((local, tcp)) = accepted.and_then(|(tcp, _)| Ok((tcp.local_addr()?, tcp))) else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            let Ok(counted) = self.room.clone().try_acquire_owned() else {
                if warning.allows() {
                    tracing::warn!("too many connections; new ones are closed while that lasts");
                }
                continue;
            };
            let connection = Connection {
                answerer: answerer.clone(),
                local,
                head_timeout: self.head_timeout,
                stopping: self.stopping.subscribe(),
            };
            let tls = tls.clone();
            tokio::spawn(async move {
                connection.serve(tcp, tls).await;
                drop(counted);
            });
        }
    }

    /// Closes each connection once its responses have been sent, and waits for the last.
    pub async fn close(&self) {
        self.stopping.send_replace(true);
        self.stopping.closed().await;
    }
}

impl<A: Answer> Connection<A> {
    async fn serve(self, tcp: TcpStream, tls: Option<Acceptor>) {
        let opened = tokio::select! {
            opened = timeout(self.head_timeout, Box::pin(open(tcp, tls))) => opened,
            () = self.stop_requested() => return,
        };
        match opened {
            Ok(Some(reader)) if reader.buffer.starts_with(HTTP2_PREFACE) => {
                Box::pin(http2::serve(self, reader)).await
            }
            Ok(Some(reader)) => http1::serve(self, reader).await,
            Ok(None) | Err(_) => {}
        }
    }

    async fn stop_requested(&self) {
        let _ = self.stopping.clone().wait_for(|stopping| *stopping).await;
    }
}

/// Reads until the first bytes show which protocol the caller speaks.
async fn open(tcp: TcpStream, tls: Option<Acceptor>) -> Option<Reader> {
    let _ = tcp.set_nodelay(true);
    let socket = match tls {
        Some(tls) => Socket::new(tls.handshake(tcp).await.ok()?),
        None => Socket::new(tcp),
    };
    socket.set_send_timeout(SEND_TIMEOUT);
    let mut reader = Reader::new(socket);
    while reader.buffer.len() < HTTP2_PREFACE.len() && HTTP2_PREFACE.starts_with(&reader.buffer) {
        reader.fill().await.ok()?;
    }
    Some(reader)
}
