//! Answers a miss: from free permits, else from idle ones, else by draining whoever has most.

use std::time::Duration;

use fleetcap_proto::{Account, Moment, SlotName};

use super::{
    ASK_LIFETIME, Allocator, Desk,
    fairness::level,
    index::{Lane, Lenders},
    pod::{Pod, Stage},
};
use crate::ledger::Sums;

/// Giving up after two costs over a point of refusals; after eight, none.
const MAX_FAILED_PROBES: u32 = 8;
/// An idle permit can move on while the pods are being asked one by one, so once round is not enough.
const MAX_ROUNDS: u32 = 2;
/// How many of the likeliest lenders are weighed against each other.
const LENDERS_WEIGHED: usize = 12;
/// Under saturation only a pod that is all but sure to have an idle permit is asked for one.
const SURELY_IDLE: f64 = 0.9;
/// From this demand, a pod's next call comes well within the time that a call takes.
pub(super) const EAGER_DEMAND: f64 = 4.0;
/// Just enough to stop a retry loop from becoming a flood of messages.
const BRIEF_QUIET: Duration = Duration::from_millis(10);
const SATURATED_QUIET: Duration = Duration::from_millis(250);

impl Allocator {
    pub(super) fn hand_out(&mut self, now: Moment, desk: &mut Desk) {
        while let Some((name, rivals)) = self.next_lane_to_serve(desk.sums()) {
            let free = desk.sums().free_for(&name);
            let Some(lane) = self.roster.lane(&name).filter(|_| free > 0) else {
                self.roster.set_parked(&name, true);
                continue;
            };
            let Some(&(.., account)) = lane.takers.first() else { return };
            let takers = lane.takers.len() + rivals;
            let want = self.roster.get(account).and_then(|pod| pod.ask).map_or(0, |ask| ask.want);
            let extra = if takers == 1 { self.extra_for(lane, account) } else { 0 };
            if self.give(now, account, (want + extra).min(free.div_ceil(takers as u32)), desk) == 0 {
                self.roster.edit(account, |pod| pod.set_stage(Stage::Blocked));
            }
        }
    }

    pub(super) fn hunt(&mut self, now: Moment, name: &SlotName, desk: &mut Desk) {
        let promised = self.is_promised(name, desk.sums());
        loop {
            while let Some((lender, permits)) = self.next_probe(now, name, desk.sums()) {
                self.recall_idle(now, lender, permits, desk);
                self.roster.begin_probe(lender, name, permits);
            }
            let Some(lane) = self.roster.lane_mut(name).filter(|lane| lane.probing == 0) else { return };
            let again = promised && !lane.hunting.is_empty() && lane.rounds < MAX_ROUNDS;
            (lane.failed_probes, lane.rounds, lane.round_began) =
                (0, if again { lane.rounds + 1 } else { 0 }, now);
            if !again {
                break;
            }
        }
        while let Some(&account) = self.roster.lane(name).and_then(|lane| lane.hunting.first()) {
            self.note_failed_hunt(now, name, desk.sums());
            if !self.claim_fair_share(now, account, desk) {
                self.refuse(now, account, name, desk);
            }
        }
    }

    /// Grows with the fleet, so that refused pods send about a thousand asks a second at most.
    pub(super) fn saturated_quiet(&self, lane: &Lane) -> Duration {
        SATURATED_QUIET.max(Duration::from_millis(lane.members.len().max(self.saturated_pods) as u64))
    }

    /// Half of another lane's idle permits. New keys come in crowds, and would otherwise recall them one by one.
    pub(super) fn glut(&self, now: Moment, lender: Account, taker: &SlotName) -> u32 {
        self.roster
            .get(lender)
            .filter(|pod| pod.name != *taker)
            .map_or(0, |pod| (pod.likely_idle(now) / 2.0) as u32)
    }

    /// Claimants come first, then the class at the lowest level. It also says how many other lanes want some.
    fn next_lane_to_serve(&self, sums: &Sums) -> Option<(SlotName, usize)> {
        let wanting = || {
            let tiers = self.roster.tiers().filter(|(_, tier)| !tier.takers.is_empty());
            tiers.filter(|(class, _)| sums.offered_to(class).min(sums.free_in_class(class)) > 0)
        };
        let ranked = wanting().filter_map(|(class, tier)| {
            let (unclaimed, _, _, key) = tier.takers.first()?;
            Some((*unclaimed, level(sums.class_terms(class), tier.load.holding + 1), class, key))
        });
        let (.., class, key) = ranked.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
        let lanes: usize = wanting().map(|(_, tier)| tier.takers.len()).sum();
        Some((SlotName { class: class.clone(), key: key.clone() }, lanes - 1))
    }

    /// A busy pod that has just run out is likely to again, so it gets a little more than it asked for.
    fn extra_for(&self, lane: &Lane, account: Account) -> u32 {
        self.roster.get(account).filter(|_| !lane.pressure.saturated).map_or(0, |pod| pod.holding() / 3)
    }

