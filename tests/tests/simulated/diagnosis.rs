//! Each incident gets its own diagnosis, whatever the fleet.

use std::time::Duration;

use fleetcap_proto::v1::AdviseLimitResponse;
use fleetcap_tests::{
    arrivals::CallLength,
    sim::{Load, Setup, Wait, World, millis, secs},
};

use crate::{FOR_GOOD, QUEUED, fleet};

type Incident = fn(&mut World, Load);

fn set_loads(world: &mut World, load: Load) {
    (0..world.pods.len()).for_each(|pod| world.set_load(pod, 0, load));
}

fn lasting(load: Load, times: u32) -> Load {
    Load {
        erlangs: load.erlangs * f64::from(times),
        length: CallLength::Exponential(load.length.mean() * times),
        ..load
    }
}

/// Each with its condition, and words of its summary.
const INCIDENTS: [(Incident, &str, &str); 7] = [
    (|_, _| {}, "healthy", "in use"),
    (
        |world, load| set_loads(world, Load { erlangs: 4.0 * load.erlangs, ..load }),
        "saturated",
        "more traffic",
    ),
    (|world, load| set_loads(world, lasting(load, 5)), "slow_vendor", "calls take"),
    (|world, load| set_loads(world, lasting(load, 1_000_000)), "slow_vendor", "no call has ended"),
    (|world, _| world.vendor.real_cap = Some(5), "pushback", "set on_pushback to adapt"),
    (
        |world, _| {
            (world.vendor.real_cap, world.vendor.is_silent, world.vendor.answer_time) =
                (Some(0), true, secs(1))
        },
        "timing_out",
        "finish_abandoned",
    ),
    (
        |world, _| {
            world.offer(0, 0, 5, FOR_GOOD, QUEUED);
            world.run_for(secs(1));
            world.kill_pod(0)
        },
        "silent",
        "held for silent pods",
    ),
];

#[test]
fn in_random_fleets_each_incident_is_told_from_the_others() {
    for (seed, (incident, condition, words)) in (0..35).zip(INCIDENTS.into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (cap, pods, mean) = (random.u32(30..100), random.usize(2..20), millis(random.u64(100..600)));
        let mut world = World::new(Setup { seed, ..Setup::default() });
        world.set_cap(0, cap);
        (0..pods).for_each(|_| _ = world.add_pod());
        let wait = if random.bool() { QUEUED } else { Wait::Borrow };
        let load =
            Load { erlangs: 0.5 * f64::from(cap) / pods as f64, length: CallLength::Exponential(mean), wait };
        set_loads(&mut world, load);
        world.run_for(secs(15));
        incident(&mut world, load);
        // The diagnosis must not fade while the incident lasts.
        for time in [12, 60].into_iter().take(if condition == "silent" { 1 } else { 2 }) {
            world.run_for(secs(time));
            let view = world.view(0).unwrap();
            assert!(
                view.condition == condition && view.summary.contains(words),
                "seed {seed}: {}",
                view.summary
            );
        }
    }
}

#[test]
fn a_few_refusals_are_healthy_and_shown_as_a_share() {
    let mut world = fleet(50, &[3.5; 10]);
    let summaries = (0..60).map(|_| {
        world.run_for(secs(1));
        world.view(0).unwrap().summary
    });
    let summaries: Vec<_> = summaries.collect();
    assert!(summaries.iter().all(|it| it.starts_with("Healthy")), "{summaries:#?}");
    assert!(summaries.iter().any(|it| it.ends_with("% of calls refused")), "{summaries:#?}");
}

#[test]
fn a_lost_member_and_calls_that_got_no_answer_are_blamed_on_the_control_plane() {
    let mut world = fleet(50, &[10.0; 2]);
    let followers = [1, 2].map(|step| (world.leader().unwrap() + step) % 3);
    world.crash(followers[0], secs(40));
    world.run_for(secs(10));
    let view = world.view(0).unwrap();
    assert!(
        view.condition == "healthy"
            && view.cluster_warning.ends_with(&format!("cannot reach node {}", followers[0]))
    );
    world.crash(followers[1], secs(20));
    world.run_for(secs(28));
    assert_eq!(world.view(0).unwrap().condition, "unanswered");
    world.run_for(secs(20));
    let view = world.view(0).unwrap();
    assert_eq!((&*view.condition, &*view.cluster_warning), ("healthy", ""));
}

#[test]
fn advice_shows_a_slowdown_that_the_past_hour_hides_and_the_refusals_to_expect() {
    let mut world = fleet(50, &[35.0]);
    let time = |time: Option<prost_types::Duration>| Duration::try_from(time.unwrap()).unwrap();
    world.run_for(secs(600));
    let before = AdviseLimitResponse { limit: None, ..world.advice(0) };
    assert!(
        (0.003..0.02).contains(&before.refused_at_cap()) && before.refused_at_suggested() < 0.01,
        "{before:?}"
    );

    world.set_load(0, 0, Load { erlangs: 350.0, length: CallLength::Fixed(secs(2)), wait: Wait::Borrow });
    world.run_for(secs(15));
    let early = world.advice(0);
    assert!(
        early.warnings[0].starts_with("calls took 2")
            && early.refused_at_cap() > 0.8
            && early.refused_at_suggested() > 0.8,
        "{early:?}"
    );
    world.run_for(secs(15));
    let later = world.advice(0);
    assert!(time(later.hold_p95) < millis(220) && time(later.recent_hold_p95) > secs(1), "{later:?}");
}

#[test]
fn advice_warns_against_itself_while_the_vendor_pushes_back_and_afterwards() {
    let mut world = fleet(10, &[12.0]);
    let says = |world: &mut World, words| world.advice(0).warnings.iter().any(|it| it.contains(words));
    world.run_for(secs(20));
    assert!(says(&mut world, "mode observe") && !says(&mut world, "do not raise"));
    for (real_cap, words) in [(Some(4), "Vendor pushes back"), (None, "were pushed back or timed out")] {
        world.vendor.real_cap = real_cap;
        world.run_for(secs(20));
        assert!(
            says(&mut world, words) && !says(&mut world, "mode observe"),
            "{:?}",
            world.advice(0).warnings
        );
    }
}

#[test]
fn a_lease_shows_how_long_its_caller_waits_and_then_how_long_it_did() {
    let mut world = fleet(1, &[0.0; 2]);
    world.offer(0, 0, 1, secs(20), QUEUED);
    world.run_for(secs(1));
    world.offer(1, 0, 1, FOR_GOOD, QUEUED);
    let waited = [10_500, 30_000].map(|time| {
        world.run_for(millis(time));
        let lease = world.view(0).unwrap().leases.into_iter().find(|lease| lease.pod == "1").unwrap();
        lease.waited.unwrap().seconds
    });
    assert!(matches!(waited, [10, 18..=19]), "{waited:?}");
}

#[test]
fn a_correction_of_the_wall_clock_moves_the_present_and_the_past_together() {
    const HOUR: i64 = 3_600;
    let mut world = fleet(5, &[1.0]);
    world.run_for(secs(5));
    let times = |world: &mut World| {
        let view = world.view(0).unwrap();
        [view.as_of, view.events[0].time].map(|time| time.unwrap().seconds)
    };
    let [began, event] = times(&mut world);
    for (step, error) in (1..).zip([2 * HOUR, HOUR]) {
        world.wall_clock_error_ms = 1_000 * error;
        world.run_for(secs(10));
        let [now, then] = times(&mut world);
        assert!(
            now.abs_diff(began + 10 * step + error) <= 1 && then.abs_diff(event + error) <= 1,
            "{now} {then}"
        );
    }
}
