//! Limits that count cost. The checker sums the costs at the vendor throughout.

use std::time::Duration;

use fleetcap_agent::pool::Refusal;
use fleetcap_control_plane::state::{Class, Patch};
use fleetcap_proto::{
    Capabilities, Rate, SlotName,
    words::{Counts, Fairness, Mode, OnPushback},
};
use fleetcap_tests::{
    arrivals::CallLength,
    sim::{Costs, Load, Names, Outcomes, Wait, World, millis, secs},
    trials::for_each_seed,
};

use crate::{
    FOR_GOOD, permits_of,
    rates::{BRIEF, PATIENT, calls_per_second, fleet_with, rate},
};

pub fn by_cost(settings: Patch) -> Patch {
    Patch { counts: Some(Counts::Cost), ..settings }
}

pub fn cap(permits: u32) -> Patch {
    Patch { max_concurrent: Some(permits), ..Default::default() }
}

pub fn outcomes(world: &World, pod: usize) -> &Outcomes {
    &world.pods[pod].bulkheads[0].outcomes
}

/// Offers one lasting call that borrows, and gives why it was refused.
pub fn ask(world: &mut World, pod: usize, (class, key): (&str, &str), cost: u32) -> Option<Refusal> {
    world.reset_outcomes();
    world.offer_on(pod, 0, SlotName::unchecked(class, key), cost, FOR_GOOD, Wait::Borrow);
    world.expect("an answer", millis(400), |world| {
        outcomes(world, pod).admitted + outcomes(world, pod).refusals() > 0
    });
    outcomes(world, pod).refused.keys().next().copied()
}

pub const PLAIN: (&str, &str) = ("", "");

fn cost_admitted(world: &World) -> f64 {
    world.pods.iter().map(|pod| pod.bulkheads[0].outcomes.cost as f64).sum()
}

#[test]
fn a_call_gets_all_of_its_cost_or_none_and_a_lighter_one_gets_what_is_left() {
    for (settings, refusal) in [(cap(100), Refusal::Full), (rate("100/1m"), Refusal::RateExceeded)] {
        let mut world = fleet_with(by_cost(settings), 2);
        let answers = [(0, 60), (1, 41), (1, 30), (0, 11), (0, 10), (1, 1)]
            .map(|(pod, cost)| ask(&mut world, pod, PLAIN, cost));
        assert_eq!(answers, [None, Some(refusal), None, Some(refusal), None, Some(refusal)]);
    }
}

#[test]
fn a_light_call_is_not_refused_for_coming_just_behind_a_heavy_one() {
    for light_pod in [0, 1] {
        let mut world = fleet_with(by_cost(cap(100)), 3);
        assert_eq!(ask(&mut world, 2, PLAIN, 70), None);
        for (pod, cost) in [(0, 50), (light_pod, 20)] {
            world.offer_on(pod, 0, SlotName::default(), cost, FOR_GOOD, Wait::Borrow);
        }
        world.run_for(secs(1));
        assert_eq!((world.in_flight(0), crate::refusals_in(&world)), (90, 1));
    }
}

#[test]
fn callers_that_each_need_most_of_the_cap_hold_no_part_of_it_and_take_turns() {
    let mut world = fleet_with(by_cost(cap(100)), 3);
    for pod in 0..2 {
        world.offer_on(pod, 0, SlotName::default(), 40, millis(100), PATIENT);
    }
    world.run_for(millis(50));
    for pod in [0, 1, 2, 0, 1, 2] {
        world.offer_on(pod, 0, SlotName::default(), 70, secs(1), PATIENT);
    }
    world.run_for(millis(500));
    let mut held = [0, 1, 2].map(|pod| permits_of(&world, pod));
    held.sort_unstable();
    assert_eq!(held, [0, 0, 70]);
    world.expect("every call", secs(5), |world| world.vendor.taken == 8);
}

