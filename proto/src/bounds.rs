//! The size limits that both ends of the wire rely on. `docs/reference.md` lists them for users.

use std::time::Duration;

/// The largest `max_concurrent`.
pub const MAX_CONCURRENT: u32 = 1_000_000;
/// The most calls in a `max_rate`.
pub const MAX_RATE: u32 = 100_000_000;
/// Of a `max_rate`. Its `rate_margin` is at most the longest too.
pub const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
pub const LONGEST_WINDOW: Duration = Duration::from_secs(3_600);
/// The most batches of spent permits that a lease can be closed with. They must fit one log entry.
pub const MAX_BATCHES_PER_CLOSE: usize = 900;
/// The most batches of spent permits that a `Report` or a `Return` lists.
pub const MAX_BATCHES_PER_REPORT: usize = 8;
/// The most limits in an `also`.
pub const MAX_LINKS: usize = 4;
/// The most limits that one agent may use.
pub const MAX_LEASES_PER_AGENT: usize = 1_000;
/// The longest pod name.
pub const MAX_POD_NAME_BYTES: usize = 128;
/// The largest message that a node takes from a client.
pub const MAX_REQUEST_BYTES: usize = 64 * 1024;
/// The largest `ApplyLimits` request.
pub const MAX_APPLY_BYTES: usize = 3 << 20;
/// Room for the largest answer to `ApplyLimits`, which names every change.
pub const MAX_APPLIED_BYTES: usize = 256 << 20;
/// The largest message that a node takes on an agent's stream: an `Attach` with the most slots.
pub const MAX_HOLD_BYTES: usize = 1024 * 1024;
/// The most slots that one agent may have open, over all its leases.
pub const MAX_SLOTS_PER_AGENT: usize = 32_768;
/// The longest key.
pub const MAX_KEY_BYTES: usize = 256;
/// The most classes that a limit may define.
pub const MAX_CLASSES: usize = 16;
/// The most class names, defined or not, that an agent reports on one limit.
pub const MAX_CLASS_NAMES: usize = 64;
/// The most callers whose waits a `Claim` gives.
pub const MAX_WAITS_PER_CLAIM: usize = 16;
/// The most keys of one limit that are paused across the fleet at once.
pub const MAX_PAUSED_KEYS: usize = 1_000;
/// The most signals in one `Pushback`.
pub const MAX_SIGNALS: usize = 64;
/// What an agent may send. Each lease or slot that a message names counts as one.
pub const MAX_REQUESTS_PER_SECOND: u32 = 50_000;
/// The bounds of a queue that is given only the other one.
pub const DEFAULT_QUEUE_LIMIT: u32 = 100;
pub const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(1);
