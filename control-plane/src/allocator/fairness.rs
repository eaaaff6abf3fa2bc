//! Decides whose busy permits are drained: between classes, then between keys, then between pods.
//!
//! Permits are only ever taken from whoever would still have no less than the taker. Repeated, that ends at the
//! max-min split without trusting anyone's estimate of demand.

use std::{cmp::Reverse, time::Duration};

use fleetcap_proto::{Account, Moment, SlotName};

use super::{
    Allocator, Desk,
    index::{Lane, Load, Tier},
    pod::Stage,
};
use crate::ledger::{ClassTerms, Sums};

/// How long a pod may keep its only permit while another has none.
const TURN: Duration = Duration::from_millis(500);

struct Victim {
    account: Account,
    holding: u32,
    since: Moment,
    /// How many can be taken at once before another should be looked at.
    step: u32,
}

/// What a class has beyond its reservation, for each of its shares. Under the reservation it is negative.
pub(super) fn level(terms: ClassTerms, permits: u64) -> f64 {
    (permits as f64 - f64::from(terms.reserved)) / f64::from(terms.share)
}

impl Victim {
    fn in_lane(lane: &Lane) -> Option<Self> {
        let mut holders = lane.holders.iter();
        let &(Reverse(holding), since, account) = holders.next()?;
        let runner_up = holders.next().map_or(0, |(Reverse(holding), ..)| *holding);
        Some(Self { account, holding, since, step: (holding - runner_up).max(holding.div_ceil(16)) })
    }

    fn in_tier(tier: &Tier) -> Option<Self> {
        let lane = tier.largest_lane()?;
        let runner_up = tier.holders.iter().nth(1).map_or(0, |(Reverse(holding), ..)| *holding);
        Self::in_lane(lane)?.at_most((lane.load.holding - runner_up).max(lane.load.holding.div_ceil(16)))
    }

    fn at_most(self, permits: u64) -> Option<Self> {
        (permits > 0).then(|| Self { step: permits.min(self.step.into()) as u32, ..self })
    }
}

impl Allocator {
    /// After a lowering, or when a class wants its reservation back, drains until the limit's counts will fit.
    pub(super) fn drain_excess(&mut self, now: Moment, desk: &mut Desk) {
        self.drain_while(now, desk, |this, sums| {
            let lacking = sums.excess().checked_sub(this.roster.load.owed + 1)? + 1;
            let (terms, tier) = this.richest_tier(sums, None)?;
            Victim::in_tier(tier)?.at_most(lacking.min(tier.load.holding - u64::from(terms.reserved)))
        });
    }

    pub(super) fn drain_excess_of_class(&mut self, now: Moment, class: &str, desk: &mut Desk) {
        self.drain_while(now, desk, |this, sums| {
            let tier = this.roster.tier(class)?;
            Victim::in_tier(tier)?.at_most(sums.excess_of_class(class).saturating_sub(tier.load.owed))
        });
    }

    pub(super) fn drain_excess_of_key(&mut self, now: Moment, key: &str, desk: &mut Desk) {
        self.drain_while(now, desk, |this, sums| {
            let lacking = sums.excess_of_key(key).checked_sub(1)? + 1;
            Victim::in_lane(this.largest_lane_of_key(key)?)?
                .at_most(lacking.saturating_sub(this.roster.load_of_key(key).owed))
        });
    }

    /// Drains others for a pod's ask as far as is fair, and says whether that was at all.
    pub(super) fn claim_fair_share(&mut self, now: Moment, account: Account, desk: &mut Desk) -> bool {
        let Some((name, want)) =
            self.roster.get(account).and_then(|pod| Some((pod.name.clone(), pod.ask?.want)))
        else {
            return false;
        };
        let mut claim = 0;
        while let Some(victim) = self
            .fair_victim(account, &name, claim, desk.sums())
            .and_then(|v| v.at_most((want - claim).into()))
        {
            claim += victim.step;
            // An earlier ask may have left drains under way that nobody has a claim on.
            let lacking = victim.step
                - self.unclaimed(&name, victim.account, desk.sums()).min(victim.step.into()) as u32;
            if lacking > 0 {
                self.drain(now, victim.account, lacking.max(self.glut(now, victim.account, &name)), desk);
            }
            self.roster.edit(account, |pod| pod.set_stage(Stage::Claiming(claim)));
        }
        claim > 0
    }

    /// With more takers than permits, starved pods take over from those whose turn is up, longest wait first.
    pub(super) fn take_turns(&mut self, now: Moment, desk: &mut Desk) {
        let waiting = self.roster.responsive().filter(|(_, pod)| {
            pod.holding() == 0 && matches!(pod.stage(), Some(Stage::Standing | Stage::Passive))
        });
        let mut starved: Vec<_> =
            waiting.filter_map(|(account, pod)| Some((pod.ask?.since, account, pod.name.clone()))).collect();
        starved.sort_unstable();
        for (_, account, name) in starved {
            if let Some(victim) =
                self.next_to_yield(&name, desk.sums()).filter(|victim| now >= victim.since + TURN)
            {
                self.drain(now, victim.account, 1, desk);
                self.roster.edit(account, |pod| pod.set_stage(Stage::Claiming(1)));
            }
        }
    }

