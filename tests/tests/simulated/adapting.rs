//! `on_pushback: adapt` finds what the vendor really takes.

use fleetcap_control_plane::state::{Class, Patch};
use fleetcap_proto::words::{Mode, OnPushback};
use fleetcap_tests::{
    sim::{Load, Names, Scope, Wait, World, millis, secs},
    trials::{
        for_each_seed,
        pushback::{Config, MAX_TURNED_AWAY, MIN_USED, soft_target},
    },
};

use crate::{QUEUED, mean_of};

/// Twice the cap of 50 is offered in calls of 200 ms, and the vendor takes 20.
fn settled() -> World {
    let mut world = Config::plain(millis(200), Wait::Borrow).start();
    world.vendor.real_cap = Some(20);
    world.run_for(secs(20));
    assert!(
        soft_target(&world).is_some_and(|target| (18..=22).contains(&target)),
        "{:?}",
        soft_target(&world)
    );
    world
}

#[test]
fn the_target_follows_a_real_cap_that_moves_with_short_calls_and_long() {
    for (mean, wait) in [(millis(20), Wait::Borrow), (millis(200), QUEUED), (secs(20), Wait::Borrow)] {
        let config = Config { pods: 3, load: 1.5, ..Config::plain(mean, wait) };
        let (turned_away, used) = config.follow_real_cap();
        assert!(turned_away <= MAX_TURNED_AWAY && used >= MIN_USED, "{config}: {turned_away}%, {used}%");
    }
}

#[test]
fn random_configurations_meet_every_target() {
    let is_quick = |it: &Config| it.phase().as_secs_f64() * (it.rate() + 3.0 * it.pods as f64) < 20_000.0;
    let configs: Vec<_> = (0..).map(Config::draw).filter(is_quick).take(6).collect();
    for_each_seed(0..6, 2, |index| {
        let config = &configs[index as usize];
        let figures = config.judge();
        assert!(figures.meet_targets(), "{config}\n{figures}");
    });
}

#[test]
fn a_trickle_of_errors_leaves_the_target_high_whatever_the_load_and_a_larger_one_is_learnt() {
    for load in [0.2, 0.7] {
        let config = Config { load, ..Config::plain(millis(200), Wait::Borrow) };
        assert_eq!(config.lowest_target(0.01), 100.0, "{config}");
    }
    let mut world = Config::plain(millis(200), Wait::Borrow).start();
    world.vendor.flakiness = 0.06;
    world.run_for(secs(60));
    assert!(mean_of(&mut world, 30, |world| soft_target(world).unwrap_or(50)) > 45.0);
}

#[test]
fn timeouts_lower_it_too() {
    let mut world = Config::plain(millis(200), Wait::Borrow).start();
    (world.vendor.real_cap, world.vendor.is_silent, world.vendor.answer_time) = (Some(20), true, secs(1));
    world.run_for(secs(30));
    (world.vendor.taken, world.vendor.turned_away) = (0, 0);
    assert!(mean_of(&mut world, 60, |world| world.vendor.at_work) > 17.0);
    assert!(world.vendor.turned_away * 50 < world.vendor.taken, "{} timed out", world.vendor.turned_away);
}

#[test]
fn it_never_goes_below_min_concurrent_nor_above_the_cap() {
    let mut world = settled();
    world.set(0, Patch { min_concurrent: Some(5), ..Patch::default() });
    world.vendor.real_cap = Some(0);
    world
        .run_until(secs(20), |world| soft_target(world).is_some_and(|target| target < 5))
        .inspect(|_| panic!("too low"));
    assert_eq!(soft_target(&world), Some(5));

    world.vendor.real_cap = None;
    world.set_cap(0, 3);
    world.run_for(secs(20));
    assert_eq!((soft_target(&world), world.view(0).unwrap().promised), (None, Some(3)));
}

#[test]
fn it_writes_nothing_to_the_log() {
    let mut world = Config { pods: 1, ..Config::plain(millis(200), QUEUED) }.start();
    world.run_for(secs(5));
    let entries = world.committed_index();
    world.vendor.real_cap = Some(20);
    world.run_for(secs(20));
    assert!(soft_target(&world).is_some());
    assert_eq!(world.committed_index(), entries);
}

