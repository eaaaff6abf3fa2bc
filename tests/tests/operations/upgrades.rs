//! This build beside the first release's own binary.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use fleetcap_proto::{
    Version,
    v1::{ListLimitsRequest, SetLimitRequest, limit_service_client::LimitServiceClient},
    version,
};
use fleetcap_tests::real::{sidecar::Sidecar, web::*, *};
use rustix::process::Signal;

use crate::{FLEETCAP, assert_says, outcome, until_readyz};

const CAP: u32 = 20;

static OLD: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/build-release")).output();
    Path::new(outcome(built.unwrap()).unwrap().trim()).join("fleetcap")
});

fn both() -> [&'static Path; 2] {
    [&OLD, FLEETCAP.as_ref()]
}

async fn run(program: &Path, line: &str) -> Result<String, String> {
    outcome(within(Process::command(program).args(line.split_whitespace()).output()).await.unwrap())
}

async fn stop(node: &mut Node) {
    let mut process = node.process.take().unwrap();
    process.signal(Signal::TERM);
    assert!(within(process.wait()).await.unwrap().success());
}

async fn restart_as(node: &mut Node, program: &Path) {
    stop(node).await;
    node.program = program.into();
    node.start().unwrap();
    until_readyz(node, "ok").await;
}

async fn status(fleet: &Fleet) -> String {
    run(FLEETCAP.as_ref(), &format!("cluster status --server {}", fleet.cluster.servers())).await.unwrap()
}

/// Under each leader in turn, each command line lowers the cap and raises it again, through each node.
async fn exercise(fleet: &Fleet, sidecars: &[Sidecar]) {
    let nodes = &fleet.cluster.nodes;
    for (leader, node) in nodes.iter().enumerate() {
        for (turn, program) in both().into_iter().enumerate() {
            let server = &nodes[(leader + turn + 1) % nodes.len()].grpc;
            let command = async |line: String| {
                wait_for(&line, async || run(program, &format!("{line} --server {server}")).await.ok()).await
            };
            command(format!("cluster transfer-leader {}", node.id)).await;
            command(format!("limit set {LIMIT} --max-concurrent {}", CAP / 2)).await;
            fleet.limit_when("the lowering", |limit| limit.enforced()).await;
            command(format!("limit set {LIMIT} --max-concurrent {CAP}")).await;
            fleet.vendor_sees(&[("old", CAP / 2), ("new", CAP / 2)]).await;
            assert_says(&command("lease list".into()).await, &["old", "new"]);
        }
        for sidecar in sidecars {
            assert_eq!(sidecar.get("/ms/0").await.status(), 200);
        }
    }
}

#[tokio::test]
#[ignore = "needs git, to build the first release"]
async fn a_cluster_is_upgraded_node_by_node_under_load_with_old_and_new_agents_and_commands() {
    let mut fleet = Fleet::start(&*OLD, 3).await;
    let (servers, web) = (fleet.cluster.servers(), WebServer::start(WebVendor::default().routes()).await);
    fleet
        .set(SetLimitRequest { max_concurrent: Some(CAP), lease_ttl: seconds(300), ..Default::default() })
        .await;
    let web_limit =
        "web --max-concurrent 9 --lease-ttl 5m --classes a:reserved=2 --per-key-max 3 --on-outage hold";
    run(&OLD, &format!("limit set {web_limit} --server {servers}")).await.unwrap();
    let mut pods = [(&**OLD, "demo-pod", "old"), (FLEETCAP.as_ref(), pod::SUBCOMMAND, "new")].map(
        |(program, subcommand, name)| {
            let (name, server, limit, vendor) =
                (name.into(), servers.clone(), LIMIT.into(), fleet.vendor.address());
            Pod::start(
                program,
                subcommand,
                pod::Args { name, server, limit, vendor, workers: 30, call_ms: 200, max_cost: None },
            )
            .unwrap()
        },
    );
    let sidecars = both().map(|program| {
        let address = free_address();
        let flags =
            format!("--limit web --class a --listen {address} --upstream {} --max-wait 60s", web.url(""));
        Sidecar::start_at(program, &servers, address, &flags)
    });
    for sidecar in &sidecars {
        sidecar.until_probe("/readyz", 200).await;
    }
    fleet.vendor_sees(&[("old", CAP / 2), ("new", CAP / 2)]).await;
    let lease_ids =
        async |fleet: &Fleet| fleet.limit().await.leases.iter().map(|it| it.id).collect::<Vec<_>>();
    let leases = lease_ids(&fleet).await;

    // Until the last node is upgraded, any of them can go back.
    for (node, program) in
        [(0, FLEETCAP.as_ref()), (0, &**OLD), (0, FLEETCAP.as_ref()), (1, FLEETCAP.as_ref())]
    {
        restart_as(&mut fleet.cluster.nodes[node], program).await;
        exercise(&fleet, &sidecars).await;
        assert_says(&status(&fleet).await, &["cluster version 1"]);
    }
    let mut needing_2 = tonic::Request::new(ListLimitsRequest::default());
    needing_2.metadata_mut().insert(version::HEADER, "2-2".parse().unwrap());
    assert_eq!(fleet.cluster.leader().await.unwrap(), 2);
    let relayed = LimitServiceClient::new(channel(&fleet.cluster.nodes[0].grpc)).list_limits(needing_2).await;
    assert_says(relayed.unwrap_err().message(), &["speaks protocols 2 to ", "this node 1 to 1"]);

    restart_as(&mut fleet.cluster.nodes[2], FLEETCAP.as_ref()).await;
    wait_for("the version to rise", async || {
        status(&fleet).await.contains(&format!("cluster version {}", Version::NEWEST)).then_some(())
    })
    .await;
    exercise(&fleet, &sidecars).await;

    assert_eq!((fleet.vendor.counts().peak, lease_ids(&fleet).await), (CAP, leases));
    for pod in &mut pods {
        let outcomes = pod.outcomes().await.unwrap();
        assert!(outcomes.keys().all(|outcome| ["ok", "full"].contains(&outcome.as_str())), "{outcomes:?}");
    }
}

