//! One pod is told to wait, and the fleet waits.

use std::time::Duration;

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::state::Patch;
use fleetcap_proto::{
    Moment,
    words::{Mode, OnOutage, OnPushback, PushbackScope},
};
use fleetcap_tests::{
    arrivals::CallLength,
    sim::{Load, Names, Setup, Wait, World, millis, secs},
};

use crate::{FOR_GOOD, QUEUED, calls_of, idle_fleet};

fn pausing(patch: Patch) -> Patch {
    Patch { on_pushback: Some(OnPushback::Pause), ..patch }
}

/// The next call is told to wait. Gives when its pod has heard that.
fn ask_for_pause(world: &mut World, key: Option<&str>, wait: Duration) -> Moment {
    (world.vendor.waits, world.vendor.wait_heard_at) = ((1, key.map(Into::into), wait), None);
    world.vendor.arrivals = Some(Vec::new());
    world.expect("the vendor's answer", secs(60), |world| world.vendor.wait_heard_at.is_some());
    world.now
}

fn calls_between(world: &World, from: Moment, to: Moment) -> usize {
    world.vendor.arrivals.iter().flatten().filter(|(at, ..)| from < *at && *at < to).count()
}

fn refused_for(world: &World, reason: Refusal) -> u64 {
    world.pods.iter().map(|pod| pod.bulkheads[0].outcomes.refusals_for(reason)).sum()
}

fn busy_fleet(patch: Patch, pods: usize) -> World {
    let mut world = idle_fleet(50, pausing(patch), pods);
    (0..pods).for_each(|pod| world.set_load(pod, 0, Load::steady(30.0 / pods as f64)));
    world.run_for(secs(3));
    world
}

#[test]
fn in_random_fleets_no_call_starts_from_two_round_trips_after_the_first_pod_heard_until_the_end() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let round_trip = Duration::from_secs_f64(0.1 / 500f64.powf(random.f64()));
        let (cap, pods, wait) = (random.u32(1..200), random.usize(1..=50), millis(random.u64(500..5_000)));
        let mut world = World::new(Setup { seed, ..Setup::default() });
        world.run_for(secs(4));
        world.set(0, pausing(Patch { max_concurrent: Some(cap), ..Patch::default() }));
        let erlangs = f64::from(cap) * [0.3, 0.8, 2.0][random.usize(..3)] / pods as f64;
        for _ in 0..pods {
            let (pod, wait) = (world.add_pod(), [Wait::Try, Wait::Borrow, QUEUED][random.usize(..3)]);
            world.pods[pod].round_trip = round_trip;
            let names = Names { classes: &[""], keys: [&[""][..], &["", "a", "b"]][random.usize(..2)] };
            world.add_load(
                pod,
                0,
                Load { erlangs, length: CallLength::Exponential(millis(200)), wait },
                names,
            );
        }
        world.run_for(secs(2));
        let heard_at = ask_for_pause(&mut world, None, wait);
        let told = world.vendor.arrivals.as_ref().unwrap()[0].1;
        world.run_for(wait + secs(5));
        // A clock may run 1% fast.
        let end = heard_at + wait.mul_f64(0.99);
        assert_eq!(calls_between(&world, heard_at + 2 * round_trip + millis(1), end), 0, "seed {seed}");
        let by_that_pod = world
            .vendor
            .arrivals
            .iter()
            .flatten()
            .filter(|(at, pod, _)| *pod == told && (heard_at..end).contains(at) && *at > heard_at);
        assert_eq!(by_that_pod.count(), 0, "seed {seed}");
        assert!(calls_between(&world, end, world.now) > 0, "seed {seed}");
    }
}

