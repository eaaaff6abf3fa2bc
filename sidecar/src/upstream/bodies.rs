//! Ties an upload to its response, so that ending the call ends both directions.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::sync::oneshot;
use tower::BoxError;

use crate::replies::AnyBody;

type Next = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Dropping it fails the upload. hyper would keep the upstream's stream open for as long as the caller's was.
pub type Upload = Option<oneshot::Sender<Infallible>>;

pub struct RequestBody {
    body: Incoming,
    call_ended: Option<oneshot::Receiver<Infallible>>,
}

pub enum ResponseBody {
    Upstream { body: Incoming, _upload: Upload },
    Own(AnyBody),
}

impl RequestBody {
    pub fn new(body: Incoming) -> (Self, Upload) {
        let (upload, call_ended) = (!body.is_end_stream()).then(oneshot::channel).unzip();
        (Self { body, call_ended }, upload)
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Next {
        if self.call_ended.take_if(|ended| Pin::new(ended).poll(context).is_ready()).is_some() {
            return Poll::Ready(Some(Err("the call has ended".into())));
        }
        Pin::new(&mut self.body).poll_frame(context).map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Next {
        match self.get_mut() {
            Self::Upstream { body, .. } => Pin::new(body).poll_frame(context).map_err(Into::into),
            Self::Own(body) => Pin::new(body).poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Upstream { body, .. } => body.is_end_stream(),
            Self::Own(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Upstream { body, .. } => body.size_hint(),
            Self::Own(body) => body.size_hint(),
        }
    }
}
