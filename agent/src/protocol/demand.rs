//! Estimates how many permits a pod would have in use with no cap.

use std::time::Duration;

use crate::pool::{Pool, Usage};

/// Assumed until a call has been timed.
const DEFAULT_HOLD_SECONDS: f64 = 0.2;
const MAX_ESTIMATE: f64 = 1e8;
const SMALL_BURST: f64 = 4.0;
const NEGLIGIBLE: f64 = 0.02;

#[derive(Default)]
pub struct Demand {
    pub calls: f64,
    /// 0 until a call has been timed.
    pub hold_seconds: f64,
    unserved: Unserved,
}

/// The calls that a rate had no permit for, in this stretch of one cooling time and in the one before.
#[derive(Default)]
struct Unserved {
    calls: [f64; 2],
    /// How much of this stretch has gone, from 0 to 1.
    gone: f64,
}

impl Demand {
    pub fn sample(&mut self, elapsed: Duration, usage: &Usage, pool: &Pool) {
        match pool.group.guard.window() {
            Some(window) => self.sample_rate(elapsed, usage, pool, window.cooling()),
            None => self.sample_calls(elapsed, usage, pool),
        }
    }

    /// What is spent is already a sum over the window, and needs no smoothing.
    fn sample_rate(&mut self, elapsed: Duration, usage: &Usage, pool: &Pool, cooling: Duration) {
        let missed =
            refused_permits(usage) + f64::from(usage.calls.would_refuse) * f64::from(pool.costs.usual());
        let unserved = self.unserved.add(elapsed.div_duration_f64(cooling), missed);
        self.calls = (f64::from(pool.in_use()) + f64::from(pool.semaphore.waiting().permits()) + unserved)
            .min(MAX_ESTIMATE);
        if self.calls > 0.0 {
            self.hold_seconds = cooling.as_secs_f64();
        }
    }

    fn sample_calls(&mut self, elapsed: Duration, usage: &Usage, pool: &Pool) {
        if usage.timed_calls > 0 {
            let timed = f64::from(usage.timed_calls);
            let weight = if self.hold_seconds == 0.0 { 1.0 } else { timed / (timed + 16.0) };
            self.hold_seconds += weight * (usage.timed_total.as_secs_f64() / timed - self.hold_seconds);
        }

        // By Little's law, refused calls would have added their rate times the time that a call takes.
        let hold_seconds = if self.hold_seconds == 0.0 { DEFAULT_HOLD_SECONDS } else { self.hold_seconds };
        let refused = refused_permits(usage) / elapsed.as_secs_f64().max(0.001) * hold_seconds;
        let (waiting, cost) = (pool.semaphore.waiting(), f64::from(pool.costs.usual()));
        // The calls that shadows stand for are running.
        let awaited =
            f64::from(waiting.permits()) * f64::from(waiting.callers) / f64::from(waiting.all().max(1));
        let sample = (f64::from(pool.in_use()) + awaited + refused).min(MAX_ESTIMATE);

        // A steady load varies by about its square root. Anything well beyond that is a change, to follow fast.
        let untouched = usage.calls.admitted == 0 && sample == 0.0;
        // A rise must also be more than a small burst, or many bursty pods would add up to a false overload.
        let spread = 3.0 * ((self.calls + 0.5 * cost) * cost).sqrt();
        let changed = !(self.calls - spread..self.calls + spread + SMALL_BURST * cost).contains(&sample);
        let weight = if changed || (untouched && self.calls > cost) { 0.7 } else { 0.2 };
        self.calls += weight * (sample - self.calls);
        if self.calls < NEGLIGIBLE * cost {
            self.calls = 0.0;
        }
    }
}

fn refused_permits(usage: &Usage) -> f64 {
    usage.calls.refused_cost.max(usage.calls.refused.into()) as f64
}

impl Unserved {
    /// `elapsed` is in cooling times. Says about how many there were in the last one.
    fn add(&mut self, elapsed: f64, calls: f64) -> f64 {
        let ([this, last], gone) = (self.calls, self.gone + elapsed);
        self.calls = match gone {
            ..1.0 => [this + calls, last],
            ..2.0 => [calls, this],
            _ => [calls, 0.0],
        };
        self.gone = gone.fract();
        self.calls[0] + (1.0 - self.gone) * self.calls[1]
    }
}
