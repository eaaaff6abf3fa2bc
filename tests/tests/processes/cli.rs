//! The command line.

use std::{fs, process::Stdio};

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::*;
use rustix::process::{Pid, Signal, kill_process, test_kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader, Lines},
    process::Child,
};

use crate::{FLEETCAP, take, text};

async fn until_line(
    lines: &mut Lines<BufReader<impl AsyncRead + Unpin>>,
    wanted: impl Fn(&str) -> bool,
) -> String {
    loop {
        let line = within(lines.next_line()).await.unwrap().expect("the output ended");
        if wanted(&line) {
            return line;
        }
    }
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn pid(child: &Child) -> Pid {
    Pid::from_raw(child.id().unwrap() as i32).unwrap()
}

#[tokio::test]
async fn one_command_shows_who_holds_a_full_limit_and_a_pods_name_stays_text() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    assert!(
        fleet
            .cli(&["limit", "set", LIMIT, "--max-concurrent", "3", "--grace", "1.5s"])
            .await
            .status
            .success()
    );
    let (_client, bulkhead) = fleet.embed("evil\x1b[2J\n\tpod").await;
    let _calls = take(&bulkhead, 3).await;
    let _waiter = tokio::spawn(async move { bulkhead.with_queue(1, TIMEOUT).acquire().await });
    fleet.limit_when("a report", |limit| (limit.in_flight(), limit.waiting()) == (3, 1)).await;

    for command in [["limit", "get", LIMIT], ["lease", "list", LIMIT]] {
        let shown = text(&fleet.cli(&command).await.stdout);
        let row = words(shown.lines().last().unwrap());
        assert_eq!(row[1..7], [LIMIT, r"evil\u{1b}[2J\n\tpod", "active", "3", "3", "1"], "{shown}");
        assert_eq!(row[9], "ago");
    }
    assert!(text(&fleet.cli(&["limit", "list"]).await.stdout).contains("1.5s"));
    assert_eq!(text(&fleet.cli(&["limit", "delete", LIMIT]).await.stdout), "deleted vendor\n");
}

#[tokio::test]
async fn mistakes_are_named_and_fail() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    let cases = [
        ("limit set vendor", "max_concurrent: it is required"),
        ("limit set vendor --max-concurrent -5", "-5 is not in 0..=1000000"),
        ("limit set vendor --max-concurrent 99999999999", "is not in 0..=1000000"),
        ("limit set Vendor --max-concurrent 5", "contains 'V'"),
        ("limit set vendor --max-concurrent 5 --grace 5", "use a number with a unit"),
        ("limit set vendor --max-concurrent 5 --lease-ttl 10ms", "lease_ttl: 0.01s is not allowed"),
        ("limit get vendr", "no limit called \"vendr\""),
        ("lease evict 77", "no lease 77"),
    ];
    for (command, message) in cases {
        let output = fleet.cli(&words(command)).await;
        assert!(
            !output.status.success() && text(&output.stderr).contains(message),
            "{}",
            text(&output.stderr)
        );
    }
    assert_eq!(fleet.cli(&["limit", "list", "--output", "json"]).await.stdout, b"{}\n");
    fleet.cluster.kill().await;
    assert!(text(&fleet.cli(&["watch"]).await.stderr).contains("start `fleetcap serve`"));
}

