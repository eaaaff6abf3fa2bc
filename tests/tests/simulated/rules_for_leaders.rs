//! The failures that a leader's rules prevent, each as a short script against real replicas.
//!
//! The ledger's and the state's own tests have those that need no cluster.

use std::time::Duration;

use fleetcap_control_plane::{fault::Fault, state::Patch};
use fleetcap_proto::{LeaseId, v1::*, words::OnOutage};
use fleetcap_tests::sim::{Load, World, millis, secs};

use crate::{calls_of, fleet};

const EXPIRY: Duration = millis(15_300);
const FOR_GOOD: Duration = secs(1_000);

/// Opens a stream for the scripted agent, and gives it with the term that the node greeted it with.
fn greeted(world: &mut World, node: usize) -> Option<(u64, u64)> {
    let stream = world.open_raw(node);
    let Ok(ToAgent::Hello(hello)) = world.take_raw(stream).remove(0) else { return None };
    Some((stream, hello.term))
}

fn attach_message(term: u64, epoch: u64, held: Option<(u64, u32)>) -> ToLeader {
    let holdings =
        held.map(|(lease_id, permits)| Holding { lease_id, slot: 0, permits }).into_iter().collect();
    ToLeader::Attach(Attach {
        program: String::new(),
        sends_claims: false,
        agent_id: 1,
        pod: "scripted".into(),
        term,
        epoch,
        holdings,
        capabilities: None,
    })
}

fn attach(world: &mut World, epoch: u64, held: Option<(u64, u32)>) -> u64 {
    let (stream, term) = greeted(world, world.leader().unwrap()).unwrap();
    world.send_raw(stream, attach_message(term, epoch, held));
    stream
}

fn open(world: &mut World, stream: u64) -> Option<u64> {
    world.send_raw(stream, ToLeader::Open(Open { limit: "vendor".into() }));
    world.run_for(millis(300));
    let lease = |message| if let Ok(ToAgent::Opened(opened)) = message { opened.terms } else { None };
    world.take_raw(stream).into_iter().find_map(lease).map(|terms| terms.lease_id)
}

fn is_renewed(world: &mut World, stream: u64, lease_id: u64) -> bool {
    world.send_raw(
        stream,
        ToLeader::Renew(Renew {
            leases: vec![Renewal { lease_id, obeyed_version: 0, ..Default::default() }],
        }),
    );
    world.run_for(millis(300));
    world
        .take_raw(stream)
        .iter()
        .any(|message| matches!(message, Ok(ToAgent::Renewed(it)) if !it.leases.is_empty()))
}

fn give_back(world: &mut World, stream: u64, lease_id: u64, permits: u32) {
    world.send_raw(stream, ToLeader::Return(Return { lease_id, permits, ..Default::default() }));
}

fn borrow(world: &mut World, stream: u64, lease_id: u64, permits: u32) {
    world
        .send_raw(stream, ToLeader::Borrow(Borrow { lease_id, permits, queued: true, ..Default::default() }));
}

fn count(world: &World) -> u32 {
    world.view(0).unwrap().granted()
}

fn exists(world: &World, lease: u64) -> bool {
    world.committed_state().leases.get(LeaseId(lease)).is_some()
}

/// A cap of 10, all granted to the scripted agent. Gives its stream and its lease too.
fn holding_all() -> (World, u64, u64) {
    let mut world = World::with_cap(10);
    let stream = attach(&mut world, 1, None);
    let lease = open(&mut world, stream).unwrap();
    borrow(&mut world, stream, lease, 10);
    world.expect("the grant", millis(20), |world| count(world) == 10);
    world.take_raw(stream);
    (world, stream, lease)
}

fn elect_another(world: &mut World) {
    world.run_for(millis(50));
    let old = world.leader().unwrap();
    world.hand_over(old);
    world.expect("a new leader", secs(1), |world| world.leader().is_some_and(|leader| leader != old));
}

