//! Takes the signals that are passed on to the job.
//!
//! They are blocked and waited for, never caught. A handler would undo an "ignore" that the command should inherit,
//! as it does under `nohup`.

use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, Signal::*, raise};
use tokio::{sync::mpsc, time::sleep};

use super::processes::signal_mask;

const PASSED_ON: [Signal; 7] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM];
/// `timeout` signals its child and then its group. Whatever comes within this time counts once.
const SETTLE_TIME: Duration = Duration::from_millis(20);

pub struct Arrivals(mpsc::Receiver<Signal>);

/// A set of signals as a number, to hand to another process.
#[derive(Clone, Copy)]
pub struct Mask(pub u64);

pub fn passed_on() -> SigSet {
    PASSED_ON.into_iter().collect()
}

impl Arrivals {
    /// Call it before any thread is started. Also gives the signals that were blocked until now.
    pub fn start() -> anyhow::Result<(Self, Mask)> {
        let before = Mask::of(SigSet::thread_get_mask()?);
        // SIGTTOU would stop the holder, which is in the background, for writing to the terminal.
        (passed_on() | SIGTTOU).thread_block()?;
        SigSet::from(SIGCHLD).thread_unblock()?;
        let (sender, arrivals) = mpsc::channel(PASSED_ON.len());
        std::thread::Builder::new().spawn(move || {
            while passed_on().wait().is_ok_and(|signal| sender.blocking_send(signal).is_ok()) {}
        })?;
        Ok((Self(arrivals), before))
    }

    /// Loses nothing if cancelled.
    pub async fn next(&mut self) -> Option<Signal> {
        self.0.recv().await
    }

    /// `first`, and whatever else comes right after it.
    pub async fn settle(&mut self, first: Signal) -> SigSet {
        sleep(SETTLE_TIME).await;
        std::iter::from_fn(|| self.0.try_recv().ok()).chain([first]).collect()
    }
}

impl Mask {
    pub fn of(signals: SigSet) -> Self {
        Self(signals.iter().fold(0, |bits, signal| bits | bit(signal)))
    }

    pub fn signals(self) -> SigSet {
        Signal::iterator().filter(|signal| self.0 & bit(*signal) != 0).collect()
    }
}

/// Whether it was ignored when this process started.
pub fn is_ignored(signal: Signal) -> bool {
    signal_mask("SigIgn") & bit(signal) != 0
}

/// Whether it was sent to this process, which never takes it.
pub fn is_pending(signal: Signal) -> bool {
    signal_mask("ShdPnd") & bit(signal) != 0
}

pub fn asks_to_stop(signal: Signal) -> bool {
    matches!(signal, SIGTERM | SIGINT | SIGHUP | SIGQUIT) && !is_ignored(signal)
}

/// Returns only if this process cannot die of it.
pub fn die_of(signal: Signal) {
    let _ = SigSet::from(signal).thread_unblock().and_then(|()| raise(signal));
}

fn bit(signal: Signal) -> u64 {
    1 << (signal as u32 - 1)
}
