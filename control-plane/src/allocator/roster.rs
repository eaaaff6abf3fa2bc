//! The pods of one limit, indexed so that no message causes a scan of them all.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use fleetcap_proto::{Account, Moment};

use super::pod::{Pod, Stage};

#[derive(Debug, Default)]
pub struct Roster {
    pods: BTreeMap<Account, Pod>,
    index: Index,
}

/// Derived from the pods. Silent ones are left out.
#[derive(Debug, Default)]
pub struct Index {
    /// Largest holding first, then whoever has held it longest.
    pub holders: BTreeSet<(Reverse<u32>, Moment, Account)>,
    /// Those that could be asked for an idle permit, by how far their holding is over their demand.
    pub lenders: BTreeSet<(Reverse<i64>, Account)>,
    /// Who gets a free permit: claimants, then the smallest holding, then the longest wait.
    pub takers: BTreeSet<(bool, u32, Moment, Account)>,
    pub hunting: BTreeSet<Account>,
    /// By how long a recall has gone unanswered.
    pub recalled: BTreeSet<(Moment, Account)>,
    /// Permits that hunting pods want.
    pub hunted: u64,
    /// Idle permits asked for and not yet answered.
    pub probing: u64,
    pub owed: u64,
    pub claimed: u64,
}

impl Roster {
    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn get(&self, account: Account) -> Option<&Pod> {
        self.pods.get(&account)
    }

    pub fn len(&self) -> usize {
        self.pods.len()
    }

    pub fn responsive(&self) -> impl Iterator<Item = (Account, &Pod)> {
        self.pods.iter().filter(|(_, pod)| !pod.silent).map(|(account, pod)| (*account, pod))
    }

    pub fn insert(&mut self, account: Account, pod: Pod) {
        self.remove(account);
        self.index.update(account, &pod, true);
        self.pods.insert(account, pod);
    }

    pub fn remove(&mut self, account: Account) {
        if let Some(pod) = self.pods.remove(&account) {
            self.index.update(account, &pod, false);
        }
    }

    /// The only way to change a pod, so that the index always agrees with it.
    pub fn edit(&mut self, account: Account, change: impl FnOnce(&mut Pod)) {
        if let Some(pod) = self.pods.get_mut(&account) {
            self.index.update(account, pod, false);
            change(pod);
            self.index.update(account, pod, true);
        }
    }
}

impl Index {
    fn update(&mut self, account: Account, pod: &Pod, present: bool) {
        if pod.silent {
            return;
        }
        let holding = pod.holding();
        tally(&mut self.owed, pod.owed, present);
        if holding > 0 {
            list(&mut self.holders, (Reverse(holding), pod.holding_since, account), present);
        }
        if let Some(recalls) = pod.recalls {
            tally(&mut self.probing, recalls.idle_permits, present);
            list(&mut self.recalled, (recalls.since, account), present);
        } else if holding > 0 && pod.owed == 0 && pod.ask.is_none() {
            let over_demand = f64::from(holding) - pod.demand;
            let surplus = pod.told_keep_idle.map_or(over_demand, |keep| over_demand.min(keep.into()));
            list(&mut self.lenders, (Reverse((surplus * 16.0) as i64), account), present);
        }

        let Some(ask) = pod.ask else { return };
        match ask.stage {
            Stage::Blocked | Stage::Passive => return,
            Stage::Hunting => {
                tally(&mut self.hunted, ask.want, present);
                list(&mut self.hunting, account, present);
            }
            Stage::Claiming(permits) => tally(&mut self.claimed, permits, present),
            Stage::Standing => {}
        }
        let unclaimed = !matches!(ask.stage, Stage::Claiming(_));
        list(&mut self.takers, (unclaimed, holding, ask.since, account), present);
    }
}

fn list<T: Ord>(set: &mut BTreeSet<T>, key: T, present: bool) {
    if present {
        set.insert(key);
    } else {
        set.remove(&key);
    }
}

fn tally(sum: &mut u64, amount: u32, present: bool) {
    if present {
        *sum += u64::from(amount);
    } else {
        *sum -= u64::from(amount);
    }
}
