//! How large a campaign's fleet and limits may be.

use std::time::Duration;

use fastrand::Rng;

use super::millis;

#[derive(Clone, Copy, Debug)]
pub struct Scale {
    pub max_pods: usize,
    pub max_cap: u32,
    /// A limit that counts cost has caps so many times as high, and its calls cost about so much.
    pub cost_unit: u32,
    /// `None` if every pod is as near as the nodes are to each other.
    pub max_round_trip: Option<Duration>,
}

impl Scale {
    /// Most seeds have this one, since a few permits among a few pods reach each rule soonest.
    pub const SMALL: Self = Self { max_pods: 6, max_cap: 10, cost_unit: 1, max_round_trip: None };

    /// On log scales: up to 300 pods, caps of 1,000 and round trips of 100 ms.
    pub fn any(random: &mut Rng) -> Self {
        let mut times = |most: f64| most.powf(random.f64());
        Self {
            max_pods: (6.0 * times(50.0)) as usize,
            max_cap: (10.0 * times(100.0)) as u32,
            cost_unit: 1,
            max_round_trip: Some(millis(100).div_f64(times(5.0))),
        }
    }

    /// What to multiply a small fleet's load on each pod by.
    pub fn load(self) -> f64 {
        f64::from(self.max_cap) / f64::from(Self::SMALL.max_cap) * Self::SMALL.max_pods as f64
            / self.max_pods as f64
    }

    /// Short calls under a large cap would be too many to simulate.
    pub fn shortest_call(self) -> Duration {
        millis(3) * self.max_cap
    }
}
