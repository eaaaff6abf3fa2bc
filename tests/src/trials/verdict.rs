//! Holds a run to its targets.

use std::{fmt, time::Duration};

use fleetcap_control_plane::state::Settings;
use fleetcap_proto::{Moment, words::Fairness};

use super::{Call, Callers, Config, Run, WARM_UP_PART, central};
use crate::{
    quantiles,
    sim::{Fate, Wait},
};

const EXTRA_REFUSED_POINTS: f64 = 1.0;
const LESS_USED_POINTS: f64 = 3.0;
const EXTRA_WAIT_PART: f64 = 0.2;
const MAX_MESSAGES: f64 = 6.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Refused,
    /// Of a class whose reservation can be lent.
    RefusedOfClass,
    Used,
    MeanWait,
    SlowWait,
    Messages,
}

impl Measure {
    pub const ALL: [Self; 6] =
        [Self::Refused, Self::RefusedOfClass, Self::Used, Self::MeanWait, Self::SlowWait, Self::Messages];
}

#[derive(Clone, Copy, Debug)]
pub struct Figures {
    /// These three are percentages.
    pub refused: f64,
    pub used: f64,
    pub local: f64,
    /// Of the calls that were admitted, and might have queued if any did: the mean and the 99th percentile.
    pub mean_wait: Duration,
    pub slow_wait: Duration,
    /// These two are for an offered call.
    pub messages: f64,
    pub upkeep: f64,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub calls: usize,
    pub ours: Figures,
    pub central: Figures,
    /// For each target that applies, the part of its margin that was used up. Over 1 is a miss.
    pub margins: Vec<(Measure, f64)>,
}

impl Verdict {
    pub fn new(config: &Config, span: Duration, calls: &[Call], run: &Run) -> Self {
        Self::against(config, span, calls, run, &central::run(config, &config.settings, calls))
    }

    pub fn against(config: &Config, span: Duration, calls: &[Call], run: &Run, baseline: &Run) -> Self {
        let figures = |run: &Run| Figures::of(run, config.settings.max_concurrent, span);
        let (ours, central) = (figures(run), figures(baseline));
        let mut margins = vec![(Measure::Messages, ours.messages / MAX_MESSAGES)];
        // A call that only tries cannot ask a server, so a central semaphore says nothing about it.
        if matches!(config.callers, Callers::All(Wait::Try)) {
            return Self { calls: calls.len(), ours, central, margins };
        }

        // A busy class may keep what is lendable. That must cost it nothing, and the others no more than not lending.
        let lenders = || config.settings.classes.iter().filter(|(_, class)| class.lendable > 0);
        let unlent = lenders().next().map(|_| central::run(config, &unlent(&config.settings), calls));
        let others = unlent.as_ref().map_or(central, figures);
        if lenders().count() == 1 {
            let [ours, central] =
                [run, baseline].map(|run| refused_of(run, span, lenders().next().unwrap().0));
            margins.push((Measure::RefusedOfClass, (ours - central) / EXTRA_REFUSED_POINTS));
        }
        margins.push((
            Measure::Refused,
            (ours.refused - central.refused.max(others.refused)) / EXTRA_REFUSED_POINTS,
        ));
        if config.load > 1.0 {
            margins.push((Measure::Used, (central.used.min(others.used) - ours.used) / LESS_USED_POINTS));
        }

        if let Callers::All(Wait::Queue { .. }) | Callers::Half(Wait::Queue { .. }) = config.callers {
            let round_trips = || {
                calls
                    .iter()
                    .filter(|call| matches!(call.wait, Wait::Queue { .. }))
                    .map(|call| config.round_trips[call.pod])
            };
            let [slow_round_trip] = quantiles(round_trips().collect(), [0.99]);
            // A commit may wait for a write that is under way: on the leader, and at worst on a follower too.
            let margin = |wait: fn(&Figures) -> Duration, round_trip: Duration, syncs: u32| {
                let commit = (syncs * config.sync + Duration::from_millis(1)) * u32::from(run.commits > 0);
                let central = wait(&central).max(wait(&others));
                let allowed = central.mul_f64(EXTRA_WAIT_PART) + 2 * round_trip + commit;
                (wait(&ours).as_secs_f64() - central.as_secs_f64()) / allowed.as_secs_f64()
            };
            let mean_round_trip = round_trips().sum::<Duration>() / round_trips().count().max(1) as u32;
            margins.push((Measure::MeanWait, margin(|it| it.mean_wait, mean_round_trip, 2)));
            if config.settings.fairness == Fairness::Callers {
                margins.push((Measure::SlowWait, margin(|it| it.slow_wait, slow_round_trip, 4)));
            }
        }
        Self { calls: calls.len(), ours, central, margins }
    }

    /// The target that was nearest to being missed, or missed by most.
    pub fn worst(&self) -> (Measure, f64) {
        self.margins.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1)).expect("messages are always judged")
    }
}

impl Figures {
    pub fn of(run: &Run, cap: u32, span: Duration) -> Self {
        let admitted = || scored(run, span).filter(|fate| fate.admitted);
        let (offered, admissions) = (scored(run, span).count().max(1), admitted().count().max(1));
        let (from, to) = (Moment::ZERO + span.mul_f64(WARM_UP_PART), Moment::ZERO + span);
        let time_in_flight = |fate: &Fate| {
            let began = fate.offered_at + fate.waited;
            (began + fate.length).min(to).since(began.max(from))
        };
        let work: Duration = run.fates.iter().filter(|fate| fate.admitted).map(time_in_flight).sum();
        let [messages, upkeep] = run.messages.map(|messages| messages as f64 / run.fates.len() as f64);
        let any_may_queue = run.fates.iter().any(|fate| fate.may_queue);
        let waits: Vec<_> =
            admitted().filter(|fate| fate.may_queue == any_may_queue).map(|fate| fate.waited).collect();
        Self {
            refused: percent(scored(run, span).filter(|fate| !fate.admitted).count(), offered),
            used: 100.0 * work.div_duration_f64(to.since(from)) / f64::from(cap),
            local: percent(admitted().filter(|fate| fate.waited.is_zero()).count(), admissions),
            mean_wait: waits.iter().sum::<Duration>() / waits.len().max(1) as u32,
            slow_wait: quantiles(waits, [0.99])[0],
            messages,
            upkeep,
        }
    }
}

fn scored(run: &Run, span: Duration) -> impl Iterator<Item = &Fate> {
    run.fates.iter().filter(move |fate| fate.offered_at >= Moment::ZERO + span.mul_f64(WARM_UP_PART))
}

fn refused_of(run: &Run, span: Duration, class: &str) -> f64 {
    let of_class = || scored(run, span).filter(|fate| &*fate.class == class);
    percent(of_class().filter(|fate| !fate.admitted).count(), of_class().count().max(1))
}

fn unlent(settings: &Settings) -> Settings {
    let mut unlent = settings.clone();
    unlent.classes.values_mut().for_each(|class| class.lendable = 0);
    unlent
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { refused, used, local, mean_wait, slow_wait, messages, upkeep } = self;
        write!(f, "{refused:.2}% refused, {used:.1}% used, {local:.0}% local, wait {mean_wait:.1?} ")?;
        write!(f, "(p99 {slow_wait:.1?}), {messages:.2} messages and {upkeep:.2} upkeep")
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (measure, margin) = self.worst();
        writeln!(f, "  {measure:?} took {:.0}% of its margin, over {} calls", 100.0 * margin, self.calls)?;
        write!(f, "  fleetcap: {}\n  central:  {}", self.ours, self.central)
    }
}