#[test]
fn a_new_leader_applies_an_inherited_expiry_before_it_serves_anyone() {
    let (mut world, _, lease) = holding_all();
    let old = world.leader().unwrap();
    let written = world.nodes[old].disk.0.entries.len();
    // The followers get the expiry, and never hear that it is committed.
    world.expect("the expiry", EXPIRY + secs(1), |world| {
        world.nodes.iter().any(|node| node.disk.0.entries.len() > written)
    });
    world.crash(old, FOR_GOOD);
    assert!(exists(&world, lease));

    world.expect("a new leader", secs(5), |world| {
        world.nodes.iter().any(|node| node.leading_term().is_some())
    });
    assert!(!exists(&world, lease));
    let stream = attach(&mut world, 2, Some((lease, 10)));
    assert!(!is_renewed(&mut world, stream, lease));
}

#[test]
fn a_new_leader_gives_away_nothing_that_an_unheard_lease_may_hold() {
    let (mut world, ..) = holding_all();
    elect_another(&mut world);
    let pod = world.add_pod();
    world.set_load(pod, 0, Load::steady(20.0));
    assert_eq!(world.run_until(EXPIRY - millis(100), |world| calls_of(world, pod) > 0), None);
    world.expect("the permits, at expiry", secs(1), |world| calls_of(world, pod) == 10);
}

#[test]
fn a_return_that_crosses_a_grant_leaves_both_counted() {
    let (mut world, stream, lease) = holding_all();
    world.set_cap(0, 12);
    borrow(&mut world, stream, lease, 2);
    world.expect("a grant, which the agent has not read", secs(1), |world| count(world) == 12);
    give_back(&mut world, stream, lease, 3);
    assert!(count(&world) >= 9);
    world.run_for(secs(1));
    let granted = |message| if let Ok(ToAgent::Grant(grant)) = message { grant.permits } else { 0 };
    assert_eq!(count(&world), 10 - 3 + world.take_raw(stream).into_iter().map(granted).sum::<u32>());
}

#[test]
fn a_late_attach_does_not_overwrite_a_count() {
    let (mut world, _, lease) = holding_all();
    let leader = world.leader().unwrap();
    let (slow, term) = greeted(&mut world, leader).unwrap();
    attach(&mut world, 3, Some((lease, 10)));
    world.send_raw(slow, attach_message(term, 2, Some((lease, 4))));
    assert_eq!((world.take_raw(slow), count(&world)), (vec![Err(Fault::Superseded)], 10));
}

#[test]
fn a_return_on_an_older_stream_is_not_subtracted_again() {
    let (mut world, old, lease) = holding_all();
    world.set_cap(0, 6);
    attach(&mut world, 2, Some((lease, 6)));
    give_back(&mut world, old, lease, 4);
    assert_eq!(count(&world), 6);
}

#[test]
fn a_node_that_is_elected_again_has_forgotten_its_counts() {
    let (mut world, stream, lease) = holding_all();
    let first = world.leader().unwrap();
    world.set_cap(0, 2);
    give_back(&mut world, stream, lease, 8);
    assert_eq!(count(&world), 2);
    elect_another(&mut world);
    assert_eq!(world.take_raw(stream).pop(), Some(Err(Fault::Superseded)));
    world.crash(3 - first - world.leader().unwrap(), secs(10));
    // Under the next leader, the lease comes to hold more than the first last knew of.
    world.set_cap(0, 10);
    let stream = attach(&mut world, 2, Some((lease, 2)));
    borrow(&mut world, stream, lease, 8);
    world.expect("the grant", millis(20), |world| count(world) == 10);
    while world.leader() != Some(first) {
        world.run_for(secs(1));
        elect_another(&mut world);
    }
    assert_eq!(count(&world), 10, "it counts the lease at its ceiling again");
}

#[test]
fn a_deposed_leader_renews_nothing_and_opens_nothing() {
    let (mut world, stream, lease) = holding_all();
    assert!(is_renewed(&mut world, stream, lease));
    let leader = world.leader().unwrap();
    world.isolate(leader, FOR_GOOD);
    assert!(!is_renewed(&mut world, stream, lease));
    let retry = attach(&mut world, 2, None);
    assert_eq!(open(&mut world, retry), None);
    assert!(world.nodes[leader].leading_term().is_some(), "it did not know yet");
}