    /// A reservation is a promise, so every pod that could have one of its permits idle is asked before a refusal.
    fn is_promised(&self, name: &SlotName, sums: &Sums) -> bool {
        let calm = self.roster.tier(&name.class).is_some_and(|tier| !tier.pressure.saturated);
        calm && sums.class_terms(&name.class).floor > 0 && sums.free_in_key(&name.key) > 0
    }

    /// Whom to ask for idle permits, and for how many.
    fn next_probe(&self, now: Moment, name: &SlotName, sums: &Sums) -> Option<(Account, u32)> {
        let (tier, lane) = (self.roster.tier(&name.class)?, self.roster.lane(name)?);
        let (lacking, hunter) = (lane.hunted.checked_sub(lane.probing + 1)? + 1, *lane.hunting.first()?);
        let key_is_full = sums.free_in_key(&name.key) == 0;
        let only_if_sure = lane.pressure.saturated || (tier.pressure.saturated && !key_is_full);

        let likeliest = || {
            let just_seen_full = |pod: &Pod| {
                pod.in_flight >= pod.holding()
                    && now.since(pod.in_flight_at)
                        < BRIEF_QUIET.min(Duration::from_secs_f64(pod.hold_seconds / 20.0))
            };
            let weighed = self.lenders_for(name, sums).flat_map(|(lenders, most)| {
                lenders.iter().take(LENDERS_WEIGHED).map(move |&(_, account)| (account, most))
            });
            weighed
                .filter_map(|(account, most)| Some((account, self.roster.get(account)?, most)))
                .filter(|(_, pod, _)| !just_seen_full(pod))
                .map(|(account, pod, most)| (account, pod.likely_idle(now), most))
                .filter(|(_, idle, _)| !only_if_sure || *idle >= SURELY_IDLE)
                .max_by(|a, b| a.1.total_cmp(&b.1))
        };
        let not_yet_asked = || {
            let unseen = |pod: &Pod| pod.in_flight_at <= lane.round_began || pod.in_flight < pod.holding();
            let unasked = tier
                .lenders
                .iter()
                .take_while(|_| lane.rounds > 0 && (lane.failed_probes as usize) <= tier.lenders.len());
            unasked
                .map(|&(_, account)| (account, 0.0, u64::MAX))
                .find(|(account, ..)| self.roster.get(*account).is_some_and(unseen))
        };
        let (lender, idle, most) = (lane.rounds == 0 && lane.failed_probes < MAX_FAILED_PROBES)
            .then(likeliest)
            .flatten()
            .or_else(not_yet_asked)?;
        let needed = (idle.ceil() as u64).clamp(1, lacking) as u32;
        let permits = (idle as u32)
            .clamp(needed, needed + self.extra_for(lane, hunter))
            .max(self.glut(now, lender, name));
        Some((lender, most.min(permits.into()) as u32))
    }

    /// Those whose permits would be of use to a lane, with how many of each lot's would be.
    fn lenders_for<'a>(
        &'a self,
        name: &'a SlotName,
        sums: &'a Sums,
    ) -> impl Iterator<Item = (&'a Lenders, u64)> {
        let (key_is_full, class_is_full) =
            (sums.free_in_key(&name.key) == 0, sums.free_in_class(&name.class) == 0);
        let lots = self.roster.tiers().filter_map(move |(class, tier)| {
            let lenders = if key_is_full { &tier.lanes.get(&name.key)?.lenders } else { &tier.lenders };
            match () {
                () if *class == name.class => Some((lenders, u64::MAX)),
                () if class_is_full => None,
                () => Some((lenders, sums.lendable_by(class) + u64::from(sums.offered_to(&name.class)))),
            }
        });
        lots.filter(|(_, most)| *most > 0)
    }

    fn note_failed_hunt(&mut self, now: Moment, name: &SlotName, sums: &Sums) {
        let Some(tier) = self.roster.tier_mut(&name.class) else { return };
        if sums.free_in_key(&name.key) > 0 {
            tier.pressure.note_failed_hunt(now);
        }
        if tier.lanes.get_mut(&name.key).is_some_and(|lane| lane.pressure.note_failed_hunt(now)) {
            self.review_soon();
        }
    }

    fn refuse(&mut self, now: Moment, account: Account, name: &SlotName, desk: &mut Desk) {
        let Some(lane) = self.roster.lane(name) else { return };
        let (long_quiet, saturated) = (self.saturated_quiet(lane), lane.pressure.saturated);
        self.roster.edit(account, |pod| {
            let starved = pod.holding() == 0;
            let Some(ask) = &mut pod.ask else { return };
            let eager = ask.queued || (saturated && pod.demand >= EAGER_DEMAND);
            pod.quieted = saturated && (eager || desk.ledger().cap_for(account) == 0);
            // A queue that stays full asks less and less often.
            let backoff = if ask.queued { now.since(ask.since) / 4 } else { BRIEF_QUIET };
            let quiet = if pod.quieted { long_quiet } else { backoff.clamp(BRIEF_QUIET, long_quiet) };
            desk.say_saturated(account, quiet);

            ask.stage = if eager { Stage::Standing } else { Stage::Passive };
            ask.forget_at = now + quiet + ASK_LIFETIME;
            if !ask.queued {
                ask.want = 1;
            }
            if !eager && !starved {
                pod.ask = None;
            }
        });
    }
}
