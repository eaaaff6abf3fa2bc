//! The sidecar and `fleetcap run`, as real processes, against vendors that count for themselves.

mod clients;
mod costs;
mod jobs;
mod life_cycle;
mod links;
mod permits;
mod pushback;
mod rates;
mod run;
mod servers;
mod settings;
mod transparency;
mod unread;
mod upstreams;
mod wire;

use fleetcap_tests::real::{Fleet, sidecar::Sidecar, web::*};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const FLEETCAP: &str = env!("CARGO_BIN_EXE_fleetcap-under-test");
const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");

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
        fleet.limit_when("its lease", |limit| limit.pods() == 1).await;
        Self { fleet, vendor, server, sidecar }
    }
}

async fn fleet_with_cap(cap: u32) -> Fleet {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(cap).await;
    fleet
}

/// The status, and fleetcap's mark on it if there is one.
fn verdict<B>(response: &http::Response<B>) -> String {
    let mark = ["fleetcap-error", "fleetcap-rejected", "fleetcap-aborted"]
        .iter()
        .find_map(|name| header(response, name));
    format!("{} {}", response.status().as_u16(), mark.unwrap_or("-"))
}

/// Everything that comes back for one request, up to the close.
async fn ask(sidecar: &Sidecar, request: impl AsRef<[u8]>) -> String {
    read_until(&mut send_raw(sidecar, request).await, "\0").await
}

async fn send_raw(sidecar: &Sidecar, request: impl AsRef<[u8]>) -> TcpStream {
    let mut socket = TcpStream::connect(sidecar.address.as_str()).await.unwrap();
    // The sidecar may hang up before it has all of a bad one.
    let _ = socket.write_all(request.as_ref()).await;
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
