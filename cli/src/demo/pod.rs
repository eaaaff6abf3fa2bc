//! A pod that embeds the SDK and calls the vendor as fast as it may.
//!
//! Each line on its standard input sets how many workers are busy, and is answered with a count of each outcome so
//! far. At the end of that input it shuts down cleanly, so it never outlives whoever started it,
//! and on SIGTERM too.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use fleetcap_sdk::{Bulkhead, Client, RunError};
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    sync::{Semaphore, watch},
    time::sleep,
};

use super::vendor::Caller;
use crate::{signals::stop_requested, values::Listen};

#[derive(Clone, clap::Args)]
pub struct Args {
    #[arg(long, env = "HOSTNAME")]
    pub name: String,
    #[arg(long)]
    pub server: String,
    #[arg(long)]
    pub limit: String,
    #[arg(long, value_parser = |text: &str| text.parse().map(|Listen(address)| address))]
    pub vendor: SocketAddr,
    #[arg(long)]
    pub workers: usize,
    #[arg(long)]
    pub call_ms: u64,
    /// Use a semaphore of this size instead of fleetcap
    #[arg(long)]
    pub local_limit: Option<usize>,
}

#[derive(Clone)]
enum Limiter {
    Fleet(Client, Box<Bulkhead>),
    Local(Arc<Semaphore>),
}

type Outcomes = Arc<Mutex<BTreeMap<&'static str, u64>>>;

pub async fn run(args: Args) -> anyhow::Result<()> {
    let limiter = match args.local_limit {
        Some(permits) => Limiter::Local(Arc::new(Semaphore::new(permits))),
        None => {
            let client = Client::builder().servers(&args.server).name(&args.name).build()?;
            let bulkhead = client.bulkhead(&args.limit);
            Limiter::Fleet(client, Box::new(bulkhead))
        }
    };
    let outcomes = Outcomes::default();
    let busy = watch::Sender::new(args.workers);
    let mut commands = BufReader::new(stdin()).lines();
    let mut stop = std::pin::pin!(stop_requested()?);
    loop {
        let workers = *busy.borrow();
        for worker in busy.receiver_count()..workers {
            tokio::spawn(work(worker, busy.subscribe(), args.clone(), limiter.clone(), outcomes.clone()));
        }
        let command = tokio::select! {
            command = commands.next_line() => command?,
            () = &mut stop => None,
        };
        let Some(command) = command else { break };
        if !command.is_empty() {
            busy.send_replace(command.parse()?);
        }
        println!("{}", serde_json::to_string(&*outcomes.lock().unwrap_or_else(PoisonError::into_inner))?);
    }
    if let Limiter::Fleet(client, _) = limiter {
        client.shutdown().await;
    }
    Ok(())
}

async fn work(
    worker: usize,
    mut busy: watch::Receiver<usize>,
    args: Args,
    limiter: Limiter,
    outcomes: Outcomes,
) {
    let mut caller = Caller::new(args.vendor, &args.name);
    let duration = Duration::from_millis(args.call_ms);
    // Otherwise all of a pod's calls would start and end in waves.
    sleep(duration.min(Duration::from_millis(200)).mul_f64(fastrand::f64())).await;
    while busy.wait_for(|busy| worker < *busy).await.is_ok() {
        let result = match &limiter {
            Limiter::Fleet(_, bulkhead) => {
                bulkhead.run(|| caller.call(duration)).await.map_err(|error| match error {
                    RunError::Refused(refusal) => refusal.reason().as_str(),
                    RunError::Aborted(abort) => abort.as_str(),
                })
            }
            Limiter::Local(semaphore) => match semaphore.try_acquire() {
                Ok(_permit) => Ok(caller.call(duration).await),
                Err(_) => Err("full"),
            },
        };
        let outcome =
            result.map_or_else(|failure| failure, |call| if call.is_ok() { "ok" } else { "vendor_failed" });
        *outcomes.lock().unwrap_or_else(PoisonError::into_inner).entry(outcome).or_default() += 1;
        if outcome != "ok" {
            sleep(Duration::from_millis(fastrand::u64(50..150))).await;
        }
    }
}
