//! Mixed calls through a sidecar to a distant nginx that turns its connections over and reloads.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, Path},
    routing::any,
};
use rustix::process::Signal;
use tokio::{task::JoinSet, time::sleep};

use super::{
    Fleet,
    pki::Authority,
    servers::Server,
    slow_link::SlowLink,
    web::{WebServer, header, read_body, web_client},
};

const CALLERS: usize = 100;
const ROUND_TRIP: Duration = Duration::from_millis(20);
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Report {
    pub answered: usize,
    /// By the sidecar's word for it.
    pub lost: HashMap<String, usize>,
    /// These two as the application behind nginx counted them.
    pub processed_twice: usize,
    pub processed_though_said_not_sent: usize,
    pub reloads: usize,
}

/// nginx ends a connection after `requests_each` requests.
pub async fn run(fleet: &Fleet, http_version: &str, calls: usize, requests_each: usize, seed: u64) -> Report {
    let (authority, processed) = (Authority::default(), Arc::new(Mutex::new(vec![0; calls])));
    let counts = processed.clone();
    let process = async move |Path((id, millis, bytes)): Path<(usize, u64, usize)>, upload: Bytes| {
        counts.lock().unwrap()[id] += 1;
        sleep(Duration::from_millis(millis)).await;
        format!("{id} {} {}", crc32fast::hash(&upload), "x".repeat(bytes))
    };
    let application = WebServer::start(
        Router::new().route("/{id}/{millis}/{bytes}", any(process)).layer(DefaultBodyLimit::disable()),
    )
    .await;
    let [cert, key] = authority.issue(&["localhost"]);
    let nginx = Server::reloading_nginx(&format!(
        "keepalive_requests {requests_each}; client_body_buffer_size 1m; proxy_max_temp_file_size 0; proxy_next_upstream off;
         server {{ listen ADDRESS ssl http2; ssl_certificate {cert}; ssl_certificate_key {key}; location / {{ proxy_pass {}; }} }}",
        application.url("")
    ))
    .await;
    let link = SlowLink::start(&nginx.address, ROUND_TRIP).await;
    fleet.set_cap(CALLERS as u32).await;
    let flags = format!("--upstream https://localhost:{} --ca-file {}", link.port, authority.path("ca.pem"));
    let sidecar =
        fleet.sidecar(&format!("{flags} --http-version {http_version} --max-wait 60s --drain 0s")).await;

    let mut callers = JoinSet::new();
    for caller in 0..CALLERS {
        let (mut random, url) = (fastrand::Rng::with_seed(seed ^ (caller as u64) << 32), sidecar.url(""));
        callers.spawn(async move {
            let (client, mut outcomes) = (web_client(), Vec::new());
            for id in (caller..calls).step_by(CALLERS) {
                outcomes.push((id, call(&client, &url, id, &mut random).await));
            }
            outcomes
        });
    }
    let mut report = Report::default();
    let reload = async {
        loop {
            sleep(RELOAD_INTERVAL).await;
            nginx.process.signal(Signal::HUP);
            report.reloads += 1;
        }
    };
    let outcomes = tokio::select! {
        outcomes = callers.join_all() => outcomes,
        never = reload => never,
    };
    sidecar.stop().await;
    let processed = processed.lock().unwrap();
    for (id, outcome) in outcomes.into_iter().flatten() {
        report.processed_twice += usize::from(processed[id] > 1);
        match outcome {
            Ok(()) => report.answered += 1,
            Err(word) => {
                report.processed_though_said_not_sent +=
                    usize::from(word == "upstream_unreachable" && processed[id] > 0);
                *report.lost.entry(word).or_default() += 1;
            }
        }
    }
    report
}

/// Half have no body. The others' are up to 256 KiB, with or without a stated length.
async fn call(
    client: &super::web::WebClient,
    url: &str,
    id: usize,
    random: &mut fastrand::Rng,
) -> Result<(), String> {
    let mut some_size = |bits: u32| random.usize(..1_usize << bits) >> random.u32(..bits);
    let (mut upload, download) = (vec![0; some_size(18)], some_size(16));
    upload.truncate(if random.bool() { 0 } else { usize::MAX });
    random.fill(&mut upload);
    let expected = format!("{id} {} {}", crc32fast::hash(&upload), "x".repeat(download));
    let method = if upload.is_empty() { "GET" } else { "POST" };
    let body = match upload.is_empty() || random.bool() {
        true => Body::from(upload),
        false => Body::from_stream(tokio_stream::iter(
            upload.chunks(10_000).map(|chunk| std::io::Result::Ok(chunk.to_vec())).collect::<Vec<_>>(),
        )),
    };
    let request =
        http::Request::builder().method(method).uri(format!("{url}/{id}/{}/{download}", random.u64(..50)));
    let response = client.request(request.body(body).unwrap()).await.map_err(|error| format!("{error:?}"))?;
    let mark = ["fleetcap-error", "fleetcap-rejected", "fleetcap-aborted"]
        .iter()
        .find_map(|name| header(&response, name));
    let word = mark.map_or(format!("status {}, or a wrong body", response.status()), String::from);
    if read_body(response).await == Some(expected) { Ok(()) } else { Err(word) }
}
