//! The sidecar's CPU and memory, beside nginx's and HAProxy's on the same upstream. It needs those two, and wrk.

use std::{fs, path::Path, process::Stdio, time::Duration};

use fleetcap_proto::Address;
use fleetcap_tests::real::{web::*, *};
use tokio::time::sleep;

use crate::usage::{cpu_time, megabytes};

const ROUNDS: usize = 5;
const CONNECTIONS: &str = "32";
const STREAMS: u32 = 1_000;
const BODY_BYTES: usize = 1_024;

/// One process and no access log, as the sidecar has.
fn nginx(dir: &Path, name: &str, http: &str) -> Process {
    let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {name}-{kind};"))
        .concat();
    let main =
        format!("daemon off; master_process off; pid {name}.pid; events {{ worker_connections 4096; }}");
    fs::write(
        dir.join(name),
        format!("{main} http {{ access_log off; keepalive_requests 100000000; {temporary} {http} }}"),
    )
    .unwrap();
    Process::spawn(Process::command("nginx".as_ref()).args(["-e", "stderr", "-c", name, "-p"]).arg(dir))
        .unwrap()
}

fn haproxy(dir: &Path, listen: &Address, upstream: &Address) -> Process {
    let defaults = "defaults\n mode http\n timeout connect 10s\n timeout client 60s\n timeout server 60s\n http-reuse always";
    let config = format!(
        "global\n nbthread 1\n maxconn 4096\n{defaults}\nlisten proxy\n bind {listen}\n server upstream {upstream}\n"
    );
    fs::write(dir.join("haproxy"), config).unwrap();
    Process::spawn(Process::command("haproxy".as_ref()).arg("-f").arg(dir.join("haproxy"))).unwrap()
}

/// Microseconds of the proxy's CPU for each request, and requests a second.
async fn load(proxy: &Process, address: &Address) -> [f64; 2] {
    wait_for("the proxy", async || http_get(address, "/").await.filter(|answer| answer.0 == 200)).await;
    let (before, mut wrk) = (cpu_time(proxy.id().unwrap()), Process::command("wrk".as_ref()));
    wrk.args([
        "--threads",
        "1",
        "--duration",
        "4s",
        "--connections",
        CONNECTIONS,
        &format!("http://{address}/"),
    ]);
    let report = String::from_utf8(wrk.stderr(Stdio::inherit()).output().await.unwrap().stdout).unwrap();
    assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    let requests: f64 =
        report.lines().find_map(|line| line.trim().split_once(" requests in")?.0.parse().ok()).unwrap();
    [(cpu_time(proxy.id().unwrap()) - before).as_secs_f64() * 1e6 / requests, requests / 4.0]
}

/// `program` is the real `fleetcap`, since this one's own code would count as memory.
pub async fn run(program: &Path) {
    let (fleet, dir) = (Fleet::start(program, 1).await, tempfile::tempdir().unwrap());
    fleet.set_cap(2 * STREAMS).await;
    let [upstream, at_nginx, at_haproxy] = [(); 3].map(|()| free_address());
    let _upstream = nginx(
        dir.path(),
        "upstream",
        &format!("server {{ listen {upstream}; return 200 {}; }}", "x".repeat(BODY_BYTES)),
    );
    let pooled =
        format!("upstream pool {{ server {upstream}; keepalive 64; keepalive_requests 100000000; }}");
    let pass = "proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection '';";
    let nginx = nginx(
        dir.path(),
        "proxy",
        &format!("{pooled} server {{ listen {at_nginx}; location / {{ {pass} }} }}"),
    );
    let haproxy = haproxy(dir.path(), &at_haproxy, &upstream);
    let sidecar = fleet.sidecar(&format!("--upstream http://{upstream}")).await;

    let proxies = [
        ("nginx", &nginx, &at_nginx),
        ("HAProxy", &haproxy, &at_haproxy),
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
