//! A route's HTTP/1.1 connections. hyper-util's pool, made for many hosts, costs each call a look-up and a task.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use http::Uri;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::client::legacy::connect::Connection;
use tower::{BoxError, ServiceExt};

use super::{BUFFER_BYTES, Connector, IDLE_TIMEOUT, bodies::RequestBody};

type Sender = SendRequest<RequestBody>;

pub struct Pool {
    connector: Connector,
    origin: Uri,
    /// With when each was last used, oldest first.
    idle: Mutex<Vec<(Sender, Instant)>>,
}

/// A connection that a call has. Unless it is given back, it is closed.
pub struct Lent {
    pub sender: Sender,
    pool: Arc<Pool>,
}

impl Pool {
    pub fn start(connector: Connector, origin: Uri) -> Arc<Self> {
        let pool = Arc::new(Self { connector, origin, idle: Mutex::default() });
        let reaped = Arc::downgrade(&pool);
        tokio::spawn(async move {
            while let Some(()) =
                reaped.upgrade().map(|pool| pool.idle().retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT))
            {
                tokio::time::sleep(IDLE_TIMEOUT / 8).await;
            }
        });
        pool
    }

    pub fn reuse(self: &Arc<Self>) -> Option<Lent> {
        let mut idle = self.idle();
        // One that is not ready has been closed, or is stuck in an upload that its response did not wait for.
        let (sender, _) = std::iter::from_fn(|| idle.pop()).find(|(sender, _)| sender.is_ready())?;
        Some(Lent { sender, pool: self.clone() })
    }

    /// `None` if the upstream chose HTTP/2.
    pub async fn connect(self: &Arc<Self>) -> Result<Option<Lent>, BoxError> {
        let socket = self.connector.clone().oneshot(self.origin.clone()).await?;
        if socket.connected().is_negotiated_h2() {
            return Ok(None);
        }
        let (sender, connection) = Builder::new().max_buf_size(BUFFER_BYTES).handshake(socket).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Some(Lent { sender, pool: self.clone() }))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Sender, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lent {
    /// Call it once the response has been read to its end.
    pub fn give_back(self) {
        self.pool.idle().push((self.sender, Instant::now()));
    }
}
