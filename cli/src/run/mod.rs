//! `fleetcap run`.

mod group;
pub mod helpers;

use std::{
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    process::ExitCode,
    time::{Duration, Instant},
};

use fleetcap_proto::LimitName;
use fleetcap_sdk::{Bulkhead, Permit, Refusal};
use rustix::process::Signal;
use tokio::time::{sleep, timeout};
use tracing::level_filters::LevelFilter;

use crate::{
    connection::ServerArgs,
    logging::{self, LogFormat},
    output::printable,
    signals::Signals,
    values::Time,
};
use group::Group;

/// `EX_TEMPFAIL` and `EX_UNAVAILABLE` of sysexits.h.
const REFUSED: u8 = 75;
const LEASE_LOST: u8 = 69;
/// The permit is reported lost this long before it could go to another, or a quarter of `lease_ttl` if that is less.
const NOTICE: Duration = Duration::from_millis(500);
/// Between SIGTERM and SIGKILL. It leaves time within the shortest notice for the other side to see the end.
const TERM_PATIENCE: Duration = Duration::from_millis(150);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const PASSED_ON: [Signal; 6] =
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

#[derive(clap::Args)]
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
    /// How long to wait for a permit. 0s takes one only if it is free
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    max_wait: Time,
    /// What operators see it called [default: the host's name]
    #[arg(long, value_name = "POD")]
    name: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
    /// The program and its arguments. No shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::catch(&PASSED_ON)?;
    logging::start(LogFormat::Text, LevelFilter::WARN, LevelFilter::OFF);
    let client = args.server.sdk(args.name).cancel_linger(NOTICE).long_hold(Duration::MAX).build()?;
    let class = args.class.as_ref().map_or("", LimitName::as_str);
    let bulkhead =
        client.bulkhead(args.limit.as_str()).with_class(class).with_key(args.key.unwrap_or_default());
    let permit = tokio::select! {
        permit = wait_for_permit(bulkhead, args.max_wait.0) => permit.map_err(|refusal| {
            eprintln!("fleetcap: {}", printable(&refusal.to_string()));
            REFUSED
        }),
        signal = signals.next() => Err(status_for(signal.as_raw())),
    };
    let status = match permit {
        Ok(permit) => supervise(&args.command, permit, &mut signals).await,
        Err(status) => Ok(status),
    };
    client.shutdown().await;
    Ok(status?.into())
}

/// An outage of the control plane is waited out too.
async fn wait_for_permit(bulkhead: Bulkhead, max_wait: Duration) -> Result<Permit, Refusal> {
    let give_up_at = Instant::now() + max_wait;
    loop {
        let left = give_up_at.saturating_duration_since(Instant::now());
        // A new pod has no permits, so even one that will not queue must have time to borrow.
        match bulkhead.clone().with_borrow_wait(Duration::from_secs(1)).with_queue(1, left).acquire().await {
            Err(refusal)
                if refusal.reason() == fleetcap_sdk::Reason::NoLease && Instant::now() < give_up_at =>
            {
                sleep(RETRY_INTERVAL).await
            }
            outcome => return outcome,
        }
    }
}

async fn supervise(command: &[OsString], permit: Permit, signals: &mut Signals) -> anyhow::Result<u8> {
    let mut group = Group::start(command).await?;
    let status = loop {
        tokio::select! {
            status = group.wait() => {
                let status = status?;
                break status.code().map_or_else(|| status_for(status.signal().unwrap_or(0)), |code| code as u8);
            }
            signal = signals.next() => group.signal(signal),
            () = permit.lost() => {
                group.signal(Signal::TERM);
                let _ = timeout(TERM_PATIENCE, group.wait()).await;
                group.signal(Signal::KILL);
                eprintln!("fleetcap: the command was ended (lease_lost): its permit was about to go to another");
                break LEASE_LOST;
            }
        }
    };
    group.end().await;
    Ok(status)
}

/// As a shell reports a death by signal.
fn status_for(signal: i32) -> u8 {
    (128 + signal) as u8
}
