//! The SDKs of every language, against real nodes.

mod c;
mod dotnet;
mod forks;
mod mixed;
mod pod;
mod python;
mod scenarios;

use std::{
    path::PathBuf,
    process::{Output, Stdio},
    sync::LazyLock,
};

use fleetcap_tests::real::{Fleet, Process};
use tokio::process::Command;

const FLEETCAP: &str = env!("CARGO_BIN_EXE_fleetcap-under-test");
const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The directory that `tests/build-sdks` fills.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut script = std::process::Command::new(format!("{WORKSPACE}/tests/build-sdks"));
    printed(script.stdin(Stdio::null()).output().unwrap()).trim().into()
});

fn command(program: impl Into<PathBuf>) -> Command {
    let mut command = Process::command(&program.into());
    command.current_dir(WORKSPACE).env("no_proxy", "127.0.0.1").env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// It must succeed.
async fn run(command: &mut Command) -> String {
    printed(command.output().await.unwrap())
}

fn printed(Output { status, stdout, stderr }: Output) -> String {
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(status.success(), "{status}\n{stdout}\n{stderr}");
    stdout
}

/// Also those of pods that have gone, which a limit's `pods` leaves out.
async fn leases(fleet: &Fleet) -> usize {
    let listed = printed(fleet.cli(&["lease", "list", "--output=json"]).await);
    serde_json::from_str::<serde_json::Value>(&listed).unwrap()["leases"].as_array().map_or(0, Vec::len)
}
