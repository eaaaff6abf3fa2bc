//! What is acknowledged stays on the disk: through kills, a full disk and a power cut.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use fleetcap_control_plane::{consensus::Store, store::DataDir};
use fleetcap_proto::v1::{GetLimitRequest, SetLimitRequest};
use fleetcap_tests::{batches::batches, real::*, sim::disk::SimulatedDisk};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{FLEETCAP, text};

/// Kills a process that is writing the seed's batches, at no particular point. Says how many it acknowledged.
async fn write_until_killed(dir: &Path, seed: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut command = Process::command(env!("CARGO_BIN_EXE_lab").as_ref());
    let mut writer =
        command.arg("write-log").arg(dir).arg(seed.to_string()).stdout(Stdio::piped()).spawn().unwrap();
    let mut acknowledgements = BufReader::new(writer.stdout.take().unwrap()).lines();
    let (mut acknowledged, enough) = (0, random.usize(1..300));
    while within(acknowledgements.next_line()).await.unwrap().is_some() {
        acknowledged += 1;
        if acknowledged == enough {
            std::thread::sleep(Duration::from_micros(random.u64(..5_000)));
            writer.kill().await.unwrap();
        }
    }
    assert!(acknowledged >= enough, "the writer failed");
    acknowledged
}

/// The batch that was under way may be there too, but only whole.
fn assert_holds(dir: &Path, seed: u64, acknowledged: usize) {
    let stored = DataDir::open(dir, "1").unwrap().open_log().unwrap().load().unwrap();
    let mut model = SimulatedDisk::default();
    let matches =
        batches(seed).take(acknowledged + 1).map(|batch| model.write(&batch).is_ok() && model.0 == stored);
    assert!(
        matches.skip(acknowledged - 1).any(|same| same),
        "seed {seed} lost some of {acknowledged} writes"
    );
}

fn run(program: &str, arguments: &[&str], paths: &[&Path]) {
    let output = std::process::Command::new(program).args(arguments).args(paths).output().unwrap();
    assert!(output.status.success(), "{program}: {}", text(&output.stderr));
}

/// A file system of this test's own.
struct Mount(PathBuf);

impl Mount {
    fn new(arguments: &[&str], source: &Path, at: PathBuf) -> Self {
        fs::create_dir(&at).unwrap();
        run("mount", arguments, &[source, &at]);
        Self(at)
    }

    /// With no timed commits, nothing reaches the image unless a program syncs it.
    fn image(image: &Path) -> Self {
        Self::new(&["-o", "loop,commit=600"], image, image.with_extension("mounted"))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        run("umount", &["--lazy"], &[&self.0]);
    }
}

/// What `work` left in the page cache is lost, and the file system comes back with only what the device had.
async fn power_cut_after<T>(dir: &Path, work: impl AsyncFnOnce(&Path) -> T) -> (Mount, T) {
    let (image, after) = (dir.join("disk"), dir.join("after"));
    fs::File::create(&image).unwrap().set_len(512 << 20).unwrap();
    run("mkfs.ext4", &["-q", "-E", "lazy_itable_init=0,lazy_journal_init=0"], &[&image]);
    let mount = Mount::image(&image);
    let outcome = work(&mount.0).await;
    run("cp", &["--sparse=always"], &[&image, &after]);
    (Mount::image(&after), outcome)
}

#[test]
fn the_simulated_disk_and_sled_keep_the_same_contract() {
    for seed in 0..3 {
        let dir = tempfile::tempdir().unwrap();
        let mut real = DataDir::open(dir.path(), "1").unwrap().open_log().unwrap();
        let mut simulated = SimulatedDisk::default();
        for batch in batches(seed).take(300) {
            real.write(&batch).and(simulated.write(&batch)).unwrap();
            assert!(real.load().unwrap() == simulated.load().unwrap(), "seed {seed}");
            assert_eq!(
                fs::read_dir(dir.path().join("log/blobs")).unwrap().count(),
                0,
                "sled never syncs blobs"
            );
        }
    }
}

#[tokio::test]
async fn a_kill_during_a_write_a_snapshot_or_a_compaction_loses_nothing() {
    for seed in 0..25 {
        let dir = tempfile::tempdir().unwrap();
        assert_holds(dir.path(), seed, write_until_killed(dir.path(), seed).await);
    }
}

#[tokio::test]
#[ignore = "needs root, a loop device and mkfs.ext4"]
async fn a_power_cut_loses_no_acknowledged_write() {
    for seed in 0..8 {
        let dir = tempfile::tempdir().unwrap();
        let (disk, acknowledged) =
            power_cut_after(dir.path(), async |disk| write_until_killed(&disk.join("data"), seed).await)
                .await;
        assert_holds(&disk.0.join("data"), seed, acknowledged);
    }
}

#[tokio::test]
#[ignore = "needs root, a loop device and mkfs.ext4"]
async fn a_power_cut_on_every_node_loses_no_acknowledged_change() {
    let dir = tempfile::tempdir().unwrap();
    let move_to = |cluster: &mut Cluster, disk: &Path| {
        cluster.nodes.iter_mut().for_each(|node| node.data_dir = disk.join(&node.id))
    };
    let (disk, mut fleet) = power_cut_after(dir.path(), async |disk| {
        let mut cluster = Cluster::plan(FLEETCAP.as_ref(), 3).unwrap();
        move_to(&mut cluster, disk);
        let mut fleet = Fleet::around(FLEETCAP, cluster).await;
        for cap in 1..=100 {
            fleet.set_cap(cap).await;
        }
        fleet.cluster.kill().await;
        fleet
    })
    .await;
    move_to(&mut fleet.cluster, &disk.0);
    fleet.cluster.start().await.unwrap();
    assert_eq!(fleet.limit().await.max_concurrent(), 100);
}

#[tokio::test]
#[ignore = "needs root, to mount a small file system"]
async fn a_full_disk_stops_the_node_and_loses_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let disk = Mount::new(&["-t", "tmpfs", "-o", "size=64m"], "tmpfs".as_ref(), dir.path().join("small"));
    let mut cluster = Cluster::plan(FLEETCAP.as_ref(), 1).unwrap();
    cluster.nodes[0].data_dir = disk.0.clone();
    let mut fleet = Fleet::around(FLEETCAP, cluster).await;
    let filler = disk.0.join("filler");
    assert!(fs::write(&filler, vec![0; 64 << 20]).is_err());
    let filled = fs::metadata(&filler).unwrap().len();
    fs::File::options().write(true).open(&filler).unwrap().set_len(filled - 100_000).unwrap();
    let (mut service, mut acknowledged) = (fleet.limits().await, 0);
    let request = |number: u32| SetLimitRequest {
        name: number.to_string(),
        max_concurrent: Some(1),
        ..Default::default()
    };
    while service.set_limit(request(acknowledged)).await.is_ok() {
        acknowledged += 1;
    }
    let node = &mut fleet.cluster.nodes[0];
    assert!(!within(node.process.take().unwrap().wait()).await.unwrap().success());
    assert!(acknowledged > 0 && node.log().contains("No space left on device"), "{}", node.log());

    fs::remove_file(filler).unwrap();
    fleet.cluster.start().await.unwrap();
    let last = GetLimitRequest { name: (acknowledged - 1).to_string() };
    fleet.limits().await.get_limit(last).await.unwrap();
}
