//! Makes a call under a permit, and ends it when its time or its lease does.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::Duration,
};

use fleetcap_agent::pool::{self, Mishap};
use tracing::{Instrument, Span, field::Empty};

use crate::{Abort, Bulkhead, Outcome, Permit, Refusal, RunError, timers::Spawner};

pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A call under way. Unless it is [completed](Self::complete), its permit lingers.
pub struct Call {
    permit: Option<Permit>,
    pub span: Span,
    ending: Ending,
    /// The bulkhead's. A deadline can leave the call less.
    timeout: Option<Duration>,
    /// The vendor has begun to answer, so a caller that leaves has not given up on it.
    pub is_answered: bool,
    /// It keeps its permit when its caller has gone, until the vendor is done.
    pub runs_on: bool,
}

/// What fleetcap itself saw of a call.
#[derive(Clone, Copy)]
pub enum Ending {
    Completed,
    Cancelled,
    TimedOut,
    LeaseLost,
}

impl Ending {
    pub const NAMES: [&str; 4] = ["completed", "cancelled", "timed_out", "lease_lost"];
}

impl Call {
    #[inline]
    pub fn new(permit: Permit, span: Span, timeout: Option<Duration>) -> Self {
        let ending = Ending::Cancelled;
        Self { permit: Some(permit), span, ending, timeout, is_answered: false, runs_on: false }
    }

    pub fn permit(&self) -> &Permit {
        self.permit.as_ref().expect("it is taken only when the call is dropped")
    }

    /// `time` is how long the vendor had been given.
    pub fn note_abort(&mut self, abort: Abort, time: Option<Duration>) -> Abort {
        self.note_abort_as(abort, time.is_some() && time == self.timeout)
    }

    /// A timeout is a signal of the vendor's load only if the vendor had all of its usual time.
    pub fn note_abort_as(&mut self, abort: Abort, is_signal: bool) -> Abort {
        let timed_out = Mishap::TimedOut { is_signal, is_abandoned: !self.runs_on };
        let (ending, mishap) = match abort {
            Abort::TimedOut => (Ending::TimedOut, timed_out),
            Abort::LeaseLost => (Ending::LeaseLost, Mishap::Failed),
        };
        self.ending = ending;
        self.permit().record_mishap(Some(mishap));
        abort
    }

    /// To the vendor, a caller that gives up is the same as a timeout.
    fn note_caller_gone(&self) {
        let timed_out = Mishap::TimedOut { is_signal: false, is_abandoned: !self.runs_on };
        let mishap = if std::thread::panicking() { Mishap::Failed } else { timed_out };
        self.permit.iter().for_each(|permit| permit.record_mishap((!self.is_answered).then_some(mishap)));
    }

    /// The call has returned, though perhaps to a caller who had gone.
    pub fn complete(mut self) -> Permit {
        if matches!(self.ending, Ending::Cancelled) {
            self.ending = Ending::Completed;
        }
        self.end().expect("it is taken only here and when the call is dropped")
    }

    /// The call has failed in a way that the other side may not have noticed yet.
    pub fn complete_with_linger(mut self) {
        self.permit().record(Outcome::Failed);
        self.ending = Ending::Completed;
    }

    fn end(&mut self) -> Option<Permit> {
        let permit = self.permit.take()?;
        permit.state().metrics.calls[self.ending as usize].inc();
        self.span.record("outcome", Ending::NAMES[self.ending as usize]);
        Some(permit)
    }

    /// Polls `work` until it is done, or `time` is up, or the permit is lost.
    pub async fn supervise<F: Future + ?Sized>(
        &mut self,
        mut work: Pin<&mut F>,
        time: Option<Duration>,
    ) -> Result<F::Output, Abort> {
        let permit = self.permit();
        // After a pause this task can run before the link does, and the call must not get another turn.
        let guarded = poll_fn(|context| match permit.is_lost() {
            true => Poll::Ready(Err(Abort::LeaseLost)),
            false => self.span.in_scope(|| work.as_mut().poll(context).map(Ok)),
        });
        let outcome = tokio::select! {
            biased;
            outcome = guarded => outcome,
            () = permit.lost() => Err(Abort::LeaseLost),
            () = permit.state().timers.sleep_if(time) => Err(Abort::TimedOut),
        };
        outcome.map_err(|abort| self.note_abort(abort, time))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.note_caller_gone();
        if let Some(permit) = self.end().filter(|permit| permit.state().process.is_current()) {
            permit.state().timers.clone().linger(permit);
        }
    }
}

/// What becomes of a call whose caller has gone or timed out.
pub struct Aftercare {
    /// Keeps the client, and so its timers, alive.
    _bulkhead: Bulkhead,
    spawner: Spawner,
    at_most: Duration,
}

impl Aftercare {
    pub fn new(bulkhead: &Bulkhead, at_most: Duration) -> Self {
        Self { _bulkhead: bulkhead.clone(), spawner: Spawner::current(), at_most }
    }

    /// Runs what is left of a call, under its permit.
    pub fn finish(self, mut call: Call, mut rest: BoxFuture<()>) {
        let Self { _bulkhead, spawner, at_most } = self;
        call.note_caller_gone();
        spawner.spawn(async move {
            let outcome = call.supervise(rest.as_mut(), Some(at_most)).await;
            drop((rest, _bulkhead));
            if outcome.is_ok() {
                drop(call.complete());
            }
        });
    }
}

/// Hands a call to its aftercare, if it is dropped unfinished.
struct Attended<T: 'static> {
    /// The work is before the call, so that it is dropped first.
    running: Option<(BoxFuture<T>, Call)>,
    aftercare: Option<Aftercare>,
    use_up: fn(T) -> BoxFuture<()>,
}

