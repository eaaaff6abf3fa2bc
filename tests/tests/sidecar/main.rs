//! The sidecar and `fleetcap run`, as real processes, against vendors that count for themselves.

mod clients;
mod life_cycle;
mod permits;
mod run;
mod settings;
mod transparency;

use fleetcap_tests::real::{Fleet, sidecar::Sidecar, web::*};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const FLEETCAP: &str = env!("CARGO_BIN_EXE_fleetcap-under-test");

/// One node, a vendor, and a sidecar in front of it.
struct Rig {
    fleet: Fleet,
    vendor: WebVendor,
    server: WebServer,
    sidecar: Sidecar,
}

impl Rig {
    async fn start(cap: u32, flags: &str) -> Self {
        Self::with_routes(cap, flags, axum::Router::new()).await
    }

    /// Its leases end within seconds.
    async fn with_routes(cap: u32, flags: &str, routes: axum::Router) -> Self {
        let (fleet, vendor) = (Fleet::start(FLEETCAP, 1).await, WebVendor::default());
        fleet.set_brief(cap).await;
        let server = WebServer::start(vendor.routes().merge(routes)).await;
        let sidecar = fleet.sidecar(&format!("--upstream {} {flags}", server.url(""))).await;
        sidecar.until_metric("permits", cap).await;
        Self { fleet, vendor, server, sidecar }
    }
}

async fn send_raw(sidecar: &Sidecar, request: &str) -> TcpStream {
    let mut socket = TcpStream::connect(sidecar.address.as_str()).await.unwrap();
    // The sidecar may hang up before it has all of a bad one.
    let _ = socket.write_all(request.as_bytes()).await;
    socket
}

/// Everything that has come by the time that `end` has, or the connection is closed.
async fn read_until(socket: &mut TcpStream, end: &str) -> String {
    let mut heard = Vec::new();
    while !text(&heard).contains(end)
        && fleetcap_tests::real::within(socket.read_buf(&mut heard)).await.is_ok_and(|bytes| bytes > 0)
    {}
    text(&heard)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
