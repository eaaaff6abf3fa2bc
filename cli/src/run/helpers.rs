//! The two processes that `fleetcap run` starts, so that its command cannot outlive it.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use nix::sys::signal::SigSet;
use rustix::process::{Signal, getpgrp, getpid, kill_current_process_group};

use crate::output::printable;

/// As a shell reports them.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Leads the command's process group, and kills it when the wrapper's end of the pipe closes.
pub fn guard() -> anyhow::Result<()> {
    // A shell's job is a group too, and is not ours to kill.
    anyhow::ensure!(
        getpgrp() == getpid() && !io::IsTerminal::is_terminal(&io::stdin()),
        "only `fleetcap run` starts this"
    );
    SigSet::all().thread_block()?;
    io::stdout().write_all(b"\n")?;
    let _ = io::stdin().read(&mut [0]);
    Ok(kill_current_process_group(Signal::KILL)?)
}

/// Becomes the command. It then dies with the wrapper, even if the guard is killed along with that.
pub fn exec(command: &[OsString]) -> ExitCode {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    eprintln!("fleetcap: cannot run {}: {error}", printable(&command[0].to_string_lossy()));
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }.into()
}
