//! Sends a request on to one route's upstream, over that route's own connections.

mod dial;
mod directory;
mod http1;
mod http2;
mod replay;
mod tls;

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use anyhow::anyhow;
use bytes::Bytes;
use fleetcap_sdk::layer::internal::{SendNotice, is_grpc};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header::UPGRADE};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::BoxError;

use dial::{Dialer, Offer};
use replay::Replay;

use crate::{
    callers::RequestBody,
    config::{HttpVersion, Route, Upstream},
    headers,
    http1::Spelling,
    replies::{self, AnyBody, Reply},
    throttle::Throttle,
};

/// For the name, TCP, the proxy, TLS and HTTP/2's settings together. Sending again stops after this too.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Under the 5 s after which Node and Apache close an idle connection. A call that met that close could not be retried.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// The pause before a call is sent again doubles from the one to the other.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A server refuses streams when it is overloaded, so one call makes at most one new connection for that.
const REFUSALS_ON_ONE_CONNECTION: u32 = 4;
const MAX_REFUSALS: u32 = 12;

pub struct Forwarder {
    dialer: Arc<Dialer>,
    http1: Arc<http1::Pool>,
    http2: Arc<http2::Pool>,
    /// Whether TLS lets the upstream choose the protocol.
    negotiates: bool,
    /// By the settings, or by the upstream's own choice when it was last asked.
    uses_http2: AtomicBool,
    warning: Throttle,
}

/// The upstream gave no valid answer, but may have had the request.
pub struct Failed;

/// Among a response's extensions: a body that came whole with its head. The call is then over, and its permit needs
/// no task to watch over a slow reader.
#[derive(Clone)]
pub struct Whole(pub Bytes);

/// A request's head, as the upstream is to get it. It is passed in a box, since each future would hold a copy.
pub struct Head {
    pub method: Method,
    pub host: HeaderValue,
    /// A path and query.
    pub target: Bytes,
    pub headers: HeaderMap,
    pub spelling: Spelling,
    /// Set if the call is on a rate.
    pub notice: Option<SendNotice>,
}

enum Failure {
    NotSent(anyhow::Error),
    /// The upstream never began it, and the body cannot be sent again.
    NotKept,
    /// Its rate's permit may have gone to another call.
    TooLate,
    PerhapsSent(anyhow::Error),
}

impl Head {
    /// A connection can take longer than a rate's margin, so the permit cools from each send.
    fn note_send(&mut self) -> Result<(), Failure> {
        self.notice.iter_mut().try_for_each(SendNotice::give).or(Err(Failure::TooLate))
    }
}

impl Forwarder {
    pub fn new(upstream: &Upstream, route: &Route) -> anyhow::Result<Arc<Self>> {
        // A call that was never sent is told so, and not that it timed out.
        let connect_timeout =
            route.timeout.map_or(CONNECT_TIMEOUT, |timeout| CONNECT_TIMEOUT.min(timeout * 9 / 10));
        let dialer = Arc::new(Dialer::new(upstream, connect_timeout)?);
        let (http1, negotiates) =
            (http1::Pool::start(), upstream.http_version == HttpVersion::Auto && dialer.uses_tls());
        Ok(Arc::new(Self {
            http2: Arc::new(http2::Pool::new(
                dialer.clone(),
                http1.clone(),
                route.finish_abandoned.is_none(),
            )),
            http1,
            dialer,
            negotiates,
            uses_http2: (negotiates || upstream.http_version == HttpVersion::Http2).into(),
            warning: Throttle::default(),
        }))
    }

    pub async fn forward(self: Arc<Self>, head: Box<Head>, body: RequestBody) -> Result<Reply, Failed> {
        let (grpc, asks_to_switch) = (is_grpc(&head.headers), head.headers.contains_key(UPGRADE));
        // The rarer ways are boxed, so that the usual one does not carry room for them.
        let outcome = if asks_to_switch {
            Box::pin(self.send_upgrade(head, body)).await
        } else if !grpc
            && !self.uses_http2.load(Relaxed)
            && let Some(connection) = self.http1.reuse()
        {
            connection.send(head, body).await
        } else {
            Box::pin(self.send(head, body, grpc)).await
        };
        let (cause, problem) = match outcome {
            Ok(mut response) => {
                let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
                let protocol = switched.then(|| response.headers().get(UPGRADE).cloned()).flatten();
                headers::remove_hop_by_hop(response.headers_mut(), protocol);
                return Ok(response);
            }
            Err(Failure::NotSent(cause)) => (cause, Some(replies::UNREACHABLE)),
            Err(Failure::NotKept) => {
                (anyhow!("it was turned away, with a body too large to send again"), Some(replies::NOT_KEPT))
            }
            Err(Failure::TooLate) => {
                (anyhow!("connecting outlasted the rate's window, or the lease"), Some(replies::TOO_LATE))
            }
            Err(Failure::PerhapsSent(cause)) => (cause, None),
        };
        // Nothing of the request, which may hold credentials.
        if self.warning.allows() {
            tracing::warn!(upstream = %self.dialer.authority(), cause = ?format!("{cause:#}"), "a call failed");
        }
        // The permit of a call that was not sent need not linger.
        problem.map(|problem| problem.respond(grpc)).ok_or(Failed)
    }

