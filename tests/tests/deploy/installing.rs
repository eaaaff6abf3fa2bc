//! What users do before anything else: install the binary, and depend on the SDK.

use std::{fs, path::Path};

use fleetcap_tests::real::*;

use crate::{WORKSPACE, run, text};

/// The workspace's own target directory is locked while tests run.
const TARGET_DIR: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/installing");

async fn cargo(dir: &Path, arguments: &[&str]) -> String {
    let mut command = Process::command(env!("CARGO").as_ref());
    command
        .env("CARGO_TARGET_DIR", TARGET_DIR)
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_DEV_DEBUG", "false");
    // A protoc that cannot work shows that none is used.
    if arguments.contains(&"--git") {
        command.env("PROTOC", "false");
    }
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

#[tokio::test]
#[ignore = "needs tar and a registry, and builds the packages from scratch"]
async fn the_binary_installed_from_the_packages_runs_the_demo() {
    let (dir, version) = (tempfile::tempdir().unwrap(), env!("CARGO_PKG_VERSION"));
    // Installing them builds them all, so they are not also built one by one.
    cargo(WORKSPACE.as_ref(), &["package", "--workspace", "--no-verify", "--allow-dirty"]).await;
    let mut patches = String::from("[patch.crates-io]\n");
    for name in [
        "fleetcap",
        "fleetcap-agent",
        "fleetcap-control-plane",
        "fleetcap-fork",
        "fleetcap-proto",
        "fleetcap-transport",
        "fleetcap-sdk",
        "fleetcap-sidecar",
    ] {
        run(&format!("tar -xf {TARGET_DIR}/package/{name}-{version}.crate -C {}", dir.path().display()))
            .unwrap();
        if name != "fleetcap" {
            patches += &format!("{name} = {{ path = {:?} }}\n", dir.path().join(format!("{name}-{version}")));
        }
    }
    fs::write(dir.path().join("unpublished.toml"), patches).unwrap();
    let package = format!("fleetcap-{version}");
    cargo(
        dir.path(),
        &[
            "install",
            "--path",
            &package,
            "--config",
            "unpublished.toml",
            "--locked",
            "--debug",
            "--root",
            ".",
        ],
    )
    .await;
    let printed = run(&format!("{}/bin/fleetcap demo", dir.path().display())).unwrap();
    assert!(printed.contains("PEAK AT THE VENDOR"), "{printed}");
}