#[test]
fn a_lease_whose_open_was_never_heard_expires_while_its_agent_renews_another() {
    let (mut world, _, orphan) = holding_all();
    let stream = attach(&mut world, 2, None);
    let lease = open(&mut world, stream).unwrap();
    assert_ne!(lease, orphan);
    assert!((0..60).all(|_| is_renewed(&mut world, stream, lease)));
    assert!(!exists(&world, orphan) && exists(&world, lease));
}

#[test]
fn a_new_leader_times_expiry_from_its_own_election() {
    let (mut world, _, lease) = holding_all();
    world.run_for(EXPIRY - secs(1));
    elect_another(&mut world);
    let took = world.expect("the expiry", EXPIRY + secs(1), |world| !exists(world, lease));
    assert!(took > EXPIRY.mul_f64(0.99));
}

#[test]
fn an_expiry_frees_nothing_until_it_is_applied_and_the_lease_is_never_renewed_meanwhile() {
    let (mut world, stream, lease) = holding_all();
    let pod = world.add_pod();
    world.run_for(secs(1));
    world.offer(pod, 0, 10, FOR_GOOD, crate::QUEUED);
    world.run_for(EXPIRY - millis(1_600));
    (0..3).for_each(|node| world.stall_disk(node, millis(800)));
    world.expect("the proposal", millis(500), |world| world.count("expiry") == 1);
    assert_eq!(world.view(0).unwrap().leases[0].permits(), 10);
    world.take_raw(stream);
    world.send_raw(
        stream,
        ToLeader::Renew(Renew {
            leases: vec![Renewal { lease_id: lease, obeyed_version: 0, ..Default::default() }],
        }),
    );
    assert_eq!(world.take_raw(stream), [], "an expiry that may never commit is not announced");
    world.expect("the permits", secs(2), |world| crate::permits_of(world, pod) == 10);
    world.run_for(secs(1));
    let renewed = Renewed { leases: Vec::new(), fleet_size: 2 };
    let answers = [ToAgent::Expired(Expired { lease_id: lease, forced: false }), ToAgent::Renewed(renewed)];
    let heard = world.take_raw(stream);
    assert!(answers.into_iter().all(|answer| heard.contains(&Ok(answer))), "{heard:?}");
}

#[test]
fn a_leader_with_no_quorum_does_not_make_a_holding_pod_drop_its_permits() {
    let mut world = fleet(5, &[0.0]);
    world.offer(0, 0, 5, millis(100), crate::QUEUED);
    world.set(0, Patch { on_outage: Some(OnOutage::Hold), ..Default::default() });
    world.run_for(secs(1));
    // The pod comes back just after its expiry was proposed, and before the leader notices that it is alone.
    world.cut_pod(0, secs(100));
    let leader = world.leader().unwrap();
    world.expect("the eve of the expiry", EXPIRY, |world| {
        world.view(0).unwrap().leases[0].expires_in.unwrap().seconds == 0
    });
    world.run_for(millis(800));
    (1..3).for_each(|offset| world.crash((leader + offset) % 3, FOR_GOOD));
    world.expect("the proposal", millis(300), |world| world.count("expiry") == 1);
    world.heal_pod(0);
    world.reset_stream(0);
    world.run_for(secs(10));
    assert!(
        world.pods[0].bulkheads[0].pool.permits() == 5
            && world.count("live pod told that its lease is over") == 0
    );
}

#[test]
fn when_the_leader_and_a_pod_die_together_the_survivors_permits_still_move() {
    let mut world = fleet(30, &[40.0, 40.0, 40.0]);
    world.kill_pod(2);
    world.crash(world.leader().unwrap(), FOR_GOOD);
    world.expect("an election", secs(5), |world| world.leader().is_some());
    let survivors = crate::permits_of(&world, 0) + crate::permits_of(&world, 1);
    assert!(crate::permits_of(&world, 1) > 5);
    world.set_load(1, 0, None);
    world.expect("the idle pod's permits", secs(4), |world| calls_of(world, 0) == survivors);
    assert!(world.view(0).unwrap().granted() > 30 && world.count("grant from spare") > 0);
}
