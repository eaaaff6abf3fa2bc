//! Waits for a permit, and holds it for as long as any of the job runs.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use fleetcap_sdk::{Bulkhead, Permit, Reason};
use nix::sys::signal::Signal::{self, SIGINT, SIGKILL};
use tokio::time::sleep;
use tracing::level_filters::LevelFilter;

use super::{
    Args,
    channel::{Report, ToWrapper},
    descendants::Ending,
    job::Job,
    nesting,
    signals::{Mask, is_ignored},
};
use crate::logging::{self, LogFormat};

pub const COMMAND: &str = "run-holder";

/// `EX_TEMPFAIL` of sysexits.h.
const REFUSED: Ending = Ending::Exited(75);
/// The permit is reported lost this long before it could go to another, or a quarter of `lease_ttl` if that is less.
const NOTICE: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// `blocked` is the signal mask that the wrapper started with.
pub async fn run(blocked: u64) -> anyhow::Result<ExitCode> {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_name(c"fleetcap");
    let mut wrapper = ToWrapper::open()?;
    let args: Args = clap::Parser::try_parse_from(wrapper.arguments().await?)?;
    logging::start(LogFormat::Text, LevelFilter::WARN, LevelFilter::OFF);
    let client = args
        .server
        .sdk(args.name.clone())
        .program(&args.program())
        .cancel_linger(NOTICE)
        .long_hold(Duration::MAX)
        .build()?;
    let bulkhead = client
        .bulkhead(args.limit.as_str())
        .with_class(args.class())
        .with_key(args.key())
        .with_cost(args.cost);
    let permit = tokio::select! {
        biased;
        signal = signal_to_give_up(&mut wrapper) => Err(Ending::Signalled(signal as i32)),
        permit = wait_for_permit(bulkhead, &args) => permit.map_err(|refusal| {
            say!("{refusal}");
            REFUSED
        }),
    };
    let ending = match permit {
        Ok(permit) => match Job::start(&args.command, Mask(blocked)) {
            Ok(job) => Ok(job.supervise(&permit, &mut wrapper, args.stop_timeout.0).await),
            Err(error) => Err(error),
        },
        Err(ending) => Ok(ending),
    };
    let interrupted = ending.as_ref().is_ok_and(|ending| *ending == Ending::Signalled(SIGINT as i32));
    wrapper.report(if interrupted { Report::Interrupted } else { Report::Ended }).await;
    client.shutdown().await;
    Ok(ending?.status().into())
}

async fn signal_to_give_up(wrapper: &mut ToWrapper) -> Signal {
    loop {
        match wrapper.next_signal().await {
            Some((signal, _)) if is_ignored(signal) => {}
            Some((signal, _)) => return signal,
            None => return SIGKILL,
        }
    }
}

/// An outage of the control plane is waited out too.
async fn wait_for_permit(bulkhead: Bulkhead, args: &Args) -> anyhow::Result<Permit> {
    let give_up_at = Instant::now() + args.max_wait.0;
    nesting::check(args).await?;
    loop {
        let left = give_up_at.saturating_duration_since(Instant::now());
        let is_outage = |reason| matches!(reason, Reason::NoLease | Reason::NoAnswer);
        // A new pod has no permits, so even one that will hardly queue must have time to borrow.
        match bulkhead.clone().with_borrow_wait(Duration::from_secs(1)).with_queue(1, left).acquire().await {
            Err(refusal) if is_outage(refusal.reason()) && Instant::now() < give_up_at => {
                sleep(RETRY_INTERVAL).await
            }
            outcome => return Ok(outcome?),
        }
    }
}
