//! The periodic look at all of a limit's pods: shares, headroom, turns and advice.

use std::time::Duration;

use fleetcap_proto::{Account, Moment};

use super::{
    ASK_LIFETIME, Allocator, Desk, borrowing::EAGER_DEMAND, budgets::LaneBudget, ceilings, pod::Pod,
    shares::shares,
};

const BUSY_INTERVAL: Duration = Duration::from_millis(50);
/// Keeps reviews to a fixed part of the leader's time, however large the fleet.
const INTERVAL_PER_POD: Duration = Duration::from_micros(50);
const IDLE_INTERVAL: Duration = Duration::from_secs(10);
/// Absorbs rounding, so that 50 permits among 10 equal pods make 5 each and not 4.999.
const ROUNDING: f64 = 1e-6;

struct Share {
    account: Account,
    demand: f64,
    permits: f64,
}

impl Allocator {
    pub(super) fn review_soon(&mut self) {
        let interval = BUSY_INTERVAL.max(INTERVAL_PER_POD * self.roster.len() as u32);
        self.review_at = self.review_at.min(self.reviewed_at + interval);
    }

    pub(super) fn review(&mut self, now: Moment, desk: &mut Desk) {
        self.reviewed_at = now;
        self.review_at = now + IDLE_INTERVAL;
        self.forget_the_past(now, desk);

        let (classes, lanes) = self.budgets(desk);
        for class in classes {
            let patience = Duration::from_secs(1) + ASK_LIFETIME;
            if let Some(tier) = self.roster.tier_mut(&class.name) {
                tier.pressure.review(now, class.demand, class.permits, patience);
            }
            self.drain_excess_of_class(now, &class.name, desk);
        }
        let (mut calm, mut saturated_pods) = (Vec::new(), 0);
        for lane in lanes {
            let (saturated, shares) = self.review_lane(now, &lane, desk);
            if saturated { saturated_pods += shares.len() } else { calm.extend(shares) }
        }
        self.saturated_pods = saturated_pods;
        self.drain_excess(now, desk);
        self.hand_out(now, desk);
        self.spread_headroom(now, &calm, desk);
        self.take_turns(now, desk);
        if saturated_pods > 0 || self.roster.responsive().any(|(_, pod)| pod.ask.is_some()) {
            self.review_soon();
        }
    }

    /// Says whether it is saturated, and what each pod's share is.
    fn review_lane(&mut self, now: Moment, lane: &LaneBudget, desk: &mut Desk) -> (bool, Vec<Share>) {
        let LaneBudget { budget, accounts, demands } = lane;
        self.drain_excess_of_key(now, &budget.name.key, desk);
        // Its key may have been freed by an attach or an expiry, of which the allocator hears nothing.
        self.roster.unpark_key(&budget.name.key);
        let patience = self
            .roster
            .lane(&budget.name)
            .map_or(ASK_LIFETIME, |lane| self.saturated_quiet(lane) + ASK_LIFETIME);
        let saturated = self.roster.lane_mut(&budget.name).is_some_and(|lane| {
            lane.pressure.review(now, budget.demand, budget.permits, patience);
            lane.pressure.saturated
        });

        let shares = accounts.iter().zip(demands).zip(shares(budget.permits, demands));
        let mut shares: Vec<_> =
            shares.map(|((&account, &demand), permits)| Share { account, demand, permits }).collect();
        if saturated {
            self.advise_for_saturation(budget.permits, &mut shares, desk);
        } else {
            self.advise_for_calm(&shares, desk);
        }
        (saturated, shares)
    }

    fn forget_the_past(&mut self, now: Moment, desk: &mut Desk) {
        let stale = |pod: &Pod| pod.peak.is_due(now) || pod.ask.is_some_and(|ask| now >= ask.forget_at);
        let accounts: Vec<_> =
            self.roster.responsive().filter(|(_, pod)| stale(pod)).map(|(account, _)| account).collect();
        for account in accounts {
            self.roster.edit(account, |pod| {
                pod.ask = pod.ask.filter(|ask| now < ask.forget_at);
                if pod.peak.is_due(now) {
                    pod.peak.roll(now, account, desk);
                }
            });
        }
    }

