//! A response body that holds a permit.

use std::{
    fmt,
    future::poll_fn,
    panic::{RefUnwindSafe, UnwindSafe},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use fleetcap_agent::lock::Mutex;
use http::HeaderName;
use http_body::{Body, Frame, SizeHint};
use tokio::{runtime::Handle, task::AbortHandle};
use tower::BoxError;

use super::{costs::settle_from, replies, unread::Unread};
use crate::{
    Abort, Bulkhead, Outcome,
    call::{Aftercare, BoxFuture, Call},
    permit::LossWatch,
};

/// The body of a response from [`HttpService`](super::HttpService).
///
/// If the lease is lost or the timeout passes, the inner body is dropped even if nobody is reading. This one then
/// ends with the [`Abort`] as its error or, for gRPC, with trailers that carry a status.
pub struct HttpBody<B: Body + Send + 'static>(Kind<B>);

enum Kind<B: Body + Send + 'static> {
    /// The mutex only makes it `Sync`.
    Fixed {
        bytes: Bytes,
        _unread: Option<Mutex<Unread>>,
    },
    Supervised {
        shared: Arc<Mutex<Shared<B>>>,
        watchdog: AbortHandle,
        grpc: bool,
    },
}

pub struct Supervision {
    pub bulkhead: Bulkhead,
    pub finish_abandoned: Option<Duration>,
    pub grpc: bool,
    /// A gRPC status in the trailers gives the outcome, if the head gave none.
    pub reads_trailers: bool,
    pub settle_header: Option<HeaderName>,
}

type Next<B> = Option<Result<Frame<<B as Body>::Data>, <B as Body>::Error>>;

/// What the reader and the watchdog both reach.
struct Shared<B> {
    running: Option<Running<B>>,
    /// Until the reader has been told.
    abort: Option<Abort>,
    progressed_at: Instant,
    /// It is the vendor that has yet to send, and not the reader that has stopped reading.
    awaits_vendor: bool,
    reader: Option<Waker>,
}

/// The body is before the call, so that it is dropped first.
struct Running<B> {
    body: Pin<Box<B>>,
    call: Call,
    aftercare: Option<Aftercare>,
    reads_trailers: bool,
    settle_header: Option<HeaderName>,
}

/// Reads a body to its end, and keeps none of it.
pub fn drain<B: Body + Send + 'static>(body: Option<Pin<Box<B>>>) -> BoxFuture<()> {
    Box::pin(async move {
        let Some(mut body) = body else { return };
        while poll_fn(|context| body.as_mut().poll_frame(context).map(|frame| matches!(frame, Some(Ok(_)))))
            .await
        {
            // A body that is always ready must not keep the timeout from being seen.
            tokio::task::coop::consume_budget().await;
        }
    })
}

impl<B: Body + Send + 'static> HttpBody<B> {
    pub(super) fn fixed(bytes: Bytes) -> Self {
        Self::refusal(bytes, None)
    }

    pub(super) fn refusal(bytes: Bytes, unread: Option<Unread>) -> Self {
        Self(Kind::Fixed { bytes, _unread: unread.map(Mutex::new) })
    }

    pub(super) fn supervised(
        body: B,
        call: Call,
        Supervision { bulkhead, finish_abandoned, grpc, reads_trailers, settle_header }: Supervision,
    ) -> Self {
        if body.is_end_stream() {
            drop(call.complete());
            return Self::fixed(Bytes::new());
        }
        let (loss, aftercare) =
            (call.permit().watch_loss(), finish_abandoned.map(|at_most| Aftercare::new(&bulkhead, at_most)));
        let running = Some(Running { body: Box::pin(body), call, aftercare, reads_trailers, settle_header });
        let shared = Arc::new(Mutex::new(Shared {
            running,
            abort: None,
            progressed_at: Instant::now(),
            awaits_vendor: false,
            reader: None,
        }));
        let runtime = Handle::try_current().unwrap_or_else(|_| bulkhead.state().timers.runtime.clone());
        let watchdog = runtime.spawn(watch(shared.clone(), loss, bulkhead)).abort_handle();
        Self(Kind::Supervised { shared, watchdog, grpc })
    }
}

