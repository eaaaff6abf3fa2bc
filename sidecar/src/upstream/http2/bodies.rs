//! Moves bodies on and off an HTTP/2 stream, at the pace of its flow control.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use http::{Method, Response};
use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use super::{Place, connection::Connection};
use crate::{
    http1::{content_length, may_have_body},
    replies::Reply,
    upstream::{Task, poll_now, replay::Replay, streaming, whole},
};

type Next = Option<Result<Frame<Bytes>, h2::Error>>;

pub struct Upload {
    body: Replay,
    stream: SendStream<Bytes>,
    /// Taken from the body, and waiting for room.
    unsent: Bytes,
    ended: bool,
    sent: Unanswered,
}

/// Bytes that count among a connection's unanswered ones until this is dropped.
struct Unanswered(usize, Arc<Connection>);

struct ResponseBody {
    stream: RecvStream,
    /// By `Content-Length`.
    left: Option<u64>,
    /// The last of the data waits for the stream's end. A caller that had it all would call again, and find the
    /// permit still taken.
    last_data: Option<Bytes>,
    /// Read ahead, and given after `last_data`.
    next: Option<Next>,
    _upload: Option<Task<()>>,
    _place: Place,
}

impl Upload {
    pub fn new(body: Replay, stream: SendStream<Bytes>, connection: Arc<Connection>) -> Self {
        Self {
            ended: body.is_end_stream(),
            body,
            stream,
            unsent: Bytes::new(),
            sent: Unanswered(0, connection),
        }
    }

    /// A failure shows in the response.
    pub fn poll(&mut self, cx: &mut Context) -> Poll<()> {
        while !self.ended {
            self.ended = ready!(self.poll_step(cx)).unwrap_or_else(|_| {
                self.stream.send_reset(Reason::CANCEL);
                true
            });
        }
        Poll::Ready(())
    }

    pub fn into_body(self) -> Replay {
        self.body
    }

    /// What is left to do now that the response has begun.
    pub fn rest(self) -> Option<impl Future<Output = ()>> {
        let mut upload = Self { body: self.body.without_copy(), ..self };
        (!upload.ended).then_some(poll_fn(move |cx| upload.poll(cx)))
    }

    /// Says whether that was the end.
    fn poll_step(&mut self, cx: &mut Context) -> Poll<Result<bool, BoxError>> {
        if self.stream.poll_reset(cx).is_ready() {
            return Poll::Ready(Ok(true));
        }
        if self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) if data.is_empty() && !self.body.is_end_stream() => {
                    return Poll::Ready(Ok(false));
                }
                Some(Ok(data)) => self.unsent = data,
                Some(Err(last)) => {
                    self.stream.send_trailers(last.into_trailers().unwrap_or_default())?;
                    return Poll::Ready(Ok(true));
                }
                None => return Poll::Ready(Ok(self.stream.send_data(Bytes::new(), true).map(|()| true)?)),
            }
        }
        // Room is asked for only with data in hand, so that a quiet upload takes none from the others.
        self.stream.reserve_capacity(self.unsent.len());
        while self.stream.capacity() == 0 && !self.unsent.is_empty() {
            ready!(self.stream.poll_capacity(cx)).ok_or("the stream is closed")??;
        }
        let data = self.unsent.split_to(self.stream.capacity().min(self.unsent.len()));
        let last = self.unsent.is_empty() && self.body.is_end_stream();
        self.sent.add(data.len());
        self.stream.send_data(data, last)?;
        Poll::Ready(Ok(last))
    }
}

impl Unanswered {
    fn add(&mut self, bytes: usize) {
        self.0 += bytes;
        self.1.unanswered_bytes.fetch_add(bytes, Relaxed);
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.1.unanswered_bytes.fetch_sub(self.0, Relaxed);
    }
}

pub fn reply(
    response: Response<RecvStream>,
    method: &Method,
    upload: Option<Task<()>>,
    place: Place,
) -> Reply {
    let (head, stream) = response.into_parts();
    let left = match may_have_body(method, head.status) {
        true => content_length(&head.headers).ok().flatten(),
        false => Some(0),
    };
    let response = Response::from_parts(head, ());
    let mut body = ResponseBody { stream, left, last_data: None, next: None, _upload: upload, _place: place };
    match poll_now(|cx| body.poll_ahead(cx)) {
        Poll::Ready(()) if matches!(body.next, Some(None)) => {
            whole(response, body.last_data.unwrap_or_default())
        }
        _ => streaming(response, body),
    }
}

impl ResponseBody {
    fn poll_stream(&mut self, cx: &mut Context) -> Poll<Next> {
        Poll::Ready(match ready!(self.stream.poll_data(cx)) {
            Some(data) => Some(
                data.inspect(|data| _ = self.stream.flow_control().release_capacity(data.len()))
                    .map(Frame::data),
            ),
            None => ready!(self.stream.poll_trailers(cx))
                .transpose()
                .map(|trailers| trailers.map(Frame::trailers)),
        })
    }

    /// Reads until `next` is set.
    fn poll_ahead(&mut self, cx: &mut Context) -> Poll<()> {
        while self.next.is_none() {
            let next = ready!(self.poll_stream(cx));
            match next.iter().flatten().find_map(Frame::data_ref) {
                Some(data) if data.is_empty() => {}
                Some(data) if self.left == Some(data.len() as u64) || self.stream.is_end_stream() => {
                    self.last_data = Some(data.clone())
                }
                _ => self.next = Some(next),
            }
        }
        Poll::Ready(())
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        ready!(self.poll_ahead(cx));
        let next = match self.last_data.take() {
            Some(data) => Some(Ok(Frame::data(data))),
            None => self.next.take().flatten(),
        };
        let length = next.iter().flatten().filter_map(Frame::data_ref).map(Bytes::len).sum::<usize>();
        self.left = self.left.map(|left| left.saturating_sub(length as u64));
        Poll::Ready(next).map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.last_data.is_none() && self.next.as_ref().map_or(self.stream.is_end_stream(), Option::is_none)
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