    /// Sends again whatever the upstream certainly never began.
    async fn send(&self, mut head: Box<Head>, body: RequestBody, grpc: bool) -> Result<Reply, Failure> {
        let (mut body, mut pause, mut refusals) = (Replay::new(body), FIRST_PAUSE, 0);
        let give_up_at = Instant::now() + self.dialer.timeout;
        let may_choose = self.negotiates && !grpc;
        loop {
            let cause = if grpc || self.uses_http2.load(Relaxed) {
                match self
                    .http2
                    .stream(if may_choose { Offer::Both } else { Offer::Http2 }, give_up_at)
                    .await?
                {
                    Some(stream) => match head.note_send().map(|()| stream.send(&head, body))?.await? {
                        http2::Outcome::Answered(response) => return Ok(response),
                        http2::Outcome::TurnedAway { body: rewound, cause, connection } => {
                            body = rewound;
                            refusals += u32::from(cause.is_reset());
                            match refusals {
                                MAX_REFUSALS => return Err(Failure::NotSent(cause.into())),
                                REFUSALS_ON_ONE_CONNECTION => connection.retire(),
                                _ => {}
                            }
                            cause.into()
                        }
                    },
                    None => {
                        self.uses_http2.store(!self.negotiates, Relaxed);
                        anyhow!("it keeps changing its protocol")
                    }
                }
            } else if let Some(connection) = self.http1.reuse() {
                head.note_send()?;
                return connection.send(head, body.without_copy()).await;
            } else {
                let dialed = self.dialer.dial(if may_choose { Offer::Both } else { Offer::Http1 }).await;
                let dialed = dialed.map_err(Failure::NotSent)?;
                if !dialed.is_http2 {
                    head.note_send()?;
                    return self.http1.adopt(dialed).send(head, body.without_copy()).await;
                }
                self.uses_http2.store(true, Relaxed);
                anyhow!("it keeps changing its protocol")
            };
            if Instant::now() + pause >= give_up_at {
                return Err(Failure::NotSent(cause));
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn send_upgrade(&self, mut head: Box<Head>, body: RequestBody) -> Result<Reply, Failure> {
        let dialed = self.dialer.dial(Offer::Upgrade).await.map_err(Failure::NotSent)?;
        head.note_send()?;
        self.http1.adopt(dialed).send(head, body).await
    }
}

/// A body to pass on as it comes.
trait Source: Body<Data = Bytes, Error = BoxError> + Send + Unpin + 'static {
    /// Whether all of it is in hand.
    fn is_whole(&self) -> bool;
}

impl Source for RequestBody {
    fn is_whole(&self) -> bool {
        RequestBody::is_whole(self)
    }
}

fn streaming(
    response: Response<()>,
    body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static,
) -> Reply {
    response.map(|()| body.boxed_unsync())
}

fn whole(mut response: Response<()>, body: Bytes) -> Reply {
    if !body.is_empty() {
        response.extensions_mut().insert(Whole(body));
    }
    response.map(|()| AnyBody::default())
}

/// Polls once, with nothing to wake.
fn poll_now<T>(poll: impl FnOnce(&mut Context) -> Poll<T>) -> Poll<T> {
    poll(&mut Context::from_waker(Waker::noop()))
}

/// A task that ends with this handle.
struct Task<T>(tokio::task::JoinHandle<T>);

impl<T> Task<T> {
    /// `None` if it panicked.
    fn poll(&mut self, cx: &mut Context) -> Poll<Option<T>> {
        Pin::new(&mut self.0).poll(cx).map(Result::ok)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
