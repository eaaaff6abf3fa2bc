//! A route's HTTP/1.1 connections. A call drives its connection itself, so an idle one needs no task.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use anyhow::anyhow;
use bytes::Bytes;
use http::{
    HeaderMap, Method, Response, StatusCode,
    header::{CONTENT_LENGTH, HOST, PROXY_AUTHORIZATION, UPGRADE},
};
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tower::BoxError;

use super::{
    Failure, Head, IDLE_TIMEOUT, Source, Task,
    dial::{Dialed, Relay},
    directory::Listing,
    poll_now, streaming, whole,
};
use crate::{
    headers::{KEEP_ALIVE, words},
    http1::{Decoder, Framing, ReadError, Reader, ResponseHead, WriteError, Writer, gather_writes},
    replies::Reply,
    tunnel::Switched,
};

/// A small request that the peer's kernel has not acknowledged after this long is on a dead connection. It also
/// replaces the keepalive's own count, so it is as long as that.
const SEND_TIMEOUT: Duration = Duration::from_secs(15);
/// Any kernel takes this much unread. More may rightly wait until a busy server reads it.
const SMALL_REQUEST_BYTES: u64 = 12 * 1024;
/// Taken off the idle time that a server announces, for the trip there.
const IDLE_MARGIN: Duration = Duration::from_secs(1);

/// With when each must be closed. The last was used last.
#[derive(Default)]
pub struct Pool(Mutex<Vec<(Box<Wire>, Instant)>>);

/// A connection that a call has. Unless its response is read to the end, it is closed.
pub struct Connection {
    wire: Box<Wire>,
    pool: Arc<Pool>,
    /// A body that did not come whole is sent by a task, since the response may begin before it ends.
    upload: Option<Task<Result<(), WriteError>>>,
    /// Zero if it cannot be used again.
    may_idle_for: Duration,
}

struct Wire {
    reader: Reader,
    writer: Writer,
    listing: Listing,
    relay: Option<Relay>,
    /// Until then it may be in a busy server's backlog, where nothing is acknowledged.
    has_answered: bool,
    has_send_timeout: bool,
}

struct ResponseBody {
    connection: Option<Connection>,
    decoder: Decoder,
}

impl Pool {
    pub fn start() -> Arc<Self> {
        let pool = Arc::<Self>::default();
        let watched = Arc::downgrade(&pool);
        tokio::spawn(async move {
            while let Some(pool) = watched.upgrade() {
                let now = Instant::now();
                pool.0.lock().retain_mut(|(wire, until)| now < *until && wire.is_usable(now));
                drop(pool);
                tokio::time::sleep(IDLE_TIMEOUT / 8).await;
            }
        });
        pool
    }

    pub fn reuse(self: &Arc<Self>) -> Option<Connection> {
        let (mut idle, now) = (self.0.lock(), Instant::now());
        let usable = |(mut wire, until): (Box<Wire>, _)| (now < until && wire.is_usable(now)).then_some(wire);
        std::iter::from_fn(|| idle.pop()).find_map(usable).map(|wire| self.lend(wire))
    }

    pub fn adopt(self: &Arc<Self>, Dialed { socket, listing, relay, .. }: Dialed) -> Connection {
        let (reader, writer) = (Reader::new(socket.clone()), Writer::new(socket));
        self.lend(Box::new(Wire {
            reader,
            writer,
            listing,
            relay,
            has_answered: false,
            has_send_timeout: false,
        }))
    }

    fn lend(self: &Arc<Self>, wire: Box<Wire>) -> Connection {
        Connection { wire, pool: self.clone(), upload: None, may_idle_for: IDLE_TIMEOUT }
    }
}

impl Wire {
    /// An idle server says nothing but that it is closing.
    fn is_usable(&mut self, now: Instant) -> bool {
        self.reader.buffer.is_empty()
            && poll_now(|cx| self.reader.poll_fill(cx)).is_pending()
            && self.listing.is_current(now)
    }

    fn add_head(&mut self, head: &Head, framing: Framing) {
        let origin = self.relay.as_ref().map_or("", |relay| &relay.origin);
        self.writer.line(&[
            head.method.as_str().as_bytes(),
            b" ",
            origin.as_bytes(),
            &head.target,
            b" HTTP/1.1",
        ]);
        self.writer.header(&HOST, head.host.as_bytes(), &head.spelling);
        if let Some(authorization) = self.relay.as_ref().and_then(|relay| relay.authorization.as_ref()) {
            self.writer.header(&PROXY_AUTHORIZATION, authorization.as_bytes(), &head.spelling);
        }
        self.writer.end_head(&head.headers, &head.spelling, framing);
    }

    fn set_send_timeout(&mut self, wanted: bool) {
        if std::mem::replace(&mut self.has_send_timeout, wanted) != wanted {
            self.writer.socket.set_send_timeout(if wanted { SEND_TIMEOUT } else { Duration::ZERO });
        }
    }
}

