//! Tells a host which of its tasks to poll again.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixStream,
    },
    sync::{Arc, Condvar},
    time::Duration,
};

use fleetcap_agent::{lock::Mutex, pool::LossSignal};
use fleetcap_fork::PerProcess;

/// A line of the host's tokens, with at most one for each poll of a task or other event. In a forked child it starts empty.
pub struct Queue(PerProcess<Arc<Tokens>>);

#[derive(Default)]
pub(super) struct Tokens {
    state: Mutex<State>,
    arrived: Condvar,
}

#[derive(Default)]
struct State {
    tokens: VecDeque<u64>,
    pipe: Option<Pipe>,
}

/// It holds one byte while there are tokens, so neither end ever blocks.
struct Pipe {
    reader: UnixStream,
    writer: UnixStream,
}

impl Default for Queue {
    fn default() -> Self {
        Self(PerProcess::new(Arc::default()))
    }
}

impl Queue {
    pub fn push(&self, token: u64) {
        self.tokens().push(token);
    }

    /// From now on `token` comes whenever any of the process's permits may have been lost. Only one queue can ask for that.
    pub fn announce_losses(self: Arc<Self>, token: u64) {
        LossSignal::on_any(move || self.push(token));
    }

    /// Waits up to `wait` for the first.
    pub fn take(&self, most: usize, wait: Duration) -> Vec<u64> {
        let Tokens { state, arrived } = &**self.tokens();
        let waited = arrived.wait_timeout_while(state.lock(), wait, |state| state.tokens.is_empty());
        let State { tokens, pipe } = &mut *waited.unwrap_or_else(|poisoned| poisoned.into_inner()).0;
        let taken: Vec<_> = tokens.drain(..most.min(tokens.len())).collect();
        if let Some(pipe) = pipe.as_mut().filter(|_| tokens.is_empty() && !taken.is_empty()) {
            let _ = pipe.reader.read(&mut [0]);
        }
        taken
    }

    /// A file that is readable while there are tokens. The queue owns it, and a forked child gets another.
    pub fn file(&self) -> io::Result<RawFd> {
        let State { tokens, pipe } = &mut *self.tokens().state.lock();
        if let Some(pipe) = pipe {
            return Ok(pipe.reader.as_raw_fd());
        }
        let (reader, mut writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        if !tokens.is_empty() {
            writer.write_all(&[0])?;
        }
        Ok(pipe.insert(Pipe { reader, writer }).reader.as_raw_fd())
    }

    pub(super) fn tokens(&self) -> &Arc<Tokens> {
        self.0.get(|_| Arc::default())
    }
}

impl Tokens {
    pub fn push(&self, token: u64) {
        let State { tokens, pipe } = &mut *self.state.lock();
        if let Some(pipe) = pipe.as_mut().filter(|_| tokens.is_empty()) {
            // It fails only if the host has closed the file, and so is not waiting on it.
            let _ = pipe.writer.write(&[0]);
        }
        tokens.push_back(token);
        self.arrived.notify_one();
    }
}
