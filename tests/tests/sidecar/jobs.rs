//! Shell jobs give the same output and status bare and under `fleetcap run`, on a terminal and off one.

use std::{
    fs::{self, File},
    io::{Read, Write},
    process::Stdio,
};

use fleetcap_tests::real::*;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use tokio::sync::watch;

use crate::{fleet_with_cap, text};

/// `$RUN` is nothing, or `fleetcap run` and its flags. The second of each is what the job prints.
const JOBS: &[(&str, &str)] = &[
    ("$RUN sh -c 'echo out; echo err >&2; exit 3'; echo $?", "out\nerr\n3\n"),
    ("printf 'b\\na\\n' | $RUN sort | $RUN tr a-z A-Z", "A\nB\n"),
    ("printf 'one\\ntwo\\n' >in; { $RUN sh -c 'read -r line'; cat; } <in", "two\n"),
    ("$RUN sh -c 'echo three >&3' 3>&1; ls /proc/self/fd >a; $RUN ls /proc/self/fd >b; cmp a b", "three\n"),
    ("$RUN yes | head -1; echo ${PIPESTATUS[0]}", "y\n141\n"),
    ("$RUN sh -c 'kill $$' 2>/dev/null & wait $! 2>/dev/null; echo $?", "143\n"),
    ("diff <(env -u _ | sort) <($RUN env -u _ | sort); umask 027; $RUN sh -c umask", "0027\n"),
    ("$RUN bash -c 'exec > >(gzip >f.gz); seq 200000' 3>&1 | cat; zcat f.gz | wc -l", "200000\n"),
    ("$RUN sh -c '(sleep 0.3; echo late) & setsid -f sh -c \"sleep 0.6; echo later\"' | cat", "late\nlater\n"),
    ("$RUN timeout 0.2 sleep 60; echo $?", "124\n"),
    ("trap '' HUP INT; diff <(grep '^Sig[IB]' /proc/self/status) <($RUN grep '^Sig[IB]' /proc/self/status); echo $?", "0\n"),
    (
        "nohup $RUN sh -c 'touch on; sleep 0.5; echo alive' </dev/null >out 2>&1 &
         until [ -e on ]; do sleep 0.01; done; kill -HUP $!; wait $!; echo $?; cat out",
        "0\nalive\n",
    ),
    ("env --block-signal=CHLD,USR1 $RUN grep SigBlk /proc/self/status", "SigBlk:\t0000000000010200\n"),
    // In a script, `&` ignores SIGINT. A job that asks for it all the same gets it.
    (
        "$RUN env --default-signal sh -c 'touch on; exec sleep 600' & until [ -e on ]; do sleep 0.01; done; kill -INT $!; wait $!; echo $?",
        "130\n",
    ),
    // A signal to the job's group arrives once, and so does one to the process that the shell started.
    (
        "for group in - ''; do rm -f on; setsid $RUN bash -c 'trap \"echo got\" USR1; touch on; for _ in {1..10}; do read -rt 0.1; done; true' <>pipe &
         until [ -e on ]; do sleep 0.01; done; kill -USR1 -- $group$!; wait $!; done",
        "got\ngot\n",
    ),
];

/// What is typed at an interactive shell, each after some text has been shown.
const SESSIONS: &[&[(&str, &str)]] = &[
    &[
        (
            "",
            "$RUN sh -c 'echo ask$0 >/dev/tty; read -r it </dev/tty; echo \"got $it\"' ed </dev/null | cat\n",
        ),
        ("asked", "fine\n"),
        ("got fine", ""),
    ],
    &[
        ("", "$RUN sh -c 'echo ask$0 >&2; read -r it; echo \"got $it\"' ed >out; cat out\n"),
        ("asked", "fine\n"),
        ("got fine", ""),
    ],
    &[
        ("", "$RUN sh -c 'echo ask$0; read -r it </dev/tty' ed </dev/null\n"),
        ("asked", "\x03"),
        ("ready>", "echo status $?\n"),
        ("status 130", ""),
    ],
    &[
        ("", "bash -c 'for _ in 1 2; do $RUN sh -c \"echo be\\$0; exec sleep 600\" gun; done'\n"),
        ("begun", "\x03"),
        ("ready>", "echo status $?\n"),
        ("status 130", ""),
    ],
    COUNTING_INTERRUPTS,
    &[
        ("", "$RUN sh -c 'echo $$ >pid; echo ask$0; read -r it; echo \"got $it\"; exit 4' ed\n"),
        ("asked", "\x1a"),
        ("Stopped", "fg\nfine\n"),
        ("got fine", "echo status $?\n"),
        ("status 4", ""),
    ],
    &[
        ("", "set -b; $RUN sh -c 'echo $$ >pid; read -r it; echo \"got $it\"' &\n"),
        ("Stopped", "fg\nfine\n"),
        ("got fine", ""),
    ],
    &[
        (
            "",
            "$RUN bash -c 'trap \"((n++))\" TERM; echo be$0; until ((n)); do sleep 0.1; done; sleep 0.5; echo count $n' gun &\n",
        ),
        ("begun", "kill %1\n"),
        ("count 1", ""),
    ],
    &[("", "$RUN timeout 1h sh -c 'echo be$0; exec sleep 600' gun\n"), ("begun", "\x03"), ("ready>", "")],
];

