//! The changes to limits that a campaign draws.

use std::time::Duration;

use fleetcap_control_plane::state::{Change, Class, Patch, SetLimit};
use fleetcap_proto::{
    Capabilities, Rate,
    words::{Counts, Fairness, Mode, OnOutage, OnPushback, PushbackScope},
};

use super::{Vendor, World, millis, secs};

pub const MAX_TTL: Duration = secs(3);
pub const MAX_GRACE: Duration = secs(1);
const WINDOWS: [Duration; 3] = [secs(1), secs(2), secs(4)];
const MARGINS: [Option<Duration>; 4] = [None, None, Some(Duration::ZERO), Some(millis(400))];
/// With the longest of each.
pub const MAX_COOLING: Duration = millis(4_400);
const CLASSES: [&str; 2] = ["web", "jobs"];

/// What a limit is for life.
#[derive(Clone, Copy)]
pub struct Kind {
    pub is_rate: bool,
    pub counts_cost: bool,
}

impl Kind {
    pub const CAP: Self = Self { is_rate: false, counts_cost: false };
    pub const RATE: Self = Self { is_rate: true, counts_cost: false };

    /// Whether an agent that states these gets a lease.
    pub fn suits(self, stated: Option<Capabilities>) -> bool {
        let has = |needed| stated.is_some_and(|it| it.includes(needed));
        (!self.is_rate || has(Capabilities::RATES)) && (!self.counts_cost || has(Capabilities::COSTS))
    }
}

impl World {
    pub(super) fn has_rates(&self) -> bool {
        self.kinds.iter().any(|kind| kind.is_rate)
    }

    pub(super) fn any_settings(&mut self, limit: usize, all: bool) -> Patch {
        let (random, max_cap) = (&mut self.random, self.scale.max_cap);
        let [lease_ttl, grace, on_outage] = [(); 3].map(|()| all || random.u32(..3) == 0);
        let settings = Patch {
            max_concurrent: (all || random.u32(..4) > 0).then(|| random.u32(u32::from(all)..=max_cap)),
            lease_ttl: lease_ttl.then(|| millis(random.u64(1_000..=MAX_TTL.as_millis() as u64))),
            grace: grace.then(|| MAX_GRACE * random.u32(0..3) / 2),
            on_outage: on_outage.then(|| if random.u32(..5) == 0 { OnOutage::Hold } else { OnOutage::Stop }),
            // The first settings must be accepted, whatever the cluster's version.
            fairness: (!all && random.u32(..3) == 0)
                .then(|| [Fairness::Pods, Fairness::Callers][random.usize(..2)]),
            ..Default::default()
        };
        let settings =
            if self.has_classes_and_keys { self.with_any_classes_and_keys(settings, all) } else { settings };
        let Kind { is_rate, counts_cost } = self.kinds[limit];
        let settings = if counts_cost { in_costs(settings, self.scale.cost_unit) } else { settings };
        let settings = if self.has_links { self.with_any_links(settings, limit, all) } else { settings };
        if is_rate { self.as_any_rate(settings, all) } else { settings }
    }

    /// Mostly the first two limits link to the others, so that their calls meet there. Other links must be refused.
    fn with_any_links(&mut self, settings: Patch, limit: usize, all: bool) -> Patch {
        let is_usual = limit < self.limits.len() / 2;
        let is_drawn = if is_usual { all || self.random.bool() } else { !all && self.random.u32(..8) == 0 };
        let first = if is_usual && (all || self.random.u32(..8) > 0) { self.limits.len() / 2 } else { 0 };
        let also = self.limits[first..].iter().filter(|_| self.random.u32(..3) > 0).cloned().collect();
        Patch { also: is_drawn.then_some(also), ..settings }
    }

    fn as_any_rate(&mut self, settings: Patch, all: bool) -> Patch {
        let random = &mut self.random;
        let window = WINDOWS[random.usize(..WINDOWS.len())];
        Patch {
            max_concurrent: None,
            max_rate: settings.max_concurrent.map(|calls| Some(Rate { calls, window })),
            rate_margin: (all || random.u32(..4) == 0).then(|| MARGINS[random.usize(..MARGINS.len())]),
            on_outage: None,
            ..settings
        }
    }

