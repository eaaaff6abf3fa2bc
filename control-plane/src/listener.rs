//! Accepts connections, and leaves descriptors for the disk and for peers, however many clients come.

use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    os::fd::AsRawFd,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::{extract::connect_info, serve::IncomingStream};
use fleetcap_transport::{
    Address, listen,
    tls::{Acceptor, Socket},
};
use rustix::process::{Resource, getrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, lookup_host},
    sync::mpsc,
    time::{Instant, Sleep, sleep_until, timeout_at},
};
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};

use crate::{auth::Visitor, plain_text};

/// A whole fleet dials at once after an election.
const BACKLOG: i32 = 4_096;
const RESERVED_DESCRIPTORS: u64 = 64;
/// For the handshake and, with authentication, for a request that shows whose connection it is.
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Listener {
    pub address: SocketAddr,
    connections: mpsc::Receiver<Connection>,
}

pub struct Connection {
    socket: Box<dyn Socket>,
    visitor: Visitor,
    /// A connection that no caller has claimed counts against nobody, so it is closed.
    claim_by: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    Authenticated,
    AnyoneOnLoopback,
    Anyone,
}

impl Listener {
    pub async fn bind(address: &Address, tls: Option<Acceptor>, admission: Admission) -> io::Result<Self> {
        let found = lookup_host(address.as_str()).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
        if !found.ip().is_loopback() && admission == Admission::AnyoneOnLoopback {
            let remedy = "whoever can connect could change any limit; pass --auth-file, or --allow-unauthenticated to accept that";
            return Err(io::Error::other(remedy));
        }
        if !found.ip().is_loopback() && admission == Admission::Authenticated && tls.is_none() {
            tracing::warn!(%address, "tokens cross the network in the clear; pass --tls-cert unless something else encrypts it");
        }
        let (mut listener, (ready, connections)) = (listen(found, BACKLOG)?, mpsc::channel(64));
        let address = listener.local_addr()?;
        tokio::spawn(async move {
            loop {
                let (socket, _) = tokio::select! {
                    accepted = axum::serve::Listener::accept(&mut listener) => accepted,
                    () = ready.closed() => return,
                };
                if is_affordable(&socket) {
                    tokio::spawn(greet(socket, tls.clone(), admission, ready.clone()));
                }
            }
        });
        Ok(Self { address, connections })
    }

    pub fn into_incoming(self) -> impl Stream<Item = io::Result<Connection>> {
        ReceiverStream::new(self.connections).map(Ok)
    }
}

async fn greet(
    socket: TcpStream,
    tls: Option<Acceptor>,
    admission: Admission,
    ready: mpsc::Sender<Connection>,
) -> Option<()> {
    // Nagle would add 40 ms to a borrow.
    socket.set_nodelay(true).ok()?;
    let deadline = Instant::now() + STRANGER_TIMEOUT;
    let (socket, names) = match tls {
        Some(tls) => {
            let socket = timeout_at(deadline, Box::pin(plain_text::turn_away(socket))).await.ok()??;
            let handshake = timeout_at(deadline, Box::pin(tls.accept(socket))).await.ok()?;
            handshake.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok()?
        }
        None => (Box::new(socket) as _, Vec::new()),
    };
    let visitor = Visitor { certificate_names: names.into(), ..Default::default() };
    let claim_by = (admission == Admission::Authenticated).then(|| Box::pin(sleep_until(deadline)));
    ready.send(Connection { socket, visitor, claim_by }).await.ok()
}

/// Descriptors are handed out lowest first, so a high one means that few are left.
fn is_affordable(socket: &TcpStream) -> bool {
    getrlimit(Resource::Nofile)
        .current
        .is_none_or(|limit| socket.as_raw_fd() as u64 + RESERVED_DESCRIPTORS < limit)
}

impl Connection {
    fn socket(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn Socket>> {
        if self.visitor.quota.get().is_some() {
            self.claim_by = None;
        }
        match self.claim_by.as_mut().map(|deadline| deadline.as_mut().poll(context)) {
            Some(Poll::Ready(())) => Err(io::ErrorKind::TimedOut.into()),
            _ => Ok(Pin::new(&mut *self.socket)),
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().socket(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().socket(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().socket(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().socket(context)?.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().socket(context)?.poll_shutdown(context)
    }
}

impl tonic::transport::server::Connected for Connection {
    type ConnectInfo = Visitor;

    fn connect_info(&self) -> Visitor {
        self.visitor.clone()
    }
}

impl connect_info::Connected<IncomingStream<'_, Listener>> for Visitor {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        stream.io().visitor.clone()
    }
}

impl axum::serve::Listener for Listener {
    type Io = Connection;
    type Addr = ();

    async fn accept(&mut self) -> (Connection, ()) {
        match self.connections.recv().await {
            Some(connection) => (connection, ()),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
