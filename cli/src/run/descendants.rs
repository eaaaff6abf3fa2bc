//! Follows every process that this one starts, whatever group or session it moves to.

use std::{fmt, io, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rustix::process::{WaitOptions, wait};
use tokio::time::{Instant, timeout};

use super::processes::{Process, Processes};
use crate::signals::Signals;

/// Between rounds of SIGKILL. A process may have started another since the list was read.
const KILL_INTERVAL: Duration = Duration::from_millis(10);
/// After this, the user is told what will not die, and the rounds slow down.
const STUCK_AFTER: Duration = Duration::from_secs(2);
const MAX_NAMED: usize = 5;

pub struct Descendants {
    child_changed: Signals,
    /// Children that this process had before it became fleetcap, which are not the job's.
    spared: Vec<Pid>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Exited(u8),
    Signalled(i32),
}

/// Some of the descendants, as they were when the list was read.
pub struct Named(Vec<Process>);

enum Reaped {
    Child(Pid, Ending),
    NoneYet,
    NoChildren,
}

impl Descendants {
    /// From now on, a descendant whose parent ends becomes this process's child. Only Linux can do that.
    pub fn adopt() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut descendants =
            Self { child_changed: Signals::catch(&[rustix::process::Signal::CHILD])?, spared: Vec::new() };
        if descendants.remain() {
            descendants.spared = descendants.list().iter().map(|process| process.id).collect();
        }
        Ok(descendants)
    }

    /// Reaps the other children meanwhile. Loses nothing if cancelled.
    pub async fn wait_for(&mut self, child: Pid) -> Ending {
        loop {
            match reap() {
                Reaped::Child(id, ending) if id == child => return ending,
                Reaped::Child(..) => {}
                Reaped::NoneYet | Reaped::NoChildren => _ = self.child_changed.next().await,
            }
        }
    }

    /// Loses nothing if cancelled.
    pub async fn wait_for_all(&mut self) {
        while self.remain() {
            self.child_changed.next().await;
        }
    }

    pub fn find(&self, is_meant: impl Fn(Pid) -> bool) -> Named {
        Named(self.list().into_iter().filter(|process| is_meant(process.id)).collect())
    }

    /// Returns only when none is left, and gives those that it found at first.
    pub async fn kill(&mut self) -> Named {
        let (killed, began, mut interval) = (self.kill_once(), Instant::now(), KILL_INTERVAL);
        while timeout(interval, self.wait_for_all()).await.is_err() {
            let left = self.kill_once();
            if began.elapsed() >= STUCK_AFTER && std::mem::replace(&mut interval, STUCK_AFTER) != STUCK_AFTER
            {
                say!("cannot kill {left}; waiting for that to end");
            }
        }
        killed
    }

    fn kill_once(&self) -> Named {
        let all = self.find(|_| true);
        all.signal(Signal::SIGKILL, |_| true);
        all
    }

    fn list(&self) -> Vec<Process> {
        Processes::list().descendants(&self.spared)
    }

    /// Reaps those that have ended. The kernel's answer is exact, and a list is not.
    pub fn remain(&self) -> bool {
        loop {
            match reap() {
                Reaped::Child(..) => {}
                Reaped::NoneYet => return self.spared.is_empty() || !self.list().is_empty(),
                Reaped::NoChildren => return false,
            }
        }
    }
}

fn reap() -> Reaped {
    match wait(WaitOptions::NOHANG) {
        Ok(Some((id, status))) => Reaped::Child(
            Pid::from_raw(id.as_raw_pid()),
            match status.terminating_signal() {
                Some(signal) => Ending::Signalled(signal),
                None => Ending::Exited(status.exit_status().unwrap_or_default() as u8),
            },
        ),
        Ok(None) => Reaped::NoneYet,
        Err(_) => Reaped::NoChildren,
    }
}

impl Ending {
    /// As a shell reports it.
    pub fn status(self) -> u8 {
        match self {
            Self::Exited(status) => status,
            Self::Signalled(signal) => (128 + signal) as u8,
        }
    }
}

impl Named {
    pub fn signal(&self, signal: Signal, is_meant: impl Fn(Pid) -> bool) {
        // It fails only for one that has ended, or belongs to another user.
        self.0.iter().filter(|process| is_meant(process.id)).for_each(|process| _ = kill(process.id, signal));
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|process| process.is_zombie)
    }
}

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let alive = self.0.iter().filter(|process| !process.is_zombie);
        let more =
            alive.clone().count().checked_sub(MAX_NAMED + 1).map(|past| format!("and {} more", past + 1));
        let named = alive.take(MAX_NAMED).map(|process| format!("{} (pid {})", process.name, process.id));
        f.write_str(&named.chain(more).collect::<Vec<_>>().join(", "))
    }
}
