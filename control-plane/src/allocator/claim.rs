//! What one slot has asked for and has yet to get.

use std::{collections::VecDeque, time::Duration};

use fleetcap_proto::{
    Moment, Wants,
    bounds::MAX_WAITS_PER_CLAIM,
    timing::BORROW_LIFETIME,
    v1::{self, Borrow},
};

use super::costs::Costs;
use super::tuning::{FAIR_WAIT, FIRST_RELEASE_WAIT, SIGNAL_AGAIN, WISH_LIFETIME};

#[derive(Debug, Default)]
pub struct Claim {
    /// In permits.
    pub wants: Wants,
    costs: Costs,
    /// Permits still sought for callers that have been refused, and are expected back.
    pub wish: u32,
    wish_ends: Moment,
    /// The most that its pod can use.
    pub most: Option<u32>,
    /// When its first few callers came, and when it began to want anything.
    arrivals: VecDeque<Moment>,
    began: Moment,
    /// All that has been sent, to tell what a later claim had not seen.
    granted: u32,
    refused: u32,

    /// Its ceiling is being raised, or its first caller needs more than its slot may have for now.
    pub blocked: bool,
    /// One commit lets many blocked claims in at once. Those that lose that race are not refused until then.
    pub chance_ends: Option<Moment>,
    /// From then, or once no idle permit is left, others must make way for its callers. `None` after that.
    stands_at: Option<Moment>,
    /// It has been told all that there is to tell, or is waiting until `answer_by`.
    pub settled: bool,
    pub answer_by: Moment,
    heard_at: Moment,
    /// How many holders have been told that it wants their permit, and when more may be told instead of them.
    pub signalled: u32,
    signal_again_at: Moment,
    /// For its tries: how many permits are being recalled, and how many recalls found nothing.
    pub probing: u32,
    pub failed_probes: u32,
    pub withheld: Option<WithheldRefusal>,
}

/// An agent of the first release does not ask again until it has had an answer, so one is due in the end.
#[derive(Clone, Copy, Debug)]
pub struct WithheldRefusal {
    pub until: Moment,
    /// What it asked for and has not been granted.
    permits: u32,
}

impl Claim {
    /// `search_time` is how long a search may take before others must make way.
    pub fn replace(&mut self, now: Moment, borrow: &Borrow, cap: u32, search_time: Duration) {
        let before = self.wants;
        if self.total() == 0 {
            self.began = now;
        }
        if before.callers() == 0 {
            (self.stands_at, self.chance_ends) = (Some(now + search_time), None);
        }
        if before.tries == 0 {
            self.failed_probes = 0;
        }
        match &borrow.claim {
            Some(claim) => self.follow(now, claim),
            None if borrow.queued => {
                self.wants = Wants { queued: borrow.permits.min(cap).max(1), ..Wants::default() }
            }
            // These callers wait too briefly for a full search, and are not heard to leave.
            None => self.wants = Wants { tries: borrow.permits.max(1), ..Wants::default() },
        }
        self.wants.tries = self.wants.tries.min(cap.max(1));
        self.signalled = self.signalled.min(self.wants.callers());
        self.settled = false;
        self.heard_at = now;
    }

    pub fn unblock(&mut self, now: Moment) {
        if std::mem::take(&mut self.blocked) && self.wants.borrowing > 0 {
            self.chance_ends = Some(now + now.since(self.since()));
        }
    }

    /// Its pod is alive. Holders may have begun to listen since its callers were settled.
    pub fn hear(&mut self, now: Moment) {
        self.heard_at = now;
        if self.knows_its_callers() && self.wants.borrowing == 0 && now >= self.signal_again_at {
            (self.signalled, self.settled) = (0, false);
        }
    }

    pub fn note_signalled(&mut self, now: Moment, holders: u32) {
        self.signalled += holders;
        self.signal_again_at = now + SIGNAL_AGAIN;
    }

    pub fn clear(&mut self) {
        *self =
            Self { granted: self.granted, refused: self.refused, probing: self.probing, ..Self::default() };
    }

    /// Says whether any of them is for a caller that is not there yet.
    pub fn grant(&mut self, permits: u32) -> bool {
        let is_for_later = permits > self.wants.callers() && self.total() > self.wants.callers();
        self.granted = self.granted.wrapping_add(permits);
        self.wish = self.wish.saturating_sub(permits);
        self.signalled = self.signalled.saturating_sub(permits);
        self.withheld.take_if(|withheld| {
            withheld.permits = withheld.permits.saturating_sub(permits);
            withheld.permits == 0
        });
        self.serve(permits);
        is_for_later
    }

