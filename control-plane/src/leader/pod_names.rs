//! One limit's leases by pod name, so that a pod that keeps dying cannot take a new share with each restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use fleetcap_proto::{LeaseId, Moment};

#[derive(Default)]
pub struct PodNames {
    runs: BTreeMap<LeaseId, Run>,
    by_name: BTreeMap<Arc<str>, Name>,
    /// Leases that have a stream, and the names that have such a lease.
    live_runs: usize,
    live_names: u32,
}

/// One process's lease.
struct Run {
    pod: Arc<str>,
    began: Moment,
    /// Since when it has had no stream, and what it holds.
    silent: Option<(Moment, u32)>,
}

#[derive(Default)]
struct Name {
    live: usize,
    silent: BTreeSet<(Moment, LeaseId)>,
    stranded: u64,
}

impl PodNames {
    pub fn live_runs(&self) -> usize {
        self.live_runs
    }

    /// It is silent until it is attached.
    pub fn add(&mut self, now: Moment, id: LeaseId, pod: Arc<str>, permits: u32) {
        self.insert(id, Run { pod, began: now, silent: Some((now, permits)) });
    }

    pub fn set_live(&mut self, id: LeaseId) {
        self.set(id, None);
    }

    pub fn set_silent(&mut self, now: Moment, id: LeaseId, permits: u32) {
        self.set(id, Some((now, permits)));
    }

    pub fn remove(&mut self, id: LeaseId) {
        self.take(id);
    }

    /// The most that a lease may hold, if two of its name were silent before it began and still are.
    ///
    /// Processes that merely share a name, and lose their streams together, all began before that.
    pub fn allowance(&self, id: LeaseId, cap: u32) -> Option<u32> {
        let run = self.runs.get(&id)?;
        let name = &self.by_name[&run.pod];
        name.silent.iter().nth(1).filter(|(since, _)| *since < run.began)?;
        Some(u64::from(cap.div_ceil(self.live_names.max(1))).saturating_sub(name.stranded) as u32)
    }

    fn set(&mut self, id: LeaseId, silent: Option<(Moment, u32)>) {
        self.take(id).into_iter().for_each(|run| self.insert(id, Run { silent, ..run }));
    }

    fn insert(&mut self, id: LeaseId, run: Run) {
        let name = self.by_name.entry(run.pod.clone()).or_default();
        if let Some((since, permits)) = run.silent {
            name.silent.insert((since, id));
            name.stranded += u64::from(permits);
        } else {
            name.live += 1;
            self.live_runs += 1;
            self.live_names += u32::from(name.live == 1);
        }
        self.runs.insert(id, run);
    }

    fn take(&mut self, id: LeaseId) -> Option<Run> {
        let run = self.runs.remove(&id)?;
        let name = self.by_name.get_mut(&run.pod).expect("every run has its name");
        if let Some((since, permits)) = run.silent {
            name.silent.remove(&(since, id));
            name.stranded -= u64::from(permits);
        } else {
            name.live -= 1;
            self.live_runs -= 1;
            self.live_names -= u32::from(name.live == 0);
        }
        if name.live == 0 && name.silent.is_empty() {
            self.by_name.remove(&run.pod);
        }
        Some(run)
    }
}
