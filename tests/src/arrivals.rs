//! Seeded calls, made in advance so that every limiter is offered exactly the same ones.

use std::time::Duration;

pub const MEAN_CALL: Duration = Duration::from_millis(200);
const HOT_PODS: usize = 2;
const HOT_PART: f64 = 0.8;
const HOT_PERIOD_SECONDS: u64 = 5;

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub name: &'static str,
    pub cap: u32,
    pub pods: usize,
    pub erlangs: f64,
    pub spread: Spread,
    pub length: CallLength,
    /// Calls come in bursts of this mean size, each from one pod. At 1 they are Poisson.
    pub burst: f64,
    pub queued: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Spread {
    Even,
    /// 80% on two pods, which change every five seconds.
    MovingHotSpot,
    /// The first half of the pods ask ten times as much as the rest.
    TenToOne,
}

/// Each holds the mean.
#[derive(Clone, Copy, Debug)]
pub enum CallLength {
    Fixed(Duration),
    Uniform(Duration),
    Exponential(Duration),
    /// Pareto, with shape 1.5.
    HeavyTailed(Duration),
}

#[derive(Clone, Copy)]
pub struct Call {
    pub at: Duration,
    pub pod: usize,
    pub length: Duration,
}

impl CallLength {
    pub fn mean(self) -> Duration {
        let (Self::Fixed(mean) | Self::Uniform(mean) | Self::Exponential(mean) | Self::HeavyTailed(mean)) =
            self;
        mean
    }

    pub fn draw(self, random: &mut fastrand::Rng) -> Duration {
        match self {
            Self::Fixed(mean) => mean,
            Self::Uniform(mean) => mean.mul_f64(2.0 * random.f64()),
            Self::Exponential(mean) => exponential(random, mean),
            Self::HeavyTailed(mean) => mean.mul_f64((1.0 - random.f64()).powf(-1.0 / 1.5) / 3.0),
        }
    }
}

pub fn exponential(random: &mut fastrand::Rng, mean: Duration) -> Duration {
    mean.mul_f64(-(1.0 - random.f64()).ln())
}

impl Workload {
    /// In order of arrival.
    pub fn calls(&self, seed: u64, span: Duration) -> Vec<Call> {
        let mut random = fastrand::Rng::with_seed(seed);
        let gap = self.length.mean().mul_f64(self.burst / self.erlangs);
        let mut calls = Vec::new();
        let mut at = exponential(&mut random, gap);
        while at < span {
            let pod = self.pick_pod(at, &mut random);
            calls.push(Call { at, pod, length: self.length.draw(&mut random) });
            while random.f64() > 1.0 / self.burst {
                calls.push(Call { at, pod, length: self.length.draw(&mut random) });
            }
            at += exponential(&mut random, gap);
        }
        calls
    }

    fn pick_pod(&self, at: Duration, random: &mut fastrand::Rng) -> usize {
        let half = self.pods / 2;
        match self.spread {
            Spread::Even => random.usize(..self.pods),
            Spread::MovingHotSpot => {
                let first_hot = (at.as_secs() / HOT_PERIOD_SECONDS) as usize * HOT_PODS;
                let offset = if random.f64() < HOT_PART {
                    random.usize(..HOT_PODS)
                } else {
                    random.usize(HOT_PODS..self.pods)
                };
                (first_hot + offset) % self.pods
            }
            Spread::TenToOne if random.u32(..11) > 0 => random.usize(..half),
            Spread::TenToOne => random.usize(half..self.pods),
        }
    }
}
