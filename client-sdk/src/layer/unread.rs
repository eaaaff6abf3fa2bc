//! Reads and throws away the body of a request that was refused.
//!
//! A server that leaves a body unread closes the connection with a reset. A caller that is still sending then sees a
//! connection error, and not the refusal.

use std::{any::Any, future::poll_fn, pin::pin, time::Duration};

use bytes::Bytes;
use http::{
    HeaderValue, Response, Version,
    header::{CONNECTION, EXPECT},
    request::Parts,
};
use http_body::{Body, Frame};
use hyper::body::Incoming;
use tokio::{
    runtime::Handle,
    time::{Timeout, timeout},
};

use crate::Bulkhead;

/// Past any of these, the caller gets its reset.
pub const DISCARD_BYTES: u64 = 64 << 20;
/// From the start.
pub const DISCARD_TIMEOUT: Duration = Duration::from_secs(30);
/// From the last data.
pub const DISCARD_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Starts on the body when it is dropped. That is after the response's head has been written, so the server does not
/// take the reading for an invitation to send `100 Continue`.
pub struct Unread(Option<(Box<dyn Any + Send>, Bulkhead)>);

impl Unread {
    /// `None` for a request on its way out, since nobody is sending that body to this process.
    pub fn of<T>(
        head: &Parts,
        body: impl Any + Send,
        response: &mut Response<T>,
        bulkhead: Bulkhead,
    ) -> Option<Self> {
        let is_http2 = head.version == Version::HTTP_2;
        if !is_http2 && head.uri.scheme().is_some() {
            return None;
        }
        // Whether such a caller will send its body is unknown, and so is where its next request begins.
        if !is_http2 && head.headers.contains_key(EXPECT) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Some(Self(Some((Box::new(body), bulkhead))))
    }
}

impl Drop for Unread {
    /// The layer takes any type as a body, so it must ask which this is.
    fn drop(&mut self) {
        let Some(((body, bulkhead), runtime)) = self.0.take().zip(Handle::try_current().ok()) else { return };
        runtime.spawn(async move {
            // The client's own, since the application's runtime may have no timers.
            let timers = bulkhead.state().timers.runtime.clone();
            match body.downcast::<axum_core::body::Body>().map_err(|other| other.downcast::<Incoming>()) {
                Ok(body) => discard(*body, timers).await,
                Err(Ok(body)) => discard(*body, timers).await,
                Err(Err(_)) => {}
            }
            drop(bulkhead);
        });
    }
}

/// `timers` is a runtime that has them.
pub async fn discard(body: impl Body<Data = Bytes>, timers: Handle) {
    let read = async {
        let (mut body, mut bytes) = (pin!(body), 0);
        while bytes <= DISCARD_BYTES {
            let length = |frame: Frame<Bytes>| frame.data_ref().map_or(0, Bytes::len);
            let next =
                poll_fn(|context| body.as_mut().poll_frame(context).map(|frame| frame?.ok().map(length)));
            let Ok(Some(length)) = within(DISCARD_IDLE_TIMEOUT, &timers, next).await else { break };
            bytes += length as u64;
            // A body that is always ready must not keep the timeout from being seen.
            tokio::task::coop::consume_budget().await;
        }
    };
    let _ = within(DISCARD_TIMEOUT, &timers, read).await;
}

fn within<F: Future>(time: Duration, timers: &Handle, work: F) -> Timeout<F> {
    let _context = timers.enter();
    timeout(time, work)
}
