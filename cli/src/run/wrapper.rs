//! The process that the user started. It stands for the job.

use std::{env, fs::File, os::unix::process::CommandExt, process::ExitCode};

use anyhow::Context;
use nix::{sys::signal::Signal::SIGINT, unistd::Pid};

use super::{
    Args,
    channel::{Report, ToHolder},
    descendants::Descendants,
    helper, holder,
    signals::{Arrivals, die_of},
    witness::Witness,
};

const NO_HELPER: &str = "cannot start a helper process";

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let ((mut arrivals, mask), mut descendants) = (Arrivals::start()?, Descendants::adopt()?);
    let has_terminal = File::open("/dev/tty").is_ok();
    let mut witness = has_terminal.then(Witness::start).transpose().context(NO_HELPER)?;
    let (mut channel, holders_end) = ToHolder::open()?;
    let mut holder = helper(holder::COMMAND)?;
    holder.args([args.server.list(), mask.0.to_string()]).stdin(holders_end);
    if !has_terminal {
        holder.process_group(0);
    }
    let holder = Pid::from_raw({ holder }.spawn().context(NO_HELPER)?.id() as i32);
    channel.send_arguments(env::args_os().skip(1)).await;

    let mut group_was_interrupted = false;
    let ending = loop {
        tokio::select! {
            ending = descendants.wait_for(holder) => break ending,
            Some(first) = arrivals.next() => {
                let (signals, to_group) = (arrivals.settle(first).await, Witness::ask(&mut witness).await);
                group_was_interrupted |= to_group.contains(SIGINT);
                for signal in &signals {
                    channel.pass_on(signal, to_group.contains(signal)).await;
                }
            }
        }
    };
    let report = channel.report().await;
    let interrupted = report == Some(Report::Interrupted)
        && (group_was_interrupted || Witness::ask(&mut witness).await.contains(SIGINT));
    witness.into_iter().for_each(Witness::stop);
    if report.is_none() {
        let killed = descendants.kill().await;
        if !killed.is_empty() {
            say!("killed {killed}: the process that held the permit has died");
        }
    }
    // After Ctrl-C, a shell goes on with its script unless the command died of the signal.
    if interrupted {
        die_of(SIGINT);
    }
    Ok(ending.status().into())
}
