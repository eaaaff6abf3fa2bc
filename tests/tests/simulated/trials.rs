//! A call is refused, or kept waiting, only about as often as by one central semaphore.

use std::task::{Context, Waker};

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::state::{Class, Patch};
use fleetcap_proto::{Moment, v1::Cap, words::Fairness};
use fleetcap_tests::{
    arrivals::CallLength,
    sim::{Fate, Setup, Wait, World, millis, secs},
    trials::{Callers, Config, Workers, cases, draw_calls, judge, judge_over, run_many, simulate},
};

use crate::{QUEUED, calls_of, idle_fleet, permits_of};

fn refusals(world: &World, pod: usize) -> Vec<(Refusal, u64)> {
    world.pods[pod].bulkheads[0].outcomes.refused.clone().into_iter().collect()
}

#[test]
fn random_configurations_meet_every_target() {
    for (config, verdict) in run_many(0..60, 2, Config::draw) {
        assert!(verdict.worst().1 <= 1.0, "{config}\n{verdict}");
    }
}

#[test]
fn the_hard_cases_meet_their_targets() {
    let missed = cases(secs(200)).into_iter().filter_map(|case| {
        let figures = case.judge(&simulate(&case.config, &case.calls, &case.workers, case.span)).err()?;
        Some(format!("{}\n{figures}\n", case.name))
    });
    assert_eq!(missed.collect::<String>(), "");
}

#[test]
fn queued_jobs_keep_their_order_through_an_election() {
    for (fairness, crash) in
        [Fairness::Pods, Fairness::Callers].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let mut world = idle_fleet(1, Patch { fairness: Some(fairness), ..Default::default() }, 9);
        world.fates = Some(Vec::new());
        let order = [4, 7, 3, 8, 5, 1, 0, 6, 2];
        for pod in order {
            world.offer(pod, 0, 1, millis(1_100), QUEUED);
            world.run_for(millis(100));
        }
        let leader = world.leader().unwrap();
        if crash {
            world.crash(leader, secs(60))
        } else {
            world.hand_over(leader)
        }
        world.run_for(secs(20));
        assert_ne!(world.leader(), Some(leader));
        let served: Vec<_> =
            world.fates.iter().flatten().filter(|fate| fate.admitted).map(|fate| fate.pod).collect();
        assert_eq!(served, order, "{fairness}, crash: {crash}");
    }
}

#[test]
fn a_pod_that_makes_one_call_holds_one_permit() {
    let mut world = idle_fleet(2, Patch::default(), 1);
    world.offer(0, 0, 1, secs(60), QUEUED);
    world.run_for(secs(30));
    assert_eq!((calls_of(&world, 0), permits_of(&world, 0)), (1, 1));
}

#[test]
fn a_borrow_that_gets_no_answer_is_not_told_that_the_limit_is_full() {
    let mut world = idle_fleet(50, Patch::default(), 1);
    world.stall_stream(0, [true, true], secs(5));
    world.offer(0, 0, 2, secs(10), Wait::Borrow);
    let took = world.expect("a refusal", secs(2), |world| !refusals(world, 0).is_empty());
    assert_eq!(refusals(&world, 0), [(Refusal::NoAnswer, 1)]);
    assert!(took > millis(980));
}

#[test]
fn a_refusal_names_the_cap_that_it_met() {
    let classes = [("few".into(), Class { max: Some(2), ..Class::default() })].into();
    let patch = Patch { classes: Some(classes), per_key_max: Some(Some(1)), ..Default::default() };
    for (class, key, room, cap) in
        [("", "", 5, Cap::Limit), ("few", "", 2, Cap::Class), ("few", "k", 1, Cap::Key)]
    {
        let mut world = idle_fleet(5, patch.clone(), 2);
        let pool =
            world.pods[1].bulkheads[0].pool.group.pool(&fleetcap_proto::SlotName::unchecked(class, key));
        world.offer_as(0, (class, key), room, secs(60), Wait::Borrow);
        world.run_for(secs(5));
        world.offer_as(1, (class, key), 1, secs(60), Wait::Borrow);
        world.run_for(secs(1));
        assert_eq!((refusals(&world, 0), refusals(&world, 1)), (vec![], vec![(Refusal::Full, 1)]));
        assert_eq!(pool.hints.cap_met(), cap);
    }
}

