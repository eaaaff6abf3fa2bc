//! A process that embeds the SDK, and calls the vendor with as many workers as a test tells it to.
//!
//! Each line on its standard input sets how many workers are busy, and is answered with a count of each outcome so
//! far. At the end of that input it shuts down cleanly, so it never outlives its test.

use std::{collections::BTreeMap, net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use clap::Parser;
use fleetcap_sdk::{Bulkhead, Client, RunError};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    sync::watch,
    time::sleep,
};

use super::{Caller, forks, scripted, web_load};

pub const SUBCOMMAND: &str = "test-pod";

#[derive(Clone, Parser)]
pub struct Args {
    #[arg(long)]
    pub name: String,
    #[arg(long)]
    pub server: String,
    #[arg(long)]
    pub limit: String,
    #[arg(long)]
    pub vendor: SocketAddr,
    #[arg(long)]
    pub workers: usize,
    #[arg(long)]
    pub call_ms: u64,
    /// Calls then queue, are estimated at up to this, and are settled at what they cost the vendor.
    #[arg(long)]
    pub max_cost: Option<u32>,
}

type Outcomes = Arc<Mutex<BTreeMap<&'static str, u64>>>;

/// Is one of the tests' pods if the arguments say so, and otherwise `fleetcap`.
pub fn main_or_fleetcap() -> ExitCode {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let arguments = || std::env::args().skip(1);
    match std::env::args_os().nth(1).unwrap_or_default().to_str() {
        Some(SUBCOMMAND) => runtime().block_on(run(Args::parse_from(arguments()))),
        Some(scripted::SUBCOMMAND) => runtime().block_on(scripted::run(&arguments().next_back().unwrap())),
        Some(forks::SUBCOMMAND) => forks::run(forks::Args::parse_from(arguments())),
        Some(web_load::SUBCOMMAND) => {
            runtime().block_on(web_load::run(web_load::Args::parse_from(arguments())))
        }
        _ => return fleetcap::main(),
    }
    ExitCode::SUCCESS
}

async fn run(args: Args) {
    let client = Client::builder().servers(&args.server).name(&args.name).build().unwrap();
    let (bulkhead, outcomes) = (client.bulkhead(&args.limit), Outcomes::default());
    let (busy, mut commands) = (watch::Sender::new(args.workers), BufReader::new(stdin()).lines());
    loop {
        let workers = *busy.borrow();
        for worker in busy.receiver_count()..workers {
            tokio::spawn(work(worker, busy.subscribe(), args.clone(), bulkhead.clone(), outcomes.clone()));
        }
        let Some(command) = commands.next_line().await.unwrap() else { break };
        if !command.is_empty() {
            busy.send_replace(command.parse().unwrap());
        }
        println!("{}", serde_json::to_string(&*outcomes.lock()).unwrap());
    }
    client.shutdown().await;
}

async fn work(
    worker: usize,
    mut busy: watch::Receiver<usize>,
    args: Args,
    bulkhead: Bulkhead,
    outcomes: Outcomes,
) {
    let mut caller = Caller::new(args.vendor, &args.name);
    let duration = Duration::from_millis(args.call_ms);
    // Otherwise all of a pod's calls would start and end in waves.
    sleep(duration.min(Duration::from_millis(200)).mul_f64(fastrand::f64())).await;
    while busy.wait_for(|busy| worker < *busy).await.is_ok() {
        let result = match args.max_cost.map(|most| fastrand::u32(1..=most)) {
            None => bulkhead.run(|| caller.call(duration)).await,
            Some(estimate) => {
                let actual = fastrand::u32(estimate / 2..=estimate);
                let bulkhead =
                    bulkhead.clone().with_queue(usize::MAX, Duration::from_secs(3)).with_cost(estimate);
                bulkhead
                    .run_reporting(|| caller.call_costing(duration, actual), |_, it| it.settle(actual))
                    .await
            }
        };
        let outcome = match result {
            Ok(Ok(())) => "ok",
            Ok(Err(_)) => "vendor_failed",
            Err(RunError::Refused(refusal)) => refusal.reason().as_str(),
            Err(RunError::Aborted(abort)) => abort.as_str(),
        };
        *outcomes.lock().entry(outcome).or_default() += 1;
        if outcome != "ok" {
            sleep(Duration::from_millis(fastrand::u64(50..150))).await;
        }
    }
}
