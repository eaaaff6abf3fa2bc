//! Keeps a copy of what has been sent of a body, so that it can be sent again.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use super::Source;
use crate::callers::RequestBody;

const MAX_COPY_BYTES: usize = 1 << 20;
/// Added to each frame's length, so that tiny chunks count for the memory that they take.
const FRAME_BYTES: usize = 128;

pub struct Replay {
    /// Goes before the rest.
    again: VecDeque<Frame<Bytes>>,
    rest: RequestBody,
    /// `None` once it would be too large, or is no longer wanted.
    copy: Option<VecDeque<Frame<Bytes>>>,
    copy_bytes: usize,
}

impl Replay {
    pub fn new(body: RequestBody) -> Self {
        Self { again: VecDeque::new(), rest: body, copy: Some(VecDeque::new()), copy_bytes: 0 }
    }

    /// The body from its start, if all that was taken of it has been kept.
    pub fn rewind(mut self) -> Option<Self> {
        let mut again = self.copy?;
        again.append(&mut self.again);
        Some(Self { again, ..Self::new(self.rest) })
    }

    pub fn without_copy(self) -> Self {
        Self { copy: None, ..self }
    }

    fn keep(&mut self, frame: &Frame<Bytes>) {
        self.copy_bytes =
            self.copy_bytes.saturating_add(FRAME_BYTES + frame.data_ref().map_or(0, Bytes::len));
        // The overhead of a body in ordinary pieces does not count against the stated size.
        self.copy.take_if(|_| self.copy_bytes > MAX_COPY_BYTES + MAX_COPY_BYTES / 4);
        if let Some(copy) = &mut self.copy {
            copy.extend(frame.data_ref().cloned().map(Frame::data));
            copy.extend(frame.trailers_ref().cloned().map(Frame::trailers));
        }
    }
}

impl Source for Replay {
    fn is_whole(&self) -> bool {
        self.rest.is_whole()
    }
}

impl Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let next = match self.again.pop_front() {
            Some(frame) => Some(Ok(frame)),
            None => ready!(Pin::new(&mut self.rest).poll_frame(cx)),
        };
        match &next {
            Some(Ok(frame)) => self.keep(frame),
            // A second reading might take a broken body for a finished one.
            Some(Err(_)) => self.copy = None,
            None => {}
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.again.is_empty() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let again: u64 = self.again.iter().filter_map(Frame::data_ref).map(|data| data.len() as u64).sum();
        self.rest.size_hint().exact().map(|rest| SizeHint::with_exact(again + rest)).unwrap_or_default()
    }
}
