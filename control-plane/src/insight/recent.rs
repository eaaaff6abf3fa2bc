//! One limit's last ten seconds, and what is usual for it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fleetcap_proto::{
    Moment, call_lengths,
    timing::TRAFFIC_INTERVAL,
    v1::{Activity, Calls},
};

pub const RECENT: Duration = Duration::from_secs(10);
/// What is usual is learnt from stretches of at least this long and this many calls, over about an hour of them.
const STRETCH: Duration = Duration::from_secs(5);
const STRETCH_CALLS: u64 = 20;
const STRETCHES_KEPT: f64 = 720.0;
/// A stretch that is so many times the usual takes the whole hour to become usual itself.
const SUDDEN_RISE: f64 = 1.5;

#[derive(Default)]
pub struct Recent {
    /// By the second in which they were reported, oldest first.
    seconds: VecDeque<Stretch>,
    /// What has left `seconds`, and is not yet enough to learn from.
    older: Option<Stretch>,
    usual_rate: Usual,
    usual_seconds: Usual,
    /// Of the first report, and of the last in which a call had ended.
    first_at: Option<Moment>,
    last_ended_at: Moment,
}

#[derive(Clone, Default)]
struct Stretch {
    began: Moment,
    calls: Calls,
    timed: u64,
    timed_seconds: f64,
}

#[derive(Default)]
struct Usual {
    mean: Option<f64>,
    stretches: f64,
}

impl Recent {
    pub fn add(&mut self, now: Moment, calls: &Calls, holds: &BTreeMap<u32, u32>) {
        self.first_at.get_or_insert(now);
        while let Some(second) = self.seconds.pop_front_if(|second| second.began + RECENT <= now) {
            self.learn_from(second);
        }
        let mut report = Stretch { began: now, calls: *calls, ..Stretch::default() };
        for (&bucket, &count) in holds {
            report.timed += u64::from(count);
            report.timed_seconds += f64::from(count) * call_lengths::middle(bucket as usize).as_secs_f64();
            self.last_ended_at = now;
        }
        match self.seconds.back_mut().filter(|second| now < second.began + TRAFFIC_INTERVAL) {
            Some(second) => second.add(&report),
            None => self.seconds.push_back(report),
        }
    }

    pub fn offered(&self, now: Moment) -> u64 {
        self.sum(now).map_or(0, |all| all.offered())
    }

    /// How long it is since a call ended, and how long they usually take.
    pub fn standstill(&self, now: Moment) -> Option<(Duration, Duration)> {
        Some((now.since(self.last_ended_at), Duration::from_secs_f64(self.usual_seconds.mean?)))
    }

    pub fn activity(&self, now: Moment) -> Option<Activity> {
        let all = self.sum(now)?;
        let (calls, span) = (all.calls, RECENT.min(now.since(self.first_at?) + TRAFFIC_INTERVAL));
        let time = |seconds: f64| Duration::from_micros((1e6 * seconds) as u64).try_into().ok();
        Some(Activity {
            call_rate: Some(all.offered() as f64 / span.as_secs_f64()),
            call_time: all.call_seconds().and_then(time),
            wait_time: time(calls.waited_us as f64 / 1e6 / f64::from(calls.admitted.max(1))),
            usual_call_rate: self.usual_rate.mean,
            usual_call_time: self.usual_seconds.mean.and_then(time),
            admitted: Some(calls.admitted),
            refused: Some(calls.refused),
            unanswered: Some(calls.unanswered),
            ok: Some(calls.ok),
            pushed_back: Some(calls.pushed_back),
            failed: Some(calls.failed),
            timed_out: Some(calls.timed_out),
            abandoned: Some(calls.abandoned),
        })
    }

    fn sum(&self, now: Moment) -> Option<Stretch> {
        let mut seconds = self.seconds.iter().filter(|second| now < second.began + RECENT);
        let mut sum = seconds.next()?.clone();
        seconds.for_each(|second| sum.add(second));
        Some(sum)
    }

    fn learn_from(&mut self, second: Stretch) {
        let is_enough =
            |it: &mut Stretch| second.began >= it.began + STRETCH && it.offered() >= STRETCH_CALLS;
        if let Some(stretch) = self.older.take_if(is_enough) {
            self.usual_rate.learn(stretch.offered() as f64 / second.began.since(stretch.began).as_secs_f64());
            stretch.call_seconds().inspect(|seconds| self.usual_seconds.learn(*seconds));
        }
        match &mut self.older {
            Some(older) => older.add(&second),
            None => self.older = Some(second),
        }
    }
}

impl Stretch {
    fn add(&mut self, later: &Self) {
        self.calls.add(&later.calls);
        self.timed += later.timed;
        self.timed_seconds += later.timed_seconds;
    }

    fn offered(&self) -> u64 {
        u64::from(self.calls.admitted) + u64::from(self.calls.refused)
    }

    fn call_seconds(&self) -> Option<f64> {
        (self.timed > 0).then(|| self.timed_seconds / self.timed as f64)
    }
}

impl Usual {
    fn learn(&mut self, value: f64) {
        let mean = self.mean.get_or_insert(value);
        let is_sudden = value > SUDDEN_RISE * *mean;
        self.stretches = (self.stretches + f64::from(!is_sudden)).min(STRETCHES_KEPT);
        *mean += (value - *mean) / if is_sudden { STRETCHES_KEPT } else { self.stretches };
    }
}
