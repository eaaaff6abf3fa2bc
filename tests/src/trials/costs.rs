//! How much of a limit queued callers use in overload, with costs and with links. Each seed draws its own fleet.

use std::time::Duration;

use fastrand::Rng;
use fleetcap_control_plane::state::Patch;
use fleetcap_proto::{
    Rate,
    words::{Counts, Fairness},
};

use crate::{
    arrivals::CallLength,
    sim::{Costs, Load, Setup, Wait, World, millis, secs},
};

const WINDOWS_SCORED: u32 = 40;

#[derive(Debug)]
pub struct Usage {
    /// The part of the tightest limit, and what it should be at least.
    pub used: f64,
    pub target: f64,
    pub drawn: String,
}

/// A rate that counts cost, with costs from 1 to a fifth of it.
pub fn overload(seed: u64) -> Usage {
    let mut random = Rng::with_seed(seed);
    let tokens =
        Rate { calls: (50.0 * times(&mut random, 200_000.0)) as u32, window: any_window(&mut random) };
    let (mut world, drawn) = fleet(seed, &mut random, &["tokens"]);
    let fairness = random.choice([Fairness::Pods, Fairness::Callers]);
    world.set(0, Patch { fairness, ..by_cost(tokens) });
    let costs = Costs::between(1, tokens.calls / 5);
    let [_, cost, _] =
        run(&mut world, &mut random, costs, 10.0 / tokens.window.as_secs_f64(), millis(20), tokens.window);
    Usage {
        used: cost / per_second(tokens),
        target: 0.85,
        drawn: format!("{tokens}, {} pods, {drawn}", world.pods.len()),
    }
}

/// A cap that links to a rate of calls and a rate of cost. One of the three is the tightest, by up to three times.
pub fn contract(seed: u64) -> Usage {
    let mut random = Rng::with_seed(seed);
    let (window, tightest) = (any_window(&mut random), random.usize(..3));
    let slack = [0, 1, 2].map(|limit| if limit == tightest { 1.0 } else { 1.3 + 1.7 * random.f64() });
    let (calls, at_once) = (10.0 * times(&mut random, 20.0), (2.0 * times(&mut random, 10.0)).round());
    let costs = Costs::between(1, (2.0 * times(&mut random, 5_000.0)) as u32);
    let mean_cost = f64::from(costs.most + 1) / 2.0;
    let (mut world, drawn) = fleet(seed, &mut random, &["llm", "requests", "tokens"]);
    // A cap is used well only by calls that are much longer than a round trip.
    let length = window.mul_f64(at_once / calls).max(millis(400));
    let at_once = length.div_duration_f64(window) * calls;

    let cap = (at_once * slack[0]).round().max(1.0) as u32;
    let [requests, tokens] =
        [calls * slack[1], calls * mean_cost * slack[2]].map(|it| Rate { calls: it as u32, window });
    world.set(2, by_cost(tokens));
    world.set(1, Patch { max_rate: Some(Some(requests)), ..Default::default() });
    let also = Some(world.limits[1..].iter().cloned().collect());
    world.set(0, Patch { max_concurrent: Some(cap), also, ..Default::default() });
    let [admitted, cost, running] =
        run(&mut world, &mut random, costs, calls / window.as_secs_f64(), length, window);
    let used = [running / f64::from(cap), admitted / per_second(requests), cost / per_second(tokens)];
    Usage {
        used: used[tightest],
        target: if tightest == 2 { 0.85 } else { 0.9 },
        drawn: format!(
            "{cap} at once of {length:.2?}, {requests} and {tokens} at up to {}, {} pods, {drawn}: {used:.2?}",
            costs.most,
            world.pods.len()
        ),
    }
}

fn fleet(seed: u64, random: &mut Rng, names: &[&str]) -> (World, String) {
    let round_trip = Duration::from_micros(300).mul_f64(times(random, 30.0));
    let disk_write = millis(1).mul_f64(times(random, 20.0));
    let limits = names.iter().map(|name| name.parse().unwrap()).collect();
    let world = World::new(Setup { seed, limits, round_trip, disk_write, ..Default::default() });
    (world, format!("round trips of {round_trip:.1?}, writes of {disk_write:.1?}"))
}

/// Offers up to four times so many calls a second. Gives the calls and the cost admitted a second, and the mean running.
fn run(
    world: &mut World,
    random: &mut Rng,
    costs: Costs,
    calls: f64,
    length: Duration,
    window: Duration,
) -> [f64; 3] {
    let pods = times(random, 60.0) as usize;
    let erlangs = (1.5 + 2.5 * random.f64()) * calls * length.as_secs_f64() / pods as f64;
    let wait = Wait::Queue { limit: 1_000, max_wait: window.mul_f64(1.0 + 2.0 * random.f64()) };
    for pod in (0..pods).map(|_| world.add_pod()).collect::<Vec<_>>() {
        (1..world.limits.len()).for_each(|link| world.release_limit(pod, link));
        world.pods[pod].bulkheads[0].costs = costs;
        world.set_load(pod, 0, Load { erlangs, length: CallLength::Uniform(length), wait });
    }
    world.run_for(secs(3) + 4 * window);
    world.reset_outcomes();
    world.run_for(WINDOWS_SCORED * window);
    let all = world.pods.iter().map(|pod| &pod.bulkheads[0].outcomes);
    let sums = all.fold([0.0; 3], |sum, it| {
        [sum[0] + it.admitted as f64, sum[1] + it.cost as f64, sum[2] + it.work.as_secs_f64()]
    });
    sums.map(|sum| sum / (WINDOWS_SCORED * window).as_secs_f64())
}

fn by_cost(rate: Rate) -> Patch {
    Patch { max_rate: Some(Some(rate)), counts: Some(Counts::Cost), ..Default::default() }
}

fn per_second(rate: Rate) -> f64 {
    f64::from(rate.calls) / rate.window.as_secs_f64()
}

fn any_window(random: &mut Rng) -> Duration {
    secs([1, 2, 10, 60][random.usize(..4)])
}

/// From 1 to `most`, on a log scale.
fn times(random: &mut Rng, most: f64) -> f64 {
    most.powf(random.f64())
}
