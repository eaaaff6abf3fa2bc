//! What the allocator believes about one slot of one pod.

use std::time::Duration;

use fleetcap_proto::{
    Dialect, Moment, SlotName, SlotRef,
    v1::{Cap, Recall},
    words::Fairness,
};

use super::{
    LedgerAccess,
    ceilings::Peak,
    claim::Claim,
    fair_wait::Refusals,
    tuning::{BRIEF_QUIET, DEFAULT_CALL, EAGER_DEMAND, IDLE_DEMAND, PROBES},
};

#[derive(Debug)]
pub struct SlotState {
    pub id: SlotRef,
    pub name: SlotName,
    pub dialect: Dialect,
    /// The ledger's count.
    pub held: u32,
    pub peak: Peak,
    /// It is granted nothing that would take its lease beyond this.
    pub allowance: Option<u32>,

    /// It may have idle permits.
    pub keeps: bool,
    /// How many of its permits it may begin another call on. The rest come back as their calls end.
    pub reuse: u32,
    /// Its reuse has been cut since it was last sent a recall. A cut has no answer, so idle permits may be on their way.
    pub may_be_returning_idle: bool,
    /// Until then, a permit that was fetched for its next try is left alone.
    pub spared_until: Option<Moment>,
    pub recall: Option<PendingRecall>,
    /// How many of its calls would give their permit up, and when one was last asked to.
    pub listening: u32,
    pub told_at: Moment,

    pub claim: Claim,
    pub served_at: Moment,
    pub refusals: Refusals,
    pub usage: Usage,
    /// It has stopped answering, so nothing relies on it until it speaks again.
    pub silent: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct PendingRecall {
    pub sent_at: Moment,
    /// How many permits it is counted on for. None once it is late.
    pub expected: u32,
    /// When it becomes late, and after that when its slot becomes silent.
    pub due: Moment,
    /// If it finds nothing, the slot stops keeping.
    pub last: bool,
    /// The slot whose tries it is for.
    pub probe_for: Option<SlotRef>,
}

/// What a slot's agent has said of its calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub demand: f64,
    /// 0 until a call has been timed.
    pub hold_seconds: f64,
    pub in_flight: u32,
    pub seen_at: Moment,
    /// That of the last caller to be first in line. 0 on a limit that counts calls.
    pub cost: u32,
}

/// A place in line. The least is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// Nobody waits, and the permit would lie idle for a while.
    pub can_wait: bool,
    pub held: u64,
    pub since: Moment,
    /// The fewest permits that are of use to it.
    pub cost: u32,
}

impl SlotState {
    /// An agent that has just attached keeps and reuses all that it holds.
    pub fn new(now: Moment, id: SlotRef, name: SlotName, held: u32, dialect: Dialect) -> Self {
        Self {
            id,
            name,
            dialect,
            held,
            peak: Peak::new(now, held),
            allowance: None,
            keeps: true,
            reuse: held,
            may_be_returning_idle: false,
            spared_until: None,
            recall: None,
            listening: 0,
            told_at: Moment::ZERO,
            claim: Claim::default(),
            served_at: Moment::ZERO,
            refusals: Refusals::NONE,
            usage: Usage::default(),
            silent: false,
        }
    }

    /// `None` unless it wants a permit and has room for one.
    pub fn rank(&self, fairness: Fairness) -> Option<Rank> {
        let claim = Some(&self.claim).filter(|claim| claim.total() > 0 && !claim.blocked)?;
        let is_attended =
            claim.wants.callers() > 0 || (self.dialect == Dialect::First && claim.wants.tries > 0);
        let can_wait = !is_attended && !self.usage.is_eager();
        // Callers that retry have in effect been waiting since they were first refused.
        let since =
            if claim.wants.queued > 0 { claim.since() } else { claim.since().min(self.refusals.first_at) };
        let cost = claim.next_cost();
        Some(match fairness {
            Fairness::Callers if claim.knows_its_callers() => Rank { can_wait, held: 0, since, cost },
            Fairness::Callers => Rank { can_wait, held: 0, since: since.max(self.served_at), cost },
            Fairness::Pods => {
                Rank { can_wait, held: self.held.into(), since: since.max(self.served_at), cost }
            }
        })
    }

    /// How many permits each other slot of its group may reuse, while its callers stand.
    pub fn reuse_left_to_others(&self, fairness: Fairness) -> u32 {
        // Passing on the odd permit evens nothing out. It is only for a caller that is known to wait for its turn.
        let is_waiting_its_turn = self.dialect == Dialect::Claims && self.claim.wants.queued > 0;
        match () {
            () if fairness == Fairness::Callers => 0,
            () if is_waiting_its_turn || self.held == 0 => self.held,
            () => self.held + 1,
        }
    }

