//! One fleet, its limit and its load.

use std::{fmt, time::Duration};

use fastrand::Rng;
use fleetcap_control_plane::state::{Class, Settings};
use fleetcap_proto::{Rate, Window, words::Fairness};

use crate::{
    arrivals::CallLength,
    sim::{Wait, secs},
};

const CALLS_PER_RUN: f64 = 10_000.0;
/// An agent may send no more requests than this in a second.
const MAX_CALLS_PER_SECOND: f64 = 20_000.0;
/// Simulating upkeep costs time whether or not calls are made. The nodes cost about as much as ten pods.
const MAX_POD_SECONDS: f64 = 60_000.0;
const MIN_CALLS: f64 = 200.0;

#[derive(Clone, Debug)]
pub struct Config {
    pub seed: u64,
    pub settings: Settings,
    /// By pod.
    pub round_trips: Vec<Duration>,
    pub sync: Duration,
    pub length: CallLength,
    /// The calls that would be in flight with no cap, as a part of the cap.
    pub load: f64,
    pub spread: Spread,
    /// Calls come in bursts of this mean size, each from one pod.
    pub burst: f64,
    pub callers: Callers,
    /// The part of the calls that is in each class.
    pub class_parts: Vec<(String, f64)>,
    /// 0 for calls that name none.
    pub keys: usize,
    /// The pods speak to the leader as those of the first release do.
    pub has_old_agents: bool,
    /// If it is set, the cap is a rate's calls in this window. The baseline keeps each permit for that and its margin.
    pub window: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub enum Spread {
    Even,
    /// The nth pod makes 1/n as many calls as the first.
    Skewed,
    /// 80% on a fifth of the pods, which change after this long.
    Moving(Duration),
}

#[derive(Clone, Copy, Debug)]
pub enum Callers {
    All(Wait),
    /// Every second pod borrows, and the rest wait like this.
    Half(Wait),
}

impl Config {
    /// Draws again until the calls are neither too frequent for an agent, nor too rare to simulate enough of.
    pub fn draw(seed: u64) -> Self {
        Self::draw_with(seed, |config, _| config)
    }

    /// Likewise, for a rate with a window of 1 s to 1 min. `load` is a part of the rate, and is drawn if it is not given.
    pub fn draw_rate(seed: u64, load: Option<f64>) -> Self {
        Self::draw_with(seed, |config, random| {
            let window = Duration::from_millis(seconds(random, 1.0, 60.0).as_millis() as u64);
            let stretch = |time: Duration| time.mul_f64(window.div_duration_f64(config.length.mean()));
            let queue = |wait| match wait {
                Wait::Queue { limit, max_wait } => Wait::Queue { limit, max_wait: stretch(max_wait) },
                Wait::Try | Wait::Borrow => Wait::Borrow,
            };
            let callers = match config.callers {
                Callers::All(wait) => Callers::All(queue(wait)),
                Callers::Half(wait) => Callers::Half(queue(wait)),
            };
            let spread = if let Spread::Moving(every) = config.spread {
                Spread::Moving(stretch(every))
            } else {
                config.spread
            };
            Self { callers, spread, load: load.unwrap_or(config.load), ..config }.as_rate(window)
        })
    }

    /// The same cap and load, as a rate.
    pub fn as_rate(self, window: Duration) -> Self {
        let cooling = Window::new(window, None).cooling();
        let load = self.load * cooling.div_duration_f64(window);
        Self { window: Some(window), length: CallLength::Fixed(cooling), load, ..self }
    }

    pub fn max_rate(&self) -> Option<Rate> {
        self.window.map(|window| Rate { calls: self.settings.max_concurrent, window })
    }

    fn draw_with(seed: u64, change: impl Fn(Self, &mut Rng) -> Self) -> Self {
        let mut random = Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let is_feasible = |config: &Self| {
            config.rate() <= MAX_CALLS_PER_SECOND && config.rate() * config.span().as_secs_f64() >= MIN_CALLS
        };
        std::iter::repeat_with(|| change(Self::any(seed, &mut random), &mut random))
            .find(is_feasible)
            .unwrap()
    }

    /// An even load of exponential calls that borrow, with no classes or keys.
    pub fn plain(cap: u32, pods: usize, load: f64, mean: Duration, round_trip: Duration) -> Self {
        Self {
            seed: 1,
            settings: Settings { max_concurrent: cap, ..Settings::default() },
            round_trips: vec![round_trip; pods],
            sync: Duration::from_millis(2),
            length: CallLength::Exponential(mean),
            load,
            spread: Spread::Even,
            burst: 1.0,
            callers: Callers::All(Wait::Borrow),
            class_parts: vec![(String::new(), 1.0)],
            keys: 0,
            has_old_agents: false,
            window: None,
        }
    }

    /// Calls a second.
    pub fn rate(&self) -> f64 {
        self.load * f64::from(self.settings.max_concurrent) / self.length.mean().as_secs_f64()
    }

