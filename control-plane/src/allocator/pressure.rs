//! Whether a lane, or a class, wants more than it can have.

use std::time::Duration;

use fleetcap_proto::Moment;

const LASTING_OVERLOAD: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub struct Pressure {
    /// Chasing idle permits would cost more than it finds.
    pub saturated: bool,
    /// Whether, at the last review, demand was well over the budget or had been over it for a while.
    overloaded: bool,
    overloaded_since: Option<Moment>,
    /// When a hunt last failed.
    short_at: Moment,
}

impl Pressure {
    /// Says whether that made it saturated.
    pub fn note_failed_hunt(&mut self, now: Moment) -> bool {
        self.short_at = now;
        self.overloaded && !std::mem::replace(&mut self.saturated, true)
    }

    /// Saturation ends when demand fits, or when no hunt has failed for `patience`.
    pub fn review(&mut self, now: Moment, demand: f64, budget: f64, patience: Duration) {
        // Estimates are noisy, and a false alarm costs refusals where a late one costs only messages.
        self.overloaded_since = (demand > budget).then(|| self.overloaded_since.unwrap_or(now));
        let lasting = self.overloaded_since.is_some_and(|since| now > since + LASTING_OVERLOAD);
        self.overloaded = lasting || demand > 1.2 * budget;
        if demand < budget || now > self.short_at + patience {
            self.saturated = false;
        }
    }
}
