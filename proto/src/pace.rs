//! The one rate limiter.

use std::time::Duration;

use crate::Moment;

/// Each action costs some time, and may be taken on credit. The burst is how much credit is allowed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    paid_at: Moment,
}

impl Pace {
    /// Time in which nothing was spent is not saved up.
    pub fn spend(&mut self, now: Moment, cost: Duration) {
        self.paid_at = self.paid_at.max(now) + cost;
    }

    /// When no more than `burst` will be owed.
    pub fn ready_at(&self, burst: Duration) -> Moment {
        self.paid_at - burst
    }
}

#[test]
fn a_pause_earns_no_more_than_the_burst() {
    let (mut pace, second, now) = (Pace::default(), Duration::from_secs(1), Moment(1 << 40));
    (0..5).for_each(|_| pace.spend(now, second));
    assert_eq!(pace.ready_at(2 * second), now + 3 * second);
}
