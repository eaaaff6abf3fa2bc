//! `fleetcap run`.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::real::*;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;
use tokio::process::Command;

use crate::{FLEETCAP, text};

fn run(fleet: &Fleet, flags: &str, command: &[&str]) -> Command {
    let mut run = Process::command(&fleet.program);
    run.args(["run", "--server", &fleet.cluster.servers(), "--limit", LIMIT]).args(flags.split_whitespace());
    run.arg("--").args(command);
    run
}

struct Job {
    wrapper: Process,
    ids: String,
    dir: TempDir,
}

impl Job {
    /// A shell that ignores SIGTERM or not, with a child of its own.
    async fn start(fleet: &Fleet, on_term: &str) -> Self {
        start_script(fleet, "", &format!("trap '{on_term}' TERM; sleep 600 & echo $$ $! > ids; wait; wait"))
            .await
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.dir.path().join(file)).unwrap()
    }

    async fn ends_with(mut self, status: Option<i32>) {
        assert_eq!(within(self.wrapper.wait()).await.unwrap().code(), status);
        let runs = |id| {
            fs::read_to_string(Path::new("/proc").join(id).join("stat"))
                .is_ok_and(|stat| !stat.contains(") Z"))
        };
        eventually("the job and its child to end", || !self.ids.split_whitespace().any(runs)).await;
    }
}

#[tokio::test]
async fn the_commands_arguments_output_and_status_are_its_own() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(1).await;
    for (command, status, printed) in [
        (&["printf", "%s|", "$HOME; a b", "--limit"][..], 0, "$HOME; a b|--limit|"),
        (&["sh", "-c", "exit 3"], 3, ""),
        (&["sh", "-c", "kill -KILL $$"], 137, ""),
        (&["no-such-program"], 127, ""),
        (&["/"], 126, ""),
    ] {
        let output = within(run(&fleet, "--max-wait 0s", command).output()).await.unwrap();
        assert_eq!(
            (output.status.code(), text(&output.stdout).as_str()),
            (Some(status), printed),
            "{}",
            text(&output.stderr)
        );
    }
    assert_eq!(fleet.limit().await.pods(), 0);
}

#[tokio::test]
async fn a_job_holds_one_permit_and_queued_jobs_keep_their_order_through_an_election() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    fleet.set_cap(2).await;
    let first = Job::start(&fleet, "exit 0").await;
    assert_eq!(fleet.limit_when("its call", |limit| limit.in_flight() == 1).await.granted(), 1);
    fleet.set_cap(1).await;
    let mut queued = Vec::new();
    for number in 1..=8 {
        let mut job = run(&fleet, "", &["sh", "-c", &format!("printf {number} >> order")]);
        queued.push(Process::spawn(job.current_dir(first.dir.path())).unwrap());
        fleet.limit_when("another waiter", |limit| limit.waiting() == number).await;
    }
    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;
    fleet.limit_when("every waiter", |limit| limit.waiting() == 8).await;
    first.wrapper.signal(Signal::TERM);
    for mut job in queued {
        assert!(within(job.wait()).await.unwrap().success());
    }
    assert_eq!(first.read("order"), "12345678");
}

#[tokio::test]
async fn it_waits_for_a_permit_and_a_refusal_has_a_status_of_its_own() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    let unknown = run(&fleet, "", &["echo", "ran"]).output().await.unwrap();
    assert!(unknown.status.code() == Some(75) && text(&unknown.stderr).contains("unknown_limit"));
    fleet.set_cap(1).await;
    let job = Job::start(&fleet, "exit 7").await;
    let refused = run(&fleet, "--max-wait 100ms", &["echo", "ran"]).output().await.unwrap();
    assert_eq!((refused.status.code(), refused.stdout.len()), (Some(75), 0));

    let end_the_first = async {
        fleet.limit_when("a waiter", |limit| limit.waiting() == 1).await;
        job.wrapper.signal(Signal::TERM);
        job.ends_with(Some(7)).await;
    };
    let (patient, ()) = tokio::join!(run(&fleet, "", &["echo", "ran"]).output(), end_the_first);
    assert_eq!(text(&patient.unwrap().stdout), "ran\n");
}