#[test]
fn the_first_call_of_a_key_or_a_class_waits_out_its_commit_but_not_a_full_limit() {
    let hurried = Wait::Queue { limit: 1, max_wait: millis(1) };
    let classes = [("web".into(), Class::default())].into();
    let mut world = World::new(Setup { disk_write: millis(100), ..Setup::default() });
    world.run_for(secs(6));
    world.set(0, Patch { max_concurrent: Some(2), classes: Some(classes), ..Default::default() });
    world.add_pod();
    world.run_for(secs(3));
    for name in [("", "first"), ("web", "")] {
        world.offer_as(0, name, 1, secs(60), hurried);
        world.run_for(secs(1));
    }
    assert_eq!((calls_of(&world, 0), refusals(&world, 0)), (2, vec![]));

    world.offer_as(0, ("", "second"), 1, secs(60), hurried);
    world.expect("a refusal", millis(600), |world| refusals(world, 0) == [(Refusal::WaitTimeout, 1)]);
}

#[test]
fn a_commit_takes_under_two_writes_however_busy_the_log_is() {
    let sync = millis(20);
    let config = Config { keys: 100_000, sync, ..Config::plain(1_000, 50, 0.05, millis(100), millis(1)) };
    let waited = judge_over(&config, secs(3)).ours.mean_wait;
    assert!(waited > sync && waited < 2 * sync, "{waited:?}");
}

#[test]
fn a_missed_try_fetches_a_permit_that_stays_until_another_pod_needs_it() {
    let mut world = idle_fleet(1, Patch::default(), 2);
    for _ in 0..3 {
        let without = usize::from(permits_of(&world, 0) == 1);
        world.reset_outcomes();
        world.offer(without, 0, 1, millis(100), Wait::Try);
        world.run_for(secs(60));
        world.offer(without, 0, 1, millis(100), Wait::Try);
        world.run_for(secs(1));
        assert_eq!(refusals(&world, without), [(Refusal::Full, 1)]);
        assert_eq!((permits_of(&world, without), permits_of(&world, 1 - without)), (1, 0));
    }
}

#[test]
fn a_caller_that_finds_the_queue_full_of_calls_that_are_then_admitted_takes_their_place() {
    let mut world = idle_fleet(3, Patch::default(), 1);
    world.offer(0, 0, 5, millis(100), Wait::Queue { limit: 1, max_wait: secs(1) });
    world.run_for(secs(1));
    assert_eq!(
        (world.pods[0].bulkheads[0].outcomes.admitted, refusals(&world, 0)),
        (4, vec![(Refusal::QueueFull, 1)])
    );
}

#[test]
fn a_frozen_pod_at_the_head_of_the_line_is_passed_over() {
    let mut world = idle_fleet(1, Patch::default(), 3);
    for pod in 0..3 {
        world.offer(pod, 0, 1, secs(5), QUEUED);
        world.run_for(millis(100));
    }
    world.freeze_pod(1, secs(8));
    world.expect("the third pod's call", secs(5), |world| calls_of(world, 2) == 1);
    world.expect("the second pod's", secs(6), |world| calls_of(world, 1) == 1);
}

#[test]
fn a_job_that_has_queued_for_an_hour_is_not_overtaken() {
    let mut world = idle_fleet(1, Patch::default(), 3);
    let patient = Wait::Queue { limit: 1, max_wait: secs(10_000) };
    for (pod, length, pause) in [(0, 3_600, 1), (1, 10, 3_590), (2, 10, 10)] {
        world.offer(pod, 0, 1, secs(length), patient);
        world.run_for(secs(pause));
    }
    assert_eq!((calls_of(&world, 1), calls_of(&world, 2)), (1, 0));
}

