//! Catches signals.

use std::{future::poll_fn, io, task::Poll};

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

/// They are caught from when this is made, so none is missed before it is first polled.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let catch = |signal: &Signal| Ok((*signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        signals.iter().map(catch).collect::<io::Result<_>>().map(Self)
    }

    /// Loses nothing if cancelled.
    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let caught = self
                .0
                .iter_mut()
                .find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

pub fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    let mut signals = Signals::catch(&[Signal::TERM, Signal::INT])?;
    Ok(async move { _ = signals.next().await })
}
