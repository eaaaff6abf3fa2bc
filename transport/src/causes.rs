//! Finds what went wrong beneath an error.

use std::error::Error;

use crate::tls_faults::{explain, tls_error_in};

/// From the outermost cause to the innermost, without the error itself.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(error.source(), |cause| (*cause).source())
}

/// The innermost cause is the one that says "connection refused", or what is wrong with a certificate. A status that
/// has no cause is the other side's own answer.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    if let Some(error) = tls_error_in(error) {
        return explain(error);
    }
    match (causes(error).last(), error.downcast_ref::<tonic::Status>()) {
        (Some(cause), _) => cause.to_string(),
        (None, Some(status)) => status.message().into(),
        (None, None) => error.to_string(),
    }
}
