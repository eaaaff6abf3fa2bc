//! Bad input gets a clear error and changes nothing.

use fleetcap_proto::{
    internal::{DeliverRequest, IdentifyRequest, peer_service_client::PeerServiceClient},
    v1::{lease_service_client::LeaseServiceClient, limit_service_client::LimitServiceClient, *},
};
use fleetcap_tests::real::*;
use protobuf::Message as _;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::{FLEETCAP, take};

/// Speaks the lease protocol by hand.
struct RawAgent {
    requests: mpsc::Sender<HoldRequest>,
    responses: Streaming<HoldResponse>,
    term: u64,
}

impl RawAgent {
    async fn connect(node: &Node) -> Self {
        let (requests, unsent) = mpsc::channel(64);
        let mut client = LeaseServiceClient::new(channel(&node.grpc));
        let responses = client.hold(ReceiverStream::new(unsent)).await.unwrap().into_inner();
        let mut agent = Self { requests, responses, term: 0 };
        let Ok(ToAgent::Hello(hello)) = agent.next().await else { panic!("the leader speaks first") };
        agent.term = hello.term;
        agent
    }

    async fn attach(node: &Node, holdings: Vec<Holding>) -> Self {
        let agent = Self::connect(node).await;
        let attach = Attach {
            program: String::new(),
            sends_claims: false,
            agent_id: fastrand::u64(..),
            pod: "raw".into(),
            term: agent.term,
            epoch: 1,
            holdings,
            capabilities: None,
        };
        agent.send(ToLeader::Attach(attach)).await;
        agent
    }

    async fn open(node: &Node) -> (Self, u64) {
        let mut agent = Self::attach(node, Vec::new()).await;
        agent.send(ToLeader::Open(Open { limit: LIMIT.into() })).await;
        let Ok(ToAgent::Opened(opened)) = agent.next().await else { panic!("no lease") };
        (agent, opened.terms.unwrap().lease_id)
    }

    async fn send(&self, message: ToLeader) -> bool {
        self.requests.send(HoldRequest { message: Some(message) }).await.is_ok()
    }

    async fn next(&mut self) -> Result<ToAgent, Status> {
        Ok(within(self.responses.message()).await?.unwrap().message.unwrap())
    }

    async fn is_refused(&mut self, code: Code, words: &str) {
        let status = loop {
            if let Err(status) = self.next().await {
                break status;
            }
        };
        assert!(status.code() == code && status.message().contains(words), "{status}");
    }
}

#[tokio::test]
async fn bad_settings_are_refused_by_name_and_change_nothing() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    let before = fleet.set_cap(5).await;
    let follower = &fleet.cluster.nodes[(fleet.cluster.leader().await.unwrap() + 1) % 3];
    let mut service = LimitServiceClient::new(channel(&follower.grpc));
    let good = || SetLimitRequest { name: LIMIT.into(), max_concurrent: Some(9), ..Default::default() };
    let with = |classes| SetLimitRequest { classes, ..good() };
    let class = |name: &str, reserved, lendable| Class {
        name: name.into(),
        reserved: Some(reserved),
        lendable: Some(lendable),
        ..Default::default()
    };
    let odd = |seconds, nanos| Some(prost_types::Duration { seconds, nanos });
    let cases = [
        (SetLimitRequest { name: "new".into(), ..Default::default() }, "max_concurrent: it is required"),
        (
            SetLimitRequest { max_concurrent: Some(-5i32 as u32), ..good() },
            "max_concurrent: 4294967291 is too large",
        ),
        (SetLimitRequest { name: String::new(), ..good() }, "name: it is empty"),
        (SetLimitRequest { name: "Fraud Vendor".into(), ..good() }, "contains 'F'"),
        (SetLimitRequest { name: "x".repeat(9_000), ..good() }, "name: it is 9000 bytes long"),
        (
            SetLimitRequest { lease_ttl: odd(0, 999_000_000), ..good() },
            "lease_ttl: 0.999s is not allowed; use 1s to",
        ),
        (SetLimitRequest { lease_ttl: odd(i64::MAX, i32::MAX), ..good() }, "lease_ttl:"),
        (SetLimitRequest { grace: odd(-1, 0), ..good() }, "grace: -1s is not allowed"),
        (SetLimitRequest { grace: odd(1, 1), ..good() }, "whole milliseconds"),
        (SetLimitRequest { on_outage: Some("keep".into()), ..good() }, "on_outage: \"keep\" is unknown"),
        (SetLimitRequest { clear: vec!["name".into()], ..good() }, "clear: \"name\" cannot be cleared"),
        (SetLimitRequest { clear: vec!["grace".into()], grace: seconds(1), ..good() }, "clear: \"grace\""),
        (
            SetLimitRequest { mode: Some("dry".into()), ..good() },
            "mode: \"dry\" is unknown; use enforce or observe",
        ),
        (with(vec![class("Web", 0, 0)]), "classes.name: \"Web\" contains 'W'"),
        (with(vec![class("web", 2, 3)]), "classes.web.lendable: 3 is too large; use 0 to 2"),
        (with(vec![Class { max: Some(1), ..class("web", 2, 0) }]), "classes.web.reserved: 2 is too large"),
        (with(vec![Class { share: Some(0), ..class("web", 0, 0) }]), "classes.web.share: 0 is too small"),
        (with(vec![class("web", 0, 0); 2]), "\"web\" appears twice"),
        (with(vec![class("web", 0, 0); 17]), "use at most 16"),
        (
            with(vec![class("web", 5, 0), class("jobs", 5, 5)]),
            "they reserve 10 permits, and max_concurrent is 9",
        ),
        (SetLimitRequest { per_key_max: Some(u32::MAX), ..good() }, "per_key_max: 4294967295 is too large"),
        (SetLimitRequest { key_overrides: [(String::new(), 1)].into(), ..good() }, "a key is 1 to 256 bytes"),
        (
            SetLimitRequest { key_overrides: (0..4_000).map(|n| (n.to_string(), 1)).collect(), ..good() },
            "use at most 24576",
        ),
    ];
    for (request, words) in cases {
        let status = service.set_limit(request).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(words), "{status}");
    }
    let oversized =
        service.set_limit(SetLimitRequest { name: "x".repeat(1 << 20), ..good() }).await.unwrap_err();
    assert!(oversized.code() == Code::OutOfRange && oversized.message().contains("65536"), "{oversized}");
    assert_eq!(
        service.list_limits(ListLimitsRequest::default()).await.unwrap().into_inner().limits,
        [before]
    );
}

