//! The `fleetcap` command line. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

mod cluster;
pub mod connection;
pub mod demo;
mod lease;
mod limit;
mod output;
mod serve;
mod signals;
mod watch;

use std::{io, process::ExitCode};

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
    Serve(serve::Args),
    /// Scale a real fleet on this machine, and count the calls that a mock vendor sees
    Demo,
    /// Set, read and delete limits
    Limit(limit::Args),
    /// List and evict pods' leases
    Lease(lease::Args),
    /// Show leases as they rebalance
    Watch(watch::Args),
    /// Inspect the control plane
    Cluster(cluster::Args),
    /// One of the demo's pods. Not a stable interface.
    #[command(hide = true)]
    DemoPod(demo::pod::Args),
}

pub fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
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

fn run(command: Command) -> anyhow::Result<()> {
    let runtime = match command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    }
    .enable_all()
    .build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(args) => serve::run(args).await,
            Command::Demo => demo::run().await,
            Command::Limit(args) => limit::run(args).await,
            Command::Lease(args) => lease::run(args).await,
            Command::Watch(args) => watch::run(args).await,
            Command::Cluster(args) => cluster::run(args).await,
            Command::DemoPod(args) => demo::pod::run(args).await,
        }
    });
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
