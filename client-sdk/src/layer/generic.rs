//! A layer for any service.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tower::{BoxError, Layer, Service};

use super::take_ready;
use crate::{Bulkhead, RunError, call::BoxFuture};

type Select<R> = Arc<dyn Fn(&R, Bulkhead) -> Bulkhead + Send + Sync>;

/// Holds a permit from each call until its response. For HTTP and gRPC use [`HttpLayer`](super::HttpLayer), which
/// holds it through the body.
///
/// Errors are boxed, as is usual in tower: a [`Refusal`](crate::Refusal), an [`Abort`](crate::Abort), or the inner
/// service's own.
pub struct BulkheadLayer<Request> {
    bulkhead: Bulkhead,
    select: Option<Select<Request>>,
    finish_abandoned: Option<Duration>,
}

/// What [`BulkheadLayer`] makes.
pub struct BulkheadService<S, Request> {
    inner: S,
    layer: BulkheadLayer<Request>,
}

impl<Request> BulkheadLayer<Request> {
    /// Calls have the bulkhead's class, queue and timeout.
    pub fn new(bulkhead: Bulkhead) -> Self {
        Self { bulkhead, select: None, finish_abandoned: None }
    }

    /// Adjusts the bulkhead for each request: its class, key, wait or deadline.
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

impl<S, Request> Layer<S> for BulkheadLayer<Request> {
    type Service = BulkheadService<S, Request>;

    fn layer(&self, inner: S) -> Self::Service {
        BulkheadService { inner, layer: self.clone() }
    }
}

impl<S, Request> Service<Request> for BulkheadService<S, Request>
where
    S: Service<Request, Error: Into<BoxError>, Future: Send + 'static> + Clone + Send + 'static,
    Request: Send + 'static,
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
        let finish_abandoned = self.layer.finish_abandoned;
        Box::pin(async move {
            match bulkhead.start(finish_abandoned, move || inner.call(request), |_| Box::pin(async {})).await
            {
                Ok((response, call)) => {
                    drop(call.complete());
                    response.map_err(Into::into)
                }
                Err(RunError::Refused(refusal)) => Err(refusal.into()),
                Err(RunError::Aborted(abort)) => Err(abort.into()),
            }
        })
    }
}

impl<Request> Clone for BulkheadLayer<Request> {
    fn clone(&self) -> Self {
        Self { bulkhead: self.bulkhead.clone(), select: self.select.clone(), ..*self }
    }
}

impl<S: Clone, Request> Clone for BulkheadService<S, Request> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<Request> fmt::Debug for BulkheadLayer<Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkheadLayer").field("bulkhead", &self.bulkhead).finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, Request> fmt::Debug for BulkheadService<S, Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkheadService").field("inner", &self.inner).field("layer", &self.layer).finish()
    }
}