#[tokio::test]
async fn neither_a_killed_wrapper_nor_a_lost_lease_leaves_any_of_the_job_running() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_brief(2).await;
    let (orphaned, stubborn) = (Job::start(&fleet, "").await, Job::start(&fleet, "").await);
    orphaned.wrapper.signal(Signal::TERM);
    orphaned.wrapper.signal(Signal::KILL);
    orphaned.ends_with(None).await;
    fleet.cluster.kill().await;
    stubborn.ends_with(Some(69)).await;
}

/// Starts a script that writes the ids of its processes to `ids`, and waits for that.
async fn start_script(fleet: &Fleet, flags: &str, script: &str) -> Job {
    let dir = tempfile::tempdir().unwrap();
    let mut command = run(fleet, flags, &["sh", "-c", script]);
    command.current_dir(&dir).process_group(0).stderr(fs::File::create(dir.path().join("log")).unwrap());
    let wrapper = Process::spawn(&mut command).unwrap();
    let ids = wait_for("the job", async || {
        fs::read_to_string(dir.path().join("ids")).ok().filter(|ids| ids.ends_with('\n'))
    })
    .await;
    Job { wrapper, ids, dir }
}

/// One in the job's own group, one in another group, and an orphan in another session. None heeds SIGTERM.
const SCATTERED: &str = "trap '' TERM; sleep 600 & a=$!; timeout 1h sh -c 'trap \"\" TERM; echo $$ >b; exec sleep 600' &
    setsid -f sh -c 'echo $$ >c; exec sleep 600'; until [ -s b ] && [ -s c ]; do sleep 0.01; done; echo $a $! $(cat b c) >ids";

#[tokio::test]
#[ignore = "needs setsid and timeout"]
async fn however_a_job_is_ended_all_its_descendants_are_over_before_the_next_job_starts() {
    for ending in ["lease", "wrapper", "group", "holder", "command"] {
        let fleet = Fleet::start(FLEETCAP, 1).await;
        fleet.set_brief(1).await;
        let script =
            format!("echo $PPID >holder; {SCATTERED}; until [ -e stop ]; do sleep 0.01; done; exit 3");
        let job = start_script(&fleet, "--stop-timeout 300ms", &script).await;
        let survivors = format!("for id in {}; do [ -e /proc/$id ] && echo $id; done; true", job.ids.trim());
        let end_it = async {
            let lease =
                fleet.limit_when("a waiter", |limit| limit.waiting() == 1).await.leases[0].id.to_string();
            match ending {
                "lease" => assert!(fleet.cli(&["lease", "evict", &lease]).await.status.success()),
                "wrapper" => job.wrapper.signal(Signal::KILL),
                "group" => {
                    kill_process_group(Pid::from_raw(job.wrapper.id().unwrap() as i32).unwrap(), Signal::KILL)
                        .unwrap()
                }
                "holder" => kill_process(
                    Pid::from_raw(job.read("holder").trim().parse().unwrap()).unwrap(),
                    Signal::KILL,
                )
                .unwrap(),
                _ => fs::write(job.dir.path().join("stop"), "").unwrap(),
            }
        };
        let next =
            within(async { tokio::join!(run(&fleet, "", &["sh", "-c", &survivors]).output(), end_it).0 })
                .await
                .unwrap();
        assert_eq!((next.status.code(), text(&next.stdout).as_str()), (Some(0), ""), "{ending}");
        eventually("it to say what it killed", || job.read("log").contains("fleetcap: killed ")).await;
        let status = [("lease", 69), ("holder", 137), ("command", 3)].into_iter().find(|it| it.0 == ending);
        job.ends_with(status.map(|it| it.1)).await;
    }
}

#[tokio::test]
async fn a_job_whose_lease_is_lost_has_time_to_stop_within_grace() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    let (lease_ttl, grace) = (seconds(2), seconds(8));
    fleet.set(SetLimitRequest { max_concurrent: Some(1), lease_ttl, grace, ..Default::default() }).await;
    let mut job = start_script(
        &fleet,
        "",
        "trap 'sleep 1; echo clean >stopped; exit' TERM; echo $$ >ids; sleep 600 & wait",
    )
    .await;
    fleet.cluster.kill().await;
    assert_eq!(within(job.wrapper.wait()).await.unwrap().code(), Some(69));
    assert!(
        job.read("stopped") == "clean\n"
            && job.read("log").contains("lease_lost")
            && !job.read("log").contains("killed")
    );
}

