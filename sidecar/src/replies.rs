//! The sidecar's own answers, for what is neither a refusal nor the upstream's reply.

use bytes::Bytes;
use fleetcap_sdk::layer::internal::SHOULD_RETRY;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use tower::BoxError;

use crate::http1::Spelling;

pub type AnyBody = UnsyncBoxBody<Bytes, BoxError>;
pub type Reply = Response<AnyBody>;

#[derive(Clone, Copy, Debug)]
pub struct Problem {
    status: StatusCode,
    grpc_code: u16,
    reason: &'static str,
    detail: &'static str,
    retry_helps: bool,
}

const fn problem(status: StatusCode, grpc_code: u16, reason: &'static str, detail: &'static str) -> Problem {
    Problem { status, grpc_code, reason, detail, retry_helps: false }
}

const fn no_route(detail: &'static str) -> Problem {
    problem(StatusCode::NOT_FOUND, 12, "no_route", detail)
}

const fn not_sent(detail: &'static str) -> Problem {
    Problem { retry_helps: true, ..problem(StatusCode::BAD_GATEWAY, 14, "upstream_unreachable", detail) }
}

pub const fn bad_request(detail: &'static str) -> Problem {
    problem(StatusCode::BAD_REQUEST, 3, "bad_request", detail)
}

pub const BAD_COST: Problem = problem(
    StatusCode::BAD_REQUEST,
    3,
    "invalid_cost",
    "Fleetcap-Cost must appear once, with a whole number; the permit is still held",
);
pub const NO_ROUTE: Problem = no_route("no route has a prefix that fits this path");
pub const NO_HOST: Problem = no_route(
    "no route has this host as its upstream; send calls to other hosts directly, such as with NO_PROXY",
);
pub const OUTSIDE_ROUTE: Problem =
    no_route("this host's routes reach only the paths under their upstream's URL");
pub const BAD_DETOUR: Problem = no_route("this link was not given out since the sidecar last started");
pub const NO_PERMIT: Problem = problem(
    StatusCode::NOT_FOUND,
    5,
    "no_permit",
    "no such permit is held; it may have been released or lost",
);
const NO_TUNNELS: Problem = problem(
    StatusCode::METHOD_NOT_ALLOWED,
    12,
    "bad_method",
    "calls inside a CONNECT tunnel cannot be counted; ask for http:// and fleetcap adds TLS",
);
pub const POST_ONLY: Problem = problem(
    StatusCode::METHOD_NOT_ALLOWED,
    12,
    "bad_method",
    "ask for a permit with POST, and release it with DELETE to its Location",
);
pub const DOT_SEGMENT: Problem = problem(
    StatusCode::BAD_REQUEST,
    3,
    "bad_path",
    "a path with .. in it could leave its route; resolve it first",
);
pub const HEAD_TOO_LARGE: Problem = problem(
    StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
    3,
    "head_too_large",
    "the request's target and headers are over 64 KiB",
);
pub const BAD_KEY: Problem =
    problem(StatusCode::BAD_REQUEST, 3, "bad_key", "the key's header must appear once, in UTF-8");
pub const BAD_CLASS: Problem =
    problem(StatusCode::BAD_REQUEST, 3, "bad_class", "the class's header must appear once, in UTF-8");
pub const BAD_NOTIFY: Problem = bad_request("Fleetcap-Notify must appear once, and say wanted");
pub const BAD_OUTCOME: Problem = bad_request(
    "Fleetcap-Outcome must appear once, and say ok, pushed_back, failed or timed_out; the permit is still held",
);
pub const UNREACHABLE: Problem =
    not_sent("no connection to the upstream would take the call; the call was not sent");
pub const NOT_KEPT: Problem = not_sent(
    "the upstream turned the call away before it began, and over 1 MiB of the body was gone; the call was not sent",
);
pub const TOO_LATE: Problem =
    not_sent("connecting to the upstream outlasted the rate's window, or the lease; the call was not sent");
pub const FAILED: Problem = problem(
    StatusCode::BAD_GATEWAY,
    14,
    "upstream_failed",
    "the upstream gave no valid answer; the call may have been sent",
);

/// Clients show only the status line of a refused `CONNECT`, so that says why.
pub fn no_tunnels() -> Reply {
    let mut reply = NO_TUNNELS.respond(false);
    reply.extensions_mut().insert(Spelling::with_reason(NO_TUNNELS.detail));
    reply
}

impl Problem {
    pub fn respond(self, grpc: bool) -> Reply {
        let Self { status, grpc_code, reason, detail, retry_helps } = self;
        let mut response = if grpc {
            let mut response = text(StatusCode::OK, "application/grpc", "");
            response.headers_mut().insert("grpc-status", grpc_code.into());
            response.headers_mut().insert("grpc-message", HeaderValue::from_static(detail));
            response
        } else {
            let body = serde_json::json!({ "title": status.canonical_reason(), "status": status.as_u16(), "detail": detail, "reason": reason });
            text(status, "application/problem+json", format!("{body}\n"))
        };
        response.headers_mut().insert("fleetcap-error", HeaderValue::from_static(reason));
        response
            .headers_mut()
            .extend((!retry_helps).then_some((SHOULD_RETRY, HeaderValue::from_static("false"))));
        response
    }
}

pub fn text(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut response = Response::new(full(body.into()));
    *response.status_mut() = status;
    *response.headers_mut() = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
    response
}

pub fn full(body: Bytes) -> AnyBody {
    Full::new(body).map_err(Into::into).boxed_unsync()
}
