//! The C example, built against the generated header.

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::*;

use crate::{BUILT, FLEETCAP, command, leases, run};

#[tokio::test]
#[ignore = "needs Python, maturin and .NET, which the library is built beside"]
async fn the_example_makes_a_call_is_refused_and_closes_its_lease_as_it_exits() {
    let dir = tempfile::tempdir().unwrap();
    let (program, library) = (dir.path().join("call"), BUILT.display());
    let flags =
        "-std=c99 -pedantic -Wall -Wextra -Werror -I client-sdk/ffi/include client-sdk/ffi/examples/call.c";
    let linking = [format!("-L{library}"), format!("-Wl,-rpath,{library}"), "-lfleetcap_ffi".into()];
    run(command("cc").args(flags.split(' ')).args(linking).arg("-o").arg(&program)).await;

    let fleet = Fleet::start(FLEETCAP, 1).await;
    for (cap, status, ending) in [(1, 0, "step 3 of the call\n"), (0, 75, "refused: wait_timeout\n")] {
        fleet
            .set(SetLimitRequest { max_concurrent: Some(cap), lease_ttl: seconds(120), ..Default::default() })
            .await;
        let mut call = command(&program);
        let output =
            within(call.arg(LIMIT).env("FLEETCAP_SERVER", fleet.cluster.servers()).output()).await.unwrap();
        assert!(
            output.status.code() == Some(status) && output.stdout.ends_with(ending.as_bytes()),
            "{output:?}"
        );
        wait_for("the lease to be closed", async || (leases(&fleet).await == 0).then_some(())).await;
    }
}
