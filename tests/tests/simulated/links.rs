//! A limit with `also`. Its pods name only that limit, and come to the others through its links.

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::{
    leader::Access,
    state::{Change, Class, Patch, SetLimit},
};
use fleetcap_proto::{
    Capabilities, SlotName,
    words::{OnOutage, OnPushback},
};
use fleetcap_tests::{
    sim::{Load, Setup, Wait, World, millis, secs},
    trials::{costs, for_each_seed},
};

use crate::{
    FOR_GOOD,
    costs::{PLAIN, ask, by_cost, cap, outcomes},
    rates::{BRIEF, PATIENT, calls_per_second, rate, taken_in},
};

const NAMES: [&str; 4] = ["llm", "requests", "tokens", "batch"];

fn also(links: &[usize]) -> Patch {
    Patch {
        also: Some(links.iter().map(|link| NAMES[*link].parse().unwrap()).collect()),
        ..Default::default()
    }
}

fn limits(settings: &[Patch]) -> World {
    let limits = NAMES[..settings.len()].iter().map(|name| name.parse().unwrap()).collect();
    let mut world = World::new(Setup { limits, ..Default::default() });
    settings.iter().enumerate().rev().for_each(|(limit, patch)| world.set(limit, patch.clone()));
    world
}

fn add_pods(world: &mut World, pods: usize, outage_cap: u32) {
    for _ in 0..pods {
        let pod = world.add_pod_with_outage_cap(outage_cap);
        (1..world.limits.len()).for_each(|link| world.release_limit(pod, link));
    }
    world.run_for(secs(3));
}

/// The first limit links to all the others.
fn contract(own: Patch, links: &[Patch], pods: usize) -> World {
    let own = own.or(also(&[1, 2, 3][..links.len()]));
    let mut world = limits(&[&[own], links].concat());
    add_pods(&mut world, pods, 0);
    world
}

fn refuser(world: &World, pod: usize) -> String {
    outcomes(world, pod).last_refusal.as_ref().unwrap().0.to_string()
}

#[test]
fn a_refusal_names_the_limit_that_refused_and_spends_no_rate() {
    let mut world = contract(cap(2), &[rate("4/1m"), by_cost(rate("100/1m"))], 2);
    assert_eq!([ask(&mut world, 0, PLAIN, 30), ask(&mut world, 1, PLAIN, 30)], [None; 2]);
    for pod in [0, 1, 0, 1, 0] {
        for (cost, refusal, limit) in [
            (40, Refusal::Full, "llm"),
            (41, Refusal::RateExceeded, "tokens"),
            (101, Refusal::CostTooHigh, "tokens"),
        ] {
            assert_eq!((ask(&mut world, pod, PLAIN, cost), &*refuser(&world, pod)), (Some(refusal), limit));
        }
    }
    world.set_cap(0, 10);
    assert_eq!([ask(&mut world, 0, PLAIN, 20), ask(&mut world, 1, PLAIN, 19)], [None; 2]);
    assert_eq!(
        (ask(&mut world, 1, PLAIN, 1), &*refuser(&world, 1)),
        (Some(Refusal::RateExceeded), "requests")
    );
    assert!((55..62).contains(&outcomes(&world, 1).last_refusal.clone().unwrap().1.unwrap().as_secs()));
}

#[test]
fn a_call_that_waits_for_a_rate_holds_no_permit_of_a_cap_and_has_one_wait_for_both() {
    let mut world = contract(cap(1), &[rate("1/3s")], 2);
    world.offer(0, 0, 1, BRIEF, PATIENT);
    world.run_for(millis(100));
    world.offer(0, 0, 1, BRIEF, Wait::Queue { limit: 1, max_wait: secs(4) });
    world.run_for(secs(1));
    assert_eq!(world.pods[0].bulkheads[0].pool.semaphore.in_flight(), 0);
    world.set_cap(0, 0);
    let took = world.expect("the end of its wait", secs(4), |world| outcomes(world, 0).refusals() == 1);
    assert!(took < millis(3_100) && took > millis(2_900) && refuser(&world, 0) == "llm", "{took:?}");
    world.set_cap(0, 1);
    assert_eq!(ask(&mut world, 1, PLAIN, 1), None);
}