impl<T: 'static> Drop for Attended<T> {
    fn drop(&mut self) {
        // A future that has panicked must not be polled again.
        let aftercare = self.aftercare.take().filter(|_| !std::thread::panicking());
        if let Some((aftercare, (work, call))) =
            aftercare.and_then(|aftercare| Some((aftercare, self.running.take()?)))
        {
            let use_up = self.use_up;
            aftercare.finish(
                call,
                Box::pin(async move {
                    let rest = use_up(work.await);
                    rest.await
                }),
            );
        }
    }
}

impl Bulkhead {
    /// Makes a call under a permit, and cancels it if it times out or the lease is lost.
    ///
    /// Whatever the call returns, its own errors too, is in `Ok`. Cancelling `run` cancels the call. A call that
    /// is cancelled, or panics, keeps its permit for the client's `cancel_linger`.
    ///
    /// ```no_run
    /// # use fleetcap_sdk::{Bulkhead, RunError};
    /// # async fn score() -> std::io::Result<u32> { Ok(0) }
    /// # async fn example(fraud: Bulkhead) {
    /// match fraud.run(score).await {
    ///     Ok(Ok(score)) => println!("scored {score}"),
    ///     Ok(Err(error)) => println!("the vendor failed: {error}"),
    ///     Err(RunError::Refused(refusal)) => println!("never called: {}", refusal.reason()),
    ///     Err(RunError::Aborted(abort)) => println!("{abort}"),
    /// }
    /// # }
    /// ```
    pub async fn run<F: Future>(&self, call: impl FnOnce() -> F) -> Result<F::Output, RunError> {
        self.run_classified(call, |_| Outcome::Ok).await
    }

    /// Like [`run`](Self::run), and `classify` says what the vendor made of the call.
    ///
    /// ```no_run
    /// # use fleetcap_sdk::{Bulkhead, Outcome, RunError};
    /// # async fn score() -> std::io::Result<http::Response<()>> { Ok(Default::default()) }
    /// # async fn example(fraud: Bulkhead) -> Result<(), RunError> {
    /// let response = fraud.run_classified(score, |result| match result {
    ///     Ok(response) => Outcome::of_response(response.status(), response.headers()),
    ///     Err(_) => Outcome::Failed,
    /// });
    /// let response = response.await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn run_classified<F: Future>(
        &self,
        call: impl FnOnce() -> F,
        classify: impl FnOnce(&F::Output) -> Outcome,
    ) -> Result<F::Output, RunError> {
        self.run_reporting(call, |output, permit| permit.record(classify(output))).await
    }

    /// Like [`run`](Self::run), and `report` gets the call's result and its permit, to [settle](Permit::settle) its cost
    /// or [record](Permit::record) its outcome.
    ///
    /// ```no_run
    /// # use fleetcap_sdk::{Bulkhead, RunError};
    /// # struct Answer { tokens: u32 }
    /// # async fn ask() -> Answer { Answer { tokens: 0 } }
    /// # async fn example(llm: Bulkhead) -> Result<(), RunError> {
    /// let answer = llm.with_cost(4_000).run_reporting(ask, |answer, permit| permit.settle(answer.tokens)).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn run_reporting<F: Future>(
        &self,
        call: impl FnOnce() -> F,
        report: impl FnOnce(&F::Output, &Permit),
    ) -> Result<F::Output, RunError> {
        let mut running = self.begin().await?;
        let work = pin!(running.span.in_scope(call));
        let output = running.supervise(work, self.time_to_run()).await?;
        report(&output, running.permit());
        drop(running.complete());
        Ok(output)
    }

    /// Like [`run`](Self::run), for a vendor that keeps working after a disconnect.
    ///
    /// If the call times out, or this is cancelled, the call runs on in the background for up to `at_most`, and
    /// keeps its permit. A lost lease still cancels it, so set the limit's `grace` to the longest call. A dead
    /// pod's permits then stay unusable for that long.
    pub async fn run_detached<F>(
        &self,
        at_most: Duration,
        call: impl FnOnce() -> F,
    ) -> Result<F::Output, RunError>
    where
        F: Future + Send + 'static,
    {
        let (output, running) = self.start(Some(at_most), |_| call(), |_| Box::pin(async {})).await?;
        drop(running.complete());
        Ok(output)
    }

    pub(crate) async fn begin(&self) -> Result<Call, Refusal> {
        let (limit, class) = (&*self.state().limit, self.state().class());
        let span = tracing::info_span!("fleetcap.call", limit, class, outcome = Empty);
        let permit = self.acquire().instrument(span.clone()).await;
        let permit = permit.and_then(|permit| {
            if permit.is_lost() { Err(self.refuse(pool::Refusal::NoLease)) } else { Ok(permit) }
        });
        let permit = permit.inspect_err(|refusal| _ = span.record("outcome", refusal.reason.as_str()))?;
        Ok(Call::new(permit, span, self.timeout))
    }

    /// Runs a call as far as its output. `use_up` does whatever is left of one that was abandoned.
    pub(crate) async fn start<F: Future + Send + 'static>(
        &self,
        finish_abandoned: Option<Duration>,
        call: impl FnOnce(&Permit) -> F,
        use_up: fn(F::Output) -> BoxFuture<()>,
    ) -> Result<(F::Output, Call), RunError> {
        let mut running = self.begin().await?;
        running.runs_on = finish_abandoned.is_some();
        let aftercare = finish_abandoned.map(|at_most| Aftercare::new(self, at_most));
        let mut attended = Attended { running: None, aftercare, use_up };
        let work = Box::pin(running.span.in_scope(|| call(running.permit())));
        let (work, running) = attended.running.insert((work, running));
        let output = running.supervise(work.as_mut(), self.time_to_run()).await?;
        Ok((output, attended.running.take().expect("it was just put there").1))
    }
}
