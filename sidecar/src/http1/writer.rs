//! Writes messages to a connection, in as few writes as the body's pace allows.

use std::{fmt::Write, future::poll_fn, io, pin::Pin, task::Poll};

use bytes::{Buf, Bytes, BytesMut};
use http::{
    HeaderMap, HeaderName,
    header::{CONTENT_LENGTH, TRAILER, TRANSFER_ENCODING},
};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::Spelling;
use crate::socket::Socket;

/// Up to this much is copied together for one write. More is sent from where it lies.
const GATHER_BYTES: usize = 8 * 1024;

pub struct Writer<S = Socket> {
    pub socket: S,
    unsent: BytesMut,
}

/// How the receiver is to tell where the body ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// There is none. A `Content-Length` passes as it is, since it may describe what a GET would get.
    NoBody,
    Length(u64),
    Chunked,
    UntilClose,
}

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("the body was cut short, or was not as long as it said")]
    Body,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Framing {
    /// Only chunks can carry trailers, which HTTP/2 allows beside a length.
    pub fn for_body(body: &impl Body, headers: &HeaderMap) -> Self {
        match body.size_hint().exact() {
            Some(length) if body.is_end_stream() || !headers.contains_key(TRAILER) => Self::Length(length),
            _ => Self::Chunked,
        }
    }
}

impl<S: AsyncWrite + Unpin> Writer<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, unsent: BytesMut::new() }
    }

    /// Adds a line, to be sent with what follows.
    pub fn line(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.unsent.extend_from_slice(part));
        self.unsent.extend_from_slice(b"\r\n");
    }

    pub fn header(&mut self, name: &HeaderName, value: &[u8], spelling: &Spelling) {
        spelling.write(name, spelling.exceptions(name).next(), &mut self.unsent);
        self.line(&[b": ", value]);
    }

    /// Adds the headers, those that `framing` calls for, and the blank line.
    pub fn end_head(&mut self, headers: &HeaderMap, spelling: &Spelling, framing: Framing) {
        let mut spellings = None;
        for (name, value) in
            headers.iter().filter(|(name, _)| framing == Framing::NoBody || *name != CONTENT_LENGTH)
        {
            spellings.take_if(|(of, _)| *of != name);
            let (_, spelt) = spellings.get_or_insert_with(|| (name, spelling.exceptions(name)));
            spelling.write(name, spelt.next(), &mut self.unsent);
            self.line(&[b": ", value.as_bytes()]);
        }
        match framing {
            Framing::Length(length) => {
                self.header(&CONTENT_LENGTH, itoa::Buffer::new().format(length).as_bytes(), spelling)
            }
            Framing::Chunked if !headers.contains_key(TRANSFER_ENCODING) => {
                self.header(&TRANSFER_ENCODING, b"chunked", spelling)
            }
            _ => {}
        }
        self.line(&[]);
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// Sends what has been added, and then the body. A body that fails is left visibly unfinished.
    pub async fn send(
        &mut self,
        mut body: impl Body<Data = Bytes> + Unpin,
        mut framing: Framing,
    ) -> Result<(), WriteError> {
        let mut trailers = HeaderMap::new();
        let complete = loop {
            if framing == Framing::NoBody || body.is_end_stream() {
                break true;
            }
            let ready = poll_fn(|cx| Poll::Ready(Pin::new(&mut body).poll_frame(cx).map_err(drop))).await;
            let next = match ready {
                Poll::Ready(next) => next,
                Poll::Pending => {
                    self.flush().await?;
                    body.frame().await.map(|frame| frame.map_err(drop))
                }
            };
            let data = match next.map(|frame| frame.map(|frame| frame.into_data())) {
                Some(Ok(Ok(data))) => data,
                Some(Ok(Err(last))) => {
                    trailers = last.into_trailers().unwrap_or_default();
                    break true;
                }
                Some(Err(())) => break false,
                None => break true,
            };
            match &mut framing {
                _ if data.is_empty() => continue,
                Framing::Length(left) if data.len() as u64 > *left => break false,
                Framing::Length(left) => *left -= data.len() as u64,
                Framing::Chunked => _ = write!(self.unsent, "{:x}\r\n", data.len()),
                Framing::NoBody | Framing::UntilClose => {}
            }
            self.data(data).await?;
            if framing == Framing::Chunked {
                self.line(&[]);
            }
        };
        drop(body);
        if complete && framing == Framing::Chunked {
            self.line(&[b"0"]);
            self.end_head(&trailers, &Spelling::default(), Framing::UntilClose);
        }
        self.flush().await?;
        if complete && !matches!(framing, Framing::Length(1..)) { Ok(()) } else { Err(WriteError::Body) }
    }

    /// Cancelling it loses nothing.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all_buf(&mut self.unsent).await?;
        self.socket.flush().await
    }

    async fn data(&mut self, data: Bytes) -> io::Result<()> {
        if self.unsent.len() + data.len() <= GATHER_BYTES {
            self.unsent.extend_from_slice(&data);
            return Ok(());
        }
        self.socket.write_all_buf(&mut Buf::chain(&mut self.unsent, data)).await
    }
}

/// Lets every other task that is ready prepare its message, so that the writes come together.
///
/// Parsing and the kernel's sending then each stay in the processor's cache, and the peer is woken once for many.
/// tokio's `yield_now` would also poll for I/O, which costs a lone request a system call.
pub async fn gather_writes() {
    let mut has_waited = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
