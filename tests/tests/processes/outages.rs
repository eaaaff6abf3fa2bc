//! The control plane, or the way to it, fails.

use std::time::Duration;

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_sdk::{Abort, Client, Reason, RunError};
use fleetcap_tests::real::{
    proxy::{Mode, Proxy},
    *,
};
use rustix::process::Signal;

use crate::{FLEETCAP, take, until_refused};

/// No lease runs out during a test, however slow the machine. The simulator checks how long recovery takes.
async fn set_lasting(fleet: &Fleet, cap: u32) {
    fleet
        .set(SetLimitRequest { max_concurrent: Some(cap), lease_ttl: seconds(300), ..Default::default() })
        .await;
}

async fn lease_ids(fleet: &Fleet) -> Vec<u64> {
    let attached =
        fleet.limit_when("all to attach", |limit| limit.leases.iter().all(|lease| lease.state == "active"));
    attached.await.leases.iter().map(|lease| lease.id).collect()
}

/// Waits until each lease has been renewed since this was called.
async fn until_renewed(fleet: &Fleet) {
    let began = std::time::Instant::now();
    let age = |lease: &fleetcap_proto::v1::Lease| Duration::try_from(lease.since_renewal.unwrap()).unwrap();
    wait_for("renewals", async || {
        let waited = began.elapsed();
        fleet
            .limit()
            .await
            .leases
            .iter()
            .all(|lease| lease.state == "active" && age(lease) < waited)
            .then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_grant_lost_with_its_stream_is_counted_right_after_reconnecting() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let proxy = Proxy::start(fleet.cluster.addresses()).await;
    set_lasting(&fleet, 10).await;
    let (client, bulkhead) = embed_at(proxy.address.as_str(), "pod").await;
    drop(take(&bulkhead, 10).await);
    // Leaves a high ceiling behind, so that the grants below need only the one message.
    fleet.set_cap(4).await;
    fleet.limit_when("the lowering", |limit| limit.enforced()).await;
    let lease = lease_ids(&fleet).await;

    proxy.set(Mode::NoReplies);
    fleet.set_cap(10).await;
    let tries: Vec<_> = (0..10).map(|_| bulkhead.try_acquire()).collect();
    fleet.limit_when("the grant", |limit| limit.granted() == 10).await;
    drop(tries);
    assert_eq!(metric(&client.metrics(), "fleetcap_permits{limit=\"vendor\"}"), Some(4.0));
    proxy.forget_connections();

    let _all = take(&bulkhead, 10).await;
    assert_eq!(bulkhead.acquire().await.unwrap_err().reason(), Reason::Full);
    assert_eq!((fleet.limit().await.granted(), lease_ids(&fleet).await), (10, lease));
}

#[tokio::test]
async fn without_a_quorum_pods_stop_at_their_deadline_or_carry_on_under_hold() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_brief(5).await;
    let (name, on_outage) = ("held".into(), Some("hold".into()));
    let held = SetLimitRequest {
        name,
        on_outage,
        max_concurrent: Some(5),
        lease_ttl: seconds(1),
        ..Default::default()
    };
    fleet.limits().await.set_limit(SetLimitRequest { grace: seconds(0), ..held }).await.unwrap();
    let lasting = SetLimitRequest {
        name: "lasting".into(),
        max_concurrent: Some(5),
        lease_ttl: seconds(300),
        ..Default::default()
    };
    fleet.limits().await.set_limit(lasting).await.unwrap();
    let (client, stopping) = fleet.embed("pod").await;
    let lasting = client.bulkhead("lasting");
    drop(take(&lasting, 1).await);
    let holding = client.bulkhead("held");
    let (stopped_call, held_call) = (take(&stopping, 2).await.remove(0), take(&holding, 2).await.remove(0));

    eventually("readiness", || client.is_ready()).await;

    let leader = fleet.cluster.leader().await.unwrap();
    for follower in [1, 2] {
        fleet.cluster.nodes[(leader + follower) % 3].kill().await;
    }
    until_refused(&stopping, Reason::NoLease).await;
    assert!(!client.is_ready() && client.is_started());
    assert!(lasting.try_acquire().is_ok(), "permits are good until their own deadline");
    within(stopped_call.lost()).await;
    assert!(holding.try_acquire().is_ok() && !held_call.is_lost());
    let gauges = [
        r#"lease_state{limit="held",state="holding"}"#,
        r#"lease_state{limit="lasting",state="valid"}"#,
        r#"lease_state{limit="vendor",state="none"}"#,
        r#"unleased_calls{limit="held"}"#,
    ];
    assert_eq!(gauges.map(|gauge| metric(&client.metrics(), &format!("fleetcap_{gauge}"))), [Some(1.0); 4]);

    fleet.cluster.start().await.unwrap();
    drop(take(&stopping, 4).await);
    eventually("readiness", || client.is_ready()).await;
    assert!(stopped_call.is_lost(), "a renewal does not bring a cancelled call back");
}

#[tokio::test]
async fn restarting_every_node_with_all_permits_out_grants_nothing_twice() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    set_lasting(&fleet, 50).await;
    let proxy = Proxy::start(fleet.cluster.addresses()).await;
    let _holder = fleet.pod_at(proxy.address.as_str(), "holder", 50, 600_000);
    fleet.vendor_sees(&[("holder", 50)]).await;
    let mut rival = fleet.pod("rival", 20);
    // The holder goes unheard, so the log alone must protect its permits.
    proxy.set(Mode::Blackhole);

    for from_snapshot in [false, true] {
        if from_snapshot {
            crate::cluster::create_limits(&fleet, 10_100).await;
            // Once it is encoded, it goes to disk with the next entry.
            wait_for("a snapshot", async || {
                set_lasting(&fleet, 50).await;
                fleet.cluster.nodes.iter().all(crate::cluster::has_snapshot).then_some(())
            })
            .await;
        }
        fleet.cluster.kill().await;
        fleet.cluster.start().await.unwrap();
        let states = |limit: &fleetcap_proto::v1::Limit| {
            limit.leases.iter().map(|l| l.state.clone()).collect::<Vec<_>>()
        };
        fleet
            .limit_when("the rival to attach", |limit| {
                states(limit).starts_with(&["unheard".into(), "active".into()])
            })
            .await;
        let refused = rival.outcomes().await.unwrap().get("full").copied().unwrap_or(0);
        wait_for("refusals", async || {
            (rival.outcomes().await.ok()?.get("full")? > &(refused + 50)).then_some(())
        })
        .await;
    }
    assert_eq!((fleet.vendor.counts().of("holder"), fleet.vendor.counts().peak), (50, 50));
}

