//! What the leader last said about a slot, where callers can read it without a lock.

use std::sync::atomic::Ordering::Relaxed;

use fleetcap_proto::{Moment, v1::Cap};

use super::Refusal;
use crate::sync::{AtomicU8, AtomicU32, AtomicU64};

pub struct Hints {
    keep_idle: AtomicU32,
    quiet_until: AtomicU64,
    shortage: AtomicU8,
    cap_met: AtomicU8,
    room_at: AtomicU64,
}

impl Hints {
    pub(super) fn new() -> Self {
        Self {
            keep_idle: AtomicU32::new(u32::MAX),
            quiet_until: AtomicU64::new(0),
            shortage: AtomicU8::new(Refusal::Full as u8),
            cap_met: AtomicU8::new(Cap::Unspecified as u8),
            room_at: AtomicU64::new(0),
        }
    }

    /// A release that leaves more than this many idle notifies the protocol.
    pub fn set_keep_idle(&self, keep: u32) {
        self.keep_idle.store(keep, Relaxed);
    }

    /// Why the leader last had nothing to give.
    pub fn shortage(&self) -> Refusal {
        Refusal::ALL[usize::from(self.shortage.load(Relaxed))]
    }

    /// Returns what it was before.
    pub fn set_shortage(&self, shortage: Refusal) -> Refusal {
        Refusal::ALL[usize::from(self.shortage.swap(shortage as u8, Relaxed))]
    }

    /// Which cap the leader last said was met.
    pub fn cap_met(&self) -> Cap {
        Cap::try_from(i32::from(self.cap_met.load(Relaxed))).unwrap_or_default()
    }

    pub fn set_cap_met(&self, cap: Cap) {
        self.cap_met.store(cap as u8, Relaxed);
    }

    /// When a rate that the leader found used up should have room. It may be past.
    pub fn room_at(&self) -> Moment {
        Moment(self.room_at.load(Relaxed))
    }

    pub fn set_room_at(&self, at: Moment) {
        self.room_at.store(at.0, Relaxed);
    }

    pub fn end_quiet(&self) {
        self.set_quiet_until(Moment::ZERO);
    }

    pub(super) fn set_quiet_until(&self, until: Moment) {
        self.quiet_until.store(until.0, Relaxed);
    }

    #[inline]
    pub(super) fn keep_idle(&self) -> u32 {
        self.keep_idle.load(Relaxed)
    }

    pub fn is_quiet(&self, now: Moment) -> bool {
        now.0 < self.quiet_until.load(Relaxed)
    }

    /// Fails if waiting would be of no use. Only a queued caller waits on a full limit, and none on a wrong class.
    pub(super) fn check_worth_waiting(&self, now: Moment, queued: bool) -> Result<(), Refusal> {
        match self.shortage() {
            shortage if self.is_quiet(now) && (!queued || shortage != Refusal::Full) => Err(shortage),
            _ => Ok(()),
        }
    }
}
