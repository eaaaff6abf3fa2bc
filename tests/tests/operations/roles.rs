//! Every RPC and every route, with every role, no credential and wrong ones, on the leader and through a follower.

use fleetcap_proto::v1;
use fleetcap_tests::real::{pki::Authority, secured::*, *};
use fleetcap_transport::Channel;
use prost::Message;
use tonic::{Code, Request, client::Grpc};

use crate::FLEETCAP;

const ADMINS: &str = "admin";
const READERS: &str = "admin viewer";
const PEERS: &str = "node.example";
const ALL_KNOWN: &str = "admin viewer agent pod.example node.example";
const STRANGERS: [&str; 3] = ["nobody", "wrong", "stranger.example"];

const RPCS: &[(&str, &str)] = &[
    ("fleetcap.v1.LimitService/SetLimit", ADMINS),
    ("fleetcap.v1.LimitService/GetLimit", READERS),
    ("fleetcap.v1.LimitService/ListLimits", READERS),
    ("fleetcap.v1.LimitService/DeleteLimit", ADMINS),
    ("fleetcap.v1.LimitService/ResumeLimit", ADMINS),
    ("fleetcap.v1.LimitService/ApplyLimits", ADMINS),
    ("fleetcap.v1.LimitService/ListHistory", READERS),
    ("fleetcap.v1.LimitService/AdviseLimit", READERS),
    ("fleetcap.v1.LimitService/WatchLimits", READERS),
    ("fleetcap.v1.LeaseService/Hold", "admin agent pod.example"),
    ("fleetcap.v1.LeaseService/ListLeases", READERS),
    ("fleetcap.v1.LeaseService/EvictLease", ADMINS),
    ("fleetcap.v1.ClusterService/GetStatus", READERS),
    ("fleetcap.v1.ClusterService/AddMember", ADMINS),
    ("fleetcap.v1.ClusterService/RemoveMember", ADMINS),
    ("fleetcap.v1.ClusterService/TransferLeader", ADMINS),
    ("fleetcap.v1.ClusterService/Backup", ADMINS),
    ("fleetcap.internal.v1.PeerService/Identify", PEERS),
    ("fleetcap.internal.v1.PeerService/Deliver", PEERS),
    ("fleetcap.internal.v1.PeerService/Enrol", PEERS),
    ("fleetcap.internal.v1.PeerService/DeliverSnapshot", PEERS),
    ("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", ALL_KNOWN),
    ("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", ALL_KNOWN),
];
const ROUTES: &[&str] = &["/metrics", "/", "/dashboard/main.js", "/dashboard/style.css", "/dashboard/events"];

/// Sends one message, whose first field is a name where it has one, so that the call gets as far as the leader.
async fn call(channel: Channel, rpc: &str, relayed_for: Option<&str>) -> Code {
    let named = [
        "SetLimit",
        "GetLimit",
        "DeleteLimit",
        "ResumeLimit",
        "AdviseLimit",
        "RemoveMember",
        "TransferLeader",
    ]
    .iter()
    .any(|it| rpc.ends_with(it));
    let mut request = Request::new(tokio_stream::once(v1::GetLimitRequest {
        name: if named { "none".into() } else { String::new() },
    }));
    relayed_for.map(|caller| request.metadata_mut().insert("fleetcap-relayed", caller.parse().unwrap()));
    let mut client = Grpc::new(channel);
    client.ready().await.unwrap();
    let outcome = client.streaming(
        request,
        format!("/{rpc}").parse().unwrap(),
        tonic_prost::ProstCodec::<_, ()>::default(),
    );
    within(outcome).await.map_or_else(|status| status.code(), |_| Code::Ok)
}

async fn start() -> (Secured, usize) {
    let secured = Secured::start(FLEETCAP, 3).await;
    for name in ["pod.example", "stranger.example"] {
        secured.authority.issue(&[name]);
    }
    let leader = secured.fleet.cluster.leader().await.unwrap();
    (secured, leader)
}

#[test]
fn the_table_has_every_public_rpc() {
    for file in prost_types::FileDescriptorSet::decode(v1::DESCRIPTORS).unwrap().file {
        for (service, method) in
            file.service.iter().flat_map(|service| service.method.iter().map(move |method| (service, method)))
        {
            let rpc = format!("{}.{}/{}", file.package(), service.name(), method.name());
            assert!(RPCS.iter().any(|(listed, _)| *listed == rpc), "{rpc}");
        }
    }
}

#[tokio::test]
async fn each_rpc_and_route_lets_in_its_roles_and_nobody_else() {
    let (secured, leader) = start().await;
    for node in [leader, (leader + 1) % 3].map(|node| &secured.fleet.cluster.nodes[node]) {
        for who in ALL_KNOWN.split(' ').chain(STRANGERS) {
            let channel = secured.channel(who, &node.grpc);
            let denial =
                if STRANGERS.contains(&who) { Code::Unauthenticated } else { Code::PermissionDenied };
            for (rpc, allowed) in RPCS {
                let code = call(channel.clone(), rpc, None).await;
                let served = [Code::Ok, Code::InvalidArgument, Code::NotFound, Code::FailedPrecondition]
                    .contains(&code);
                assert!(
                    if allowed.split(' ').any(|it| it == who) { served } else { code == denial },
                    "{who} {rpc}: {code:?}"
                );
            }
            assert_eq!(call(channel, "grpc.health.v1.Health/Check", None).await, Code::Ok);

            let guarded = if READERS.contains(who) {
                200
            } else if STRANGERS.contains(&who) {
                401
            } else {
                403
            };
            for (path, status) in
                ROUTES.iter().map(|path| (*path, guarded)).chain([("/healthz", 200), ("/readyz", 200)])
            {
                let head = secured.https_head(who, &node.http, path, "").await.unwrap();
                assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{who} {path}: {head}");
            }
        }
    }
    assert!(secured.fleet.cluster.nodes.iter().all(|node| !node.log().contains("hunter2")));
}

#[tokio::test]
async fn only_a_peer_speaks_for_another_and_then_only_with_that_ones_rights() {
    let (secured, leader) = start().await;
    let address = &secured.fleet.cluster.nodes[leader].grpc;
    for (who, relayed_for, code) in [
        ("node.example", "admin", Code::NotFound),
        ("node.example", "viewer", Code::PermissionDenied),
        ("node.example", "", Code::Unauthenticated),
        ("agent", "admin", Code::PermissionDenied),
        ("nobody", "admin", Code::Unauthenticated),
    ] {
        assert_eq!(
            call(secured.channel(who, address), "fleetcap.v1.LimitService/DeleteLimit", Some(relayed_for))
                .await,
            code,
            "{who}"
        );
    }

    let forger = Authority::default();
    for (forged, kind) in forger.issue(&NODE_NAMES).iter().zip(["pem", "key"]) {
        std::fs::copy(forged, secured.authority.path(&format!("forger.{kind}"))).unwrap();
    }
    let mut client = fleetcap_proto::internal::peer_service_client::PeerServiceClient::new(
        secured.channel("forger", address),
    );
    assert!(client.identify(fleetcap_proto::internal::IdentifyRequest {}).await.is_err());
}
