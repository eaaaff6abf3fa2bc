//! The changes to limits that a campaign draws.

use std::time::Duration;

use fleetcap_proto::internal::{ApplyLimits, Change, ClassRecord, Classes, KeyCap, KeyOverrides, SetLimit};

use super::World;

pub const MAX_TTL_MS: u32 = 3_000;
pub const MAX_GRACE_MS: u32 = 1_000;
pub const MAX_CAP: u32 = 10;
const CLASSES: [&str; 2] = ["web", "jobs"];

impl World {
    pub(super) fn any_settings(&mut self, all: bool) -> SetLimit {
        let random = &mut self.random;
        let mut sometimes =
            |value: fn(&mut fastrand::Rng) -> u32| (all || random.u32(..3) == 0).then(|| value(random));
        let (lease_ttl_ms, grace_ms) = (
            sometimes(|random| random.u32(1_000..=MAX_TTL_MS)),
            sometimes(|random| random.u32(0..3) * MAX_GRACE_MS / 2),
        );
        let hold = sometimes(|random| random.u32(..5)).map(|draw| draw == 0);
        let max_concurrent = (all || random.u32(..4) > 0).then(|| random.u32(u32::from(all)..=MAX_CAP));
        let settings = SetLimit { max_concurrent, lease_ttl_ms, grace_ms, hold, ..Default::default() };
        if self.has_parts { self.with_any_parts(settings, all) } else { settings }
    }

    fn with_any_parts(&mut self, settings: SetLimit, all: bool) -> SetLimit {
        let random = &mut self.random;
        let any_cap = |random: &mut fastrand::Rng| (random.u32(..4) > 0).then(|| random.u32(0..=MAX_CAP / 2));
        let mut unreserved = settings.max_concurrent.unwrap_or(0);
        let mut any_class = |random: &mut fastrand::Rng| {
            let max = any_cap(random);
            let reserved = random.u32(0..=unreserved.min(max.unwrap_or(MAX_CAP)));
            unreserved -= reserved;
            ClassRecord { reserved, lendable: random.u32(0..=reserved), max, share: random.u32(1..=3) }
        };
        let [observe, classes, per_key_max, key_overrides] = [(); 4].map(|()| all || random.u32(..3) == 0);
        let defined = &CLASSES[..1 + usize::from(random.u32(..5) > 0)];
        SetLimit {
            observe: observe.then(|| random.u32(..6) == 0),
            classes: classes.then(|| Classes {
                by_name: defined.iter().map(|name| (name.to_string(), any_class(random))).collect(),
            }),
            per_key_max: per_key_max.then(|| KeyCap { max: any_cap(random) }),
            key_overrides: key_overrides.then(|| KeyOverrides {
                by_key: any_cap(random).map(|max| ("k".into(), max)).into_iter().collect(),
            }),
            ..settings
        }
    }

    pub(super) fn change_settings(&mut self, duration: Duration) {
        let name = self.any_limit();
        let version = self
            .committed_state()
            .limit(&name)
            .filter(|limit| !limit.record.deleted)
            .map(|l| l.record.version);
        // A limit that is made again gets every setting, since the default lease would outlast the run.
        let settings = SetLimit { name, if_version: version, ..self.any_settings(version.is_none()) };
        let change = match self.has_operations.then(|| self.random.u32(..4)) {
            Some(0) if version.is_some() => {
                Change::SetLimit(SetLimit { revert_after_ms: Some(duration.as_millis() as u64), ..settings })
            }
            Some(1) => {
                let limits = vec![SetLimit { name: settings.name, ..self.any_settings(true) }];
                Change::ApplyLimits(ApplyLimits {
                    limits,
                    prune: self.random.u32(..4) == 0,
                    more_follow: false,
                })
            }
            _ => Change::SetLimit(settings),
        };
        self.operate("settings changed", change);
    }

    pub(super) fn operate(&mut self, what: &'static str, change: Change) {
        let node = self.any_leader();
        self.note(what);
        self.send_change(node, change);
    }
}
