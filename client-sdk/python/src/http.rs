//! What the transports, the adapter and the middleware know of HTTP.

use fleetcap_sdk::{
    RunError,
    binding::{self, Reply},
};
use pyo3::prelude::*;

use crate::{Settings, pairs, permit::Permit, refusal::abort_named, value_error};

/// The status, the headers and the body.
pub type ReplyParts = (u16, Vec<(String, String)>, Vec<u8>);

#[pyclass(frozen, module = "fleetcap._native")]
pub struct ResponseReader(binding::ResponseReader);

#[pymethods]
impl ResponseReader {
    #[new]
    fn new(settings: Settings) -> PyResult<Self> {
        binding::ResponseReader::new(pairs(&settings)).map(Self).map_err(value_error)
    }

    fn read(&self, permit: &Permit, status: u16, headers: Vec<(Vec<u8>, Vec<u8>)>) {
        if let Some(call) = &permit.call {
            self.0.read(call, status, headers.iter().map(|(name, value)| (&name[..], &value[..])));
        }
    }
}

#[pyfunction]
pub fn abort_reply(reason: &str) -> PyResult<ReplyParts> {
    abort_named(reason).map(|abort| reply_to(abort.into()))
}

pub fn reply_to(error: RunError) -> ReplyParts {
    let Reply { status, headers, body } = Reply::to(error);
    (status, headers, body.into())
}
