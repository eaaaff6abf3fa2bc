//! What users do before anything else: install the binary, and depend on the SDK.

use std::{fs, path::Path};

use fleetcap_tests::real::*;

use crate::text;

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

async fn cargo(dir: &Path, arguments: &[&str]) -> String {
    let mut command = Process::command(env!("CARGO").as_ref());
    // The workspace's own target directory is locked while tests run. A protoc that cannot work shows that none is used.
    command
        .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("installing"))
        .env("PROTOC", "false");
    let output = command.current_dir(dir).args(arguments).output().await.unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    text(&output.stdout)
}

#[tokio::test]
#[ignore = "needs git and a registry, and builds the last commit from scratch"]
async fn the_installed_binary_serves_a_crate_outside_the_workspace() {
    let dir = tempfile::tempdir().unwrap();
    let url = format!("file://{}", fs::canonicalize(WORKSPACE).unwrap().display());
    cargo(dir.path(), &["install", "--git", &url, "--locked", "--debug", "--root", ".", "fleetcap"]).await;
    let fleet = Fleet::start(dir.path().join("bin/fleetcap"), 1).await;
    fleet.set_cap(1).await;

    cargo(dir.path(), &["new", "--vcs=none", "app"]).await;
    let app = dir.path().join("app");
    cargo(&app, &["add", "--git", &url, "fleetcap-sdk"]).await;
    // Not tokio, since the SDK asks for no particular runtime.
    cargo(&app, &["add", "pollster"]).await;
    let main = r#"fn main() {
        let client = fleetcap_sdk::Client::new(std::env::args().nth(1).unwrap()).unwrap();
        let vendor = client.bulkhead("vendor").with_queue(1, std::time::Duration::from_secs(30));
        print!("{:?}", pollster::block_on(vendor.run(|| async { 42 })));
        pollster::block_on(client.shutdown());
    }"#;
    fs::write(app.join("src/main.rs"), main).unwrap();
    assert_eq!(cargo(&app, &["run", "--", &fleet.cluster.servers()]).await, "Ok(42)");
    let locked = fs::read_to_string(app.join("Cargo.lock")).unwrap();
    assert!(["\"raft\"", "\"sled\"", "aws-lc"].iter().all(|unwanted| !locked.contains(unwanted)));
}
