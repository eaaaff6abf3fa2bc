//! `fleetcap init`, and the commands that it prints.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Stdio};

use fleetcap_tests::real::*;

use crate::{FLEETCAP, assert_says, outcome};

async fn init(dir: &Path, flags: &str) -> Result<String, String> {
    outcome(
        Process::command(FLEETCAP.as_ref())
            .current_dir(dir.parent().unwrap())
            .arg("init")
            .arg(dir)
            .args(flags.split_whitespace())
            .output()
            .await
            .unwrap(),
    )
}

#[tokio::test]
async fn the_printed_commands_start_a_secure_cluster_whose_certificate_can_be_renewed() {
    let home = tempfile::tempdir().unwrap();
    let dir = home.path().join("it's $HOME");
    // Each node takes two ports, so each gets a loopback address that nothing else uses.
    let host = format!("127.202.{}", fastrand::u8(..));
    let port = free_address().port().min(u16::MAX - 1);
    let peers = format!("--peer a={host}.1:{port},b={host}.2:{port},c={host}.3:{port} --name lb.example");
    let script = init(&dir, &peers).await.unwrap().replace("\\\n", "");
    assert!(
        fs::read_dir(&dir)
            .unwrap()
            .all(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o077 == 0)
    );

    let shell = |script: &str| {
        let mut shell = Process::command("sh".as_ref());
        shell
            .args(["-c", &format!("fleetcap() {{ exec \"$0\" \"$@\"; }}\n{script}"), FLEETCAP])
            .current_dir(&home);
        shell
    };
    let (starts, rest): (Vec<_>, Vec<_>) = script.lines().partition(|line| line.ends_with('&'));
    let _nodes: Vec<_> = starts
        .iter()
        .map(|line| Process::spawn(shell(line.trim_end_matches('&')).stderr(Stdio::null())).unwrap())
        .collect();
    let ask = async |command: &str| {
        outcome(shell(&rest.join("\n").replace("cluster status", command)).output().await.unwrap())
    };
    wait_for("three members", async || {
        ask("cluster status").await.ok().filter(|it| it.matches(" yes ").count() == 3)
    })
    .await;
    ask("limit set vendor --max-concurrent 5 --tls-server-name lb.example").await.unwrap();
    let as_agent = "limit list --token-file \"${FLEETCAP_TOKEN_FILE%admin.token}agent.token\"";
    assert_says(&ask(as_agent).await.unwrap_err(), &["role agent"]);

    let before = fs::read(dir.join("admin.token")).unwrap();
    assert_says(&init(&dir, &peers).await.unwrap_err(), &["not empty", "--renew"]);
    init(&dir, "--name new.example --renew").await.unwrap();
    wait_for("the new name", async || ask("limit list --tls-server-name new.example").await.ok()).await;
    ask("limit list --tls-server-name lb.example").await.unwrap();
    ask("limit list").await.unwrap();
    assert!(before.ends_with(b"\n") && fs::read(dir.join("admin.token")).unwrap() == before);
}

#[tokio::test]
async fn a_mistake_is_named_and_nothing_is_written() {
    let home = tempfile::tempdir().unwrap();
    for (flags, words) in [
        ("--peer a=h:1,b=h:3", "name 1, 3 or 5"),
        ("--peer a=h:1,b=h:3,a=h:5", "twice"),
        ("--peer a=h:1,b=h:2,c=h:5", "clash"),
        ("--peer a=h:65535", "no next port"),
        ("--name lb.example:7400", "with no port"),
        ("--renew", "ca.key"),
    ] {
        assert_says(&init(&home.path().join("new"), flags).await.unwrap_err(), &[words]);
    }
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}