/// A reader that has stopped reading would never notice that the call must end.
async fn watch<B: Body + Send + 'static>(shared: Arc<Mutex<Shared<B>>>, loss: LossWatch, bulkhead: Bulkhead) {
    let (abort, time) = loop {
        let until_stalled =
            bulkhead.timeout.map(|timeout| timeout.saturating_sub(shared.lock().progressed_at.elapsed()));
        let time = until_stalled.into_iter().chain(bulkhead.time_left()).min();
        if time == Some(Duration::ZERO) {
            break (Abort::TimedOut, bulkhead.timeout.filter(|_| until_stalled == time).or(time));
        }
        tokio::select! {
            () = loss.lost() => break (Abort::LeaseLost, None),
            () = bulkhead.state().timers.sleep_if(time) => {}
        }
    };
    let mut shared = shared.lock();
    let time = time.filter(|_| shared.awaits_vendor);
    shared.abandon(Some(abort), time);
    let reader = shared.reader.take();
    drop(shared);
    reader.into_iter().for_each(Waker::wake);
}

impl<B: Body + Send + 'static> Shared<B> {
    /// With no abort, it is the reader that has gone. `time` is how long the vendor had been given.
    fn abandon(&mut self, abort: Option<Abort>, time: Option<Duration>) {
        let Some(Running { body, mut call, aftercare, .. }) = self.running.take() else { return };
        self.abort = abort.map(|abort| call.note_abort(abort, time));
        match aftercare.filter(|_| !std::thread::panicking()) {
            Some(aftercare) => aftercare.finish(call, drain(Some(body))),
            None => drop((body, call)),
        }
    }

    fn poll_inner(&mut self, context: &mut Context<'_>) -> Poll<Next<B>> {
        if self.running.as_ref().is_some_and(|running| running.call.permit().is_lost()) {
            self.abandon(Some(Abort::LeaseLost), None);
        }
        let Some(running) = &mut self.running else { return Poll::Ready(None) };
        let Poll::Ready(frame) = running.body.as_mut().poll_frame(context) else {
            self.reader = Some(context.waker().clone());
            self.awaits_vendor = true;
            return Poll::Pending;
        };
        self.progressed_at = Instant::now();
        self.awaits_vendor = false;
        if let Some(trailers) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref()) {
            if running.reads_trailers {
                running.call.permit().record(Outcome::of_grpc_status(trailers));
            }
            settle_from(trailers, running.settle_header.as_ref(), running.call.permit());
        }
        let goes_on = matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !running.body.is_end_stream();
        if let Some(Running { body, call, .. }) = self.running.take_if(|_| !goes_on) {
            drop(body);
            if matches!(frame, Some(Err(_))) { call.complete_with_linger() } else { drop(call.complete()) }
        }
        Poll::Ready(frame)
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> Body for HttpBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let (mut shared, grpc) = match &mut self.get_mut().0 {
            Kind::Fixed { bytes, .. } => {
                return Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))));
            }
            Kind::Supervised { shared, grpc, .. } => (shared.lock(), *grpc),
        };
        let frame = ready!(shared.poll_inner(context)).map(|frame| frame.map_err(Into::into));
        let ending = |abort: Abort| {
            if grpc { Ok(Frame::trailers(replies::grpc_status(&abort.into()))) } else { Err(abort.into()) }
        };
        Poll::Ready(frame.or_else(|| shared.abort.take().map(ending)))
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Fixed { bytes, .. } => bytes.is_empty(),
            Kind::Supervised { shared, .. } => {
                matches!(*shared.lock(), Shared { running: None, abort: None, .. })
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Fixed { bytes, .. } => SizeHint::with_exact(bytes.len() as u64),
            Kind::Supervised { shared, .. } => {
                shared.lock().running.as_ref().map(|running| running.body.size_hint()).unwrap_or_default()
            }
        }
    }
}

impl<B: Body + Send + 'static> Drop for HttpBody<B> {
    fn drop(&mut self) {
        if let Kind::Supervised { shared, watchdog, .. } = &self.0 {
            watchdog.abort();
            shared.lock().abandon(None, None);
        }
    }
}

// It has had both since its release, and a panic leaves nothing behind its lock half changed.
impl<B: Body + Send + 'static> UnwindSafe for HttpBody<B> {}
impl<B: Body + Send + 'static> RefUnwindSafe for HttpBody<B> {}

/// An empty body.
impl<B: Body + Send + 'static> Default for HttpBody<B> {
    fn default() -> Self {
        Self::fixed(Bytes::new())
    }
}

impl<B: Body + Send + 'static> fmt::Debug for HttpBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpBody").finish_non_exhaustive()
    }
}
