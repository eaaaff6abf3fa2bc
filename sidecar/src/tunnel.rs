//! Carries an upgraded connection, such as a WebSocket, under its permit.

use std::{future::pending, io, sync::Arc, time::Duration};

use bytes::Bytes;
use fleetcap_sdk::Permit;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{http1::Reader, socket::Socket};

const BUFFER_BYTES: usize = 8 * 1024;

/// Among the extensions of a `101 Switching Protocols`.
#[derive(Clone)]
pub struct Tunnel {
    pub upstream: Switched,
    pub permit: Arc<Permit>,
    pub idle_timeout: Option<Duration>,
    pub cancel_linger: Duration,
}

/// The upstream's side, as it leaves the upstream among the extensions of its `101`.
#[derive(Clone)]
pub struct Switched {
    pub socket: Socket,
    /// Of the new protocol.
    pub already_read: Bytes,
}

impl Tunnel {
    pub async fn run(self, caller: Reader) {
        let progress = Notify::new();
        let carry = async {
            let (Switched { socket: upstream, already_read }, Reader { socket: caller, buffer, .. }) =
                (self.upstream, caller);
            tokio::try_join!(
                pump(io::Cursor::new(buffer).chain(caller.clone()), upstream.clone(), &progress),
                pump(io::Cursor::new(already_read).chain(upstream), caller, &progress)
            )
        };
        let stalled = async {
            let Some(time_limit) = self.idle_timeout else { return pending().await };
            while timeout(time_limit, progress.notified()).await.is_ok() {}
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
