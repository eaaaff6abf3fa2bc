//! What callers are told of a refusal or an abort, over HTTP and over gRPC.

use bytes::Bytes;
use fleetcap_proto::{LimitName, whole_millis};
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};

use crate::{
    Abort, Cap, Reason, RunError,
    outcome::{ABORTED, GRPC_STATUS, REJECTED, RETRY_AFTER_MS},
};

/// The OpenAI and Anthropic clients obey it. They would otherwise retry any 5xx.
pub const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
const CAP: HeaderName = HeaderName::from_static("fleetcap-cap");
const LIMIT: HeaderName = HeaderName::from_static("fleetcap-limit");

const INVALID_ARGUMENT: u16 = 3;
const DEADLINE_EXCEEDED: u16 = 4;
const RESOURCE_EXHAUSTED: u16 = 8;
const INTERNAL: u16 = 13;
const UNAVAILABLE: u16 = 14;

struct Verdict {
    status: StatusCode,
    grpc_code: u16,
    retry_helps: bool,
}

fn verdict(error: &RunError, full_status: StatusCode) -> Verdict {
    let (status, grpc_code, retry_helps) = match error {
        RunError::Refused(refusal) => match refusal.reason() {
            Reason::Full | Reason::QueueFull | Reason::WaitTimeout => (full_status, RESOURCE_EXHAUSTED, true),
            Reason::Paused | Reason::RateExceeded => {
                (StatusCode::TOO_MANY_REQUESTS, RESOURCE_EXHAUSTED, true)
            }
            Reason::Deadline => (StatusCode::GATEWAY_TIMEOUT, DEADLINE_EXCEEDED, false),
            Reason::NoLease | Reason::NoAnswer | Reason::ShuttingDown => {
                (StatusCode::SERVICE_UNAVAILABLE, UNAVAILABLE, true)
            }
            Reason::InvalidKey | Reason::CostTooHigh | Reason::InvalidCost => {
                (StatusCode::BAD_REQUEST, INVALID_ARGUMENT, false)
            }
            Reason::UnknownLimit | Reason::UnknownClass | Reason::Unauthorized => {
                (StatusCode::INTERNAL_SERVER_ERROR, INTERNAL, false)
            }
        },
        // The other side may still be working on it, and a retry would run beside it.
        RunError::Aborted(Abort::TimedOut) => (StatusCode::GATEWAY_TIMEOUT, DEADLINE_EXCEEDED, false),
        RunError::Aborted(Abort::LeaseLost) => (StatusCode::SERVICE_UNAVAILABLE, UNAVAILABLE, false),
    };
    Verdict { status, grpc_code, retry_helps }
}

/// The header that marks it, and its word.
fn marker(error: &RunError) -> (HeaderName, &'static str) {
    match error {
        RunError::Refused(refusal) => (REJECTED, refusal.reason().as_str()),
        RunError::Aborted(abort) => (ABORTED, abort.as_str()),
    }
}

fn cap_of(error: &RunError) -> Option<&'static str> {
    if let RunError::Refused(refusal) = error { refusal.cap().map(Cap::as_str) } else { None }
}

/// `None` for a name that no limit can have, which may be any text.
fn limit_of(error: &RunError) -> Option<HeaderValue> {
    let RunError::Refused(refusal) = error else { return None };
    refusal.limit().parse::<LimitName>().ok()?.as_str().try_into().ok()
}

pub fn for_error(error: RunError, grpc: bool, full_status: StatusCode) -> Response<Bytes> {
    let (Verdict { status, retry_helps, .. }, (header, reason)) =
        (verdict(&error, full_status), marker(&error));
    let mut response = Response::new(Bytes::new());
    if grpc {
        *response.headers_mut() = grpc_status(&error);
    } else {
        let title = status.canonical_reason().unwrap_or(reason);
        let mut problem = serde_json::json!({ "title": title, "status": status.as_u16(), "detail": error.to_string(), "reason": reason });
        if let RunError::Refused(refusal) = &error {
            problem["limit"] = refusal.limit().into();
        }
        response.headers_mut().extend(limit_of(&error).map(|limit| (LIMIT, limit)));
        if let Some(cap) = cap_of(&error) {
            problem["cap"] = cap.into();
            response.headers_mut().insert(CAP, HeaderValue::from_static(cap));
        }
        (*response.status_mut(), *response.body_mut()) = (status, format!("{problem}\n").into());
        response.headers_mut().insert(header, HeaderValue::from_static(reason));
    }
    let content_type = if grpc { "application/grpc" } else { "application/problem+json" };
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    let (name, value) = if retry_helps { (RETRY_AFTER, "1") } else { (SHOULD_RETRY, "false") };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    match error {
        RunError::Refused(refusal) => {
            if let Some(wait) = refusal.retry_after().map(|wait| whole_millis(wait).max(1)) {
                response.headers_mut().insert(RETRY_AFTER, wait.div_ceil(1_000).into());
                response.headers_mut().insert(RETRY_AFTER_MS, wait.into());
            }
            response.extensions_mut().insert(refusal);
        }
        RunError::Aborted(abort) => drop(response.extensions_mut().insert(abort)),
    }
    response
}

/// Trailers, or the headers of a response that has nothing else.
pub fn grpc_status(error: &RunError) -> HeaderMap {
    let (header, reason) = marker(error);
    // Only our own words, which need no percent-encoding.
    let message = match error {
        RunError::Refused(refusal) => {
            format!("the limit refused the call ({reason}): {}", refusal.explanation())
        }
        RunError::Aborted(abort) => abort.to_string(),
    };
    let code = verdict(error, StatusCode::OK).grpc_code;
    let mut headers =
        HeaderMap::from_iter([(header, HeaderValue::from_static(reason)), (GRPC_STATUS, code.into())]);
    headers.extend(limit_of(error).map(|limit| (LIMIT, limit)));
    headers.extend(cap_of(error).map(|cap| (CAP, HeaderValue::from_static(cap))));
    headers.extend(
        message.try_into().map(|message: HeaderValue| (HeaderName::from_static("grpc-message"), message)),
    );
    headers
}