#[tokio::test]
async fn watch_draws_a_bar_for_each_pod_and_carries_on_after_a_failover() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    let mut command = Process::command(FLEETCAP.as_ref());
    let mut watch =
        command.args(["watch", "--server", &fleet.cluster.servers()]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    until_line(&mut lines, |line| line.contains("fleetcap limit set NAME")).await;
    fleet.set_cap(10).await;
    let _pods = [fleet.pod("a", 20), fleet.pod("b", 20)];
    until_line(&mut lines, |line| words(line).starts_with(&["b", "██████████", "5", "5"])).await;
    for start in ["Saturated: demand is", "Permits: 10 in use, 0 idle, 0 silent, 0 free"] {
        until_line(&mut lines, |line| line.starts_with(start)).await;
    }
    until_line(&mut lines, |line| line.ends_with(" joined")).await;

    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;
    until_line(&mut lines, |line| line.starts_with("STALE")).await;
    fleet.set_cap(20).await;
    until_line(&mut lines, |line| line.starts_with("vendor: cap 20")).await;
    let row = |line: &str| {
        line.starts_with(&fleet.cluster.nodes[leader].id) && words(line)[2..4] == ["follower", "no"]
    };
    wait_for("the status", async || {
        text(&fleet.cli(&["cluster", "status"]).await.stdout).lines().any(row).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_node_takes_settings_from_variables_and_logs_json() {
    let dir = tempfile::tempdir().unwrap();
    let mut command = Process::command(FLEETCAP.as_ref());
    command.env("FLEETCAP_SERVE_LISTEN", "127.0.0.1:0").env("FLEETCAP_SERVE_HTTP_LISTEN", "127.0.0.1:0");
    command.env("FLEETCAP_SERVE_LOG_FORMAT", "json").arg("serve").current_dir(&dir).stderr(Stdio::piped());
    let mut node = command.spawn().unwrap();
    let first = until_line(&mut BufReader::new(node.stderr.as_mut().unwrap()).lines(), |_| true).await;
    let logged: serde_json::Value = serde_json::from_str(&first).unwrap();

    let mut client = Process::command(FLEETCAP.as_ref());
    client
        .env("FLEETCAP_SERVER", logged["grpc"].as_str().unwrap())
        .args(words("limit set a --max-concurrent 1"));
    assert!(client.output().await.unwrap().status.success());
    assert!(dir.path().join("fleetcap-data/FORMAT").exists());
}

/// Runs the demo in a process group and a temporary directory of its own, and checks that both end up empty.
async fn demo(interrupt: bool) -> std::process::Output {
    let dir = tempfile::tempdir().unwrap();
    let mut command = Process::command(FLEETCAP.as_ref());
    command.arg("demo").env("TMPDIR", dir.path()).current_dir(&dir).process_group(0);
    let mut demo = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let group = pid(&demo);
    if interrupt {
        until_line(&mut BufReader::new(demo.stdout.as_mut().unwrap()).lines(), |line| {
            line.contains("10 pods")
        })
        .await;
        kill_process(group, Signal::INT).unwrap();
    }
    let output = within(demo.wait_with_output()).await.unwrap();
    assert!(test_kill_process_group(group).is_err(), "a process was left behind");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
    output
}

#[tokio::test]
async fn the_demo_holds_the_cap_where_per_pod_limits_do_not() {
    let output = demo(false).await;
    let shown = text(&output.stdout);
    assert!(output.status.success(), "{shown}{}", text(&output.stderr));
    assert!(shown.contains("The dashboard is at http://127.0.0.1:"), "{shown}");
    let peaks: Vec<u32> =
        shown.lines().rev().take(2).map(|line| words(line).pop().unwrap().parse().unwrap()).collect();
    assert_eq!(peaks, [50, 200], "{shown}");
}

#[tokio::test]
async fn completions_offer_the_public_commands_only() {
    let script = text(
        &Process::command(FLEETCAP.as_ref()).args(["completions", "bash"]).output().await.unwrap().stdout,
    );
    assert!(
        script.contains("transfer-leader")
            && script.contains("--max-concurrent")
            && !script.contains("demo-pod")
    );
}

#[tokio::test]
async fn an_interrupted_demo_leaves_nothing_behind() {
    assert!(!demo(true).await.status.success());
}

#[tokio::test]
#[ignore = "needs bash"]
async fn the_local_cluster_script_starts_three_nodes_and_stops_them() {
    let (dir, plan) = (tempfile::tempdir().unwrap(), Cluster::plan(FLEETCAP.as_ref(), 3).unwrap());
    let mut command =
        Process::command(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/local-cluster").as_ref());
    command.env("FLEETCAP", FLEETCAP).arg(dir.path()).args(plan.servers().split(',')).process_group(0);
    let mut script = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let (group, leader) = (pid(&script), plan.leader().await);
    kill_process(group, Signal::TERM).unwrap();
    within(script.wait()).await.unwrap();
    assert!(leader.is_ok() && test_kill_process_group(group).is_err(), "{leader:?}");
}

#[tokio::test]
async fn evicting_by_pod_name_selects_all_its_runs_and_frees_their_permits_early_only_by_force() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let lasting = SetLimitRequest { max_concurrent: Some(6), grace: seconds(600), ..Default::default() };
    fleet.set(lasting).await;
    let _other = fleet.pod_at(&fleet.cluster.servers(), "web-10", 1, 600_000);
    for _ in 0..2 {
        let mut dying = fleet.pod_at(&fleet.cluster.servers(), "web-1", 2, 600_000);
        fleet.vendor_sees(&[("web-1", 2), ("web-10", 1)]).await;
        dying.process.kill().await;
        fleet.vendor_sees(&[("web-1", 0)]).await;
    }
    fleet.limit_when("one pod", |limit| limit.pods() == 1).await;

    let unknown = fleet.cli(&words("lease evict --pod web")).await;
    assert!(!unknown.status.success() && text(&unknown.stderr).contains("no lease has the pod name \"web\""));
    assert_eq!(text(&fleet.cli(&words("lease evict --pod web-1")).await.stdout).lines().count(), 2);
    let limit = fleet.limit().await;
    let states: Vec<_> = limit.leases.iter().filter(|it| it.pod == "web-1").map(|it| &it.state).collect();
    assert!(states == ["evicted"; 2] && limit.granted() >= 5, "{limit:?}");

    assert!(fleet.cli(&words("lease evict --pod web-1 --force")).await.status.success());
    assert_eq!(fleet.limit().await.leases.iter().map(|it| &it.pod).collect::<Vec<_>>(), ["web-10"]);
}
