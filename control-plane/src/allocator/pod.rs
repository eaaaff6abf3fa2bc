//! What the allocator believes about one slot of one pod.

use fleetcap_proto::{Moment, SlotName};

use super::ceilings::Peak;

/// Assumed until a pod has timed some calls.
const DEFAULT_HOLD_SECONDS: f64 = 0.2;

#[derive(Clone, Debug)]
pub struct Pod {
    pub name: SlotName,
    /// The ledger's count.
    pub held: u32,
    /// How many of those it has been told to drain.
    pub owed: u32,
    /// When it last went from no permits to some.
    pub holding_since: Moment,
    pub peak: Peak,

    pub demand: f64,
    pub hold_seconds: f64,
    pub in_flight: u32,
    pub in_flight_at: Moment,

    /// What policy wants it to keep idle, and what it was last told. `None` means all.
    pub keep_idle: Option<u32>,
    pub told_keep_idle: Option<u32>,
    /// It was told not to ask, so it must be told when asking is worthwhile again.
    pub quieted: bool,

    pub ask: Option<Ask>,
    pub recalls: Option<Unanswered>,
    /// The lane whose hunt is waiting for its answer.
    pub probed_for: Option<SlotName>,
    /// It left a recall unanswered, so no plan relies on it until it speaks again.
    pub silent: bool,
}

/// A borrow that has not been met.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    pub want: u32,
    pub queued: bool,
    pub since: Moment,
    pub forget_at: Moment,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its ceiling is being raised.
    Blocked,
    /// Idle permits are being sought for it.
    Hunting,
    /// This many busy permits are being drained for it.
    Claiming(u32),
    /// It was refused, and is busy enough to use any permit that comes free.
    Standing,
    /// It was refused, and a permit would probably sit idle with it. It only waits for its turn.
    Passive,
}

#[derive(Clone, Copy, Debug)]
pub struct Unanswered {
    pub count: u32,
    pub since: Moment,
}

impl Pod {
    pub fn new(now: Moment, name: SlotName, held: u32) -> Self {
        Self {
            held,
            owed: 0,
            holding_since: now,
            peak: Peak::new(now, held),
            demand: 0.0,
            hold_seconds: DEFAULT_HOLD_SECONDS,
            in_flight: 0,
            in_flight_at: now,
            // Most keys are gone again before a review has looked at them.
            keep_idle: name.has_key().then_some(0),
            told_keep_idle: None,
            quieted: false,
            ask: None,
            recalls: None,
            probed_for: None,
            silent: false,
            name,
        }
    }

    /// What it will have once its drain is over.
    pub fn holding(&self) -> u32 {
        self.held - self.owed
    }

    pub fn saw_in_flight(&mut self, now: Moment, in_flight: u32) {
        self.in_flight = in_flight;
        self.in_flight_at = now;
    }

    /// A guess: what was last seen fades into the pod's usual load as its calls turn over.
    pub fn likely_idle(&self, now: Moment) -> f64 {
        let turnovers = now.since(self.in_flight_at).as_secs_f64() / self.hold_seconds;
        let memory = 1.0 / (1.0 + turnovers + turnovers * turnovers / 2.0);
        let idle =
            f64::from(self.holding()) - (memory * f64::from(self.in_flight) + (1.0 - memory) * self.demand);
        // Anything more it would have returned unasked.
        self.told_keep_idle.map_or(idle, |keep| idle.min(keep.into()))
    }

    /// How far its holding is over its demand, if it could be asked for an idle permit.
    pub fn surplus(&self) -> Option<f64> {
        let over_demand = f64::from(self.holding()) - self.demand;
        let askable = self.recalls.is_none() && self.holding() > 0 && self.owed == 0 && self.ask.is_none();
        askable.then(|| self.told_keep_idle.map_or(over_demand, |keep| over_demand.min(keep.into())))
    }

    pub fn stage(&self) -> Option<Stage> {
        self.ask.map(|ask| ask.stage)
    }

    pub fn set_stage(&mut self, stage: Stage) {
        if let Some(ask) = &mut self.ask {
            ask.stage = stage;
        }
    }

    pub fn note_recall(&mut self, now: Moment) {
        self.recalls.get_or_insert(Unanswered { count: 0, since: now }).count += 1;
    }
}
