//! Sizes a limit from its calls of the past hour: a cap by Little's law, and a rate by its busiest window.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fleetcap_proto::{
    Moment,
    bounds::MAX_CONCURRENT,
    call_lengths, figures,
    timing::TRAFFIC_INTERVAL,
    v1::{self, AdviseLimitResponse, Calls},
    words::Condition,
};

use super::{
    condition::{MANY_ENDED_BADLY, SLOWER},
    recent::RECENT,
    view::seconds,
};
use crate::state::Limit;

const WINDOW: Duration = Duration::from_secs(3_600);
const PERIOD: Duration = Duration::from_secs(60);
const FEW_CALLS: u64 = 100;

/// Each list is oldest first.
#[derive(Default)]
pub struct PastHour {
    periods: VecDeque<Period>,
    /// The last minute again, in shorter periods.
    last_minute: VecDeque<Period>,
}

#[derive(Default)]
struct Period {
    began: Moment,
    calls: u64,
    /// Of those.
    refused: u64,
    /// The sum of their costs, on a limit that counts that.
    cost: u64,
    /// Those that were pushed back or timed out.
    troubled: u64,
    /// The most calls in ten seconds.
    busiest_stretch: u64,
    lengths: BTreeMap<u32, u64>,
}

impl PastHour {
    /// `recent_calls` are those of the last ten seconds.
    pub fn add(&mut self, now: Moment, calls: &Calls, recent_calls: u64, holds: &BTreeMap<u32, u32>) {
        for (periods, length, kept) in
            [(&mut self.periods, PERIOD, WINDOW), (&mut self.last_minute, RECENT, PERIOD)]
        {
            while periods.pop_front_if(|period| period.began + kept <= now).is_some() {}
            if periods.back().is_none_or(|period| now >= period.began + length) {
                periods.push_back(Period { began: now, ..Period::default() });
            }
            let period = periods.back_mut().expect("there is one now");
            period.calls = period.calls.saturating_add(u64::from(calls.admitted) + u64::from(calls.refused));
            period.refused = period.refused.saturating_add(calls.refused.into());
            period.cost = period.cost.saturating_add(calls.admitted_cost).saturating_add(calls.refused_cost);
            period.troubled =
                period.troubled.saturating_add(u64::from(calls.pushed_back) + u64::from(calls.timed_out));
            period.busiest_stretch = period.busiest_stretch.max(recent_calls);
            holds
                .iter()
                .for_each(|(bucket, calls)| *period.lengths.entry(*bucket).or_default() += u64::from(*calls));
        }
    }

    pub fn advise(&self, now: Moment, limit: &Limit, shown: &v1::Limit) -> AdviseLimitResponse {
        let recent = shown.activity.unwrap_or_default();
        let periods = || self.periods.iter().filter(|period| now < period.began + WINDOW);
        let window =
            periods().next().map_or(Duration::ZERO, |first| now.since(first.began) + TRAFFIC_INTERVAL);
        let rate = |calls: u64, time: Duration| calls as f64 / time.max(TRAFFIC_INTERVAL).as_secs_f64();
        let calls = periods().map(|period| period.calls).fold(0, u64::saturating_add);
        let peak_rate =
            rate(periods().map(|period| period.busiest_stretch).max().unwrap_or(0), window.min(RECENT));
        let lengths = lengths_in(periods());
        let timed_calls: u64 = lengths.values().sum();

        let mut advice = AdviseLimitResponse {
            window: Duration::from_secs(window.as_secs()).try_into().ok(),
            calls: Some(calls),
            mean_rate: Some(rate(calls, window)),
            peak_rate: Some(peak_rate),
            timed_calls: Some(timed_calls),
            ..Default::default()
        };
        let sum = |part: fn(&Period) -> u64| periods().map(part).fold(0, u64::saturating_add);
        let refused = sum(|period| period.refused);
        let troubled = sum(|period| period.troubled) as f64 / calls.saturating_sub(refused).max(1) as f64;
        let vendor_warning = warn_of_vendor(shown, troubled);
        advice.warnings.extend(vendor_warning.clone());
        let (Some(p95), Some(longest)) = (quantile(&lengths, 0.95), quantile(&lengths, 1.0)) else {
            advice.warnings.push(
                "no call has ended since the last election; run some traffic, under mode observe if you like"
                    .into(),
            );
            return advice;
        };
        let in_window = limit.settings().window().map(|it| busiest_window(periods(), it.cooling(), window));
        advice.mean_cost =
            shown.counts_cost().then(|| sum(|period| period.cost) as f64 / calls.max(1) as f64);
        let cost = advice.mean_cost.filter(|cost| *cost > 0.0).unwrap_or(1.0);
        let concurrency = cost * in_window.unwrap_or(peak_rate * p95.as_secs_f64());
        let headroom = 2.0 * (cost * concurrency).sqrt();
        (advice.hold_p95, advice.hold_longest) = (p95.try_into().ok(), longest.try_into().ok());
        (advice.concurrency, advice.headroom) = (Some(concurrency), Some(headroom));
        let suggested = ((concurrency + headroom).ceil() as u32).max(1);
        advice.suggested = Some(suggested);

        let last_minute = lengths_in(self.last_minute.iter().filter(|period| now < period.began + PERIOD));
        advice.recent_hold_p95 = quantile(&last_minute, 0.95).and_then(|time| time.try_into().ok());
        let length = |(bucket, calls): (&u32, &u64)| {
            call_lengths::middle(*bucket as usize).as_secs_f64() * *calls as f64
        };
        let mean = lengths.iter().map(length).sum::<f64>() / timed_calls as f64;
        let recent_mean = seconds(recent.call_time);
        let busiest_minute = periods().map(|period| period.calls).max().unwrap_or(0);
        let at_once = (rate(busiest_minute, window.min(PERIOD)) * mean).max(recent.call_rate() * recent_mean);
        let load = in_window.unwrap_or(at_once);
        let refused_at = |cap: u32| Some(part_refused(load, (f64::from(cap) / cost) as u32));
        advice.load = Some(cost * load);
        (advice.refused_at_cap, advice.refused_at_suggested) =
            (refused_at(limit.settings().cap()), refused_at(suggested));
        if recent_mean >= SLOWER * mean && in_window.is_none() {
            let [now, before] = [recent_mean, mean].map(Duration::from_secs_f64).map(figures::time);
            advice.warnings.push(format!(
                "calls took {now} on average in the last 10 s, against {before} over the window; the suggestion is \
                 for the window, and a higher cap may slow a struggling vendor further"
            ));
        }

        let grace = limit.settings().grace;
        if longest > grace && in_window.is_none() {
            advice.warnings.push(format!(
                "calls ran for up to {longest:.1?}, and grace is {grace:?}: a pod that is cut off cancels such calls, \
                 and a vendor that keeps working on them can see more than the cap; raise grace, \
                 at the cost that a dead pod's permits stay unusable for that long"
            ));
        }
        if window < PERIOD.max(limit.cooling()) || timed_calls < FEW_CALLS {
            advice
                .warnings
                .push("this rests on little traffic; ask again after the busiest time of day".into());
        }
        // Under observe, a vendor in trouble would get every call.
        if refused > 0 && vendor_warning.is_none() {
            advice.warnings.push(
                "calls were refused, and each retry counts as a call; mode observe shows the true rate"
                    .into(),
            );
        }
        advice
    }
}

