//! A listening socket that leaves descriptors for the disk and for peers, however many clients come.

use std::{io, net::SocketAddr, os::fd::AsRawFd};

use fleetcap_proto::Address;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::TcpIncoming;

/// A whole fleet dials at once after an election.
const BACKLOG: u32 = 4_096;
const RESERVED_DESCRIPTORS: u64 = 64;

pub struct Listener(TcpListener);

impl Listener {
    pub async fn bind(address: &Address, allow_unauthenticated: bool) -> io::Result<Self> {
        let found = lookup_host(address.as_str()).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
        if !found.ip().is_loopback() && !allow_unauthenticated {
            let remedy =
                "whoever can connect could change any limit; pass --allow-unauthenticated to accept that";
            return Err(io::Error::other(remedy));
        }
        let socket = if found.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(found)?;
        socket.listen(BACKLOG).map(Self)
    }

    pub fn into_incoming(self) -> impl Stream<Item = io::Result<TcpStream>> {
        // The server's own setting is ignored for a listener made elsewhere, and Nagle would add 40 ms to a borrow.
        let incoming = TcpIncoming::from(self.0).with_nodelay(Some(true));
        incoming.filter(|accepted| accepted.as_ref().map_or(true, is_affordable))
    }
}

/// Descriptors are handed out lowest first, so a high one means that few are left.
fn is_affordable(socket: &TcpStream) -> bool {
    getrlimit(Resource::Nofile)
        .current
        .is_none_or(|limit| socket.as_raw_fd() as u64 + RESERVED_DESCRIPTORS < limit)
}

impl axum::serve::Listener for Listener {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            let accepted = axum::serve::Listener::accept(&mut self.0).await;
            if is_affordable(&accepted.0) {
                return accepted;
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
