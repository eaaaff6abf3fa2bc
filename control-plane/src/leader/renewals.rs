//! Renewals that wait for a quorum to confirm that this node still leads (R5).

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use fleetcap_proto::{
    LeaseId, LimitName,
    v1::{LeaseTerms, Link},
    words::{Counts, Mode, OnOutage, OnPushback, PushbackScope},
};

use super::{Limits, StreamId};
use crate::{
    fault::Fault,
    state::{Settings, State, stored::millis},
};

/// A round costs as much as several borrows, so renewals that bring no news wait this long to share one.
const ROUTINE_ROUND_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Renewals {
    /// In the order of their rounds.
    waiting: VecDeque<Renewal>,
    streams: BTreeSet<StreamId>,
    with_news: usize,
}

pub struct Renewal {
    /// The first quorum round that began after it arrived.
    pub round: u64,
    pub stream: StreamId,
    pub leases: Vec<LeaseId>,
    /// The agent may not have heard of a limit's latest settings.
    pub has_news: bool,
}

impl Renewals {
    pub fn check_none_from(&self, stream: StreamId) -> Result<(), Fault> {
        if self.streams.contains(&stream) {
            return Err(Fault::Exhausted("renew: wait for the answer to one before sending the next".into()));
        }
        Ok(())
    }

    pub fn push(&mut self, renewal: Renewal) {
        self.streams.insert(renewal.stream);
        self.with_news += usize::from(renewal.has_news);
        self.waiting.push_back(renewal);
    }

    pub fn pop_confirmed(&mut self, round: u64) -> Option<Renewal> {
        let renewal = self.waiting.pop_front_if(|renewal| renewal.round <= round)?;
        self.streams.remove(&renewal.stream);
        self.with_news -= usize::from(renewal.has_news);
        Some(renewal)
    }

    /// How long after the last round the next may wait. `None` if none is wanted.
    pub fn round_interval(&self) -> Option<Duration> {
        let interval = if self.with_news > 0 { Duration::ZERO } else { ROUTINE_ROUND_INTERVAL };
        (!self.waiting.is_empty()).then_some(interval)
    }
}

/// `None` for a lease that may not be renewed.
pub fn terms(id: LeaseId, limits: &Limits, state: &State) -> Option<LeaseTerms> {
    let lease = state.leases.get(id).filter(|record| !record.evicted)?;
    let limit = state.limits.get(&lease.limit)?;
    // Caps reach an agent as permits.
    let &Settings {
        lease_ttl,
        grace,
        on_outage,
        mode,
        max_concurrent: _,
        max_rate: _,
        rate_margin: _,
        classes: _,
        per_key_max: _,
        key_overrides: _,
        fairness: _,
        on_pushback: _,
        pushback_scope,
        max_pause,
        min_concurrent: _,
        counts,
        ref also,
    } = limit.settings();
    let (reaction, leased) = (limit.settings().reaction(), limits.get(&lease.limit));
    let window = limit.window();
    Some(LeaseTerms {
        lease_id: id.0,
        version: limit.version,
        lease_ttl_ms: millis(lease_ttl),
        grace_ms: millis(grace),
        window_ms: window.map_or(0, |window| millis(window.length)),
        margin_ms: window.map_or(0, |window| millis(window.margin)),
        hold: on_outage == OnOutage::Hold,
        deleted: limit.deleted,
        observe: mode == Mode::Observe,
        has_unheard: leased.is_some_and(|it| it.ledger().sums().total().has_unheard()),
        max_pause_ms: if reaction == OnPushback::Ignore { 0 } else { millis(max_pause) },
        pause_by_key: pushback_scope == PushbackScope::Key,
        adapt: reaction == OnPushback::Adapt,
        soft_target: leased.and_then(|it| it.reactions().soft_target()),
        max_cost: (counts == Counts::Cost).then(|| limit.settings().cap()),
        links: if also.is_empty() { Vec::new() } else { in_order(also.iter().chain([&lease.limit]), state) },
    })
}

/// Every call in the fleet takes its limits in this order, so no two can each hold what the other waits for. Rates come
/// first, so that a call which waits for one holds no permit of a cap.
fn in_order<'a>(names: impl Iterator<Item = &'a LimitName>, state: &State) -> Vec<Link> {
    let mut limits: Vec<_> =
        names.filter_map(|name| Some((name, state.limits.get(name)?.settings()))).collect();
    limits.sort_by_key(|(name, settings)| (settings.max_rate.is_none(), *name));
    let link = |(name, settings): (&LimitName, &Settings)| Link {
        limit: name.to_string(),
        classes: settings.classes.keys().cloned().collect(),
    };
    limits.into_iter().map(link).collect()
}
