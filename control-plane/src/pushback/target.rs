//! Finds how many calls the vendor really takes.
//!
//! When the evidence says that it has too many, the target falls: back to where it was if it has just been raised,
//! and otherwise by a tenth. It rises again only once enough calls have ended well to make up for those that were turned
//! away: first by one, and then by steps that double. With costs, one is the permits of an average call.

use std::time::Duration;

use fleetcap_proto::Moment;

use super::{
    evidence::{DenseRun, ThinRise},
    trickle::Trickle,
};

const CUT_TO: f64 = 0.9;
/// How many calls must end well for each that was turned away. That keeps those under 2%.
const OK_PER_SIGNAL: f64 = 80.0;
/// But a recovery is noticed within so many times the length of a call, or within this time if that is longer.
const LONGEST_REST_CALLS: f64 = 90.0;
const LONGEST_REST: Duration = Duration::from_secs(18);
/// Between one raise and the next: this many calls for each permit, and this much more time than a signal takes to arrive.
const CALLS_PER_RAISE: f64 = 0.5;
const RAISE_INTERVAL: Duration = Duration::from_millis(100);
/// A raise waits for a signal in full up to the first of these, and never for more than the second.
const BRIEF_SIGNAL_TIME: Duration = Duration::from_secs(2);
const LONGEST_SIGNAL_TIME: Duration = Duration::from_secs(60);
/// While demand stays well under it, or no call runs, it rises this often.
const IDLE_RAISE_INTERVAL: Duration = Duration::from_secs(10);
/// Pods report the calls that ended well about this often, and they are spread out over as long again.
const REPORT_TIME: Duration = Duration::from_secs(1);
/// No report is later than this.
const LATEST_REPORT: Duration = Duration::from_millis(2_500);
/// About how many calls the average cost is taken over.
const CALLS_IN_MEAN_COST: f64 = 50.0;

#[derive(Default)]
pub struct SoftTarget {
    /// `None` while the vendor takes the whole cap.
    level: Option<u32>,
    least: u32,
    cap: u32,
    /// Of an average call. 0 on a limit that counts calls.
    mean_cost: f64,
    run: DenseRun,
    rise: ThinRise,
    trickle: Trickle,
    /// This leader has moved it, and so knows better than any pod.
    is_own: bool,
    cut_at: Moment,
    /// A dense run may well go on until then.
    wary_until: Moment,
    changed_at: Moment,
    /// When a pod last had a permit.
    used_at: Moment,
    /// What it was before, if the last change was a raise.
    raised_from: Option<u32>,
    /// What that was when the present run of signals began.
    before_run: Option<u32>,
    /// The signals that the last cut has to make up for, or those since the first raise after it.
    cost: u32,
    /// How long the last signal's call took to fail. A long one halves with each raise that brings none.
    signal_time: Duration,
    /// On a rate, the vendor meets a new level only as its window fills. Otherwise it is zero.
    window: Duration,
    ok_since_change: f64,
    /// Calls that ended well, and have yet to be spread over time.
    uncounted_ok: f64,
    counted_at: Moment,
}

impl SoftTarget {
    pub fn level(&self) -> Option<u32> {
        self.level
    }

    pub fn set_bounds(&mut self, least: u32, cap: u32, window: Duration) {
        (self.least, self.cap, self.window) = (least, cap, window);
        self.level = self.level.and_then(|level| self.within_bounds(level));
    }

    /// An earlier leader had got this far.
    pub fn inherit(&mut self, now: Moment, level: u32) {
        if !self.is_own && self.level.is_none_or(|known| level < known) {
            (self.level, self.changed_at, self.cost) = (self.within_bounds(level), now, 1);
        }
    }

    pub fn note_costs(&mut self, calls: u32, sum: u64) {
        if calls > 0 && sum > 0 {
            let calls = f64::from(calls);
            let weight = if self.mean_cost == 0.0 { 1.0 } else { calls / (calls + CALLS_IN_MEAN_COST) };
            self.mean_cost += weight * (sum as f64 / calls - self.mean_cost);
        }
    }

    /// `held` is how many permits the pods have, which is at least the calls in flight.
    pub fn handle_report(&mut self, now: Moment, ok: u32, signals: u32, held: u32) {
        self.count_ok(now);
        self.uncounted_ok += f64::from(ok);
        let level = self.level.unwrap_or(self.cap);
        self.trickle.note_report(now, ok, signals, level);
        let is_current = now >= self.cut_at + LATEST_REPORT + self.signal_time && held <= level;
        if let Some(signals) =
            is_current.then(|| self.rise.note_report(ok, signals, self.trickle.part())).flatten()
        {
            // A report can come long after its calls, so what the pods hold now says little.
            self.cut(now, a_tenth_under(level), signals);
        }
    }

