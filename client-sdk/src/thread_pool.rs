//! The kind of bulkhead that runs blocking closures on threads of its own.

use std::{
    fmt, io,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, mpsc},
};

use fleetcap_agent::{
    admission::{Source, Tickets},
    clock::{Clock, SystemClock},
    lock::Mutex,
    pool::{LocalCap, Refusal},
};
use fleetcap_fork::PerProcess;
use tokio::sync::oneshot;

use crate::{Abort, Bulkhead, ConfigError, Outcome, Permit, RunError, builder::error};

const MAX_THREADS: u32 = 10_000;

type Job = Box<dyn FnOnce() + Send>;

/// Runs blocking closures on a fixed number of threads, each under a permit. It is cheap to clone.
///
/// A caller that times out walks away, and the closure keeps its thread and its permit until it really returns.
/// Nothing can cancel a closure, so have it check [`Permit::is_lost`], or set the limit's `grace` to the longest one.
/// A dead pod's permits then stay unusable for that long.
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
    threads: Arc<PerProcess<Threads>>,
}

struct Threads {
    count: u32,
    /// One permit for each thread, so a job never waits in the channel.
    free: Source,
    jobs: mpsc::Sender<Job>,
}

impl Threads {
    fn start(count: u32) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..count {
            let queue = queue.clone();
            let next = move || queue.lock().recv().ok();
            let thread = std::thread::Builder::new().name("fleetcap-pool".into());
            thread.spawn(|| std::iter::from_fn(next).for_each(|job| job()))?;
        }
        Ok(Self { count, free: Source::Local(Arc::new(LocalCap::new(count))), jobs })
    }

    /// For a forked child, which has none of these.
    fn start_again(&self) -> Self {
        Self::start(self.count).unwrap_or_else(|problem| {
            tracing::error!(%problem, "cannot start a pool's threads after a fork; its calls are refused");
            Self { count: self.count, free: Source::Invalid(Refusal::ShuttingDown), jobs: mpsc::channel().0 }
        })
    }
}

/// Free again when it is dropped.
struct ReservedThread {
    source: Source,
    tickets: Option<Tickets>,
}

impl Drop for ReservedThread {
    fn drop(&mut self) {
        self.tickets.take().map(|tickets| self.source.release(tickets, &SystemClock));
    }
}

impl Bulkhead {
    /// Starts threads for calls through this handle, with its queue and timeout. They end when the last clone of
    /// the pool is dropped and their closures have returned.
    pub fn thread_pool(&self, threads: u32) -> Result<ThreadPool, ConfigError> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(error("threads", format!("{threads} is not allowed; use 1 to {MAX_THREADS}")));
        }
        let threads = Threads::start(threads).map_err(|problem| error("threads", problem))?;
        Ok(ThreadPool { bulkhead: self.clone(), threads: Arc::new(PerProcess::new(threads)) })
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
        let threads = self.threads.get(Threads::start_again);
        let thread = ReservedThread {
            tickets: Some(bulkhead.admit(&threads.free).await?),
            source: threads.free.clone(),
        };
        let max_wait = bulkhead.waits.max_wait.saturating_sub(SystemClock.now().since(began));
        let mut call = bulkhead.clone().with_max_wait(max_wait).begin().await?;
        call.runs_on = true;
        let time = bulkhead.time_to_run();

        let (loss, (reply, mut replied)) = (call.permit().watch_loss(), oneshot::channel());
        let (give_up, mut given_up) = oneshot::channel();
        let dispatcher = tracing::dispatcher::get_default(Clone::clone);
        let job = move || {
            if call.permit().is_lost() {
                call.note_abort(Abort::LeaseLost, time);
                return;
            }
            let in_span = || call.span.in_scope(|| work(call.permit()));
            let output =
                catch_unwind(AssertUnwindSafe(|| tracing::dispatcher::with_default(&dispatcher, in_span)));
            given_up.try_recv().into_iter().for_each(|abort| _ = call.note_abort(abort, time));
            call.permit().record(if output.is_ok() { Outcome::Ok } else { Outcome::Failed });
            // Before the reply, so that the caller's next call finds both free.
            drop((output.is_ok().then(|| call.complete()), thread));
            drop(reply.send(output));
        };
        // The threads outlive every sender.
        let _ = threads.jobs.send(Box::new(job));

        let abort = tokio::select! {
            biased;
            Ok(output) = &mut replied => return Ok(output.unwrap_or_else(|panic| resume_unwind(panic))),
            () = loss.lost() => Abort::LeaseLost,
            () = bulkhead.state().timers.sleep_if(time) => Abort::TimedOut,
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
