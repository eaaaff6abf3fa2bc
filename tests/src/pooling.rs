//! The workloads on which pooling is judged, and the limiters that need no servers to run them.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use crate::{
    arrivals::{Call, CallLength, MEAN_CALL, Spread, Workload},
    sim::{Setup, Wait, World},
};

/// Calls before this fill the limiter, and are not scored.
pub const WARM_UP: Duration = Duration::from_secs(5);
pub const QUEUE_LIMIT: usize = 25;
pub const MAX_WAIT: Duration = Duration::from_secs(1);

pub const EVEN: Workload = Workload {
    name: "even",
    cap: 50,
    pods: 10,
    erlangs: 35.0,
    spread: Spread::Even,
    length: CallLength::Exponential(MEAN_CALL),
    burst: 1.0,
    queued: false,
};
pub const SKEWED: Workload = Workload { name: "skewed", spread: Spread::MovingHotSpot, ..EVEN };
pub const SPARSE: Workload = Workload { name: "sparse", pods: 200, ..EVEN };
pub const LARGE: Workload = Workload { name: "large", cap: 500, erlangs: 350.0, ..EVEN };
pub const OVERLOAD: Workload = Workload { name: "overload", erlangs: 100.0, ..EVEN };
pub const QUEUED: Workload = Workload { name: "queued", queued: true, ..OVERLOAD };
pub const UNEQUAL: Workload = Workload { name: "unequal", spread: Spread::TenToOne, ..OVERLOAD };
pub const WORKLOADS: [Workload; 7] = [EVEN, SKEWED, SPARSE, LARGE, OVERLOAD, QUEUED, UNEQUAL];

/// How a limiter did on the calls after the warm-up. Shares are percentages.
#[derive(Clone, Debug, Default)]
pub struct Score {
    pub peak: u32,
    pub refused: f64,
    pub utilisation: f64,
    /// The least that any pod got, against its max-min share.
    pub fairness: f64,
    /// Of the admitted calls, those that waited on no message.
    pub local: f64,
    /// Both are per offered call.
    pub messages: f64,
    pub upkeep: f64,
}

/// What one pod was given.
#[derive(Clone, Copy, Default)]
pub struct Served {
    pub admitted: u64,
    pub local: u64,
    pub work: Duration,
}

impl Served {
    pub fn add(&mut self, length: Duration, local: bool) {
        self.admitted += 1;
        self.local += u64::from(local);
        self.work += length;
    }
}

impl Score {
    /// `messages` are those that move permits, and then upkeep.
    pub fn new(
        workload: &Workload,
        calls: &[Call],
        served: &[Served],
        peak: u32,
        messages: [u64; 2],
    ) -> Self {
        let scored: Vec<_> = calls.iter().filter(|call| call.at >= WARM_UP).collect();
        let (offered, span) = (scored.len() as f64, (scored[scored.len() - 1].at - WARM_UP).as_secs_f64());
        let mut demands = vec![0.0; workload.pods];
        scored.iter().for_each(|call| demands[call.pod] += call.length.as_secs_f64() / span);
        let level = fair_level(workload.cap.into(), &demands);
        let got = |served: &Served| served.work.as_secs_f64() / span;
        let admitted = served.iter().map(|served| served.admitted).sum::<u64>() as f64;
        Self {
            peak,
            refused: 100.0 * (1.0 - admitted / offered),
            utilisation: 100.0 * served.iter().map(got).sum::<f64>() / f64::from(workload.cap),
            fairness: served
                .iter()
                .zip(&demands)
                .map(|(s, demand)| 100.0 * got(s) / demand.min(level))
                .fold(100.0, f64::min),
            local: 100.0 * served.iter().map(|served| served.local).sum::<u64>() as f64 / admitted,
            messages: messages[0] as f64 / offered,
            upkeep: messages[1] as f64 / offered,
        }
    }
}

/// By bisection, so that it shares nothing with the allocator that it judges.
fn fair_level(cap: f64, demands: &[f64]) -> f64 {
    let (mut low, mut high) = (0.0, cap);
    for _ in 0..50 {
        let level = (low + high) / 2.0;
        if demands.iter().map(|demand| demand.min(level)).sum::<f64>() > cap {
            high = level
        } else {
            low = level
        }
    }
    low
}

/// One pool that every pod reaches in no time. It has no queue.
pub fn ideal_pool(workload: &Workload, calls: &[Call]) -> Score {
    instant_pools(workload, calls, 1)
}

/// The cap divided among the pods once and for all.
pub fn static_split(workload: &Workload, calls: &[Call]) -> Score {
    instant_pools(workload, calls, workload.pods)
}

fn instant_pools(workload: &Workload, calls: &[Call], pools: usize) -> Score {
    let cap = workload.cap as usize;
    let mut idle: Vec<_> = (0..pools).map(|pool| cap / pools + usize::from(pool < cap % pools)).collect();
    let (mut running, mut peak) = (BinaryHeap::new(), 0);
    let mut served = vec![Served::default(); workload.pods];
    for call in calls {
        while let Some(&Reverse((_, pool))) = running.peek().filter(|Reverse((ends, _))| *ends <= call.at) {
            running.pop();
            idle[pool as usize] += 1;
        }
        let pool = call.pod % pools;
        if idle[pool] > 0 {
            idle[pool] -= 1;
            running.push(Reverse((call.at + call.length, pool as u32)));
            peak = peak.max(running.len() as u32);
            if call.at >= WARM_UP {
                served[call.pod].add(call.length, true);
            }
        }
    }
    Score::new(workload, calls, &served, peak, [0, 0])
}

pub fn wait_of(workload: &Workload) -> Wait {
    if workload.queued { Wait::Queue { limit: QUEUE_LIMIT, max_wait: MAX_WAIT } } else { Wait::Borrow }
}

/// fleetcap in the simulator. It also says how many log entries the scored part took.
pub fn simulated(workload: &Workload, calls: &[Call], round_trip: Duration) -> (Score, u64) {
    let mut world = World::new(Setup { round_trip, ..Default::default() });
    world.set_cap(0, workload.cap);
    (0..workload.pods).for_each(|_| _ = world.add_pod());
    world.run_for(Duration::from_secs(1));
    let wait = wait_of(workload);
    calls.iter().for_each(|call| world.offer_at(world.now + call.at, call.pod, 0, call.length, wait));

    world.run_for(WARM_UP);
    world.reset_outcomes();
    world.tally.clear();
    let (entries, mut peak) = (world.committed_index(), 0);
    world.run_until(calls[calls.len() - 1].at - WARM_UP, |world| {
        peak = peak.max(world.in_flight(0));
        false
    });
    let outcomes = world.pods.iter().map(|pod| &pod.bulkheads[0].outcomes);
    let served: Vec<_> =
        outcomes.map(|o| Served { admitted: o.admitted, local: o.local, work: o.work }).collect();
    let messages = [world.count("permit message"), world.count("upkeep message")];
    (Score::new(workload, calls, &served, peak, messages), world.committed_index() - entries)
}