#[test]
fn queued_callers_that_have_time_wait_on_in_order_and_all_others_are_refused_at_once() {
    let mut world = idle_fleet(1, pausing(Patch::default()), 5);
    let hurried = Wait::Queue { limit: 9, max_wait: secs(5) };
    world.vendor.answer_time = secs(1);
    world.offer(0, 0, 1, secs(1), QUEUED);
    (world.vendor.waits, world.vendor.arrivals) = ((1, None, secs(10)), Some(Vec::new()));
    for (pod, wait) in [(3, QUEUED), (4, hurried), (0, QUEUED), (1, QUEUED)] {
        world.run_for(millis(100));
        world.offer(pod, 0, 1, millis(300), wait);
    }
    world.run_for(millis(700));
    assert_eq!(refused_for(&world, Refusal::Paused), 1);
    for wait in [Wait::Try, Wait::Borrow, hurried, QUEUED, Wait::Queue { limit: 1, max_wait: FOR_GOOD }] {
        world.offer(2, 0, 1, millis(300), wait);
        world.run_for(millis(1));
    }
    assert_eq!((refused_for(&world, Refusal::Paused), crate::refusals_in(&world)), (5, 5));
    world.run_for(secs(15));
    let arrivals = world.vendor.arrivals.take().unwrap();
    assert_eq!(arrivals.iter().map(|(_, pod, _)| *pod).collect::<Vec<_>>(), [0, 3, 0, 1, 2]);
    assert!(arrivals[1].0 > arrivals[0].0 + millis(10_800));
}

#[test]
fn calls_return_gradually_and_running_ones_are_left_alone() {
    let mut world = idle_fleet(50, pausing(Patch::default()), 2);
    world.offer(1, 0, 3, FOR_GOOD, QUEUED);
    world.run_for(secs(1));
    world.offer(0, 0, 1, secs(1), QUEUED);
    ask_for_pause(&mut world, None, secs(10));
    world.offer(0, 0, 60, FOR_GOOD, QUEUED);
    let calls = [9_500, 800, 800, 1_200].map(|time| {
        world.run_for(millis(time));
        world.in_flight(0)
    });
    assert!(matches!(calls, [3, 5..=15, 25..=35, 50]) && calls_of(&world, 1) == 3, "{calls:?}");
}

#[test]
fn a_pause_of_one_key_stops_only_that_key_in_every_class() {
    let classes = Some([("web".into(), Default::default())].into());
    let mut world = idle_fleet(
        99,
        pausing(Patch { pushback_scope: Some(PushbackScope::Key), classes, ..Patch::default() }),
        4,
    );
    (0..4).for_each(|pod| {
        world.add_load(pod, 0, Load::steady(8.0), Names { classes: &["", "web"], keys: &["", "a", "b"] })
    });
    for key in ["a", ""] {
        world.run_for(secs(5));
        world.reset_outcomes();
        let heard_at = ask_for_pause(&mut world, Some(key), secs(3));
        world.run_for(millis(2_900));
        assert_eq!(world.view(0).unwrap().key_pauses[0].key, key);
        let later = world.vendor.arrivals.iter().flatten().filter(|(at, ..)| *at > heard_at + millis(5));
        let keys: Vec<_> = later.map(|(.., key)| key).collect();
        assert!(keys.len() > 200 && keys.iter().all(|other| ***other != *key));
        assert_eq!(refused_for(&world, Refusal::Paused), crate::refusals_in(&world));
    }
}

#[test]
fn a_wait_is_cut_to_max_pause_even_after_it_has_begun_and_a_shorter_one_ends_nothing() {
    let mut world = busy_fleet(Patch { max_pause: Some(secs(60)), ..Patch::default() }, 3);
    world.vendor.answer_time = millis(100);
    (world.vendor.waits, world.vendor.arrivals) = ((1, None, Duration::MAX), Some(Vec::new()));
    world.expect("that call", secs(1), |world| world.vendor.waits.0 == 0);
    let began = ask_for_pause(&mut world, None, secs(1));
    world.run_for(secs(30));
    assert_eq!(calls_between(&world, began, world.now), 0);
    assert!(world.view(0).unwrap().summary.starts_with("Paused by the vendor: calls resume in 3"));
    world.set(0, Patch { max_pause: Some(secs(2)), ..Patch::default() });
    let took = world.expect("a call", secs(3), |world| world.in_flight(0) > 0);
    assert!(took > millis(1_900));
}

