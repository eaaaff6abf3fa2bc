//! Reads an HTTP/1.1 caller's body, for the call or to throw away, and notices when the caller hangs up.
//!
//! A hang-up travels behind whatever the caller sent before it, so a waiting call's body is read ahead.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use fleetcap_sdk::layer::internal::{DISCARD_BYTES, DISCARD_IDLE_TIMEOUT, DISCARD_TIMEOUT};
use http_body::{Body, Frame, SizeHint};
use tokio::{
    sync::{Notify, SetOnce, mpsc},
    time::{sleep, timeout},
};
use tower::BoxError;

use super::RequestBody;
use crate::http1::{Decoder, MAX_HEAD_BYTES, ReadError, Reader};

/// How far reading runs ahead of a call that is sending its body.
const SENDING_BYTES: usize = 64 * 1024;
/// How far it runs ahead of a waiting call: this much always, and more while all calls together have less than that.
const WAITING_BYTES: usize = 256 * 1024;
const ALL_WAITING_BYTES: usize = 32 << 20;
/// Added to each frame's length, so that tiny chunks count for the memory that they take.
const FRAME_BYTES: usize = 128;
/// How often the kernel is asked about a connection that is not being read.
const HANG_UP_INTERVAL: Duration = Duration::from_millis(50);

static ALL_QUEUED: AtomicUsize = AtomicUsize::new(0);

pub struct Feeder {
    decoder: Decoder,
    /// `None` for a body that came whole with its head.
    queue: Option<(mpsc::UnboundedSender<Queued>, Arc<Flow>)>,
    discarded: u64,
}

pub struct FedBody {
    /// `Flow::queued` bounds it.
    frames: mpsc::UnboundedReceiver<Queued>,
    flow: Arc<Flow>,
    left: Option<u64>,
    ended: bool,
}

#[derive(Default)]
pub struct Flow {
    /// Set when the call first asks for its body.
    pub wanted: SetOnce<()>,
    queued: AtomicUsize,
    freed: Notify,
}

/// A frame, counted for as long as it waits.
struct Queued {
    frame: Option<Frame<Bytes>>,
    last: bool,
    bytes: usize,
    flow: Arc<Flow>,
}

impl Feeder {
    pub fn new(mut decoder: Decoder, buffer: &mut BytesMut) -> (Self, RequestBody) {
        if let Some(whole) = decoder.take_whole(buffer) {
            return (Self { decoder, queue: None, discarded: 0 }, RequestBody::whole(whole));
        }
        let ((sender, frames), flow) = (mpsc::unbounded_channel(), Arc::<Flow>::default());
        let body = FedBody { frames, flow: flow.clone(), left: decoder.size_hint().exact(), ended: false };
        (Self { decoder, queue: Some((sender, flow)), discarded: 0 }, RequestBody::http1(body))
    }

    pub fn flow(&self) -> Option<Arc<Flow>> {
        self.queue.as_ref().map(|(_, flow)| flow.clone())
    }

    pub fn is_ended(&self) -> bool {
        self.decoder.is_ended()
    }

    /// Whether nobody wants the rest, and there is more of it than will be thrown away.
    pub fn is_overrun(&self) -> bool {
        self.is_unwanted() && self.discarded.saturating_add(self.decoder.size_hint().lower()) > DISCARD_BYTES
    }

    /// Completes only when the caller has gone or has sent nonsense. Cancelling it loses nothing.
    pub async fn feed_and_watch(&mut self, reader: &mut Reader) -> ReadError {
        loop {
            let outcome = match self.is_ended() {
                false if self.discarded <= DISCARD_BYTES => Box::pin(self.step(reader)).await,
                // The caller may have sent its next request already.
                true if reader.buffer.len() < MAX_HEAD_BYTES => reader.fill().await,
                _ => {
                    Box::pin(sleep(HANG_UP_INTERVAL)).await;
                    if reader.socket.is_closed_by_peer() { Err(ReadError::Closed) } else { Ok(()) }
                }
            };
            if let Err(error) = outcome {
                return error;
            }
        }
    }

    /// Reads what is left after the response, within bounds. A close with data unread would send a reset, and a
    /// caller that was still sending would see that in place of its answer.
    pub async fn finish(&mut self, reader: &mut Reader) {
        let rest = async {
            while !self.is_ended() && self.discarded <= DISCARD_BYTES {
                let Ok(Ok(())) = timeout(DISCARD_IDLE_TIMEOUT, self.step(reader)).await else { break };
            }
        };
        let _ = timeout(DISCARD_TIMEOUT, rest).await;
    }

    fn is_unwanted(&self) -> bool {
        self.queue.as_ref().is_some_and(|(sender, _)| sender.is_closed())
    }

    /// Moves one frame on, once there is room for it.
    async fn step(&mut self, reader: &mut Reader) -> Result<(), ReadError> {
        let Some((sender, flow)) = &self.queue else { return Ok(()) };
        while !flow.has_room() {
            let _ = timeout(HANG_UP_INTERVAL, flow.freed.notified()).await;
            // A call that has begun may be meant to finish without its caller, and the rest of its body has arrived.
            let sending = flow.wanted.initialized();
            if if sending { reader.socket.is_reset() } else { reader.socket.is_closed_by_peer() } {
                return Err(ReadError::Closed);
            }
        }
        let frame = poll_fn(|cx| reader.poll_frame(cx, &mut self.decoder)).await?;
        let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        let bytes = length + FRAME_BYTES;
        ALL_QUEUED.fetch_add(bytes, Relaxed);
        flow.queued.fetch_add(bytes, Relaxed);
        if sender.send(Queued { frame, last: self.decoder.is_ended(), bytes, flow: flow.clone() }).is_err() {
            self.discarded += length as u64;
        }
        Ok(())
    }
}

impl Flow {
    fn has_room(&self) -> bool {
        let queued = self.queued.load(Relaxed);
        match self.wanted.initialized() {
            true => queued < SENDING_BYTES,
            false => queued < WAITING_BYTES || ALL_QUEUED.load(Relaxed) < ALL_WAITING_BYTES,
        }
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        ALL_QUEUED.fetch_sub(self.bytes, Relaxed);
        self.flow.queued.fetch_sub(self.bytes, Relaxed);
        self.flow.freed.notify_one();
    }
}

impl Body for FedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let _ = self.flow.wanted.set(());
        let Some(mut next) = ready!(self.frames.poll_recv(cx)) else {
            return Poll::Ready(Some(Err(ReadError::Closed.into())));
        };
        let length = next.frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.left = self.left.map(|left| left - length as u64);
        self.ended = next.last;
        Poll::Ready(next.frame.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.ended
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
