//! Every number that policy is tuned by. None of them can break the cap.

use std::time::Duration;

/// A slot may keep idle permits if its part of the slack is at least this many.
pub const HEADROOM_WORTH_KEEPING: f64 = 0.5;
/// Above what one refusal makes of a key's demand.
pub const BUSY_KEY_DEMAND: f64 = 2.0;
/// Gives a slot with no demand a part of the slack, so that an idle fleet's first calls can be local.
pub const IDLE_DEMAND: f64 = 0.02;
/// How many of the likeliest lenders are weighed against each other.
pub const LENDERS_WEIGHED: usize = 8;
/// How many of a search's recalls may find nothing before a slot that has nothing idle must stop keeping.
pub const FORGIVEN_RECALLS: u32 = 2;
/// Assumed until a slot has timed some calls.
pub const DEFAULT_CALL: Duration = Duration::from_millis(200);

/// Assumed until a recall has been answered.
pub const DEFAULT_ROUND_TRIP: Duration = Duration::from_millis(50);
/// A slot that leaves a recall unanswered for some round trips, and for at least the first of these, is taken to be
/// using its permits. The second leaves time to answer a borrow within its default wait.
pub const SILENCE: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(600)];

/// The longest that a borrow from a slot under its fair share waits for the next release.
pub const FAIR_WAIT: Duration = Duration::from_millis(250);
/// It does not wait at all if no call has ended for this long, nor for twice as long as calls take.
pub const STANDSTILL: Duration = Duration::from_secs(2);
/// Callers count as queueing on a limit for this long after the last did, and for at least this many calls.
pub const QUEUE_MEMORY: Duration = Duration::from_secs(5);
pub const QUEUE_MEMORY_CALLS: u32 = 20;
/// A queue shuts borrows out once it has not emptied for this many calls, nor for [`STARVATION`].
pub const ENDLESS_QUEUE_CALLS: u32 = 4;

/// A slot that has had nothing but refusals for this long is owed a turn, even by one that has a single permit.
pub const STARVATION: Duration = Duration::from_millis(500);
/// Where callers queue, it must also have had this many while none was queued.
pub const REFUSALS_IN_A_ROW: u32 = 5;
/// It is then owed its turns until this many grants have come with no wait.
pub const GRANTS_IN_A_ROW: u32 = 3;

/// How long a holder that was told that its permit is wanted has to give it up, before another is told.
pub const SIGNAL_AGAIN: Duration = Duration::from_secs(1);

/// A slot whose demand is this many times the cap, and at least the second number, is told to refuse without asking.
pub const FLOOD: [f64; 2] = [4.0, 32.0];
/// So is one with this many callers queued, since a new caller would be behind them all.
pub const LONG_QUEUE: u32 = 4;
/// For this long, or until its next grant.
pub const QUIET: Duration = Duration::from_millis(250);
/// After any other refusal, an agent of the first release is told to for this long.
pub const BRIEF_QUIET: Duration = Duration::from_millis(10);
/// If its calls are shorter than this, it is told only once its caller's own wait is over, which by default is so long.
pub const SHORT_CALL: Duration = Duration::from_millis(100);
pub const FIRST_RELEASE_WAIT: Duration = Duration::from_millis(50);

/// How long a permit is sought for a caller that did not wait.
pub const WISH_LIFETIME: Duration = Duration::from_secs(1);
/// How many recalls may find nothing on behalf of such a caller, and of one that may be waiting.
pub const PROBES: [u32; 2] = [3, 8];
/// In overload only a slot that is all but sure to have an idle permit is asked.
pub const SURELY_IDLE: f64 = 0.9;
/// Or any one slot, if a round trip takes less than this part of a call. For the first release, any slot is.
pub const SHORT_TRIP: f64 = 0.1;
/// From this demand, a slot's next call comes well within the time that a call takes.
pub const EAGER_DEMAND: f64 = 4.0;
/// The longest that a permit is left to such a slot's next try before it can be recalled.
pub const NEXT_TRY: Duration = Duration::from_millis(50);

/// A class's load varies by about its square root. It keeps this many times that of its reservation as headroom.
pub const RESERVATION_HEADROOM: f64 = 2.0;
/// A reservation is lent again one to two of these after the demand for it has gone.
pub const RESERVATION_WINDOW: Duration = Duration::from_secs(2);
/// A ceiling that is far too high falls one to two of these after the use that raised it.
pub const CEILING_WINDOW: Duration = Duration::from_secs(15);
/// One that is a little too high lasts this many windows. So does a ceiling of 1, in a slot that has stopped calling.
pub const LONG_CEILING_WINDOWS: u32 = 8;

/// The longest that a new leader waits for pods to attach before it refuses anyone.
pub const OPENING: Duration = Duration::from_millis(500);
/// A pod's claims follow its attach within this.
pub const CLAIMS_AFTER_ATTACH: Duration = Duration::from_millis(10);
/// How long the status says `saturated` after a refusal that demand explains.
pub const SATURATION_SHOWN: Duration = Duration::from_millis(2_500);
