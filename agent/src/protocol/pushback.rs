//! Tells the leader what the vendor said about one limit, and keeps the pod's slots in step with its pauses.

use std::{collections::BTreeSet, time::Duration};

use fleetcap_proto::{
    LeaseId, Moment,
    bounds::MAX_PAUSED_KEYS,
    v1::{self, LeaseTerms, Paused, ToLeader},
    whole_millis,
};

use super::Outbox;
use crate::pool::{PauseScope, PoolGroup};

pub struct Pushback {
    /// The last that a leader named, which outlasts the lease.
    soft_target: Option<u32>,
    is_target_untold: bool,
    untold_pauses: BTreeSet<PauseScope>,
    seen_changes: u64,
    next_end: Moment,
}

impl Pushback {
    pub fn new() -> Self {
        Self {
            soft_target: None,
            is_target_untold: false,
            untold_pauses: BTreeSet::new(),
            seen_changes: 0,
            next_end: Moment::NEVER,
        }
    }

    pub fn handle_terms(&mut self, now: Moment, terms: &LeaseTerms, group: &PoolGroup) {
        group.pauses.configure(now, Duration::from_millis(terms.max_pause_ms.into()), terms.pause_by_key);
        group.signals.set_wanted(terms.adapt);
        if !self.is_target_untold {
            self.soft_target = terms.soft_target;
        }
    }

    pub fn handle_paused(now: Moment, paused: Paused, group: &PoolGroup) {
        if paused.resume {
            group.pauses.end_all();
        }
        for v1::Pause { key, left_ms, age_ms: _ } in paused.pauses {
            group.pauses.begin(now, key.map(Into::into), Duration::from_millis(left_ms.into()));
        }
    }

    /// A new stream or a new lease may have a leader that knows nothing.
    pub fn restart(&mut self, group: &PoolGroup) {
        self.untold_pauses = group.pauses.scopes().into_iter().collect();
        self.is_target_untold = self.soft_target.is_some();
        group.signals.take();
    }

    /// The scopes whose pause has begun, changed or ended since this was last called.
    pub fn follow_pauses(&mut self, now: Moment, group: &PoolGroup) -> Vec<PauseScope> {
        let changes = group.pauses.changes();
        if std::mem::replace(&mut self.seen_changes, changes) == changes && now < self.next_end {
            return Vec::new();
        }
        let (news, next_end) = group.pauses.take_news(now);
        self.next_end = next_end;
        for (scope, is_own) in &news {
            match group.pauses.get(scope) {
                Some(_) => self.untold_pauses.extend(is_own.then(|| scope.clone())),
                None => _ = self.untold_pauses.remove(scope),
            }
        }
        news.into_iter().map(|(scope, _)| scope).collect()
    }

    pub fn act(
        &mut self,
        now: Moment,
        lease: LeaseId,
        round_trip: Duration,
        group: &PoolGroup,
        out: &mut Outbox,
    ) {
        if now < self.tell_at(group, out) {
            return;
        }
        let pause = |scope: PauseScope| {
            let pause = group.pauses.get(&scope)?;
            Some(v1::Pause {
                key: scope.as_deref().map(Into::into),
                left_ms: whole_millis(pause.until.since(now)),
                age_ms: whole_millis(now.since(pause.heard_at)),
            })
        };
        let signals = group.signals.take().into_iter().map(|signal| v1::Signal {
            age_us: (now.since(signal.began) + round_trip).as_micros() as u64,
            ok_before: signal.ok_before,
        });
        out.send(ToLeader::Pushback(v1::Pushback {
            lease_id: lease.0,
            // The whole limit's comes first, and the leader has no room for the rest.
            pauses: std::mem::take(&mut self.untold_pauses)
                .into_iter()
                .filter_map(pause)
                .take(MAX_PAUSED_KEYS)
                .collect(),
            signals: signals.collect(),
            soft_target: self.soft_target.filter(|_| std::mem::take(&mut self.is_target_untold)),
        }));
    }

    /// When it has something to say on an attached stream.
    pub fn tell_at(&self, group: &PoolGroup, out: &Outbox) -> Moment {
        let has_news = self.is_target_untold || !self.untold_pauses.is_empty() || group.signals.any();
        if has_news { out.may_move_permits_at().max(Moment(1)) } else { Moment::NEVER }
    }

    pub fn next_end(&self) -> Moment {
        self.next_end
    }
}
