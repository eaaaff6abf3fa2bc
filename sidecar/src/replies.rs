//! The sidecar's own answers, for what is neither a refusal nor the upstream's reply.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use tower::BoxError;

pub type AnyBody = UnsyncBoxBody<Bytes, BoxError>;

#[derive(Clone, Copy)]
pub struct Problem {
    status: StatusCode,
    grpc_code: u16,
    reason: &'static str,
    detail: &'static str,
}

const fn problem(status: StatusCode, grpc_code: u16, reason: &'static str, detail: &'static str) -> Problem {
    Problem { status, grpc_code, reason, detail }
}

pub const NO_ROUTE: Problem =
    problem(StatusCode::NOT_FOUND, 12, "no_route", "no route has a prefix that fits this path");
pub const NO_TUNNELS: Problem = problem(
    StatusCode::METHOD_NOT_ALLOWED,
    12,
    "bad_method",
    "this is not a forward proxy; use it as the base URL",
);
pub const POST_ONLY: Problem =
    problem(StatusCode::METHOD_NOT_ALLOWED, 12, "bad_method", "ask for a permit with POST");
pub const DOT_SEGMENT: Problem = problem(
    StatusCode::BAD_REQUEST,
    3,
    "bad_path",
    "a path with .. in it could leave its route; resolve it first",
);
pub const LONG_PATH: Problem = problem(StatusCode::URI_TOO_LONG, 3, "bad_path", "the path is too long");
pub const BAD_KEY: Problem =
    problem(StatusCode::BAD_REQUEST, 3, "bad_key", "the key's header must appear once, in UTF-8");
pub const UNREACHABLE: Problem = problem(
    StatusCode::BAD_GATEWAY,
    14,
    "upstream_unreachable",
    "no connection to the upstream could be made; the call was not sent",
);
pub const FAILED: Problem = problem(
    StatusCode::BAD_GATEWAY,
    14,
    "upstream_failed",
    "the upstream gave no valid answer; the call may have been sent",
);

impl Problem {
    pub fn respond(self, grpc: bool) -> Response<AnyBody> {
        let Self { status, grpc_code, reason, detail } = self;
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
    }
}

pub fn text(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response<AnyBody> {
    let mut response = Response::new(Full::new(body.into()).map_err(Into::into).boxed_unsync());
    *response.status_mut() = status;
    *response.headers_mut() = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
    response
}