#[test]
fn a_rate_is_spent_when_the_call_begins_however_long_it_waited_for_the_cap() {
    let mut world = contract(cap(0), &[rate("5/2s")], 2);
    (0..2).for_each(|pod| world.offer(pod, 0, 10, BRIEF, PATIENT));
    world.run_for(secs(5));
    world.set_cap(0, 20);
    assert_eq!([taken_in(&mut world, millis(1_900)), taken_in(&mut world, secs(1))], [5, 5]);
}

#[test]
fn a_call_does_not_begin_on_a_rates_permit_whose_lease_ended_while_it_waited() {
    let mut world = contract(cap(1), &[rate("2/1m")], 2);
    world.offer(0, 0, 2, secs(5), PATIENT);
    world.run_for(secs(1));
    world.change(&Change::EvictLease { lease: world.pods[0].bulkheads[1].lease, force: true });
    world.offer(1, 0, 2, BRIEF, PATIENT);
    world.run_for(secs(10));
    assert_eq!([0, 1].map(|pod| outcomes(&world, pod).admitted), [1, 2]);
}

#[test]
fn limits_that_share_their_links_never_wait_for_each_other() {
    let both = also(&[1, 2]);
    let mut world = limits(&[cap(2).or(both.clone()), cap(1), by_cost(cap(3)), rate("1000/1s")]);
    world.set(3, both);
    for _ in 0..4 {
        let pod = world.add_pod();
        (0..4).for_each(|limit| world.offer(pod, limit, 25, BRIEF, PATIENT));
    }
    world.expect("every call", secs(12), |world| world.vendor.taken == 400);
}

#[test]
fn an_operator_adds_a_rate_to_running_pods_and_takes_it_away_again() {
    let mut world = limits(&[cap(50), rate("100/10s")]);
    add_pods(&mut world, 3, 0);
    (0..3).for_each(|pod| {
        world.set_load(pod, 0, calls_per_second(20.0, Wait::Queue { limit: 5, max_wait: secs(30) }))
    });
    world.run_for(secs(2));
    let leases = |world: &World| world.committed_state().leases.count();
    assert_eq!(leases(&world), 3);

    world.set(0, also(&[1]));
    let took = world.expect("its enforcement", secs(15), |world| {
        world.committed_state().limits.after("").all(|it| it.1.is_obeyed())
    });
    assert!(took > secs(10), "{took:?}");
    assert!((280..=300).contains(&taken_in(&mut world, millis(30_600))));
    let [own, link] = [0, 1].map(|limit| world.view(limit).unwrap());
    assert_eq!(
        (&*own.condition, &*link.condition, &link.linked_from[..]),
        ("held_back", "saturated", &["llm".to_owned()][..])
    );

    world.set(0, also(&[]));
    assert!(taken_in(&mut world, secs(5)) > 250);
    assert_eq!(leases(&world), 3);
}

#[test]
fn a_limit_that_is_given_up_while_its_lease_is_being_opened_has_that_lease_closed() {
    let mut world = limits(&[cap(5), cap(5)]);
    add_pods(&mut world, 1, 0);
    world.pods[0].round_trip = millis(200);
    world.resume_limit(0, 1);
    world.run_for(millis(50));
    world.release_limit(0, 1);
    world.run_for(secs(3));
    assert_eq!(world.committed_state().leases.count(), 1);
    world.resume_limit(0, 1);
    world.run_for(secs(3));
    assert_eq!(world.committed_state().leases.count(), 2);
}

#[test]
fn a_link_to_a_cap_is_enforced_only_once_the_calls_that_lack_it_have_ended() {
    for own in [cap(10), by_cost(cap(10)), rate("10/1m")] {
        let mut world = limits(&[own, cap(1)]);
        add_pods(&mut world, 1, 0);
        world.offer(0, 0, 3, secs(20), PATIENT);
        world.run_for(secs(1));
        world.set(0, also(&[1]));
        let took = world.expect("its enforcement", secs(22), |world| {
            world.committed_state().limits.after("").all(|it| it.1.is_obeyed())
        });
        assert!(took > secs(18), "{took:?}");
    }
}

#[test]
fn an_agent_that_knows_no_links_keeps_running_and_is_named() {
    let mut world = contract(cap(5), &[rate("1/1m")], 0);
    let old = world.add_pod();
    world.pods[old].capabilities = Some(Capabilities(15));
    world.run_for(secs(2));
    assert_eq!([ask(&mut world, old, PLAIN, 1), ask(&mut world, old, PLAIN, 1)], [None; 2]);
    let shown = world.view(0).unwrap();
    assert!(!shown.enforced() && shown.summary.contains("cannot obey also"), "{}", shown.summary);
}

