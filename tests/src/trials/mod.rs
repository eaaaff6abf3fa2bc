//! Draws whole configurations at random, and runs each against fleetcap and against a central semaphore.
//!
//! Both get the same calls and the same round trips. `docs/performance.md` has the ranges, the targets and the results.

mod calls;
mod cases;
mod central;
mod config;
pub mod costs;
pub mod pushback;
mod simulated;
mod verdict;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

pub use calls::{Call, Workers, draw_calls};
pub use cases::{Case, cases};
pub use config::{Callers, Config, Spread};
pub use simulated::simulate;
pub use verdict::{Figures, Measure, Verdict};

use crate::sim::Fate;

/// A run that misses a target is made again this many times longer, in turn, since the miss may be noise.
const LONGER: [u32; 3] = [1, 6, 36];

/// The first part of a run fills the limiter, and is not scored.
const WARM_UP_PART: f64 = 0.15;

/// What one limiter did with a configuration's calls. Times count from the start of the calls.
pub struct Run {
    pub fates: Vec<Fate>,
    /// Those that move permits, and then renewals and reports.
    pub messages: [u64; 2],
    /// Log entries after the warm-up. Each raises or lowers some ceilings.
    pub commits: u64,
}

/// In order of seed.
pub fn run_many(
    seeds: Range<u64>,
    threads: usize,
    draw: impl Fn(u64) -> Config + Sync,
) -> Vec<(Config, Verdict)> {
    for_each_seed(seeds, threads, |seed| {
        let config = draw(seed);
        let verdict = judge(&config);
        (config, verdict)
    })
}

/// The results are in order of seed.
pub fn for_each_seed<T: Send>(seeds: Range<u64>, threads: usize, run: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let (next, all) = (AtomicU64::new(seeds.start), Mutex::new(BTreeMap::new()));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|it| seeds.contains(it))
        {
            let result = run(seed);
            all.lock().unwrap().insert(seed, result);
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    all.into_inner().unwrap().into_values().collect()
}

/// The longest run that is made decides.
pub fn judge(config: &Config) -> Verdict {
    let mut verdicts = LONGER.into_iter().map(|times| judge_over(config, config.span() * times));
    loop {
        let verdict = verdicts.next().expect("the last is returned");
        if verdict.worst().1 <= 1.0 || verdicts.len() == 0 {
            return verdict;
        }
    }
}

pub fn judge_over(config: &Config, span: Duration) -> Verdict {
    let calls = draw_calls(config, span);
    Verdict::new(config, span, &calls, &simulate(config, &calls, &[], span))
}