#[test]
fn a_burst_of_misses_beyond_the_cap_does_not_keep_later_ones_from_fetching_a_permit() {
    let mut world = idle_fleet(1, Patch::default(), 2);
    for _ in 0..3 {
        world.offer(1, 0, 1, millis(100), Wait::Borrow);
        world.run_for(secs(5));
        world.offer(0, 0, 5, millis(100), Wait::Try);
        world.run_for(secs(5));
        assert_eq!(permits_of(&world, 0), 1);
    }
}

#[test]
fn a_permit_that_a_leaving_pod_returns_goes_at_once_to_a_caller_of_its_key() {
    let mut world = idle_fleet(9, Patch { per_key_max: Some(Some(1)), ..Default::default() }, 2);
    world.offer_as(0, ("", "k"), 1, millis(2_400), QUEUED);
    world.offer_as(0, ("", "other"), 1, secs(60), QUEUED);
    world.run_for(secs(1));
    world.offer_as(1, ("", "k"), 1, secs(60), QUEUED);
    world.shut_down_pod(0);
    world.expect("the first call's end", secs(2), |world| calls_of(world, 0) == 1);
    world.expect("the next", millis(5), |world| calls_of(world, 1) == 1);
}

#[test]
fn a_permit_that_is_offered_is_asked_for_even_from_a_pod_that_has_a_caller_queued() {
    let mut world = idle_fleet(1, Patch::default(), 2);
    world.offer(0, 0, 2, secs(60), QUEUED);
    let pool = world.pods[0].bulkheads[0].pool.clone();
    let mut wanted = std::pin::pin!(pool.listeners.until_wanted());
    let mut is_wanted = || wanted.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
    assert_eq!(world.run_until(secs(5), |_| is_wanted()), None, "no other pod wants it");
    world.offer(1, 0, 1, secs(60), QUEUED);
    world.expect("the signal", millis(5), |_| is_wanted());
}

#[test]
fn pods_fetch_and_queue_over_streams_that_carry_no_claims() {
    let mut world = World::with_cap(2);
    for _ in 0..8 {
        let pod = world.add_pod();
        world.pods[pod].capabilities = None;
    }
    world.run_for(secs(1));
    (0..8).for_each(|pod| world.offer(pod, 0, 3, millis(50), QUEUED));
    world.run_for(secs(5));
    for pod in 0..8 {
        world.offer(pod, 0, 1, millis(50), Wait::Try);
        world.run_for(millis(100));
        world.offer(pod, 0, 1, millis(50), Wait::Try);
        world.run_for(secs(2));
        assert!(world.pods[pod].bulkheads[0].outcomes.admitted >= 4, "pod {pod}");
    }
}

/// The bounds are what the first release refused of the same calls on real nodes, by `lab releases --only-try`.
#[test]
fn callers_that_only_try_are_refused_about_as_often_as_under_the_first_release_with_either_agent() {
    for (seed, released, margin) in [
        (600_009, 28.4, 1.0),
        (600_021, 53.9, 0.0),
        (600_056, 50.2, 1.0),
        (600_094, 44.8, 3.0),
        (610_006, 55.8, 5.0),
    ] {
        for has_old_agents in [false, true] {
            let mut config =
                Config { callers: Callers::All(Wait::Try), has_old_agents, ..Config::draw(seed) };
            config.settings.fairness = Fairness::Pods;
            let refused = judge_over(&config, secs(60)).ours.refused;
            assert!(refused <= released + margin, "{config}, old agents: {has_old_agents}: {refused}%");
        }
    }
}

