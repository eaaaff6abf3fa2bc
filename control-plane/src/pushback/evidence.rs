//! Tells a vendor that has too many calls from one that has only its usual trickle of errors.
//!
//! A *signal* is a call that timed out, or was pushed back with no wait. Each adds to a score, and each call that ends
//! well takes a little off: Page's cumulative sum test. [`DenseRun`] scores the signals as they come. [`ThinRise`] scores
//! the pods' reports, which are late but count both kinds of call alike.

/// Chance alone reaches these about once in a million calls.
const DENSE_ENOUGH: f64 = 12.0;
const THIN_ENOUGH: f64 = 10.0;
/// A dense run has this much more than the usual part of signals, and a thin rise so many times it.
const DENSE: f64 = 0.3;
const THIN: f64 = 3.0;
/// While nothing has changed, a dense run must stand out from this much, which may be a trickle not yet learnt.
const UNLEARNT_TRICKLE: f64 = 0.06;
/// Calls that begin together fail together. So a dense run must also exceed this many times the trickle's part of the
/// calls in flight.
const BURST: f64 = 2.0;
/// How often a trickle may be mistaken for a signal that was expected.
const MISTAKES_WHEN_EXPECTING: f64 = 0.15;

#[derive(Default)]
pub struct DenseRun {
    score: f64,
    pub signals: u32,
    /// Until so many more calls have ended well, one signal is enough.
    expecting_for: f64,
    /// Since the last signal.
    ok: f64,
}

/// A lasting rise above the trickle, too thin to be a dense run.
#[derive(Default)]
pub struct ThinRise {
    score: f64,
    signals: u32,
}

impl DenseRun {
    /// For calls that ended well just now, as far as can be told. `is_due` says that an expected signal could be in.
    pub fn note_ok(&mut self, calls: f64, is_due: bool) {
        self.expecting_for -= if is_due { calls } else { 0.0 };
        self.ok += calls;
    }

    /// Says whether there is one now. At least `ok_before` calls ended well since the last signal, though their
    /// reports may be still to come. `is_wary` says that the target is on the move.
    pub fn note_signal(&mut self, ok_before: u32, in_flight: u32, trickle: f64, is_wary: bool) -> bool {
        let usual = if is_wary { trickle } else { trickle.max(UNLEARNT_TRICKLE) };
        let (of_signal, of_ok) = weights(usual, usual + DENSE);
        let left = self.score + of_ok * std::mem::take(&mut self.ok).max(ok_before.into());
        self.signals = if left > 0.0 { self.signals + 1 } else { 1 };
        self.score = left.max(0.0) + of_signal;
        let in_burst = (BURST * trickle * f64::from(in_flight)).floor();
        self.score
            >= in_burst * of_signal + if self.expecting_for > 0.0 { of_signal / 2.0 } else { DENSE_ENOUGH }
    }

    /// The vendor has just had too many calls, or is being tried with more.
    pub fn expect_signal(&mut self, trickle: f64) {
        self.expecting_for = MISTAKES_WHEN_EXPECTING / trickle;
    }
}

impl ThinRise {
    /// For calls at the present target. If there is one now, it gives its signals.
    pub fn note_report(&mut self, ok: u32, signals: u32, trickle: f64) -> Option<u32> {
        let (of_signal, of_ok) = weights(trickle, trickle * THIN);
        self.signals = signals.saturating_add(if self.score > 0.0 { self.signals } else { 0 });
        self.score = (self.score + f64::from(signals) * of_signal + f64::from(ok) * of_ok).max(0.0);
        (self.score >= THIN_ENOUGH).then_some(self.signals)
    }
}

/// What a signal adds to a score, and what a good call does. Both arguments are the signals' part of all calls.
fn weights(usual: f64, suspected: f64) -> (f64, f64) {
    ((suspected / usual).ln(), ((1.0 - suspected) / (1.0 - usual)).ln())
}
