//! A call that the host makes and ends.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    lock::Mutex,
    pool,
};
use fleetcap_fork::Private;
use tracing::Span;

use crate::{Abort, Bulkhead, Permit, Refusal, call::Call, exit::has_exited};

/// It ends when it is dropped, as [`Cancelled`](Ending::Cancelled) unless it was told otherwise.
pub struct HostCall {
    /// `None` only while it is dropped.
    call: Option<Call>,
    ending: AtomicU8,
    is_answered: AtomicBool,
}

/// Settles a call on its rates after it has ended. A host often learns the real cost only from the whole response.
pub struct Receipt(Private<Mutex<Option<pool::Receipt>>>);

/// How a call ended. After all but the first, the vendor may not have noticed yet, so the permit lingers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Completed,
    Failed,
    /// Its caller gave up, or forgot it.
    Cancelled,
    /// The vendor used up its usual time.
    TimedOut,
    /// The caller's deadline passed, which says nothing of the vendor.
    PastDeadline,
    LeaseLost,
}

impl Ending {
    /// The C ABI numbers them in this order.
    const ALL: [Self; 6] =
        [Self::Completed, Self::Failed, Self::Cancelled, Self::TimedOut, Self::PastDeadline, Self::LeaseLost];

    #[inline]
    pub fn numbered(number: u32) -> Option<Self> {
        Self::ALL.get(number as usize).copied()
    }
}

impl HostCall {
    /// The hot path. A miss is no refusal: [`begin`](Self::begin) may still succeed at once.
    #[inline]
    pub fn on_idle_permit(bulkhead: &Bulkhead) -> Option<Self> {
        bulkhead.take_idle().map(Self::new)
    }

    #[inline]
    pub fn try_begin(bulkhead: &Bulkhead) -> Result<Self, Refusal> {
        bulkhead.try_acquire().map(Self::new)
    }

    pub async fn begin(bulkhead: Bulkhead) -> Result<Self, Refusal> {
        bulkhead.acquire().await.map(Self::new)
    }

    #[inline]
    fn new(permit: Permit) -> Self {
        Self {
            call: Some(Call::new(permit, Span::none(), None)),
            ending: AtomicU8::new(Ending::Cancelled as u8),
            is_answered: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn permit(&self) -> &Permit {
        self.call.as_ref().expect("it has not been dropped").permit()
    }

    /// Completes when the permit is lost, and does not hold it.
    pub fn lost(&self) -> impl Future<Output = ()> + Send + use<> {
        let watch = self.permit().watch_loss();
        async move { watch.lost().await }
    }

    #[inline]
    pub fn set_ending(&self, ending: Ending) {
        self.ending.store(ending as u8, Relaxed);
    }

    /// For a call that is about to end. `None` if there is nothing left to settle.
    #[inline]
    pub fn take_receipt(&self) -> Option<Receipt> {
        self.permit().take_receipt().map(|receipt| Receipt(Private::new(Mutex::new(Some(receipt)))))
    }

    /// For one that the host has collected unreleased.
    pub fn report_leak(&self) {
        let state = self.permit().state();
        if state.process.is_current() && !has_exited() {
            tracing::warn!(
                limit = &*state.limit,
                "a permit was collected unreleased; keep it until its call ends"
            );
        }
    }

    /// A caller that leaves from now on has not given up on the vendor.
    pub(super) fn note_answer(&self) {
        self.is_answered.store(true, Relaxed);
    }
}

impl Receipt {
    /// Only the first call has an effect.
    pub fn settle(&self, actual: u32) {
        if let Some(receipt) = self.0.get().and_then(|receipt| receipt.lock().take()) {
            receipt.settle(SystemClock.now(), actual);
        }
    }
}

impl Drop for HostCall {
    #[inline]
    fn drop(&mut self) {
        let Some(mut call) = self.call.take() else { return };
        if has_exited() {
            return std::mem::forget(call);
        }
        call.is_answered = *self.is_answered.get_mut();
        match Ending::ALL[usize::from(*self.ending.get_mut())] {
            Ending::Completed => drop(call.complete()),
            Ending::Failed => call.complete_with_linger(),
            Ending::Cancelled => {}
            Ending::TimedOut => _ = call.note_abort_as(Abort::TimedOut, true),
            Ending::PastDeadline => _ = call.note_abort_as(Abort::TimedOut, false),
            Ending::LeaseLost => _ = call.note_abort_as(Abort::LeaseLost, false),
        }
    }
}
