//! The local permit API: a permit is held for as long as its response stays open.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use fleetcap_sdk::layer::HttpBody;
use http::{
    HeaderValue, Response,
    header::{CACHE_CONTROL, CONTENT_TYPE},
};
use http_body::{Body, Frame};
use tokio::time::{Interval, MissedTickBehavior, interval};

/// Lets a caller tell a frozen sidecar from a healthy one.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// `granted`, and then `held` for ever.
pub struct Holding {
    heartbeat: Interval,
    line: &'static str,
}

/// Those lines, and `lease_lost` when the layer ends them.
pub struct Lines(pub HttpBody<Holding>);

pub fn grant() -> Response<Holding> {
    let mut heartbeat = interval(HEARTBEAT);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut response = Response::new(Holding { heartbeat, line: "granted\n" });
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn frame(line: &'static str) -> Frame<Bytes> {
    Frame::data(line.into())
}

impl Body for Holding {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        ready!(self.heartbeat.poll_tick(context));
        Poll::Ready(Some(Ok(frame(std::mem::replace(&mut self.line, "held\n")))))
    }
}

impl Body for Lines {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        // These routes have no timeout, so nothing else can end them.
        Pin::new(&mut self.0)
            .poll_frame(context)
            .map(|next| next.map(|next| Ok(next.unwrap_or_else(|_| frame("lease_lost\n")))))
    }
}