    /// Whether it may have an idle permit that can be asked for. One with callers waiting has none.
    pub fn can_lend(&self) -> bool {
        let is_left_alone = self.recall.is_some() || self.spared_until.is_some();
        let may_have_idle =
            (self.keeps && self.reuse > 0) || (self.may_be_returning_idle && self.held > self.reuse);
        may_have_idle && !is_left_alone && self.claim.wants.total() == 0
    }

    pub fn is_starved(&self, now: Moment) -> bool {
        self.held == 0 && self.refusals.have_lasted(now)
    }

    /// An agent of the first release does not say whether a caller waits for what it asks.
    pub fn most_probes(&self) -> u32 {
        PROBES[usize::from(self.dialect == Dialect::First)]
    }

    /// A guess: what was last seen fades into the slot's usual load as its calls turn over.
    pub fn likely_idle(&self, now: Moment) -> f64 {
        let Usage { demand, in_flight, seen_at, .. } = self.usage;
        let turnovers = now.since(seen_at).as_secs_f64() / self.usage.call_seconds();
        let memory = 1.0 / (1.0 + turnovers + turnovers * turnovers / 2.0);
        f64::from(self.reuse) - (memory * f64::from(in_flight) + (1.0 - memory) * demand)
    }

    pub fn allowance_left(&self, access: &LedgerAccess) -> u32 {
        self.allowance.map_or(u32::MAX, |most| most.saturating_sub(access.ledger().held_by(self.id.lease)))
    }

    /// Takes it out of line if its first caller could not be served however many permits came free, so that nobody waits
    /// behind it in vain. Its queued callers wait for that to change, and the rest are refused.
    pub fn hold_back_if_out_of_reach(&mut self, access: &mut LedgerAccess) {
        let cost = self.claim.next_cost();
        let cap = match () {
            () if self.claim.total() == 0 => return,
            () if self.allowance_left(access) < cost => Cap::Pod,
            () if cost > 1 && (1..cost).contains(&access.sums().within_reach_of(&self.name)) => Cap::Limit,
            () => return,
        };
        if self.claim.wants.total() > self.claim.wants.queued || self.dialect == Dialect::First {
            let quiet = if self.dialect == Dialect::First { BRIEF_QUIET } else { Duration::ZERO };
            access.refuse(self.id, self.claim.refuse(), cap, 0, quiet);
        }
        self.claim.wish = 0;
        self.claim.blocked = self.claim.total() > 0;
    }

    /// Has it return all but `level` of its permits as their calls end.
    pub fn drain_to(&mut self, level: u32, access: &mut LedgerAccess) {
        access.drain(self.id, self.reuse - level);
        self.cut_reuse(level);
    }

    /// Likewise, and it keeps none idle. That is for the sake of callers in line, so it ends with the stream.
    pub fn make_way(&mut self, level: u32, access: &mut LedgerAccess) {
        if self.dialect == Dialect::First {
            return self.drain_to(level, access);
        }
        self.cut_reuse(level);
        self.keeps = false;
        access.stop_keeping(self.id, Some(level));
    }

    pub fn cut_reuse(&mut self, level: u32) {
        self.may_be_returning_idle |= self.keeps;
        self.reuse = level;
    }

    pub fn send_recall(&mut self, permits: u32, pending: PendingRecall, access: &mut LedgerAccess) {
        if pending.last && self.dialect == Dialect::First {
            access.stop_keeping(self.id, None);
        }
        access.recall(self.id, Recall { permits, last: pending.last, ..Recall::default() });
        self.recall = Some(pending);
        self.may_be_returning_idle = false;
    }

    /// When something about it next changes by itself.
    pub fn due(&self) -> Moment {
        let times = [self.recall.map(|recall| recall.due), self.spared_until, Some(self.claim.due())];
        times.into_iter().flatten().fold(self.peak.window_ends(), Moment::min)
    }
}

impl Usage {
    pub fn see(&mut self, now: Moment, in_flight: u32) {
        self.in_flight = in_flight;
        self.seen_at = now;
    }

    pub fn is_eager(&self) -> bool {
        self.demand >= EAGER_DEMAND * self.permits_per_call()
    }

    pub fn permits_per_call(&self) -> f64 {
        self.cost.max(1).into()
    }

    /// About how far its load strays from its demand.
    pub fn spread(&self) -> f64 {
        ((self.demand + IDLE_DEMAND * self.permits_per_call()) * self.permits_per_call()).sqrt()
    }

    pub fn call_seconds(&self) -> f64 {
        if self.hold_seconds > 0.0 { self.hold_seconds } else { DEFAULT_CALL.as_secs_f64() }
    }
}
