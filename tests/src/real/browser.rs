//! Headless Chromium, driven over WebDriver. It can reach nothing but loopback.

use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use axum::body::Body;
use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::sleep;

use super::{
    Process, TIMEOUT, free_address, wait_for,
    web::{read_body, web_client},
};

pub struct Browser {
    session: String,
    /// It leads the process group that the browser is in.
    driver: Process,
    _profile: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let (address, profile, mut command) =
            (free_address(), tempfile::tempdir().unwrap(), Process::command("chromedriver".as_ref()));
        command.arg(address.as_str().replace("127.0.0.1:", "--port=")).env("TMPDIR", profile.path());
        let driver = Process::spawn(command.process_group(0).stdout(Stdio::null())).unwrap();
        wait_for("chromedriver", async || tokio::net::TcpStream::connect(address.as_str()).await.ok()).await;
        let args = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wanted = json!({ "acceptInsecureCerts": true, "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let mut browser = Self { session: format!("http://{address}/session"), driver, _profile: profile };
        let session = browser.command("", json!({ "capabilities": { "alwaysMatch": wanted } })).await;
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub async fn open(&self, url: &str) {
        self.command("/url", json!({ "url": url })).await;
    }

    /// The value of a JavaScript expression, in which `all(selector)` gives the text of each element that matches.
    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = format!(
            "const all = (selector) => [...document.querySelectorAll(selector)].map((it) => it.textContent); return {expression}"
        );
        self.command("/execute/sync", json!({ "script": script, "args": [] })).await
    }

    pub async fn until(&self, expression: &str) {
        let began = Instant::now();
        while self.evaluate(expression).await != true {
            if began.elapsed() > TIMEOUT {
                panic!(
                    "gave up waiting for {expression} on {}",
                    self.evaluate("document.body.innerText").await
                );
            }
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// A key as WebDriver names it.
    pub async fn press(&self, key: &str) {
        let strokes = ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        self.command("/actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes }] }))
            .await;
    }

    /// `scheme` is `light` or `dark`.
    pub async fn emulate(&self, [width, height]: [u32; 2], scheme: &str) {
        let size = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", size).await;
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        )
        .await;
        self.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
            .await;
    }

    pub async fn screenshot(&self, path: &Path) {
        let image = self.devtools("Page.captureScreenshot", json!({})).await;
        std::fs::write(path, BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap()).unwrap();
    }

    /// Exceptions, and what the content security policy refused, since this was last called.
    pub async fn errors(&self) -> Vec<String> {
        let entries = self.command("/se/log", json!({ "type": "browser" })).await;
        let entries = entries.as_array().unwrap().iter().filter(|entry| entry["source"] != "network");
        entries.map(|entry| entry["message"].to_string()).collect()
    }

    async fn devtools(&self, method: &str, params: Value) -> Value {
        self.command("/goog/cdp/execute", json!({ "cmd": method, "params": params })).await
    }

    async fn command(&self, path: &str, body: Value) -> Value {
        let request = http::Request::post(format!("{}{path}", self.session))
            .body(Body::from(body.to_string()))
            .unwrap();
        let response = web_client().request(request).await.unwrap();
        let (status, answer) = (response.status(), read_body(response).await.unwrap());
        assert!(status.is_success(), "{path}: {answer}");
        serde_json::from_str::<Value>(&answer).unwrap()["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if let Some(group) = self.driver.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
