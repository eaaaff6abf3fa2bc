//! A pod that embeds the SDK and calls the vendor as fast as it may.
//!
//! It shuts down cleanly at the end of its standard input, so it never outlives the demo, and on SIGTERM too.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use fleetcap_sdk::{Bulkhead, Client};
use tokio::{
    io::{AsyncReadExt, stdin},
    sync::Semaphore,
    time::sleep,
};

use super::vendor;
use crate::{signals::stop_requested, values::Listen};

#[derive(Clone, clap::Args)]
pub struct Args {
    #[arg(long, env = "HOSTNAME")]
    name: String,
    #[arg(long)]
    server: String,
    #[arg(long)]
    limit: String,
    #[arg(long, value_parser = |text: &str| text.parse().map(|Listen(address)| address))]
    vendor: SocketAddr,
    #[arg(long)]
    workers: usize,
    #[arg(long)]
    call_ms: u64,
    /// Use a semaphore of this size instead of fleetcap
    #[arg(long)]
    local_limit: Option<usize>,
}

#[derive(Clone)]
enum Limiter {
    Fleet(Box<Bulkhead>),
    Local(Arc<Semaphore>),
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (client, stop) =
        (Client::builder().servers(&args.server).name(&args.name).build()?, stop_requested()?);
    let limiter = match args.local_limit {
        Some(permits) => Limiter::Local(Arc::new(Semaphore::new(permits))),
        None => Limiter::Fleet(Box::new(client.bulkhead(&args.limit))),
    };
    (0..args.workers).for_each(|_| drop(tokio::spawn(work(args.clone(), limiter.clone()))));
    tokio::select! {
        _ = async { stdin().read_to_end(&mut Vec::new()).await } => {}
        () = stop => {}
    }
    client.shutdown().await;
    Ok(())
}

async fn work(args: Args, limiter: Limiter) {
    let call = || vendor::call(args.vendor, &args.name, args.call_ms);
    loop {
        // Otherwise all of a pod's calls would start and end in waves, and refused ones would spin.
        sleep(Duration::from_millis(fastrand::u64(..200))).await;
        match &limiter {
            Limiter::Fleet(bulkhead) => while let Ok(Ok(())) = bulkhead.run(call).await {},
            Limiter::Local(semaphore) => {
                while let Ok(_permit) = semaphore.try_acquire()
                    && call().await.is_ok()
                {}
            }
        }
    }
}
