//! What every call passes first: the protocol's version, and the caller's role.

use std::sync::Arc;

use axum::{
    Extension,
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use fleetcap_proto::{
    Version,
    version::{self, Spoken},
};
use http_body_util::BodyExt;
use tonic::{Status, metadata::MetadataMap};

use crate::{
    auth::{
        Pass, RELAYED,
        Role::{self, *},
        Visitor,
    },
    replica::upgrade,
    runtime::node::Node,
};

const PEER_SERVICE: &str = "fleetcap.internal.v1.PeerService";

/// `None` means anyone at all. What is not listed is for admins.
fn roles_for(path: &str) -> Option<&'static [Role]> {
    Some(match path.trim_start_matches('/').split_once('/').unwrap_or_default() {
        ("grpc.health.v1.Health", _) => return None,
        ("grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection", _) => {
            &[Viewer, Admin, Agent, Peer]
        }
        (PEER_SERVICE, _) => &[Peer],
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
    response.headers_mut().insert(version::HEADER, Spoken::OURS.into());
    response
}

fn admit(node: &Node, visitor: &Visitor, request: &Request) -> Result<Pass, Status> {
    let spoken =
        request.headers().get(version::HEADER).map(|it| it.to_str().unwrap_or_default().parse::<Spoken>());
    let spoken = spoken.transpose().map_err(Status::failed_precondition)?;
    spoken.map_or(Ok(()), Spoken::check).map_err(Status::failed_precondition)?;
    let path = request.uri().path();
    let mut pass = roles_for(path)
        .map_or(Ok(Pass::default()), |roles| node.guard.admit(request.headers(), visitor, roles))?;
    let Some(spoken) = spoken else { return Ok(pass) };
    // An older relay would drop what it does not know from an agent's messages, and from the leader's.
    if path.trim_start_matches('/').starts_with(PEER_SERVICE)
        || path.ends_with("/Hold") && request.headers().contains_key(RELAYED)
    {
        upgrade::check_supports(spoken.newest, *node.cluster_version.borrow())?;
    }
    pass.oldest_version = spoken.oldest;
    Ok(pass)
}

/// The newest version that the sender of a request or a response supports.
pub fn newest_version(metadata: &MetadataMap) -> Version {
    let spoken = metadata.get(version::HEADER).and_then(|value| value.to_str().ok()?.parse::<Spoken>().ok());
    spoken.map_or(Version::FIRST, |spoken| spoken.newest)
}
