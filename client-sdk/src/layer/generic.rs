//! A layer for any service.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tower::{BoxError, Layer, Service};

use super::take_ready;
use crate::{Bulkhead, Outcome, RunError, call::BoxFuture};

type Select<R> = Arc<dyn Fn(&R, Bulkhead) -> Bulkhead + Send + Sync>;

/// Holds a permit from each call until its response. For HTTP and gRPC use [`HttpLayer`](super::HttpLayer), which
/// holds it through the body.
///
/// Errors are boxed, as is usual in tower: a [`Refusal`](crate::Refusal), an [`Abort`](crate::Abort), or the inner
/// service's own. Those of the inner service count as [`Outcome::Failed`], unless it is [classified](Self::classify).
pub struct BulkheadLayer<Request, C = ()> {
    bulkhead: Bulkhead,
    select: Option<Select<Request>>,
    finish_abandoned: Option<Duration>,
    classifier: C,
}

/// What [`BulkheadLayer`] makes.
pub struct BulkheadService<S, Request, C = ()> {
    inner: S,
    layer: BulkheadLayer<Request, C>,
}

/// What [`BulkheadLayer::classify`] takes: any function from a service's result to an [`Outcome`].
pub trait Classify<Response, Error> {
    /// What the vendor made of the call.
    fn classify(&self, result: &Result<Response, Error>) -> Outcome;
}

impl<Response, Error> Classify<Response, Error> for () {
    fn classify(&self, result: &Result<Response, Error>) -> Outcome {
        if result.is_ok() { Outcome::Ok } else { Outcome::Failed }
    }
}

impl<Response, Error, F: Fn(&Result<Response, Error>) -> Outcome> Classify<Response, Error> for F {
    fn classify(&self, result: &Result<Response, Error>) -> Outcome {
        self(result)
    }
}

impl<Request> BulkheadLayer<Request> {
    /// Calls have the bulkhead's class, queue and timeout.
    pub fn new(bulkhead: Bulkhead) -> Self {
        Self { bulkhead, select: None, finish_abandoned: None, classifier: () }
    }

    /// Says what the vendor made of each call, from the inner service's result.
    #[must_use]
    pub fn classify<Response, Error, C>(self, classifier: C) -> BulkheadLayer<Request, C>
    where
        C: Fn(&Result<Response, Error>) -> Outcome,
    {
        let Self { bulkhead, select, finish_abandoned, classifier: () } = self;
        BulkheadLayer { bulkhead, select, finish_abandoned, classifier }
    }
}

impl<Request, C> BulkheadLayer<Request, C> {
    /// Adjusts the bulkhead for each request: its class, key, cost, wait or deadline.
    #[must_use]
    pub fn select(self, select: impl Fn(&Request, Bulkhead) -> Bulkhead + Send + Sync + 'static) -> Self {
        Self { select: Some(Arc::new(select)), ..self }
    }

    /// Lets an abandoned call run on, as [`Bulkhead::run_detached`] does.
    #[must_use]
    pub fn finish_abandoned(self, at_most: Duration) -> Self {
        Self { finish_abandoned: Some(at_most), ..self }
    }
}

impl<S, Request, C: Clone> Layer<S> for BulkheadLayer<Request, C> {
    type Service = BulkheadService<S, Request, C>;

    fn layer(&self, inner: S) -> Self::Service {
        BulkheadService { inner, layer: self.clone() }
    }
}

impl<S, Request, C> Service<Request> for BulkheadService<S, Request, C>
where
    S: Service<Request, Error: Into<BoxError>, Future: Send + 'static> + Clone + Send + 'static,
    Request: Send + 'static,
    C: Classify<S::Response, S::Error> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let (mut inner, mut bulkhead) = (take_ready(&mut self.inner), self.layer.bulkhead.clone());
        if let Some(select) = &self.layer.select {
            bulkhead = select(&request, bulkhead);
        }
        let (finish_abandoned, classifier) = (self.layer.finish_abandoned, self.layer.classifier.clone());
        Box::pin(async move {
            match bulkhead.start(finish_abandoned, move |_| inner.call(request), |_| Box::pin(async {})).await
            {
                Ok((response, call)) => {
                    call.permit().record(classifier.classify(&response));
                    drop(call.complete());
                    response.map_err(Into::into)
                }
                Err(RunError::Refused(refusal)) => Err(refusal.into()),
                Err(RunError::Aborted(abort)) => Err(abort.into()),
            }
        })
    }
}

impl<Request, C: Clone> Clone for BulkheadLayer<Request, C> {
    fn clone(&self) -> Self {
        Self {
            bulkhead: self.bulkhead.clone(),
            select: self.select.clone(),
            classifier: self.classifier.clone(),
            ..*self
        }
    }
}

impl<S: Clone, Request, C: Clone> Clone for BulkheadService<S, Request, C> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<Request, C> fmt::Debug for BulkheadLayer<Request, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkheadLayer").field("bulkhead", &self.bulkhead).finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, Request, C> fmt::Debug for BulkheadService<S, Request, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkheadService").field("inner", &self.inner).field("layer", &self.layer).finish()
    }
}
