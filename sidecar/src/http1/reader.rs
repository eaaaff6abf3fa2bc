//! Reads messages from a connection. Cancelling any of its reads loses nothing.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use http_body::Frame;
use tokio::io::AsyncReadExt;

use super::{Decoder, ReadError, head::EndFinder};
use crate::socket::Socket;

/// Reads grow while they fill the buffer, so that an idle connection or a trickle costs little memory.
const MIN_READ_BYTES: usize = 4 * 1024;
const MAX_READ_BYTES: usize = 64 * 1024;

pub struct Reader {
    pub socket: Socket,
    /// Read, and not yet used.
    pub buffer: BytesMut,
    read_size: usize,
}

impl Reader {
    pub fn new(socket: Socket) -> Self {
        Self { socket, buffer: BytesMut::new(), read_size: MIN_READ_BYTES }
    }

    /// Everything up to the blank line.
    pub async fn head(&mut self) -> Result<Bytes, ReadError> {
        // Some senders put an empty line after a body.
        while self.buffer.first().is_none_or(|byte| matches!(byte, b'\r' | b'\n')) {
            if self.buffer.is_empty() { self.fill().await? } else { self.buffer.advance(1) }
        }
        // TLS or HTTP/2 may never send a blank line.
        if !self.buffer[0].is_ascii_graphic() {
            return Err(ReadError::Malformed("the message is not plain HTTP/1.1"));
        }
        let mut finder = EndFinder::default();
        loop {
            match finder.find(&self.buffer)? {
                Some(length) => return Ok(self.buffer.split_to(length).freeze()),
                None => self.fill().await?,
            }
        }
    }

    pub fn poll_frame(
        &mut self,
        cx: &mut Context,
        body: &mut Decoder,
    ) -> Poll<Result<Option<Frame<Bytes>>, ReadError>> {
        loop {
            let frame = body.decode(&mut self.buffer)?;
            if frame.is_some() || body.is_ended() {
                return Poll::Ready(Ok(frame));
            }
            match ready!(self.poll_fill(cx))? {
                0 if *body == Decoder::UntilClose => *body = Decoder::Ended,
                0 => return Poll::Ready(Err(ReadError::Closed)),
                _ => {}
            }
        }
    }

    /// Reads more. The end of the stream is an error.
    pub async fn fill(&mut self) -> Result<(), ReadError> {
        match poll_fn(|cx| self.poll_fill(cx)).await? {
            0 => Err(ReadError::Closed),
            _ => Ok(()),
        }
    }

    pub fn poll_fill(&mut self, cx: &mut Context) -> Poll<io::Result<usize>> {
        if self.buffer.capacity() - self.buffer.len() < self.read_size / 2 {
            self.buffer.reserve(self.read_size);
        }
        let bytes = ready!(pin!(self.socket.read_buf(&mut self.buffer)).poll(cx))?;
        self.read_size = (bytes * 4).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
        Poll::Ready(Ok(bytes))
    }
}
