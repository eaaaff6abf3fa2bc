//! The one native class that users see.

use std::time::Duration;

use fleetcap_sdk::binding::{Ending, HostCall, Receipt, outcome_named, settings};
use pyo3::{exceptions::PyException, prelude::*};

use crate::value_error;

/// The right to have one call in flight. `release`, or the end of a `with` block, gives it back.
#[pyclass(module = "fleetcap")]
pub struct Permit {
    /// `None` once it has been released.
    pub call: Option<HostCall>,
    receipt: Option<Receipt>,
}

#[derive(FromPyObject)]
enum Wait {
    #[pyo3(annotation = "float")]
    Seconds(f64),
    #[pyo3(annotation = "timedelta")]
    Delta(Duration),
}

impl Permit {
    pub fn new(call: HostCall) -> Self {
        Self { call: Some(call), receipt: None }
    }

    fn end(&mut self, ending: Ending) {
        if let Some(call) = self.call.take() {
            call.set_ending(ending);
            self.receipt = call.take_receipt();
        }
    }
}

impl Drop for Permit {
    /// `if bulkhead.try_acquire():` would otherwise make its call with no permit, and nobody would know.
    fn drop(&mut self) {
        self.call.iter().for_each(HostCall::report_leak);
    }
}

#[pymethods]
impl Permit {
    /// Whether the call must end now, because its permit is about to go to another pod.
    fn is_lost(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.permit().is_lost())
    }

    /// Says what the call really cost. Only the first settlement counts. On a rate it may come after the release.
    fn settle(&self, actual: i64) -> PyResult<()> {
        if actual < 0 {
            return Err(value_error(format!(
                "a cost of {actual} is not allowed; use a whole number, from 0"
            )));
        }
        let actual = actual.try_into().unwrap_or(u32::MAX);
        self.call.iter().for_each(|call| call.permit().settle(actual));
        self.receipt.iter().for_each(|receipt| receipt.settle(actual));
        Ok(())
    }

    /// Says what the vendor made of the call, before the release. Only the first outcome counts.
    #[pyo3(signature = (outcome, retry_after = None))]
    fn record(&self, outcome: &str, retry_after: Option<Wait>) -> PyResult<()> {
        let wait = retry_after.map(|wait| match wait {
            Wait::Seconds(seconds) => settings::duration(seconds).unwrap_or_default(),
            Wait::Delta(wait) => wait,
        });
        let outcome = outcome_named(outcome, wait).map_err(value_error)?;
        self.call.iter().for_each(|call| call.permit().record(outcome));
        Ok(())
    }

    /// Gives the permit back. A second call does nothing.
    fn release(&mut self) {
        self.end(Ending::Completed);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &mut self,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) {
        self.end(match () {
            () if error.is_none() => Ending::Completed,
            () if error.is_instance_of::<PyException>() => Ending::Failed,
            () => Ending::Cancelled,
        });
    }

    fn _end(&mut self, ending: u32) -> PyResult<()> {
        Ending::numbered(ending).map(|ending| self.end(ending)).ok_or_else(|| value_error("no such ending"))
    }
}
