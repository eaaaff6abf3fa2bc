//! Carries an upgraded connection, such as a WebSocket, under its permit.

use std::{future::pending, io, sync::Arc, time::Duration};

use fleetcap_sdk::Permit;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    sync::Notify,
    time::{sleep, timeout},
};

const BUFFER_BYTES: usize = 8 * 1024;

pub struct Tunnel {
    pub caller: OnUpgrade,
    pub upstream: OnUpgrade,
    pub permit: Arc<Permit>,
    pub idle_timeout: Option<Duration>,
    pub cancel_linger: Duration,
}

impl Tunnel {
    pub async fn run(self) {
        let progress = Notify::new();
        let carry = async {
            let (caller, upstream) =
                tokio::try_join!(self.caller, self.upstream).map_err(io::Error::other)?;
            let ((from_caller, to_caller), (from_upstream, to_upstream)) =
                (split(TokioIo::new(caller)), split(TokioIo::new(upstream)));
            tokio::try_join!(
                pump(from_caller, to_upstream, &progress),
                pump(from_upstream, to_caller, &progress)
            )
        };
        let stalled = async {
            let Some(patience) = self.idle_timeout else { return pending().await };
            while timeout(patience, progress.notified()).await.is_ok() {}
        };
        let closed_by_both = tokio::select! {
            biased;
            () = self.permit.lost() => false,
            outcome = carry => outcome.is_ok(),
            () = stalled => false,
        };
        if !closed_by_both {
            sleep(self.cancel_linger).await;
        }
    }
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    progress: &Notify,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
        progress.notify_one();
    }
    to.shutdown().await
}
