//! Tells running calls that their permits are about to go to another pod.

use std::{
    collections::BTreeSet,
    sync::{OnceLock, atomic::Ordering::*},
};

use fleetcap_proto::Moment;
use tokio::sync::{Notify, futures::Notified};

use crate::{
    clock::Clock,
    sync::{AtomicU64, Mutex},
};

static ON_ANY: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

pub struct LossSignal {
    generation: AtomicU64,
    lost_at: AtomicU64,
    raised: Notify,
    spared: Mutex<Spared>,
}

/// Rises each time that running calls are told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u64);

/// What tells a call from the others of its pool.
#[derive(Clone, Copy, Debug)]
pub struct CallId {
    pub(super) generation: Generation,
    /// `None` for a call that has no permit, and is never spared.
    pub(super) number: Option<u32>,
    pub(super) is_spent: bool,
}

/// The calls that run on after the last loss. No list of calls is kept, so they are the first to ask.
#[derive(Default)]
struct Spared {
    most: usize,
    /// By pool and number.
    now: BTreeSet<(usize, u32)>,
    /// Those that ran on after the loss before.
    before: BTreeSet<(usize, u32)>,
}

impl LossSignal {
    pub(super) fn new() -> Self {
        Self {
            generation: AtomicU64::new(0),
            lost_at: AtomicU64::new(Moment::NEVER.0),
            raised: Notify::new(),
            spared: Mutex::new(Spared::default()),
        }
    }

    /// For a host that would rather check all its calls after any loss in the process than watch each. Only the first counts.
    pub fn on_any(tell: impl Fn() + Send + Sync + 'static) {
        ON_ANY.get_or_init(|| Box::new(tell));
    }

    /// `pool` is any number that tells the call's pool from the others.
    pub fn is_lost(&self, pool: usize, call: CallId, clock: &impl Clock) -> bool {
        self.has_lost(call.generation, clock) && !self.spares(pool, call)
    }

    /// Completes at the next [`Self::lose_calls`], counting from this call and not from the first poll.
    pub fn raised(&self) -> Notified<'_> {
        self.raised.notified()
    }

    /// Tells every running call. A later renewal does not undo that.
    pub fn lose_calls(&self) {
        self.lose_all_but(0);
    }

    /// From then on calls see for themselves that they are lost, even if no timer has run.
    pub fn set_lost_at(&self, lost_at: Moment) {
        self.lost_at.store(lost_at.0, Release);
    }

    pub(super) fn lose_all_but(&self, calls: u32) {
        let mut spared = self.spared.lock();
        let before = std::mem::take(&mut spared.now);
        *spared = Spared { most: calls as usize, now: BTreeSet::new(), before };
        self.generation.fetch_add(1, AcqRel);
        drop(spared);
        self.raised.notify_waiters();
        ON_ANY.get().inspect(|tell| tell());
    }

    /// Says whether the time of the loss had come, and if so clears it.
    pub(super) fn take_if_due(&self, now: Moment) -> bool {
        self.lost_at.fetch_update(AcqRel, Acquire, |at| (now.0 >= at).then_some(Moment::NEVER.0)).is_ok()
    }

    /// Whether the lease has been lost since that generation.
    pub(super) fn has_lost(&self, generation: Generation, clock: &impl Clock) -> bool {
        let lost_at = self.lost_at();
        let overdue = clock.now_at_most() >= lost_at && clock.now() >= lost_at;
        overdue || generation != self.generation()
    }

    pub(super) fn lost_at(&self) -> Moment {
        Moment(self.lost_at.load(Acquire))
    }

    #[inline]
    pub(super) fn generation(&self) -> Generation {
        Generation(self.generation.load(Acquire))
    }

    #[cold]
    fn spares(&self, pool: usize, call: CallId) -> bool {
        let Some(number) = call.number else { return false };
        let (mut spared, id) = (self.spared.lock(), (pool, number));
        let was_running =
            call.generation.0.wrapping_add(1) == self.generation().0 || spared.before.contains(&id);
        if was_running && spared.now.len() < spared.most {
            spared.now.insert(id);
        }
        spared.now.contains(&id)
    }
}
