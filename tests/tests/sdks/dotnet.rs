//! The .NET package's own tests, and the manual's examples in programs that install it.

use std::fs;

use axum::{Router, routing::get};
use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::{web::WebServer, *};
use serde_json::json;
use tokio::process::Command;

use crate::{BUILT, FLEETCAP, command, leases, pod::Sdk, run};

const PAGES: [&str; 3] = [
    include_str!("../../../docs/clients.md"),
    include_str!("../../../README.md"),
    include_str!("../../../docs/dotnet.md"),
];

pub fn runner() -> Command {
    let mut dotnet = command("dotnet");
    dotnet.arg(BUILT.join("dotnet/Tests.dll"));
    dotnet
}

#[tokio::test]
#[ignore = "needs Python, maturin and .NET"]
async fn its_own_tests_pass() {
    let printed = run(runner().args(["test", FLEETCAP])).await;
    assert!(printed.contains("passed, 0 failed"), "{printed}");
}

#[tokio::test]
#[ignore = "needs Python, maturin and .NET"]
async fn environment_exit_on_another_thread_keeps_only_the_permit_of_a_running_call() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet
        .set(SetLimitRequest { max_concurrent: Some(5), lease_ttl: seconds(120), ..Default::default() })
        .await;
    for (running, ms) in [(0, 1), (1, 600_000)] {
        let mut pod = Sdk::Dotnet.pod_with(&fleet, json!({ "name": "pod", "environment_exit": true }));
        pod.begin(json!({ "ms": ms, "max_wait": 60 })).await;
        pod.until_metric("admitted_total", 1).await;
        fleet.vendor_sees(&[("pod", running)]).await;
        pod.exit().await;
        assert_eq!((fleet.limit().await.granted(), leases(&fleet).await), (running, running as usize));
    }
}

/// Each `csharp` block is a whole program. A `text` block that comes next is what it prints.
fn examples() -> Vec<(&'static str, &'static str)> {
    let blocks: Vec<_> = PAGES.iter().flat_map(|page| page.split("```").skip(1).step_by(2)).collect();
    let output =
        |place: usize| blocks.get(place + 1).and_then(|next| next.strip_prefix("text\n")).unwrap_or("");
    let example = |(place, block): (_, &&'static str)| Some((block.strip_prefix("csharp\n")?, output(place)));
    blocks.iter().enumerate().filter_map(example).collect()
}

#[tokio::test]
#[ignore = "needs Python, maturin and .NET"]
async fn the_manuals_examples_run_on_the_packed_file_outside_the_checkout() {
    let (dir, fleet) = (tempfile::tempdir().unwrap(), Fleet::start(FLEETCAP, 1).await);
    let (feed, app) = (dir.path().join("feed"), dir.path().join("app"));
    let library = format!("-p:FleetcapLibrary={}", BUILT.join("libfleetcap_ffi.so").display());
    let pack = ["pack", "client-sdk/dotnet/Fleetcap", "--disable-build-servers", &library, "--output"];
    run(command("dotnet").args(pack).arg(&feed)).await;

    fs::create_dir(&app).unwrap();
    let sources = format!("<clear/><add key=\"local\" value=\"{}\"/>", feed.display());
    fs::write(
        app.join("nuget.config"),
        format!("<configuration><packageSources>{sources}</packageSources></configuration>"),
    )
    .unwrap();
    let dotnet = async |line: &str| {
        let mut dotnet = command("dotnet");
        dotnet.current_dir(&app).env("NUGET_PACKAGES", dir.path().join("packages"));
        run(dotnet.env("FLEETCAP_SERVER", fleet.cluster.servers()).args(line.split(' '))).await
    };
    dotnet("new web --no-restore").await;
    dotnet(concat!("add package Fleetcap --version ", env!("CARGO_PKG_VERSION"))).await;

    for name in ["fraud-vendor", "reports"] {
        fleet.set(SetLimitRequest { name: name.into(), max_concurrent: Some(5), ..Default::default() }).await;
    }
    let vendor = WebServer::start(Router::new().route("/score", get(async || "score 42"))).await;
    fleet.set_cap(5).await;
    let sidecar = fleet.sidecar(&format!("--upstream {}", vendor.url(""))).await;
    assert!(examples().len() >= 5);
    for (program, output) in examples() {
        let program = program
            .replace("127.0.0.1:7400", &fleet.cluster.servers())
            .replace("127.0.0.1:7402", sidecar.address.as_str())
            .replace("https://api.example.com", &vendor.url(""))
            .replace("app.Run();", ASK_AND_STOP);
        fs::write(app.join("Program.cs"), program).unwrap();
        dotnet("build --no-restore --disable-build-servers -warnaserror --output out").await;
        let printed = dotnet("out/app.dll --urls=http://127.0.0.1:0 --Logging:LogLevel:Default=None").await;
        assert!(printed.contains(output) && !printed.is_empty() && !printed.contains("refused"), "{printed}");
    }
}

/// Stands in for a server's first caller.
const ASK_AND_STOP: &str = "await app.StartAsync();
Console.WriteLine(await new HttpClient().GetStringAsync(app.Urls.Single() + \"/report\"));";
