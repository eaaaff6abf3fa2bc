//! A layer for HTTP and gRPC.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE, request::Parts,
    response,
};
use http_body::Body;
use tower::{BoxError, Layer, Service};

use super::{
    HttpBody,
    body::{Supervision, drain},
    costs::{settle_from, with_cost_from},
    replies, take_ready,
    unread::Unread,
};
use crate::{Bulkhead, Outcome, Permit, call::BoxFuture, outcome::PUSHBACK_STATUSES};

const GRPC_TIMEOUT: &str = "grpc-timeout";
/// gRPC allows eight digits.
const MAX_TIMEOUT_VALUE: u128 = 99_999_999;

type Select = Arc<dyn Fn(&Parts, Bulkhead) -> Bulkhead + Send + Sync>;
type Classifier = Arc<dyn Fn(&response::Parts) -> Option<Outcome> + Send + Sync>;

/// Holds a permit from before the request's body is read until the response's body has ended or is dropped.
///
/// A refusal, a timeout or a lost lease becomes a response, which has the [`Refusal`](crate::Refusal) or the
/// [`Abort`](crate::Abort) among its extensions. The bulkhead's timeout runs until the response's head, and then
/// between chunks. A request whose content type is gRPC's is answered with a gRPC status, and its `grpc-timeout`
/// is its deadline.
///
/// Each call's [`Outcome`] is read from the response's status and headers, or from gRPC's trailers.
///
/// The body of a refused request is read and thrown away, up to 64 MiB and 30 s, so that a caller that is still
/// sending gets its answer. That needs the body to be axum's or hyper's, so put this outside any layer that wraps it.
///
/// After `101 Switching Protocols` the permit is among the response's extensions, as an `Arc<Permit>`. Keep it for
/// as long as the upgraded connection should count.
#[derive(Clone)]
pub struct HttpLayer {
    bulkhead: Bulkhead,
    select: Option<Select>,
    finish_abandoned: Option<Duration>,
    full_status: StatusCode,
    /// `None` for the defaults, so that most calls have no more to clone.
    reading: Option<Arc<Reading>>,
}

/// How outcomes and costs are read.
#[derive(Clone)]
struct Reading {
    pushback_statuses: Vec<StatusCode>,
    classifier: Option<Classifier>,
    cost_header: Option<HeaderName>,
    settle_header: Option<HeaderName>,
}

/// The layer for tonic's servers and channels. It is the same one, since it knows a gRPC request when it sees it.
pub type GrpcLayer = HttpLayer;

/// What [`HttpLayer`] makes.
#[derive(Clone, Debug)]
pub struct HttpService<S> {
    inner: S,
    layer: HttpLayer,
}

impl HttpLayer {
    /// Requests have the bulkhead's class, queue and timeout. No header sets a class or a key.
    pub fn new(bulkhead: Bulkhead) -> Self {
        Self {
            bulkhead,
            select: None,
            finish_abandoned: None,
            full_status: StatusCode::TOO_MANY_REQUESTS,
            reading: None,
        }
    }

    /// Adjusts the bulkhead for each request: its class, key, cost, wait or deadline.
    ///
    /// A caller that can choose its own class or key can take anyone's permits, so use what has been authenticated.
    #[must_use]
    pub fn select(self, select: impl Fn(&Parts, Bulkhead) -> Bulkhead + Send + Sync + 'static) -> Self {
        Self { select: Some(Arc::new(select)), ..self }
    }

    /// Lets an abandoned call run on, as [`Bulkhead::run_detached`] does. What is left of its body is read and
    /// thrown away.
    #[must_use]
    pub fn finish_abandoned(self, at_most: Duration) -> Self {
        Self { finish_abandoned: Some(at_most), ..self }
    }

    /// The HTTP status for `full`, `queue_full` and `wait_timeout`. By default 429.
    #[must_use]
    pub fn full_status(self, full_status: StatusCode) -> Self {
        Self { full_status, ..self }
    }

    /// The HTTP statuses with which the vendor pushes back. By default 429 and 503.
    #[must_use]
    pub fn pushback_statuses(self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        let reading = Reading { pushback_statuses: statuses.into_iter().collect(), ..self.reading() };
        Self { reading: Some(reading.into()), ..self }
    }

    /// Reads the outcome from a response's head, for a vendor that pushes back in its own way. Where `classify` gives
    /// `None`, the response is read as usual.
    #[must_use]
    pub fn classify(
        self,
        classify: impl Fn(&response::Parts) -> Option<Outcome> + Send + Sync + 'static,
    ) -> Self {
        let reading = Reading { classifier: Some(Arc::new(classify)), ..self.reading() };
        Self { reading: Some(reading.into()), ..self }
    }

    /// Takes each call's [cost](Bulkhead::with_cost) from this request header. A request without it has the bulkhead's
    /// cost, and one with anything but a whole number is refused with [`InvalidCost`](crate::Reason::InvalidCost).
    ///
    /// A caller that can state its own cost can understate it, so use a header that you trust.
    #[must_use]
    pub fn cost_header(self, name: HeaderName) -> Self {
        Self { reading: Some(Reading { cost_header: Some(name), ..self.reading() }.into()), ..self }
    }