#[test]
fn pods_that_call_without_a_pause_take_turns_when_they_outnumber_the_permits() {
    for (wait, length) in [Wait::Borrow, Wait::Try].into_iter().flat_map(|it| [(it, 20), (it, 2_000)]) {
        let config = Config::plain(3, 10, 1.0, millis(length), millis(1));
        let workers = |pod| Workers { pod, count: 2, length: CallLength::Fixed(millis(length)), wait };
        let run = simulate(&config, &[], &(0..10).map(workers).collect::<Vec<_>>(), secs(60));
        let served = |pod| run.fates.iter().filter(|fate| fate.admitted && fate.pod == pod).count();
        let served: Vec<_> = (0..10).map(served).collect();
        let (least, all) = (served.iter().min().unwrap(), served.iter().sum::<usize>());
        assert!(
            least * 40 > all && millis(length) * all as u32 > secs(150),
            "{wait:?}, {length} ms: {served:?}"
        );
    }
}

#[test]
fn holders_that_keep_their_permits_take_turns_at_being_told() {
    let mut world = idle_fleet(3, Patch::default(), 4);
    (0..3).for_each(|pod| world.offer(pod, 0, 1, secs(60), QUEUED));
    world.run_for(secs(1));
    world.offer(3, 0, 1, secs(60), QUEUED);
    let pools = [0, 1, 2].map(|pod| world.pods[pod].bulkheads[0].pool.clone());
    let listen = |pod: usize| Box::pin(pools[pod].listeners.until_wanted());
    let (mut listening, mut told) = ([0, 1, 2].map(listen), [0; 3]);
    world.expect("six signals", secs(15), |_| {
        for pod in 0..3 {
            while listening[pod].as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                (listening[pod], told[pod]) = (listen(pod), told[pod] + 1);
            }
        }
        told.iter().sum::<u32>() == 6
    });
    assert_eq!(told, [2; 3]);
}

#[test]
fn pods_whose_callers_retry_settle_at_equal_shares_and_then_move_no_permit() {
    for (cap, pods, round_trip) in [(50, 10, 1), (50, 10, 20), (12, 3, 5), (23, 5, 1)] {
        let config = Config::plain(cap, pods, 1.0, millis(200), millis(round_trip));
        let workers = |pod| Workers { pod, count: 15, length: config.length, wait: Wait::Borrow };
        let run = simulate(&config, &[], &(0..pods).map(workers).collect::<Vec<_>>(), secs(20));
        let shares = |tenths: u64| {
            let at = Moment::ZERO + millis(100 * tenths);
            let is_running = |fate: &&Fate| {
                let began = fate.offered_at + fate.waited;
                fate.admitted && (began..began + fate.length).contains(&at)
            };
            let mut shares = vec![0; pods];
            run.fates.iter().filter(is_running).for_each(|fate| shares[fate.pod] += 1);
            shares
        };
        let settled = shares(100);
        assert!(settled.iter().all(|share| *share >= cap / pods as u32), "{config}: {settled:?}");
        (100..200).for_each(|tenths| assert_eq!(shares(tenths), settled, "{config}"));
    }
}

#[test]
fn borrows_do_not_lengthen_the_waits_of_a_queue_that_comes_and_goes() {
    for (cap, pods, call) in [(10, 40, 100), (60, 150, 250), (200, 12, 60)] {
        let callers = Callers::Half(Wait::Queue { limit: 20, max_wait: secs(5) });
        let config = Config { callers, burst: 3.0, ..Config::plain(cap, pods, 1.1, millis(call), millis(2)) };
        let verdict = judge(&config);
        assert!(verdict.worst().1 <= 1.0, "{config}\n{verdict}");
    }
}