const COUNTING_INTERRUPTS: &[(&str, &str)] = &[
    (
        "",
        "$RUN bash -c 'trap \"((n++))\" INT; echo be$0; until ((n)); do sleep 0.1; done; sleep 0.5; echo count $n' gun\n",
    ),
    ("begun", "\x03"),
    ("count 1", ""),
];

/// A shell in a session of its own, and all that it prints.
struct Shell {
    process: Process,
    keyboard: Option<File>,
    screen: watch::Receiver<String>,
    dir: tempfile::TempDir,
}

impl Shell {
    fn start(run: &str, arguments: &[&str], on_terminal: bool) -> Self {
        let (dir, mut command) = (tempfile::tempdir().unwrap(), Process::command("setsid".as_ref()));
        let (mut output, theirs): (File, File) = if on_terminal {
            let terminal = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
            grantpt(&terminal).and(unlockpt(&terminal)).unwrap();
            let path = ptsname(&terminal, Vec::new()).unwrap();
            let flags = rustix::fs::OFlags::RDWR | rustix::fs::OFlags::NOCTTY | rustix::fs::OFlags::CLOEXEC;
            let theirs = rustix::fs::open(path, flags, rustix::fs::Mode::empty()).unwrap();
            command.arg("--ctty").stdin(theirs.try_clone().unwrap());
            (terminal.into(), theirs.into())
        } else {
            let (reader, writer) = std::io::pipe().unwrap();
            (std::os::fd::OwnedFd::from(reader).into(), std::os::fd::OwnedFd::from(writer).into())
        };
        // Whatever started the tests may have been ignoring signals.
        command.args(["env", "--default-signal", "bash", "--norc"]).args(arguments).current_dir(&dir);
        command.envs([
            ("RUN", run),
            ("PS1", "ready> "),
            ("TERM", "dumb"),
            ("HISTFILE", "/dev/null"),
            ("LC_ALL", "C"),
        ]);
        let process =
            Process::spawn(command.stdout(theirs.try_clone().unwrap()).stderr(Stdio::from(theirs))).unwrap();
        let (keyboard, (printed, screen)) =
            (on_terminal.then(|| output.try_clone().unwrap()), watch::channel(String::new()));
        std::thread::spawn(move || {
            let mut buffer = [0; 4_096];
            while let Ok(bytes @ 1..) = output.read(&mut buffer) {
                printed.send_modify(|screen| *screen += &text(&buffer[..bytes]).replace('\r', ""));
            }
        });
        Self { process, keyboard, screen, dir }
    }

    /// Whether the process that wrote the file `pid` is.
    fn job_is_stopped(&self) -> bool {
        let id = fs::read_to_string(self.dir.path().join("pid")).unwrap();
        fs::read_to_string(format!("/proc/{}/stat", id.trim())).unwrap().contains(") T")
    }
}

async fn wrappers() -> (Fleet, [String; 2]) {
    let fleet = fleet_with_cap(2).await;
    let run =
        format!("{} run --server {} --limit {LIMIT} --", fleet.program.display(), fleet.cluster.servers());
    (fleet, [String::new(), run])
}

#[tokio::test]
#[ignore = "needs bash, gzip and util-linux"]
async fn scripts_print_the_same_bare_and_under_run() {
    let (_fleet, wrappers) = wrappers().await;
    for (job, expected) in JOBS {
        for (run, on_terminal) in wrappers.iter().flat_map(|run| [(run, false), (run, true)]) {
            let mut shell = Shell::start(run, &["-c", &format!("mkfifo pipe; {job}")], on_terminal);
            let status = within(shell.process.wait()).await.unwrap();
            while within(shell.screen.changed()).await.is_ok() {}
            assert_eq!(
                (status.code(), shell.screen.borrow().as_str()),
                (Some(0), *expected),
                "{run} {on_terminal} {job}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs bash and util-linux"]
async fn prompts_and_the_terminals_keys_work_the_same_bare_and_under_run() {
    let (_fleet, wrappers) = wrappers().await;
    for (session, run) in SESSIONS.iter().flat_map(|session| wrappers.iter().map(move |run| (session, run))) {
        play(session, run).await;
    }
}

#[tokio::test]
#[ignore = "needs bash, strace and util-linux"]
async fn ctrl_c_arrives_once_however_slowly_the_holder_leaves_the_jobs_group() {
    let (_fleet, [_, run]) = wrappers().await;
    let slowly = "strace -DD -f -o /dev/null -e trace=setpgid -e inject=setpgid:delay_enter=300ms";
    play(COUNTING_INTERRUPTS, &format!("{slowly} {run}")).await;
}

async fn play(session: &[(&str, &str)], run: &str) {
    let (mut shell, mut seen) = (Shell::start(run, &["-i"], true), 0);
    for (shown, typed) in [("ready>", "")].iter().chain(session).chain(&[("", "exit\n")]) {
        let found =
            tokio::time::timeout(TIMEOUT, shell.screen.wait_for(|screen| screen[seen..].contains(shown)))
                .await;
        let at = found.ok().and_then(|screen| screen.ok()?[seen..].find(shown));
        seen +=
            shown.len() + at.unwrap_or_else(|| panic!("{run}: no {shown:?} in {}", *shell.screen.borrow()));
        // A shell waits only for its own child to stop. Under any wrapper, a reader that has yet to be scheduled
        // would take what is typed for the shell.
        eventually("the job to stop", || *shown != "Stopped" || shell.job_is_stopped()).await;
        shell.keyboard.as_ref().unwrap().write_all(typed.as_bytes()).unwrap();
    }
    within(shell.process.wait()).await.unwrap();
}
