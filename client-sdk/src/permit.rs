//! The right to have one call in flight.

use std::{
    fmt,
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use fleetcap_agent::{
    admission::{self, Tickets},
    clock::{Clock, SystemClock},
    pool::{Basis, Held, Mishap, Receipt, Start},
};

use crate::{
    Outcome,
    handle::{HandleState, pass_on},
    sending::SendNotice,
};

/// The right to have one call in flight. Dropping it gives it back.
///
/// Keep it until the call is over, and end the call when [`lost`](Self::lost) completes: the cap rests on both.
/// [`Bulkhead::run`](crate::Bulkhead::run) does that for you.
///
/// A rate's permit is spent as soon as you have it, so make the call at once. It is never lost, and comes back a window
/// later, whenever it is dropped.
///
/// One `Permit` stands for all of a call's cost, on its limit and on each of that limit's links.
#[must_use = "the permit is given back when it is dropped"]
pub struct Permit {
    /// Taken when it is dropped. Code to drop it otherwise would be too large to inline.
    held: ManuallyDrop<Option<(Arc<HandleState>, Tickets)>>,
    /// Those recorded so far. A whole word, like the fields of the tickets.
    outcomes: AtomicUsize,
}

/// Tells when a permit is lost, without holding it. It is empty for one that was inherited.
pub(crate) struct LossWatch(Option<(Arc<HandleState>, admission::LossWatch)>);

impl Permit {
    #[inline]
    pub(crate) fn new(state: Arc<HandleState>, tickets: Tickets) -> Self {
        Self { held: ManuallyDrop::new(Some((state, tickets))), outcomes: AtomicUsize::new(0) }
    }

    pub(crate) fn state(&self) -> &Arc<HandleState> {
        &self.held().0
    }

    fn held(&self) -> &(Arc<HandleState>, Tickets) {
        self.held.as_ref().expect("it has not been dropped")
    }

    /// `None` in a forked child, where the permit is still the parent's.
    fn own(&self) -> Option<&(Arc<HandleState>, Tickets)> {
        Some(self.held()).filter(|(state, _)| state.process.is_current())
    }

    pub(crate) fn watch_loss(&self) -> LossWatch {
        LossWatch(self.own().map(|(state, tickets)| (state.clone(), tickets.watch_loss())))
    }

    /// `None` unless it has spent a rate's permits.
    pub(crate) fn send_notice(&self) -> Option<SendNotice> {
        let (state, tickets) = self.own()?;
        tickets.spent(&state.source).map(SendNotice)
    }

    /// Says how the call ended. Call it as soon as you know, before the permit is dropped. Only the first outcome
    /// counts, and a call that has none counts as [`Ok`](Outcome::Ok).
    ///
    /// ```
    /// # use fleetcap_sdk::{Outcome, Permit};
    /// # fn example(permit: Permit, answer: &str) {
    /// if answer.contains("CONCURRENCY_LIMIT_EXCEEDED") {
    ///     permit.record(Outcome::PushedBack(None));
    /// }
    /// # }
    /// ```
    pub fn record(&self, outcome: Outcome) {
        self.record_mishap(outcome.mishap());
    }

    /// Says what the call really cost, if [its cost](crate::Bulkhead::with_cost) was an estimate. Only the first
    /// settlement counts, and only on limits that have `counts: cost`.
    ///
    /// A lower cost frees the difference for other calls. On a rate, do that only if the vendor refunds it too. A higher
    /// cost is taken from a rate ahead of this pod's later calls, as far as it has room within a window.
    pub fn settle(&self, actual: u32) {
        self.own().inspect(|(_, tickets)| tickets.settle(SystemClock.now(), actual));
    }

    #[inline]
    pub(crate) fn take_receipt(&self) -> Option<Receipt> {
        self.own()?.1.take_receipt()
    }

    pub(crate) fn record_mishap(&self, mishap: Option<Mishap>) {
        let Some((state, tickets)) = self.own() else { return };
        if let (0, Some(mishap)) = (self.outcomes.fetch_add(1, Relaxed), mishap) {
            state.metrics.count(mishap);
            tickets.record(&state.source, SystemClock.now(), mishap);
        }
    }

    /// Whether the call must end now, because its permit is about to go to another pod.
    pub fn is_lost(&self) -> bool {
        self.own().is_none_or(|(state, tickets)| tickets.is_lost(&state.source, &SystemClock))
    }

    /// Completes when the permit [is lost](Self::is_lost). Cancelling it has no effect.
    pub async fn lost(&self) {
        self.watch_loss().lost().await;
    }

    /// Completes when a caller in another pod needs a permit and none is free. Wait for it while the permit is put to
    /// no use, as by an idle connection in a pool, and then drop the permit. Nothing happens if you keep it.
    ///
    /// The leader hears of the offer within a second. It is withdrawn when this completes or is cancelled.
    ///
    /// ```
    /// # async fn example(permit: fleetcap_sdk::Permit, checked_out: impl Future) {
    /// tokio::select! {
    ///     _ = checked_out => { /* use the connection */ }
    ///     () = permit.wanted() => { /* close the connection, and then drop the permit */ }
    /// }
    /// # }
    /// ```
    pub async fn wanted(&self) {
        if let Some((state, _)) = self.own() {
            state.source.until_wanted().await;
        }
    }

    /// How long until a call that needs `notice` to stop should be warned, unless the lease is renewed first.
    /// Internal to fleetcap.
    #[doc(hidden)]
    pub fn time_to_warning(&self, notice: Duration) -> Duration {
        let (state, tickets) = self.held();
        tickets.warn_at(&state.source, notice).since(SystemClock.now())
    }
}

impl LossWatch {
    pub async fn lost(&self) {
        if let Some((state, watch)) = &self.0 {
            watch.until_lost(&state.source, &SystemClock).await;
        }
    }
}

impl Drop for Permit {
    /// Small enough to be inlined, so that a permit can stay in registers.
    #[inline]
    fn drop(&mut self) {
        if let Some((state, tickets)) = self.held.take() {
            let (basis, start, local) = tickets.into_parts();
            release(state, basis, start, local);
        }
    }
}

#[inline(never)]
fn release(state: Arc<HandleState>, basis: Basis, start: Start, local: Option<Held>) {
    if !state.process.is_current() {
        return std::mem::forget((state, basis));
    }
    if let Some(length) = state.source.release_parts(basis, start, local, &SystemClock) {
        note_length(&state, length);
    }
    pass_on(state);
}

#[cold]
fn note_length(state: &HandleState, length: Duration) {
    state.metrics.hold.observe(length.as_secs_f64());
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("limit", &self.state().limit).finish_non_exhaustive()
    }
}
