//! tower middleware, for outbound and inbound services alike.
//!
//! None of it takes a permit in `poll_ready`, so a service that is ready and never called holds nothing. The inner
//! service must be `Clone`; put tower's `Buffer` around one that is not.

mod body;
pub(crate) mod costs;
mod generic;
mod http;
pub(crate) mod replies;
mod unread;

pub use body::HttpBody;
pub use generic::{BulkheadLayer, BulkheadService, Classify};
pub use http::{GrpcLayer, HttpLayer, HttpService};

/// What the sidecar shares with the layers. Internal to fleetcap.
#[doc(hidden)]
pub mod internal {
    pub use super::{
        costs::cost_in,
        http::is_grpc,
        replies::SHOULD_RETRY,
        unread::{DISCARD_BYTES, DISCARD_IDLE_TIMEOUT, DISCARD_TIMEOUT, discard},
    };
    pub use crate::{outcome::wait_in, sending::SendNotice};
}

/// The inner service that was polled ready, with a clone left in its place.
fn take_ready<S: Clone>(inner: &mut S) -> S {
    std::mem::replace(inner, inner.clone())
}
