//! Loads that a limiter with local permits is apt to get wrong, each with its target.

use std::time::Duration;

use fleetcap_control_plane::state::Class;
use fleetcap_proto::{Moment, SlotName, words::Fairness};

use super::{Call, Callers, Config, Run, Verdict, WARM_UP_PART, Workers, draw_calls};
use crate::{
    arrivals::{CallLength, MEAN_CALL},
    quantiles,
    sim::{Fate, Wait, millis, secs},
};

const NEAR: Duration = Duration::from_micros(400);
const PATIENT: Wait = Wait::Queue { limit: 100, max_wait: secs(60) };

pub struct Case {
    pub name: &'static str,
    pub config: Config,
    pub span: Duration,
    pub calls: Vec<Call>,
    pub workers: Vec<Workers>,
    target: Target,
}

enum Target {
    /// Those of the trials.
    LikeCentral,
    /// Of the calls that the function picks, at most this percentage is refused.
    Refused(fn(&Fate) -> bool, f64),
    LongestWait(Duration),
    /// The first pod's median wait is within a fifth of the others'.
    EqualWaits,
}

/// `span` is how long each is to run.
pub fn cases(span: Duration) -> Vec<Case> {
    let plain = |cap, pods, load| Config::plain(cap, pods, load, MEAN_CALL, NEAR);
    let far = |round_trip| Config::plain(50, 10, 0.7, MEAN_CALL, millis(round_trip));
    let case = |name, config, target| Case {
        name,
        span,
        calls: draw_calls(&config, span),
        config,
        workers: Vec::new(),
        target,
    };
    let workers =
        |pod, count, length, wait| Workers { pod, count, length: CallLength::Exponential(length), wait };
    let only_workers = |case: Case, workers| Case { calls: Vec::new(), workers, ..case };

    let queued = Config { callers: Callers::All(PATIENT), ..Config::plain(1, 10, 0.7, millis(50), NEAR) };
    let one_at_a_time = |name, keys: bool| {
        let call = |nth: u32| Call {
            at: millis(250) * nth,
            pod: nth as usize * 7 % 30,
            name: SlotName::unchecked("", &if keys { nth.to_string() } else { String::new() }),
            length: millis(50),
            wait: Wait::Borrow,
        };
        let config = Config::plain(10, 30, 0.02, MEAN_CALL, millis(60));
        let calls = (0..).map(call).take_while(|call| call.at < span).collect();
        Case { calls, ..case(name, config, Target::Refused(|_| true, 0.0)) }
    };
    let many_keys = Config { keys: 1_000, sync: millis(20), ..plain(200, 10, 0.05) };
    let mut by_caller = plain(8, 4, 1.0);
    by_caller.settings.fairness = Fairness::Callers;
    let mut modest = case(
        "nine modest pods beside one that retries",
        Config::plain(50, 9, 0.36, secs(2), NEAR),
        Target::Refused(|fate| fate.pod < 9, 10.0),
    );
    modest.config.round_trips.push(NEAR);
    modest.workers.push(workers(9, 60, secs(2), Wait::Borrow));

    vec![
        case("more pods than permits", plain(50, 60, 0.7), Target::LikeCentral),
        case("a small cap in overload", plain(5, 30, 2.0), Target::LikeCentral),
        case("a cap of 1", plain(1, 10, 0.7), Target::LikeCentral),
        case("a cap of 1, with queues", queued, Target::LikeCentral),
        only_workers(
            case("queues always full, 2 ms calls", plain(4, 10, 1.0), Target::LongestWait(millis(250))),
            (0..10).map(|pod| workers(pod, 12, millis(2), PATIENT)).collect(),
        ),
        one_at_a_time("one call at a time, at 60 ms", false),
        one_at_a_time("tenants' first calls, at 60 ms", true),
        case("70% load at 30 ms", far(30), Target::LikeCentral),
        case("70% load at 80 ms", far(80), Target::LikeCentral),
        case("1,000 keys on a slow disk", many_keys, Target::Refused(|_| true, 0.0)),
        lent_reservation(span),
        modest,
        only_workers(
            case("11 callers in one pod and 3 in each other", by_caller, Target::EqualWaits),
            [11, 3, 3, 3]
                .into_iter()
                .enumerate()
                .map(|(pod, count)| workers(pod, count, MEAN_CALL, PATIENT))
                .collect(),
        ),
    ]
}

/// A class with a steady demand of 16 may lend half of its 24 to one whose calls are slow to end.
fn lent_reservation(span: Duration) -> Case {
    let of_class = |class: &str, load, length| Config {
        class_parts: vec![(class.into(), 1.0)],
        ..Config::plain(50, 5, load, length, NEAR)
    };
    let (mut config, slow) = (of_class("web", 0.32, MEAN_CALL), of_class("jobs", 2.0, secs(10)));
    let mut calls = [draw_calls(&config, span), draw_calls(&Config { seed: 2, ..slow }, span)].concat();
    calls.sort_by_key(|call| call.at);
    let web = Class { reserved: 24, lendable: 12, ..Class::default() };
    config.settings.classes = [("web".into(), web), ("jobs".into(), Class::default())].into();
    let target = Target::Refused(|fate| &*fate.class == "web", 3.0);
    Case {
        name: "a lendable reservation beside 10 s calls",
        config,
        span,
        calls,
        workers: Vec::new(),
        target,
    }
}

impl Case {
    /// Gives the figures in words, as an error if they miss the target.
    pub fn judge(&self, run: &Run) -> Result<String, String> {
        let warm_at = Moment::ZERO + self.span.mul_f64(WARM_UP_PART);
        let warm = || run.fates.iter().filter(|fate| fate.offered_at >= warm_at);
        let waits =
            |wanted: fn(&Fate) -> bool| warm().filter(|fate| wanted(fate)).map(|fate| fate.waited).collect();
        let (is_met, figures) = match self.target {
            Target::LikeCentral => {
                let verdict = Verdict::new(&self.config, self.span, &self.calls, run);
                (verdict.worst().1 <= 1.0, verdict.to_string())
            }
            Target::Refused(wanted, most) => {
                // Where none may be refused, the very first calls count too.
                let calls =
                    || run.fates.iter().filter(|it| wanted(it) && (most == 0.0 || it.offered_at >= warm_at));
                let (refused, all) = (calls().filter(|fate| !fate.admitted).count(), calls().count());
                let percent = 100.0 * refused as f64 / all as f64;
                (percent <= most, format!("  {percent:.2}% of {all} calls refused"))
            }
            Target::LongestWait(most) => {
                let [median, longest] = quantiles(waits(|_| true), [0.5, 1.0]);
                (
                    !median.is_zero() && longest <= most,
                    format!("  median wait {median:.1?}, longest {longest:.1?}"),
                )
            }
            Target::EqualWaits => {
                let ([first], [others]) =
                    (quantiles(waits(|it| it.pod == 0), [0.5]), quantiles(waits(|it| it.pod > 0), [0.5]));
                (first.abs_diff(others) < others / 5, format!("  median waits {first:.1?} and {others:.1?}"))
            }
        };
        if is_met { Ok(figures) } else { Err(figures) }
    }
}
