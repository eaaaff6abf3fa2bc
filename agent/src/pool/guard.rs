//! Whether a limit's lease lets calls in.

use std::{
    sync::{Arc, atomic::Ordering::*},
    time::Duration,
};

use fleetcap_proto::{Moment, Window};
use tokio::sync::{Notify, futures::OwnedNotified};

use super::{LossSignal, Refusal};
use crate::sync::{AtomicU8, AtomicU64};

pub struct LeaseGuard {
    admit_until: AtomicU64,
    /// The same, but zero on a rate. So the hot path's one comparison also tells it that there is no more to do.
    plain_until: AtomicU64,
    /// In milliseconds: its length in the high half, and its margin below. Zero unless the limit is a rate.
    window: AtomicU64,
    pub loss: LossSignal,
    /// The lease's deadline, which `admit_until` does not always show. Zero if there is no lease.
    valid_until: AtomicU64,
    status: AtomicU8,
    status_changed: Arc<Notify>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseStatus {
    /// The first lease is on its way.
    Starting,
    Leased,
    NoLease,
    UnknownLimit,
    ShuttingDown,
    Unauthorized,
}

impl LeaseGuard {
    pub(super) fn new() -> Self {
        Self {
            admit_until: AtomicU64::new(0),
            plain_until: AtomicU64::new(0),
            window: AtomicU64::new(0),
            loss: LossSignal::new(),
            valid_until: AtomicU64::new(0),
            status: AtomicU8::new(LeaseStatus::Starting as u8),
            status_changed: Arc::default(),
        }
    }

    /// Fails unless calls may be admitted now.
    pub fn check(&self, now: Moment) -> Result<(), Refusal> {
        if self.admits_at(now) {
            return Ok(());
        }
        Err(match self.status() {
            LeaseStatus::UnknownLimit => Refusal::UnknownLimit,
            LeaseStatus::Unauthorized => Refusal::Unauthorized,
            LeaseStatus::ShuttingDown => Refusal::ShuttingDown,
            LeaseStatus::Starting | LeaseStatus::Leased | LeaseStatus::NoLease => Refusal::NoLease,
        })
    }

    /// When to warn a call that needs `notice` to stop. Never while the lease is valid, however long the notice.
    pub fn warn_at(&self, notice: Duration) -> Moment {
        match self.loss.lost_at() {
            Moment::NEVER => Moment::NEVER,
            lost_at => self.valid_until().max(lost_at - notice),
        }
    }

    #[inline]
    pub fn status(&self) -> LeaseStatus {
        use LeaseStatus::*;
        [Starting, Leased, NoLease, UnknownLimit, ShuttingDown, Unauthorized]
            [usize::from(self.status.load(Acquire))]
    }

    /// Completes when the status changes, counting from this call and not from the first poll.
    pub fn status_changed(&self) -> OwnedNotified {
        self.status_changed.clone().notified_owned()
    }

    /// Completes those although it has not changed.
    pub(super) fn wake(&self) {
        self.status_changed.notify_waiters();
    }

    pub fn valid_until(&self) -> Moment {
        Moment(self.valid_until.load(Acquire))
    }

    pub fn set_valid_until(&self, deadline: Moment) {
        self.valid_until.store(deadline.0, Release);
    }

    #[inline]
    pub fn is_rate(&self) -> bool {
        self.window.load(Acquire) != 0
    }

    /// That of the present lease, or the last.
    pub fn window(&self) -> Option<Window> {
        let word = self.window.load(Acquire);
        let [length, margin] = [word >> 32, u64::from(word as u32)].map(Duration::from_millis);
        (word != 0).then_some(Window { length, margin })
    }

    pub(super) fn set_window(&self, window: Option<Window>) {
        let word = window.map_or(0, |it| (it.length.as_millis() << 32 | it.margin.as_millis()) as u64);
        self.window.store(word, Release);
        self.set_plain_until(Moment(self.admit_until.load(Acquire)));
    }

    pub(super) fn set_status(&self, status: LeaseStatus, admit_until: Moment) {
        // A caller never sees admission stopped without its reason, or a lease announced before it admits.
        self.admit_until.fetch_max(admit_until.0, AcqRel);
        let changed = self.status.swap(status as u8, AcqRel) != status as u8;
        self.admit_until.store(admit_until.0, Release);
        self.set_plain_until(admit_until);
        if changed {
            self.status_changed.notify_waiters();
        }
    }

    #[inline]
    pub(super) fn admits_at(&self, time: Moment) -> bool {
        time.0 < self.admit_until.load(Acquire)
    }

    #[inline]
    pub(super) fn admits_plainly_at(&self, time: Moment) -> bool {
        time.0 < self.plain_until.load(Acquire)
    }

    fn set_plain_until(&self, admit_until: Moment) {
        self.plain_until.store(if self.is_rate() { 0 } else { admit_until.0 }, Release);
    }
}
