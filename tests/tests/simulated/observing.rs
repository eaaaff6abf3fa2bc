//! Observe mode, and the sizing that it is for.

use fleetcap_control_plane::state::Patch;
use fleetcap_proto::words::Mode;
use fleetcap_tests::{
    arrivals::CallLength,
    sim::{Load, Setup, Wait, World, millis, secs},
};

use crate::idle_fleet;

fn observe(observe: bool) -> Patch {
    Patch { mode: Some(if observe { Mode::Observe } else { Mode::Enforce }), ..Default::default() }
}

fn refusals(world: &World) -> u64 {
    world.pods.iter().map(|pod| pod.bulkheads[0].outcomes.refusals()).sum()
}

#[test]
fn twenty_calls_on_a_limit_of_five_all_run_at_once_and_fifteen_are_reported() {
    let mut world = idle_fleet(5, observe(true), 2);
    world.offer(0, 0, 20, secs(5), Wait::Borrow);
    world.expect("every call", millis(0), |world| world.in_flight(0) == 20);
    world.run_for(millis(4_500));
    let limit = world.view(0).unwrap();
    assert_eq!((limit.would_refuse(), limit.refused(), limit.in_flight(), limit.demand()), (15, 0, 20, 20));
    assert_eq!((limit.enforced(), limit.promised), (false, None));
}

#[test]
fn what_would_be_refused_is_about_what_enforcing_does_refuse() {
    let [observed, enforced] = [true, false].map(|observing| {
        let mut world = idle_fleet(20, observe(observing), 5);
        (0..5).for_each(|pod| world.set_load(pod, 0, Load::steady(5.0)));
        world.run_for(secs(60));
        let limit = world.view(0).unwrap();
        assert_eq!(refusals(&world) == 0, observing);
        (limit.would_refuse() + limit.refused()) as f64
    });
    assert!((0.85..1.15).contains(&(observed / enforced)), "{observed} and {enforced}");
}

#[test]
fn enforcing_is_reported_only_once_the_excess_has_drained_and_every_pod_has_heard_or_expired() {
    let mut world = idle_fleet(5, observe(true), 2);
    world.offer(0, 0, 20, secs(5), Wait::Borrow);
    world.run_for(secs(1));
    world.set(0, observe(false));
    let took = world.expect("the drain", secs(7), |world| world.view(0).unwrap().enforced());
    assert!(took > secs(3));

    world.set(0, observe(true));
    world.set_load(1, 0, Load::steady(30.0));
    world.run_for(secs(1));
    world.cut_pod(1, secs(1_000));
    world.set(0, observe(false));
    let took = world.expect("the expiry", secs(16), |world| world.view(0).unwrap().enforced());
    assert!(took > secs(13) && refusals(&world) == 0, "a pod last told to observe admits through an outage");
}

#[test]
fn a_pod_that_hears_of_enforce_only_after_its_lease_has_expired_cancels_all_that_it_let_through() {
    let mut late_answers = 0;
    // The seed decides whether the pod, on waking, first begins calls, reads the answer or hangs up.
    for seed in 0..50 {
        let mut world = World::new(Setup { seed, ..Default::default() });
        world.set(0, Patch { max_concurrent: Some(1), ..observe(true) });
        let [other, pod] = [(); 2].map(|()| world.add_pod());
        world.run_for(secs(1));
        world.pods[pod].round_trip = millis(40);
        world.set(0, observe(false));
        // By then it has asked for the new terms, and has no answer yet.
        world.run_for(millis(28));
        world.suspend_pod(pod, secs(20));
        world.offer(pod, 0, 20, secs(60), Wait::Borrow);
        world.run_for(secs(1));
        world.offer(other, 0, 1, secs(60), Wait::Queue { limit: 1, max_wait: secs(20) });
        world.run_for(secs(19) + millis(10));
        assert!(world.view(0).unwrap().enforced());
        if world.pods[pod].bulkheads[0].outcomes.cancelled > 0 {
            late_answers += 1;
            world.run_for(millis(100));
            assert_eq!([other, pod].map(|pod| world.pods[pod].bulkheads[0].in_flight), [1, 0], "seed {seed}");
        }
    }
    assert!(late_answers > 0);
}

#[test]
fn advice_is_the_peak_rate_times_the_p95_with_headroom_and_warns_of_calls_that_outlast_grace() {
    let mut world = idle_fleet(5, observe(true), 4);
    assert!(world.advice(0).suggested.is_none() && world.advice(0).warnings[0].contains("no call has ended"));
    // 25 calls a second each, whose p95 is three times their mean of 0.2 s.
    let load = Load { length: CallLength::Exponential(millis(200)), ..Load::steady(5.0) };
    (0..4).for_each(|pod| world.set_load(pod, 0, load));
    world.run_for(secs(120));
    let advice = world.advice(0);
    let p95 = std::time::Duration::try_from(advice.hold_p95.unwrap()).unwrap().as_secs_f64();
    assert!(
        (95.0..105.0).contains(&advice.mean_rate()) && (100.0..120.0).contains(&advice.peak_rate()),
        "{advice:?}"
    );
    assert!(
        (0.57..0.68).contains(&p95) && (118..=122).contains(&advice.window.unwrap().seconds),
        "{advice:?}"
    );
    assert!((75..100).contains(&advice.suggested()) && advice.warnings.is_empty(), "{advice:?}");

    world.offer(0, 0, 1, secs(8), Wait::Borrow);
    world.run_for(secs(11));
    assert!(world.advice(0).warnings[0].contains("grace is 5s"));
}

#[test]
fn the_wait_after_a_restore_refuses_nothing_under_observe_and_nothing_is_enforced_until_it_ends() {
    let mode = |mode| Patch { mode: Some(mode), ..Default::default() };
    let mut world = idle_fleet(2, mode(Mode::Observe), 1);
    world.restore();
    let pods = [0, world.add_pod()];
    pods.iter().for_each(|pod| world.set_load(*pod, 0, Load::steady(5.0)));
    world.run_for(secs(8));
    assert!(world.committed_state().restore_wait().is_some());
    assert_eq!((crate::refusals_in(&world), &*world.view(0).unwrap().condition), (0, "observing"));

    world.set(0, mode(Mode::Enforce));
    world.expect("enforcement", secs(10), |world| world.view(0).unwrap().enforced());
    assert!(world.committed_state().restore_wait().is_none());
}
