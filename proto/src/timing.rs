//! Times that agents and leaders must agree on. Released agents have them built in, so each pair must stay in order.

use std::time::Duration;

/// An agent that still lacks permits says so this often: by a report if it sent a claim, and else by borrowing again.
pub const BORROW_REPEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A leader gives nothing to a slot that has not said so for this long.
pub const BORROW_LIFETIME: Duration = BORROW_REPEAT_INTERVAL.saturating_mul(3);
/// How long a borrow waits for its answer, unless `borrow_wait` is set. A leader answers well within it.
pub const DEFAULT_BORROW_WAIT: Duration = Duration::from_secs(1);

/// An agent renews at least this often, even with no lease.
pub const MAX_RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// A leader closes a stream that says nothing for this long.
pub const MAX_SILENCE: Duration = MAX_RENEW_INTERVAL.saturating_mul(10);

/// An agent reports its calls this often.
pub const TRAFFIC_INTERVAL: Duration = Duration::from_secs(1);

/// The `max_pause` of a limit that sets none.
pub const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(300);

/// How long to wait, by one clock, to be sure that `time` has passed by another. Each may be 1% off.
pub fn with_clock_margin(time: Duration) -> Duration {
    time + time / 50
}
