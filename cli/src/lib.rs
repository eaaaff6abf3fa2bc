//! The `fleetcap` command line. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

mod agent;
mod apply;
mod backup;
mod cluster;
mod connection;
mod demo;
mod init;
mod input;
mod kubernetes;
mod lease;
mod limit;
mod logging;
mod output;
mod paging;
mod pki;
mod run;
mod serve;
mod signals;
mod values;
mod watch;
mod yaml;

use std::{ffi::OsString, io, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};

pub use connection::connect;
pub use demo::free_address;
pub use serve::raise_open_file_limit;

/// Fleet-wide concurrency limits.
#[derive(Parser)]
#[command(
    name = "fleetcap",
    version,
    after_help = "Examples:
  fleetcap demo
  fleetcap serve
  fleetcap limit set fraud-vendor --max-concurrent 50"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node of the control plane
    Serve(Box<serve::Args>),
    /// Write the certificates, tokens and callers for a secure cluster, and print how to start it
    Init(init::Args),
    /// Run a sidecar: a proxy, or a permit API, for programs in any language
    Agent(Box<agent::Args>),
    /// Run a command under a permit
    Run(run::Args),
    /// Scale a real fleet on this machine, and count the calls that a mock vendor sees
    #[command(after_help = "Example:\n  fleetcap demo --keep")]
    Demo {
        /// Go on scaling out and in until interrupted, to watch on the dashboard
        #[arg(long)]
        keep: bool,
    },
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
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(fleetcap completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// The Helm chart's jobs. Not a stable interface.
    #[command(hide = true, subcommand)]
    Chart(kubernetes::jobs::Job),
    /// The demo's vendor, on its own. Not a stable interface.
    #[command(hide = true)]
    DemoVendor { listen: values::Listen },
    /// One of the demo's pods. Not a stable interface.
    #[command(hide = true)]
    DemoPod(demo::pod::Args),
    /// Started by `run`. Not a stable interface.
    #[command(hide = true)]
    RunHolder {
        /// For a `run` inside the job to find.
        servers: String,
        blocked: u64,
    },
    /// Started by `run`. Not a stable interface.
    #[command(hide = true)]
    RunWitness,
    /// Started by `run`. Not a stable interface.
    #[command(hide = true)]
    RunExec {
        blocked: u64,
        #[arg(required = true)]
        command: Vec<OsString>,
    },
}

pub fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        let message = error.to_string();
        // clap repeats a bad value whole.
        if error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            && error.use_stderr()
            && output::shortened(&message) != message
        {
            eprint!("{}", output::shortened(&message));
            std::process::exit(error.exit_code());
        }
        error.exit()
    });
    match run(cli.command) {
        Ok(status) => status,
        // The reader, such as `head`, has all that it wants.
        Err(error)
            if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", output::printable(&output::shortened(&format!("{error:#}"))));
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
            Command::Init(args) => init::run(args),
            Command::Chart(job) => kubernetes::jobs::run(job).await,
            Command::Agent(args) => agent::run(*args).await,
            Command::Run(args) => return run::wrapper::run(args).await,
            Command::RunHolder { blocked, .. } => return run::holder::run(blocked).await,
            Command::RunWitness => run::witness::run(),
            Command::RunExec { blocked, command } => return Ok(run::exec::run(blocked, &command)),
            Command::Demo { keep } => demo::run(keep).await,
            Command::Completions { shell } => print_completions(shell),
            Command::Limit(args) => limit::run(args).await,
            Command::Lease(args) => lease::run(args).await,
            Command::Watch(args) => watch::run(args).await,
            Command::Cluster(args) => cluster::run(args).await,
            Command::Apply(args) => return apply::run(args).await,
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

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The generators would offer hidden commands too.
    let public = Cli::command()
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .cloned()
        .collect::<Vec<_>>();
    let (mut command, mut script) =
        (clap::Command::new("fleetcap").version(env!("CARGO_PKG_VERSION")).subcommands(public), Vec::new());
    clap_complete::generate(shell, &mut command, "fleetcap", &mut script);
    Ok(io::Write::write_all(&mut io::stdout(), &script)?)
}

#[test]
fn every_command_has_an_example_that_it_takes() {
    let mut commands = vec![Cli::command()];
    while let Some(command) = commands.pop() {
        commands.extend(command.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default().replace("\\\n", "");
        let examples: Vec<_> = help
            .lines()
            .filter_map(|line| line.trim().trim_start_matches("source <(").strip_prefix("fleetcap "))
            .collect();
        assert!(!examples.is_empty(), "{}", command.get_name());
        for example in examples {
            let words = example.split(['>', '&', ')', '$']).next().unwrap().split_whitespace();
            Cli::try_parse_from(["fleetcap"].into_iter().chain(words))
                .unwrap_or_else(|error| panic!("{example}: {error}"));
        }
    }
}