    /// [Settles](Permit::settle) each call at the whole number in this header or trailer of its response, if there is one.
    #[must_use]
    pub fn settle_header(self, name: HeaderName) -> Self {
        Self { reading: Some(Reading { settle_header: Some(name), ..self.reading() }.into()), ..self }
    }

    fn reading(&self) -> Reading {
        let default = || Reading {
            pushback_statuses: PUSHBACK_STATUSES.into(),
            classifier: None,
            cost_header: None,
            settle_header: None,
        };
        self.reading.as_deref().cloned().unwrap_or_else(default)
    }
}

impl<S> Layer<S> for HttpLayer {
    type Service = HttpService<S>;

    fn layer(&self, inner: S) -> HttpService<S> {
        HttpService { inner, layer: self.clone() }
    }
}

impl<S, RequestBody, ResponseBody> Service<Request<RequestBody>> for HttpService<S>
where
    S: Service<Request<RequestBody>, Response = Response<ResponseBody>, Future: Send + 'static>
        + Clone
        + Send
        + 'static,
    RequestBody: Send + 'static,
    ResponseBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<HttpBody<ResponseBody>>;
    type Error = S::Error;
    type Future = BoxFuture<Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        let (mut inner, mut bulkhead) = (take_ready(&mut self.inner), self.layer.bulkhead.clone());
        let HttpLayer { finish_abandoned, full_status, .. } = self.layer;
        let reading = self.layer.reading.clone();
        let (head, body) = request.into_parts();
        if let Some(select) = &self.layer.select {
            bulkhead = select(&head, bulkhead);
        }
        if let Some(name) = reading.as_ref().and_then(|it| it.cost_header.as_ref()) {
            bulkhead = with_cost_from(&head.headers, name, bulkhead);
        }
        let grpc = is_grpc(&head.headers);
        let callers_deadline =
            grpc.then(|| Instant::now().checked_add(grpc_timeout(&head.headers)?)).flatten();
        bulkhead.deadline = bulkhead.deadline.into_iter().chain(callers_deadline).min();

        Box::pin(async move {
            let mut unsent = Some((head, body));
            let send = |permit: &Permit| {
                let (mut head, body) = unsent.take().expect("a call is sent once");
                // The time spent waiting is no longer the next hop's to use.
                let left =
                    callers_deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
                if let Some(value) = left.and_then(timeout_value) {
                    head.headers.insert(GRPC_TIMEOUT, value);
                }
                permit.send_notice().map(|notice| head.extensions.insert(notice));
                inner.call(Request::from_parts(head, body))
            };
            let use_up = |response: Result<Response<ResponseBody>, _>| {
                drain(response.ok().map(|it| Box::pin(it.into_body())))
            };
            let (response, mut call) = match bulkhead.start(finish_abandoned, send, use_up).await {
                Ok(started) => started,
                Err(error) => {
                    let mut response = replies::for_error(error, grpc, full_status);
                    // gRPC's clients expect the stream to be reset.
                    let unread = unsent
                        .filter(|_| !grpc)
                        .and_then(|(head, body)| Unread::of(&head, body, &mut response, bulkhead));
                    return Ok(response.map(|bytes| HttpBody::refusal(bytes, unread)));
                }
            };
            call.is_answered = true;
            let mut reads_trailers = grpc;
            let settle_header = reading.as_ref().and_then(|it| it.settle_header.clone());
            let response = response.map(|response| {
                let (head, body) = response.into_parts();
                let chosen = reading.as_ref().and_then(|it| it.classifier.as_ref()?(&head));
                let statuses = reading.as_ref().map_or(&PUSHBACK_STATUSES[..], |it| &it.pushback_statuses);
                reads_trailers &= chosen.is_none();
                // A body can still fail, or time out.
                match chosen.unwrap_or_else(|| Outcome::of_head(head.status, &head.headers, statuses)) {
                    Outcome::Ok => {}
                    outcome => call.permit().record(outcome),
                }
                settle_from(&head.headers, settle_header.as_ref(), call.permit());
                Response::from_parts(head, body)
            });
            match response {
                Ok(mut response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                    response.extensions_mut().insert(Arc::new(call.complete()));
                    Ok(response.map(|_| HttpBody::fixed(Bytes::new())))
                }
                Ok(response) => Ok(response.map(|body| {
                    HttpBody::supervised(
                        body,
                        call,
                        Supervision { bulkhead, finish_abandoned, grpc, reads_trailers, settle_header },
                    )
                })),
                // The request may have been sent, and its connection only just closed.
                Err(error) => {
                    call.complete_with_linger();
                    Err(error)
                }
            }
        })
    }
}

/// Not gRPC-Web, whose trailers travel in the body.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    let subtype =
        headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    matches!(subtype, Some([] | [b'+' | b';', ..]))
}

/// A malformed one is left for the other side to refuse.
fn grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(GRPC_TIMEOUT)?.to_str().ok()?;
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3_600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

/// `None` for a timeout so long that the wait makes no difference to it.
fn timeout_value(left: Duration) -> Option<HeaderValue> {
    let (value, unit) = [(left.as_micros(), 'u'), (left.as_millis(), 'm')]
        .into_iter()
        .find(|(value, _)| *value <= MAX_TIMEOUT_VALUE)?;
    format!("{}{unit}", value.max(1)).try_into().ok()
}

impl fmt::Debug for HttpLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpLayer").field("bulkhead", &self.bulkhead).finish_non_exhaustive()
    }
}
