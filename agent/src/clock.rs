//! The time that deadlines are checked against. It runs on through a suspend, and ignores the wall clock.

use std::time::Duration;

use fleetcap_proto::Moment;
use rustix::time::{ClockId, clock_gettime};

pub trait Clock {
    /// About how late [`Self::now_at_most`] is.
    const LEAD: Duration = Duration::ZERO;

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
    const LEAD: Duration = Duration::from_nanos(2 * coarse::TOLERANCE_NANOS);

    #[inline]
    fn now(&self) -> Moment {
        Moment(read(ClockId::Boottime))
    }

    #[inline(always)]
    fn now_at_most(&self) -> Moment {
        let tick = read(ClockId::MonotonicCoarse);
        coarse::bound_in(tick).unwrap_or_else(|| coarse::begin(tick))
    }
}

#[cfg(target_os = "linux")]
mod coarse {
    use std::{
        cell::Cell,
        sync::atomic::{AtomicU64, Ordering::*},
    };

    use fleetcap_proto::Moment;

    use super::{Clock, ClockId, SystemClock, read};

    /// Two steps of the coarsest kernel clock.
    pub const TOLERANCE_NANOS: u64 = 20_000_000;

    thread_local! {
        /// The coarse monotonic time that this thread last read, and the bound that goes with it.
        static LAST: Cell<(u64, Moment)> = const { Cell::new((0, Moment::NEVER)) };
    }

    /// The kernel brings the coarse clocks up to date as it suspends, so one reading is never seen on both sides of that.
    #[inline]
    pub fn bound_in(tick: u64) -> Option<Moment> {
        let (last, bound) = LAST.get();
        (tick == last).then_some(bound)
    }

    #[inline(never)]
    pub fn begin(tick: u64) -> Moment {
        static ESTIMATE: Estimate = Estimate::new();
        let bound = ESTIMATE.upper_bound(tick, read(ClockId::RealtimeCoarse), || SystemClock.now());
        LAST.set((tick, bound));
        bound
    }

    /// Bounds the precise clock, which costs as much to read as all the rest of an acquire, by two coarse ones.
    ///
    /// The monotonic one misses a suspend and the wall clock does not, so the gap between them moves. So it does
    /// when the wall clock is set. Either way the precise clock is asked, and the wall clock is never believed.
    struct Estimate {
        gap: AtomicU64,
        /// How far the precise clock is ahead of the monotonic one.
        suspended: AtomicU64,
    }

    impl Estimate {
        const fn new() -> Self {
            Self { gap: AtomicU64::new(1 << 63), suspended: AtomicU64::new(0) }
        }

        /// It holds for as long as the monotonic clock reads the same.
        fn upper_bound(&self, monotonic: u64, wall: u64, precise: impl FnOnce() -> Moment) -> Moment {
            let gap = wall.wrapping_sub(monotonic);
            if (gap.wrapping_sub(self.gap.load(Acquire)) as i64).unsigned_abs() >= TOLERANCE_NANOS {
                self.suspended.fetch_max(precise().0.saturating_sub(monotonic), Relaxed);
                self.gap.store(gap, Release);
            }
            Moment(monotonic + self.suspended.load(Relaxed) + 2 * TOLERANCE_NANOS)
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
