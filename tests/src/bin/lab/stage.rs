//! Real nodes with a configuration's limit, disk and round trips.

use std::{path::Path, time::Duration};

use fleetcap_proto::{
    v1::{Class, SetLimitRequest},
    words::Fairness,
};
use fleetcap_tests::{
    real::{Fleet, Node, slow_link::SlowLink},
    trials::Config,
};
use fleetcap_transport::Address;
use tempfile::TempDir;

use crate::slow_disk;

/// A relay's timers count in milliseconds, so a pod that is nearer than this is connected directly.
const SHORTEST_DELAY: Duration = Duration::from_millis(4);
/// Likewise, a disk that is faster than this is left as it is.
const SHORTEST_SYNC: Duration = Duration::from_millis(5);
/// What two cores can offer to several limiters at once, and the fewest that tell them apart.
const CALLS_PER_SECOND: std::ops::Range<f64> = 50.0..500.0;

pub struct Stage {
    pub fleet: Fleet,
    /// Where each pod finds the leader.
    pub servers: Vec<Address>,
    leader: usize,
    _links: Vec<SlowLink>,
    _scripts: TempDir,
}

impl Stage {
    pub async fn start(program: &Path, config: &Config) -> Self {
        let scripts = tempfile::tempdir().unwrap();
        let program = if config.sync < SHORTEST_SYNC {
            program.into()
        } else {
            slow_disk::program(program, scripts.path(), "fsync,fdatasync,sync_file_range", config.sync)
        };
        let fleet = Fleet::start(program, 3).await;
        fleet.set(request_for(config)).await;
        let leader = fleet.cluster.leader().await.unwrap();
        let (mut links, mut servers) = (Vec::new(), Vec::new());
        for round_trip in &config.round_trips {
            servers.push(behind(&fleet.cluster.nodes[leader].grpc, *round_trip, &mut links).await);
        }
        Self { fleet, servers, leader, _links: links, _scripts: scripts }
    }

    pub fn leader(&self) -> &Node {
        &self.fleet.cluster.nodes[self.leader]
    }
}

pub fn suits_real_time(config: &Config, span: Duration) -> bool {
    30 * config.length.mean() <= span && CALLS_PER_SECOND.contains(&config.rate())
}

pub async fn behind(server: &Address, round_trip: Duration, links: &mut Vec<SlowLink>) -> Address {
    if round_trip < SHORTEST_DELAY {
        return server.clone();
    }
    links.push(SlowLink::start(server, round_trip).await);
    format!("127.0.0.1:{}", links[links.len() - 1].port).parse().unwrap()
}

fn request_for(config: &Config) -> SetLimitRequest {
    let settings = &config.settings;
    let classes = settings.classes.iter().map(|(name, class)| Class {
        name: name.clone(),
        reserved: Some(class.reserved),
        lendable: Some(class.lendable),
        max: class.max,
        share: Some(class.share),
    });
    SetLimitRequest {
        max_concurrent: config.window.is_none().then_some(settings.max_concurrent),
        max_rate: config.max_rate().map(|rate| rate.to_string()),
        classes: classes.collect(),
        per_key_max: settings.per_key_max,
        fairness: (settings.fairness != Fairness::Pods).then(|| settings.fairness.to_string()),
        ..Default::default()
    }
}
