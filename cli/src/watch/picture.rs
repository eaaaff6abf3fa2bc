//! The watched limits, each drawn with its state, its permits, a bar for each pod, and its latest events.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fleetcap_proto::{
    LimitName,
    v1::{Lease, Limit},
    words::{Condition, Presence},
};

use super::Update;
use crate::{
    limit::{self, diagnosis},
    output::{printable, seconds, table, time, to_std},
};

const BAR_CELLS: u64 = 20;
const POD_NAME_CHARS: usize = 17;
const EVENTS: usize = 3;
const COLUMNS: usize = 80;
/// With fewer lines than this for each, limits get one line apiece.
const MIN_ROWS_PER_LIMIT: usize = 13;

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

    /// It tries to fit so many lines.
    pub fn render(&self, rows: usize) -> String {
        let stale = self
            .interruption
            .as_ref()
            .map(|cause| wrapped(&format!("STALE: {}", printable(cause))))
            .unwrap_or_else(|| {
                let warning = diagnosis::cluster_warning(self.limits.values().map(|(limit, _)| limit));
                warning.map(|warning| warning + "\n").unwrap_or_default()
            });
        if self.limits.is_empty() && stale.is_empty() {
            let name = self.only.as_ref().map_or("NAME", LimitName::as_str);
            return format!("Nothing yet. Try: fleetcap limit set {name} --max-concurrent 50\n");
        }
        let each = rows.saturating_sub(stale.lines().count()) / self.limits.len().max(1);
        if self.limits.len() > 1 && each < MIN_ROWS_PER_LIMIT {
            let mut limits: Vec<_> = self.limits.values().map(|(limit, _)| limit).collect();
            limits.sort_by_key(|limit| {
                [Condition::Healthy, Condition::Unused].iter().position(|calm| limit.is(*calm))
            });
            let row = |limit: &Limit| [limit.name.clone(), limit.pods().to_string(), limit.summary.clone()];
            return stale
                + &table(
                    ["LIMIT", "PODS", "STATE (for its pods: fleetcap watch LIMIT)"],
                    limits.into_iter().map(row),
                );
        }
        stale
            + &self
                .limits
                .values()
                .map(|(limit, at)| render_limit(limit, at.elapsed(), each.saturating_sub(1)))
                .collect::<Vec<_>>()
                .join("\n")
    }
}

fn render_limit(limit: &Limit, age: Duration, rows: usize) -> String {
    let (cap, states) = (limit.cap_or_rate(), limit.permit_states.unwrap_or_default());
    let [kind, calls, in_use] =
        if limit.max_rate.is_some() { ["rate", "spent", "spent"] } else { ["cap", "in flight", "in use"] };
    let reclaimed = states
        .reclaimed_in
        .map(|time| format!(" (for {})", seconds(to_std(Some(time)).saturating_sub(age))))
        .unwrap_or_default();
    let title = format!(
        "{}: {kind} {cap}{}, {calls} {}, demand {}, pods {}",
        limit.name,
        if limit.counts_cost() { " by cost" } else { "" },
        limit.in_flight(),
        limit.demand(),
        limit.pods()
    );
    // A permit that is being recalled is still under a call.
    let recalling = Some(states.recalling())
        .filter(|n| *n > 0)
        .map(|n| format!(" ({n} being recalled)"))
        .unwrap_or_default();
    let permits = format!(
        "Permits: {} {in_use}{recalling}, {} idle, {} silent{reclaimed}, {} free",
        states.in_use() + states.recalling(),
        states.idle(),
        states.silent(),
        states.free()
    );
    let links = [("Each call also takes", &limit.also), ("Linked from", &limit.linked_from)];
    let links = links.into_iter().filter(|(_, names)| !names.is_empty());
    let links = links.map(|(words, names)| printable(&format!("{words} {}", names.join(", "))));
    let head = [printable(&title)].into_iter().chain(links).chain(diagnosis::lines(limit)).chain([permits]);
    let latest = &limit.events[limit.events.len().saturating_sub(EVENTS)..];
    let events: String = latest
        .iter()
        .map(|event| printable(&format!("{} {}", time(event.time), event.text)) + "\n")
        .collect();
    let head: String = head.map(|line| wrapped(&line)).collect();
    let foot = format!("\n{events}{}", limit::class_and_key_tables(limit));
    let room = rows.saturating_sub(head.lines().count() + foot.lines().count() + 2).max(2);
    let pods =
        if limit.leases.is_empty() { String::new() } else { format!("\n{}", render_pods(limit, age, room)) };
    head + &pods + &foot
}

/// If they do not all fit: the largest, and then the rest as one.
fn render_pods(limit: &Limit, age: Duration, room: usize) -> String {
    let (mut leases, mut rest) = (limit.leases.iter().collect::<Vec<_>>(), None);
    if leases.len() > room {
        leases.sort_by_key(|lease| Reverse(lease.permits()));
        let others = leases.split_off(room - 1);
        let sum = |count: fn(&Lease) -> u32| {
            Some(others.iter().map(|lease| count(lease)).fold(0, u32::saturating_add))
        };
        let (permits, in_flight, waiting, demand) =
            (sum(Lease::permits), sum(Lease::in_flight), sum(Lease::waiting), sum(Lease::demand));
        rest = Some(Lease {
            pod: format!("({} more)", others.len()),
            permits,
            in_flight,
            waiting,
            demand,
            ..Default::default()
        });
    }
    let row = |lease: &Lease| {
        [
            shorten(&printable(format!("{} {}", lease.pod, lease.program).trim_end())),
            bar(lease, limit.promised().max(limit.cap())),
            lease.permits().to_string(),
            lease.in_flight().to_string(),
            lease.waiting().to_string(),
            lease.demand().to_string(),
            if lease.is(Presence::Active) {
                seconds(to_std(lease.since_renewal) + age)
            } else {
                lease.state.clone()
            },
        ]
    };
    let [legend, busy] = if limit.max_rate.is_some() {
        ["█ spent ░ idle", "SPENT"]
    } else {
        ["█ busy ░ idle", "BUSY"]
    };
    table(
        ["POD", legend, "PERMITS", busy, "WAIT", "DEMAND", "RENEWED"],
        leases.into_iter().chain(&rest).map(row),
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

/// A sentence that is too long goes on after its last comma or semicolon that fits.
fn wrapped(line: &str) -> String {
    let fitting = line.get(..COLUMNS).filter(|_| line.len() > COLUMNS);
    match fitting.and_then(|fitting| fitting.rfind("; ").or(fitting.rfind(", "))) {
        Some(end) => format!("{}\n{}", &line[..=end], wrapped(&format!(" {}", &line[end + 1..]))),
        None => format!("{line}\n"),
    }
}
