//! Keeps each ceiling at about twice recent use, so that a usual borrow touches no disk.

use std::time::Duration;

use fleetcap_proto::{Account, Moment};

use super::Desk;

/// A ceiling falls one to two windows after the use that raised it.
const WINDOW: Duration = Duration::from_secs(60);

/// The most that a pod has recently held or asked for.
#[derive(Clone, Copy, Debug)]
pub struct Peak {
    this_window: u32,
    last_window: u32,
    window_ends: Moment,
    /// A new leader has no history, so it lowers nothing during its first window.
    warm: bool,
}

impl Peak {
    pub fn new(now: Moment, held: u32) -> Self {
        Self { this_window: held, last_window: 0, window_ends: now + WINDOW, warm: false }
    }

    pub fn note(&mut self, permits: u32) {
        self.this_window = self.this_window.max(permits);
    }

    pub fn is_due(&self, now: Moment) -> bool {
        now >= self.window_ends
    }

    /// Starts a new window, and lowers a ceiling that has been far too high for two of them.
    pub fn roll(&mut self, now: Moment, account: Account, desk: &mut Desk) {
        let wanted = with_slack(self.this_window.max(self.last_window));
        if self.warm && desk.ledger().planned_ceiling(account) > wanted.saturating_mul(2) {
            desk.propose_ceiling(account, wanted);
        }
        let this_window = desk.ledger().count(account);
        *self = Self { this_window, last_window: self.this_window, window_ends: now + WINDOW, warm: true };
    }
}

/// Starts raising a ceiling a little before `need` outgrows it.
pub fn make_room(account: Account, need: u32, desk: &mut Desk) {
    let planned = desk.ledger().planned_ceiling(account);
    let raised = with_slack(need).min(desk.ledger().cap_for(account));
    if need > planned - planned / 8 && raised > planned {
        desk.propose_ceiling(account, raised);
    }
}

fn with_slack(permits: u32) -> u32 {
    if permits == 0 { 0 } else { permits.saturating_mul(2).saturating_add(6) }
}