impl Connection {
    pub async fn send(mut self, head: Box<Head>, body: impl Source) -> Result<Reply, Failure> {
        let framing = match Framing::for_body(&body, &head.headers) {
            Framing::Length(0) if !head.headers.contains_key(CONTENT_LENGTH) => Framing::NoBody,
            framing => framing,
        };
        self.wire.add_head(&head, framing);
        let (method, may_switch) = (head.method.clone(), head.headers.contains_key(UPGRADE));
        // It lies in the buffer of the caller's connection, which can then be used again.
        drop(head);
        let room = SMALL_REQUEST_BYTES.checked_sub(self.wire.writer.unsent_bytes() as u64);
        let is_small = body.size_hint().exact().zip(room).is_some_and(|(length, room)| length <= room);
        self.wire.set_send_timeout(is_small && self.wire.has_answered);
        gather_writes().await;
        if !is_small || !body.is_whole() {
            let spare = Writer::new(self.wire.writer.socket.clone());
            let writer = std::mem::replace(&mut self.wire.writer, spare);
            self.upload = Some(Task(tokio::spawn(upload(writer, body, framing))));
        } else if self.wire.writer.send(body, framing).await.is_err() {
            // The upstream may have answered before it closed.
            self.may_idle_for = Duration::ZERO;
        }

        let head = self.read_head(&method).await.map_err(|error| Failure::PerhapsSent(error.into()))?;
        self.wire.has_answered = true;
        let ResponseHead { status, headers, spelling, body: mut decoder, keep_alive } = head;
        self.may_idle_for = self.may_idle_for.min(if keep_alive && !may_switch {
            announced_idle_time(&headers)
        } else {
            Duration::ZERO
        });
        let mut response = Response::new(());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response.extensions_mut().insert(spelling);
        match status {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED if self.wire.relay.is_some() => {
                Err(Failure::NotSent(anyhow!("the proxy answered {status}")))
            }
            StatusCode::SWITCHING_PROTOCOLS if may_switch => {
                let Reader { socket, buffer, .. } = self.wire.reader;
                response.extensions_mut().insert(Switched { socket, already_read: buffer.freeze() });
                Ok(whole(response, Bytes::new()))
            }
            StatusCode::SWITCHING_PROTOCOLS => {
                Err(Failure::PerhapsSent(anyhow!("it switched protocols unasked")))
            }
            _ => Ok(match decoder.take_whole(&mut self.wire.reader.buffer) {
                Some(body) => {
                    self.give_back();
                    whole(response, body)
                }
                None => streaming(response, ResponseBody { connection: Some(self), decoder }),
            }),
        }
    }

    /// Passes over interim answers, such as `100 Continue`.
    async fn read_head(&mut self, method: &Method) -> Result<ResponseHead, ReadError> {
        loop {
            let head = ResponseHead::parse(&self.wire.reader.head().await?, method)?;
            if !head.status.is_informational() || head.status == StatusCode::SWITCHING_PROTOCOLS {
                return Ok(head);
            }
        }
    }

    /// Call it between one response's end and the next request.
    pub fn give_back(mut self) {
        let uploaded =
            |upload: &mut Task<_>| matches!(poll_now(|cx| upload.poll(cx)), Poll::Ready(Some(Ok(()))));
        if !self.may_idle_for.is_zero() && self.upload.as_mut().is_none_or(uploaded) {
            self.pool.0.lock().push((self.wire, Instant::now() + self.may_idle_for));
        }
    }
}

async fn upload(mut writer: Writer, body: impl Source, framing: Framing) -> Result<(), WriteError> {
    let outcome = writer.send(body, framing).await;
    // The upstream would wait for the rest.
    if matches!(outcome, Err(WriteError::Body)) {
        writer.socket.shutdown().await?;
    }
    outcome
}

/// From `Keep-Alive: timeout=5`.
fn announced_idle_time(headers: &HeaderMap) -> Duration {
    let seconds = words(headers, &KEEP_ALIVE)
        .find_map(|word| str::from_utf8(word.strip_prefix(b"timeout=")?).ok()?.parse().ok());
    seconds
        .map(Duration::from_secs)
        .map_or(IDLE_TIMEOUT, |time| time.saturating_sub(IDLE_MARGIN).max(time / 2))
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { connection, decoder } = self.get_mut();
        let Some(open) = connection else { return Poll::Ready(None) };
        let frame = ready!(open.wire.reader.poll_frame(cx, decoder))?;
        connection.take_if(|_| decoder.is_ended()).into_iter().for_each(Connection::give_back);
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.decoder.is_ended()
    }

    fn size_hint(&self) -> SizeHint {
        self.decoder.size_hint()
    }
}
