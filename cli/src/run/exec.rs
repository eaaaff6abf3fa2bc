//! Becomes the command, which then dies with the holder even if the wrapper is killed along with that.

use std::{
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
    time::Duration,
};

use nix::unistd::{getpgid, getpgrp, getppid};

use super::signals::Mask;

/// As a shell reports them.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// `blocked` is the signal mask that the wrapper started with.
pub fn run(blocked: u64, command: &[OsString]) -> ExitCode {
    let _ = Mask(blocked).signals().thread_set_mask();
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    while holder_shares_the_wrappers_group() {
        std::thread::sleep(CHECK_INTERVAL);
    }
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    say!("cannot run {}: {error}", command[0].display());
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }.into()
}

/// While it does, Ctrl-C reaches the holder too, which would then pass it on to the command a second time.
fn holder_shares_the_wrappers_group() -> bool {
    let (holder, group) = (getppid(), getpgrp());
    holder != group && getpgid(Some(holder)) == Ok(group)
}
