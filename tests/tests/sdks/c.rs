//! C programs, built against the generated header.

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::*;

use crate::{BUILT, FLEETCAP, command, leases, run};

/// Gives its exit status and its output. Its lease cannot expire during the test.
async fn build_and_run(source: &str, fleet: &Fleet, cap: u32) -> (Option<i32>, String) {
    let dir = tempfile::tempdir().unwrap();
    let (program, library) = (dir.path().join("program"), BUILT.display());
    let flags = "-std=gnu99 -pedantic -Wall -Wextra -Werror -I client-sdk/ffi/include".split(' ');
    let linking = [format!("-L{library}"), format!("-Wl,-rpath,{library}"), "-lfleetcap_ffi".into()];
    run(command("cc").args(flags).arg(source).args(linking).arg("-o").arg(&program)).await;

    fleet
        .set(SetLimitRequest { max_concurrent: Some(cap), lease_ttl: seconds(120), ..Default::default() })
        .await;
    let mut program = command(&program);
    let output =
        within(program.arg(LIMIT).env("FLEETCAP_SERVER", fleet.cluster.servers()).output()).await.unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

#[tokio::test]
#[ignore = "needs Python, maturin and .NET, which the library is built beside"]
async fn the_example_makes_a_call_is_refused_and_closes_its_lease_as_it_exits() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    for (cap, status, ending) in [(1, 0, "step 3 of the call\n"), (0, 75, "refused: wait_timeout\n")] {
        let ended = build_and_run("client-sdk/ffi/examples/call.c", &fleet, cap).await;
        assert!(ended.0 == Some(status) && ended.1.ends_with(ending), "{ended:?}");
        wait_for("the lease to be closed", async || (leases(&fleet).await == 0).then_some(())).await;
    }
}

#[tokio::test]
#[ignore = "needs Python, maturin and .NET, which the library is built beside"]
async fn a_child_uses_its_parents_handles_and_neither_exit_returns_the_parents_permit() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    assert_eq!(build_and_run("tests/programs/fork.c", &fleet, 2).await.0, Some(0));
    wait_for("the child's lease to be closed", async || (leases(&fleet).await == 1).then_some(())).await;
    assert_eq!(fleet.limit().await.granted(), 1);
}
