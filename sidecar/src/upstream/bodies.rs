//! Ties an upload to its response, so that ending the call ends both directions.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::sync::oneshot;
use tower::BoxError;

use super::http1::Lent;
use crate::replies::AnyBody;

type Next = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Dropping it fails the upload. hyper would keep the upstream's stream open for as long as the caller's was.
pub type Upload = Option<oneshot::Sender<Infallible>>;

pub struct RequestBody {
    body: Incoming,
    call_ended: Option<oneshot::Receiver<Infallible>>,
}

pub enum ResponseBody {
    Upstream {
        first: Option<Result<Frame<Bytes>, hyper::Error>>,
        body: Incoming,
        _upload: Upload,
        connection: Option<Lent>,
    },
    Own(AnyBody),
    Ended,
}

/// Among a response's extensions: a body that came whole with its head. The call is then over, and its permit needs
/// no task to watch over a slow reader.
#[derive(Clone)]
pub struct Whole(pub Bytes);

impl ResponseBody {
    pub fn of(response: Response<Incoming>, upload: Upload, connection: Option<Lent>) -> Response<Self> {
        let (mut head, mut body) = response.into_parts();
        let first = match Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(first) => first,
            Poll::Pending => None,
        };
        let body = match first {
            // Over HTTP/2, trailers may follow all the data.
            None | Some(Ok(_)) if body.is_end_stream() && first.iter().flatten().all(Frame::is_data) => {
                if let Some(data) = first.and_then(|frame| frame.ok()?.into_data().ok()) {
                    head.extensions.insert(Whole(data));
                }
                connection.into_iter().for_each(Lent::give_back);
                Self::Ended
            }
            first => Self::Upstream { first, body, _upload: upload, connection },
        };
        Response::from_parts(head, body)
    }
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
            Self::Upstream { first, body, connection, .. } => {
                let next = match first.take() {
                    None => ready!(Pin::new(&mut *body).poll_frame(context)),
                    first => first,
                };
                let ended = next.as_ref().is_none_or(|frame| {
                    frame.as_ref().is_ok_and(|frame| frame.is_trailers() || body.is_end_stream())
                });
                connection.take_if(|_| ended).into_iter().for_each(Lent::give_back);
                Poll::Ready(next).map_err(Into::into)
            }
            Self::Ended => Poll::Ready(None),
            Self::Own(body) => Pin::new(body).poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Upstream { first, body, .. } => first.is_none() && body.is_end_stream(),
            Self::Ended => true,
            Self::Own(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Upstream { first, body, .. } => {
                let read = first
                    .iter()
                    .flatten()
                    .filter_map(Frame::data_ref)
                    .map(|data| data.len() as u64)
                    .sum::<u64>();
                body.size_hint().exact().map(|rest| SizeHint::with_exact(read + rest)).unwrap_or_default()
            }
            Self::Ended => SizeHint::with_exact(0),
            Self::Own(body) => body.size_hint(),
        }
    }
}