#[tokio::test]
async fn killing_the_leader_under_steady_load_refuses_nothing_and_loses_no_lease() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    set_lasting(&fleet, 50).await;
    let mut pods: Vec<_> = (0..5).map(|name| fleet.pod(name, 8)).collect();
    eventually("full load", || fleet.vendor.counts().in_flight == 40).await;
    fleet.serve_calls(200).await;
    let leases = lease_ids(&fleet).await;
    let mut failures = async || {
        let mut all = Vec::new();
        for pod in &mut pods {
            all.extend(pod.outcomes().await.unwrap().into_iter().filter(|(outcome, _)| outcome != "ok"));
        }
        all
    };
    let before = failures().await;

    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;
    until_renewed(&fleet).await;
    fleet.serve_calls(200).await;
    assert_eq!((failures().await, lease_ids(&fleet).await), (before, leases));
}

#[tokio::test]
async fn an_application_starts_before_its_control_plane_and_heals_when_that_comes() {
    let cluster = Cluster::plan(FLEETCAP.as_ref(), 1).unwrap();
    let client = Client::new(cluster.servers()).unwrap();
    let bulkhead = client.bulkhead(LIMIT);
    assert_eq!(within(bulkhead.acquire()).await.unwrap_err().reason(), Reason::NoLease);

    let fleet = Fleet::around(FLEETCAP, cluster).await;
    fleet.set_cap(1).await;
    take(&bulkhead, 1).await;
}

#[tokio::test]
async fn a_long_call_is_cancelled_by_a_cut_off_pod_before_another_starts() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let proxy = Proxy::start(fleet.cluster.addresses()).await;
    let (lease_ttl, grace) = (seconds(8), seconds(1));
    fleet.set(SetLimitRequest { max_concurrent: Some(1), lease_ttl, grace, ..Default::default() }).await;
    // The call is cancelled this long before its permit can move.
    let client = Client::builder()
        .servers(proxy.address.as_str())
        .cancel_linger(Duration::from_secs(2))
        .build()
        .unwrap();
    let bulkhead = client.bulkhead(LIMIT);
    drop(take(&bulkhead, 1).await);
    let mut caller = Caller::new(fleet.vendor.address(), "slow");

    let cut_off = async {
        fleet.vendor_sees(&[("slow", 1)]).await;
        proxy.set(Mode::Blackhole);
        let rival = fleet.pod("rival", 5);
        fleet.vendor_sees(&[("rival", 1)]).await;
        rival
    };
    let (outcome, _rival) = tokio::join!(bulkhead.run(|| caller.call(TIMEOUT)), cut_off);
    assert_eq!(outcome.unwrap_err(), RunError::Aborted(Abort::LeaseLost));
    assert_eq!(fleet.vendor.counts().peak, 1);
}