#[test]
fn a_call_that_costs_the_whole_cap_does_not_starve_behind_light_ones() {
    let class = |share| Class { share, ..Default::default() };
    let classes = Some([("web".into(), class(5)), ("jobs".into(), class(1))].into());
    let settings = [cap(40), rate("40/1s")].map(|it| by_cost(Patch { classes: classes.clone(), ..it }));
    let rivals = [
        (Names::NONE, PLAIN),
        (Names { classes: &["web"], keys: &[""] }, ("jobs", "")),
        (Names { classes: &[""], keys: &["a", "b", "c"] }, ("", "d")),
        (Names { classes: &["web"], keys: &["a"] }, ("jobs", "a")),
    ];
    for (settings, (names, (class, key))) in settings.iter().flat_map(|it| rivals.map(|rival| (it, rival))) {
        for (fairness, per_key_max) in
            [(Fairness::Pods, None), (Fairness::Callers, None), (Fairness::Pods, Some(20))]
        {
            let settings =
                Patch { fairness: Some(fairness), per_key_max: Some(per_key_max), ..settings.clone() };
            let mut world = fleet_with(settings, 5);
            for (pod, wait) in (1..).zip([
                Wait::Borrow,
                Wait::Try,
                Wait::Queue { limit: 5, max_wait: secs(1) },
                Wait::Borrow,
            ]) {
                world.add_load(
                    pod,
                    0,
                    Load { erlangs: 25.0, length: CallLength::Uniform(millis(500)), wait },
                    names,
                );
            }
            world.run_for(secs(3));
            let cost = per_key_max.filter(|_| !key.is_empty()).unwrap_or(40);
            world.offer_on(0, 0, SlotName::unchecked(class, key), cost, BRIEF, PATIENT);
            let took = world.run_until(secs(3), |world| outcomes(world, 0).admitted == 1);
            assert!(took.is_some(), "{fairness}, {per_key_max:?} and {names:?}");
        }
    }
}

#[test]
fn permits_that_are_kept_for_a_heavy_call_keep_no_other_key_or_reservation_waiting() {
    let classes = [("web".into(), Class { reserved: 20, ..Default::default() })];
    let settings = Patch { classes: Some(classes.into()), per_key_max: Some(Some(30)), ..cap(100) };
    let mut world = fleet_with(by_cost(settings), 3);
    assert_eq!(ask(&mut world, 0, ("", "a"), 20), None);
    world.offer_on(1, 0, SlotName::unchecked("", "a"), 25, BRIEF, PATIENT);
    world.run_for(secs(1));
    assert_eq!([("", "a"), ("", "b")].map(|name| ask(&mut world, 2, name, 5)), [Some(Refusal::Full), None]);
    world.offer_on(1, 0, SlotName::default(), 70, BRIEF, PATIENT);
    world.run_for(secs(1));
    assert_eq!([PLAIN, ("web", "")].map(|name| ask(&mut world, 2, name, 5)), [Some(Refusal::Full), None]);
}

#[test]
fn a_cost_that_can_never_fit_is_refused_at_once_and_fits_once_the_cap_is_raised() {
    let class = |reserved, max| Class { reserved, max, ..Default::default() };
    let classes = [("web".into(), class(30, None)), ("jobs".into(), class(0, Some(10)))];
    let settings = Patch { classes: Some(classes.into()), per_key_max: Some(Some(20)), ..rate("100/1m") };
    let mut world = fleet_with(by_cost(settings), 1);
    // The second time the pod knows, and refuses with no message.
    for within in [millis(5), Duration::from_micros(1)] {
        for (name, most) in [(("web", ""), 100), (PLAIN, 70), (("jobs", ""), 10), (("web", "k"), 20)] {
            world.reset_outcomes();
            world.offer_on(0, 0, SlotName::unchecked(name.0, name.1), most + 1, BRIEF, PATIENT);
            world.run_for(within);
            assert_eq!(outcomes(&world, 0).refusals_for(Refusal::CostTooHigh), 1, "{name:?} in {within:?}");
        }
    }
    assert_eq!(ask(&mut world, 0, PLAIN, u32::MAX), Some(Refusal::CostTooHigh));
    world.set(0, Patch { per_key_max: Some(Some(21)), ..Default::default() });
    world.run_for(millis(50));
    assert_eq!([ask(&mut world, 0, ("web", "k"), 21), ask(&mut world, 0, PLAIN, 70)], [None; 2]);

    // A lowering ends a wait that it makes hopeless. A cap of 0 only pauses.
    world.reset_outcomes();
    world.offer_on(0, 0, SlotName::unchecked("web", ""), 60, BRIEF, PATIENT);
    for (text, refusals) in [("0/1m", 0), ("50/1m", 1)] {
        world.set(0, rate(text));
        world.run_for(secs(1));
        assert_eq!(outcomes(&world, 0).refusals_for(Refusal::CostTooHigh), refusals, "{text}");
    }
}

