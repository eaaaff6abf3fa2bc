//! `fleetcap run`, which is two or three processes beside the job.
//!
//! | Process | Job |
//! |---|---|
//! | wrapper | What the user started. It takes signals, and gives the status |
//! | holder | The command's parent. It holds the permit, and ends the job before that moves |
//! | witness | Only on a terminal. It tells a signal to the whole process group from one to the wrapper alone |
//!
//! On a terminal the command stays in the caller's process group, so that prompts and job control work as they would
//! without fleetcap. Otherwise it is in the holder's. The holder has a group of its own, so it outlives a Ctrl-Z or a
//! SIGKILL to the caller's. If either the wrapper or the holder dies, the other ends the job.

/// Unlike `eprintln!`, it does not panic if nobody is reading: the job must still be ended.
macro_rules! say {
    ($($words:tt)*) => {{
        let line = format!("fleetcap: {}\n", crate::output::printable(&format!($($words)*)));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}

mod channel;
mod descendants;
pub mod exec;
pub mod holder;
mod job;
mod nesting;
mod processes;
mod signals;
pub mod witness;
pub mod wrapper;

use std::{borrow::Cow, ffi::OsString, io, os::unix::process::CommandExt, path::Path, process::Command};

use fleetcap_proto::LimitName;

use crate::{connection::ServerArgs, values::Time};

#[derive(clap::Parser)]
#[command(after_help = "Example:
  fleetcap run --limit nightly-export --max-wait 1h -- ./export.sh --full

The exit status is the command's own; or 75 if it was refused, or 69 if it was ended for a lost lease.")]
pub struct Args {
    /// The limit that the command counts against
    #[arg(long, value_name = "NAME")]
    limit: LimitName,
    /// The class that it belongs to
    #[arg(long, value_name = "NAME")]
    class: Option<LimitName>,
    /// The tenant that it runs for
    #[arg(long)]
    key: Option<String>,
    /// How many permits it takes of each limit that counts cost
    #[arg(long, value_name = "PERMITS", default_value_t = 1, allow_negative_numbers = true)]
    cost: u32,
    /// How long to wait for a permit. 0s takes one only if it is free
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    max_wait: Time,
    /// The time between SIGTERM and SIGKILL, within the limit's grace. Processes that outlive the command get as long
    /// to finish before their SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    stop_timeout: Time,
    /// What operators see it called [default: the host's name]
    #[arg(long, value_name = "POD")]
    name: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
    /// The program and its arguments. No shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    fn class(&self) -> &str {
        self.class.as_ref().map_or("", LimitName::as_str)
    }

    /// With no directory and no arguments, which may be secret.
    fn program(&self) -> Cow<'_, str> {
        Path::new(&self.command[0]).file_name().unwrap_or_default().to_string_lossy()
    }

    fn key(&self) -> &str {
        self.key.as_deref().unwrap_or_default()
    }
}

/// One of this program's hidden commands.
fn helper(name: &str) -> io::Result<Command> {
    // On Linux this stays the running program even after an upgrade has replaced its file.
    let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.arg0("fleetcap").arg(name);
    Ok(command)
}