#[tokio::test]
async fn a_misbehaving_agent_loses_its_stream_and_takes_nobody_elses_permits() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(5).await;
    let (_client, honest) = fleet.embed("honest").await;
    let calls = take(&honest, 5).await;
    let theirs = fleet.limit().await.leases[0].id;

    for node in &fleet.cluster.nodes {
        type Misdeed = fn(u64, u64) -> ToLeader;
        let cases: [(Misdeed, &str); 7] = [
            (
                |own, _| ToLeader::Return(Return { lease_id: own, permits: 3, ..Default::default() }),
                "3 is more than the 0",
            ),
            (
                |_, theirs| ToLeader::Return(Return { lease_id: theirs, permits: 1, ..Default::default() }),
                "not attached",
            ),
            (|_, theirs| ToLeader::Close(Close { lease_id: theirs, spent: Vec::new() }), "not attached"),
            (|own, _| ToLeader::Borrow(Borrow { lease_id: own, slot: 9, ..Default::default() }), "slot"),
            (
                |own, _| ToLeader::Report(Report { lease_id: own, demand: f32::NAN, ..Default::default() }),
                "demand",
            ),
            (|_, _| ToLeader::Open(Open { limit: LIMIT.into() }), "already has a lease"),
            (|_, _| ToLeader::Attach(Attach::default()), "only once"),
        ];
        for (misdeed, words) in cases {
            let (mut agent, own) = RawAgent::open(node).await;
            agent.send(misdeed(own, theirs)).await;
            agent.is_refused(Code::InvalidArgument, words).await;
        }
        let mut thief = RawAgent::attach(node, vec![Holding { lease_id: theirs, slot: 0, permits: 0 }]).await;
        thief.is_refused(Code::InvalidArgument, "another agent's").await;

        let mut wordy = RawAgent::connect(node).await;
        wordy.send(ToLeader::Open(Open { limit: "x".repeat(2 << 20) })).await;
        wordy.is_refused(Code::OutOfRange, "too large").await;

        let (mut flooder, lease_id) = RawAgent::open(node).await;
        for _ in 0..1_000_000 {
            if !flooder.send(ToLeader::Report(Report { lease_id, ..Default::default() })).await {
                break;
            }
        }
        flooder.is_refused(Code::ResourceExhausted, "requests a second").await;
    }
    let limit = fleet.limit().await;
    assert_eq!((limit.granted(), limit.leases[0].permits()), (5, 5));
    assert!(calls.iter().all(|call| !call.is_lost()));
}

#[tokio::test]
async fn what_no_peer_would_send_does_not_stop_a_node() {
    use raft::prelude::{Message, MessageType::*};
    let fleet = Fleet::start(FLEETCAP, 3).await;
    let leader = &fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()];
    let mut peer = PeerServiceClient::new(channel(&leader.grpc));
    let identity = peer.identify(IdentifyRequest {}).await.unwrap().into_inner().identity.unwrap();
    let (to, cluster) = (identity.raft_id, identity.cluster.unwrap());
    let from = cluster.founders.iter().find(|founder| founder.raft_id != to).unwrap().raft_id;
    let term = node_metric(leader, "fleetcap_raft_term").await.unwrap() as u64;
    let mut deliver = async |cluster_id, bytes| {
        peer.deliver(DeliverRequest { cluster_id, messages: vec![bytes], sender: None }).await
    };

    for msg_type in [MsgPropose, MsgReadIndex, MsgSnapshot, MsgHeartbeat, MsgAppendResponse, MsgHup] {
        let message = Message { msg_type, to, from, term, commit: 999, index: 999, ..Default::default() };
        deliver(cluster.id, message.write_to_bytes().unwrap()).await.unwrap();
    }
    assert_eq!(deliver(!cluster.id, Vec::new()).await.unwrap_err().code(), Code::FailedPrecondition);
    // A sender whose stale name has led it here must learn of that, or it would keep the connection.
    let astray = Message { msg_type: MsgHeartbeat, to: from, from: to, term, ..Default::default() };
    let refusal = deliver(cluster.id, astray.write_to_bytes().unwrap()).await.unwrap_err();
    assert!(refusal.message().contains("the node at that address is"), "{refusal}");
    let unknown_type = vec![0x08, 0x7f];
    // RUSTSEC-2024-0437 is about unknown fields that are groups nested without end.
    let nested_groups = [0xa3, 0x06].repeat(100_000);
    for bytes in [unknown_type, nested_groups] {
        assert_eq!(deliver(cluster.id, bytes).await.unwrap_err().code(), Code::InvalidArgument);
    }
    fleet.set_cap(1).await;
    assert_eq!(node_metric(leader, "fleetcap_raft_term").await, Some(term as f64));
}