#[test]
fn resume_ignore_and_observe_each_end_it_even_for_a_pod_that_was_cut_off() {
    let endings: [fn(&mut World); 3] = [
        |world| world.send_resume(world.leader().unwrap(), 0),
        |world| world.set(0, Patch { on_pushback: Some(OnPushback::Ignore), ..Patch::default() }),
        |world| world.set(0, Patch { mode: Some(Mode::Observe), ..Patch::default() }),
    ];
    for end in endings {
        let mut world = busy_fleet(Patch::default(), 3);
        ask_for_pause(&mut world, None, secs(200));
        world.run_for(secs(1));
        world.cut_pod(0, secs(4));
        world.run_for(secs(1));
        end(&mut world);
        world.expect("calls", secs(1), |world| calls_of(world, 1) > 0);
        world.expect("the other pod's", secs(10), |world| calls_of(world, 0) > 0);
        world.reset_outcomes();
        world.run_for(secs(5));
        assert_eq!(refused_for(&world, Refusal::Paused), 0);
    }
}

#[test]
fn it_outlasts_an_election_and_the_pods_that_heard_it_and_stops_pods_of_the_first_release() {
    let mut world = busy_fleet(Patch::default(), 2);
    let heard_at = ask_for_pause(&mut world, None, secs(30));
    world.run_for(millis(5));
    world.crash(world.leader().unwrap(), secs(1));
    world.run_for(secs(8));
    (0..2).for_each(|pod| world.shut_down_pod(pod));
    world.run_for(secs(5));
    assert!(world.view(0).unwrap().leases.is_empty());
    let [new, old] = [world.add_pod(), world.add_pod()];
    world.pods[old].capabilities = None;
    [new, old].into_iter().for_each(|pod| world.set_load(pod, 0, Load::steady(5.0)));
    world.run_for(secs(20));
    assert_eq!(calls_between(&world, heard_at + millis(5), heard_at + millis(29_400)), 0);
    assert!(calls_of(&world, new) > 0 && calls_of(&world, old) > 0);
    assert_eq!(world.pods[new].bulkheads[0].outcomes.refusals_for(Refusal::Full) / 20, 0);
}

#[test]
fn a_pod_that_can_reach_nobody_pauses_and_resumes_by_itself() {
    for outage_cap in [0, 3] {
        let on_outage = Some(if outage_cap == 0 { OnOutage::Hold } else { OnOutage::Stop });
        let mut world = idle_fleet(9, pausing(Patch { on_outage, ..Patch::default() }), 0);
        world.add_pod_with_outage_cap(outage_cap);
        world.set_load(0, 0, Load::steady(5.0));
        world.run_for(secs(3));
        world.cut_pod(0, FOR_GOOD);
        world.run_for(secs(30));
        let heard_at = ask_for_pause(&mut world, None, secs(5));
        world.reset_outcomes();
        world.offer(0, 0, 1, FOR_GOOD, QUEUED);
        world.run_for(millis(4_900));
        assert_eq!(
            (calls_between(&world, heard_at, world.now), refused_for(&world, Refusal::Paused)),
            (0, crate::refusals_in(&world))
        );
        world.set_load(0, 0, None);
        world.expect("the queued call", millis(200), |world| calls_of(world, 0) == 1);
    }
}

#[test]
fn a_second_election_does_not_bring_back_a_pause_that_an_operator_ended() {
    let mut world = busy_fleet(Patch::default(), 3);
    ask_for_pause(&mut world, None, secs(200));
    world.run_for(secs(1));
    world.send_resume(world.leader().unwrap(), 0);
    world.run_for(secs(1));
    world.crash(world.leader().unwrap(), secs(1));
    world.run_for(secs(8));
    assert!(world.view(0).unwrap().paused_for.is_none() && world.in_flight(0) > 10);
}