#[test]
fn a_caller_that_only_tries_learns_from_one_miss_that_its_cost_can_never_fit_its_key() {
    let mut world = fleet_with(by_cost(Patch { per_key_max: Some(Some(100)), ..cap(1_000) }), 1);
    for cost in [500, 500, 500, 100, 100] {
        world.offer_on(0, 0, SlotName::unchecked("", "k"), cost, FOR_GOOD, Wait::Try);
        world.run_for(millis(20));
    }
    let outcomes = outcomes(&world, 0);
    assert_eq!((outcomes.refusals_for(Refusal::CostTooHigh), outcomes.admitted), (2, 1), "{outcomes:?}");
}

#[test]
fn a_cost_can_be_as_large_as_any_rate() {
    let mut world =
        fleet_with(by_cost(Patch { per_key_max: Some(Some(60_000_000)), ..rate("100000000/1m") }), 1);
    let answers = [60_000_000, 1].map(|cost| ask(&mut world, 0, ("", "k"), cost));
    assert_eq!(answers, [None, Some(Refusal::RateExceeded)]);
    assert_eq!([40_000_001, 40_000_000].map(|cost| ask(&mut world, 0, PLAIN, cost).is_none()), [false, true]);
}

#[test]
fn a_refund_is_room_for_any_pod_at_once() {
    for settings in [cap(100), rate("100/1m")] {
        let mut world = fleet_with(by_cost(settings), 2);
        assert_eq!(ask(&mut world, 0, PLAIN, 90), None);
        world.offer_on(1, 0, SlotName::default(), 60, FOR_GOOD, PATIENT);
        world.run_for(secs(1));
        world.settle_last_call(0, 30);
        world.expect("the waiting call", millis(20), |world| world.vendor.taken == 2);
        assert_eq!([11, 10].map(|cost| ask(&mut world, 1, PLAIN, cost).is_none()), [false, true]);
    }
}

#[test]
fn a_refund_that_comes_after_its_permits_have_cooled_frees_no_other_calls() {
    let mut world = fleet_with(by_cost(rate("100/1s")), 1);
    assert_eq!(ask(&mut world, 0, PLAIN, 100), None);
    world.run_for(secs(2));
    world.offer_on(0, 0, SlotName::default(), 100, BRIEF, Wait::Borrow);
    world.run_for(millis(100));
    world.settle_last_call(0, 0);
    world.run_for(millis(100));
    assert_eq!(ask(&mut world, 0, PLAIN, 1), Some(Refusal::RateExceeded));
}

#[test]
fn a_call_that_has_ended_is_refunded_only_while_its_own_permits_cool() {
    // After 20 s the key's slot has been closed, and a later call has spent the whole rate in a new one.
    for (wait, is_refunded) in [(1, true), (11, false), (20, false)] {
        let mut world = fleet_with(by_cost(rate("100/10s")), 1);
        world.pods[0].bulkheads[0].costs.settles_late = true;
        for pause in [secs(wait), millis(400)] {
            world.offer_on(0, 0, SlotName::unchecked("", "tenant"), 100, BRIEF, Wait::Borrow);
            world.run_for(pause);
        }
        world.settle_ended_call(0, 30);
        world.run_for(millis(400));
        let fits = [71, 70].map(|cost| ask(&mut world, 0, ("", "tenant"), cost).is_none());
        assert_eq!(fits, [false, is_refunded], "after {wait} s");
    }
}

#[test]
fn a_cost_beyond_the_estimate_is_taken_from_the_rate_and_from_later_calls() {
    let mut world = fleet_with(by_cost(rate("100/10s")), 2);
    assert_eq!(ask(&mut world, 0, PLAIN, 10), None);
    world.settle_last_call(0, 70);
    world.run_for(secs(5));
    assert_eq!([31, 30].map(|cost| ask(&mut world, 1, PLAIN, cost).is_none()), [false, true]);
    // There is no room for this until the first 70 have cooled.
    world.settle_last_call(1, 80);
    world.run_for(secs(6));
    assert_eq!([21, 20].map(|cost| ask(&mut world, 0, PLAIN, cost).is_none()), [false, true]);
}

#[test]
fn a_refusal_says_when_enough_has_cooled_for_the_cost() {
    for (cost, seconds) in [(20, 30..32), (21, 40..42), (51, 50..52)] {
        let mut world = fleet_with(by_cost(rate("100/1m")), 3);
        for (pod, spent) in [(0, 15), (1, 30), (0, 50)] {
            assert_eq!(ask(&mut world, pod, PLAIN, spent), None);
            world.run_for(secs(10));
        }
        assert_eq!(ask(&mut world, 2, PLAIN, cost), Some(Refusal::RateExceeded));
        let wait = outcomes(&world, 2).last_refusal.clone().unwrap().1.unwrap();
        assert!(seconds.contains(&wait.as_secs()), "{cost}: {wait:?}");
        // The pods' clocks may differ by 1%.
        world.run_for(wait.mul_f64(1.01));
        assert_eq!(ask(&mut world, 2, PLAIN, cost), None);
    }
}

