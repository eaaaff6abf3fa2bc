//! Clients and bulkheads.

use fleetcap_sdk::binding::{HostCall, settings, shut_down};
use pyo3::prelude::*;

use crate::{
    Settings, pairs,
    permit::Permit,
    value_error,
    waits::{Answer, Queue, Task},
};

#[pyclass(frozen, module = "fleetcap._native")]
pub struct Client(pub fleetcap_sdk::Client);

#[pyclass(frozen, module = "fleetcap._native")]
pub struct Bulkhead(fleetcap_sdk::Bulkhead);

#[pymethods]
impl Client {
    #[new]
    fn new(settings: Settings) -> PyResult<Self> {
        settings::client(pairs(&settings)).map(Self).map_err(value_error)
    }

    fn bulkhead(&self, limit: &str) -> Bulkhead {
        Bulkhead(self.0.bulkhead(limit))
    }

    fn is_started(&self) -> bool {
        self.0.is_started()
    }

    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    fn metrics(&self) -> String {
        self.0.metrics()
    }

    fn shutdown(&self, queue: &Queue, token: u64) -> Task {
        let client = self.0.clone();
        Task::new(queue, token, async move {
            shut_down(client).await;
            Answer::Done(true)
        })
    }
}

#[pymethods]
impl Bulkhead {
    fn with_settings(&self, settings: Settings) -> PyResult<Self> {
        settings::bulkhead(self.0.clone(), pairs(&settings)).map(Self).map_err(value_error)
    }

    fn take_idle(&self) -> Option<Permit> {
        HostCall::on_idle_permit(&self.0).map(Permit::new)
    }

    fn try_acquire(&self) -> Answer {
        HostCall::try_begin(&self.0).into()
    }

    fn acquire(&self, queue: &Queue, token: u64) -> Task {
        let begin = HostCall::begin(self.0.clone());
        Task::new(queue, token, async { begin.await.into() })
    }

    fn wait_for_lease(&self, queue: &Queue, token: u64) -> Task {
        let bulkhead = self.0.clone();
        Task::new(queue, token, async move {
            bulkhead.wait_for_lease().await.map_or_else(Answer::refused, |()| Answer::Done(true))
        })
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
