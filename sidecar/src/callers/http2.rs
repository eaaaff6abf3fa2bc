//! Serves a caller that speaks HTTP/2, through hyper.

use std::{
    convert::Infallible,
    io::Cursor,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use fleetcap_sdk::layer::internal::is_grpc;
use http::{
    HeaderValue, Method,
    header::{CONTENT_LENGTH, HOST},
};
use hyper::{body::Incoming, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{io::AsyncReadExt, time::sleep};

use super::{Answer, Connection, Request, RequestBody};
use crate::{
    http1::{MAX_HEAD_BYTES, Reader, Spelling},
    replies::{self, AnyBody, Problem},
};

const MAX_STREAMS: u32 = 1_000;
const STREAM_WINDOW_BYTES: u32 = 64 * 1024;
/// h2 refuses a larger head itself, with no mark of ours. It also counts 32 bytes more for each header.
const MAX_HEADER_LIST_BYTES: u32 = 4 * MAX_HEAD_BYTES as u32;
/// Calls that were cancelled before they were read. Past h2's default of 20, the caller would lose its other calls.
const MAX_UNREAD_CANCELS: usize = 10 * MAX_STREAMS as usize;

pub async fn serve(connection: Connection<impl Answer>, reader: Reader) {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        // A caller that stops halfway through a head can answer no ping either.
        .keep_alive_interval(connection.head_timeout)
        .keep_alive_timeout(connection.head_timeout)
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_UNREAD_CANCELS)
        // h2 counts data that was on its way to a refused call as an error, over the connection's whole life.
        .max_local_error_reset_streams(None)
        .max_header_list_size(MAX_HEADER_LIST_BYTES)
        .max_send_buf_size(STREAM_WINDOW_BYTES as usize)
        // Queued calls' bodies are not read, and must not use up the window of those that have permits.
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS);

    let has_called = AtomicBool::new(false);
    let service = service_fn(|request: http::Request<Incoming>| {
        has_called.store(true, Relaxed);
        let (answerer, local) = (connection.answerer.clone(), connection.local);
        // Boxed, so that a call that is streaming does not keep room for it.
        Box::pin(async move {
            let (grpc, wants_body) = (is_grpc(request.headers()), request.method() != Method::HEAD);
            let reply = match convert(request, grpc) {
                Ok(request) => answerer.answer(request, local).await,
                Err(problem) => problem.respond(grpc),
            };
            Ok::<_, Infallible>(reply.map(|body| if wants_body { body } else { AnyBody::default() }))
        })
    });
    let socket = tokio::io::join(Cursor::new(reader.buffer).chain(reader.socket.clone()), reader.socket);
    let mut serving = pin!(builder.serve_connection(TokioIo::new(socket), service));
    let never_called = async {
        sleep(connection.head_timeout).await;
        if has_called.load(Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        _ = &mut serving => return,
        () = never_called => return,
        () = connection.stop_requested() => serving.as_mut().graceful_shutdown(),
    }
    let _ = serving.await;
}

fn convert(request: http::Request<Incoming>, grpc: bool) -> Result<Box<Request>, Problem> {
    let (mut head, body) = request.into_parts();
    let (uri, body) = (std::mem::take(&mut head.uri), RequestBody::http2(body, grpc));
    let target = Bytes::copy_from_slice(uri.path_and_query().map_or("", |path| path.as_str()).as_bytes());
    let lines = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len());
    if target.len() + lines.sum::<usize>() > MAX_HEAD_BYTES {
        return Err(replies::HEAD_TOO_LARGE);
    }
    if let Some(host) = uri.authority().and_then(|authority| authority.as_str().try_into().ok()) {
        head.headers.insert(HOST, host);
    }
    // HTTP/1.1 servers want to be told that such a request has no body.
    if body.is_whole() && matches!(head.method, Method::POST | Method::PUT | Method::PATCH) {
        head.headers.insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
    }
    Ok(Box::new(Request { head, target, spelling: Spelling::default(), body }))
}
