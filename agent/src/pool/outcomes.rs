//! How calls end, and what a pod does at once about those that the vendor turned away.

use std::{sync::atomic::Ordering::*, time::Duration};

use fleetcap_proto::{Moment, bounds::MAX_SIGNALS};

use super::Pool;
use crate::sync::{AtomicBool, Mutex};

/// A call that did not end well. All others count as ok, at no cost to the hot path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    /// With the wait that the vendor asked for, or zero.
    PushedBack(Duration),
    Failed,
    TimedOut {
        /// It had its whole timeout. One that its caller cut short says little about the vendor.
        is_signal: bool,
        /// Its permit goes back although the vendor may still be working on it.
        is_abandoned: bool,
    },
}

/// The calls that may have been too many for the vendor, until the leader is told. Only `adapt` wants them.
pub struct Signals {
    wanted: AtomicBool,
    any: AtomicBool,
    untold: Mutex<Vec<Signal>>,
}

pub struct Signal {
    pub began: Moment,
    pub ok_before: u32,
}

impl Signals {
    pub(super) fn new() -> Self {
        Self { wanted: AtomicBool::new(false), any: AtomicBool::new(false), untold: Mutex::new(Vec::new()) }
    }

    pub fn set_wanted(&self, wanted: bool) {
        self.wanted.store(wanted, Relaxed);
    }

    pub fn any(&self) -> bool {
        self.any.load(Acquire)
    }

    pub fn take(&self) -> Vec<Signal> {
        if self.any.swap(false, AcqRel) { std::mem::take(&mut self.untold.lock()) } else { Vec::new() }
    }

    fn push(&self, signal: Signal) {
        let mut untold = self.untold.lock();
        if untold.len() < MAX_SIGNALS {
            untold.push(signal);
        }
        self.any.store(true, Release);
    }
}

impl Pool {
    /// Call it before the permit is released, or the next caller in line would take it straight to the vendor.
    pub fn record(&self, now: Moment, began: Moment, mishap: Mishap) {
        let ok = self.stats.ended_ok(self.admitted(), self.running());
        self.stats.note_mishap(mishap);
        match mishap {
            Mishap::PushedBack(Duration::ZERO) | Mishap::TimedOut { is_signal: true, .. } => {
                if self.group.signals.wanted.load(Relaxed) {
                    self.group.signals.push(Signal { began, ok_before: self.stats.note_signal(ok) });
                    // The leader decides whether this permit is used again.
                    self.semaphore.withdraw(1);
                    self.notify();
                }
            }
            Mishap::PushedBack(wait) => {
                if self.group.pauses.obey(now, &self.name.key, wait) {
                    self.stop_for_pause();
                }
            }
            Mishap::Failed | Mishap::TimedOut { .. } => {}
        }
    }

    /// When its calls may begin again, if the vendor has asked them to wait.
    #[inline]
    pub fn paused_until(&self, now: Moment) -> Option<Moment> {
        let pauses = &self.group.pauses;
        pauses.may_apply(&self.pause_check).then(|| pauses.until(now, &self.name.key, &self.pause_check))?
    }

    /// For the protocol, which has dropped the pauses that are over.
    pub fn is_paused(&self) -> bool {
        self.paused_until(Moment::ZERO).is_some()
    }

    /// Its queued callers keep their places, and its permits go back to the leader.
    pub(super) fn stop_for_pause(&self) {
        self.semaphore.allow(0);
        self.notify();
    }
}
