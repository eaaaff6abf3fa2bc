//! `fleetcap watch`.

mod picture;
mod screen;

use std::{
    convert::Infallible,
    error::Error,
    io::{self, Write},
    time::Duration,
};

use anyhow::anyhow;
use fleetcap_control_plane::json::reflect;
use fleetcap_proto::{
    LimitName,
    v1::{WatchLimitsRequest, WatchLimitsResponse, limit_service_client::LimitServiceClient},
};
use tokio::{sync::mpsc, time::sleep};
use tonic::Status;

pub use picture::Picture;
pub use screen::Screen;

use crate::{
    connection::{ClientArgs, ServerArgs, explain},
    output::{Format, printable},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const REDRAW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fleetcap watch fraud-vendor\n  fleetcap watch --output json")]
pub struct Args {
    /// Only this limit
    name: Option<LimitName>,
    #[command(flatten)]
    client: ClientArgs,
}

pub enum Update {
    /// `first` starts a new picture.
    Batch {
        batch: WatchLimitsResponse,
        first: bool,
    },
    Interrupted(String),
}

pub async fn run(Args { name, client: ClientArgs { server, output } }: Args) -> anyhow::Result<()> {
    output.refuse_yaml()?;
    let mut stop = std::pin::pin!(crate::signals::stop_requested()?);
    // A mistyped address should fail now; a later outage is sat out.
    server.connect().await?;
    let mut picture = Picture::new(name.clone());
    let mut updates = follow(server, name);
    let mut screen = Screen::new();
    loop {
        let update = tokio::select! {
            update = updates.recv() => update,
            () = sleep(REDRAW_INTERVAL), if screen.is_live() && output == Format::Table => None,
            () = &mut stop => return Ok(()),
        };
        match (output, update) {
            (Format::Json, Some(Update::Batch { batch, .. })) => {
                writeln!(io::stdout(), "{}", serde_json::to_string(&reflect(&batch))?)?;
            }
            (Format::Json, Some(Update::Interrupted(cause))) => {
                eprintln!("reconnecting: {}", printable(&cause))
            }
            (_, update) => {
                update.into_iter().for_each(|update| picture.update(update));
                screen.draw(&picture.render(screen.rows()))?;
            }
        }
    }
}

/// Watches through failovers, until the receiver is dropped.
pub fn follow(servers: ServerArgs, name: Option<LimitName>) -> mpsc::Receiver<Update> {
    let (updates, receiver) = mpsc::channel(1);
    let request = WatchLimitsRequest {
        name: name.map(|name| name.to_string()).unwrap_or_default(),
        ..Default::default()
    };
    tokio::spawn(async move {
        let mut said = String::new();
        while !updates.is_closed() {
            let Err(cause) = watch_once(&servers, request.clone(), &updates, &mut said).await;
            if std::mem::replace(&mut said, cause.to_string()) != said {
                let _ = updates.send(Update::Interrupted(said.clone())).await;
            }
            sleep(RETRY_INTERVAL).await;
        }
    });
    receiver
}

async fn watch_once(
    servers: &ServerArgs,
    request: WatchLimitsRequest,
    updates: &mpsc::Sender<Update>,
    interruption_said: &mut String,
) -> anyhow::Result<Infallible> {
    let mut service =
        LimitServiceClient::new(servers.connect().await.map_err(|_| {
            anyhow!("no node of the control plane answers at {}; still trying", servers.list())
        })?);
    let mut batches = service.watch_limits(request).await.map_err(explain_loss)?.into_inner();
    let mut first = true;
    while let Some(batch) = batches.message().await.map_err(explain_loss)? {
        interruption_said.clear();
        let update = Update::Batch { batch, first: std::mem::take(&mut first) };
        updates.send(update).await.map_err(|_| anyhow!("nobody is watching"))?;
    }
    anyhow::bail!("the node ended the watch")
}

/// How a connection broke is of no use to someone who watches.
fn explain_loss(status: Status) -> anyhow::Error {
    match status.source() {
        Some(_) => anyhow!("the control plane's node stopped answering; looking for another"),
        None => match status.message().strip_suffix("; watch again") {
            Some(cause) => anyhow!("{cause}; reconnecting"),
            None => explain(status),
        },
    }
}
