//! Servers that we did not write, on loopback. Each ends when it is dropped.

use std::fs;

use fleetcap_transport::Address;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{Process, free_address, wait_for};

pub struct Server {
    pub address: Address,
    pub process: Process,
    pub dir: TempDir,
}

impl Server {
    /// `http` goes in nginx's `http` block, with `ADDRESS` for where to listen. It is one process, with no access log.
    pub async fn nginx(http: &str) -> Self {
        Self::nginx_with("master_process off;", http).await
    }

    /// With a master process, which reloads on SIGHUP.
    pub async fn reloading_nginx(http: &str) -> Self {
        Self::nginx_with("master_process on;", http).await
    }

    /// `proxy` goes in a `listen` section, with `ADDRESS` for where to bind.
    pub async fn haproxy(proxy: &str) -> Self {
        let defaults =
            "mode http\n timeout connect 10s\n timeout client 60s\n timeout server 60s\n http-reuse always";
        let config =
            format!("global\n nbthread 1\n maxconn 4096\ndefaults\n {defaults}\nlisten proxy\n {proxy}\n");
        Self::start("haproxy -f config", &config).await
    }

    /// A forward proxy that wants the user `pod`, with the password `s3cret`. It logs to `log`.
    pub async fn tinyproxy() -> Self {
        Self::start(
            "tinyproxy -d -c config",
            "Listen HOST\nPort PORT\nBasicAuth pod s3cret\nLogFile \"log\"\n",
        )
        .await
    }

    /// `ADDRESS`, `HOST` and `PORT` are filled in, in the line and in the file `config`. The line runs beside that.
    pub async fn start(line: &str, config: &str) -> Self {
        let (address, dir) = (free_address(), tempfile::tempdir().unwrap());
        let (host, port) = address.as_str().split_once(':').unwrap();
        let fill = |text: &str| {
            text.replace("ADDRESS", address.as_str()).replace("HOST", host).replace("PORT", port)
        };
        fs::write(dir.path().join("config"), fill(config)).unwrap();
        let line = fill(line);
        let mut words = line.split_whitespace();
        let mut command = Process::command(words.next().unwrap().as_ref());
        let process = Process::spawn(command.args(words).current_dir(&dir))
            .unwrap_or_else(|error| panic!("{line}: {error}"));
        wait_for(&line, async || TcpStream::connect(address.as_str()).await.ok()).await;
        Self { address, process, dir }
    }

    pub fn port(&self) -> &str {
        self.address.as_str().split_once(':').unwrap().1
    }

    async fn nginx_with(main: &str, http: &str) -> Self {
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let main = format!("daemon off; {main} pid pid; events {{ worker_connections 4096; }}");
        Self::start(
            "nginx -e stderr -p . -c config",
            &format!("{main} http {{ access_log off; {temporary} {http} }}"),
        )
        .await
    }
}

impl Drop for Server {
    /// SIGKILL alone would leave a master's workers running.
    fn drop(&mut self) {
        self.process.signal(Signal::TERM);
        let id = self.process.id().and_then(|id| Pid::from_raw(id as i32));
        // The process is left for its own handle to reap.
        let _ = id.map(|id| waitid(WaitId::Pid(id), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    }
}
