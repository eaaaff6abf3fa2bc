//! Keeps other sites' pages out. One that pointed its own name at this node's address could read all that it serves.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{StatusCode, header::HOST, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};

pub async fn refuse_foreign(State(own): State<Arc<[String]>>, request: Request, next: Next) -> Response {
    let is_own = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.parse::<IpAddr>().is_ok()
            || own.iter().map(String::as_str).chain(["localhost"]).any(|name| name.eq_ignore_ascii_case(host))
    };
    // A browser always names a host.
    let named = request.headers().get(HOST).map(|host| Authority::try_from(host.as_bytes()));
    if named
        .or_else(|| request.uri().authority().cloned().map(Ok))
        .is_none_or(|authority| authority.is_ok_and(is_own))
    {
        return next.run(request).await;
    }
    let remedy =
        "this node is not known by that name; use its address, or start it with --http-host or --auth-file\n";
    (StatusCode::MISDIRECTED_REQUEST, remedy).into_response()
}