#[tokio::test]
#[ignore = "needs git, to build the first release"]
async fn an_old_node_cannot_start_in_or_join_an_upgraded_cluster_but_can_restore_its_backup() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    let server = fleet.cluster.servers();
    fleet.set_cap(CAP).await;
    assert_says(&status(&fleet).await, &[&format!("cluster version {}", Version::NEWEST)]);

    let newcomer = fleet.cluster.plan_node(&OLD, "2".into(), free_address());
    newcomer.flags = vec![format!("--join={server}")];
    newcomer.start().unwrap();
    until_readyz(newcomer, &format!("the cluster is at version {}", Version::NEWEST)).await;
    let add = format!("cluster add 2={} --server {server}", newcomer.grpc);
    assert_says(&run(&OLD, &add).await.unwrap_err(), &["supports only up to 1", "upgrade"]);
    restart_waiting(newcomer).await;
    run(&OLD, &add).await.unwrap();

    let dir = tempfile::tempdir().unwrap();
    let (backup, restored) = (dir.path().join("backup"), dir.path().join("data"));
    run(FLEETCAP.as_ref(), &format!("backup {} --server {server}", backup.display())).await.unwrap();
    run(&OLD, &format!("restore {} --data-dir {}", backup.display(), restored.display())).await.unwrap();

    // The first has the version in its own log, and the second got it in a snapshot.
    for node in &mut fleet.cluster.nodes {
        node.kill().await;
        node.program = OLD.clone();
        let refusal = outcome(within(node.command().output()).await.unwrap()).unwrap_err();
        assert_says(&refusal, &[&format!("has format {}", Version::NEWEST)]);
    }
}

#[tokio::test]
#[ignore = "needs git, to build the first release"]
async fn the_charts_limits_wait_for_a_member_that_is_down_on_the_old_release_only_if_they_need_it() {
    let mut fleet = Fleet::start(&*OLD, 3).await;
    for node in &mut fleet.cluster.nodes[1..] {
        restart_as(node, FLEETCAP.as_ref()).await;
    }
    stop(&mut fleet.cluster.nodes[0]).await;
    let (dir, servers) = (tempfile::tempdir().unwrap(), fleet.cluster.servers());
    let apply = async |name: &str, setting: &str| {
        let file = dir.path().join(name);
        std::fs::write(&file, format!("limits: [{{name: {name}, {setting}}}]")).unwrap();
        run(FLEETCAP.as_ref(), &format!("chart apply --file {} --server {servers}", file.display())).await
    };

    let (rate, ()) = tokio::join!(apply("rate", "max_rate: 5/1s"), async {
        assert_says(&apply("cap", "max_concurrent: 5").await.unwrap(), &["created cap"]);
        let late = &mut fleet.cluster.nodes[0];
        late.program = FLEETCAP.into();
        late.start().unwrap();
    });
    assert_says(&rate.unwrap(), &["created rate"]);
}

async fn restart_waiting(node: &mut Node) {
    stop(node).await;
    node.program = FLEETCAP.into();
    node.start().unwrap();
    until_readyz(node, "fleetcap cluster add").await;
}

/// Every command, flag and variable that a program's help names.
async fn interface_of(program: &Path) -> BTreeSet<String> {
    let (mut found, mut commands) = (BTreeSet::new(), vec![String::new()]);
    while let Some(command) = commands.pop() {
        let help = run(program, &format!("{command} --help")).await.unwrap();
        let listed =
            help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help");
        commands.extend(names.map(|name| format!("{command} {name}")));
        let words = help.split(|c: char| !c.is_alphanumeric() && c != '-' && c != '_');
        let options =
            words.filter(|word| word.starts_with('-') && word.len() > 1 || word.starts_with("FLEETCAP_"));
        found.extend(options.map(|option| format!("{command} {option}")));
    }
    found
}

/// Each series of a node and a sidecar that have had calls: its type, or its name and labels.
async fn metrics_of(program: &Path) -> BTreeSet<String> {
    let (fleet, web) =
        (Fleet::start(program, 1).await, WebServer::start(WebVendor::default().routes()).await);
    run(
        program,
        &format!("limit set {LIMIT} --max-concurrent 9 --classes a --server {}", fleet.cluster.servers()),
    )
    .await
    .unwrap();
    let sidecar = fleet.sidecar(&format!("--upstream {} --class a --max-wait 60s", web.url(""))).await;
    assert_eq!(read_body(sidecar.get("/ms/0").await).await.unwrap(), "done");
    let mut found = BTreeSet::new();
    for address in [&fleet.cluster.nodes[0].http, &sidecar.admin] {
        let text = http_get(address, "/metrics").await.unwrap().1;
        let series = text.lines().filter(|line| !line.starts_with("# HELP"));
        found.extend(series.map(|line| {
            if line.starts_with('#') { line } else { line.rsplit_once(' ').unwrap().0 }.to_owned()
        }));
    }
    found
}

#[tokio::test]
#[ignore = "needs git, to build the first release"]
async fn every_released_flag_variable_and_metric_remains() {
    let [old, new] = both();
    for (released, now) in
        [(interface_of(old).await, interface_of(new).await), (metrics_of(old).await, metrics_of(new).await)]
    {
        assert!(released.len() > 100, "{released:?}");
        assert_eq!(&released - &now, BTreeSet::new());
    }
}
