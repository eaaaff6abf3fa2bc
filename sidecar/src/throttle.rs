//! Keeps a warning that every call could give from flooding the log.

use std::time::{Duration, Instant};

use fleetcap_proto::{Moment, Pace};
use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_secs(10);

pub struct Throttle {
    origin: Instant,
    pace: Mutex<Pace>,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { origin: Instant::now(), pace: Mutex::default() }
    }
}

impl Throttle {
    pub fn allows(&self) -> bool {
        let (now, mut pace) = (Moment::ZERO + self.origin.elapsed(), self.pace.lock());
        let due = now >= pace.ready_at(Duration::ZERO);
        if due {
            pace.spend(now, INTERVAL);
        }
        due
    }
}
