//! Decides when to probe a quiet connection, and when to give it up. It is pure.

use std::time::{Duration, Instant};

use crate::upstream::IDLE_TIMEOUT;

/// From a call to the first probe. Each later one waits this many times longer, since some servers count probes
/// against the client when no calls come between them.
const FIRST_PROBE_AFTER: Duration = Duration::from_secs(1);
const BACKOFF: u32 = 3;
/// From a probe that has no answer. A server that is only stalled loses new calls first, and running ones much later.
const SILENT_AFTER: Duration = Duration::from_millis(1_500);
const OVERDUE_AFTER: Duration = Duration::from_secs(7);
/// A probe travels behind uploads, so it is given the time that they would take at this pace.
const SLOWEST_BYTES_PER_SECOND: f64 = 32_000.0;

pub struct Liveness {
    busy_at: Instant,
    /// Since when calls have been waiting with nothing heard.
    quiet_since: Option<Instant>,
    probe_after: Duration,
    probed_at: Option<Instant>,
}

/// What has happened since the last check.
#[derive(Clone, Copy)]
pub struct Activity {
    pub busy: bool,
    pub called: bool,
    pub heard: bool,
    /// Uploaded for calls that have no answer yet.
    pub unanswered_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Good,
    /// Probe it.
    Doubtful,
    /// Send new calls elsewhere.
    Silent,
    /// Give it up, if a new connection does better.
    Overdue,
    Idle,
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        Self { busy_at: now, quiet_since: None, probe_after: FIRST_PROBE_AFTER, probed_at: None }
    }

    pub fn check(
        &mut self,
        now: Instant,
        Activity { busy, called, heard, unanswered_bytes }: Activity,
    ) -> Health {
        if busy || called {
            self.busy_at = now;
        }
        if called {
            self.probe_after = FIRST_PROBE_AFTER;
        }
        if heard {
            (self.quiet_since, self.probed_at) = (busy.then_some(now), None);
        } else if called {
            // It stays set if the caller gives up, so that impatient callers find a dead connection too.
            self.quiet_since.get_or_insert(now);
        }
        let overdue_after =
            OVERDUE_AFTER + Duration::from_secs_f64(unanswered_bytes as f64 / SLOWEST_BYTES_PER_SECOND);
        match self.probed_at.map(|probed_at| now - probed_at) {
            _ if now - self.busy_at >= IDLE_TIMEOUT => Health::Idle,
            Some(waited) if waited >= overdue_after => Health::Overdue,
            Some(waited) if waited >= SILENT_AFTER => Health::Silent,
            None if self.quiet_since.is_some_and(|since| now - since >= self.probe_after) => {
                (self.probed_at, self.probe_after) = (Some(now), self.probe_after * BACKOFF);
                Health::Doubtful
            }
            _ => Health::Good,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times, in quarters of a second, at which the health changes to something other than good.
    fn follow(quarters: u32, mut activity: impl FnMut(u32, Health) -> Activity) -> Vec<(u32, Health)> {
        let (start, mut last, mut changes) = (Instant::now(), Health::Good, Vec::new());
        let mut liveness = Liveness::new(start);
        for quarter in 0..quarters {
            let health =
                liveness.check(start + Duration::from_millis(250) * quarter, activity(quarter, last));
            if std::mem::replace(&mut last, health) != health && health != Health::Good {
                changes.push((quarter, health));
            }
        }
        changes
    }

    #[test]
    fn a_dead_connection_is_found_in_seconds_whether_its_callers_wait_or_give_up() {
        let found = [(4, Health::Doubtful), (10, Health::Silent), (32, Health::Overdue)];
        assert_eq!(
            follow(40, |at, _| Activity { busy: true, called: at == 0, heard: false, unanswered_bytes: 0 }),
            found
        );
        assert_eq!(
            follow(40, |at, _| Activity {
                busy: false,
                called: at % 8 == 0,
                heard: false,
                unanswered_bytes: 0
            }),
            found
        );
    }

    #[test]
    fn a_call_of_an_hour_is_probed_only_a_few_times() {
        let answers = |at, last| Activity {
            busy: true,
            called: at == 0,
            heard: last == Health::Doubtful,
            unanswered_bytes: 0,
        };
        let changes = follow(4 * 3_600, answers);
        assert!(
            changes.len() == 8 && changes.iter().all(|change| change.1 == Health::Doubtful),
            "{changes:?}"
        );
    }

    #[test]
    fn a_server_that_stalls_and_recovers_keeps_its_calls_and_an_unused_connection_is_closed() {
        let changes = follow(60, |at, _| Activity {
            busy: at < 30,
            called: at == 0,
            heard: at == 30,
            unanswered_bytes: 0,
        });
        assert_eq!(changes, [(4, Health::Doubtful), (10, Health::Silent), (45, Health::Idle)]);
    }

    #[test]
    fn a_probe_behind_an_upload_is_given_time_for_it() {
        let uploading =
            |at, _| Activity { busy: true, called: at == 0, heard: false, unanswered_bytes: 3_200_000 };
        assert_eq!(follow(500, uploading).last(), Some(&(32 + 400, Health::Overdue)));
    }
}
