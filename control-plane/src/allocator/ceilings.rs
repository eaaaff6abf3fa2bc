//! Keeps each ceiling a little above recent use.
//!
//! A borrow within the ceiling touches no disk. But if the pod and the leader die together, the whole ceiling is lost
//! until the lease expires.

use fleetcap_proto::{Moment, SlotRef};

use super::{
    LedgerAccess,
    tuning::{CEILING_WINDOW, LONG_CEILING_WINDOWS},
};

/// The most that a slot has recently held or asked for.
#[derive(Clone, Copy, Debug)]
pub struct Peak {
    this_window: u32,
    last_window: u32,
    window_ends: Moment,
    /// A new leader has no history, so it lowers nothing during its first window.
    warm: bool,
    /// How many windows in a row have had no use.
    idle_windows: u32,
    /// How many windows in a row have ended with the ceiling too high.
    high_windows: u32,
}

impl Peak {
    pub fn new(now: Moment, held: u32) -> Self {
        Self {
            this_window: held,
            last_window: 0,
            window_ends: now + CEILING_WINDOW,
            warm: false,
            idle_windows: 0,
            high_windows: 0,
        }
    }

    pub fn note(&mut self, permits: u32) {
        self.this_window = self.this_window.max(permits);
    }

    pub fn window_ends(&self) -> Moment {
        self.window_ends
    }

    /// Starts a new window, and lowers a ceiling that has been far too high for two of them, or too high for long.
    pub fn roll(&mut self, now: Moment, slot: SlotRef, has_called: bool, access: &mut LedgerAccess) {
        let idle_windows = if self.this_window > 0 { 0 } else { self.idle_windows.saturating_add(1) };
        let is_expected_back = has_called && idle_windows < LONG_CEILING_WINDOWS;
        let wanted = with_slack(self.this_window.max(self.last_window)).max(is_expected_back.into());
        // The margins keep a steady load, whose peaks vary between windows, from moving its ceiling down and up.
        let planned = access.ledger().planned_ceiling(slot);
        let high_windows = if planned > with_slack(wanted) { self.high_windows.saturating_add(1) } else { 0 };
        if self.warm && (planned > wanted.saturating_mul(2) || high_windows >= LONG_CEILING_WINDOWS) {
            access.propose_ceiling(slot, wanted);
        }
        let this_window = access.ledger().count(slot);
        *self = Self {
            this_window,
            last_window: self.this_window,
            window_ends: now + CEILING_WINDOW,
            warm: true,
            idle_windows,
            high_windows,
        };
    }
}

/// Starts raising a ceiling a little before `need` outgrows it.
pub fn make_room(slot: SlotRef, need: u32, access: &mut LedgerAccess) {
    let planned = access.ledger().planned_ceiling(slot);
    let raised = with_slack(need).min(access.ledger().cap_for(slot));
    if need > planned - planned / 8 && raised > planned {
        access.propose_ceiling(slot, raised);
    }
}

/// Whether a slot must wait for a higher ceiling before it can have so many more permits.
pub fn is_in_the_way(slot: SlotRef, permits: u32, access: &LedgerAccess) -> bool {
    let ledger = access.ledger();
    ledger.room(slot) < permits && ledger.planned_ceiling(slot) >= ledger.count(slot).saturating_add(permits)
}

/// Peaks vary by about their square root: 1 needs 1, 4 needs 6, and 100 needs 125.
fn with_slack(permits: u32) -> u32 {
    let variation = (2.0 * f64::from(permits).sqrt() - 2.0).ceil() as u32;
    permits.saturating_add(variation.max(permits / 4))
}
