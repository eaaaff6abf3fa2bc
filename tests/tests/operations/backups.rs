//! Backups, restores, and what a release has stored.

use std::{fs, path::Path};

use fleetcap_tests::real::{proxy::Proxy, *};

use crate::{FLEETCAP, assert_says, cli, outcome};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

async fn restore(file: &Path, dir: &Path, flags: &[&str]) -> Result<String, String> {
    let mut command = Process::command(FLEETCAP.as_ref());
    outcome(command.arg("restore").arg(file).arg("--data-dir").arg(dir).args(flags).output().await.unwrap())
}

#[tokio::test]
async fn a_restore_under_load_keeps_the_cap_although_a_pod_never_hears_of_it() {
    let (mut fleet, dir) = (Fleet::start(FLEETCAP, 3).await, tempfile::tempdir().unwrap());
    fleet.set_brief(10).await;
    let (file, service) = (dir.path().join("backup"), Proxy::start(fleet.cluster.addresses()).await);
    let _stranded = fleet.pod_at(&fleet.cluster.servers(), "stranded", 10, 600_000);
    fleet.vendor_sees(&[("stranded", 10)]).await;
    let _moving = fleet.pod_at(service.address.as_str(), "moving", 20, 200);
    let follower = &fleet.cluster.nodes[(fleet.cluster.leader().await.unwrap() + 1) % 3];
    let mut backup = Process::command(FLEETCAP.as_ref());
    outcome(
        backup.arg("backup").arg(&file).args(["--server", follower.grpc.as_str()]).output().await.unwrap(),
    )
    .unwrap();
    let version = fleet.limit().await.version;

    let restored = Cluster::plan(FLEETCAP.as_ref(), 1).unwrap();
    assert_says(&restore(&file, &restored.nodes[0].data_dir, &[]).await.unwrap(), &["1 limits", "4.08s"]);
    fleet.cluster.kill().await;
    service.retarget(restored.addresses());
    fleet.cluster = restored;
    fleet.cluster.start().await.unwrap();
    fleet.vendor_sees(&[("stranded", 0), ("moving", 10)]).await;
    assert_eq!((fleet.vendor.counts().peak, fleet.limit().await.version), (10, version));

    let join = format!("--join={}", fleet.cluster.servers());
    let node = fleet.cluster.plan_node(FLEETCAP.as_ref(), "2".into(), free_address());
    node.flags = vec![join];
    node.start().unwrap();
    let add = format!("cluster add 2={}", node.grpc);
    wait_for("the restored cluster to grow", async || cli(&fleet, &add).await.ok()).await;
}

#[tokio::test]
async fn nothing_is_overwritten_and_a_bad_backup_is_refused_by_its_cause() {
    let (fleet, dir) = (Fleet::start(FLEETCAP, 1).await, tempfile::tempdir().unwrap());
    fleet.set_cap(5).await;
    let [file, target] = ["backup", "target"].map(|name| dir.path().join(name));
    cli(&fleet, &format!("backup {}", file.display())).await.unwrap();
    let good = fs::read(&file).unwrap();
    fleet.set_cap(6).await;
    assert_says(&cli(&fleet, &format!("backup {}", file.display())).await.unwrap_err(), &["exists"]);
    assert_says(&restore(&file, dir.path(), &[]).await.unwrap_err(), &["not empty"]);
    assert_says(&restore(&file, &fleet.cluster.nodes[0].data_dir, &[]).await.unwrap_err(), &["is using it"]);
    assert_eq!(fs::read(&file).unwrap(), good);

    let changed = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "not a fleetcap backup"),
        (good[..good.len() - 1].into(), "checksum"),
        (changed(good.len() / 2, !good[good.len() / 2]), "checksum"),
        (changed("fleetcap backup format ".len(), b'9'), "has format 9"),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_says(&restore(&file, &target, &[]).await.unwrap_err(), &[cause]);
        assert!(!target.exists());
    }
    fs::write(&file, good).unwrap();
    restore(&file, &target, &[]).await.unwrap();
    assert_says(&restore(&file, &target, &[]).await.unwrap_err(), &["not empty"]);
}

/// Each directory of fixtures was written by the release that brought its format in, and is never changed.
/// It has a backup only if that format was new too.
#[tokio::test]
async fn every_released_data_directory_and_backup_opens_whole() {
    let formats: Vec<_> = fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(formats.len() as u32, fleetcap_proto::Version::NEWEST.0);
    let backups = formats.iter().filter(|format| format.join("backup").exists()).map(|format| (format, true));
    for (format, from_backup) in formats.iter().map(|format| (format, false)).chain(backups) {
        let cluster = Cluster::plan(FLEETCAP.as_ref(), 1).unwrap();
        if from_backup {
            restore(&format.join("backup"), &cluster.nodes[0].data_dir, &["--wait=0s"]).await.unwrap();
            let stated = |dir: &std::path::Path| fs::read_to_string(dir.join("FORMAT")).unwrap();
            assert_eq!(stated(&cluster.nodes[0].data_dir), stated(&format.join("data")));
        } else {
            outcome(
                Process::command("cp".as_ref())
                    .arg("-R")
                    .arg(format.join("data"))
                    .arg(&cluster.nodes[0].data_dir)
                    .output()
                    .await
                    .unwrap(),
            )
            .unwrap();
        }
        let fleet = Fleet::around(FLEETCAP, cluster).await;
        for (command, file) in
            [("limit list --output yaml", "limits.yaml"), ("limit history --output json", "history.json")]
        {
            assert_eq!(cli(&fleet, command).await.unwrap(), fs::read_to_string(format.join(file)).unwrap());
        }
        assert_eq!(cli(&fleet, "lease list").await.unwrap().contains("old-pod"), !from_backup);
        let has_capabilities = !format.ends_with("format-1") && !from_backup;
        assert_eq!(cli(&fleet, "limit list").await.unwrap().contains("limited-pod"), has_capabilities);
        if format.ends_with("format-4") {
            let spent = cli(&fleet, "limit get geocoder").await.unwrap();
            assert_eq!(spent.contains("acme"), !from_backup, "{spent}");
            assert_says(&cli(&fleet, "limit get search").await.unwrap(), &["10/1h until enforced"]);
        }
        if format.ends_with("format-5") && !from_backup {
            assert_says(&cli(&fleet, "limit get llm").await.unwrap(), &["its new links are enforced"]);
        }
    }
}
