//! The watched limits, drawn as a table with a bar for each pod.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fleetcap_proto::{
    LimitName,
    v1::{Lease, Limit},
};

use super::Update;
use crate::{
    limit,
    output::{printable, seconds, table, to_std},
};

const BAR_CELLS: u64 = 20;
const POD_NAME_CHARS: usize = 24;

pub struct Picture {
    only: Option<LimitName>,
    /// With when each arrived.
    limits: BTreeMap<String, (Limit, Instant)>,
    interruption: Option<String>,
}

impl Picture {
    pub fn new(only: Option<LimitName>) -> Self {
        Self { only, limits: BTreeMap::new(), interruption: Some("connecting".into()) }
    }

    pub fn update(&mut self, update: Update) {
        match update {
            Update::Interrupted(cause) => self.interruption = Some(cause),
            Update::Batch { batch, first } => {
                self.interruption = None;
                if first {
                    self.limits.clear();
                }
                batch.deleted.iter().for_each(|name| drop(self.limits.remove(name)));
                self.limits.extend(
                    batch.limits.into_iter().map(|limit| (limit.name.clone(), (limit, Instant::now()))),
                );
            }
        }
    }

    pub fn render(&self) -> String {
        let stale = self.interruption.iter().map(|cause| format!("STALE: {}\n", printable(cause)));
        let parts: Vec<_> =
            stale.chain(self.limits.values().map(|(limit, at)| render_limit(limit, at.elapsed()))).collect();
        if parts.is_empty() {
            let name = self.only.as_ref().map_or("NAME", LimitName::as_str);
            return format!("Nothing yet. Try: fleetcap limit set {name} --max-concurrent 50\n");
        }
        parts.join("\n")
    }
}

fn render_limit(limit: &Limit, age: Duration) -> String {
    let (cap, granted, in_flight) = (limit.max_concurrent(), limit.granted(), limit.in_flight());
    let summary = format!(
        "{}: cap {cap}, granted {granted}, in flight {in_flight}, demand {}, pods {} ({})",
        limit.name,
        limit.demand(),
        limit.pods(),
        limit::state(limit),
    );
    if limit.leases.is_empty() {
        return printable(&summary) + "\n";
    }
    let row = |lease: &Lease| {
        let renewed = seconds(to_std(lease.since_renewal) + age);
        [
            shorten(&lease.pod),
            bar(lease, limit.promised().max(cap)),
            lease.permits().to_string(),
            lease.in_flight().to_string(),
            lease.waiting().to_string(),
            lease.demand().to_string(),
            if lease.state == "active" { renewed } else { format!("{renewed} {}", lease.state) },
        ]
    };
    let header = ["POD", "█ busy ░ idle", "PERMITS", "BUSY", "WAIT", "DEMAND", "RENEWED"];
    format!(
        "{}\n{}{}",
        printable(&summary),
        table(header, limit.leases.iter().map(row)),
        limit::parts_tables(limit)
    )
}

/// The whole width stands for the cap.
fn bar(lease: &Lease, cap: u32) -> String {
    let cells =
        |permits: u32| (u64::from(permits) * BAR_CELLS).div_ceil(cap.max(1).into()).min(BAR_CELLS) as usize;
    let (held, busy) = (cells(lease.permits()), cells(lease.in_flight().min(lease.permits())));
    "█".repeat(busy) + &"░".repeat(held - busy) + &" ".repeat(BAR_CELLS as usize - held)
}

/// Keeps the end, which is where replicas' names differ.
fn shorten(pod: &str) -> String {
    match pod.chars().count().saturating_sub(POD_NAME_CHARS) {
        0 => pod.into(),
        excess => "…".chars().chain(pod.chars().skip(excess + 1)).collect(),
    }
}
