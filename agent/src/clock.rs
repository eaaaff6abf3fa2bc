//! The time that deadlines are checked against. It runs on through a suspend, and ignores the wall clock.

use fleetcap_proto::Moment;
use rustix::time::{ClockId, clock_gettime};

pub trait Clock {
    fn now(&self) -> Moment;

    /// A cheaper reading that may be a little late, but is never early.
    fn now_at_most(&self) -> Moment {
        self.now()
    }
}

/// A clock that stands still, for callers that already know the time.
impl Clock for Moment {
    fn now(&self) -> Moment {
        *self
    }
}

pub struct SystemClock;

#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}

/// On macOS and the BSDs the monotonic clock is the one that counts sleep.
#[cfg(not(target_os = "linux"))]
impl Clock for SystemClock {
    fn now(&self) -> Moment {
        Moment(read(ClockId::Monotonic))
    }
}

#[cfg(target_os = "linux")]
impl Clock for SystemClock {
    #[inline]
    fn now(&self) -> Moment {
        Moment(read(ClockId::Boottime))
    }

    #[inline]
    fn now_at_most(&self) -> Moment {
        static ESTIMATE: coarse::Estimate = coarse::Estimate::new();
        ESTIMATE.upper_bound(read(ClockId::MonotonicCoarse), read(ClockId::RealtimeCoarse), || self.now())
    }
}

#[cfg(target_os = "linux")]
mod coarse {
    use std::sync::atomic::{AtomicU64, Ordering::*};

    use fleetcap_proto::Moment;

    /// Two steps of the coarsest kernel clock.
    const TOLERANCE_NANOS: u64 = 20_000_000;

    /// Bounds the precise clock, which costs as much to read as all the rest of an acquire, by two coarse ones.
    ///
    /// The monotonic one misses a suspend and the wall clock does not, so the gap between them moves. So it does
    /// when the wall clock is set. Either way the precise clock is asked, and the wall clock is never believed.
    pub struct Estimate {
        gap: AtomicU64,
        /// How far the precise clock is ahead of the monotonic one.
        suspended: AtomicU64,
    }

    impl Estimate {
        pub const fn new() -> Self {
            Self { gap: AtomicU64::new(1 << 63), suspended: AtomicU64::new(0) }
        }

        #[inline]
        pub fn upper_bound(&self, monotonic: u64, wall: u64, precise: impl FnOnce() -> Moment) -> Moment {
            let gap = wall.wrapping_sub(monotonic);
            if (gap.wrapping_sub(self.gap.load(Acquire)) as i64).unsigned_abs() < TOLERANCE_NANOS {
                return Moment(monotonic + self.suspended.load(Relaxed) + 2 * TOLERANCE_NANOS);
            }
            let now = precise();
            self.suspended.fetch_max(now.0.saturating_sub(monotonic), Relaxed);
            self.gap.store(gap, Release);
            now
        }
    }

    #[test]
    fn a_suspend_counts_and_a_jump_of_the_wall_clock_does_not() {
        const SECOND: u64 = 1_000_000_000;
        let estimate = Estimate::new();
        let (mut monotonic, mut wall, mut precise) = (5 * SECOND, 1_800_000_000 * SECOND, 7 * SECOND);
        for (suspend, jump) in [(0, 0), (60, 0), (0, 3_600), (0, -3_600), (60, -3_600), (0, 0)] {
            precise += suspend * SECOND;
            wall = (wall + suspend * SECOND).wrapping_add_signed(jump * SECOND as i64);
            assert!(estimate.upper_bound(monotonic, wall, || Moment(precise)) >= Moment(precise));

            (monotonic, wall, precise) = (monotonic + SECOND, wall + SECOND, precise + SECOND);
            let bound = estimate.upper_bound(monotonic, wall, || panic!("nothing has happened since"));
            assert!((precise..precise + SECOND / 10).contains(&bound.0));
        }
    }
}
