//! What ships beside the code: packages, the image, Compose, the chart, the alerts and the Grafana dashboard.

mod chart;
mod compose;
mod installing;
mod monitoring;

use std::{process::Command, sync::LazyLock};

const FLEETCAP: &str = env!("CARGO_BIN_EXE_fleetcap-under-test");
const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

static IMAGE: LazyLock<&str> = LazyLock::new(|| {
    run(&format!("{WORKSPACE}/tests/build-image fleetcap-under-test")).unwrap();
    "fleetcap-under-test"
});

/// Runs a line of plain words from the top of the repository. Gives what it printed, or its errors too.
fn run(line: &str) -> Result<String, String> {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).current_dir(WORKSPACE).output();
    let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stdout) + &text(&output.stderr))
    }
}

/// A line to run when the test ends, however it ends.
struct Finally(String);

impl Drop for Finally {
    fn drop(&mut self) {
        let _ = run(&self.0);
    }
}

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{WORKSPACE}/{path}")).unwrap()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
