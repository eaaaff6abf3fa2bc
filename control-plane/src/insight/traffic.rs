//! Remembers the calls that pods report, and sizes a limit from them by Little's law.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fleetcap_proto::{
    Moment, call_lengths,
    timing::TRAFFIC_INTERVAL,
    v1::{AdviseLimitResponse, Traffic},
};

use crate::state::Limit;

const WINDOW: Duration = Duration::from_secs(3_600);
const PERIOD: Duration = Duration::from_secs(60);
/// The peak rate is that of the busiest stretch of this length.
const STRETCH: Duration = Duration::from_secs(10);
const FEW_CALLS: u64 = 100;

#[derive(Default)]
pub struct TrafficLog {
    /// In this term.
    pub all: Refusals,
    pub by_class: BTreeMap<String, Refusals>,
    /// Oldest first.
    periods: VecDeque<Period>,
    /// The calls of the last stretch, offered and refused, by the second in which they were reported.
    recent: VecDeque<(Moment, u64, u32)>,
}

#[derive(Clone, Copy, Default)]
pub struct Refusals {
    pub refused: u64,
    pub would_refuse: u64,
}

#[derive(Default)]
struct Period {
    began: Moment,
    calls: u64,
    busiest_stretch: u64,
    lengths: BTreeMap<u32, u64>,
}

impl TrafficLog {
    pub fn recently_refused(&self, now: Moment) -> u32 {
        self.recent
            .iter()
            .filter(|(at, ..)| now < *at + STRETCH)
            .map(|(.., refused)| *refused)
            .fold(0, u32::saturating_add)
    }

    pub fn add(&mut self, now: Moment, traffic: &Traffic, limit: &Limit) {
        let is_defined = |class: &String| limit.settings().has_class(class);
        self.by_class.retain(|class, _| is_defined(class));
        let (mut offered, mut refused) = (0, 0u32);
        for (class, calls) in &traffic.calls {
            offered += u64::from(calls.admitted) + u64::from(calls.refused);
            refused = refused.saturating_add(calls.refused);
            let of_class = is_defined(class).then(|| self.by_class.entry(class.clone()).or_default());
            for refusals in of_class.into_iter().chain([&mut self.all]) {
                refusals.refused = refusals.refused.saturating_add(calls.refused.into());
                refusals.would_refuse = refusals.would_refuse.saturating_add(calls.would_refuse.into());
            }
        }

        while self.recent.pop_front_if(|(at, ..)| *at + STRETCH <= now).is_some() {}
        match self.recent.back_mut().filter(|(at, ..)| now < *at + TRAFFIC_INTERVAL) {
            Some((_, calls, refusals)) => {
                (*calls, *refusals) = (*calls + offered, refusals.saturating_add(refused))
            }
            None => self.recent.push_back((now, offered, refused)),
        }
        while self.periods.pop_front_if(|period| period.began + WINDOW <= now).is_some() {}
        if self.periods.back().is_none_or(|period| now >= period.began + PERIOD) {
            self.periods.push_back(Period { began: now, ..Period::default() });
        }
        let period = self.periods.back_mut().expect("there is one now");
        period.calls = period.calls.saturating_add(offered);
        period.busiest_stretch =
            period.busiest_stretch.max(self.recent.iter().map(|(_, calls, _)| calls).sum());
        traffic
            .holds
            .iter()
            .for_each(|(bucket, calls)| *period.lengths.entry(*bucket).or_default() += u64::from(*calls));
    }

    pub fn advise(&self, now: Moment, limit: &Limit) -> AdviseLimitResponse {
        let periods = || self.periods.iter().filter(|period| now < period.began + WINDOW);
        let window =
            periods().next().map_or(Duration::ZERO, |first| now.since(first.began) + TRAFFIC_INTERVAL);
        let rate = |calls: u64, time: Duration| calls as f64 / time.max(TRAFFIC_INTERVAL).as_secs_f64();
        let calls = periods().map(|period| period.calls).fold(0, u64::saturating_add);
        let peak_rate =
            rate(periods().map(|period| period.busiest_stretch).max().unwrap_or(0), window.min(STRETCH));
        let mut lengths = BTreeMap::<u32, u64>::new();
        periods()
            .flat_map(|period| &period.lengths)
            .for_each(|(bucket, calls)| *lengths.entry(*bucket).or_default() += calls);
        let timed_calls: u64 = lengths.values().sum();

        let mut advice = AdviseLimitResponse {
            window: Duration::from_secs(window.as_secs()).try_into().ok(),
            calls: Some(calls),
            mean_rate: Some(rate(calls, window)),
            peak_rate: Some(peak_rate),
            timed_calls: Some(timed_calls),
            ..Default::default()
        };
        let (Some(p95), Some(longest)) = (quantile(&lengths, 0.95), quantile(&lengths, 1.0)) else {
            advice.warnings.push(
                "no call has ended since the last election; run some traffic, under mode observe if you like"
                    .into(),
            );
            return advice;
        };
        let concurrency = peak_rate * p95.as_secs_f64();
        let headroom = 2.0 * concurrency.sqrt();
        (advice.hold_p95, advice.hold_longest) = (p95.try_into().ok(), longest.try_into().ok());
        (advice.concurrency, advice.headroom) = (Some(concurrency), Some(headroom));
        advice.suggested = Some(((concurrency + headroom).ceil() as u32).max(1));

        let grace = limit.settings().grace;
        if longest > grace {
            advice.warnings.push(format!(
                "calls ran for up to {longest:.1?}, and grace is {grace:?}: a pod that is cut off cancels such calls, \
                 and a vendor that keeps working on them can see more than the cap; raise grace, \
                 at the cost that a dead pod's permits stay unusable for that long"
            ));
        }
        if window < PERIOD || timed_calls < FEW_CALLS {
            advice
                .warnings
                .push("this rests on little traffic; ask again after the busiest time of day".into());
        }
        if self.all.refused > 0 {
            advice.warnings.push(
                "calls were refused, and each retry counts as a call; mode observe shows the true rate"
                    .into(),
            );
        }
        advice
    }
}

fn quantile(lengths: &BTreeMap<u32, u64>, part: f64) -> Option<Duration> {
    let mut left = (lengths.values().sum::<u64>() as f64 * part).ceil() as u64;
    let reached = lengths.iter().filter(|(_, calls)| **calls > 0).find(|(_, calls)| {
        left = left.saturating_sub(**calls);
        left == 0
    });
    reached.map(|(bucket, _)| call_lengths::upper_bound(*bucket as usize))
}
