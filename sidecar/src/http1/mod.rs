//! HTTP/1.1 on the wire, for both callers and upstreams. httparse reads the headers.
//!
//! hyper's HTTP/1.1 does not suit a transparent proxy. It refuses targets that common servers accept, gives answers of
//! its own that cannot be marked, drops trailers, and misses a hang-up behind an unread body.
//!
//! Every message is framed anew from the body that it really has, so the two sides cannot disagree on where it ends.

mod decoder;
mod head;
mod reader;
mod spelling;
#[cfg(test)]
mod tests;
mod writer;

pub use decoder::Decoder;
pub use head::{RequestHead, ResponseHead, content_length, may_have_body};
pub use reader::Reader;
pub use spelling::Spelling;
pub use writer::{Framing, WriteError, Writer, gather_writes};

/// The most that a head may have, and so may a body's trailers.
pub const MAX_HEAD_BYTES: usize = 64 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the connection was closed before the message was complete")]
    Closed,
    #[error("the head is over 64 KiB")]
    TooLarge,
    #[error("{0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
