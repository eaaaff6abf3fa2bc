//! The module `fleetcap._native`, whose types are in `fleetcap/_native.pyi`.
//!
//! Nothing here waits, calls Python or gives up the GIL, except `exit`. An interpreter that is exiting ends any other
//! thread that asks for the GIL, and would abort if that thread had Rust on its stack.

mod client;
mod fake;
mod http;
mod permit;
mod refusal;
mod waits;

use pyo3::{exceptions::PyValueError, prelude::*};

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        client::{Bulkhead, Client},
        exit,
        fake::FakeLimit,
        http::{ResponseReader, abort_reply},
        permit::Permit,
        refusal::{Refusal, abort_message},
        waits::{Queue, Task},
    };
}

/// Other threads run meanwhile, so that their calls can end.
#[pyfunction]
fn exit(python: Python<'_>) {
    python.detach(fleetcap_sdk::binding::exit);
}

fn value_error(problem: impl ToString) -> PyErr {
    PyValueError::new_err(problem.to_string())
}

type Settings = Vec<(String, String)>;

fn pairs(settings: &Settings) -> impl Iterator<Item = (&str, &str)> {
    settings.iter().map(|(name, value)| (name.as_str(), value.as_str()))
}
