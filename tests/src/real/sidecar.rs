//! A real sidecar process on loopback.

use std::{fs::File, path::Path};

use axum::body::Body;
use fleetcap_transport::Address;
use http::Response;
use hyper::body::Incoming;
use rustix::process::Signal;
use tempfile::NamedTempFile;
use tokio::process::Command;

use super::{Fleet, LIMIT, Process, free_address, http_get, metric, wait_for, web::web_client, within};

pub struct Sidecar {
    pub process: Process,
    pub address: Address,
    pub admin: Address,
    log: NamedTempFile,
}

impl Fleet {
    /// One route on the usual limit, once it is ready.
    pub async fn sidecar(&self, flags: &str) -> Sidecar {
        self.sidecar_from(Process::command(&self.program), flags).await
    }

    pub async fn sidecar_from(&self, command: Command, flags: &str) -> Sidecar {
        let address = free_address();
        let flags = format!("--limit {LIMIT} --listen {address} {flags}");
        let sidecar = Sidecar::spawn(command, &self.cluster.servers(), address, &flags);
        sidecar.until_probe("/readyz", 200).await;
        sidecar
    }
}

impl Sidecar {
    pub fn start(program: &Path, servers: &str, flags: &str) -> Self {
        let address = free_address();
        Self::start_at(
            program,
            servers,
            address.clone(),
            &format!("--limit {LIMIT} --listen {address} {flags}"),
        )
    }

    pub fn start_at(program: &Path, servers: &str, address: Address, flags: &str) -> Self {
        Self::spawn(Process::command(program), servers, address, flags)
    }

    /// `command` ends with the program, and gets its arguments here.
    pub fn spawn(mut command: Command, servers: &str, address: Address, flags: &str) -> Self {
        let (admin, log) = (free_address(), NamedTempFile::new().unwrap());
        command
            .args(["agent", "--server", servers, "--admin-listen", admin.as_str()])
            .args(flags.split_whitespace());
        let process = Process::spawn(command.stderr(File::create(log.path()).unwrap())).unwrap();
        Self { process, address, admin, log }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub async fn get(&self, path: &str) -> Response<Incoming> {
        self.send("GET", path, &[]).await
    }

    pub async fn send(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> Response<Incoming> {
        let request = http::Request::builder().method(method).uri(self.url(path));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, value.as_bytes()));
        within(web_client().request(request.body(Body::empty()).unwrap())).await.unwrap()
    }

    pub async fn until_probe(&self, path: &str, status: u16) {
        wait_for(path, async || http_get(&self.admin, path).await.filter(|answer| answer.0 == status)).await;
    }

    /// Waits for one of the usual limit's series, such as `in_flight`.
    pub async fn until_metric(&self, name: &str, value: u32) {
        let series = format!("fleetcap_{name}{{limit=\"{LIMIT}\"}}");
        let read = async || {
            metric(&http_get(&self.admin, "/metrics").await?.1, &series).filter(|it| *it == f64::from(value))
        };
        wait_for(&format!("{series} to be {value}"), read).await;
    }

    /// Waits until it has returned its permits.
    pub async fn stop(mut self) {
        self.process.signal(Signal::TERM);
        assert!(within(self.process.wait()).await.unwrap().success());
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }
}
