//! A future that the host polls.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use fleetcap_agent::lock::Mutex;
use fleetcap_fork::Private;

use super::{Queue, queue::Tokens};
use crate::call::BoxFuture;

/// After a poll that is pending, its token comes on its queue when it is worth polling again. Dropping it cancels it.
pub struct Task<T>(Private<Running<T>>);

struct Running<T> {
    /// `None` once it has given its result.
    future: Mutex<Option<BoxFuture<T>>>,
    notice: Arc<Notice>,
}

struct Notice {
    tokens: Arc<Tokens>,
    token: u64,
    is_sent: AtomicBool,
}

/// The task was begun before a fork, and belongs to the parent.
#[derive(Debug, thiserror::Error)]
#[error("this wait began before a fork, and belongs to the parent process")]
pub struct Inherited;

impl<T> Task<T> {
    pub fn new(queue: &Queue, token: u64, future: impl Future<Output = T> + Send + 'static) -> Self {
        let notice =
            Arc::new(Notice { tokens: queue.tokens().clone(), token, is_sent: AtomicBool::new(false) });
        Self(Private::new(Running { future: Mutex::new(Some(Box::pin(future))), notice }))
    }

    /// It is ready with `None` if an earlier poll took the result.
    pub fn poll(&self) -> Result<Poll<Option<T>>, Inherited> {
        let Running { future, notice } = self.0.get().ok_or(Inherited)?;
        let mut slot = future.lock();
        let Some(future) = &mut *slot else { return Ok(Poll::Ready(None)) };
        notice.is_sent.store(false, SeqCst);
        let polled = future.as_mut().poll(&mut Context::from_waker(&Waker::from(notice.clone())));
        slot.take_if(|_| polled.is_ready());
        Ok(polled.map(Some))
    }
}

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        if !self.is_sent.swap(true, SeqCst) {
            self.tokens.push(self.token);
        }
    }
}