    /// The fewest permits that are of use to it.
    pub fn next_cost(&self) -> u32 {
        self.costs.first().min(self.wants.callers()).max(1)
    }

    /// As many of these permits as leave no caller with only a part of its cost.
    pub fn usable(&self, permits: u32) -> u32 {
        if permits >= self.wants.callers() { permits } else { self.costs.served_by(permits).1 }
    }

    /// Refuses all but the queued, and says how many permits those wanted.
    pub fn refuse(&mut self) -> u32 {
        let callers = std::mem::take(&mut self.wants.borrowing);
        self.wants.tries = 0;
        self.refused = self.refused.wrapping_add(callers);
        self.signalled = self.signalled.min(self.wants.queued);
        // Either their wait ran out, and they were first, or the queue was full, and they were last.
        if self.answer_by <= self.heard_at {
            self.forget_first(self.costs.served_by(callers).0);
        }
        callers
    }

    pub fn withhold_refusal(&mut self, now: Moment, permits: u32) {
        let until = self.withheld.map_or(now + FIRST_RELEASE_WAIT, |withheld| withheld.until);
        self.withheld = Some(WithheldRefusal { until, permits });
    }

    pub fn wish_for(&mut self, now: Moment, permits: u32) {
        self.wish = permits;
        self.wish_ends = now + WISH_LIFETIME;
    }

    pub fn total(&self) -> u32 {
        self.wants.total().max(self.wish)
    }

    /// When its longest-waiting caller came.
    pub fn since(&self) -> Moment {
        self.arrivals.front().copied().filter(|_| self.wants.callers() > 0).unwrap_or(self.began)
    }

    pub fn knows_its_callers(&self) -> bool {
        self.wants.callers() > 0 && !self.arrivals.is_empty()
    }

    pub fn stand(&mut self) {
        self.stands_at = None;
    }

    pub fn is_standing(&self) -> bool {
        self.wants.callers() > 0 && self.stands_at.is_none()
    }

    pub fn due(&self) -> Moment {
        let has_callers = self.wants.callers() > 0;
        let times = [
            self.stands_at.filter(|_| has_callers),
            (self.settled && self.wants.borrowing > 0).then_some(self.answer_by),
            self.chance_ends.filter(|_| self.wants.borrowing > 0),
            (self.wish > 0).then_some(self.wish_ends),
            has_callers.then_some(self.lapses_at()),
            self.withheld.map(|withheld| withheld.until),
        ];
        times.into_iter().flatten().min().unwrap_or(Moment::NEVER)
    }

    pub fn keep_time(&mut self, now: Moment) {
        self.stands_at.take_if(|at| now >= *at);
        let is_due = self.chance_ends.take_if(|until| now >= *until).is_some() || now >= self.answer_by;
        self.settled &= self.wants.borrowing == 0 || !is_due;
        if now >= self.wish_ends {
            self.wish = 0;
        }
    }

    /// A pod that is frozen must not be given permits that it cannot return.
    pub fn has_lapsed(&self, now: Moment) -> bool {
        self.wants.callers() > 0 && now >= self.lapses_at()
    }

    fn lapses_at(&self) -> Moment {
        self.heard_at + BORROW_LIFETIME
    }

    fn follow(&mut self, now: Moment, claim: &v1::Claim) {
        let [granted, refused] =
            [self.granted.wrapping_sub(claim.granted), self.refused.wrapping_sub(claim.refused)];
        let answer_by = now + FAIR_WAIT.min(Duration::from_millis(claim.time_left_ms.into()) / 2);
        self.answer_by = if self.wants.borrowing > 0 { self.answer_by.min(answer_by) } else { answer_by };
        self.wants = Wants {
            queued: claim.queued,
            borrowing: claim.borrowing.saturating_sub(refused),
            tries: claim.tries,
        };
        self.costs = Costs::new(&claim.costs);
        let waits = claim.waited_us.iter().take(MAX_WAITS_PER_CLAIM);
        self.arrivals = waits.map(|waited| now - Duration::from_micros(*waited)).collect();
        self.serve(granted);
        self.most = claim.most;
    }

    /// The agent returns what is too little for its next caller.
    fn serve(&mut self, permits: u32) {
        let (callers, _) = self.costs.served_by(permits);
        self.wants.grant(self.usable(permits));
        self.costs.forget_first(callers);
        self.forget_first(callers);
    }

    /// The last is kept, as the best guess for those behind it.
    fn forget_first(&mut self, callers: u32) {
        self.arrivals.drain(..self.arrivals.len().saturating_sub(1).min(callers as usize));
    }
}