#[test]
fn it_survives_an_election() {
    for crash in [false, true] {
        let mut world = settled();
        let leader = world.leader().unwrap();
        if crash {
            world.crash(leader, secs(60))
        } else {
            world.hand_over(leader)
        }
        world.vendor.real_cap = None;
        let mut peak = 0;
        world.expect("a new leader with a target", secs(10), |world| {
            peak = peak.max(world.in_flight(0));
            world.leader() != Some(leader) && soft_target(world).is_some()
        });
        assert!(
            peak <= 22 && (18..=22).contains(&soft_target(&world).unwrap()),
            "{peak}, {:?}",
            soft_target(&world)
        );
    }
}

#[test]
fn it_outlasts_the_last_pod_and_is_forgotten_slowly() {
    let mut world = settled();
    (0..10).for_each(|pod| world.shut_down_pod(pod));
    world.run_for(secs(8));
    let view = world.view(0).unwrap();
    assert!(view.leases.is_empty() && view.soft_target.is_some_and(|target| target < 30), "{view:?}");
    world.run_for(secs(60));
    assert_eq!(world.view(0).unwrap().summary, "Unused: no pod has a lease");
}

#[test]
fn ignore_pause_and_observe_count_pushback_and_lower_nothing() {
    let reactions =
        [OnPushback::Ignore, OnPushback::Pause].map(|it| Patch { on_pushback: Some(it), ..Patch::default() });
    for patch in reactions.into_iter().chain([Patch { mode: Some(Mode::Observe), ..Patch::default() }]) {
        let mut world = settled();
        world.set(0, patch);
        world.run_for(secs(15));
        let view = world.view(0).unwrap();
        let recent = view.activity.unwrap();
        assert!(view.soft_target.is_none() && recent.pushed_back() > 2 * recent.ok(), "{view:?}");
    }
}

#[test]
fn reservations_shrink_with_the_target() {
    let mut world = settled();
    let classes = [
        ("web".into(), Class { reserved: 30, ..Class::default() }),
        ("jobs".into(), Class { reserved: 20, ..Class::default() }),
    ];
    world.set(0, Patch { classes: Some(classes.into()), ..Patch::default() });
    for pod in 0..10 {
        world.set_load(pod, 0, None);
        world.add_load(pod, 0, Load::steady(10.0), Names { classes: &["web", "jobs"], keys: &[""] });
    }
    world.run_for(secs(20));
    let [web, jobs] =
        ["web", "jobs"].map(|class| mean_of(&mut world, 10, |world| world.in_flight_of(Scope::Class(class))));
    assert!((10.5..13.0).contains(&web) && (6.5..9.0).contains(&jobs), "{web} and {jobs}");
}

#[test]
fn an_idle_reservation_leaves_the_other_calls_their_part_of_a_low_target() {
    let mut world = settled();
    let classes = [("web".into(), Class { reserved: 10, ..Class::default() })];
    world.set(0, Patch { classes: Some(classes.into()), ..Patch::default() });
    world.vendor.real_cap = Some(4);
    world.run_for(secs(10));
    assert!(mean_of(&mut world, 10, |world| world.vendor.at_work) > 3.0);
    world.vendor.real_cap = None;
    world.expect("the recovery", secs(30), |world| soft_target(world).is_none());
}

#[test]
fn it_rises_again_when_only_pods_of_the_first_release_are_left() {
    let mut world = settled();
    let old = world.add_pod();
    world.pods[old].capabilities = None;
    world.set_load(old, 0, Load::steady(100.0));
    (0..old).for_each(|pod| world.shut_down_pod(pod));
    world.expect("the recovery", secs(30), |world| soft_target(world).is_none());
}

#[test]
fn after_timeouts_it_recovers_within_a_few_of_them() {
    let mut world = Config { pods: 2, ..Config::plain(millis(200), Wait::Borrow) }.start();
    (world.vendor.real_cap, world.vendor.is_silent, world.vendor.answer_time) = (Some(0), true, secs(20));
    world.expect("a low target", secs(1_000), |world| soft_target(world).is_some_and(|target| target < 20));
    world.vendor.real_cap = None;
    world.run_for(secs(20));
    world.expect("the recovery", secs(80), |world| soft_target(world).is_none());
}