    /// A pod whose share is under one permit gives it straight back, where the next borrower finds it soonest.
    fn advise_for_calm(&mut self, shares: &[Share], desk: &mut Desk) {
        for share in shares {
            let keeps_all = self.roster.get(share.account).is_some_and(|pod| pod.keep_idle.is_none());
            // Two thresholds, so that a noisy estimate does not flip the advice at every review.
            let threshold = if keeps_all { 0.35 } else { 1.0 - ROUNDING };
            self.advise(share.account, (share.permits < threshold).then_some(0), false, desk);
        }
    }

    /// An idle permit saves its pod a borrow but is of use to nobody else, so only the busiest pods get one.
    fn advise_for_saturation(&mut self, usable: f64, shares: &mut [Share], desk: &mut Desk) {
        shares.sort_by(|a, b| b.demand.total_cmp(&a.demand));
        for (rank, share) in shares.iter().enumerate() {
            let deserving =
                share.demand >= EAGER_DEMAND || (share.demand >= 0.25 && (rank as f64) < usable / 5.0);
            let keep = if deserving { ((share.permits / 20.0) as u32).max(1) } else { 0 };
            self.advise(share.account, Some(keep), true, desk);
        }
    }

    fn advise(&mut self, account: Account, keep_idle: Option<u32>, saturated: bool, desk: &mut Desk) {
        let Some(pod) = self.roster.get(account) else { return };
        let may_ask_again = pod.quieted && !saturated;
        // A pod with no permits learns it with its next grant.
        let tell = may_ask_again || (pod.held > 0 && pod.told_keep_idle != keep_idle);
        if !tell && pod.keep_idle == keep_idle {
            return;
        }
        self.roster.edit(account, |pod| {
            pod.keep_idle = keep_idle;
            if tell {
                desk.advise(account, keep_idle);
                pod.told_keep_idle = keep_idle;
                pod.quieted = false;
            }
        });
    }

    /// Moves idle permits toward the shares, so that most calls find one waiting.
    fn spread_headroom(&mut self, now: Moment, shares: &[Share], desk: &mut Desk) {
        let (keepers, others): (Vec<_>, Vec<_>) =
            shares.iter().partition(|share| share.permits + ROUNDING >= 1.0);
        let reserve = others.iter().map(|share| share.permits).sum::<f64>().round() as u32;
        let holding =
            |roster: &super::Roster, share: &Share| roster.get(share.account).map_or(0, Pod::holding);
        let mut gaps: Vec<_> = keepers
            .into_iter()
            .map(|share| (share.permits - f64::from(holding(&self.roster, share)), share))
            .collect();
        gaps.sort_by(|a, b| b.0.total_cmp(&a.0));

        let mut lacking = 0;
        let mut promised = 0;
        for &(gap, share) in gaps.iter().take_while(|(gap, _)| *gap + ROUNDING >= 1.0) {
            let short = (gap + ROUNDING) as u32;
            ceilings::make_room(share.account, share.permits.ceil() as u32, desk);
            let affordable = short.min(desk.ledger().free_for(share.account).saturating_sub(promised));
            let given = self.give(now, share.account, affordable, desk);
            // The rest of what is affordable waits for a higher ceiling.
            promised += affordable - given;
            // Borrowing shifts a busy pod's permits all the time, and undoing each shift would be wasted effort.
            let tolerated = (share.demand.sqrt() / 2.0) as u32;
            lacking += (short - affordable).saturating_sub(tolerated);
        }
        for &(_, share) in &gaps {
            let rounded_down = f64::from(holding(&self.roster, share)) + ROUNDING < share.permits;
            if rounded_down && desk.sums().total().free() > reserve + promised {
                self.give(now, share.account, 1, desk);
            }
        }

        for &(gap, share) in gaps.iter().rev().take_while(|(gap, _)| *gap < -ROUNDING) {
            let lender =
                self.roster.get(share.account).filter(|pod| pod.recalls.is_none() && pod.ask.is_none());
            let idle = lender.map_or(0, |pod| pod.likely_idle(now).round() as u32);
            let permits = idle.min((-gap - ROUNDING).ceil() as u32).min(lacking);
            if permits > 0 {
                self.recall_idle(now, share.account, permits, desk);
                lacking -= permits;
            }
        }
    }
}
