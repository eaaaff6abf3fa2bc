//! Policy for one limit: demand in, wishes out. It acts only through a [`Desk`], so it cannot break the cap.
//!
//! It works at two speeds. A miss is answered at once (`borrowing`), from free permits, then from other pods'
//! idle ones, then by draining whoever has most (`fairness`). Several times a second a `review` spreads headroom
//! by demand and decides how many idle permits each pod should keep.
//!
//! A pod here is one slot of one lease, so a process that uses several classes or keys is several of them.

mod borrowing;
mod budgets;
mod ceilings;
mod desk;
mod fairness;
mod index;
mod pod;
mod pressure;
mod review;
mod roster;
mod shares;
#[cfg(test)]
mod tests;

use std::time::Duration;

use fleetcap_proto::{
    Account, Moment, SlotName,
    v1::{Borrow, Report, Return},
};

pub use desk::{Desk, Order};
use pod::{Ask, Pod, Stage, Unanswered};
use roster::Roster;

/// How long a hunt waits for one pod before trying others. It must leave time within a caller's `borrow_wait`.
const RECALL_PATIENCE: Duration = Duration::from_millis(20);
/// An agent that still lacks permits asks again sooner than this.
const ASK_LIFETIME: Duration = Duration::from_millis(1_500);

#[derive(Debug, Default)]
pub struct Allocator {
    roster: Roster,
    /// How many pods were in saturated lanes at the last review.
    saturated_pods: usize,
    reviewed_at: Moment,
    review_at: Moment,
}

impl Allocator {
    /// The pod has a stream, and holds exactly this many.
    pub fn join(&mut self, now: Moment, account: Account, name: SlotName, held: u32) {
        self.roster.insert(account, Pod::new(now, name, held));
        self.review_soon();
    }

    /// The pod can no longer be given or asked for anything.
    pub fn leave(&mut self, account: Account) {
        self.unpark_key_of(account);
        self.roster.remove(account);
        self.review_soon();
    }

    pub fn handle_cap_changed(&mut self) {
        self.review_at = Moment::ZERO;
    }

    pub fn handle_ceiling_applied(&mut self, account: Account) {
        self.roster.edit(account, |pod| {
            if pod.stage() == Some(Stage::Blocked) {
                pod.set_stage(Stage::Hunting);
            }
        });
        self.review_soon();
    }

    pub fn handle_report(&mut self, now: Moment, account: Account, report: &Report) {
        self.roster.edit(account, |pod| {
            pod.demand = report.demand.into();
            if report.hold_seconds > 0.0 {
                pod.hold_seconds = report.hold_seconds.into();
            }
            pod.saw_in_flight(now, report.in_flight);
        });
        self.review_soon();
    }

    pub fn handle_borrow(&mut self, now: Moment, account: Account, borrow: &Borrow, desk: &mut Desk) {
        let want = borrow.permits.min(desk.ledger().cap_for(account)).max(1);
        self.roster.edit(account, |pod| {
            let need = pod.holding() + want;
            ceilings::make_room(account, need, desk);
            let blocked =
                desk.ledger().room(account) == 0 && desk.ledger().planned_ceiling(account) > pod.held;
            let stage = if blocked { Stage::Blocked } else { Stage::Hunting };
            let since = pod.ask.map_or(now, |ask| ask.since);
            pod.ask = Some(Ask { want, queued: borrow.queued, since, forget_at: now + ASK_LIFETIME, stage });
            if borrow.queued {
                pod.demand = pod.demand.max(need.into());
            }
            pod.peak.note(need);
            pod.quieted = false;
            pod.saw_in_flight(now, pod.holding());
        });
        self.review_soon();
    }

