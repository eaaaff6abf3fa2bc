//! A connection, with or without TLS, that one task may read while another writes.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::{client, server};

#[cfg(target_os = "linux")]
const PEER_CLOSED: PollFlags = PollFlags::RDHUP;
#[cfg(not(target_os = "linux"))]
const PEER_CLOSED: PollFlags = PollFlags::HUP;

/// Clones share the connection, which closes with the last of them.
#[derive(Clone)]
pub struct Socket(Arc<Mutex<dyn Transport>>);

/// TCP, under any number of layers of TLS.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {
    fn tcp(&self) -> &TcpStream;
}

impl Socket {
    pub fn new(transport: impl Transport) -> Self {
        Self(Arc::new(Mutex::new(transport)))
    }

    /// Whether the peer has closed its side, even if data that it sent earlier is still unread.
    pub fn is_closed_by_peer(&self) -> bool {
        self.reports(PEER_CLOSED)
    }

    pub fn is_reset(&self) -> bool {
        self.reports(PollFlags::empty())
    }

    /// Has the kernel fail the connection when the peer takes none of the waiting data for this long. Zero is off.
    pub fn set_send_timeout(&self, timeout: Duration) {
        #[cfg(target_os = "linux")]
        let _ = rustix::net::sockopt::set_tcp_user_timeout(self.0.lock().tcp(), timeout.as_millis() as u32);
        #[cfg(not(target_os = "linux"))]
        let _ = timeout;
    }

    /// Makes the close look like a failure to the peer.
    pub fn reset_on_close(&self) {
        let _ = rustix::net::sockopt::set_socket_linger(self.0.lock().tcp(), Some(Duration::ZERO));
    }

    /// `poll` reports errors and resets whatever it is asked for.
    fn reports(&self, events: PollFlags) -> bool {
        poll(&mut [PollFd::new(self.0.lock().tcp(), events)], Some(&Timespec::default())) == Ok(1)
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        // Many servers close TLS without close_notify. HTTP's own framing shows when a message is cut short.
        Pin::new(&mut *self.0.lock()).poll_read(cx, buffer).map(|outcome| match outcome {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            outcome => outcome,
        })
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        match slices {
            // The kernel's plain send is cheaper.
            [only] => self.poll_write(cx, only),
            _ => Pin::new(&mut *self.0.lock()).poll_write_vectored(cx, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(cx)
    }
}

impl Transport for TcpStream {
    fn tcp(&self) -> &TcpStream {
        self
    }
}

impl Transport for Box<dyn Transport> {
    fn tcp(&self) -> &TcpStream {
        (**self).tcp()
    }
}

impl<T: Transport> Transport for client::TlsStream<T> {
    fn tcp(&self) -> &TcpStream {
        self.get_ref().0.tcp()
    }
}

impl Transport for server::TlsStream<TcpStream> {
    fn tcp(&self) -> &TcpStream {
        self.get_ref().0
    }
}
