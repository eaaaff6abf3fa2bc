//! What a process has used, as Linux counts it.

use std::{fs, time::Duration};

use fleetcap_tests::real::Node;

pub fn pid(node: &Node) -> u32 {
    node.process.as_ref().and_then(|process| process.id()).unwrap()
}

pub fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    Duration::from_nanos(stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
}

/// `field` is `VmRSS` for now, or `VmHWM` for the most ever.
pub fn megabytes(pid: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Per cent of one core.
pub fn percent(cpu_time: Duration, over: Duration) -> f64 {
    100.0 * cpu_time.as_secs_f64() / over.as_secs_f64()
}
