//! The local permit API: a permit is held for as long as its response stays open, or until it is released.

use std::{
    collections::HashMap,
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use fleetcap_sdk::{
    Bulkhead, Outcome,
    layer::{HttpBody, internal::wait_in},
};
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, LOCATION},
};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Interval, MissedTickBehavior, interval, timeout},
};
use uuid::Uuid;

use crate::replies::{self, AnyBody, Reply};

/// Lets a caller tell a frozen sidecar from a healthy one.
const HEARTBEAT: Duration = Duration::from_secs(1);
const GRANTED: &str = "granted\n";
/// Asks for `wanted` lines. Only then are they sent, since a client may take a line that it does not know for the end.
pub const NOTIFY: HeaderName = HeaderName::from_static("fleetcap-notify");
/// On a release: how the call ended.
pub const OUTCOME: HeaderName = HeaderName::from_static("fleetcap-outcome");
/// What the call is expected to cost, and on a release what it did.
pub const COST: HeaderName = HeaderName::from_static("fleetcap-cost");

/// One route's permits, by an id that only the holder knows.
#[derive(Default)]
pub struct Holders(Mutex<HashMap<Uuid, Holder>>);

struct Holder {
    /// Carries the call's actual cost.
    release: mpsc::Sender<Option<u32>>,
    bulkhead: Bulkhead,
    granted_at: Instant,
}

/// `granted`, and then `held` or `wanted` until `released`.
pub struct Holding {
    id: Uuid,
    holders: Arc<Holders>,
    release: mpsc::Receiver<Option<u32>>,
    heartbeat: Interval,
    /// For a holder that asked to be told. After each `wanted` it has until the next heartbeat to act.
    offered_to: Option<Bulkhead>,
    wanted: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// `None` after the last.
    line: Option<&'static str>,
    /// Follows the last line as a trailer, from which the layer settles the call.
    cost: Option<u32>,
}

/// Those lines, and `lease_lost` if the layer ends them.
struct Lines(HttpBody<Holding>);

impl Holders {
    pub fn grant(self: &Arc<Self>, prefix: &str, bulkhead: Bulkhead, is_offered: bool) -> Response<Holding> {
        let (id, (sender, release), mut heartbeat) = (Uuid::new_v4(), mpsc::channel(1), interval(HEARTBEAT));
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        heartbeat.reset();
        let offered_to = is_offered.then(|| bulkhead.clone());
        self.0.lock().insert(id, Holder { release: sender, bulkhead, granted_at: Instant::now() });
        let (holders, line) = (self.clone(), Some(GRANTED));
        let mut response = Response::new(Holding {
            id,
            holders,
            release,
            heartbeat,
            offered_to,
            wanted: None,
            line,
            cost: None,
        });
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.extend(format!("{prefix}/{id}").try_into().map(|location: HeaderValue| (LOCATION, location)));
        response
    }

    /// Answers once the permit is free, so that the caller's next request finds it.
    pub async fn release(&self, path: &[u8], outcome: Outcome, cost: Option<u32>) -> Reply {
        let id = path.strip_prefix(b"/").and_then(|id| Uuid::try_parse_ascii(id).ok());
        let Some(holder) = id.and_then(|id| self.0.lock().remove(&id)) else {
            return replies::NO_PERMIT.respond(false);
        };
        holder.bulkhead.record(holder.granted_at, outcome);
        let _ = holder.release.try_send(cost);
        // A holder that has read nothing for hours has no room for the last line.
        let _ = timeout(HEARTBEAT, holder.release.closed()).await;
        let mut reply = Reply::default();
        *reply.status_mut() = StatusCode::NO_CONTENT;
        reply
    }
}

/// `word` is empty if the holder gave none.
pub fn outcome(word: &str, headers: &HeaderMap) -> Option<Outcome> {
    Some(match word.to_ascii_lowercase().replace('-', "_").as_str() {
        "" | "ok" => Outcome::Ok,
        "pushed_back" => Outcome::PushedBack(wait_in(headers)),
        "failed" => Outcome::Failed,
        "timed_out" => Outcome::TimedOut,
        _ => return None,
    })
}

pub fn with_last_line(body: HttpBody<Holding>) -> AnyBody {
    Lines(body).map_err(Into::into).boxed_unsync()
}

impl Holding {
    fn is_released(&mut self, cx: &mut Context) -> bool {
        self.release.poll_recv(cx).map(|cost| self.cost = cost.flatten()).is_ready()
    }
}

impl Body for Holding {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let due = self.line;
        let (line, next) = match due {
            None => {
                let trailers = self.cost.take().map(|cost| HeaderMap::from_iter([(COST, cost.into())]));
                return Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))));
            }
            Some(GRANTED) => (GRANTED, Some("held\n")),
            Some(_) if self.is_released(cx) => ("released\n", None),
            Some(_) if self.wanted.as_mut().is_some_and(|wanted| wanted.as_mut().poll(cx).is_ready()) => {
                self.wanted = None;
                return Poll::Ready(Some(Ok(Frame::data("wanted\n".into()))));
            }
            Some(held) => {
                ready!(self.heartbeat.poll_tick(cx));
                (held, Some(held))
            }
        };
        if self.wanted.is_none() {
            self.wanted = self.offered_to.clone().map(|bulkhead| Box::pin(bulkhead.permit_wanted()) as _);
        }
        self.line = next;
        Poll::Ready(Some(Ok(Frame::data(line.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.line.is_none() && self.cost.is_none()
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.holders.0.lock().remove(&self.id);
    }
}

impl Body for Lines {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        // These routes have no timeout, so nothing else can end them.
        let lost = |_| Frame::data("lease_lost\n".into());
        let next = ready!(Pin::new(&mut self.0).poll_frame(cx)).map(|next| next.unwrap_or_else(lost));
        Poll::Ready(next.filter(Frame::is_data).map(Ok))
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