    fn drain_while(&mut self, now: Moment, desk: &mut Desk, choose: impl Fn(&Self, &Sums) -> Option<Victim>) {
        while let Some(victim) = choose(self, desk.sums()) {
            self.drain(now, victim.account, victim.step, desk);
        }
    }

    fn fair_victim(&self, account: Account, name: &SlotName, claim: u32, sums: &Sums) -> Option<Victim> {
        let (tier, lane) = (self.roster.tier(&name.class)?, self.roster.lane(name)?);
        let (key_room, class_room) = self.rooms(name, sums);
        let half_the_gap = |larger: &Lane| larger.load.holding.saturating_sub(lane.load.planned()) / 2;

        let from_another_class = || {
            let ((terms, other), own) =
                (self.richest_tier(sums, Some(&name.class))?, sums.class_terms(&name.class));
            // The most that leaves the other class at or above this one's level.
            let gap = level(terms, other.load.holding) - level(own, tier.load.planned());
            let fair = (gap / (1.0 / f64::from(terms.share) + 1.0 / f64::from(own.share)) + 1e-9) as u64;
            let fair = fair.max(u64::from(own.reserved).saturating_sub(tier.load.planned()));
            let unreserved = other.load.holding - u64::from(terms.reserved);
            Victim::in_tier(other)?.at_most(fair.min(unreserved).min(key_room).min(class_room))
        };
        let from_another_key =
            || Victim::in_tier(tier)?.at_most(half_the_gap(tier.largest_lane()?).min(key_room));
        let from_its_key_in_another_class = || {
            let (class, other) =
                self.roster.lanes_of_key(&name.key).max_by_key(|(_, lane)| lane.load.holding)?;
            let usable = if key_room == 0 {
                class_room.min(sums.lendable_by(class) + u64::from(sums.offered_to(&name.class)))
            } else {
                0
            };
            Victim::in_lane(other)?.at_most(half_the_gap(other).min(usable))
        };
        let from_another_pod = || {
            let (victim, own) = (Victim::in_lane(lane)?, self.roster.get(account)?.holding() + claim);
            let fair = victim.holding.saturating_sub(own) / 2;
            victim.at_most(fair.into())
        };
        from_another_class()
            .or_else(from_another_key)
            .or_else(from_its_key_in_another_class)
            .or_else(from_another_pod)
    }

    /// The nearest holder whose permit would be of use to a starved pod.
    fn next_to_yield(&self, name: &SlotName, sums: &Sums) -> Option<Victim> {
        let (tier, lane) = (self.roster.tier(&name.class)?, self.roster.lane(name)?);
        let (key_room, class_room) = self.rooms(name, sums);
        match () {
            () if lane.load.holding > 0 => Victim::in_lane(lane),
            () if key_room == 0 => {
                Victim::in_lane(self.largest_lane_of_key(&name.key).filter(|_| class_room > 0)?)
            }
            () if tier.load.holding > 0 => Victim::in_tier(tier),
            () if class_room > 0 && tier.load.claimed == 0 => {
                Victim::in_tier(self.richest_tier(sums, Some(&name.class))?.1)
            }
            () => None,
        }
    }

    /// How many more permits the key's cap and the class's would allow.
    fn rooms(&self, name: &SlotName, sums: &Sums) -> (u64, u64) {
        let class = self.roster.tier(&name.class).map_or_else(Load::default, |tier| tier.load);
        (
            self.roster.load_of_key(&name.key).room(sums.free_in_key(&name.key)),
            class.room(sums.free_in_class(&name.class)),
        )
    }

    /// Drains under way that nobody has a claim on, in every sum that the two have in common.
    fn unclaimed(&self, name: &SlotName, victim: Account, sums: &Sums) -> u64 {
        let Some(theirs) = self.roster.get(victim).map(|pod| &pod.name) else { return 0 };
        let class =
            self.roster.tier(&name.class).filter(|_| theirs.class == name.class).map(|tier| tier.load);
        let key = (theirs.key == name.key).then(|| self.roster.load_of_key(&name.key));
        let in_all = self.roster.load.room(0).saturating_sub(sums.excess());
        class.into_iter().chain(key).map(|load| load.room(0)).fold(in_all, u64::min)
    }

    /// Of the classes that hold more than is reserved for them, the one at the highest level.
    fn richest_tier(&self, sums: &Sums, except: Option<&str>) -> Option<(ClassTerms, &Tier)> {
        let others = self.roster.tiers().filter(|(class, _)| Some(&***class) != except);
        others
            .map(|(class, tier)| (sums.class_terms(class), tier))
            .filter(|(terms, tier)| tier.load.holding > terms.reserved.into())
            .max_by(|a, b| level(a.0, a.1.load.holding).total_cmp(&level(b.0, b.1.load.holding)))
    }

    fn largest_lane_of_key(&self, key: &str) -> Option<&Lane> {
        self.roster.lanes_of_key(key).map(|(_, lane)| lane).max_by_key(|lane| lane.load.holding)
    }
}