#[test]
fn a_pod_that_retries_or_queues_does_not_shut_out_modest_pods_even_where_some_of_them_queue() {
    for (wait, count) in [(Wait::Borrow, 60), (QUEUED, 60), (QUEUED, 48)] {
        let mut config =
            Config { callers: Callers::Half(QUEUED), ..Config::plain(50, 9, 0.36, millis(200), millis(1)) };
        let calls = draw_calls(&config, secs(60));
        config.round_trips.push(millis(1));
        let run =
            simulate(&config, &calls, &[Workers { pod: 9, count, length: config.length, wait }], secs(60));
        let borrows = || run.fates.iter().filter(|fate| fate.pod < 9 && !fate.may_queue);
        let (refused, all) = (borrows().filter(|fate| !fate.admitted).count(), borrows().count());
        assert!(refused * 10 < all, "beside {count} callers that {wait:?}: {refused} of {all} refused");
    }
}

#[test]
fn a_borrow_whose_ceiling_must_rise_still_waits_its_turn_beside_a_pod_that_retries() {
    let (mut refused, mut all) = (0, 0);
    for seed in 0..6 {
        let mut config = Config { seed, ..Config::plain(50, 9, 0.36, secs(2), millis(1)) };
        // Ceilings rise in a fleet's first seconds.
        let calls = draw_calls(&config, secs(15));
        config.round_trips.push(millis(1));
        let workers = Workers { pod: 9, count: 60, length: config.length, wait: Wait::Borrow };
        let run = simulate(&config, &calls, &[workers], secs(15));
        let borrows = || run.fates.iter().filter(|fate| fate.pod < 9);
        refused += borrows().filter(|fate| !fate.admitted).count();
        all += borrows().count();
    }
    assert!(refused * 14 < all, "{refused} of {all} refused");
}

#[test]
fn workers_that_just_fill_the_cap_do_not_shut_out_a_modest_pod_beside_one_that_queues() {
    let mut config =
        Config { callers: Callers::Half(QUEUED), ..Config::plain(50, 2, 0.008, millis(200), millis(1)) };
    let calls = draw_calls(&config, secs(120));
    config.round_trips.extend([millis(1); 2]);
    let workers = [2, 3].map(|pod| Workers { pod, count: 25, length: config.length, wait: Wait::Borrow });
    let run = simulate(&config, &calls, &workers, secs(120));
    let borrows = || run.fates.iter().filter(|fate| fate.pod == 1);
    let (refused, all) = (borrows().filter(|fate| !fate.admitted).count(), borrows().count());
    assert!(refused * 10 < all, "{refused} of {all} refused");
}

#[test]
fn a_pod_that_is_too_steady_to_report_is_not_taken_for_a_stuck_vendor() {
    let mut config = Config::plain(20, 1, 0.000_5, millis(50), millis(1));
    let calls = draw_calls(&config, secs(200));
    config.round_trips.push(millis(1));
    let workers = Workers { pod: 1, count: 20, length: config.length, wait: QUEUED };
    let run = simulate(&config, &calls, &[workers], secs(200));
    let admitted = run.fates.iter().filter(|fate| fate.pod == 0 && fate.admitted).count();
    assert_eq!(admitted, calls.len());
}

#[test]
fn under_fairness_by_callers_a_queue_in_a_pod_of_the_first_release_gets_its_turn() {
    let mut world = idle_fleet(3, Patch { fairness: Some(Fairness::Callers), ..Patch::default() }, 1);
    let old = world.add_pod();
    world.pods[old].capabilities = None;
    world.run_for(secs(1));
    world.offer(old, 0, 1, secs(60), QUEUED);
    world.run_for(secs(1));
    world.offer(0, 0, 2, millis(100), QUEUED);
    world.run_for(millis(50));
    world.offer(old, 0, 1, secs(60), QUEUED);
    world.run_for(millis(10));
    let (start, length) = (world.now + millis(45), millis(100));
    (0..100).for_each(|round| world.offer_at(start + length * round / 2, 0, 0, length, QUEUED));
    world.offer(0, 0, 10, length, QUEUED);
    world.expect("its second call", secs(1), |world| calls_of(world, old) == 2);
}
