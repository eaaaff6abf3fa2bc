//! Clients that we did not write. The programs are the ones in the manual, taken from it as they stand.

use std::{fs, process::Output};

use axum::{Router, routing::get};
use fleetcap_tests::real::*;

use crate::{FLEETCAP, Rig, text};

const MANUAL: &str = include_str!("../../../docs/clients.md");
const USUAL_ADDRESS: &str = "127.0.0.1:7402";

/// Runs the manual's `nth` block in some language against `address`.
async fn run_example(language: &str, nth: usize, command: &[&str], address: &str) -> String {
    let block = MANUAL.split(&format!("```{language}\n")).nth(nth + 1).unwrap().split("```").next().unwrap();
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(command[1]), block.replace(USUAL_ADDRESS, address)).unwrap();
    let mut program = Process::command(command[0].as_ref());
    let Output { stdout, stderr, .. } =
        within(program.args(&command[1..]).current_dir(&dir).env("no_proxy", "127.0.0.1").output())
            .await
            .unwrap();
    text(&stdout) + &text(&stderr)
}

async fn passes_and_sees_a_refusal(language: &str, command: &[&str]) {
    let rig = Rig::with_routes(1, "", Router::new().route("/score", get(async || "score 42"))).await;
    let admitted = run_example(language, 0, command, rig.sidecar.address.as_str()).await;
    assert_eq!(admitted.trim(), "score 42");
    let _holding = rig.sidecar.get("/stream").await;
    assert_eq!(run_example(language, 0, command, rig.sidecar.address.as_str()).await.trim(), "refused: full");
}

#[tokio::test]
#[ignore = "needs curl"]
async fn curl_passes_through() {
    passes_and_sees_a_refusal("bash", &["bash", "call.sh"]).await;
}

#[tokio::test]
#[ignore = "needs Python"]
async fn python_passes_through() {
    passes_and_sees_a_refusal("python", &["python3", "call.py"]).await;
}

#[tokio::test]
#[ignore = "needs Node"]
async fn node_passes_through() {
    passes_and_sees_a_refusal("js", &["node", "call.mjs"]).await;
}

#[tokio::test]
#[ignore = "needs a JDK"]
async fn java_passes_through() {
    passes_and_sees_a_refusal("java", &["java", "Call.java"]).await;
}

#[tokio::test]
#[ignore = "needs Python"]
async fn python_holds_a_permit() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(0).await;
    // It must wait for longer than it allows between lines, and release its permit, which would otherwise linger.
    let sidecar = fleet.sidecar("--permits --max-wait 60s --cancel-linger 1h").await;
    let raise_the_cap = async {
        sidecar.until_metric("queued", 1).await;
        tokio::time::sleep(std::time::Duration::from_secs(6)).await;
        fleet.set_cap(1).await;
    };
    let hold = run_example("python", 1, &["python3", "hold.py"], sidecar.address.as_str());
    assert_eq!(tokio::join!(hold, raise_the_cap).0, "working\n");
    sidecar.until_metric("admitted_total", 1).await;
    sidecar.until_metric("in_flight", 0).await;
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn grpcurl_passes_through_with_reflection() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(2).await;
    let sidecar = fleet.sidecar(&format!("--upstream http://{}", fleet.cluster.nodes[0].grpc)).await;
    sidecar.until_metric("permits", 1).await;
    let check = async || run_example("bash", 1, &["bash", "call.sh"], sidecar.address.as_str()).await;
    assert!(check().await.contains("SERVING"));
    fleet.set_cap(0).await;
    sidecar.until_metric("permits", 0).await;
    assert!(check().await.contains("ResourceExhausted"));
}
