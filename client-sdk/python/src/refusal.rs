//! Why a call was not made, or not finished.

use fleetcap_sdk::{Abort, Cap};
use pyo3::prelude::*;

use crate::{
    http::{ReplyParts, reply_to},
    value_error,
};

#[pyclass(frozen, module = "fleetcap._native")]
pub struct Refusal(pub fleetcap_sdk::Refusal);

#[pymethods]
impl Refusal {
    /// The arguments of `fleetcap.Refused`.
    fn fields(&self) -> (String, &str, &str, Option<&str>, Option<f64>) {
        let (refusal, retry_after) = (&self.0, self.0.retry_after().map(|wait| wait.as_secs_f64()));
        let cap = refusal.cap().map(Cap::as_str);
        (refusal.to_string(), refusal.reason().as_str(), refusal.limit(), cap, retry_after)
    }

    fn reply(&self) -> ReplyParts {
        reply_to(self.0.clone().into())
    }
}

#[pyfunction]
pub fn abort_message(reason: &str) -> PyResult<String> {
    abort_named(reason).map(|abort| abort.to_string())
}

pub fn abort_named(reason: &str) -> PyResult<Abort> {
    let abort = [Abort::TimedOut, Abort::LeaseLost].into_iter().find(|abort| abort.as_str() == reason);
    abort.ok_or_else(|| value_error(format!("{reason:?} is not allowed; use timed_out or lease_lost")))
}
