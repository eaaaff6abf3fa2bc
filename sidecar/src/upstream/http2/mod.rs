//! A route's HTTP/2 connections: as many as its calls need, so that no call waits for a stream.
//!
//! It uses h2 directly, since hyper hides a connection's room, its health, and which calls were never begun.

mod bodies;
mod connection;
mod liveness;

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::anyhow;
use bytes::Bytes;
use h2::{Reason, client::SendRequest};
use http::{Request, Uri, Version, header::TRANSFER_ENCODING, uri::Scheme};
use http_body::Body;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tokio::time::timeout_at;

use bodies::Upload;
use connection::{Connection, Opened};

use super::{
    Failure, Head, Task,
    dial::{Dialer, Offer},
    http1,
    replay::Replay,
};
use crate::replies::Reply;

/// What a new connection is expected to allow, until one has said. RFC 9113 advises no fewer.
const USUAL_MAX_STREAMS: usize = 100;
/// For a connection's own timeout to come first, since that says which stage stalled.
const EXPLANATION_TIME: Duration = Duration::from_millis(50);
/// What the `http` crate, and so h2, may refuse in a path or a query.
const UNSENDABLE: &AsciiSet = &CONTROLS.add(b'"').add(b'<').add(b'>').add(b'`').add(b'#');

pub struct Pool {
    dialer: Arc<Dialer>,
    /// Gets a connection on which the upstream chose HTTP/1.1.
    http1: Arc<http1::Pool>,
    connections: Mutex<Vec<Arc<Connection>>>,
    expected_streams: AtomicUsize,
    /// Not if the upstream works on without its caller, since a failed call gives its permit up.
    may_fail_silent_calls: bool,
}

/// Room for one call on a connection that is open.
pub struct Stream {
    sender: SendRequest<Bytes>,
    scheme: Scheme,
    place: Place,
}

/// Counts among a connection's calls until it is dropped.
pub struct Place(Arc<Connection>);

pub enum Outcome {
    Answered(Reply),
    /// The upstream certainly never began the call. The body is back at its start.
    TurnedAway {
        body: Replay,
        cause: h2::Error,
        connection: Place,
    },
}

impl Pool {
    pub fn new(dialer: Arc<Dialer>, http1: Arc<http1::Pool>, may_fail_silent_calls: bool) -> Self {
        Self {
            dialer,
            http1,
            connections: Mutex::default(),
            expected_streams: USUAL_MAX_STREAMS.into(),
            may_fail_silent_calls,
        }
    }

    /// `None` if the upstream chose HTTP/1.1.
    pub async fn stream(
        self: &Arc<Self>,
        offer: Offer,
        give_up_at: Instant,
    ) -> Result<Option<Stream>, Failure> {
        loop {
            let (place, ahead) = self.take_place(offer);
            let opened = timeout_at((give_up_at + EXPLANATION_TIME).into(), place.0.opened.wait()).await;
            match opened.map_err(|_| Failure::NotSent(anyhow!("no connection was made in time")))? {
                Opened::Http2(sender) if ahead < sender.current_max_send_streams() => {
                    let scheme = if self.dialer.uses_tls() { Scheme::HTTPS } else { Scheme::HTTP };
                    return Ok(Some(Stream { sender: sender.clone(), scheme, place }));
                }
                // It allows fewer streams than was expected.
                Opened::Http2(_) => {}
                Opened::Http1 => return Ok(None),
                // This call joined that attempt late, and has time for its own.
                Opened::Failed { stalled: true, .. } if Instant::now() + EXPLANATION_TIME < give_up_at => {}
                Opened::Failed { cause, .. } => return Err(Failure::NotSent(anyhow!("{cause:#}"))),
            }
        }
    }

    /// Also says how many calls the connection had. Calls share a connection that is still being made.
    fn take_place(self: &Arc<Self>, offer: Offer) -> (Place, usize) {
        let (mut connections, expected) = (self.connections.lock(), self.expected_streams.load(Relaxed));
        connections.retain(|connection| !connection.is_retired());
        let connection = connections.iter().find(|connection| connection.has_room(expected)).cloned();
        let connection = connection.unwrap_or_else(|| {
            connections.push(Connection::start(self.clone(), offer));
            connections[connections.len() - 1].clone()
        });
        let ahead = connection.calls.fetch_add(1, Relaxed);
        (Place(connection), ahead)
    }
}

impl Stream {
    pub async fn send(mut self, head: &Head, body: Replay) -> Result<Outcome, Failure> {
        let request = self.request(head).map_err(|error| Failure::NotSent(error.into()))?;
        let has_body = !body.is_end_stream();
        let (mut response, stream) = match self.sender.send_request(request, !has_body) {
            Ok(started) => started,
            Err(error) if error.is_go_away() || error.is_io() => return self.turned_away(body, error),
            Err(error) => return Err(Failure::NotSent(error.into())),
        };
        self.place.0.note_call();
        let mut upload = Upload::new(body, stream, self.place.0.clone());
        let response = poll_fn(|cx| {
            let _ = upload.poll(cx);
            Pin::new(&mut response).poll(cx)
        });
        match response.await {
            Ok(response) => {
                let upload = upload.rest().map(|rest| Task(tokio::spawn(rest)));
                Ok(Outcome::Answered(bodies::reply(response, &head.method, upload, self.place)))
            }
            // RFC 9113, 8.7. h2 gives a GOAWAY as the error only to streams above its last id.
            Err(error)
                if error.is_remote()
                    && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM)) =>
            {
                self.turned_away(upload.into_body(), error)
            }
            Err(error) => Err(Failure::PerhapsSent(match self.place.0.is_silent() {
                true => anyhow!("the HTTP/2 connection went silent, and was replaced"),
                false => error.into(),
            })),
        }
    }

    fn turned_away(self, body: Replay, cause: h2::Error) -> Result<Outcome, Failure> {
        if !cause.is_reset() {
            self.place.0.retire();
        }
        Ok(Outcome::TurnedAway {
            body: body.rewind().ok_or(Failure::NotKept)?,
            cause,
            connection: self.place,
        })
    }

    /// It has no `Host`, which nginx refuses beside `:authority`.
    fn request(&self, head: &Head) -> http::Result<Request<()>> {
        let path = http::uri::PathAndQuery::from_maybe_shared(head.target.clone())
            .or_else(|_| percent_encode(&head.target, UNSENDABLE).to_string().try_into())?;
        let uri =
            Uri::builder().scheme(self.scheme.clone()).authority(head.host.as_bytes()).path_and_query(path);
        let mut request =
            Request::builder().version(Version::HTTP_2).method(&head.method).uri(uri.build()?).body(())?;
        request.headers_mut().clone_from(&head.headers);
        request.headers_mut().remove(TRANSFER_ENCODING);
        Ok(request)
    }
}

impl Place {
    /// Has later calls use another connection.
    pub fn retire(self) {
        self.0.retire();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
    }
}
