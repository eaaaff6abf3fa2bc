//! `fleetcap run`.

use std::{fs, path::Path, process::Stdio};

use fleetcap_tests::real::*;
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::process::Command;

use crate::{FLEETCAP, text};

fn run(fleet: &Fleet, flags: &str, command: &[&str]) -> Command {
    let mut run = Process::command(&fleet.program);
    run.args(["run", "--server", &fleet.cluster.servers(), "--limit", LIMIT]).args(flags.split_whitespace());
    run.arg("--").args(command);
    run
}

/// A shell that ignores SIGTERM or not, with a child of its own.
struct Job {
    wrapper: Process,
    ids: String,
    _dir: TempDir,
}

impl Job {
    async fn start(fleet: &Fleet, on_term: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let script = format!("trap '{on_term}' TERM; sleep 600 & echo $$ $! > ids; wait; wait");
        let wrapper =
            Process::spawn(run(fleet, "", &["sh", "-c", &script]).current_dir(&dir).stderr(Stdio::null()))
                .unwrap();
        let ids = wait_for("the job", async || {
            fs::read_to_string(dir.path().join("ids")).ok().filter(|ids| ids.ends_with('\n'))
        })
        .await;
        Self { wrapper, ids, _dir: dir }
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