#[tokio::test]
async fn a_job_whose_lease_is_lost_runs_on_until_its_stop_timeout_before_the_kill() {
    let mut fleet = Fleet::start(FLEETCAP, 1).await;
    let (lease_ttl, grace) = (seconds(2), seconds(8));
    fleet.set(SetLimitRequest { max_concurrent: Some(1), lease_ttl, grace, ..Default::default() }).await;
    let mut job = start_script(&fleet, "--stop-timeout 3s", "echo $$ >ids; exec sleep 600").await;
    let lost_from = Instant::now();
    fleet.cluster.kill().await;
    assert_eq!(within(job.wrapper.wait()).await.unwrap().code(), Some(69));
    // `grace`, less the timeout and half a second's notice. A slow machine only makes it longer.
    assert!(lost_from.elapsed() > Duration::from_millis(4_500), "{}", job.read("log"));
}

#[tokio::test]
async fn the_permit_is_kept_while_the_rest_of_a_job_finishes() {
    let fleet = crate::fleet_with_cap(1).await;
    let mut job = start_script(
        &fleet,
        "--stop-timeout 1h",
        "(until [ -e stop ]; do sleep 0.01; done; echo all >out) & echo $$ >ids",
    )
    .await;
    eventually("the command to end", || !Path::new("/proc").join(job.ids.trim()).exists()).await;
    assert_eq!(run(&fleet, "--max-wait 0s", &["true"]).output().await.unwrap().status.code(), Some(75));
    fs::write(job.dir.path().join("stop"), "").unwrap();
    assert!(within(job.wrapper.wait()).await.unwrap().success());
    assert_eq!([job.read("out"), job.read("log")], ["all\n", ""]);
}

#[tokio::test]
async fn a_waiting_job_outlasts_an_ignored_signal_and_the_replacement_of_the_binary() {
    let (fleet, dir) = (crate::fleet_with_cap(0).await, tempfile::tempdir().unwrap());
    let script = format!(
        "cp {FLEETCAP} copy; trap '' HUP; exec ./copy run --server {} --limit {LIMIT} -- sh -c 'kill -HUP $$; exit 5'",
        fleet.cluster.servers()
    );
    let mut wrapper = Process::spawn(
        Process::command("sh".as_ref()).args(["-c", &script]).current_dir(&dir).process_group(0),
    )
    .unwrap();
    fleet.limit_when("a waiter", |limit| limit.pods() == 1).await;
    kill_process_group(Pid::from_raw(wrapper.id().unwrap() as i32).unwrap(), Signal::HUP).unwrap();
    fs::remove_file(dir.path().join("copy")).unwrap();
    fleet.set_cap(1).await;
    assert_eq!(within(wrapper.wait()).await.unwrap().code(), Some(5));
}

#[tokio::test]
async fn a_run_inside_a_run_fails_at_once_only_if_it_could_only_wait_for_itself() {
    let (fleet, other) = (Fleet::start(FLEETCAP, 1).await, crate::fleet_with_cap(1).await);
    let (same, by_name) =
        (fleet.cluster.servers(), fleet.cluster.servers().replace("127.0.0.1", "localhost"));
    for (cap, inner_flags, status) in [
        (1, format!("--server {same}"), 75),
        (1, format!("--server {by_name}"), 75),
        (1, format!("--server {}", other.cluster.servers()), 0),
        (2, format!("--server {same} --key other"), 0),
        (2, format!("--server {same} --key tenant"), 75),
    ] {
        fleet
            .set(SetLimitRequest { max_concurrent: Some(cap), per_key_max: Some(1), ..Default::default() })
            .await;
        let inner = format!("env -i {FLEETCAP} run --limit {LIMIT} {inner_flags} -- /bin/sh -c :; exit $?");
        let output = within(run(&fleet, "--key tenant", &["sh", "-c", &inner]).output()).await.unwrap();
        let said = text(&output.stderr);
        assert_eq!(
            (output.status.code(), said.contains("wait for itself")),
            (Some(status), status == 75),
            "{inner_flags}: {said}"
        );
    }
}