#[test]
fn queued_callers_with_costs_up_to_a_fifth_of_the_rate_use_85_percent_of_it() {
    let used = for_each_seed(0..12, 2, |seed| fleetcap_tests::trials::costs::overload(seed).used);
    assert!(used.iter().all(|used| *used >= 0.85), "{used:?}");
}

#[test]
fn a_steady_pods_calls_mostly_wait_on_no_message() {
    for (pods, text) in [(1, "43000/1s"), (5, "215000/1s"), (3, "129000/20s")] {
        let (mut world, Rate { window, .. }) = (fleet_with(by_cost(rate(text)), pods), text.parse().unwrap());
        for pod in 0..pods {
            world.pods[pod].bulkheads[0].costs = Costs::between(500, 1_500);
            world.set_load(pod, 0, calls_per_second(30.0 / window.as_secs_f64(), Wait::Borrow));
        }
        world.run_for(5 * window);
        world.reset_outcomes();
        world.run_for(30 * window);
        let [local, all] = [|it: &Outcomes| it.local, |it: &Outcomes| it.admitted + it.refusals()]
            .map(|count| (0..pods).map(|pod| count(outcomes(&world, pod))).sum::<u64>() as f64);
        assert!(local >= 0.9 * all, "{text}: {local} of {all}");
    }
}

#[test]
fn an_agent_that_cannot_count_cost_gets_no_lease() {
    let mut world = fleet_with(by_cost(cap(100)), 0);
    let old = world.add_pod();
    world.pods[old].capabilities = Some(Capabilities(15));
    world.run_for(secs(2));
    assert_eq!(ask(&mut world, old, PLAIN, 50), Some(Refusal::NoLease));
}

#[test]
fn observe_lets_any_cost_through_and_advise_sizes_the_cost() {
    let mut world = fleet_with(by_cost(Patch { mode: Some(Mode::Observe), ..rate("6000/1m") }), 3);
    assert_eq!(ask(&mut world, 0, PLAIN, 6_001), None);
    for pod in 0..3 {
        world.pods[pod].bulkheads[0].costs = Costs::between(50, 150);
        world.set_load(pod, 0, calls_per_second(1.0, Wait::Borrow));
    }
    world.vendor.arrivals = Some(Vec::new());
    world.run_for(secs(900));
    let (limit, advice, arrivals) =
        (world.view(0).unwrap(), world.advice(0), world.vendor.arrivals.take().unwrap());
    let calls_after =
        |first| arrivals.iter().filter(|(at, ..)| (first..first + millis(61_200)).contains(at)).count();
    let busiest = 100.0 * arrivals.iter().map(|(at, ..)| calls_after(*at)).max().unwrap() as f64;
    assert!(
        (0.9..1.1).contains(&(advice.concurrency() / busiest)) && advice.refused_at_cap() > 0.5,
        "{advice:?}"
    );
    assert!((14_000..23_000).contains(&limit.demand()) && limit.would_refuse() > 1_200, "{}", limit.summary);
    assert_eq!(crate::refusals_in(&world), 0);
}

#[test]
fn adapt_finds_the_cost_that_the_vendor_really_takes() {
    let mut world = fleet_with(by_cost(Patch { on_pushback: Some(OnPushback::Adapt), ..cap(50_000) }), 5);
    (world.vendor.counts_cost, world.vendor.answer_time) = (true, millis(5));
    for pod in 0..5 {
        world.pods[pod].bulkheads[0].costs = Costs::between(500, 1_500);
        world.set_load(
            pod,
            0,
            Load { wait: Wait::Queue { limit: 10, max_wait: secs(1) }, ..Load::steady(15.0) },
        );
    }
    for real in [20_000, 40_000] {
        world.vendor.real_cap = Some(real);
        world.run_for(secs(40));
        world.reset_outcomes();
        let (before, time) = ([world.vendor.taken, world.vendor.turned_away], Duration::from_secs(60));
        world.run_for(time);
        let turned_away =
            (world.vendor.turned_away - before[1]) as f64 / (world.vendor.taken - before[0]) as f64;
        let used = cost_admitted(&world) * 0.2 / time.as_secs_f64() / f64::from(real);
        assert!(used >= 0.85 && turned_away <= 0.02, "{real}: {used} used and {turned_away} turned away");
    }
}
