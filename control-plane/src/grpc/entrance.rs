//! What every call passes first: the protocol's version, and the caller's role.

use std::sync::Arc;

use axum::{
    Extension,
    body::Body,
    extract::{Request, State},
    http::HeaderValue,
    middleware::Next,
    response::Response,
};
use fleetcap_proto::version;
use http_body_util::BodyExt;
use tonic::Status;

use crate::{
    auth::{Pass, Role, Role::*, Visitor},
    runtime::node::Node,
};

/// `None` means anyone at all. What is not listed is for admins.
fn roles_for(path: &str) -> Option<&'static [Role]> {
    Some(match path.trim_start_matches('/').split_once('/').unwrap_or_default() {
        ("grpc.health.v1.Health", _) => return None,
        ("grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection", _) => {
            &[Viewer, Admin, Agent, Peer]
        }
        ("fleetcap.internal.v1.PeerService", _) => &[Peer],
        ("fleetcap.v1.LeaseService", "Hold") => &[Agent, Admin],
        (
            "fleetcap.v1.LimitService",
            "GetLimit" | "ListLimits" | "WatchLimits" | "AdviseLimit" | "ListHistory",
        )
        | ("fleetcap.v1.LeaseService", "ListLeases")
        | ("fleetcap.v1.ClusterService", "GetStatus") => &[Viewer, Admin],
        _ => &[Admin],
    })
}

pub async fn check(
    State(node): State<Arc<Node>>,
    Extension(visitor): Extension<Visitor>,
    mut request: Request,
    next: Next,
) -> Response {
    let mut response = match admit(&node, &visitor, &request) {
        Ok(pass) => {
            request.extensions_mut().insert(pass.clone());
            // A stream counts against its caller until it has ended.
            next.run(request).await.map(|body| Body::new(body.map_frame(move |frame| (&pass, frame).1)))
        }
        Err(denial) => denial.into_http(),
    };
    response.headers_mut().insert(version::HEADER, HeaderValue::from_static(version::SPOKEN));
    response
}

fn admit(node: &Node, visitor: &Visitor, request: &Request) -> Result<Pass, Status> {
    if let Some(theirs) = request.headers().get(version::HEADER) {
        version::check(theirs.to_str().unwrap_or_default()).map_err(Status::failed_precondition)?;
    }
    roles_for(request.uri().path())
        .map_or(Ok(Pass::default()), |roles| node.guard.admit(request.headers(), visitor, roles))
}
