//! Serves a caller that speaks HTTP/1.1 or 1.0, one request at a time.

use std::{future::pending, pin::pin};

use http::{
    HeaderValue, Method, StatusCode, Version,
    header::{CONNECTION, EXPECT, TE},
};
use http_body::Body;
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, sleep},
};

use super::{Answer, Connection, Request, feeder::Feeder};
use crate::{
    headers::lists,
    http1::{
        Decoder, Framing, ReadError, Reader, RequestHead, Spelling, Writer, gather_writes, may_have_body,
    },
    replies::{self, Reply},
    tunnel::Tunnel,
};

/// What a request says about how to answer it.
struct Terms {
    method: Method,
    version: Version,
    keep_alive: bool,
    takes_trailers: bool,
}

/// What becomes of the connection after a request.
enum Next {
    Request,
    Close,
    Tunnel(Box<Tunnel>),
    /// The request cannot be understood, and nothing has been said in answer.
    Refuse(ReadError),
}

pub async fn serve(connection: Connection<impl Answer>, mut reader: Reader) {
    let mut writer = Writer::new(reader.socket.clone());
    let mut too_slow = pin!(sleep(connection.head_timeout));
    let mut stop_requested = pin!(connection.stop_requested());
    loop {
        let head = tokio::select! {
            biased;
            head = reader.head() => head,
            () = &mut too_slow => break,
            () = &mut stop_requested => break,
        };
        let next = match head.and_then(|head| RequestHead::parse(&head)) {
            Ok(head) => exchange(&connection, head, &mut reader, &mut writer).await,
            Err(error) => Next::Refuse(error),
        };
        match next {
            Next::Request => too_slow.as_mut().reset(Instant::now() + connection.head_timeout),
            Next::Close => break,
            Next::Tunnel(tunnel) => return Box::pin(tunnel.run(reader)).await,
            Next::Refuse(error) => return Box::pin(refuse(error, reader, writer)).await,
        }
    }
}

async fn exchange(
    connection: &Connection<impl Answer>,
    head: RequestHead,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Next {
    let RequestHead { method, target, version, headers, spelling, body, keep_alive } = head;
    let (mut feeder, body) = Feeder::new(body, &mut reader.buffer);
    let mut holds_body_back = version == Version::HTTP_11 && lists(&headers, &EXPECT, "100-continue");
    let takes_trailers = lists(&headers, &TE, "trailers");
    let keep_alive = keep_alive && method != Method::CONNECT;
    let mut terms = Terms { method: method.clone(), version, keep_alive, takes_trailers };
    let (mut head, ()) = http::Request::new(()).into_parts();
    (head.method, head.version, head.headers) = (method, version, headers);

    let flow = feeder.flow().filter(|_| holds_body_back);
    let invite_body = async {
        if let Some(flow) = flow {
            flow.wanted.wait().await;
            holds_body_back = false;
            writer.line(&[b"HTTP/1.1 100 Continue\r\n"]);
            let _ = writer.flush().await;
        }
        pending().await
    };
    let request = Box::new(Request { head, target, spelling, body });
    let mut reply = {
        let mut answer = pin!(connection.answerer.answer(request, connection.local));
        tokio::select! {
            biased;
            error = feeder.feed_and_watch(reader) => return Next::Refuse(error),
            reply = &mut answer => reply,
            never = invite_body => never,
        }
    };

    // Nobody can tell whether a body that was never invited will come.
    holds_body_back &= !feeder.is_ended();
    terms.keep_alive &= !holds_body_back && !feeder.is_overrun() && !*connection.stopping.borrow();
    let tunnel = reply.extensions_mut().remove::<Tunnel>().map(Box::new);
    let framing = add_head(writer, &mut reply, &mut terms);
    gather_writes().await;
    let sent = tokio::select! {
        biased;
        sent = writer.send(reply.into_body(), framing) => sent.is_ok(),
        _ = feeder.feed_and_watch(reader) => false,
    };
    match tunnel {
        Some(tunnel) => return Next::Tunnel(tunnel),
        None if !sent && framing == Framing::UntilClose => {
            writer.socket.reset_on_close();
            return Next::Close;
        }
        // These callers wait for the close. Others might take it for a failure while they are still sending.
        None if !sent || holds_body_back || framing == Framing::UntilClose => {
            _ = writer.socket.shutdown().await
        }
        None => {}
    }
    if !feeder.is_ended() {
        Box::pin(feeder.finish(reader)).await;
    }
    if sent && terms.keep_alive && feeder.is_ended() {
        return Next::Request;
    }
    let _ = writer.socket.shutdown().await;
    Next::Close
}

/// Also settles whether the connection can be kept.
fn add_head(writer: &mut Writer, reply: &mut Reply, terms: &mut Terms) -> Framing {
    let status = reply.status();
    let framing = match Framing::for_body(reply.body(), reply.headers()) {
        _ if !may_have_body(&terms.method, status) => Framing::NoBody,
        Framing::Chunked if terms.version == Version::HTTP_10 => Framing::UntilClose,
        framing => framing,
    };
    let may_have_trailers =
        terms.takes_trailers && !reply.body().is_end_stream() && reply.version() == Version::HTTP_2;
    let framing =
        if may_have_trailers && terms.version == Version::HTTP_11 { Framing::Chunked } else { framing };
    terms.keep_alive &= framing != Framing::UntilClose;
    let option = match (terms.keep_alive, terms.version) {
        _ if status == StatusCode::SWITCHING_PROTOCOLS => None,
        (false, _) => Some("close"),
        (true, Version::HTTP_10) => Some("keep-alive"),
        (true, _) => None,
    };
    reply.headers_mut().extend(option.map(|option| (CONNECTION, HeaderValue::from_static(option))));

    let plain = Spelling::default();
    let spelling = reply.extensions().get().unwrap_or(&plain);
    let version = if terms.version == Version::HTTP_10 { b"HTTP/1.0 " } else { b"HTTP/1.1 " };
    let reason = spelling.reason.as_deref().unwrap_or(status.canonical_reason().unwrap_or("").as_bytes());
    writer.line(&[version, status.as_str().as_bytes(), b" ", reason]);
    writer.end_head(reply.headers(), spelling, framing);
    framing
}

/// Where such a request ends is unknown, so everything that follows is thrown away.
async fn refuse(error: ReadError, mut reader: Reader, mut writer: Writer) {
    let mut reply = match error {
        ReadError::Closed | ReadError::Io(_) => return,
        ReadError::TooLarge => replies::HEAD_TOO_LARGE,
        ReadError::Malformed(detail) => replies::bad_request(detail),
    }
    .respond(false);
    let mut terms =
        Terms { method: Method::GET, version: Version::HTTP_11, keep_alive: false, takes_trailers: false };
    let framing = add_head(&mut writer, &mut reply, &mut terms);
    if writer.send(reply.into_body(), framing).await.is_ok() && writer.socket.shutdown().await.is_ok() {
        let (mut feeder, body) = Feeder::new(Decoder::UntilClose, &mut reader.buffer);
        drop(body);
        feeder.finish(&mut reader).await;
    }
}
