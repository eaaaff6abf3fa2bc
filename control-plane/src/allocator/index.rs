//! What the roster keeps for each lane and each tier.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Add,
    sync::Arc,
};

use fleetcap_proto::{Account, Moment};

use super::{
    pod::{Pod, Stage},
    pressure::Pressure,
};

/// Those that could be asked for an idle permit, by how far their holding is over their demand.
pub type Lenders = BTreeSet<(Reverse<i64>, Account)>;

#[derive(Debug, Default)]
pub struct Lane {
    pub members: BTreeSet<Account>,
    pub load: Load,
    /// Largest holding first, then whoever has held it longest.
    pub holders: BTreeSet<(Reverse<u32>, Moment, Account)>,
    pub lenders: Lenders,
    /// Who gets a free permit: claimants, then the smallest holding, then the longest wait.
    pub takers: BTreeSet<(bool, u32, Moment, Account)>,
    pub hunting: BTreeSet<Account>,
    /// Permits that hunting pods want.
    pub hunted: u64,

    /// Idle permits asked for on its behalf and not yet answered: by lender, and in all.
    pub probes: BTreeMap<Account, u32>,
    pub probing: u64,
    /// Recalls that found nothing since one last found something.
    pub failed_probes: u32,
    /// For a class with a floor: how often its pods have all been asked in this hunt, and when that last ended.
    pub rounds: u32,
    pub round_began: Moment,
    pub pressure: Pressure,
    pub parked: bool,
}

#[derive(Debug, Default)]
pub struct Tier {
    /// By key.
    pub lanes: BTreeMap<Arc<str>, Lane>,
    pub load: Load,
    pub lenders: Lenders,
    /// Its lanes, in the same orders as a lane's pods.
    pub holders: BTreeSet<(Reverse<u64>, Moment, Arc<str>)>,
    pub takers: BTreeSet<(bool, u64, Moment, Arc<str>)>,
    pub pressure: Pressure,
}

/// Sums over some pods.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// What they will have once their drains are over.
    pub holding: u64,
    pub owed: u64,
    /// What is being drained for them.
    pub claimed: u64,
}

impl Load {
    pub fn count(&mut self, pod: &Pod, present: bool) {
        tally(&mut self.holding, pod.holding(), present);
        tally(&mut self.owed, pod.owed, present);
        if let Some(Stage::Claiming(permits)) = pod.stage() {
            tally(&mut self.claimed, permits, present);
        }
    }

    /// What they will have once their claims are met too.
    pub fn planned(self) -> u64 {
        self.holding + self.claimed
    }

    /// How many more a sum that has `free` now could take, once all drains and claims are through.
    pub fn room(self, free: u32) -> u64 {
        (u64::from(free) + self.owed).saturating_sub(self.claimed)
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            holding: self.holding + other.holding,
            owed: self.owed + other.owed,
            claimed: self.claimed + other.claimed,
        }
    }
}

impl Lane {
    pub fn update(&mut self, account: Account, pod: &Pod, present: bool) {
        let holding = pod.holding();
        self.load.count(pod, present);
        if holding > 0 {
            list(&mut self.holders, (Reverse(holding), pod.holding_since, account), present);
        }
        let Some(ask) = pod.ask else { return };
        match ask.stage {
            Stage::Blocked | Stage::Passive => return,
            Stage::Hunting => {
                tally(&mut self.hunted, ask.want, present);
                list(&mut self.hunting, account, present);
            }
            Stage::Claiming(_) | Stage::Standing => {}
        }
        let unclaimed = !matches!(ask.stage, Stage::Claiming(_));
        list(&mut self.takers, (unclaimed, holding, ask.since, account), present);
    }
}

impl Tier {
    /// The only way to change what orders a lane.
    pub fn edit_lane(&mut self, key: &Arc<str>, change: impl FnOnce(&mut Lane)) {
        let Some(lane) = self.lanes.get_mut(key) else { return };
        let mut update = |lane: &Lane, present| {
            if let Some(&(_, since, _)) = lane.holders.first() {
                list(&mut self.holders, (Reverse(lane.load.holding), since, key.clone()), present);
            }
            if let Some(&(unclaimed, _, since, _)) = lane.takers.first().filter(|_| !lane.parked) {
                list(&mut self.takers, (unclaimed, lane.load.holding, since, key.clone()), present);
            }
        };
        update(lane, false);
        change(lane);
        update(lane, true);
    }

    pub fn largest_lane(&self) -> Option<&Lane> {
        self.lanes.get(&self.holders.first()?.2)
    }
}

pub fn list<T: Ord>(set: &mut BTreeSet<T>, key: T, present: bool) {
    if present {
        set.insert(key);
    } else {
        set.remove(&key);
    }
}

pub fn tally(sum: &mut u64, amount: u32, present: bool) {
    if present {
        *sum += u64::from(amount);
    } else {
        *sum -= u64::from(amount);
    }
}
