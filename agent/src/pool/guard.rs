//! Whether a limit's lease lets calls in.

use std::{
    sync::{Arc, atomic::Ordering::*},
    time::Duration,
};

use fleetcap_proto::Moment;
use tokio::sync::{Notify, futures::OwnedNotified};

use super::{LossSignal, Refusal};
use crate::sync::{AtomicU8, AtomicU64};

pub struct LeaseGuard {
    admit_until: AtomicU64,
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

    pub fn status(&self) -> LeaseStatus {
        use LeaseStatus::*;
        [Starting, Leased, NoLease, UnknownLimit, ShuttingDown, Unauthorized]
            [usize::from(self.status.load(Acquire))]
    }

    /// Completes when the status changes, counting from this call and not from the first poll.
    pub fn status_changed(&self) -> OwnedNotified {
        self.status_changed.clone().notified_owned()
    }

    pub fn valid_until(&self) -> Moment {
        Moment(self.valid_until.load(Acquire))
    }

    pub fn set_valid_until(&self, deadline: Moment) {
        self.valid_until.store(deadline.0, Release);
    }

    pub(super) fn set_status(&self, status: LeaseStatus, admit_until: Moment) {
        // A caller never sees admission stopped without its reason, or a lease announced before it admits.
        self.admit_until.fetch_max(admit_until.0, AcqRel);
        let changed = self.status.swap(status as u8, AcqRel) != status as u8;
        self.admit_until.store(admit_until.0, Release);
        if changed {
            self.status_changed.notify_waiters();
        }
    }

    #[inline]
    pub(super) fn admits_at(&self, time: Moment) -> bool {
        time.0 < self.admit_until.load(Acquire)
    }
}