    pub fn handle_signal(&mut self, now: Moment, began: Moment, ok_before: u32, held: u32) {
        self.count_ok(now);
        // Such a call says nothing of the present level.
        let is_late = began < self.cut_at || held > self.level.unwrap_or(self.cap);
        self.cost = self.cost.saturating_add((is_late || self.raised_from.is_some()).into());
        if is_late {
            return;
        }
        self.signal_time = now.since(began).min(LONGEST_SIGNAL_TIME);
        let is_wary = self.raised_from.is_some() || (self.level.is_some() && began < self.wary_until);
        let is_dense = self.run.note_signal(ok_before, held / self.one_call(), self.trickle.part(), is_wary);
        if self.run.signals == 1 {
            self.before_run = self.raised_from.filter(|_| began >= self.changed_at);
        }
        if is_dense {
            let before = self.before_run.filter(|before| *before < held);
            self.cut(now, before.unwrap_or(a_tenth_under(held)), self.run.signals);
            self.wary_until = now + LATEST_REPORT;
            if before.is_none() {
                self.run.expect_signal(self.trickle.part());
            }
        }
    }

    pub fn act(&mut self, now: Moment, demand: f64, held: u32) {
        self.count_ok(now);
        if held > 0 {
            self.used_at = now;
        }
        let Some(level) = self.level.filter(|_| now >= self.changed_at + RAISE_INTERVAL) else {
            return;
        };
        let one_call = self.one_call();
        let longest_step = ((level / one_call).max(1).isqrt() * one_call).max(level / 4);
        // A steady load varies by about its square root.
        let is_idle = demand + 2.0 * (demand * f64::from(one_call)).sqrt() < level.into()
            || now >= self.used_at + IDLE_RAISE_INTERVAL;
        let step = if is_idle {
            (now >= self.changed_at + IDLE_RAISE_INTERVAL).then_some(longest_step)
        } else {
            let step = self
                .raised_from
                .map_or(one_call, |before| (2 * level.saturating_sub(before)).clamp(one_call, longest_step));
            (now >= self.changed_at + RAISE_INTERVAL + self.time_to_tell() && self.has_rested(now, level))
                .then_some(step)
        };
        if let Some(step) = step {
            if self.raised_from.replace(level).is_none() {
                self.cost = 0;
            } else if self.signal_time > BRIEF_SIGNAL_TIME {
                self.signal_time /= 2;
            }
            self.run.expect_signal(self.trickle.part());
            self.change(now, level + step);
            self.raised_from.take_if(|_| self.level.is_none());
        }
    }

    pub fn next_timeout(&self) -> Moment {
        match self.level {
            None => Moment::NEVER,
            Some(_) if self.uncounted_ok >= 1.0 => self.counted_at + RAISE_INTERVAL,
            Some(_) => (self.changed_at + IDLE_RAISE_INTERVAL).max(self.counted_at + REPORT_TIME),
        }
    }

    /// How long after a change a signal could still be its first.
    fn time_to_tell(&self) -> Duration {
        self.window + self.signal_time
    }

    fn has_rested(&self, now: Moment, level: u32) -> bool {
        let calls_each = self.ok_since_change * f64::from(self.one_call()) / f64::from(level);
        let has_made_up =
            self.raised_from.is_some() || self.ok_since_change >= OK_PER_SIGNAL * f64::from(self.cost);
        // A class's or a key's cap can keep a rate's calls few, so there the windows count too.
        let has_rested_for_windows =
            !self.window.is_zero() && now >= self.changed_at + self.window.mul_f64(LONGEST_REST_CALLS);
        let is_overdue = (calls_each >= LONGEST_REST_CALLS || has_rested_for_windows)
            && now >= self.changed_at + LONGEST_REST;
        calls_each >= CALLS_PER_RAISE && (has_made_up || is_overdue)
    }

    fn cut(&mut self, now: Moment, level: u32, signals: u32) {
        if self.raised_from.take().is_none() {
            self.cost = signals;
        }
        (self.run, self.rise, self.before_run) = Default::default();
        self.cut_at = now;
        self.change(now, level);
    }

    fn change(&mut self, now: Moment, level: u32) {
        (self.level, self.changed_at, self.ok_since_change, self.is_own) =
            (self.within_bounds(level), now, 0.0, true);
    }

    fn within_bounds(&self, level: u32) -> Option<u32> {
        Some(level.max(self.least).max(self.one_call())).filter(|level| *level < self.cap)
    }

    /// In permits.
    fn one_call(&self) -> u32 {
        (self.mean_cost as u32).clamp(1, self.cap.max(1))
    }

    fn count_ok(&mut self, now: Moment) {
        let elapsed = now.since(std::mem::replace(&mut self.counted_at, now));
        let calls = self.uncounted_ok * -(-elapsed.div_duration_f64(REPORT_TIME)).exp_m1();
        self.uncounted_ok -= calls;
        // Until a signal could have come, good calls say nothing of the change.
        let is_due = now >= self.changed_at + self.time_to_tell();
        self.ok_since_change += if is_due { calls } else { 0.0 };
        self.run.note_ok(calls, is_due);
    }
}

fn a_tenth_under(level: u32) -> u32 {
    ((CUT_TO * f64::from(level)).round() as u32).min(level.saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_recovers_although_another_cap_keeps_its_calls_few() {
        let (mut target, window) = (SoftTarget::default(), Duration::from_secs(4));
        target.set_bounds(1, 50, window);
        target.cut(Moment::ZERO, 10, 5);
        let risen_after = (1..1_000).find(|windows| {
            let now = Moment::ZERO + window * *windows;
            target.handle_report(now, 1, 0, 1);
            target.act(now, 100.0, 1);
            target.level() != Some(10)
        });
        assert_eq!((risen_after, target.level()), (Some(90), Some(11)));
    }
}