#[tokio::test]
async fn a_run_inside_a_run_sees_that_it_would_wait_for_itself_on_a_link() {
    let fleet = crate::fleet_with_cap(1).await;
    let server = fleet.cluster.servers();
    for settings in [format!("linking --max-rate 9/1m --also {LIMIT}"), "other --max-concurrent 1".into()] {
        let set = format!("{FLEETCAP} limit set {settings} --server {server}");
        assert!(within(run(&fleet, "", &["sh", "-c", &set]).output()).await.unwrap().status.success());
    }
    for (outer, inner, status) in
        [(LIMIT, "linking", 75), ("linking", LIMIT, 75), ("linking", "linking", 75), ("linking", "other", 0)]
    {
        let under = |limit| format!("run --server {server} --limit {limit} --");
        let line = format!("{} {FLEETCAP} {} /bin/sh -c :", under(outer), under(inner));
        let output =
            within(Process::command(FLEETCAP.as_ref()).args(line.split(' ')).output()).await.unwrap();
        let said = text(&output.stderr);
        assert_eq!(
            (output.status.code(), said.contains("wait for itself")),
            (Some(status), status == 75),
            "{said}"
        );
    }
}

#[tokio::test]
#[ignore = "needs root, for a PID namespace"]
async fn as_pid_1_it_reaps_orphans_and_ends_what_is_left() {
    let fleet = crate::fleet_with_cap(1).await;
    let orphan = "(sh -c 'echo $$ >id' &); until [ -s id ]; do sleep 0.01; done; while kill -0 $(cat id) 2>/dev/null; do sleep 0.01; done";
    // Without the second flag, /proc gives other ids than the namespace's own.
    for flags in ["--pid --fork --kill-child --mount-proc", "--pid --fork --kill-child"] {
        let (inner, dir) = (
            run(&fleet, "--stop-timeout 100ms", &["sh", "-c", &format!("{orphan}; sleep 600 & exit 6")]),
            tempfile::tempdir().unwrap(),
        );
        let mut command = Process::command("unshare".as_ref());
        command.args(flags.split(' ')).arg(FLEETCAP).args(inner.as_std().get_args()).current_dir(&dir);
        let output = within(command.output()).await.unwrap();
        assert!(
            output.status.code() == Some(6) && text(&output.stderr).contains("sent SIGTERM to"),
            "{output:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs setsid, pgrep and timeout"]
async fn off_a_terminal_the_job_has_a_group_of_its_own_and_a_kill_by_its_name_leaves_nothing() {
    let fleet = crate::fleet_with_cap(1).await;
    let run =
        format!("{FLEETCAP} run --server {} --limit {LIMIT} --stop-timeout 1h --", fleet.cluster.servers());
    let started = "until [ -s id ]; do sleep 0.01; done";
    let gone = "while kill -0 $(cat id) 2>/dev/null; do sleep 0.01; done; echo gone";
    for (script, printed) in [
        (format!("{run} sh -c 'sleep 600 & kill 0'; echo $?"), "143\n"),
        (
            format!(
                "{run} sh -c 'timeout 1h sh -c \"echo \\$\\$ >id; exec sleep 600\"; :' & {started}; kill $!; wait $!; {gone}"
            ),
            "gone\n",
        ),
        (
            format!(
                "{run} sh -c 'sleep 600 & echo $! >id; wait' the-name & {started}; kill -9 $(pgrep -s 0 -f 'the-nam[e]$'); {gone}"
            ),
            "gone\n",
        ),
    ] {
        let (mut command, dir) = (Process::command("setsid".as_ref()), tempfile::tempdir().unwrap());
        let output = within(command.args(["sh", "-c", &script]).current_dir(&dir).output()).await.unwrap();
        assert_eq!(text(&output.stdout), printed, "{script}");
    }
}
