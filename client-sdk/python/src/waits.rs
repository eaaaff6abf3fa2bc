//! Waits that Python polls, and the queues that say when to.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use fleetcap_fork::PerProcess;
use fleetcap_sdk::binding::{self, HostCall, logs};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::{permit::Permit, refusal::Refusal};

#[pyclass(frozen, module = "fleetcap._native")]
pub struct Queue {
    tokens: Arc<binding::Queue>,
    has_reader: PerProcess<AtomicBool>,
}

#[pyclass(module = "fleetcap._native")]
pub struct Task(Option<binding::Task<Answer>>);

#[derive(IntoPyObject)]
pub enum Answer {
    Admitted(Permit),
    Refused(Refusal),
    Done(bool),
}

#[pymethods]
impl Queue {
    #[new]
    fn new() -> Self {
        Self { tokens: Arc::default(), has_reader: PerProcess::new(AtomicBool::new(false)) }
    }

    /// Gives its file to the first caller in each process, who must read the queue from then on.
    fn claim(&self) -> PyResult<Option<i32>> {
        if self.has_reader().load(Relaxed) {
            return Ok(None);
        }
        let file = self.tokens.file()?;
        self.has_reader().store(true, Relaxed);
        Ok(Some(file))
    }

    fn unclaim(&self) {
        self.has_reader().store(false, Relaxed);
    }

    fn push(&self, token: u64) {
        self.tokens.push(token);
    }

    fn take(&self) -> Vec<u64> {
        self.tokens.take(usize::MAX, Duration::ZERO)
    }

    fn announce_losses(&self, token: u64) {
        self.tokens.clone().announce_losses(token);
    }

    fn announce_logs(&self, token: u64) {
        logs::start(self.tokens.clone(), token);
    }

    #[staticmethod]
    fn next_log() -> Option<(&'static str, String)> {
        logs::next().map(|line| (line.level, line.text))
    }
}

impl Queue {
    fn has_reader(&self) -> &AtomicBool {
        self.has_reader.get(|_| AtomicBool::new(false))
    }
}

impl Task {
    pub fn new(queue: &Queue, token: u64, future: impl Future<Output = Answer> + Send + 'static) -> Self {
        Self(Some(binding::Task::new(&queue.tokens, token, future)))
    }
}

#[pymethods]
impl Task {
    /// `None` while it is pending.
    fn poll(&self) -> PyResult<Option<Answer>> {
        match self.0.as_ref().map(binding::Task::poll) {
            Some(Ok(Poll::Pending)) => Ok(None),
            Some(Ok(Poll::Ready(Some(answer)))) => Ok(Some(answer)),
            Some(Err(inherited)) => Err(PyRuntimeError::new_err(inherited.to_string())),
            None | Some(Ok(Poll::Ready(None))) => Err(PyRuntimeError::new_err("the wait is over")),
        }
    }

    /// A traceback can keep the object alive for long after.
    fn cancel(&mut self) {
        self.0 = None;
    }
}

impl Answer {
    pub fn refused(refusal: fleetcap_sdk::Refusal) -> Self {
        Self::Refused(Refusal(refusal))
    }
}

impl From<Result<HostCall, fleetcap_sdk::Refusal>> for Answer {
    fn from(result: Result<HostCall, fleetcap_sdk::Refusal>) -> Self {
        result.map_or_else(Self::refused, |call| Self::Admitted(Permit::new(call)))
    }
}
