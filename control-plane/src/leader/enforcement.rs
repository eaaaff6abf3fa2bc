//! How far one limit's fleet is from obeying its settings (R8).

use std::{collections::BTreeSet, time::Duration};

use fleetcap_proto::{LeaseId, LimitName, Moment, Window, words::Mode};

use crate::state::Limit;

#[derive(Default)]
pub struct Enforcement {
    version: u64,
    stage: Stage,
    /// Set if the limit went from `hold` to `stop`, from `observe` to `enforce`, or to a longer window or a new link: the
    /// leases that may not know.
    unacknowledged: Option<BTreeSet<LeaseId>>,
    /// A new lease has the present window and links from its start.
    is_known_to_new_leases: bool,
    /// The window that must pass, if any.
    window: Option<Window>,
    /// The links that the wait is for, if any.
    links: BTreeSet<LimitName>,
    wait: Wait,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Draining,
    Proposed,
    Enforced,
}

/// For a rate's window to pass, once every lease has acknowledged.
#[derive(Clone, Copy, Default)]
enum Wait {
    For(Duration),
    Until(Moment),
    #[default]
    Over,
}

impl Enforcement {
    /// For the limit's next version. A change that adds no link and leaves the window alone does not start the wait again.
    pub fn followed_by(&self, limit: &Limit) -> Self {
        let window = limit.window().filter(|_| limit.awaits_a_window());
        let (delay, settings) = (limit.enforcement_delay(), limit.settings());
        let links = limit.loosest.lacks_links_for.map(|_| settings.also.clone()).unwrap_or_default();
        let is_known_to_new_leases = delay.is_some()
            && limit.loosest.mode == Mode::Enforce
            && limit.loosest.on_outage == settings.on_outage;
        let was_waiting = self.window.is_some() || !self.links.is_empty();
        let is_under_way = delay.is_some()
            && was_waiting
            && window == self.window
            && links.is_subset(&self.links)
            && !matches!(self.wait, Wait::For(_));
        let awaits_leases = limit.awaits_acknowledgements() && !(is_under_way && is_known_to_new_leases);
        Self {
            version: limit.version,
            stage: if limit.is_obeyed() { Stage::Enforced } else { Stage::Draining },
            unacknowledged: awaits_leases.then(|| limit.leases.clone()),
            is_known_to_new_leases,
            window,
            links,
            wait: if is_under_way { self.wait } else { delay.map_or(Wait::Over, Wait::For) },
        }
    }

    pub fn is_about(&self, limit: &Limit) -> bool {
        self.version == limit.version && (self.stage == Stage::Enforced) == limit.is_obeyed()
    }

    pub fn awaits(&self, lease: LeaseId, version: u64) -> bool {
        version == self.version && self.unacknowledged.as_ref().is_some_and(|leases| leases.contains(&lease))
    }

    /// A pod that was observing goes on doing so until it has its next lease's terms.
    pub fn add_lease(&mut self, lease: LeaseId) {
        self.unacknowledged
            .as_mut()
            .filter(|_| !self.is_known_to_new_leases)
            .map(|leases| leases.insert(lease));
    }

    /// It has acknowledged the version, or has ended.
    pub fn stop_awaiting(&mut self, lease: LeaseId) {
        self.unacknowledged.as_mut().map(|leases| leases.remove(&lease));
    }

    /// The version to mark enforced, once, when the fleet has come to obey it.
    pub fn newly_obeyed(&mut self, now: Moment, counts_fit: impl FnOnce() -> bool) -> Option<u64> {
        let acknowledged = self.unacknowledged.as_ref().is_none_or(BTreeSet::is_empty);
        self.wait = match self.wait {
            Wait::For(Duration::ZERO) if acknowledged => Wait::Over,
            Wait::For(time) if acknowledged => Wait::Until(now + time),
            Wait::Until(end) if now >= end => Wait::Over,
            wait => wait,
        };
        let has_waited = matches!(self.wait, Wait::Over);
        (self.stage == Stage::Draining && acknowledged && has_waited && counts_fit()).then(|| {
            self.stage = Stage::Proposed;
            self.version
        })
    }

    /// `None` unless it is waiting for a window to pass.
    pub fn wait_ends(&self) -> Option<Moment> {
        if let Wait::Until(end) = self.wait { Some(end) } else { None }
    }
}