#[test]
fn a_key_applies_in_every_limit_and_a_class_in_those_that_have_it() {
    let classes = |reserved| Some([("web".into(), Class { reserved, ..Default::default() })].into());
    let links =
        [Patch { classes: classes(3), ..rate("6/1m") }, Patch { per_key_max: Some(Some(1)), ..cap(100) }];
    let mut world = contract(cap(100), &links, 1);
    let answers = [("web", "a"), ("", "a"), ("wbe", "b"), PLAIN, PLAIN, PLAIN, PLAIN, ("web", "")]
        .map(|name| ask(&mut world, 0, name, 1));
    let [full, unknown, used_up] = [Refusal::Full, Refusal::UnknownClass, Refusal::RateExceeded].map(Some);
    assert_eq!(answers, [None, full, unknown, None, None, None, used_up, None]);
}

#[test]
fn the_right_to_use_a_limit_and_a_class_extends_to_its_links_and_no_further() {
    let classes = Some([("web".into(), Class::default())].into());
    let mut world = limits(&[Patch { classes, ..cap(5) }.or(also(&[1])), rate("9/1m"), cap(5)]);
    let pod = world.add_pod();
    let (limits, classes) = (Some(["llm".into()].into()), Some(["web".into()].into()));
    world.pods[pod].access = Access { caller: "web".into(), limits, classes, ..Default::default() }.into();
    world.run_for(secs(2));
    assert_eq!(
        [ask(&mut world, pod, ("web", ""), 1), ask(&mut world, pod, PLAIN, 1)],
        [None, Some(Refusal::Unauthorized)]
    );
    assert_eq!(world.committed_state().leases.count(), 2);
}

#[test]
fn a_right_to_some_other_limits_class_does_not_let_a_call_leave_out_its_own() {
    let with_class = |name: &str| Patch { classes: Some([(name.into(), Class::default())].into()), ..cap(5) };
    let mut world = limits(&[with_class("web").or(also(&[1])), with_class("web"), with_class("reports")]);
    let pod = world.add_pod();
    let classes = Some(["web".into(), "reports".into()].into());
    world.pods[pod].access = Access { caller: "web".into(), classes, ..Default::default() }.into();
    world.run_for(secs(2));
    assert_eq!(
        [ask(&mut world, pod, ("web", ""), 1), ask(&mut world, pod, PLAIN, 1)],
        [None, Some(Refusal::Unauthorized)]
    );
}

#[test]
fn a_lost_lease_on_a_linked_cap_ends_the_call() {
    let mut world = contract(rate("5/1m"), &[cap(5)], 1);
    assert_eq!(ask(&mut world, 0, PLAIN, 1), None);
    world.cut_pod(0, FOR_GOOD);
    world.expect("its cancellation", secs(15), |world| outcomes(world, 0).cancelled == 1);
}

#[test]
fn only_hold_and_an_outage_cap_let_a_call_skip_a_link_that_has_no_lease() {
    for (on_outage, outage_cap, refusal) in
        [(OnOutage::Stop, 0, Some(Refusal::NoLease)), (OnOutage::Hold, 0, None), (OnOutage::Stop, 1, None)]
    {
        let own = Patch { on_outage: Some(on_outage), lease_ttl: Some(secs(20)), ..cap(5) };
        let mut world = limits(&[own.or(also(&[1])), rate("5/1m")]);
        add_pods(&mut world, 1, outage_cap);
        world.offer(0, 0, 1, BRIEF, PATIENT);
        world.run_for(secs(1));
        world.cut_pod(0, FOR_GOOD);
        world.run_for(secs(12));
        assert_eq!(ask(&mut world, 0, PLAIN, 1), Some(Refusal::NoLease), "its own lease is still valid");
        world.run_for(secs(10));
        assert_eq!(ask(&mut world, 0, PLAIN, 1), refusal);
    }
}

#[test]
fn a_vendors_wait_pauses_whichever_limit_takes_pauses() {
    let mut world = contract(cap(5), &[Patch { on_pushback: Some(OnPushback::Pause), ..rate("50/1m") }], 2);
    world.vendor.waits = (1, None, secs(10));
    world.offer(0, 0, 1, BRIEF, PATIENT);
    world.run_for(secs(1));
    assert_eq!((ask(&mut world, 1, PLAIN, 1), &*refuser(&world, 1)), (Some(Refusal::Paused), "requests"));
}

