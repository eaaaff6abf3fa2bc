//! Writes a great deal to the log.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use fleetcap_control_plane::{consensus::Store, store::DataDir};
use fleetcap_proto::v1::SetLimitRequest;
use fleetcap_tests::{batches::batches, real::Fleet};
use tokio::task::JoinSet;

use crate::usage::{megabytes, pid};

const WRITERS: u32 = 250;
const ENTRIES_PER_STAGE: u32 = 100_000;

pub fn write_log(dir: &Path, seed: u64) {
    let dir = DataDir::open(dir, "1").unwrap();
    let mut log = dir.open_log().unwrap();
    for batch in batches(seed).take(100_000) {
        log.write(&batch).unwrap();
        println!("acknowledged");
    }
}

pub async fn soak() {
    let fleet = Fleet::start(crate::program(), 1).await;
    let (node, service) = (&fleet.cluster.nodes[0], fleet.limits().await);
    println!("  entries  disk MB  memory MB");
    let mut stages = Vec::new();
    for stage in 1..=10 {
        let write =
            async |writer: u32,
                   mut service: fleetcap_proto::v1::limit_service_client::LimitServiceClient<_>| {
                for cap in 0..ENTRIES_PER_STAGE / WRITERS {
                    let request = SetLimitRequest {
                        name: writer.to_string(),
                        max_concurrent: Some(cap),
                        ..Default::default()
                    };
                    service.set_limit(request).await.unwrap();
                }
            };
        (0..WRITERS).map(|writer| write(writer, service.clone())).collect::<JoinSet<_>>().join_all().await;
        let (disk, memory) = (bytes_on_disk(&node.data_dir) as f64 / 1e6, megabytes(pid(node), "VmRSS"));
        println!("{:9} {disk:8.1} {memory:10.1}", stage * ENTRIES_PER_STAGE);
        stages.push([disk, memory]);
    }
    for (which, what) in ["disk", "memory"].into_iter().enumerate() {
        let most = |stages: &[[f64; 2]]| stages.iter().map(|stage| stage[which]).fold(0.0, f64::max);
        assert!(most(&stages[5..]) <= 1.3 * most(&stages[..5]), "{what} keeps growing");
    }
}

fn bytes_on_disk(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| bytes_on_disk(&entry.unwrap().path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512),
    }
}