    fn with_any_classes_and_keys(&mut self, settings: Patch, all: bool) -> Patch {
        let (random, max_cap) = (&mut self.random, self.scale.max_cap);
        let any_cap = |random: &mut fastrand::Rng| (random.u32(..4) > 0).then(|| random.u32(0..=max_cap / 2));
        let mut unreserved = settings.max_concurrent.unwrap_or(0);
        let mut any_class = |random: &mut fastrand::Rng| {
            let max = any_cap(random);
            let reserved = random.u32(0..=unreserved.min(max.unwrap_or(max_cap)));
            unreserved -= reserved;
            Class { reserved, lendable: random.u32(0..=reserved), max, share: random.u32(1..=3) }
        };
        let [mode, classes, per_key_max, key_overrides] = [(); 4].map(|()| all || random.u32(..3) == 0);
        let defined = &CLASSES[..1 + usize::from(random.u32(..5) > 0)];
        Patch {
            mode: mode.then(|| if random.u32(..6) == 0 { Mode::Observe } else { Mode::Enforce }),
            classes: classes
                .then(|| defined.iter().map(|name| (name.to_string(), any_class(random))).collect()),
            per_key_max: per_key_max.then(|| any_cap(random)),
            key_overrides: key_overrides
                .then(|| any_cap(random).map(|max| ("k".into(), max)).into_iter().collect()),
            ..settings
        }
    }

    pub(super) fn change_settings(&mut self, duration: Duration) {
        let limit = self.random.usize(..self.limits.len());
        let name = self.limits[limit].clone();
        let if_version = self.committed_state().limits.live(&name).ok().map(|limit| limit.version);
        // A limit that is made again gets every setting, since the default lease would outlast the run.
        let set = SetLimit {
            name,
            patch: self.any_settings(limit, if_version.is_none()),
            if_version,
            revert_after: None,
        };
        let change = match self.has_operations.then(|| self.random.u32(..4)) {
            Some(0) if if_version.is_some() => {
                Change::SetLimit(SetLimit { revert_after: Some(duration), ..set })
            }
            Some(1) => Change::ApplyLimits {
                limits: vec![(set.name, self.any_settings(limit, true))],
                prune: self.random.u32(..4) == 0,
                more_follow: false,
            },
            _ => Change::SetLimit(set),
        };
        self.operate("settings changed", change);
    }

    /// The vendor changes its ways, and an operator may react.
    pub(super) fn push_back(&mut self, duration: Duration) {
        let (random, max_cap) = (&mut self.random, self.scale.max_cap);
        self.vendor = Vendor {
            real_cap: random.bool().then(|| random.u32(..=max_cap)),
            flakiness: [0.0, 0.0, 0.02, 0.5][random.usize(..4)],
            waits: (random.u32(..4), None, duration),
            answer_time: millis(random.u64(5..300)),
            is_silent: random.bool(),
            ..self.vendor.clone()
        };
        let patch = Patch {
            on_pushback: random.choice([
                OnPushback::Ignore,
                OnPushback::Pause,
                OnPushback::Adapt,
                OnPushback::Adapt,
            ]),
            pushback_scope: random.choice([PushbackScope::Limit, PushbackScope::Key]),
            max_pause: Some(secs(random.u64(1..5))),
            min_concurrent: Some(random.u32(1..4)),
            ..Default::default()
        };
        let (name, limit) = (self.any_limit(), self.random.usize(..self.limits.len()));
        match self.random.u32(..4) {
            0 => {
                let node = self.any_leader();
                self.send_resume(node, limit)
            }
            1 | 2 => self.operate("on_pushback changed", Change::SetLimit(SetLimit::new(name, patch))),
            _ => {}
        }
    }

    pub(super) fn operate(&mut self, what: &'static str, change: Change) {
        let node = self.any_leader();
        self.note(what);
        self.send_change(node, change);
    }
}

/// The same settings for a limit that counts cost, with each count multiplied.
pub(super) fn in_costs(mut settings: Patch, unit: u32) -> Patch {
    let of_classes =
        settings.classes.iter_mut().flatten().flat_map(|(_, class)| {
            [&mut class.reserved, &mut class.lendable].into_iter().chain(&mut class.max)
        });
    let of_keys = settings.key_overrides.iter_mut().flat_map(|keys| keys.values_mut());
    let others = settings.max_concurrent.iter_mut().chain(settings.per_key_max.iter_mut().flatten());
    of_classes.chain(of_keys).chain(others).for_each(|count| *count *= unit);
    Patch { counts: Some(Counts::Cost), ..settings }
}