#[test]
fn a_pod_that_only_tries_gets_through_all_its_limits() {
    let mut world = contract(cap(50), &[rate("200/1s"), by_cost(rate("20000/1s"))], 2);
    for pod in 0..2 {
        world.pods[pod].bulkheads[0].costs = fleetcap_tests::sim::Costs::between(50, 150);
        world.set_load(pod, 0, Load { wait: Wait::Try, ..Load::steady(6.0) });
    }
    world.run_for(secs(5));
    world.reset_outcomes();
    world.run_for(secs(30));
    assert!(crate::refusals_in(&world) * 50 < outcomes(&world, 0).admitted * 2, "{:?}", outcomes(&world, 0));
}

#[test]
fn a_pod_shuts_down_while_its_callers_hold_a_rate_and_wait_for_the_cap() {
    let mut world = contract(cap(1), &[rate("10/1m")], 2);
    world.offer(0, 0, 10, secs(2), PATIENT);
    world.run_for(secs(1));
    world.shut_down_pod(0);
    world.expect("its exit", millis(1_100), |world| !world.pods[0].is_alive());
    world.offer(1, 0, 10, BRIEF, PATIENT);
    assert_eq!(taken_in(&mut world, secs(2)), 9);
}

#[test]
fn queued_callers_use_most_of_the_tightest_limit_of_a_contract() {
    let used = for_each_seed(0..12, 2, costs::contract);
    assert!(used.iter().all(|it| it.used >= it.target), "{used:#?}");
}

#[test]
fn a_missing_link_a_loop_and_deleting_a_linked_limit_are_refused_and_change_nothing() {
    let mut world = limits(&[cap(8).or(also(&[1])), rate("120/1m"), cap(1)]);
    let name = |limit: usize| NAMES[limit].parse().unwrap();
    let set = |limit, patch| Change::SetLimit(SetLimit::new(name(limit), patch));
    let delete = |limit| Change::DeleteLimit { name: name(limit), if_version: None };
    let apply = |limits: Vec<(usize, Patch)>, prune| Change::ApplyLimits {
        limits: limits.into_iter().map(|(limit, patch)| (name(limit), patch)).collect(),
        prune,
        more_follow: false,
    };
    let before = world.committed_state().clone();
    for (change, words) in [
        (set(0, also(&[1, 3])), "also: there is no limit called \"batch\""),
        (set(0, also(&[0])), "itself, which is a loop"),
        (set(1, also(&[0])), "\"llm\" links to \"requests\", so this would be a loop"),
        (set(1, also(&[2])), "one level deep"),
        (set(2, also(&[0])), "one level deep"),
        (delete(1), "\"requests\" cannot be deleted, since \"llm\" links to it;"),
        (apply(vec![(0, cap(8).or(also(&[1])))], true), "cannot be deleted"),
        (apply(vec![(0, cap(9)), (3, cap(1).or(also(&[2]))), (2, cap(1).or(also(&[3])))], false), "].also: "),
        (set(1, by_cost(Patch::default())), "counts: the limit counts calls, and that cannot change"),
        (
            set(0, Patch { per_key_max: Some(Some(1_000_001)), ..Default::default() }),
            "per_key_max: 1000001 is too large",
        ),
    ] {
        let refusal = world.refusal_of(change).unwrap().to_string();
        assert!(refusal.contains(words), "{refusal}");
        assert_eq!(world.committed_state().limits, before.limits);
    }

    let for_a_while = SetLimit { revert_after: Some(secs(5)), ..SetLimit::new(name(0), also(&[])) };
    world.change(&Change::SetLimit(for_a_while));
    assert!(world.refusal_of(delete(1)).unwrap().to_string().contains("when its temporary change ends"));
    world.run_for(secs(6));
    // A file is judged as a whole, in any order.
    assert_eq!(world.refusal_of(apply(vec![(1, rate("120/1m").or(also(&[3]))), (3, cap(1))], true)), None);
}

#[test]
fn a_call_that_joins_the_line_in_an_outage_is_charged_its_cost_once_the_pod_has_a_lease() {
    let mut world = limits(&[by_cost(cap(10))]);
    let pod = world.add_pod_with_outage_cap(1);
    world.cut_pod(pod, secs(6));
    world.run_for(secs(4));
    (0..4).for_each(|_| world.offer_on(pod, 0, SlotName::default(), 6, secs(5), PATIENT));
    world.expect("every call", secs(20), |world| world.vendor.taken == 4);
}