#[tokio::test]
async fn agents_leave_a_frozen_leader_and_it_does_no_harm_when_it_wakes() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set(SetLimitRequest { max_concurrent: Some(50), grace: seconds(0), ..Default::default() }).await;
    let _pods = [fleet.pod("a", 60), fleet.pod("b", 60)];
    fleet.vendor_sees(&[("a", 25), ("b", 25)]).await;
    let leases = lease_ids(&fleet).await;

    let frozen = &fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()];
    frozen.process.as_ref().unwrap().signal(Signal::STOP);
    // 2,750 calls take at least 11 s, after which the frozen leader thinks both leases overdue.
    fleet.serve_calls(2_750).await;
    frozen.process.as_ref().unwrap().signal(Signal::CONT);
    wait_for("it to step down", async || {
        (node_metric(frozen, "fleetcap_raft_is_leader").await? == 0.0).then_some(())
    })
    .await;
    until_renewed(&fleet).await;
    assert_eq!((lease_ids(&fleet).await, fleet.vendor.counts().peak), (leases, 50));
}

#[tokio::test]
async fn a_pod_frozen_past_its_lease_admits_nothing_on_it_and_rejoins() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_brief(10).await;
    let (sleeper, _other) = (fleet.pod("sleeper", 20), fleet.pod("other", 20));
    fleet.vendor_sees(&[("sleeper", 5), ("other", 5)]).await;
    sleeper.process.signal(Signal::STOP);
    fleet.vendor_sees(&[("other", 10)]).await;
    sleeper.process.signal(Signal::CONT);
    fleet.vendor_sees(&[("sleeper", 5), ("other", 5)]).await;
    assert_eq!(fleet.vendor.counts().peak, 10);
}

#[tokio::test]
async fn an_agent_keeps_its_lease_when_its_connection_is_cut_or_silently_dropped() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let proxy = Proxy::start(fleet.cluster.addresses()).await;
    set_lasting(&fleet, 5).await;
    let (_client, bulkhead) = embed_at(proxy.address.as_str(), "pod").await;
    let (call, lease) = (take(&bulkhead, 1).await, lease_ids(&fleet).await);

    proxy.set(Mode::Cut);
    fleet.limit_when("the cut", |limit| limit.leases[0].state == "silent").await;
    proxy.set(Mode::Open);
    until_renewed(&fleet).await;
    proxy.forget_connections();
    until_renewed(&fleet).await;
    assert_eq!(lease_ids(&fleet).await, lease);
    assert!(!call[0].is_lost());
}

#[tokio::test]
async fn agents_renew_elsewhere_when_their_node_is_cut_off_from_its_peers() {
    let mut cluster = Cluster::plan(FLEETCAP.as_ref(), 3).unwrap();
    let links = proxy::between_peers(&mut cluster).await;
    let fleet = Fleet::around(FLEETCAP, cluster).await;
    set_lasting(&fleet, 5).await;
    let leader = fleet.cluster.leader().await.unwrap();
    let only_the_leader = Proxy::start(vec![fleet.cluster.nodes[leader].grpc.clone()]).await;
    let (_client, bulkhead) = embed_at(only_the_leader.address.as_str(), "pod").await;
    let (call, lease) = (take(&bulkhead, 1).await, lease_ids(&fleet).await);

    only_the_leader.retarget(fleet.cluster.addresses());
    links.iter().filter(|link| link.touches(leader)).for_each(|link| link.proxy.set(Mode::Blackhole));
    wait_for("a new leader", async || (fleet.cluster.leader().await.ok()? != leader).then_some(())).await;
    until_renewed(&fleet).await;
    assert_eq!(lease_ids(&fleet).await, lease);
    assert!(!call[0].is_lost());
}

#[tokio::test]
async fn an_agent_starts_over_with_a_different_cluster() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    set_lasting(&fleet, 2).await;
    let (_client, bulkhead) = fleet.embed("pod").await;
    let old_call = take(&bulkhead, 1).await.remove(0);

    fleet.cluster.kill().await;
    std::fs::remove_dir_all(&fleet.cluster.nodes[0].data_dir).unwrap();
    fleet.cluster.start().await.unwrap();
    within(old_call.lost()).await;
    fleet.set_cap(2).await;
    let _new_call = take(&bulkhead, 1).await;
    assert_eq!(
        bulkhead.acquire().await.unwrap_err().reason(),
        Reason::Full,
        "the old call still takes up room"
    );
}

#[tokio::test]
async fn half_a_minute_of_chaos_never_passes_the_cap() {
    let report = chaos::run(FLEETCAP.as_ref(), 1, Duration::from_secs(30)).await;
    assert_eq!(report.peak, chaos::CAP, "{report}");
}
