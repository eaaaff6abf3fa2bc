//! Tells a client that has called a TLS port in plain text what is wrong. It would make nothing of a TLS alert.

use axum::http::{Response, header::CONTENT_TYPE};
use fleetcap_transport::tls_faults::NODE_USES_TLS;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, sink},
    net::TcpStream,
};
use tonic::Status;

const TLS_HANDSHAKE: u8 = 0x16;
const MAX_HEADER_BYTES: u32 = 16 << 10;
const MAX_DISCARDED_BYTES: u64 = 64 << 10;
const HTTP1_ANSWER: &[u8] =
    b"HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\nthis port uses TLS; use https://\n";

/// Gives the socket back if the client speaks TLS. The caller must bound the time.
pub async fn turn_away(mut socket: TcpStream) -> Option<TcpStream> {
    let mut first = [0; 3];
    socket.peek(&mut first).await.ok()?;
    match &first {
        [TLS_HANDSHAKE, ..] => return Some(socket),
        b"PRI" => {
            let mut settings = h2::server::Builder::new();
            settings.max_header_list_size(MAX_HEADER_BYTES).max_concurrent_streams(1);
            let mut connection = settings.handshake::<_, &[u8]>(socket).await.ok()?;
            let (_, mut respond) = connection.accept().await?.ok()?;
            let mut response = Response::builder().header(CONTENT_TYPE, "application/grpc").body(()).ok()?;
            Status::failed_precondition(NODE_USES_TLS).add_header(response.headers_mut()).ok()?;
            respond.send_response(response, true).ok()?;
            connection.graceful_shutdown();
            while connection.accept().await?.is_ok() {}
        }
        _ => {
            socket.write_all(HTTP1_ANSWER).await.ok()?;
            socket.shutdown().await.ok()?;
            // Closing with bytes unread would reset the connection, and could lose the answer.
            copy(&mut socket.take(MAX_DISCARDED_BYTES), &mut sink()).await.ok()?;
        }
    }
    None
}
