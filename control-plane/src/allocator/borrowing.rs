//! Answers a miss: from free permits, else from idle ones, else by draining whoever has most.

use std::{cmp::Reverse, time::Duration};

use fleetcap_proto::{Account, Moment};

use super::{
    ASK_LIFETIME, Allocator, Desk,
    pod::{Pod, Stage},
};

/// Giving up after two costs over a point of refusals; after eight, none.
const MAX_FAILED_PROBES: u32 = 8;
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
    /// After a lowering, drains the largest holders until the attached counts will fit.
    pub(super) fn drain_excess(&mut self, now: Moment, desk: &mut Desk) {
        while desk.ledger().excess() > self.roster.index().owed {
            let Some((account, _, step)) = self.largest_holder() else { return };
            let lacking = desk.ledger().excess() - self.roster.index().owed;
            self.drain(now, account, u64::from(step).min(lacking) as u32, desk);
        }
    }

    pub(super) fn hand_out(&mut self, now: Moment, desk: &mut Desk) {
        while desk.ledger().free() > 0 {
            let takers = &self.roster.index().takers;
            let Some(&(.., account)) = takers.first() else { return };
            let portion = desk.ledger().free().div_ceil(takers.len() as u32);
            let want = self.roster.get(account).and_then(|pod| pod.ask).map_or(0, |ask| ask.want);
            let extra = if takers.len() == 1 { self.extra_for(account) } else { 0 };
            if self.give(now, account, (want + extra).min(portion), desk) == 0 {
                self.roster.edit(account, |pod| pod.set_stage(Stage::Blocked));
            }
        }
    }

    pub(super) fn hunt(&mut self, now: Moment, desk: &mut Desk) {
        while self.roster.index().hunted > self.roster.index().probing
            && self.failed_probes < MAX_FAILED_PROBES
        {
            let Some((account, idle)) = self.best_lender(now) else { break };
            let lacking = self.roster.index().hunted - self.roster.index().probing;
            let extra = self.roster.index().hunting.first().map_or(0, |hunter| self.extra_for(*hunter));
            let needed = (idle.ceil() as u64).clamp(1, lacking) as u32;
            self.recall_idle(now, account, (idle as u32).clamp(needed, needed + extra), desk);
        }
        if self.roster.index().probing > 0 {
            return;
        }
        self.failed_probes = 0;
        while let Some(&account) = self.roster.index().hunting.first() {
            self.short_at = now;
            if self.overloaded && !self.saturated {
                self.saturated = true;
                self.review_soon();
            }
            match self.claim_fair_share(now, account, desk) {
                0 => self.refuse(now, account, desk),
                claim => self.roster.edit(account, |pod| pod.set_stage(Stage::Claiming(claim))),
            }
        }
    }

    /// A busy pod that has just run out is likely to again, so it gets a little more than it asked for.
    fn extra_for(&self, account: Account) -> u32 {
        self.roster.get(account).filter(|_| !self.saturated).map_or(0, |pod| pod.holding() / 3)
    }

    fn best_lender(&self, now: Moment) -> Option<(Account, f64)> {
        let just_seen_full = |pod: &Pod| {
            pod.in_flight >= pod.holding()
                && now.since(pod.in_flight_at)
                    < BRIEF_QUIET.min(Duration::from_secs_f64(pod.hold_seconds / 20.0))
        };
        let lenders = self.roster.index().lenders.iter().take(LENDERS_WEIGHED);
        lenders
            .filter_map(|&(_, account)| Some((account, self.roster.get(account)?)))
            .filter(|(_, pod)| !just_seen_full(pod))
            .map(|(account, pod)| (account, pod.likely_idle(now)))
            .filter(|(_, idle)| !self.saturated || *idle >= SURELY_IDLE)
            .max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Who holds most, how many, and how many can be taken at once before another should be looked at.
    fn largest_holder(&self) -> Option<(Account, u32, u32)> {
        let mut holders = self.roster.index().holders.iter();
        let &(Reverse(holding), _, account) = holders.next()?;
        let runner_up = holders.next().map_or(0, |(Reverse(holding), ..)| *holding);
        Some((account, holding, (holding - runner_up).max(holding.div_ceil(16))))
    }

    /// Drains pods that would still have no less than this one. Repeated, that ends at the max-min split
    /// without trusting anyone's estimate of demand.
    fn claim_fair_share(&mut self, now: Moment, account: Account, desk: &mut Desk) -> u32 {
        let Some((holding, want)) =
            self.roster.get(account).and_then(|pod| Some((pod.holding(), pod.ask?.want)))
        else {
            return 0;
        };
        let mut claim = 0;
        while let Some((victim, largest, step)) = self.largest_holder() {
            let step = step.min(want - claim).min(largest.saturating_sub(holding + claim) / 2);
            if step == 0 {
                break;
            }
            claim += step;
            // An earlier ask may have left drains under way that nobody has a claim on.
            let needed = self.roster.index().claimed + u64::from(claim) + desk.ledger().excess();
            match needed.saturating_sub(self.roster.index().owed).min(step.into()) {
                0 => {}
                lacking => self.drain(now, victim, lacking as u32, desk),
            }
        }
        claim
    }

    fn refuse(&mut self, now: Moment, account: Account, desk: &mut Desk) {
        let long_quiet = self.saturated_quiet();
        let saturated = self.saturated;
        self.roster.edit(account, |pod| {
            let starved = pod.holding() == 0;
            let Some(ask) = &mut pod.ask else { return };
            let eager = ask.queued || (saturated && pod.demand >= EAGER_DEMAND);
            pod.quieted = saturated && (eager || desk.ledger().cap() == 0);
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

    /// Grows with the fleet, so that refused pods send about a thousand asks a second at most.
    pub(super) fn saturated_quiet(&self) -> Duration {
        SATURATED_QUIET.max(Duration::from_millis(self.roster.len() as u64))
    }
}
