//! Runs the command, and sees that it and all that it started are over before the permit moves.

use std::{ffi::OsString, io, pin::pin, time::Duration};

use fleetcap_sdk::Permit;
use nix::{
    sys::signal::{Signal, Signal::*, killpg},
    unistd::{Pid, getpgid, getpgrp, getpid, setpgid},
};
use tokio::time::{sleep, timeout};

use super::{
    channel::ToWrapper,
    descendants::{Descendants, Ending, Named},
    helper,
    signals::{Mask, asks_to_stop, is_pending},
};

/// `EX_UNAVAILABLE` of sysexits.h.
const LEASE_LOST: Ending = Ending::Exited(69);
/// From the permit's loss to SIGKILL. It leaves time within the shortest notice for the other side to see the end.
const LAST_CHANCE: Duration = Duration::from_millis(150);
/// A shorter `lease_ttl` or a suspend can bring the permit's loss forward.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Job {
    descendants: Descendants,
    command: Pid,
    /// In which the command started: the holder's own, or on a terminal the wrapper's.
    group: Pid,
    /// The command's.
    ending: Option<Ending>,
    /// The last signal that asked the job to stop.
    stop_signal: Option<Signal>,
}

/// What is being waited for.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Command,
    /// What the command left running.
    Rest,
    /// Everything, after SIGTERM.
    Stopping,
}

/// Why a wait was cut short.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    LeaseLost,
    TimedOut,
    Signalled,
    WrapperKilled,
}

impl Job {
    /// `blocked` is what the command's signal mask is to be.
    pub fn start(command: &[OsString], blocked: Mask) -> io::Result<Self> {
        let (descendants, group) = (Descendants::adopt()?, getpgrp());
        let command = helper("run-exec")?.args([&blocked.0.to_string(), "--"]).args(command).spawn()?;
        // Not before, so that Ctrl-Z stops a run that is waiting. It fails only for a session's leader.
        let _ = setpgid(getpid(), getpid());
        Ok(Self {
            descendants,
            command: Pid::from_raw(command.id() as i32),
            group,
            ending: None,
            stop_signal: None,
        })
    }

    pub async fn supervise(
        mut self,
        permit: &Permit,
        wrapper: &mut ToWrapper,
        stop_timeout: Duration,
    ) -> Ending {
        let notice = stop_timeout.saturating_sub(LAST_CHANCE);
        let mut outcome = self.wait(Stage::Command, wrapper, Duration::MAX, near_loss(permit, notice)).await;
        if outcome.is_ok() && self.descendants.remain() {
            let stopped = self.stop_signal.map(|signal| Ending::Signalled(signal as i32).status());
            outcome = match stopped == self.ending.map(Ending::status) {
                true => Err(Cause::Signalled),
                false => self.wait(Stage::Rest, wrapper, stop_timeout, near_loss(permit, notice)).await,
            };
        }
        match outcome {
            Ok(()) => {}
            Err(Cause::WrapperKilled) => self.kill(Cause::WrapperKilled).await,
            Err(cause) => self.stop(cause, permit, wrapper, stop_timeout).await,
        }
        match outcome {
            Err(Cause::LeaseLost) => LEASE_LOST,
            _ => self.ending.unwrap_or(Ending::Signalled(SIGKILL as i32)),
        }
    }

    async fn stop(&mut self, cause: Cause, permit: &Permit, wrapper: &mut ToWrapper, stop_timeout: Duration) {
        let reason = match cause {
            Cause::LeaseLost => "the lease was not renewed, so the permit may go to another (lease_lost)",
            Cause::TimedOut => "still running --stop-timeout after the command ended",
            Cause::Signalled | Cause::WrapperKilled => "the job was told to stop, and the command has ended",
        };
        let asked = self.signal(SIGTERM, true, |_| true);
        // A process that is stopped cannot act on SIGTERM.
        self.signal(SIGCONT, true, |_| true);
        // The kill must not wait for a reader of standard error.
        let said = tokio::task::spawn_blocking(move || {
            if !asked.is_empty() {
                say!("sent SIGTERM to {asked}: {reason}");
            }
        });
        let last_chance = async {
            near_loss(permit, Duration::ZERO).await;
            sleep(LAST_CHANCE).await;
        };
        if let Err(cause) = self.wait(Stage::Stopping, wrapper, stop_timeout, last_chance).await {
            self.kill(cause).await;
        }
        let _ = said.await;
    }

    async fn kill(&mut self, cause: Cause) {
        let reason = match cause {
            Cause::LeaseLost => "the limit's grace has run out",
            Cause::TimedOut | Cause::Signalled => "still running --stop-timeout after SIGTERM",
            Cause::WrapperKilled => "`fleetcap run` was killed",
        };
        let killed = self.descendants.kill().await;
        if !killed.is_empty() {
            say!("killed {killed}: {reason}");
        }
    }

    /// Passes signals on meanwhile.
    async fn wait(
        &mut self,
        stage: Stage,
        wrapper: &mut ToWrapper,
        time: Duration,
        lease_lost: impl Future<Output = ()>,
    ) -> Result<(), Cause> {
        let (mut lease_lost, mut timed_out) = (pin!(lease_lost), pin!(sleep(time)));
        loop {
            let (signal, to_group) = tokio::select! {
                biased;
                () = self.reap(stage) => return Ok(()),
                () = &mut lease_lost => return Err(Cause::LeaseLost),
                () = &mut timed_out => return Err(Cause::TimedOut),
                signal = wrapper.next_signal() => signal.ok_or(Cause::WrapperKilled)?,
            };
            // The holder has left that group. If it got the signal too, that was sent by name, or before it left.
            self.pass_on(signal, to_group && !is_pending(signal));
            if asks_to_stop(signal) {
                self.stop_signal = Some(signal);
                self.signal(SIGCONT, true, |_| true);
                if stage == Stage::Rest {
                    return Err(Cause::Signalled);
                }
            }
        }
    }

    async fn reap(&mut self, stage: Stage) {
        match stage {
            Stage::Command => self.ending = Some(self.descendants.wait_for(self.command).await),
            Stage::Rest | Stage::Stopping => self.descendants.wait_for_all().await,
        }
    }

    /// To the job's group, unless that has it already, and to the command if it has made a group of its own.
    fn pass_on(&self, signal: Signal, group_has_it: bool) {
        self.signal(signal, !group_has_it, |id| id == self.command && self.ending.is_none());
    }

    /// Gives the processes that it was meant for. `outside` chooses among those that have left the group.
    fn signal(&self, signal: Signal, to_group: bool, outside: impl Fn(Pid) -> bool) -> Named {
        let is_in_group = |id| getpgid(Some(id)) == Ok(self.group);
        let meant = self.descendants.find(|id| if is_in_group(id) { to_group } else { outside(id) });
        // Only a signal to the group reaches a process that was started after the list was read.
        let group_is_ours = self.group == getpid();
        meant.signal(signal, |id| !(group_is_ours && is_in_group(id)));
        if to_group && group_is_ours {
            let _ = killpg(self.group, signal);
        }
        meant
    }
}

/// Completes up to `notice` before the permit is lost, but not while its lease is valid.
///
/// It keeps its own time. The client's thread logs, and could be blocked by a job that has filled standard error.
async fn near_loss(permit: &Permit, notice: Duration) {
    loop {
        let left = permit.time_to_warning(notice);
        if left.is_zero() || timeout(left.min(CHECK_INTERVAL), permit.lost()).await.is_ok() {
            return;
        }
    }
}