/// `troubled` is the part of the window's calls that were pushed back or timed out.
fn warn_of_vendor(shown: &v1::Limit, troubled: f64) -> Option<String> {
    let is_now =
        [Condition::VendorPaused, Condition::Pushback, Condition::TimingOut].iter().any(|it| shown.is(*it));
    let what = match () {
        () if is_now => shown.summary.clone(),
        () if troubled >= MANY_ENDED_BADLY => {
            format!("{} of calls were pushed back or timed out", figures::percent(troubled.min(1.0)))
        }
        () => return None,
    };
    Some(format!(
        "do not raise the cap on this advice: it sizes your demand, and not what the vendor takes. {what}"
    ))
}

/// The most calls offered in that much time. `measured` is how far back the periods go.
fn busiest_window<'a>(
    periods: impl Iterator<Item = &'a Period> + Clone,
    time: Duration,
    measured: Duration,
) -> f64 {
    let whole_periods = PERIOD * time.div_duration_f64(PERIOD).round() as u32;
    let (calls, span) = if whole_periods.is_zero() {
        (periods.map(|period| period.busiest_stretch).max(), RECENT)
    } else {
        let from = |first: &Period| {
            let span = first.began..first.began + whole_periods;
            periods
                .clone()
                .filter(|it| span.contains(&it.began))
                .map(|it| it.calls)
                .fold(0, u64::saturating_add)
        };
        (periods.clone().map(from).max(), whole_periods)
    };
    calls.unwrap_or(0) as f64 * time.div_duration_f64(span.min(measured).max(TRAFFIC_INTERVAL))
}

fn lengths_in<'a>(periods: impl Iterator<Item = &'a Period>) -> BTreeMap<u32, u64> {
    let mut lengths = BTreeMap::new();
    periods
        .flat_map(|it| &it.lengths)
        .for_each(|(bucket, calls)| *lengths.entry(*bucket).or_default() += calls);
    lengths
}

/// Erlang's B formula, one permit at a time until next to nothing is refused.
fn part_refused(load: f64, cap: u32) -> f64 {
    // So many permits are all used under a larger load, and refuse next to nothing of a smaller.
    if cap > MAX_CONCURRENT {
        return (1.0 - f64::from(cap) / load).max(0.0);
    }
    let with_one_more = |part: f64, permits| load * part / (f64::from(permits) + load * part);
    (1..=cap)
        .try_fold(1.0, |part, permits| (part > 1e-9).then(|| with_one_more(part, permits)))
        .unwrap_or(0.0)
}

fn quantile(lengths: &BTreeMap<u32, u64>, part: f64) -> Option<Duration> {
    let mut left = (lengths.values().sum::<u64>() as f64 * part).ceil() as u64;
    let reached = lengths.iter().filter(|(_, calls)| **calls > 0).find(|(_, calls)| {
        left = left.saturating_sub(**calls);
        left == 0
    });
    reached.map(|(bucket, _)| call_lengths::upper_bound(*bucket as usize))
}
