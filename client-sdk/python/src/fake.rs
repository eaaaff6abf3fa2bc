//! A limit that a user's test controls.

use fleetcap_sdk::{binding::reason_named, testing};
use pyo3::prelude::*;

use crate::{client::Client, value_error};

#[pyclass(frozen, module = "fleetcap._native")]
pub struct FakeLimit(testing::FakeLimit);

#[pymethods]
impl FakeLimit {
    #[new]
    fn new(name: &str, max_concurrent: u32) -> PyResult<Self> {
        testing::FakeLimit::checked(name, max_concurrent).map(Self).map_err(value_error)
    }

    fn client(&self) -> Client {
        Client(self.0.client())
    }

    fn in_flight(&self) -> u32 {
        self.0.in_flight()
    }

    fn set_max_concurrent(&self, max_concurrent: u32) {
        self.0.set_max_concurrent(max_concurrent);
    }

    fn refuse_with(&self, reason: &str) -> PyResult<()> {
        reason_named(reason).map(|reason| self.0.refuse_with(reason)).map_err(value_error)
    }

    fn lose_lease(&self) {
        self.0.lose_lease();
    }

    fn recover(&self) {
        self.0.recover();
    }
}
