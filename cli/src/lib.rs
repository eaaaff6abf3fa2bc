//! The `fleetcap` command line. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

mod agent;
mod apply;
mod backup;
mod cluster;
pub mod connection;
pub mod demo;
mod input;
mod lease;
mod limit;
mod logging;
mod output;
mod run;
mod serve;
mod signals;
mod values;
mod watch;
mod yaml;

use std::{ffi::OsString, io, process::ExitCode};

use clap::{Parser, Subcommand};

/// Fleet-wide concurrency limits.
#[derive(Parser)]
#[command(name = "fleetcap", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node of the control plane
    Serve(Box<serve::Args>),
    /// Run a sidecar: a proxy, or a permit API, for programs in any language
    Agent(Box<agent::Args>),
    /// Run a command under a permit
    Run(run::Args),
    /// Scale a real fleet on this machine, and count the calls that a mock vendor sees
    Demo,
    /// Set, read and delete limits
    Limit(limit::Args),
    /// Make the limits as a file says, all of them or none
    Apply(apply::Args),
    /// List and evict pods' leases
    Lease(lease::Args),
    /// Show leases as they rebalance
    Watch(watch::Args),
    /// Inspect the control plane, and change its members
    Cluster(cluster::Args),
    /// Write a live cluster's limits and history to a file
    Backup(backup::BackupArgs),
    /// Found a new cluster from a backup
    Restore(backup::RestoreArgs),
    /// The demo's vendor, on its own. Not a stable interface.
    #[command(hide = true)]
    DemoVendor { listen: values::Listen },
    /// One of the demo's pods. Not a stable interface.
    #[command(hide = true)]
    DemoPod(demo::pod::Args),
    /// Started by `run`. Not a stable interface.
    #[command(hide = true)]
    RunGuard,
    /// Started by `run`. Not a stable interface.
    #[command(hide = true)]
    RunExec {
        #[arg(required = true)]
        command: Vec<OsString>,
    },
}

pub fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(status) => status,
        // The reader, such as `head`, has all that it wants.
        Err(error)
            if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", output::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let runtime = match command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    }
    .enable_all()
    .build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(args) => serve::run(*args).await,
            Command::Agent(args) => agent::run(*args).await,
            Command::Run(args) => return run::run(args).await,
            Command::RunGuard => run::helpers::guard(),
            Command::RunExec { command } => return Ok(run::helpers::exec(&command)),
            Command::Demo => demo::run().await,
            Command::Limit(args) => limit::run(args).await,
            Command::Lease(args) => lease::run(args).await,
            Command::Watch(args) => watch::run(args).await,
            Command::Cluster(args) => cluster::run(args).await,
            Command::Apply(args) => apply::run(args).await,
            Command::Backup(args) => backup::back_up(args).await,
            Command::Restore(args) => backup::restore(args),
            Command::DemoVendor { listen } => demo::vendor::run(listen.0).await,
            Command::DemoPod(args) => demo::pod::run(args).await,
        }
        .map(|()| ExitCode::SUCCESS)
    });
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
