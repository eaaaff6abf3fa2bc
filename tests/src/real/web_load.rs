//! A vendor and its callers as programs of their own, for the Kubernetes tests.
//!
//! Callers report each call that fails to the vendor, so that it is counted even if their pod is then deleted.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::{extract::Path, routing::any};
use parking_lot::Mutex;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
    time::sleep,
};

use super::web::{WebServer, WebVendor, get, header, read_body, web_client};

pub const SUBCOMMAND: &str = "test-web-load";

#[derive(clap::Parser)]
pub enum Args {
    /// `/counts` has `peak`, `completed`, and `failed` by reason.
    Vendor { listen: String },
    /// Each makes calls of 50 ms, one after another, until SIGTERM.
    Callers { workers: usize, sidecar_url: String, vendor_url: String },
}

pub async fn run(args: Args) {
    match args {
        Args::Vendor { listen } => serve(&listen).await,
        Args::Callers { workers, sidecar_url, vendor_url } => {
            let (mut stop, is_stopping) =
                (signal(SignalKind::terminate()).unwrap(), watch::Sender::new(false));
            let work = |_| call(sidecar_url.clone(), vendor_url.clone(), is_stopping.subscribe());
            let workers: JoinSet<_> = (0..workers).map(work).collect();
            stop.recv().await;
            is_stopping.send_replace(true);
            workers.join_all().await;
        }
    }
}

async fn serve(listen: &str) {
    let (vendor, failed) = (WebVendor::default(), Arc::<Mutex<BTreeMap<String, u64>>>::default());
    let (routes, noted) = (vendor.routes(), failed.clone());
    let note = async move |Path(reason)| *noted.lock().entry(reason).or_default() += 1;
    let counts = async move || {
        let counts = vendor.counts();
        serde_json::json!({ "peak": counts.peak, "completed": counts.completed, "failed": *failed.lock() })
            .to_string()
    };
    let _server = WebServer::start_at(
        listen,
        routes.route("/failed/{reason}", any(note)).route("/counts", any(counts)),
    )
    .await;
    std::future::pending().await
}

async fn call(sidecar_url: String, vendor_url: String, is_stopping: watch::Receiver<bool>) {
    let client = web_client();
    while !*is_stopping.borrow() {
        let reason = match client.request(get(&format!("{sidecar_url}/ms/50"))).await {
            Ok(response) if response.status() == 200 => match read_body(response).await {
                Some(_) => continue,
                None => "cut_short".into(),
            },
            Ok(response) => {
                let marks = ["fleetcap-rejected", "fleetcap-aborted", "fleetcap-error"];
                marks.iter().find_map(|name| header(&response, name)).unwrap_or("other").to_owned()
            }
            Err(_) => "no_sidecar".into(),
        };
        while client.request(get(&format!("{vendor_url}/failed/{reason}"))).await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
        sleep(Duration::from_millis(100)).await;
    }
}
