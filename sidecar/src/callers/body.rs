//! A request's body, in either protocol. Whatever is unread when it is dropped is read and thrown away, within bounds.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use fleetcap_sdk::layer::internal::discard;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;
use hyper::body::Incoming;
use tokio::runtime::Handle;
use tower::BoxError;

use super::feeder::FedBody;

pub struct RequestBody(Kind);

enum Kind {
    Whole(Full<Bytes>),
    Http1(FedBody),
    Http2 { body: Incoming, grpc: bool },
}

impl RequestBody {
    pub(super) fn whole(bytes: Bytes) -> Self {
        Self(Kind::Whole(Full::new(bytes)))
    }

    pub(super) fn http1(body: FedBody) -> Self {
        Self(Kind::Http1(body))
    }

    pub(super) fn http2(body: Incoming, grpc: bool) -> Self {
        if body.is_end_stream() { Self::whole(Bytes::new()) } else { Self(Kind::Http2 { body, grpc }) }
    }

    /// Whether all of it came with the head.
    pub fn is_whole(&self) -> bool {
        matches!(self.0, Kind::Whole(_))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.0 {
            Kind::Whole(body) => Pin::new(body).poll_frame(cx).map_err(Into::into),
            Kind::Http1(body) => Pin::new(body).poll_frame(cx),
            Kind::Http2 { body, .. } => Pin::new(body).poll_frame(cx).map_err(Into::into),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Whole(body) => body.is_end_stream(),
            Kind::Http1(body) => body.is_end_stream(),
            Kind::Http2 { body, .. } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(body) => body.size_hint(),
            Kind::Http1(body) => body.size_hint(),
            Kind::Http2 { body, .. } => body.size_hint(),
        }
    }
}

impl Drop for RequestBody {
    /// h2 would reset the stream, and some clients then drop the answer. gRPC's clients expect that reset.
    fn drop(&mut self) {
        if let Kind::Http2 { body, grpc: false } =
            std::mem::replace(&mut self.0, Kind::Whole(Full::default()))
            && !body.is_end_stream()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(discard(body, runtime.clone()));
        }
    }
}
