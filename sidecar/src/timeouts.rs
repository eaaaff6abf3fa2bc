//! Tells the operator when a route's timeout cuts calls short. Callers retry, and so hide it.

use std::{sync::Arc, time::Duration};

use fleetcap_sdk::{Abort, layer::HttpBody};
use http::Response;
use http_body_util::BodyExt;

use crate::{
    config,
    replies::{AnyBody, Reply},
    throttle::Throttle,
};

pub struct TimeoutWarning {
    limit: String,
    timeout: Duration,
    finish_abandoned: Option<Duration>,
    throttle: Throttle,
}

impl TimeoutWarning {
    pub fn new(route: &config::Route) -> Arc<Self> {
        Arc::new(Self {
            limit: route.limit.clone(),
            timeout: route.timeout.unwrap_or_default(),
            finish_abandoned: route.finish_abandoned,
            throttle: Throttle::default(),
        })
    }

    /// Warns if the call has timed out, or does so in the middle of its body.
    pub fn watch(self: &Arc<Self>, response: Response<HttpBody<AnyBody>>) -> Reply {
        if response.extensions().get() == Some(&Abort::TimedOut) {
            self.warn();
        }
        let (on_trailers, on_error) = (self.clone(), self.clone());
        response.map(|body| {
            body.inspect_frame(move |frame| {
                let abort = frame.trailers_ref().and_then(|trailers| trailers.get("fleetcap-aborted"));
                if abort.is_some_and(|abort| abort == Abort::TimedOut.as_str()) {
                    on_trailers.warn();
                }
            })
            .inspect_err(move |error| {
                if error.downcast_ref() == Some(&Abort::TimedOut) {
                    on_error.warn();
                }
            })
            .boxed_unsync()
        })
    }

    fn warn(&self) {
        if !self.throttle.allows() {
            return;
        }
        let (limit, timeout) = (&self.limit, self.timeout);
        match self.finish_abandoned {
            None => tracing::warn!(
                limit,
                "a call ran past the route's timeout of {timeout:?}, and was cut short. If the upstream works on, it \
                 can see more calls than the cap: raise timeout, or set finish_abandoned to keep the permit meanwhile"
            ),
            Some(at_most) => tracing::warn!(
                limit,
                "a call ran past the route's timeout of {timeout:?}, and its caller gets no answer: raise timeout. \
                 By finish_abandoned it keeps its permit for up to {at_most:?} more"
            ),
        }
    }
}
