//! A limit's pods, indexed so that no message causes a scan of them all.
//!
//! The pods that have the same class and key make a *lane*, and the lanes that have the same class a *tier*.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use fleetcap_proto::{Account, Moment, SlotName};

use super::{
    index::{Lane, Load, Tier, list, tally},
    pod::Pod,
};

/// Silent pods are left out of every index and sum.
#[derive(Debug, Default)]
pub struct Roster {
    pods: BTreeMap<Account, Pod>,
    tiers: BTreeMap<Arc<str>, Tier>,
    pub load: Load,
    /// By how long a recall has gone unanswered.
    pub recalled: BTreeSet<(Moment, Account)>,
    /// Lanes whose hunt may have a next step.
    pub astir: BTreeSet<SlotName>,
}

impl Roster {
    pub fn get(&self, account: Account) -> Option<&Pod> {
        self.pods.get(&account)
    }

    pub fn len(&self) -> usize {
        self.pods.len()
    }

    pub fn responsive(&self) -> impl Iterator<Item = (Account, &Pod)> {
        self.pods.iter().filter(|(_, pod)| !pod.silent).map(|(account, pod)| (*account, pod))
    }

    pub fn tiers(&self) -> impl Iterator<Item = (&Arc<str>, &Tier)> {
        self.tiers.iter()
    }

    pub fn tier(&self, class: &str) -> Option<&Tier> {
        self.tiers.get(class)
    }

    pub fn tier_mut(&mut self, class: &str) -> Option<&mut Tier> {
        self.tiers.get_mut(class)
    }

    pub fn lane(&self, name: &SlotName) -> Option<&Lane> {
        self.tiers.get(&name.class)?.lanes.get(&name.key)
    }

    /// For what is not derived from the pods.
    pub fn lane_mut(&mut self, name: &SlotName) -> Option<&mut Lane> {
        self.tiers.get_mut(&name.class)?.lanes.get_mut(&name.key)
    }

    /// One for each class in which the key is used, with that class.
    pub fn lanes_of_key(&self, key: &str) -> impl Iterator<Item = (&Arc<str>, &Lane)> {
        self.tiers.iter().filter_map(move |(class, tier)| Some((class, tier.lanes.get(key)?)))
    }

    pub fn load_of_key(&self, key: &str) -> Load {
        self.lanes_of_key(key).fold(Load::default(), |sum, (_, lane)| sum + lane.load)
    }

    pub fn insert(&mut self, account: Account, pod: Pod) {
        self.remove(account);
        let lane = self
            .tiers
            .entry(pod.name.class.clone())
            .or_default()
            .lanes
            .entry(pod.name.key.clone())
            .or_default();
        lane.members.insert(account);
        self.pods.insert(account, pod);
        self.update(account, true);
    }

    pub fn remove(&mut self, account: Account) {
        // What was asked on another lane's behalf is no longer waited for.
        self.end_probe(account);
        self.update(account, false);
        let Some(Pod { name, .. }) = self.pods.remove(&account) else { return };
        let tier = self.tiers.get_mut(&name.class).expect("every pod has its tier");
        let lane = tier.lanes.get_mut(&name.key).expect("every pod has its lane");
        lane.members.remove(&account);
        if lane.members.is_empty() {
            tier.lanes.remove(&name.key);
        }
        if tier.lanes.is_empty() {
            self.tiers.remove(&name.class);
        }
    }

    /// The only way to change a pod, so that the indexes always agree with it.
    pub fn edit(&mut self, account: Account, change: impl FnOnce(&mut Pod)) {
        self.update(account, false);
        self.pods.get_mut(&account).map(change);
        self.update(account, true);
    }

    pub fn begin_probe(&mut self, lender: Account, hunter: &SlotName, permits: u32) {
        if let Some(lane) = self.lane_mut(hunter) {
            lane.probes.insert(lender, permits);
            lane.probing += u64::from(permits);
            self.pods.entry(lender).and_modify(|pod| pod.probed_for = Some(hunter.clone()));
        }
    }

    /// Returns the lane that was waiting for this pod's answer.
    pub fn end_probe(&mut self, lender: Account) -> Option<&mut Lane> {
        let hunter = self.pods.get_mut(&lender)?.probed_for.take()?;
        self.astir.insert(hunter.clone());
        let lane = self.lane_mut(&hunter)?;
        let permits = lane.probes.remove(&lender)?;
        tally(&mut lane.probing, permits, false);
        Some(lane)
    }

    /// A parked lane is offered nothing, because its key is at its cap.
    pub fn set_parked(&mut self, name: &SlotName, parked: bool) {
        if let Some(tier) = self.tiers.get_mut(&name.class) {
            tier.edit_lane(&name.key, |lane| lane.parked = parked);
        }
    }

    pub fn unpark_key(&mut self, key: &Arc<str>) {
        let tiers =
            self.tiers.values_mut().filter(|tier| tier.lanes.get(key).is_some_and(|lane| lane.parked));
        tiers.for_each(|tier| tier.edit_lane(key, |lane| lane.parked = false));
    }

    fn update(&mut self, account: Account, present: bool) {
        let Some(pod) = self.pods.get(&account).filter(|pod| !pod.silent) else { return };
        let tier = self.tiers.get_mut(&pod.name.class).expect("every pod has its tier");
        self.load.count(pod, present);
        tier.load.count(pod, present);
        if let Some(recalls) = pod.recalls {
            list(&mut self.recalled, (recalls.since, account), present);
        }
        let lender = pod.surplus().map(|surplus| (Reverse((surplus * 16.0) as i64), account));
        lender.inspect(|lender| list(&mut tier.lenders, *lender, present));
        tier.edit_lane(&pod.name.key, |lane| {
            lender.inspect(|lender| list(&mut lane.lenders, *lender, present));
            lane.update(account, pod, present);
            if present && !lane.hunting.is_empty() {
                self.astir.insert(pod.name.clone());
            }
        });
    }
}
