//! Runs the tutorial's commands in one shell, and compares what they print with the page.

use std::{fs, os::unix::fs::symlink, process::Stdio};

use fleetcap_tests::real::*;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{FLEETCAP, outcome};

const PAGE: &str = include_str!("../../../docs/tutorial.md");
const AFTER_EACH: &str = "@@ status ";

/// Ends whatever the shell has left running.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// `…` stands for any text, and runs of spaces count as one.
fn matches(shown: &str, printed: &str) -> bool {
    let [shown, printed] = [shown, printed].map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    let mut pieces = shown.split('…');
    let (first, last) = (pieces.next().unwrap(), pieces.next_back());
    let rest = printed
        .strip_prefix(first)
        .and_then(|rest| pieces.try_fold(rest, |rest, it| Some(rest.split_once(it)?.1)));
    rest.is_some_and(|rest| last.map_or(rest.is_empty(), |last| rest.ends_with(last)))
}

#[tokio::test]
#[ignore = "needs bash, curl, Python and ruff"]
async fn every_command_prints_what_the_page_shows() {
    let (dir, ports) = (tempfile::tempdir().unwrap(), [(); 100].map(|()| free_address()));
    let port = |(index, piece): (usize, &str)| match piece
        .get(..2)
        .and_then(|digits| digits.parse::<usize>().ok())
    {
        Some(number) if index > 0 => ports[number].as_str().replace("127.0.0.1:", "") + &piece[2..],
        _ => if index > 0 { "74" } else { "" }.to_owned() + piece,
    };
    let page: String = PAGE.split("74").enumerate().map(port).collect();
    for program in blocks(&page, "python") {
        let path = dir.path().join(program.lines().next().unwrap().trim_start_matches("# "));
        fs::write(&path, program).unwrap();
        let lint = Process::command("ruff".as_ref()).args(["check", "--no-cache"]).arg(path).output().await;
        outcome(lint.unwrap()).unwrap();
    }
    let mut steps: Vec<(&str, Vec<&str>)> = Vec::new();
    for line in blocks(&page, "console").flat_map(str::lines) {
        match line.strip_prefix("$ ") {
            Some(command) => steps.push((command, Vec::new())),
            None => steps.last_mut().unwrap().1.push(line),
        }
    }

    symlink(FLEETCAP, dir.path().join("fleetcap")).unwrap();
    let script: String =
        steps.iter().map(|(command, _)| format!("{command}\necho {AFTER_EACH}$?\n")).collect();
    let mut bash = Process::command("bash".as_ref());
    bash.args(["-c", &format!("PATH=$PWD:$PATH\n{script}")]).current_dir(&dir).process_group(0);
    for (name, address) in
        [("SERVER", &ports[0]), ("SERVE_LISTEN", &ports[0]), ("SERVE_HTTP_LISTEN", &ports[1])]
    {
        bash.env(format!("FLEETCAP_{name}"), address.as_str());
    }
    let shell = bash.stdout(Stdio::piped()).spawn().unwrap();
    let _group = Group(Pid::from_raw(shell.id().unwrap() as i32).unwrap());
    let output = tokio::time::timeout(3 * TIMEOUT, shell.wait_with_output()).await.unwrap().unwrap();

    let (printed, count) = (String::from_utf8(output.stdout).unwrap(), steps.len());
    let mut lines = printed.lines();
    for (command, shown) in steps {
        let is_as_shown = shown.iter().all(|shown| lines.next().is_some_and(|line| matches(shown, line)));
        assert!(is_as_shown && lines.next() == Some(&format!("{AFTER_EACH}0")), "at `{command}`:\n{printed}");
    }
    assert!(count > 40);
}