    pub fn span(&self) -> Duration {
        let wanted = secs(3).max(30 * self.length.mean()).as_secs_f64().max(CALLS_PER_RUN / self.rate());
        Duration::from_secs_f64(wanted.min(MAX_POD_SECONDS / (self.round_trips.len() + 10) as f64))
    }

    pub fn wait_of(&self, pod: usize) -> Wait {
        match self.callers {
            Callers::Half(_) if pod % 2 == 1 => Wait::Borrow,
            Callers::All(wait) | Callers::Half(wait) => wait,
        }
    }

    fn any(seed: u64, random: &mut Rng) -> Self {
        let (cap, pods) = (whole(random, 1, 1_000), whole(random, 1, 300) as usize);
        let mean = seconds(random, 0.002, 60.0);
        let round_trip = seconds(random, 0.000_2, 0.1);
        let is_mixed = random.u32(..3) == 0;
        let queue = Wait::Queue {
            limit: whole(random, 1, 100) as usize,
            max_wait: mean.mul_f64(between(random, 0.5, 50.0)),
        };
        let mut config = Self {
            seed,
            settings: Settings {
                max_concurrent: cap,
                fairness: if random.bool() { Fairness::Pods } else { Fairness::Callers },
                ..Settings::default()
            },
            round_trips: (0..pods)
                .map(|_| if is_mixed { seconds(random, 0.000_2, 0.1) } else { round_trip })
                .collect(),
            sync: seconds(random, 0.000_1, 0.03),
            length: [
                CallLength::Exponential,
                CallLength::Exponential,
                CallLength::Fixed,
                CallLength::HeavyTailed,
            ][random.usize(..4)](mean),
            // Half are drawn again from around the cap, where a limiter has most to lose.
            load: if random.bool() { between(random, 0.05, 3.0) } else { between(random, 0.5, 1.5) },
            spread: [Spread::Even, Spread::Skewed, Spread::Moving(mean.mul_f64(between(random, 5.0, 100.0)))]
                [random.usize(..3)],
            burst: if random.u32(..3) == 0 { between(random, 2.0, 10.0) } else { 1.0 },
            callers: match random.u32(..10) {
                0 => Callers::All(Wait::Try),
                1 => Callers::Half(queue),
                2..6 => Callers::All(queue),
                _ => Callers::All(Wait::Borrow),
            },
            class_parts: vec![(String::new(), 1.0)],
            keys: 0,
            has_old_agents: false,
            window: None,
        };
        if random.u32(..4) == 0 {
            config.add_classes(random);
        }
        if random.u32(..4) == 0 {
            config.keys = whole(random, 2, 1_000) as usize;
            config.settings.per_key_max = random.bool().then(|| whole(random, 1, cap));
        }
        config
    }

    fn add_classes(&mut self, random: &mut Rng) {
        let (cap, first) = (self.settings.max_concurrent, 0.1 + 0.8 * random.f64());
        self.class_parts = vec![("web".into(), first), ("jobs".into(), 1.0 - first)];
        for (name, _) in &self.class_parts {
            let reserved = if random.bool() { random.u32(0..=cap / 2) } else { 0 };
            let class = Class {
                reserved,
                lendable: if random.bool() { random.u32(0..=reserved) } else { 0 },
                max: (random.u32(..3) == 0).then(|| random.u32(reserved.max(1)..=cap)),
                share: random.u32(1..=3),
            };
            self.settings.classes.insert(name.clone(), class);
        }
    }
}

/// On a log scale.
pub(super) fn between(random: &mut Rng, least: f64, most: f64) -> f64 {
    least * (most / least).powf(random.f64())
}

pub(super) fn whole(random: &mut Rng, least: u32, most: u32) -> u32 {
    (between(random, least.into(), f64::from(most) + 1.0) as u32).min(most)
}

pub(super) fn seconds(random: &mut Rng, least: f64, most: f64) -> Duration {
    Duration::from_secs_f64(between(random, least, most))
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, settings, round_trips, sync, length, load, spread, burst, callers, keys, .. } = self;
        let (nearest, farthest) = (round_trips.iter().min().unwrap(), round_trips.iter().max().unwrap());
        let cap = self.max_rate().map_or(settings.max_concurrent.to_string(), |rate| rate.to_string());
        write!(f, "seed {seed}: cap {cap}, {} pods, ", round_trips.len())?;
        write!(f, "load {:.0}%, {length:.1?}, {spread:.1?}, bursts of {burst:.1}, ", 100.0 * load)?;
        write!(f, "round trip {nearest:.1?} to {farthest:.1?}, sync {sync:.1?}, ")?;
        write!(f, "{callers:.1?}, fairness {}", settings.fairness)?;
        for (name, part) in self.class_parts.iter().filter(|(name, _)| !name.is_empty()) {
            write!(f, ", {:.0}% {name} {:?}", 100.0 * part, settings.classes[name])?;
        }
        if *keys > 0 {
            write!(f, ", {keys} keys with cap {:?}", settings.per_key_max)?;
        }
        Ok(())
    }
}
