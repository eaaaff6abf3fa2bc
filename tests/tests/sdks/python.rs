//! The Python package's own tests, and the ways to install it.

use std::fs;

use fleetcap_tests::real::*;
use tokio::process::Command;

use crate::{BUILT, FLEETCAP, WORKSPACE, command, run};

/// Python, with the package from the wheel.
pub fn with_package() -> Command {
    let mut python = command("python3");
    python.env("PYTHONPATH", BUILT.join("python"));
    python
}

#[tokio::test]
#[ignore = "needs Python, maturin and .NET"]
async fn its_own_tests_pass() {
    let arguments = ["-m", "pytest", "-p", "no:cacheprovider", "--quiet", "client-sdk/python/tests"];
    run(with_package().args(arguments).env("FLEETCAP_PROGRAM", FLEETCAP)).await;
}

#[tokio::test]
#[ignore = "needs Python, maturin, .NET, git and a registry, and builds the last commit"]
async fn pip_installs_it_from_the_wheel_the_sdist_and_git() {
    let (dir, fleet) = (tempfile::tempdir().unwrap(), Fleet::start(FLEETCAP, 1).await);
    fleet.set_cap(1).await;
    let only_file_in = |dir| fs::read_dir(dir).unwrap().next().unwrap().unwrap().path().display().to_string();
    let sdist = ["sdist", "--manifest-path", "client-sdk/python/Cargo.toml", "--out"];
    run(command("maturin").args(sdist).arg(dir.path().join("sdist"))).await;
    let checkout = fs::canonicalize(WORKSPACE).unwrap();
    let url = format!("git+file://{}#subdirectory=client-sdk/python", checkout.display());
    let sources = [only_file_in(BUILT.join("wheel")), only_file_in(dir.path().join("sdist")), url];
    assert!(sources[0].contains("-cp311-abi3-"), "{sources:?}");

    for source in sources {
        let site = tempfile::tempdir().unwrap();
        // Unoptimised, and with the dependencies that the wheel was built from.
        let mut pip = command("pip");
        pip.env("CARGO_TARGET_DIR", BUILT.join("cargo")).env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        pip.env("MATURIN_PEP517_ARGS", "--profile dev").current_dir(&site);
        run(pip.args(["install", "--no-cache-dir", "--target", ".", &source])).await;
        assert!(site.path().join("fleetcap/py.typed").exists());

        let program =
            "import fleetcap\nwith fleetcap.Client().bulkhead('vendor', max_wait=30).acquire(): print(42)";
        let mut python = command("python3");
        python.current_dir(&site).env("FLEETCAP_SERVER", fleet.cluster.servers());
        assert_eq!(run(python.args(["-c", program])).await, "42\n");
    }
}