    /// The ledger has already booked it.
    pub fn handle_return(&mut self, now: Moment, account: Account, returned: &Return) {
        self.roster.edit(account, |pod| {
            if returned.answers_recall {
                let others = pod.recalls.map_or(0, |recalls| recalls.count - 1);
                pod.recalls = (others > 0).then_some(Unanswered { count: others, since: now });
                pod.silent = false;
            } else if pod.owed == 0 {
                // It has more than it can use.
                pod.ask = None;
            }
            pod.held -= returned.permits;
            pod.owed = pod.owed.saturating_sub(returned.permits);
            pod.saw_in_flight(now, returned.in_flight);
        });
        if let Some(hunter) = returned.answers_recall.then(|| self.roster.end_probe(account)).flatten() {
            hunter.failed_probes = if returned.permits > 0 { 0 } else { hunter.failed_probes + 1 };
        }
        if returned.permits > 0 {
            self.unpark_key_of(account);
            self.review_soon();
        }
    }

    /// Acts on all that has been handled. Call it after each input, and at [`Self::next_timeout`].
    pub fn act(&mut self, now: Moment, desk: &mut Desk) {
        while let Some(&(_, account)) =
            self.roster.recalled.first().filter(|(since, _)| now >= *since + RECALL_PATIENCE)
        {
            self.roster.end_probe(account);
            self.roster.edit(account, |pod| pod.silent = true);
        }
        self.drain_excess(now, desk);
        self.hand_out(now, desk);
        self.hunt_where_astir(now, desk);
        if now >= self.review_at {
            self.review(now, desk);
            self.hunt_where_astir(now, desk);
        }
    }

    pub fn next_timeout(&self) -> Moment {
        let oldest_recall = self.roster.recalled.first();
        oldest_recall.map_or(Moment::NEVER, |(since, _)| *since + RECALL_PATIENCE).min(self.review_at)
    }

    /// How many permits a slot has been told to give back as their calls end.
    pub fn owed_by(&self, account: Account) -> u32 {
        self.roster.get(account).map_or(0, |pod| pod.owed)
    }

    pub fn is_saturated(&self) -> bool {
        self.roster.tiers().any(|(_, tier)| tier.pressure.saturated)
    }

    fn hunt_where_astir(&mut self, now: Moment, desk: &mut Desk) {
        while let Some(name) = self.roster.astir.pop_first() {
            self.hunt(now, &name, desk);
            self.roster.astir.remove(&name);
        }
    }

    fn unpark_key_of(&mut self, account: Account) {
        if let Some(key) =
            self.roster.get(account).filter(|pod| pod.name.has_key()).map(|pod| pod.name.key.clone())
        {
            self.roster.unpark_key(&key);
        }
    }

    /// Grants up to `wanted`, and says how many the ledger allowed.
    fn give(&mut self, now: Moment, account: Account, wanted: u32, desk: &mut Desk) -> u32 {
        let mut given = 0;
        self.roster.edit(account, |pod| {
            ceilings::make_room(account, pod.held.saturating_add(wanted), desk);
            given = desk.grant(account, wanted, pod.keep_idle);
            if given == 0 {
                return;
            }
            if pod.held == 0 {
                pod.holding_since = now;
            }
            pod.held += given;
            pod.owed = 0;
            pod.peak.note(pod.held);
            pod.told_keep_idle = pod.keep_idle;
            pod.quieted = false;
            if let Some(ask) = pod.ask {
                pod.saw_in_flight(now, pod.held);
                let stage = match ask.stage {
                    Stage::Claiming(permits) if permits > given => Stage::Claiming(permits - given),
                    Stage::Claiming(_) => Stage::Hunting,
                    stage => stage,
                };
                // Having been served, it goes to the back of the line.
                pod.ask =
                    (ask.want > given).then(|| Ask { want: ask.want - given, since: now, stage, ..ask });
            }
        });
        given
    }

    fn recall_idle(&mut self, now: Moment, account: Account, permits: u32, desk: &mut Desk) {
        desk.recall(account, permits, false);
        self.roster.edit(account, |pod| pod.note_recall(now));
    }

    fn drain(&mut self, now: Moment, account: Account, permits: u32, desk: &mut Desk) {
        desk.recall(account, permits, true);
        self.roster.edit(account, |pod| {
            pod.owed += permits;
            pod.note_recall(now);
        });
    }
}
