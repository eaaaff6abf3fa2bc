//! Timers on the client's own thread, so that callers need no tokio runtime.

use std::{future::pending, time::Duration};

use tokio::runtime::Handle;

#[derive(Clone)]
pub struct Timers {
    pub runtime: Handle,
    pub cancel_linger: Duration,
}

impl Timers {
    /// The client must outlive the wait.
    pub async fn sleep(&self, duration: Duration) {
        let sleep = {
            let _context = self.runtime.enter();
            tokio::time::sleep(duration)
        };
        sleep.await;
    }

    /// Never completes for `None`.
    pub async fn sleep_if(&self, duration: Option<Duration>) {
        match duration {
            Some(duration) => self.sleep(duration).await,
            None => pending().await,
        }
    }

    /// Drops a cancelled call's permit once the other side has had time to notice.
    pub fn linger(&self, permit: impl Send + 'static) {
        let linger = self.cancel_linger;
        self.runtime.spawn(async move {
            tokio::time::sleep(linger).await;
            drop(permit);
        });
    }
}

/// Where an application's own future is run once its caller has gone. Never the client's thread, which it could block.
pub struct Spawner(Option<Handle>);

impl Spawner {
    pub fn current() -> Self {
        Self(Handle::try_current().ok())
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        match &self.0 {
            Some(runtime) => drop(runtime.spawn(work)),
            // If there is no thread to be had, the work is dropped, and so cancelled.
            None => drop(std::thread::Builder::new().spawn(|| pollster::block_on(work))),
        }
    }
}
