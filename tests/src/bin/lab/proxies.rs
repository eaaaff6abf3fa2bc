//! The sidecar's CPU and memory, beside nginx's and HAProxy's on the same upstream. It needs those two, and wrk.

use std::{path::Path, process::Stdio, time::Duration};

use fleetcap_tests::real::{servers::Server, web::*, *};
use fleetcap_transport::Address;
use tokio::time::sleep;

use crate::usage::{cpu_time, megabytes};

/// Many short ones, since a shared machine's speed drifts within seconds.
const ROUNDS: usize = 41;
const CONNECTIONS: &str = "32";
const STREAMS: u32 = 1_000;
const BODY_BYTES: usize = 1_024;

/// Microseconds of the proxy's CPU for each request, and requests a second.
async fn load(proxy: &Process, address: &Address) -> [f64; 2] {
    wait_for("the proxy", async || http_get(address, "/").await.filter(|answer| answer.0 == 200)).await;
    let (before, mut wrk) = (cpu_time(proxy.id().unwrap()), Process::command("wrk".as_ref()));
    wrk.args([
        "--threads",
        "1",
        "--duration",
        "1s",
        "--connections",
        CONNECTIONS,
        &format!("http://{address}/"),
    ]);
    let report = String::from_utf8(wrk.stderr(Stdio::inherit()).output().await.unwrap().stdout).unwrap();
    assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    let requests: f64 =
        report.lines().find_map(|line| line.trim().split_once(" requests in")?.0.parse().ok()).unwrap();
    [(cpu_time(proxy.id().unwrap()) - before).as_secs_f64() * 1e6 / requests, requests]
}

/// `program` is the real `fleetcap`, since this one's own code would count as memory.
pub async fn run(program: &Path) {
    let fleet = Fleet::start(program, 1).await;
    fleet.set_cap(2 * STREAMS).await;
    let keep = "keepalive_requests 100000000;";
    let upstream =
        Server::nginx(&format!("{keep} server {{ listen ADDRESS; return 200 {}; }}", "x".repeat(BODY_BYTES)))
            .await;
    let pooled = format!("{keep} upstream pool {{ server {}; keepalive 64; {keep} }}", upstream.address);
    let pass = "proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection '';";
    let nginx =
        Server::nginx(&format!("{pooled} server {{ listen ADDRESS; location / {{ {pass} }} }}")).await;
    let haproxy = Server::haproxy(&format!("bind ADDRESS\n server upstream {}", upstream.address)).await;
    let sidecar = fleet.sidecar(&format!("--upstream http://{}", upstream.address)).await;

    let proxies = [
        ("nginx", &nginx.process, &nginx.address),
        ("HAProxy", &haproxy.process, &haproxy.address),
        ("fleetcap", &sidecar.process, &sidecar.address),
    ];
    let mut rounds = [(); 3].map(|()| Vec::new());
    for (index, (_, process, address)) in proxies.iter().enumerate().cycle().take(3 * ROUNDS) {
        rounds[index].push(load(process, address).await);
    }
    rounds.iter_mut().for_each(|rounds| rounds.sort_by(|a, b| a[0].total_cmp(&b[0])));
    let cheaper = rounds[0][ROUNDS / 2][0].min(rounds[1][ROUNDS / 2][0]);
    println!(
        "| Proxy | CPU per request | Least and most | Against the cheaper | Requests a second |\n|{}",
        "---|".repeat(5)
    );
    for ((name, ..), rounds) in proxies.iter().zip(rounds) {
        let ([cpu, rate], least, most) = (rounds[ROUNDS / 2], rounds[0][0], rounds[ROUNDS - 1][0]);
        println!("| {name} | {cpu:.1} µs | {least:.1}, {most:.1} | {:.2}× | {rate:.0} |", cpu / cheaper);
    }
    drop(sidecar);
    measure_memory(&fleet).await;
}

async fn measure_memory(fleet: &Fleet) {
    let vendor = WebVendor::default();
    let server = WebServer::start(vendor.routes()).await;
    let sidecar = fleet.sidecar(&format!("--upstream {} --max-wait 60s", server.url(""))).await;
    let resident = |field| megabytes(sidecar.process.id().unwrap(), field);
    sleep(Duration::from_secs(3)).await;
    println!("\nResident when idle: {:.1} MB", resident("VmRSS"));

    let (mut download, mut bytes) = (sidecar.get("/endless").await, 0);
    while bytes < 2 << 30 {
        bytes +=
            http_body_util::BodyExt::frame(&mut download).await.unwrap().unwrap().into_data().unwrap().len();
    }
    println!("At most, over a body of 2 GiB: {:.1} MB", resident("VmHWM"));
    drop(download);

    let mut streams = Vec::new();
    for _ in 0..STREAMS {
        streams.push(sidecar.get("/stream").await);
    }
    vendor.sees(STREAMS).await;
    println!("With {STREAMS} open streams: {:.1} MB", resident("VmRSS"));
}
