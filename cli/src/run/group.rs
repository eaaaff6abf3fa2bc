//! A command in a process group of its own, which ends with this process.

use std::{
    ffi::OsString,
    io,
    process::{ExitStatus, Stdio},
};

use anyhow::Context;
use nix::sys::signal::{SIGTTOU, SigSet};
use rustix::{
    process::{Pid, Signal, WaitId, WaitIdOptions, getpgrp, kill_process_group, waitid},
    termios::{tcgetpgrp, tcsetpgrp},
};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use crate::signals::Signals;

pub struct Group {
    /// The guard's id. The guard is reaped last, so the id cannot come to mean another group.
    id: Pid,
    guard: Child,
    command: Child,
    has_terminal: bool,
    child_changed: Signals,
}

impl Group {
    pub async fn start(command: &[OsString]) -> anyhow::Result<Self> {
        let (this_program, child_changed) = (std::env::current_exe()?, Signals::catch(&[Signal::CHILD])?);
        let mut guard = Command::new(&this_program);
        let mut guard =
            guard.arg("run-guard").process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        guard
            .stdout
            .take()
            .context("the guard has no output")?
            .read_u8()
            .await
            .context("the guard did not start")?;
        let id = guard.id().and_then(|id| Pid::from_raw(id as i32)).context("the guard has ended")?;

        // A group in the background could not read the terminal. In a pipeline the other commands may need it.
        let interactive =
            tcgetpgrp(io::stdin()) == Ok(getpgrp()) && io::IsTerminal::is_terminal(&io::stdout());
        let has_terminal = interactive && tcsetpgrp(io::stdin(), id).is_ok();
        let command = Command::new(this_program)
            .args(["run-exec", "--"])
            .args(command)
            .process_group(id.as_raw_pid())
            .spawn()?;
        Ok(Self { id, guard, command, has_terminal, child_changed })
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if the group has ended.
        let _ = kill_process_group(self.id, signal);
    }

    /// Loses nothing if cancelled.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        loop {
            tokio::select! {
                status = self.command.wait() => return status,
                // After Ctrl-Z the shell would not get the terminal back, and the permit would be held for nothing.
                _ = self.child_changed.next(), if self.has_terminal => {
                    if waitid(WaitId::Pgid(Some(self.id)), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG).is_ok_and(|it| it.is_some()) {
                        self.signal(Signal::CONT);
                    }
                }
            }
        }
    }

    /// Whatever the command left running must not outlive the permit.
    pub async fn end(mut self) {
        self.signal(Signal::KILL);
        let _ = (self.command.wait().await, self.guard.wait().await);
        // This process is in the background now, and would be stopped for taking the terminal.
        if self.has_terminal && SigSet::from(SIGTTOU).thread_block().is_ok() {
            let _ = tcsetpgrp(io::stdin(), getpgrp());
        }
    }
}
