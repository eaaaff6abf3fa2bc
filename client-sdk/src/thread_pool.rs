//! The kind of bulkhead that runs blocking closures on threads of its own.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex, PoisonError, mpsc},
};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    pool::Pool,
};
use tokio::sync::oneshot;

use crate::{
    Abort, Bulkhead, ConfigError, Permit, Reason, RunError, builder::error, limit::local_pool, permit::Seat,
};

const MAX_THREADS: u32 = 10_000;

type Job = Box<dyn FnOnce() + Send>;

/// Runs blocking closures on a fixed number of threads, each under a permit. It is cheap to clone.
///
/// A caller that times out walks away, and the closure keeps its thread and its permit until it really returns.
/// Nothing can cancel a closure, so set the limit's `grace` to the longest one, or have it check
/// [`Permit::is_lost`].
///
/// ```
/// # let client = fleetcap_sdk::Client::builder().local_cap("mainframe", 4).build_local()?;
/// let mainframe = client.bulkhead("mainframe").thread_pool(4)?;
/// assert_eq!(mainframe.run_blocking(|_permit| 6 * 7)?, 42);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct ThreadPool {
    bulkhead: Bulkhead,
    /// One permit for each thread, so a job never waits in the channel.
    seats: Arc<Pool>,
    jobs: mpsc::Sender<Job>,
}

impl Bulkhead {
    /// Starts threads for calls through this handle, with its queue and timeout. They end when the last clone of
    /// the pool is dropped and their closures have returned.
    pub fn thread_pool(&self, threads: u32) -> Result<ThreadPool, ConfigError> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(error("threads", format!("{threads} is not allowed; use 1 to {MAX_THREADS}")));
        }
        let (limit, (jobs, queue)) = (self.limit.gate().limit(), mpsc::channel::<Job>());
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..threads {
            let queue = queue.clone();
            let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            let thread = std::thread::Builder::new().name("fleetcap-pool".into());
            thread
                .spawn(|| std::iter::from_fn(next).for_each(|job| job()))
                .map_err(|problem| error("threads", problem))?;
        }
        Ok(ThreadPool { bulkhead: self.clone(), seats: local_pool(limit, threads), jobs })
    }
}

impl ThreadPool {
    /// The same threads, for calls through another handle: one with a key or a deadline, for instance.
    #[must_use]
    pub fn with_bulkhead(self, bulkhead: Bulkhead) -> Self {
        Self { bulkhead, ..self }
    }

    /// Runs a closure once there is a thread and a permit for it, in the caller's tracing span.
    ///
    /// If the closure panics, so does this. Cancelling it once the closure has started only stops the waiting.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Permit) -> T + Send + 'static,
    ) -> Result<T, RunError> {
        let (bulkhead, began) = (&self.bulkhead, SystemClock.now());
        let ticket = tokio::select! {
            biased;
            ticket = bulkhead.wait_in(&self.seats, began, false) => ticket,
            () = bulkhead.source.timers.sleep_if(bulkhead.time_to_spare()) => Err(Reason::Deadline),
        };
        let seat =
            Seat { ticket: ticket.map_err(|reason| bulkhead.refuse(reason))?, pool: self.seats.clone() };
        let max_wait = bulkhead.patience.max_wait.saturating_sub(SystemClock.now().since(began));
        let mut call = bulkhead.clone().with_max_wait(max_wait).begin().await?;

        let (loss, (reply, mut replied)) = (call.permit().loss_signal(), oneshot::channel());
        let (give_up, mut given_up) = oneshot::channel();
        let dispatcher = tracing::dispatcher::get_default(Clone::clone);
        let job = move || {
            if call.permit().is_lost() {
                call.note_abort(Abort::LeaseLost);
                return;
            }
            let in_span = || call.span.in_scope(|| work(call.permit()));
            let output =
                catch_unwind(AssertUnwindSafe(|| tracing::dispatcher::with_default(&dispatcher, in_span)));
            given_up.try_recv().into_iter().for_each(|abort| _ = call.note_abort(abort));
            // Before the reply, so that the caller's next call finds both free.
            drop((output.is_ok().then(|| call.complete()), seat));
            drop(reply.send(output));
        };
        // The threads outlive every sender.
        let _ = self.jobs.send(Box::new(job));

        let abort = tokio::select! {
            biased;
            Ok(output) = &mut replied => return Ok(output.unwrap_or_else(|panic| resume_unwind(panic))),
            () = loss.lost() => Abort::LeaseLost,
            () = bulkhead.source.timers.sleep_if(bulkhead.time_to_run()) => Abort::TimedOut,
        };
        let _ = give_up.send(abort);
        Err(abort.into())
    }

    /// [`run`](Self::run) for code that has no async runtime. It blocks the thread.
    pub fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Permit) -> T + Send + 'static,
    ) -> Result<T, RunError> {
        pollster::block_on(self.run(work))
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPool").field("bulkhead", &self.bulkhead).finish_non_exhaustive()
    }
}
