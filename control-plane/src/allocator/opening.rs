//! The first moments of a term, in which a new leader has heard only some of the pods.

use std::{collections::BTreeSet, sync::Arc};

use fleetcap_proto::Moment;

use super::tuning::{CLAIMS_AFTER_ATTACH, OPENING};
use crate::ledger::Ledger;

#[derive(Debug, Default)]
pub struct Opening {
    began: Option<Moment>,
    ends: Option<Moment>,
    /// Some caller has been queued since before the election, and one that has not been heard may be ahead of it.
    has_inherited_a_line: bool,
    /// Keys to look at once it is over. Doing so after every message would take too long.
    waiting_keys: BTreeSet<Arc<str>>,
}

impl Opening {
    pub fn keep_time(&mut self, now: Moment, ledger: &Ledger) {
        let has_unheard = ledger.sums().total().has_unheard();
        if self.began.is_none() {
            (self.began, self.ends) = (Some(now), has_unheard.then_some(now + OPENING));
        }
        let latest = if has_unheard { Moment::NEVER } else { now + CLAIMS_AFTER_ATTACH };
        self.ends = self.ends.map(|ends| ends.min(latest)).filter(|ends| now < *ends);
    }

    pub fn note_queued_since(&mut self, since: Moment) {
        self.has_inherited_a_line |= Some(since) < self.began;
    }

    pub fn leave_for_later(&mut self, keys: BTreeSet<Arc<str>>) {
        if self.ends.is_some() {
            self.waiting_keys.extend(keys);
        }
    }

    pub fn take_waiting_keys(&mut self) -> BTreeSet<Arc<str>> {
        if self.ends.is_some() { BTreeSet::new() } else { std::mem::take(&mut self.waiting_keys) }
    }

    /// Unheard pods count at their ceilings, so the limit may only seem to be full.
    pub fn may_refuse(&self) -> bool {
        self.ends.is_none()
    }

    /// Order matters only while permits are scarce.
    pub fn may_serve(&self, ledger: &Ledger) -> bool {
        self.ends.is_none()
            || !self.has_inherited_a_line
            || ledger.sums().total().free() as usize > ledger.slot_count()
    }

    pub fn next_timeout(&self) -> Moment {
        self.ends.unwrap_or(Moment::NEVER)
    }
}
