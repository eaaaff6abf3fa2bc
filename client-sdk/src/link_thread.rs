//! The thread that runs a client's link and timers.

use std::sync::mpsc;

use fleetcap_agent::link::Link;
use tokio::{runtime, sync::watch};

use crate::exit::RunningLink;

/// The runtime is made and dropped on the new thread, because tokio forbids dropping one inside another.
pub fn start(link: Option<Link>) -> std::io::Result<(runtime::Handle, watch::Receiver<bool>)> {
    let (report_left, has_left) = watch::channel(false);
    let (report_started, started) = mpsc::sync_channel(1);
    let running = RunningLink::new();
    std::thread::Builder::new().name("fleetcap-link".into()).spawn(move || {
        match runtime::Builder::new_current_thread().enable_all().build() {
            Err(problem) => drop(report_started.send(Err(problem))),
            Ok(runtime) => runtime.block_on(async {
                let _ = report_started.send(Ok(runtime::Handle::current()));
                if let Some(link) = link {
                    link.run().await;
                }
                drop(running);
                report_left.send_replace(true);
                report_left.closed().await;
            }),
        }
    })?;
    Ok((started.recv().map_err(std::io::Error::other)??, has_left))
}
