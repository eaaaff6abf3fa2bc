//! A process's own clock, which has its own origin and runs at its own rate.

use std::time::Duration;

use fleetcap_proto::Moment;

const MILLION: u128 = 1_000_000;
/// Any two clocks then differ by just under the 1% that the promise allows.
const MAX_DRIFT_PER_MILLION: u128 = 4_950;

#[derive(Clone, Copy)]
pub struct DriftingClock {
    origin: u64,
    rate_per_million: u128,
}

impl DriftingClock {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        // The extremes are where a margin is too small.
        let drift =
            [0, 2 * MAX_DRIFT_PER_MILLION, random.u128(0..=2 * MAX_DRIFT_PER_MILLION)][random.usize(0..3)];
        Self {
            origin: random.u64(1 << 50..1 << 51),
            rate_per_million: MILLION - MAX_DRIFT_PER_MILLION + drift,
        }
    }

    pub fn read(self, now: Moment) -> Moment {
        Moment(self.origin + (u128::from(now.0) * self.rate_per_million / MILLION) as u64)
    }

    /// The true time at which it first reads at least this.
    pub fn when(self, reading: Moment) -> Moment {
        let elapsed = u128::from(reading.0.saturating_sub(self.origin));
        Moment((elapsed * MILLION).div_ceil(self.rate_per_million).try_into().unwrap_or(u64::MAX))
    }

    /// Leaves out a stretch of time during which it is not read, as a monotonic clock does in a suspend.
    pub fn skip(&mut self, duration: Duration) {
        self.origin -= (duration.as_nanos() * self.rate_per_million / MILLION) as u64;
    }
}
